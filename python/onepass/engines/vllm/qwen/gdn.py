"""Gated DeltaNet. Qwen3.5 and Qwen3-Next share its module, but call it in different ways."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.delta import HEAD_SIZE, DeltaLayer, Projected
from onepass.engines.delta import (
    ACTIVATIONS,
    require_activations,
    require_head_size,
    split_qkv,
    split_qkvz,
)
from onepass.engines.products import MOST_TOKENS, takes
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.engines.vllm import products
from onepass.engines.vllm.delta import Inputs, Layer, find_modules
from onepass.engines.vllm.runner import Runner
from onepass.engines.vllm.step import between_graphs


def hooks(runner: Runner) -> list[Hook]:
    """Replace as much of each Gated DeltaNet layer as its model allows."""
    modules = find_modules(runner, "QwenGatedDeltaNetAttention", "forward_cuda", "_forward_core")
    return [_hook(module, runner.config.model_config.dtype) for module in modules]


def _hook(module: Any, dtype: torch.dtype) -> Hook:
    require_head_size(module.head_k_dim, module.head_v_dim)
    require_activations(module.activation, module.norm.activation)
    if module.beta_scale != 1:
        raise UnservedError(
            f"expected a plain sigmoid for beta, got {module.beta_scale:g} times it"
        )
    kind = _Core if module.gqa_interleaved_layout else _WholeLayer
    return kind(module).hook(dtype)


class _GatedDeltaNet(Layer):
    @property
    def value_heads(self) -> int:
        """Those of this rank."""
        return len(self.module.A_log)

    def weights(self) -> DeltaLayer:
        module = self.module
        return DeltaLayer(
            conv_weight=module.conv1d.weight.squeeze(1),
            conv_bias=module.conv1d.bias,
            a_log=module.A_log,
            dt_bias=module.dt_bias,
        )


class _Core(_GatedDeltaNet):
    """Qwen3-Next is compiled, all but the convolution and the recurrence.

    So the projections, their regrouping by head and the output's norm stay in the engine's code.
    """

    def hook(self, dtype: torch.dtype) -> Hook:
        """Replace the method behind the engine's operator, or leave the stage."""
        empty = partial(self.module.A_log.new_empty, dtype=dtype)
        qkv, gates = empty(2, len(self.module.conv1d.weight)), empty(2, self.value_heads)
        self.require_support(self._arrange(qkv, gates, gates))
        methods = self._attend, lambda **_: self.takes_batch(), self.pools, self._reference
        return Hook(self.module, "_forward_core", *methods)

    def _attend(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> Tensor:
        """The engine ignores the result, which is for a comparison."""
        self.mix(self._arrange(mixed_qkv, b, a), core_attn_out)
        return core_attn_out

    def _reference(self, core_attn_out: Tensor, **inputs: Tensor) -> Tensor:
        out = torch.empty_like(core_attn_out)
        type(self.module)._forward_core(self.module, core_attn_out=out, **inputs)
        return out

    def _arrange(self, qkv: Tensor, beta: Tensor, gate: Tensor) -> Inputs:
        return *split_qkv(qkv, self.value_heads), gate, beta, None


@dataclass
class _WholeLayer(_GatedDeltaNet):
    """Qwen3.5. ``projects_at_once`` is whether few tokens take both projections in one call."""

    projects_at_once: bool = False

    def hook(self, dtype: torch.dtype) -> Hook:
        """Replace the module's forward pass, or leave the stage."""
        module = self.module
        require_stock(module.norm, "RMSNormGated", "forward")
        empty = partial(module.A_log.new_empty, dtype=dtype)
        layers = module.in_proj_qkvz, module.in_proj_ba
        self.require_support(
            self._arrange(*(empty(2, layer.output_size_per_partition) for layer in layers))
        )
        with suppress(UnservedError):
            products.require_plain(*layers)
            require_support(products.bind(empty(MOST_TOKENS, module.hidden_size), *layers))
            self.projects_at_once = True
        return Hook(module, "forward_cuda", self._forward, pools=self.pools)

    def weights(self) -> DeltaLayer:
        norm = self.module.norm
        return replace(
            super().weights(),
            norm_weight=norm.weight,
            norm_eps=norm.eps,
            gate_activation=ACTIVATIONS[norm.activation],
        )

    def _forward(self, hidden_states: Tensor, qkvz_input: object = None) -> Tensor:
        """``qkvz_input`` has the same tokens, if the engine's norm has quantised them too."""
        module = self.module
        if self.projects_at_once and takes(hidden_states):
            qkvz, ba = products.bind(hidden_states, module.in_proj_qkvz, module.in_proj_ba)()
        else:
            qkvz, ba = self._project(hidden_states, qkvz_input)
        out = qkvz.new_empty((len(qkvz), self.value_heads, HEAD_SIZE))
        between_graphs(self._attend, qkvz, ba, out)
        projected: Tensor = module.out_proj(out.flatten(1))[0]
        return projected

    def _project(self, hidden_states: Tensor, quantized: object) -> tuple[Tensor, Tensor]:
        """Run the engine's projections. In a small graph, they overlap as they do there."""
        from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as engine

        module = self.module
        wide = partial(module.in_proj_qkvz, hidden_states if quantized is None else quantized)
        narrow = partial(module.in_proj_ba, hidden_states)
        is_small = len(hidden_states) <= engine._BA_PROJ_OVERLAP_MAX_TOKENS
        if module._ba_stream is None or not (is_small and torch.cuda.is_current_stream_capturing()):
            return wide()[0], narrow()[0]
        start, done = module._ba_events
        qkvz, (ba,) = engine.execute_in_parallel(
            wide, [narrow], start, [done], [module._ba_stream], enable=True
        )
        return qkvz[0], ba[0]

    def _attend(self, qkvz: Tensor, ba: Tensor, out: Tensor) -> None:
        if self.takes_batch():
            self.mix(self._arrange(qkvz, ba), out)
        else:
            self.module._forward_core_fused_norm_packed(qkvz, ba, out)

    def _arrange(self, qkvz: Tensor, ba: Tensor) -> Projected:
        return split_qkvz(qkvz, *self.module.split_ba(ba))
