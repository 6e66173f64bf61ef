"""GLM-5: DeepSeek V3.2, in which a layer without an indexer takes the rows of the one before."""

from typing import Any

from torch import Tensor
from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa as stock

from onepass.models.adapter import Adapter
from onepass.models.fused.dsa import FusedDsa
from onepass.models.fused.experts import FusedExperts
from onepass.models.fused.layers import FusedMLP, FusedRMSNorm
from onepass.models.fused.residual import FusedResidualLayer
from onepass.models.fused.routers import FusedSigmoidRouter


class FusedGlmMoeDsaRMSNorm(FusedRMSNorm, stock.GlmMoeDsaRMSNorm): ...


class FusedGlmMoeDsaMLP(FusedMLP, stock.GlmMoeDsaMLP): ...


class FusedGlmMoeDsaRouter(FusedSigmoidRouter, stock.GlmMoeDsaTopkRouter): ...


class FusedGlmMoeDsaExperts(FusedExperts, stock.GlmMoeDsaExperts): ...


class FusedGlmMoeDsaAttention(FusedDsa, stock.GlmMoeDsaAttention):
    indexer_interleaves = True


class FusedGlmMoeDsaDecoderLayer(FusedResidualLayer, stock.GlmMoeDsaDecoderLayer):
    def output(self, residual: Tensor, others: list[Any], /) -> Any:
        _weights, selection = others
        return residual, selection


ADAPTER = Adapter(
    backbone=stock.GlmMoeDsaModel,
    fused=(
        *(FusedGlmMoeDsaRMSNorm, FusedGlmMoeDsaMLP),
        *(FusedGlmMoeDsaRouter, FusedGlmMoeDsaExperts),
        *(FusedGlmMoeDsaAttention, FusedGlmMoeDsaDecoderLayer),
    ),
)
