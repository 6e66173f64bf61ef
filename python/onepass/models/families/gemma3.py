"""Gemma 3, with or without images: a norm on both sides of each sublayer, and a GELU gate."""

from typing import Any

from torch import Tensor
from transformers import SiglipVisionModel
from transformers.models.gemma3 import modeling_gemma3 as stock

from onepass.models.adapter import Adapter, FusedModule
from onepass.models.fused.gqa import FusedNormedGqa
from onepass.models.fused.layers import FusedMLP, FusedRMSNorm
from onepass.models.fused.projections import project_one
from onepass.models.fused.residual import FusedResidualLayer

_MLP_NORMS = ("pre_feedforward_layernorm", "post_feedforward_layernorm")


class FusedGemma3RMSNorm(FusedRMSNorm, stock.Gemma3RMSNorm):
    unit_offset = True


class FusedGemma3MLP(FusedModule, stock.Gemma3MLP):
    """The products alone. No op has GELU, so the activation is called as it is."""

    op = "linear"
    parts = FusedMLP.parts
    merged = FusedMLP.merged

    @classmethod
    def obstacle(cls, _module: Any) -> str | None:
        return None

    def forward(self, x: Tensor) -> Any:
        gate, up = self.project(x)
        return project_one(self.down_proj, self.act_fn(gate) * up)


class FusedGemma3Attention(FusedNormedGqa, stock.Gemma3Attention):
    unit_offset = True


class FusedGemma3DecoderLayer(FusedResidualLayer, stock.Gemma3DecoderLayer):
    """Here ``post_attention_layernorm`` acts on the update, and not on the residual."""

    parts = " ".join((FusedResidualLayer.parts, *_MLP_NORMS))
    absorbed = dict.fromkeys((*FusedResidualLayer.absorbed, *_MLP_NORMS), "RMSNorm")
    unit_offset = True

    def feed_forward(self, update: Tensor, residual: Tensor) -> Any:
        update = self.normalize(self.post_attention_layernorm, update)
        update = self.mlp(self.normalize(self.pre_feedforward_layernorm, update, residual))
        return self.normalize(self.post_feedforward_layernorm, update)


ADAPTER = Adapter(
    backbone=stock.Gemma3TextModel,
    fused=(FusedGemma3RMSNorm, FusedGemma3MLP, FusedGemma3Attention, FusedGemma3DecoderLayer),
    unfused=dict.fromkeys(
        (SiglipVisionModel, stock.Gemma3MultiModalProjector), "only the language model is patched"
    ),
    mask_maker=stock.Gemma3Model,
)
