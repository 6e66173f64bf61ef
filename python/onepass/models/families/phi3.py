"""Phi-3 and Phi-4: Mistral with one projection for Q, K and V, and one for the gate and up."""

from collections.abc import Iterable
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers.models.phi3 import modeling_phi3 as stock

from onepass.attention import split_qkv
from onepass.ffn import swiglu
from onepass.models.adapter import Adapter, FusedModule
from onepass.models.fused.gqa import FusedGqa
from onepass.models.fused.layers import SILU, FusedRMSNorm, width_obstacle
from onepass.models.fused.projections import project_one
from onepass.models.fused.residual import FusedResidualLayer

_DROPOUTS = ("resid_attn_dropout", "resid_mlp_dropout")


class FusedPhi3RMSNorm(FusedRMSNorm, stock.Phi3RMSNorm): ...


class FusedPhi3MLP(FusedModule, stock.Phi3MLP):
    op = "swiglu"
    parts = "gate_up_proj down_proj activation_fn"
    absorbed: ClassVar = {"activation_fn": SILU["act_fn"]}
    merged = ("gate_up_proj",)

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        return width_obstacle(module.config.intermediate_size)

    def forward(self, hidden_states: Tensor) -> Any:
        if self.difference(self):
            return super().forward(hidden_states)
        return project_one(self.down_proj, swiglu(*self.project(hidden_states)))


class FusedPhi3Attention(FusedGqa, stock.Phi3Attention):
    parts = "qkv_proj o_proj"
    merged = ("qkv_proj",)

    def heads(self, x: Tensor) -> Iterable[Tensor]:
        (qkv,) = self.project(x)
        return split_qkv(qkv, self.config.num_attention_heads, self.num_key_value_heads)


class FusedPhi3DecoderLayer(FusedResidualLayer, stock.Phi3DecoderLayer):
    parts = " ".join((FusedResidualLayer.parts, *_DROPOUTS))
    absorbed: ClassVar = {**FusedResidualLayer.absorbed, **dict.fromkeys(_DROPOUTS, (nn.Dropout,))}

    @classmethod
    def difference(cls, module: Any) -> str | None:
        if difference := super().difference(module):
            return difference
        # Monte Carlo dropout switches them on in a model that is otherwise in evaluation mode.
        drops = any(module._modules[name].training for name in _DROPOUTS) and not module.training
        return "its dropout is in training mode" if drops else None


ADAPTER = Adapter(
    backbone=stock.Phi3Model,
    fused=(FusedPhi3RMSNorm, FusedPhi3MLP, FusedPhi3Attention, FusedPhi3DecoderLayer),
    mask_type="sliding_attention",
)
