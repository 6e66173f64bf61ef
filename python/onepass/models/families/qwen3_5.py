"""Qwen3.5's dense models: Gated DeltaNet layers, and gated attention in every fourth."""

from transformers.models.qwen3_5 import modeling_qwen3_5 as stock

from onepass.models.adapter import Adapter
from onepass.models.fused.delta import FusedGatedDeltaNet
from onepass.models.fused.gqa import FusedGatedGqa
from onepass.models.fused.layers import FusedGatedRMSNorm, FusedMLP, FusedRMSNorm
from onepass.models.fused.residual import FusedResidualLayer


class FusedQwen35RMSNorm(FusedRMSNorm, stock.Qwen3_5RMSNorm):
    unit_offset = True


class FusedQwen35RMSNormGated(FusedGatedRMSNorm, stock.Qwen3_5RMSNormGated): ...


class FusedQwen35MLP(FusedMLP, stock.Qwen3_5MLP): ...


class FusedQwen35GatedDeltaNet(FusedGatedDeltaNet, stock.Qwen3_5GatedDeltaNet): ...


class FusedQwen35Attention(FusedGatedGqa, stock.Qwen3_5Attention): ...


class FusedQwen35DecoderLayer(FusedResidualLayer, stock.Qwen3_5DecoderLayer):
    unit_offset = True


ADAPTER = Adapter(
    backbone=stock.Qwen3_5TextModel,
    fused=(
        FusedQwen35RMSNorm,
        FusedQwen35RMSNormGated,
        FusedQwen35MLP,
        FusedQwen35GatedDeltaNet,
        FusedQwen35Attention,
        FusedQwen35DecoderLayer,
    ),
    unfused={stock.Qwen3_5VisionModel: "only the language model is patched"},
)
