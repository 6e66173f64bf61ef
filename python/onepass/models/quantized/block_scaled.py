"""FP8 weights with a scale for each block of 128 x 128, as checkpoints store them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.fp8 import GROUP_SIZE, Quantized

_SCALE_TYPES = (torch.float32, torch.bfloat16, torch.float8_e8m0fnu)
_ALIGNMENT = 16


class BlockScaledLinear:
    """A patched linear layer whose product its parent may make together with others."""

    def operands(self) -> tuple[Quantized, Tensor | None] | None:
        """Return its weight and bias, if those can stand in for a call of it."""
        raise NotImplementedError


def block_scaled_operands(layer: Any) -> tuple[Quantized, Tensor | None] | None:
    """Return :meth:`BlockScaledLinear.operands`, or None for any other layer."""
    return layer.operands() if isinstance(layer, BlockScaledLinear) else None


def format_difference(codes: Tensor, scales: Tensor, block: Sequence[int] | None) -> str | None:
    """Return why these are not block-scaled weights that our ops can read."""
    if codes.dtype != torch.float8_e4m3fn or scales.dtype not in _SCALE_TYPES:
        return f"no op for {codes.dtype} with scales in {scales.dtype}"
    if block is None:
        return "it has one scale for a whole weight"
    if tuple(block) != (GROUP_SIZE, GROUP_SIZE):
        return f"its block_size is {block}, not {GROUP_SIZE} x {GROUP_SIZE}"
    if codes.shape[-1] % GROUP_SIZE:
        return f"its input size is {codes.shape[-1]}, not a multiple of {GROUP_SIZE}"
    return None


def packed(x: Tensor) -> Tensor:
    """Return ``x``, copied unless it is contiguous and aligned. The compiler aligns its own."""
    if x.is_contiguous() and (torch.compiler.is_compiling() or x.data_ptr() % _ALIGNMENT == 0):
        return x
    return x.clone(memory_format=torch.contiguous_format)
