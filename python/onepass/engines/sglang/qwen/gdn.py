"""Gated DeltaNet. Its two modules differ only in the order of their input projections."""

from typing import Any

from torch import Tensor

from onepass.delta import DeltaLayer, Projected
from onepass.engines.delta import (
    ACTIVATIONS,
    require_activations,
    require_head_size,
    split_qkv,
    split_qkvz,
)
from onepass.engines.sglang.delta import Layer, hook_layers, linear_backend
from onepass.engines.stage import Hook, UnservedError, require_stock

# The engine's kernel can regroup only so many value heads for each key head.
_REGROUPED_RATIOS = (1, 2, 4)


def hooks(runner: Any) -> list[Hook]:
    """Replace the forward pass of each Gated DeltaNet layer."""
    backend = linear_backend(runner, "GDNAttnBackend")
    modules = [
        each.linear_attn for each in runner.model.model.layers if hasattr(each, "linear_attn")
    ]
    layers = [_kind_of(module)(module, module.layer_id, backend) for module in modules]
    return hook_layers(layers, runner.dtype)


def _kind_of(module: Any) -> type["_GatedDeltaNet"]:
    require_head_size(module.head_k_dim, module.head_v_dim)
    require_activations(module.attn.activation, module.norm.activation)
    if type(module).__name__ != "Qwen3GatedDeltaNet":
        require_stock(module, "Qwen3_5GatedDeltaNet", "forward")
        return _GatedDeltaNet
    require_stock(module, "Qwen3GatedDeltaNet", "forward")
    if (ratio := module.num_v_heads / module.num_k_heads) not in _REGROUPED_RATIOS:
        raise UnservedError(f"expected 1, 2 or 4 value heads for each key head, got {ratio:g}")
    return _GroupedProjections


class _GatedDeltaNet(Layer):
    """Qwen3.5 has all of q, then k, v and z in one projection, and beta before the gate."""

    def project_in(self, hidden_states: Tensor) -> Projected:
        return self.arrange(*self.module._forward_input_proj(hidden_states))

    def input_layers(self) -> list[Any]:
        return [self.module.in_proj_qkvz, self.module.in_proj_ba]

    def input_parts(self) -> list[Any]:
        return self.input_layers()

    def arrange(self, *results: Tensor) -> Projected:
        qkvz, beta_and_gate = results
        return split_qkvz(qkvz, *beta_and_gate.chunk(2, 1))

    def project_out(self, out: Tensor) -> Tensor:
        projected: Tensor = self.module.out_proj(out)[0]
        return projected

    def weights(self) -> DeltaLayer:
        attn, norm = self.module.attn, self.module.norm
        return DeltaLayer(
            conv_weight=attn.conv_weights,
            conv_bias=attn.bias,
            a_log=attn.A_log,
            dt_bias=attn.dt_bias,
            norm_weight=norm.weight,
            norm_eps=norm.eps,
            gate_activation=ACTIVATIONS[norm.activation],
        )

    def by_channel(self, histories: Tensor) -> Tensor:
        return histories


class _GroupedProjections(_GatedDeltaNet):
    """Qwen3-Next has that order within each key head's group.

    No one stride then leads from a value head to the next, so the engine's regrouping stays.
    """

    def arrange(self, *results: Tensor) -> Projected:
        from sglang.srt.models.qwen3_next import fused_qkvzba_split_reshape_cat as regroup

        module = self.module
        keys, values, size = module.attn.num_k_heads, module.attn.num_v_heads, module.head_k_dim
        qkv, z, beta, gate = regroup(*results, keys, values, size, size)
        return Projected(*split_qkv(qkv, values), gate, beta, z)
