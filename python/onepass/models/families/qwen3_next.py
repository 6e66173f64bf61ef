"""Qwen3-Next: Qwen3.5's layers, with the delta rule's projections grouped by key head."""

from torch import Tensor
from transformers.models.qwen3_next import modeling_qwen3_next as stock

from onepass.delta import Projected
from onepass.models.adapter import Adapter
from onepass.models.fused.delta import FusedGatedDeltaNet
from onepass.models.fused.experts import FusedExperts
from onepass.models.fused.gqa import FusedGatedGqa
from onepass.models.fused.layers import FusedGatedRMSNorm, FusedMLP, FusedRMSNorm
from onepass.models.fused.residual import FusedResidualLayer
from onepass.models.fused.routers import FusedSoftmaxRouter


class FusedQwen3NextRMSNorm(FusedRMSNorm, stock.Qwen3NextRMSNorm):
    unit_offset = True


class FusedQwen3NextRMSNormGated(FusedGatedRMSNorm, stock.Qwen3NextRMSNormGated): ...


class FusedQwen3NextMLP(FusedMLP, stock.Qwen3NextMLP): ...


class FusedQwen3NextRouter(FusedSoftmaxRouter, stock.Qwen3NextTopKRouter): ...


class FusedQwen3NextExperts(FusedExperts, stock.Qwen3NextExperts): ...


class FusedQwen3NextGatedDeltaNet(FusedGatedDeltaNet, stock.Qwen3NextGatedDeltaNet):
    parts = "in_proj_qkvz in_proj_ba out_proj conv1d norm weight dt_bias A_log"
    merged = ("in_proj_qkvz", "in_proj_ba")

    def projected(self, x: Tensor) -> Projected:
        qkvz, ba = (part.unflatten(2, (self.num_k_heads, -1)) for part in self.project(x))
        keys, values = self.head_k_dim, self.value_dim // self.num_k_heads
        q, k, v, z = qkvz.split_with_sizes((keys, keys, values, values), dim=3)
        beta, gate = ba.chunk(2, dim=3)
        # No one stride leads from a value head to the next, so these four are copied.
        return Projected(q, k, v.flatten(2), gate.flatten(2), beta.flatten(2), z.flatten(2))


class FusedQwen3NextAttention(FusedGatedGqa, stock.Qwen3NextAttention): ...


class FusedQwen3NextDecoderLayer(FusedResidualLayer, stock.Qwen3NextDecoderLayer):
    unit_offset = True


ADAPTER = Adapter(
    backbone=stock.Qwen3NextModel,
    fused=(
        FusedQwen3NextRMSNorm,
        FusedQwen3NextRMSNormGated,
        FusedQwen3NextMLP,
        FusedQwen3NextRouter,
        FusedQwen3NextExperts,
        FusedQwen3NextGatedDeltaNet,
        FusedQwen3NextAttention,
        FusedQwen3NextDecoderLayer,
    ),
)
