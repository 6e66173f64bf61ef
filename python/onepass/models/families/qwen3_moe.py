"""Qwen3's models with routed experts. They have a sliding window in every layer, or in none."""

from transformers.models.qwen3_moe import modeling_qwen3_moe as stock

from onepass.models.adapter import Adapter
from onepass.models.fused.experts import FusedExperts
from onepass.models.fused.gqa import FusedNormedGqa
from onepass.models.fused.layers import FusedMLP, FusedRMSNorm
from onepass.models.fused.residual import FusedResidualLayer
from onepass.models.fused.routers import FusedSoftmaxRouter


class FusedQwen3MoeRMSNorm(FusedRMSNorm, stock.Qwen3MoeRMSNorm): ...


class FusedQwen3MoeMLP(FusedMLP, stock.Qwen3MoeMLP): ...


class FusedQwen3MoeRouter(FusedSoftmaxRouter, stock.Qwen3MoeTopKRouter): ...


class FusedQwen3MoeExperts(FusedExperts, stock.Qwen3MoeExperts): ...


class FusedQwen3MoeAttention(FusedNormedGqa, stock.Qwen3MoeAttention): ...


class FusedQwen3MoeDecoderLayer(FusedResidualLayer, stock.Qwen3MoeDecoderLayer): ...


ADAPTER = Adapter(
    backbone=stock.Qwen3MoeModel,
    fused=(
        *(FusedQwen3MoeRMSNorm, FusedQwen3MoeMLP),
        *(FusedQwen3MoeRouter, FusedQwen3MoeExperts),
        *(FusedQwen3MoeAttention, FusedQwen3MoeDecoderLayer),
    ),
    mask_type="sliding_attention",
)
