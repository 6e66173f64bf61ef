"""LightLLM's kernels for GLM-5.3 Flash, which only a revision with that model has."""

import torch
from torch import Tensor

from onepass.bench.case import Call
from onepass.delta import DeltaLayer
from onepass.fp8 import GROUP_SIZE

NAME = "LightLLM"
RECURRENCE = "LightLLM, recurrence alone"


def kda_prepare(x: Tensor, weight: Tensor, conv_states: Tensor, *sequences: Tensor) -> Call:
    """Set up the convolution and norm. The arguments are :func:`onepass.kda_prepare`'s."""
    from lightllm.common.basemodel.triton_kernel.linear_att.causal_conv1d_qkv import (
        causal_conv1d_qkv,
    )

    starts, slots, has_history = sequences
    cached_tokens, longest = has_history.int(), int(starts.diff().max())

    def call() -> list[Tensor]:
        qkv = causal_conv1d_qkv(x, weight, conv_states, starts, slots, cached_tokens, longest)
        return [part[0] for part in qkv]

    return call


def kda_recurrence(*operands: Tensor, layer: DeltaLayer, states: Tensor, slots: Tensor) -> Call:
    """Set up one step of the delta rule, on the convolved q, k and v and the raw gate and beta."""
    from lightllm.common.basemodel.triton_kernel.linear_att.fla.ops.kda_decode import (
        fused_recurrent_kda,
    )

    requests = [operand[:, None] for operand in operands]

    def call() -> tuple[Tensor, Tensor]:
        out, _ = fused_recurrent_kda(
            *requests, layer.a_log, layer.dt_bias, states, slots, layer.lower_bound
        )
        return out[:, 0], states

    return call


def mtp_norm(embeddings: Tensor, hidden: Tensor, *weights: Tensor, eps: float) -> Call:
    """Set up the three norms, whose weights are the final, the embedding's and the hidden one."""
    from lightllm.models.glm5_next_mtp.triton_kernel.fused_eh_norm import fused_mtp_norm

    return lambda: (fused_mtp_norm(embeddings, hidden, *weights, eps), embeddings, hidden)


def swiglu_quant(gate_up: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """Return the codes of a clamped SwiGLU, and their TMA-aligned UE8M0 scales."""
    from lightllm.common.basemodel.triton_kernel.fused_moe.moe_silu_and_mul import (
        silu_and_mul_quant_fp8,
    )

    codes, scales = silu_and_mul_quant_fp8(
        gate_up, GROUP_SIZE, torch.float8_e4m3fn, limit=limit, alpha=1.0, clamp_up_add_one=False
    )
    return codes, scales
