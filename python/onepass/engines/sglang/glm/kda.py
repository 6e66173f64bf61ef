"""Kimi Delta Attention."""

from typing import Any

from torch import Tensor

from onepass.delta import DeltaLayer, Projected
from onepass.engines.delta import by_head, require_head_size, split_qkv
from onepass.engines.products import MOST_FUSED_TOKENS
from onepass.engines.sglang.delta import Layer, hook_layers, linear_backend
from onepass.engines.stage import Hook, UnservedError, require_stock


def hooks(runner: Any) -> list[Hook]:
    """Replace the forward pass of each KDA layer."""
    backend = linear_backend(runner, "KDAAttnBackend")
    if backend.accept_count is not None:
        raise UnservedError("the verify kernel keeps states outside the pool")
    modules = [layer.self_attn for layer in runner.model.model.layers if layer.is_linear_attn]
    for module in modules:
        require_stock(module, "Glm5NextLinearAttention", "forward")
        require_head_size(module.head_dim)
    return hook_layers([_Kda(each, each.layer_idx, backend) for each in modules], runner.dtype)


class _Kda(Layer):
    most_tokens = MOST_FUSED_TOKENS

    def project_in(self, hidden_states: Tensor) -> Projected:
        module = self.module
        project = module.forward_qkvbfg_fused if module.do_fuse_qkvbfg else module.forward_qkvbfg
        qkv, beta, gate, z = project(hidden_states, None)
        return self.arrange(qkv, beta, by_head(gate), by_head(z))

    def input_layers(self) -> list[Any]:
        module = self.module
        if module.do_fuse_qkvbfg:
            return [module.fused_qkvbfg_a_proj]
        if module.fuse_bfg:
            return [module.qkv_proj, module.fused_bfg_a_proj]
        return [*self.input_parts(), module.f_b_proj, module.g_b_proj]

    def input_parts(self) -> list[Any]:
        # A fused weight goes in as its parts. Each then has a result of its own, so the low-rank
        # ones start at multiples of 16 bytes however many heads a rank has.
        module = self.module
        small = (module.local_num_heads, module.head_dim, module.head_dim)
        if module.do_fuse_qkvbfg:
            return [*module.fused_qkvbfg_a_proj.weight.split((module.split_sizes[0], *small))]
        if module.fuse_bfg:
            return [module.qkv_proj, *module.fused_bfg_a_proj.weight.split(small)]
        return [module.qkv_proj, module.b_proj, module.f_a_proj, module.g_a_proj]

    def arrange(self, *results: Tensor) -> Projected:
        qkv, beta, gate, z = results
        return Projected(*split_qkv(qkv, self.module.local_num_heads), gate, beta, z)

    def gate_weights(self) -> dict[str, Tensor]:
        module = self.module
        if module.do_fuse_qkvbfg or module.fuse_bfg:
            gate, z = module.fused_fg_b_proj.weight.unbind()
        else:
            gate, z = module.f_b_proj.weight, module.g_b_proj.weight
        return {"gate_weight": gate, "z_weight": z}

    def project_out(self, out: Tensor) -> Tensor:
        projected: Tensor = self.module.o_proj(out)[0]
        return projected

    def weights(self) -> DeltaLayer:
        module = self.module
        return DeltaLayer(
            conv_weight=module.attn.conv_weights,
            conv_bias=module.attn.bias,
            a_log=module.A_log.view(-1),
            dt_bias=module.dt_bias,
            lower_bound=module.attn.lower_bound,
            norm_weight=module.o_norm.weight,
            norm_eps=module.o_norm.eps,
            gate_activation=module.o_norm.activation,
        )

    def by_channel(self, histories: Tensor) -> Tensor:
        return histories.mT
