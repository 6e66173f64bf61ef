"""DeepSeek V3.2: sparse attention over a shared latent in every layer, and routed experts."""

from typing import Any

from transformers.models.deepseek_v32 import modeling_deepseek_v32 as stock

from onepass.models.adapter import Adapter
from onepass.models.fused.dsa import FusedDsa
from onepass.models.fused.experts import FusedExperts
from onepass.models.fused.layers import FusedMLP, FusedRMSNorm
from onepass.models.fused.residual import FusedResidualLayer
from onepass.models.fused.routers import FusedSigmoidRouter


class FusedDeepseekV32RMSNorm(FusedRMSNorm, stock.DeepseekV32RMSNorm): ...


class FusedDeepseekV32MLP(FusedMLP, stock.DeepseekV32MLP): ...


class FusedDeepseekV32Router(FusedSigmoidRouter, stock.DeepseekV32TopkRouter): ...


class FusedDeepseekV32Experts(FusedExperts, stock.DeepseekV32Experts): ...


class FusedDeepseekV32Attention(FusedDsa, stock.DeepseekV32Attention):
    indexer_interleaves = False

    def run(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        output, weights, _selection = super().run(*args, **kwargs)
        return output, weights


class FusedDeepseekV32DecoderLayer(FusedResidualLayer, stock.DeepseekV32DecoderLayer): ...


ADAPTER = Adapter(
    backbone=stock.DeepseekV32Model,
    fused=(
        *(FusedDeepseekV32RMSNorm, FusedDeepseekV32MLP),
        *(FusedDeepseekV32Router, FusedDeepseekV32Experts),
        *(FusedDeepseekV32Attention, FusedDeepseekV32DecoderLayer),
    ),
)
