"""Llama, and the checkpoints that use its classes, such as SmolLM2."""

from transformers.models.llama import modeling_llama as stock

from onepass.models.adapter import Adapter
from onepass.models.gqa import FusedAttention
from onepass.models.layers import FusedMLP, FusedRMSNorm


class FusedLlamaRMSNorm(FusedRMSNorm, stock.LlamaRMSNorm): ...


class FusedLlamaMLP(FusedMLP, stock.LlamaMLP): ...


class FusedLlamaAttention(FusedAttention, stock.LlamaAttention): ...


ADAPTER = Adapter(
    backbone=stock.LlamaModel,
    replacements={
        stock.LlamaRMSNorm: FusedLlamaRMSNorm,
        stock.LlamaMLP: FusedLlamaMLP,
        stock.LlamaAttention: FusedLlamaAttention,
    },
)
