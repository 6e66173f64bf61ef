"""Gated DeltaNet. Its two modules differ only in the order of their input projections."""

from typing import Any

from torch import Tensor

from onepass.delta import DeltaLayer, Projected
from onepass.engines.sglang.delta import Layer, hook_layers, linear_backend
from onepass.engines.stage import Hook, UnservedError, require_stock
from onepass.norm import GateActivation

_ACTIVATIONS: dict[str, GateActivation] = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}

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
    if module.head_k_dim != module.head_v_dim:
        raise UnservedError("its keys and values differ in width")
    if _ACTIVATIONS.get(module.attn.activation) != "silu":
        raise UnservedError(f"expected a convolution with silu, got {module.attn.activation}")
    if module.norm.activation not in _ACTIVATIONS:
        raise UnservedError(f"expected a gate of silu or sigmoid, got {module.norm.activation}")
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
        keys, values = self.module.attn.num_k_heads, self.module.attn.num_v_heads
        by_head = qkvz.unflatten(1, (-1, self.module.head_k_dim))
        q, k, v, z = by_head.split((keys, keys, values, values), 1)
        beta, gate = beta_and_gate.chunk(2, 1)
        return Projected(q, k, v, gate, beta, z)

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
            gate_activation=_ACTIVATIONS[norm.activation],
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
        q, k, v = qkv.unflatten(1, (-1, size)).split((keys, keys, values), 1)
        return Projected(q, k, v, gate, beta, z)
