"""The few checks that must precede allocating an output. The C library makes all the others."""

import torch
from torch import Tensor

MAX_AXIS_SIZE = 2**30


def require_range(op: str, name: str, value: int, least: int, most: int) -> None:
    """Raise unless ``value``, which sizes an output, lies within these bounds."""
    if not least <= value <= most:
        raise ValueError(f"{op}: {name}: expected {least} to {most}, got {value}")


def require_rank(op: str, name: str, tensor: Tensor, rank: int) -> None:
    """Raise unless ``tensor`` has exactly ``rank`` axes."""
    if tensor.dim() != rank:
        raise ValueError(f"{op}: {name}: expected {rank} axes, got shape {list(tensor.shape)}")


def codes_and_scales(op: str, name: str, value: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Return ``value``, which must be a pair that begins with a tensor."""
    if not isinstance(value, tuple | list) or len(value) != 2 or not isinstance(value[0], Tensor):
        raise ValueError(f"{op}: {name}: expected (codes, scales), got a {type(value).__name__}")
    return value


def values_and_scales(
    op: str, name: str, value: Tensor | tuple[Tensor, Tensor]
) -> tuple[Tensor, Tensor | None]:
    """Return a plain tensor with no scales, or a pair of codes and scales."""
    return (value, None) if isinstance(value, Tensor) else codes_and_scales(op, name, value)


def block_scales(scales: Tensor | None) -> Tensor | None:
    """Return a weight's scales as the operators take them, which for e8m0 is as bytes."""
    if isinstance(scales, Tensor) and scales.dtype == torch.float8_e8m0fnu:
        return scales.view(torch.uint8)
    return scales


def row_width(op: str, name: str, tensor: Tensor) -> int:
    """Return the size of the last axis, which must exist."""
    if tensor.dim() == 0:
        raise ValueError(f"{op}: {name}: expected at least 1 axis, got shape []")
    return tensor.shape[-1]
