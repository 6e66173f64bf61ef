"""Qwen3.5's models with routed experts."""

from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as stock

from onepass.models.adapter import Adapter
from onepass.models.fused.delta import FusedGatedDeltaNet
from onepass.models.fused.experts import FusedExperts
from onepass.models.fused.gqa import FusedGatedGqa
from onepass.models.fused.layers import FusedGatedRMSNorm, FusedMLP, FusedRMSNorm
from onepass.models.fused.residual import FusedResidualLayer
from onepass.models.fused.routers import FusedSoftmaxRouter


class FusedQwen35MoeRMSNorm(FusedRMSNorm, stock.Qwen3_5MoeRMSNorm):
    unit_offset = True


class FusedQwen35MoeRMSNormGated(FusedGatedRMSNorm, stock.Qwen3_5MoeRMSNormGated): ...


class FusedQwen35MoeMLP(FusedMLP, stock.Qwen3_5MoeMLP): ...


class FusedQwen35MoeRouter(FusedSoftmaxRouter, stock.Qwen3_5MoeTopKRouter): ...


class FusedQwen35MoeExperts(FusedExperts, stock.Qwen3_5MoeExperts): ...


class FusedQwen35MoeGatedDeltaNet(FusedGatedDeltaNet, stock.Qwen3_5MoeGatedDeltaNet): ...


class FusedQwen35MoeAttention(FusedGatedGqa, stock.Qwen3_5MoeAttention): ...


class FusedQwen35MoeDecoderLayer(FusedResidualLayer, stock.Qwen3_5MoeDecoderLayer):
    unit_offset = True


ADAPTER = Adapter(
    backbone=stock.Qwen3_5MoeTextModel,
    fused=(
        FusedQwen35MoeRMSNorm,
        FusedQwen35MoeRMSNormGated,
        FusedQwen35MoeMLP,
        FusedQwen35MoeRouter,
        FusedQwen35MoeExperts,
        FusedQwen35MoeGatedDeltaNet,
        FusedQwen35MoeAttention,
        FusedQwen35MoeDecoderLayer,
    ),
    unfused={
        stock.Qwen3_5MoeVisionModel: "only the language model is patched",
    },
)
