"""Qwen2 and Qwen2.5: Llama with biases, and a sliding window in some layers."""

from transformers.models.qwen2 import modeling_qwen2 as stock

from onepass.models.adapter import Adapter
from onepass.models.fused.gqa import FusedGqa
from onepass.models.fused.layers import FusedMLP, FusedRMSNorm
from onepass.models.fused.residual import FusedResidualLayer


class FusedQwen2RMSNorm(FusedRMSNorm, stock.Qwen2RMSNorm): ...


class FusedQwen2MLP(FusedMLP, stock.Qwen2MLP): ...


class FusedQwen2Attention(FusedGqa, stock.Qwen2Attention): ...


class FusedQwen2DecoderLayer(FusedResidualLayer, stock.Qwen2DecoderLayer): ...


ADAPTER = Adapter(
    backbone=stock.Qwen2Model,
    fused=(FusedQwen2RMSNorm, FusedQwen2MLP, FusedQwen2Attention, FusedQwen2DecoderLayer),
)
