"""Kimi Linear: KDA layers with an unbounded decay. Its dense latent attention stays stock."""

from transformers.models.kimi_linear import modeling_kimi_linear as stock

from onepass.models.adapter import Adapter
from onepass.models.fused.delta import FusedKda
from onepass.models.fused.experts import FusedExperts
from onepass.models.fused.layers import FusedGatedRMSNorm, FusedMLP, FusedRMSNorm
from onepass.models.fused.residual import FusedResidualLayer
from onepass.models.fused.routers import FusedSigmoidRouter


class FusedKimiLinearRMSNorm(FusedRMSNorm, stock.KimiLinearRMSNorm): ...


class FusedKimiLinearRMSNormGated(FusedGatedRMSNorm, stock.KimiLinearRMSNormGated): ...


class FusedKimiLinearMLP(FusedMLP, stock.KimiLinearMLP): ...


class FusedKimiLinearRouter(FusedSigmoidRouter, stock.KimiLinearTopkRouter): ...


class FusedKimiLinearExperts(FusedExperts, stock.KimiLinearExperts): ...


class FusedKimiLinearDeltaAttention(FusedKda, stock.KimiLinearDeltaAttention): ...


class FusedKimiLinearDecoderLayer(FusedResidualLayer, stock.KimiLinearDecoderLayer): ...


ADAPTER = Adapter(
    backbone=stock.KimiLinearModel,
    fused=(
        FusedKimiLinearRMSNorm,
        FusedKimiLinearRMSNormGated,
        FusedKimiLinearMLP,
        FusedKimiLinearRouter,
        FusedKimiLinearExperts,
        FusedKimiLinearDeltaAttention,
        FusedKimiLinearDecoderLayer,
    ),
    unfused={
        stock.KimiLinearAttention: "no op for dense latent attention",
    },
)
