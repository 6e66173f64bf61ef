"""Gated DeltaNet between its projections, on the pools of the engine's request manager.

Request ``r`` has history ``r``. With ``n`` tokens a step it has the states from ``r * n`` on, one
after each token, and a prefill uses the first. All padding is one request, the last.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.delta import DeltaLayer, delta_mixer, delta_step
from onepass.engines.delta import require_activations, require_head_size, split_qkv
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support


def hooks(runner: Any) -> list[Hook]:
    """Replace the attention of each Gated DeltaNet layer, in a prefill and in a step."""
    backend, requests = runner.decode_att_backend1, runner.req_manager
    require_stock(backend, type(backend).__name__, "create_att_decode_state")
    require_stock(requests, "ReqManagerForMamba")
    require_head_size(backend.head_k_dim, backend.head_v_dim)
    require_activations(backend.activation, "silu")
    layers = [
        _Layer(infer, weights, backend, requests)
        for infer, weights in zip(runner.layers_infer, runner.trans_layers_weight, strict=True)
        if infer.is_linear_attention_layer
    ]
    if not layers:
        raise UnservedError("the model has no such layer")
    for layer in layers:
        layer.require_support(runner.data_type)
    result = [hook for layer in layers for hook in layer.hooks()]
    if backend.mtp_step:
        tables = partial(_Verification, _slot_table(requests))
        result.append(Hook(backend, "create_att_decode_state", tables))
    return result


def _slot_table(requests: Any) -> Tensor:
    """Return a row for each request: its history's slot, then its states'. Padding's are -1."""
    count, tokens = requests.HOLD_REQUEST_ID, requests.mtp_step + 1
    rows = [[r, *range(r * tokens, (r + 1) * tokens)] for r in range(count)]
    table: Tensor = requests.req_to_mtp_state_index.new_tensor([*rows, [-1] * (1 + tokens)])
    return table


@dataclass
class _Verification:
    """A step's tables under MTP, in place of the engine's, which take more launches to make.

    The engine's would give padding a history and states of different numbers, which one
    ``padding_slot`` cannot name.
    """

    slot_table: Tensor
    infer_state: Any

    def init_state(self) -> None:
        """Look up the batch's requests, which the engine lists once for each token."""
        requests = self.infer_state.req_manager
        batch = self.infer_state.b_req_idx[:: requests.mtp_step + 1]
        self.slots = self.slot_table.index_select(0, batch)
        self.accepted = requests.req_to_mtp_state_index.index_select(0, batch) + 1

    def copy_for_decode_cuda_graph(self, new_state: "_Verification") -> None:
        """Take on the tables of the batch that a graph is about to replay."""
        self.slots.copy_(new_state.slots)
        self.accepted.copy_(new_state.accepted)


@dataclass
class _Layer:
    """The engine keeps a layer's code and its weights in two objects."""

    infer: Any
    weights: Any
    backend: Any
    requests: Any

    def hooks(self) -> list[Hook]:
        """Return the replacements for the layer's two methods."""
        step = Hook(self.infer, "token_attention_forward", self.step, pools=self.pools)
        return [
            Hook(self.infer, "context_attention_forward", self.prefill, pools=self.pools),
            step._replace(reference=self.reference_step),
        ]

    def prefill(self, x: Tensor, infer_state: Any, layer_weight: Any) -> Tensor:
        """Do what ``context_attention_forward`` does."""
        projected = self.infer._linear_in_proj(x, layer_weight)
        out = self._new_heads(projected)
        if torch.cuda.is_current_stream_capturing():
            _break_graph(infer_state, self._mix, projected, out)
        else:
            self._mix(projected, out, infer_state)
        return self._project_out(out, infer_state)

    def step(self, x: Tensor, infer_state: Any, layer_weight: Any) -> Tensor:
        """Do what ``token_attention_forward`` does."""
        projected = self.infer._linear_in_proj(x, layer_weight)
        if self.backend.mtp_step:
            tables = infer_state.decode_att_state1
            out = self._bind_verification(projected, tables.slots, tables.accepted)()
        else:
            out = self._bind_first_states(delta_step, projected)(infer_state.b_req_idx)
        return self._project_out(out, infer_state)

    def reference_step(self, x: Tensor, infer_state: Any, layer_weight: Any) -> Any:
        """Run the engine's step, on its own tables."""
        batch = copy.copy(infer_state)
        batch.decode_att_state1 = type(self.backend).create_att_decode_state(self.backend, batch)
        batch.decode_att_state1.init_state()
        return type(self.infer).token_attention_forward(self.infer, x, batch, layer_weight)

    def pools(self, *_: object) -> list[Tensor]:
        """Return the real requests' histories and states. Only the engine writes padding's."""
        histories, states = self.requests.get_mamba_cache(self.infer.layer_num_)
        return [histories[:-1], states[: -(self.backend.mtp_step + 1)]]

    def require_support(self, dtype: torch.dtype) -> None:
        """Leave the stage unless every kind of call can run."""
        methods = (hook.method for hook in self.hooks())
        require_stock(self.infer, "Qwen35TransformerLayerInfer", *methods, "_linear_post")
        require_stock(self.weights.linear_norm, "GatedRMSNormWeight")
        _, states = self.requests.get_mamba_cache(self.infer.layer_num_)
        tokens, width = self.backend.mtp_step + 1, self.backend.tp_qkvz_dim + self.backend.tp_ba_dim
        projected = states.new_empty((2 * tokens, width), dtype=dtype)
        integers = partial(states.new_empty, dtype=torch.int32)
        mixer = self._bind_first_states(delta_mixer, projected)
        require_support(partial(mixer, integers(3), integers(2), integers(2)))
        if self.backend.mtp_step:
            step = self._bind_verification(projected, integers((2, 1 + tokens)), integers(2))
        else:
            step = partial(self._bind_first_states(delta_step, projected), integers(2))
        require_support(step)

    def _new_heads(self, projected: Tensor) -> Tensor:
        heads, size = self.backend.tp_num_v_heads, self.backend.head_v_dim
        return projected.new_empty((len(projected), heads, size))

    def _mix(self, projected: Tensor, out: Tensor, batch: Any) -> None:
        sequences = (batch.b1_cu_q_seq_len, batch.b_req_idx, batch.b_ready_cache_len)
        self._bind_first_states(delta_mixer, projected)(*sequences, out=out)

    def _project_out(self, heads: Tensor, infer_state: Any) -> Tensor:
        from lightllm.distributed import all_reduce

        result: Tensor = self.weights.linear_out_proj.mm(heads.flatten(1))
        if self.infer.tp_world_size_ > 1:
            all_reduce(result, group=infer_state.dist_group)
        return result

    def _bind_first_states(self, op: Callable[..., Tensor], projected: Tensor) -> partial[Tensor]:
        """Bind a call whose slots are the requests' own numbers."""
        call = self._bind(op, projected, every=self.backend.mtp_step + 1)
        return partial(call, padding_slot=self.requests.HOLD_REQUEST_ID)

    def _bind_verification(
        self, projected: Tensor, slots: Tensor, accepted: Tensor
    ) -> partial[Tensor]:
        """Bind a step to its rows of the slot table."""
        call = self._bind(delta_step, projected, every=1)
        return partial(call, slots[:, 1:], conv_slots=slots[:, 0], accepted=accepted)

    def _bind(self, op: Callable[..., Tensor], projected: Tensor, *, every: int) -> partial[Tensor]:
        """Give the operation all that it takes but the batch's tables, with every n-th state."""
        qkv, z, beta, gate = self.backend._split_qkvzba(projected)
        q, k, v = split_qkv(qkv, self.backend.tp_num_v_heads)
        histories, states = self.requests.get_mamba_cache(self.infer.layer_num_)
        layer = DeltaLayer(
            conv_weight=self.weights.linear_conv1d.mm_param.weight,
            conv_bias=self.weights.linear_conv1d.bias,
            a_log=self.weights.linear_A_log.weight,
            dt_bias=self.weights.linear_dt_bias.weight,
            norm_weight=self.weights.linear_norm.weight,
            norm_eps=self.infer.eps_,
        )
        return partial(op, q, k, v, gate, beta, layer, states[::every], z=z, conv_states=histories)


def _break_graph(infer_state: Any, function: Callable[..., None], *tensors: Tensor) -> None:
    """End the prefill graph that is being captured, and begin the next.

    A prefill's tables change in length, so no graph can hold them. Each replay calls the function
    between the two graphs, with the tensors and its own batch. It gets aliases that do not own
    their memory, which later layers' captures can then use again.
    """
    from lightllm.utils.tensor_utils import tensor_to_no_ref_tensor

    capture = infer_state.prefill_cuda_graph_get_current_capture_graph()
    call = partial(function, *map(tensor_to_no_ref_tensor, tensors))
    capture.__exit__(None, None, None)
    infer_state.prefill_cuda_graph_create_graph_obj()
    infer_state.prefill_cuda_graph_get_current_capture_graph().__enter__()
    infer_state.prefill_cuda_graph_add_cpu_runnning_func(call, after_graph=capture)
