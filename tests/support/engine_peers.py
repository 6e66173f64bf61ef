"""Stand-ins for LightLLM's and vLLM's kernels in the benchmark, with their layouts and defaults."""

from types import SimpleNamespace

import torch

import onepass
from onepass.delta import HEAD_SIZE, DeltaLayer


def causal_conv1d_qkv(x, weight, conv_states, starts, slots, cached_tokens, longest):
    assert longest == starts.diff().max()
    qkv = onepass.kda_prepare(x, weight, conv_states, starts, slots, cached_tokens > 0)
    return [part[None] for part in qkv]


def fused_recurrent_kda(q, k, v, gate, beta, a_log, dt_bias, states, slots, lower_bound):
    layer = DeltaLayer(a_log=a_log, dt_bias=dt_bias, lower_bound=lower_bound)
    operands = (operand.squeeze(1) for operand in (q, k, v, gate, beta))
    return onepass.delta_step(*operands, layer, states, slots=slots)[:, None], states


def fused_mtp_norm(embeddings, hidden, final_weight, embedding_weight, hidden_weight, eps):
    operands = (embeddings, hidden, embedding_weight, hidden_weight, eps)
    return onepass.mtp_norm(*operands, final_weight=final_weight, write_back=True)


def silu_and_mul_quant_fp8(gate_up, group_size, dtype, *, limit, alpha, clamp_up_add_one=True):
    assert (group_size, dtype, alpha, clamp_up_add_one) == (128, torch.float8_e4m3fn, 1, False)
    return onepass.swiglu_quant(gate_up, limit=limit, ue8m0=True, scale_layout="tma_aligned")


class KdaStage:
    """Its pools have values before keys and taps before channels, and it skips slot 0."""

    def __init__(self, attention, batches, q, gate_tokens):
        assert q == 1
        assert set(batches) <= set(gate_tokens)
        self.attention = attention

    def prepare_caches(self, caches):
        assert all(cache.is_contiguous() for cache in caches)

    def run(self, x, metadata, q):
        attention, slots = self.attention, metadata.non_spec_state_indices_tensor
        (rows, _), heads = attention.in_proj_qkvbfg_a(x), attention.local_num_heads
        assert rows.shape == (q * len(slots), len(attention.in_proj_qkvbfg_a.weight))
        *qkv, beta, gate, z = rows.split([heads * HEAD_SIZE] * 3 + [heads] + [HEAD_SIZE] * 2, 1)
        layer = DeltaLayer(
            conv_weight=attention.conv1d.weight.squeeze(1),
            a_log=attention.A_log,
            dt_bias=attention.dt_bias,
            lower_bound=attention.kda_lower_bound,
            norm_weight=attention.o_norm.weight,
            norm_eps=attention.o_norm.eps,
            gate_activation="sigmoid",
        )
        histories, states = attention.kv_cache
        out = onepass.delta_step(
            *(part.unflatten(1, (heads, -1)) for part in qkv),
            *(gate, beta, layer, states.mT),
            z=z,
            conv_states=histories.mT,
            slots=slots.where(slots > 0, -1),
            gate_weight=attention.f_b_proj.weight,
            z_weight=attention.g_b_proj.weight,
        )
        return attention.o_proj(out.flatten(1))[0]


def head_gemv(x, weight, out):
    assert weight.is_contiguous()
    return out.copy_(torch.einsum("thi,hij->thj", x, weight))


def dense_mlp(gate_up, gate_up_scales, down, down_scales, limit, ue8m0):
    weights = (gate_up, gate_up_scales), (down, down_scales)
    return lambda x: onepass.fp8_ffn(x, *weights, limit=limit, ue8m0=ue8m0)


def grouped_experts(routed, shared, top_k, limit, **power_of_two_scales):
    assert [tensor.shape for tensor in shared] == [tensor.shape[1:] for tensor in routed]
    assert not any(power_of_two_scales.values())

    def call(x, ids):
        routes, tokens = ids.reshape(-1, 1), x.repeat_interleave(top_k, 0)
        ones = torch.ones_like(routes, dtype=torch.float32)
        return onepass.moe(tokens, ones, routes, routed[:2], routed[2:], limit=limit), None, None

    return call


_KERNELS = "lightllm.common.basemodel.triton_kernel"
_DECODE = "vllm.models.glm5next.nvidia.specialized_decode"
ENGINE_MODULES = {
    name: SimpleNamespace(**members)
    for name, members in {
        f"{_KERNELS}.linear_att.causal_conv1d_qkv": {"causal_conv1d_qkv": causal_conv1d_qkv},
        f"{_KERNELS}.linear_att.fla.ops.kda_decode": {"fused_recurrent_kda": fused_recurrent_kda},
        f"{_KERNELS}.fused_moe.moe_silu_and_mul": {
            "silu_and_mul_quant_fp8": silu_and_mul_quant_fp8
        },
        "lightllm.models.glm5_next_mtp.triton_kernel.fused_eh_norm": {
            "fused_mtp_norm": fused_mtp_norm
        },
        f"{_DECODE}.kda": {"KdaStage": KdaStage},
        f"{_DECODE}.gemm": {"Projection": lambda weight: lambda x: x @ weight.T},
        f"{_DECODE}.dsa_attention": {"head_gemv": head_gemv},
        f"{_DECODE}.dense_mlp": {"DenseMlp": dense_mlp},
        f"{_DECODE}.cutedsl.hopper_grouped_moe": {"GroupedExperts": grouped_experts},
    }.items()
}
