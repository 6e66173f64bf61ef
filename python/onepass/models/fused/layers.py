"""The norms and feed-forward layers that most families share."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation

from onepass.ffn import fp8_ffn, swiglu
from onepass.fp8 import Quantized
from onepass.models.adapter import FusedModule
from onepass.models.children import epsilon, has_hooks
from onepass.models.fused.projections import (
    can_broadcast,
    has_few_tokens,
    project,
    project_few,
    project_one,
)
from onepass.models.quantized.block_scaled import block_scaled_operands, packed
from onepass.models.quantized.linear import is_plain_fp8_linear
from onepass.models.wrappers import has_own_forward
from onepass.norm import rms_norm

_WIDTH_MULTIPLE = 8
_MAX_NORM_WIDTH = 16384
_MLP_LAYERS = ("gate_proj", "up_proj", "down_proj")
SILU = {"act_fn": (nn.SiLU, SiLUActivation)}


def width_obstacle(width: int, largest: int | None = None) -> str | None:
    """Return why an op cannot take rows of this width."""
    if largest is not None and width > largest:
        return f"its width is {width}, above {largest}"
    if width % _WIDTH_MULTIPLE:
        return f"its width is {width}, not a multiple of {_WIDTH_MULTIPLE}"
    return None


def with_dense_rows(x: Tensor) -> Tensor:
    """Return ``x``, copied only if a caller's ``inputs_embeds`` are transposed."""
    return x if x.stride(-1) == 1 else x.contiguous()


class FusedRMSNorm(FusedModule):
    """RMSNorm. It rounds once, where transformers also rounds before applying the weight."""

    op = "rms_norm"
    parts = "weight"
    unit_offset: ClassVar[bool] = False

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        return width_obstacle(module.weight.numel(), _MAX_NORM_WIDTH)

    def forward(self, hidden_states: Tensor) -> Tensor:
        x, weight = with_dense_rows(hidden_states), self.weight
        self.require_inference()
        return rms_norm(x, weight, epsilon(self), unit_offset=self.unit_offset)


def project_normalized(norm: Any, layers: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
    """Return each layer's result for ``norm(x)``, with the norm in their launch if it can be."""
    is_ours = isinstance(norm, FusedRMSNorm) and type(norm).forward is FusedRMSNorm.forward
    if has_few_tokens(x) and is_ours and not has_own_forward(norm) and not has_hooks(norm):
        norm.require_inference()
        weight = norm._parameters.get("weight")  # `linear` must get none that has just been made.
        options = {"norm_eps": epsilon(norm), "unit_offset": norm.unit_offset}
        if can_broadcast(x, weight) and (
            results := project_few(layers, x, norm_weight=weight, **options)
        ):
            return results
    return project(layers, norm(x))


class FusedGatedRMSNorm(FusedModule):
    """RMSNorm times an activated gate."""

    op = "rms_norm"
    parts = "weight"

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        return FusedRMSNorm.obstacle(module)

    def forward(self, hidden_states: Tensor, gate: Tensor) -> Tensor:
        weight, eps = self.weight, epsilon(self)
        self.require_inference()
        return rms_norm(hidden_states, weight, eps, gate=gate, gate_activation=self.activation)


class FusedMLP(FusedModule):
    """A SwiGLU layer with separate gate and up projections. In FP8, all of it is one op."""

    op = "swiglu"
    parts = "gate_proj up_proj down_proj act_fn"
    absorbed = SILU
    merged = ("gate_proj", "up_proj")

    @classmethod
    def op_of(cls, module: Any, /) -> str:
        layers = [module._modules.get(name) for name in _MLP_LAYERS]
        is_fp8 = all(is_plain_fp8_linear(layer) and layer.bias is None for layer in layers)
        return "fp8_ffn" if is_fp8 else cls.op

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        return width_obstacle(module.intermediate_size)

    def forward(self, x: Tensor) -> Any:
        if self.difference(self):
            return super().forward(x)
        limit = swiglu_limit(self)
        if (weights := _fp8_weights(self)) and x.dtype in (torch.bfloat16, torch.float16):
            self.require_inference()
            return fp8_ffn(packed(x), weights[0], weights[2], up=weights[1], limit=limit)
        gate, up = self.project(x)
        return project_one(self.down_proj, swiglu(gate, up=up, limit=limit))


def _fp8_weights(mlp: nn.Module) -> list[Quantized] | None:
    """Return the gate's, up's and down's weights, if ``fp8_ffn`` can stand in for all three."""
    weights = []
    for name in _MLP_LAYERS:
        operands = block_scaled_operands(mlp._modules.get(name))
        if operands is None or operands[1] is not None:
            return None
        weights.append(operands[0])
    return weights


def swiglu_limit(module: FusedModule) -> float | None:
    """Return the clamp of a family that has one, under either of its names."""
    limit: float | None = module.__dict__.get("swiglu_limit", module.__dict__.get("limit"))
    return limit
