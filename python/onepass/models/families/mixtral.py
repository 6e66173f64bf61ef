"""Mixtral: Mistral with routed experts."""

from transformers.models.mixtral import modeling_mixtral as stock

from onepass.models.adapter import Adapter
from onepass.models.fused.experts import FusedExperts
from onepass.models.fused.gqa import FusedGqa
from onepass.models.fused.layers import FusedRMSNorm
from onepass.models.fused.residual import FusedResidualLayer
from onepass.models.fused.routers import FusedSoftmaxRouter


class FusedMixtralRMSNorm(FusedRMSNorm, stock.MixtralRMSNorm): ...


class FusedMixtralRouter(FusedSoftmaxRouter, stock.MixtralTopKRouter):
    rounds_weights = False


class FusedMixtralExperts(FusedExperts, stock.MixtralExperts): ...


class FusedMixtralAttention(FusedGqa, stock.MixtralAttention): ...


class FusedMixtralDecoderLayer(FusedResidualLayer, stock.MixtralDecoderLayer): ...


ADAPTER = Adapter(
    backbone=stock.MixtralModel,
    fused=(
        *(FusedMixtralRMSNorm, FusedMixtralRouter, FusedMixtralExperts),
        *(FusedMixtralAttention, FusedMixtralDecoderLayer),
    ),
    mask_type="sliding_attention",
)
