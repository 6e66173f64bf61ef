"""The few checks that must precede allocating an output. The C library makes all the others."""

from torch import Tensor


def require_rank(op: str, name: str, tensor: Tensor, rank: int) -> None:
    """Raise unless ``tensor`` has exactly ``rank`` axes."""
    if tensor.dim() != rank:
        raise ValueError(f"{op}: {name}: expected {rank} axes, got shape {list(tensor.shape)}")


def row_width(op: str, name: str, tensor: Tensor) -> int:
    """Return the size of the last axis, which must exist."""
    if tensor.dim() == 0:
        raise ValueError(f"{op}: {name}: expected at least 1 axis, got shape []")
    return tensor.shape[-1]
