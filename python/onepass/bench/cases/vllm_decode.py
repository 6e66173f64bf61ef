"""The CuTe DSL kernels of vLLM's `latency_specialized` decode, as it calls them on Hopper.

They turn dependent launch on themselves, so each call may start on its weights during the last.
"""

from types import SimpleNamespace

import torch
from torch import Tensor

from onepass.bench.case import Call
from onepass.delta import DeltaLayer
from onepass.fp8 import Quantized

NAME = "vLLM's specialised decode"
SKINNY_TOKENS = (1, 2, 4)
"""The batches whose bfloat16 projections do not go to cuBLAS."""


def with_padding_slot(pool: Tensor) -> Tensor:
    """Copy a pool into vLLM's layout: slot 0 is padding, and the last two axes are swapped."""
    return torch.cat((pool.mT[:1], pool.mT))


def kda(
    projection: Tensor, gate_weights: Tensor, layer: DeltaLayer, *pools: Tensor, slots: Tensor
) -> Call:
    """Set up the output gate's product and the fused step, on the history's and the state's pool.

    The call returns the output and the two pools, in our layouts.
    """
    from vllm.models.glm5next.nvidia.specialized_decode.kda import KdaStage

    assert layer.conv_weight is not None
    gate_weight, z_weight = gate_weights
    conv_pool, pool = caches = tuple(map(with_padding_slot, pools))
    # The stage also runs the layer's input and output projections, which are not the case's work.
    attention = SimpleNamespace(
        in_proj_qkvbfg_a=_Identity(projection),
        o_proj=_Identity(projection),
        local_num_heads=pool.shape[1],
        conv1d=SimpleNamespace(weight=layer.conv_weight.float()[:, None]),
        f_b_proj=SimpleNamespace(weight=gate_weight),
        g_b_proj=SimpleNamespace(weight=z_weight),
        A_log=layer.a_log,
        dt_bias=layer.dt_bias,
        kda_lower_bound=layer.lower_bound,
        o_norm=SimpleNamespace(weight=layer.norm_weight, eps=layer.norm_eps),
        kv_cache=caches,
    )
    batches = [len(projection)]
    stage = KdaStage(attention, batches, q=1, gate_tokens=batches)
    stage.prepare_caches(caches)
    metadata = SimpleNamespace(non_spec_state_indices_tensor=slots + 1)
    return lambda: (stage.run(projection, metadata, q=1), conv_pool[1:].mT, pool[1:].mT)


class _Identity:
    """A linear layer of vLLM's that does nothing. Only the shape of its weight is read."""

    def __init__(self, like: Tensor) -> None:
        self.weight = like.T

    def __call__(self, x: Tensor) -> tuple[Tensor, None]:
        return x, None


def projection(x: Tensor, weight: Tensor) -> Call:
    """Set up the product with one bfloat16 weight, or with one for each head."""
    from vllm.models.glm5next.nvidia.specialized_decode.dsa_attention import head_gemv
    from vllm.models.glm5next.nvidia.specialized_decode.gemm import Projection

    if weight.dim() == 2:
        project = Projection(weight)
        return lambda: (project(x),)
    transposed, out = weight.mT.contiguous(), x.new_empty(len(x), *weight.shape[:2])
    return lambda: (head_gemv(x, transposed, out),)


def dense_ffn(x: Tensor, gate_up: Quantized, down: Quantized, limit: float) -> Call:
    """Set up the two kernels of a dense layer. The first quantises the tokens itself."""
    from vllm.models.glm5next.nvidia.specialized_decode.dense_mlp import DenseMlp

    layer = DenseMlp(*gate_up, *down, limit, ue8m0=True)
    return lambda: (layer(x),)


def experts(x: Tensor, ids: Tensor, gate_up: Quantized, down: Quantized, limit: float) -> Call:
    """Set up the grouped experts. The call returns each route's row, as ``[T, k, hidden]``.

    They always run a shared expert too, for which the first of the others stands.
    """
    from vllm.models.glm5next.nvidia.specialized_decode.cutedsl.hopper_grouped_moe import (
        GroupedExperts,
    )

    routed = (*gate_up, *down)
    shared = [tensor[0].clone() for tensor in routed]
    grouped = GroupedExperts(
        routed, shared, ids.shape[1], limit, ue8m0=False, shared_small=False, shared_large=False
    )
    return lambda: (grouped(x, ids)[0].unflatten(0, ids.shape),)
