"""Gated DeltaNet, from a layer's input projections to its output projection."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.delta import Checkpoints, DeltaLayer, Drafts, delta_mixer, delta_step
from onepass.engines.sglang.qwen.projections import Projected, Projection, projection_of
from onepass.engines.sglang.stage import Hook, UnservedError, require_stock, require_support
from onepass.norm import GateActivation

_HISTORY = 3
_CHECKPOINT_GRID = 64
_ACTIVATIONS: dict[str, GateActivation] = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


def hooks(runner: Any) -> list[Hook]:
    """Replace the forward pass of each Gated DeltaNet layer."""
    from sglang.srt.layers.attention.linear.utils import pp_spec_stable_rows_enabled
    from sglang.srt.model_executor.runner_utils.prefill_graph import is_in_full_prefill_graph
    from sglang.srt.runtime_context import mamba_cache_chunk_size

    modules = [
        each.linear_attn for each in runner.model.model.layers if hasattr(each, "linear_attn")
    ]
    if not modules:
        raise UnservedError("the model has no Gated DeltaNet layer")
    require_stock(runner.attn_backend, "HybridLinearAttnBackend")
    backend = runner.attn_backend.linear_attn_backend
    require_stock(backend, "GDNAttnBackend", "forward_decode", "forward_extend")
    if backend.topk > 1:
        raise UnservedError("drafts are trees")
    if backend.state_pool.mamba_cache.replayssm_d is not None:
        raise UnservedError("the latest updates of a state are kept outside the pool")
    if pp_spec_stable_rows_enabled():
        raise UnservedError("SGLANG_ENABLE_PP_SPEC moves the drafts' rows")
    if (grid := mamba_cache_chunk_size()) % _CHECKPOINT_GRID:
        raise UnservedError(f"expected checkpoints at multiples of {_CHECKPOINT_GRID}, got {grid}")

    # With its Triton kernel for verification, the engine keeps each draft's update in place of its
    # state, and replays the accepted ones. delta_step can store only states.
    keeps_drafts = getattr(backend.state_pool.mamba_cache, "intermediate_ssm", None) is not None

    def serves(hidden_states: Tensor, forward_batch: Any) -> bool:
        mode = forward_batch.forward_mode.name
        if mode in {"EXTEND", "MIXED"}:
            return not is_in_full_prefill_graph()
        if mode == "TARGET_VERIFY" and keeps_drafts:
            drafts = forward_batch.batch_size * forward_batch.spec_info.draft_token_num
            return forward_batch.ragged_verify_layout is None and len(hidden_states) == drafts
        return bool(mode == "DECODE")

    batch = _Batch()
    layers = [
        _Layer(module, projection_of(module), backend, batch, is_first=module is modules[0])
        for module in modules
    ]
    for layer in layers:
        layer.require_support()
    return [Hook(layer.module, "forward", layer.forward, serves, layer.pools) for layer in layers]


class _Batch:
    """The present batch's tables, which the first layer derives for them all.

    That is sound because the layers run in order, and a batch is served in all of them or in none.
    """

    slots: Tensor
    checkpoints: Checkpoints | None


@dataclass
class _Layer:
    module: Any
    project: Projection
    backend: Any
    batch: _Batch
    is_first: bool

    def forward(self, hidden_states: Tensor, forward_batch: Any) -> Tensor:
        from sglang.srt.model_executor.runner_backend_utils import breakable_cuda_graph as graphs

        inputs = self.project(hidden_states)
        out = inputs.v.new_empty(inputs.v.shape)
        if not forward_batch.forward_mode.is_extend_without_speculative():
            self._step(inputs, out, forward_batch)
        elif graphs.is_in_breakable_cuda_graph() and self.backend.prefill_graph_metadata is None:
            # Without static tables, a prefill graph must break at each layer, as the engine's does.
            graphs.eager_on_graph(self._prefill_at_break)(out, *inputs)
        else:
            self._prefill(inputs, out, forward_batch)
        projected: Tensor = self.module.out_proj(out.flatten(1))[0]
        return projected

    def pools(self, _hidden_states: Tensor, forward_batch: Any) -> list[Tensor]:
        cache = self._cache()
        if forward_batch.forward_mode.is_target_verify():
            # The engine's own kernel uses the pool of histories as scratch, until the commit.
            return [cache.temporal, cache.intermediate_ssm, cache.intermediate_conv_window[0]]
        return [cache.temporal, cache.conv[0]]

    def require_support(self) -> None:
        module, cache = self.module, self._cache()
        # The operations would round a 16-bit pool stochastically, which the engine does not.
        if cache.temporal.dtype != torch.float32:
            raise UnservedError(f"expected states of torch.float32, got {cache.temporal.dtype}")
        if _ACTIVATIONS.get(module.attn.activation) != "silu":
            raise UnservedError(f"expected a convolution with silu, got {module.attn.activation}")
        if module.norm.activation not in _ACTIVATIONS:
            raise UnservedError(f"expected a gate of silu or sigmoid, got {module.norm.activation}")

        def bind(op: Callable[..., Tensor], tokens: int) -> partial[Tensor]:
            hidden_states = module.conv1d.weight.new_zeros(tokens, module.hidden_size)
            return self._bind(op, self.project(hidden_states))

        slots = cache.temporal.new_empty(2, dtype=torch.int32)
        mixer, saves = bind(delta_mixer, 2), Checkpoints(slots[:, None], slots[:, None])
        require_support(partial(mixer, slots.new_empty(3), slots, slots, checkpoints=saves))
        require_support(partial(bind(delta_step, 2), slots))
        if getattr(cache, "intermediate_ssm", None) is not None:
            step = bind(delta_step, cache.intermediate_ssm.shape[1])
            require_support(partial(step, slots[:1], drafts=self._drafts(1)))

    def _prefill(self, inputs: Projected, out: Tensor, forward_batch: Any) -> None:
        metadata, tables = self.backend.forward_metadata, self.backend.prefill_graph_metadata
        if self.is_first:
            self.batch.slots = _without_spare_slot(metadata.mamba_cache_indices)
            self.batch.checkpoints = self._checkpoints(forward_batch)
        past = forward_batch.extend_prefix_lens if tables is None else tables.has_initial_state
        sequences = (metadata.query_start_loc, self.batch.slots, past)
        self._bind(delta_mixer, inputs)(*sequences, checkpoints=self.batch.checkpoints, out=out)

    def _prefill_at_break(self, out: Tensor, *inputs: Tensor) -> None:
        """Prefill the batch that is being replayed, since the arguments are the capture's."""
        from sglang.srt.model_executor.runner_utils.forward_batch import get_forward_batch

        self._prefill(Projected(*inputs), out, get_forward_batch())

    def _step(self, inputs: Projected, out: Tensor, forward_batch: Any) -> None:
        indices = self.backend.forward_metadata.mamba_cache_indices
        if self.is_first:
            self.batch.slots = _without_spare_slot(indices)
        step = partial(self._bind(delta_step, inputs), self.batch.slots, out=out)
        if forward_batch.forward_mode.is_target_verify():
            step(drafts=self._drafts(len(indices)))
            return
        step()
        # At the last layer, this stores the checkpoints that are due in every layer.
        cache = self._cache()
        self.backend._track_mamba_state_decode(
            forward_batch, cache.conv[0], cache.temporal, indices, self.module.layer_id
        )

    def _cache(self) -> Any:
        return self.backend.state_layer_cache(self.module.layer_id)

    def _bind(self, op: Callable[..., Tensor], inputs: Projected) -> partial[Tensor]:
        """Give the operation all that it takes but the batch's tables."""
        attn, norm, cache = self.module.attn, self.module.norm, self._cache()
        # An update may rebind the weights, so no view of one outlives its call.
        weights = DeltaLayer(
            conv_weight=attn.conv_weights,
            conv_bias=attn.bias,
            a_log=attn.A_log,
            dt_bias=attn.dt_bias,
            norm_weight=norm.weight,
            norm_eps=norm.eps,
            gate_activation=_ACTIVATIONS[norm.activation],
        )
        # The engine keeps values before keys, whichever kernels it has chosen.
        states = cache.temporal.transpose(2, 3)
        q, k, v, gate, beta, z = inputs
        return partial(op, q, k, v, gate, beta, weights, states, z=z, conv_states=cache.conv[0])

    def _drafts(self, requests: int) -> Drafts:
        cache = self._cache()
        return Drafts(
            states=cache.intermediate_ssm.transpose(3, 4),
            rows=self.backend.verify_intermediate_state_indices[:requests],
            conv_states=cache.intermediate_conv_window[0],
        )

    def _checkpoints(self, forward_batch: Any) -> Checkpoints | None:
        """Return where the prefix cache wants a state of each sequence."""
        if (tables := self.backend.prefill_graph_metadata) is not None:
            if not tables.track:
                return None
            wanted, slots = tables.track_mode > 0, tables.track_dst
            tokens = tables.track_conv_start - tables.cu_seqlens[:-1] + _HISTORY
        elif self.backend.forward_metadata.has_mamba_track_mask:
            wanted, slots = forward_batch.mamba_track_mask, forward_batch.mamba_track_indices
            tokens = forward_batch.mamba_track_aligned_lens()
        else:
            return None
        return Checkpoints(tokens.where(wanted, -1)[:, None], _without_spare_slot(slots)[:, None])


def _without_spare_slot(slots: Tensor) -> Tensor:
    """Turn slot 0 into padding.

    The engine gives it to no real request, but to every one of a warm-up batch. The operations
    would report those as requests that overwrite each other.
    """
    return torch.threshold(slots, 0, -1)
