"""Mistral: Llama with a sliding window in every layer, or in none."""

from transformers.models.mistral import modeling_mistral as stock

from onepass.models.adapter import Adapter
from onepass.models.fused.gqa import FusedGqa
from onepass.models.fused.layers import FusedMLP, FusedRMSNorm
from onepass.models.fused.residual import FusedResidualLayer


class FusedMistralRMSNorm(FusedRMSNorm, stock.MistralRMSNorm): ...


class FusedMistralMLP(FusedMLP, stock.MistralMLP): ...


class FusedMistralAttention(FusedGqa, stock.MistralAttention): ...


class FusedMistralDecoderLayer(FusedResidualLayer, stock.MistralDecoderLayer): ...


ADAPTER = Adapter(
    backbone=stock.MistralModel,
    fused=(FusedMistralRMSNorm, FusedMistralMLP, FusedMistralAttention, FusedMistralDecoderLayer),
    mask_type="sliding_attention",
)
