"""Kimi Delta Attention, from a layer's input projections to its output projection."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.delta import DeltaLayer, Drafts, MaskedCheckpoints, delta_mixer, delta_step
from onepass.engines.sglang.stage import (
    PADDING_SLOT,
    Hook,
    UnservedError,
    require_stock,
    require_support,
)


def hooks(runner: Any) -> list[Hook]:
    """Replace the forward pass of each KDA layer."""
    from sglang.srt.layers.attention.linear.utils import pp_spec_stable_rows_enabled
    from sglang.srt.model_executor.runner_utils.prefill_graph import is_in_prefill_graph_scope

    modules = [layer.self_attn for layer in runner.model.model.layers if layer.is_linear_attn]
    if not modules:
        raise UnservedError("the model has no KDA layer")
    require_stock(runner.attn_backend, "HybridLinearAttnBackend")
    backend = runner.attn_backend.linear_attn_backend
    require_stock(backend, "KDAAttnBackend", "forward_decode", "forward_extend")
    if backend.topk > 1:
        raise UnservedError("drafts are trees")
    if backend.accept_count is not None:
        raise UnservedError("the verify kernel keeps states outside the pool")
    if pp_spec_stable_rows_enabled():
        raise UnservedError("SGLANG_ENABLE_PP_SPEC moves the drafts' rows")

    def serves(hidden_states: Tensor, forward_batch: Any, **_: object) -> bool:
        mode = forward_batch.forward_mode.name
        if mode in {"EXTEND", "MIXED"}:
            # Without static tables, a prefill graph must break at each layer, as the engine's does.
            return backend.prefill_graph_metadata is not None or not is_in_prefill_graph_scope()
        if mode == "TARGET_VERIFY":
            drafts = forward_batch.batch_size * forward_batch.spec_info.draft_token_num
            return forward_batch.ragged_verify_layout is None and len(hidden_states) == drafts
        return bool(mode == "DECODE")

    layers = [_Layer(module, backend) for module in modules]
    for layer in layers:
        layer.require_support()
    return [
        Hook(each.module, "forward", each.forward, serves, each.pools, each.reference)
        for each in layers
    ]


@dataclass
class _Layer:
    module: Any
    backend: Any

    def forward(self, hidden_states: Tensor, forward_batch: Any, **_: object) -> Tensor:
        mode, metadata = forward_batch.forward_mode, self.backend.forward_metadata
        slots = metadata.mamba_cache_indices
        if mode.is_extend_without_speculative():
            tables = self.backend.prefill_graph_metadata
            past = forward_batch.extend_prefix_lens if tables is None else tables.has_initial_state
            saves = self._prefill_checkpoints(forward_batch)
            mixer = self._bind(delta_mixer, hidden_states)
            out = mixer(metadata.query_start_loc, slots, past, checkpoints=saves)
        elif mode.is_target_verify():
            out = self._bind(delta_step, hidden_states)(slots, drafts=self._drafts(len(slots)))
        else:
            saves = self._decode_checkpoints(forward_batch)
            out = self._bind(delta_step, hidden_states)(slots, checkpoints=saves)
        projected: Tensor = self.module.o_proj(out.flatten(1))[0]
        return projected

    def reference(self, hidden_states: Tensor, forward_batch: Any, **others: object) -> Any:
        """Run the engine's layer. It would leave a step's checkpoints to the last such layer."""
        result = type(self.module).forward(self.module, hidden_states, forward_batch, **others)
        if forward_batch.forward_mode.is_decode():
            cache, slots = self._cache(), self.backend.forward_metadata.mamba_cache_indices
            self.backend._track_mamba_state_decode(
                forward_batch, cache.conv[0], cache.temporal, slots
            )
        return result

    def pools(self, forward_batch: Any, **_: object) -> list[Tensor]:
        cache = self._cache()
        if forward_batch.forward_mode.is_target_verify():
            # The engine's own kernel uses the pool of histories as scratch, until the commit.
            return [cache.temporal, cache.intermediate_ssm, cache.intermediate_conv_window[0]]
        return [cache.temporal, cache.conv[0]]

    def require_support(self) -> None:
        require_stock(self.module, "Glm5NextLinearAttention", "forward")
        cache = self._cache()
        # The operations would round a 16-bit pool stochastically, which the engine does not.
        if cache.temporal.dtype != torch.float32:
            raise UnservedError(f"expected states of torch.float32, got {cache.temporal.dtype}")
        tokens, hidden = self.module.o_norm.weight.new_zeros, self.module.hidden_size
        slots = cache.temporal.new_empty(2, dtype=torch.int32)
        mixer = self._bind(delta_mixer, tokens(2, hidden))
        saves = MaskedCheckpoints(slots=slots[:, None], tokens=slots[:, None])
        require_support(partial(mixer, slots.new_empty(3), slots, slots, checkpoints=saves))
        require_support(partial(self._bind(delta_step, tokens(2, hidden)), slots))
        if getattr(cache, "intermediate_ssm", None) is not None:
            step = self._bind(delta_step, tokens(cache.intermediate_ssm.shape[1], hidden))
            require_support(partial(step, slots[:1], drafts=self._drafts(1)))

    def _cache(self) -> Any:
        return self.backend.state_layer_cache(self.module.layer_idx)

    def _bind(self, op: Callable[..., Tensor], hidden_states: Tensor) -> partial[Tensor]:
        """Project the tokens, and give the operation all that it takes but the batch's tables."""
        module, cache = self.module, self._cache()
        project = module.forward_qkvbfg_fused if module.do_fuse_qkvbfg else module.forward_qkvbfg
        qkv, beta, gate, z = project(hidden_states, None)
        heads = (module.local_num_heads, module.head_dim)
        q, k, v = qkv.unflatten(1, (3, *heads)).unbind(1)
        # An update may rebind the weights, so no view of one outlives its call.
        weights = DeltaLayer(
            conv_weight=module.attn.conv_weights,
            conv_bias=module.attn.bias,
            a_log=module.A_log.view(-1),
            dt_bias=module.dt_bias,
            lower_bound=module.attn.lower_bound,
            norm_weight=module.o_norm.weight,
            norm_eps=module.o_norm.eps,
            gate_activation=module.o_norm.activation,
        )
        # The engine keeps values before keys, and a history's columns before its channels.
        states, histories = cache.temporal.transpose(2, 3), cache.conv[0].transpose(1, 2)
        inputs = (q, k, v, gate.unflatten(1, heads), beta)
        return partial(
            op,
            *inputs,
            weights,
            states,
            z=z.unflatten(1, heads),
            conv_states=histories,
            padding_slot=PADDING_SLOT,
        )

    def _drafts(self, requests: int) -> Drafts:
        cache = self._cache()
        return Drafts(
            states=cache.intermediate_ssm.transpose(3, 4),
            rows=self.backend.verify_intermediate_state_indices[:requests],
            conv_states=cache.intermediate_conv_window[0].transpose(2, 3),
        )

    def _prefill_checkpoints(self, forward_batch: Any) -> MaskedCheckpoints | None:
        if (tables := self.backend.prefill_graph_metadata) is not None:
            if not tables.track:
                return None
            slots, mask, rows = _columns(
                tables.track_dst, tables.track_mode, tables.track_conv_start
            )
            return MaskedCheckpoints(slots=slots, mask=mask, history_rows=rows)
        if not self.backend.forward_metadata.has_mamba_track_mask:
            return None
        batch = forward_batch
        tokens, slots, mask = _columns(
            batch.mamba_track_aligned_lens(), batch.mamba_track_indices, batch.mamba_track_mask
        )
        return MaskedCheckpoints(slots=slots, tokens=tokens, mask=mask)

    def _decode_checkpoints(self, forward_batch: Any) -> MaskedCheckpoints | None:
        if forward_batch.mamba_track_mask is None:
            return None
        slots, mask = _columns(
            self.backend.forward_metadata.mamba_track_indices, forward_batch.mamba_track_mask
        )
        return MaskedCheckpoints(slots=slots, mask=mask)


def _columns(*tables: Tensor) -> list[Tensor]:
    """The engine wants at most one checkpoint of each sequence."""
    return [table[:, None] for table in tables]
