"""Llama, and the checkpoints that use its classes, such as SmolLM2."""

from transformers.models.llama import modeling_llama as stock

from onepass.models.adapter import Adapter
from onepass.models.fused.gqa import FusedGqa
from onepass.models.fused.layers import FusedMLP, FusedRMSNorm
from onepass.models.fused.residual import FusedResidualLayer


class FusedLlamaRMSNorm(FusedRMSNorm, stock.LlamaRMSNorm): ...


class FusedLlamaMLP(FusedMLP, stock.LlamaMLP): ...


class FusedLlamaAttention(FusedGqa, stock.LlamaAttention): ...


class FusedLlamaDecoderLayer(FusedResidualLayer, stock.LlamaDecoderLayer): ...


ADAPTER = Adapter(
    backbone=stock.LlamaModel,
    fused=(FusedLlamaRMSNorm, FusedLlamaMLP, FusedLlamaAttention, FusedLlamaDecoderLayer),
    mask_type="full_attention",
)
