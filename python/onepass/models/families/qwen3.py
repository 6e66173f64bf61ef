"""Qwen3: Qwen2 with a norm for each head of the queries and keys."""

from transformers.models.qwen3 import modeling_qwen3 as stock

from onepass.models.adapter import Adapter
from onepass.models.fused.gqa import FusedNormedGqa
from onepass.models.fused.layers import FusedMLP, FusedRMSNorm
from onepass.models.fused.residual import FusedResidualLayer


class FusedQwen3RMSNorm(FusedRMSNorm, stock.Qwen3RMSNorm): ...


class FusedQwen3MLP(FusedMLP, stock.Qwen3MLP): ...


class FusedQwen3Attention(FusedNormedGqa, stock.Qwen3Attention): ...


class FusedQwen3DecoderLayer(FusedResidualLayer, stock.Qwen3DecoderLayer): ...


ADAPTER = Adapter(
    backbone=stock.Qwen3Model,
    fused=(FusedQwen3RMSNorm, FusedQwen3MLP, FusedQwen3Attention, FusedQwen3DecoderLayer),
)
