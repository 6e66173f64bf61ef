"""Routed experts with biases, whose matrices transformers keeps transposed, as gpt-oss's."""

from typing import Any

import torch
from torch import Tensor, nn

from onepass.models.fused.experts import STACKS, FusedExperts, Matrices

_BIASES = ("gate_up_proj_bias", "down_proj_bias")


class FusedBiasedExperts(FusedExperts):
    """Their stacks are ``[E, K, N]``, and ``moe`` reads rows along ``K``.

    So each stack moves to memory that is laid out as ``[E, N, K]``, of which the parameter is then
    a view with the same shape and values. Its strides are the only record of that. A call moves a
    stack that has been replaced since.
    """

    parts = " ".join((*STACKS, *_BIASES))
    flags = FusedExperts.flags | {"is_transposed": True, "has_bias": True, "is_concatenated": None}

    @classmethod
    def sizes(cls, module: Any) -> tuple[int, int, int]:
        experts, width, hidden = module.down_proj.shape
        return experts, hidden, width

    @classmethod
    def stack_difference(cls, module: Any, part: str) -> str | None:
        # A shard is a plain tensor that is made for one call, and would move in each.
        if type(weight := module._parameters.get(part)) is not nn.Parameter:
            return f"its {part} is not a plain parameter"
        if weight.stride(1) != 1 and _is_recording(weight):
            return f"its {part} must be transposed first, by a call outside any graph"
        return None

    @classmethod
    def weights_difference(cls, module: Any) -> str | None:
        for part in _BIASES:
            bias = module._parameters.get(part)
            if type(bias) is not nn.Parameter:
                return f"its {part} is not a plain parameter"
            if bias.dtype not in (module.down_proj.dtype, torch.float32):
                return f"its {part} is {bias.dtype}, unlike its weights"
        return super().weights_difference(module)

    @classmethod
    def matrices(cls, module: Any) -> Matrices:
        _transpose_memory(module)
        return module.gate_up_proj.mT, module.down_proj.mT

    @classmethod
    def compute(cls, module: Any, x: Tensor, ids: Tensor, weights: Tensor, **gate: Any) -> Tensor:
        biases = {"gate_up_bias": module.gate_up_proj_bias, "down_bias": module.down_proj_bias}
        return super().compute(module, x, ids, weights, **biases, **gate)

    def arrange_weights(self) -> None:
        _transpose_memory(self)
        super().arrange_weights()

    def restore_weights(self) -> None:
        super().restore_weights()
        for part in STACKS:
            if type(weight := self._parameters.get(part)) is nn.Parameter:
                with torch.inference_mode(weight.is_inference()):
                    weight.data = weight.data.contiguous()


def _is_recording(weight: Tensor) -> bool:
    """A graph would record the move, and not make it."""
    if torch.compiler.is_compiling():
        return True
    return weight.is_cuda and torch.cuda.is_current_stream_capturing()


def _transpose_memory(module: Any) -> None:
    """One stack is held twice at a time. A move in place would spoil an earlier state dict."""
    for part in STACKS:
        if (weight := module._parameters[part]).stride(1) != 1:
            with torch.inference_mode(weight.is_inference()):
                weight.data = weight.data.mT.contiguous().mT
