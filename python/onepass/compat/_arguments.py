"""What the compatibility layers share in checking and translating arguments and results."""

import math

import torch
from torch import Tensor


def refuse_options(op: str, **options: object) -> None:
    """Raise if any of these options is in use, which is to say neither None nor False."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{op}: {name}: onepass does not support this option")


def refuse_gradients(op: str, *tensors: Tensor | None) -> None:
    """Raise if autograd is recording. With no backward pass, gradients would stop here unseen."""
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        raise RuntimeError(
            f"{op}: onepass has no backward pass; "
            "call it under torch.no_grad() or torch.inference_mode()"
        )


def require_shape(op: str, name: str, tensor: Tensor, *shape: int) -> None:
    """Raise unless ``tensor`` has exactly this shape."""
    if tensor.shape != shape:
        raise ValueError(f"{op}: {name}: expected shape {list(shape)}, got {list(tensor.shape)}")


def pack(tensor: Tensor) -> Tensor:
    """Return ``[B, T, ...]`` as ``[B * T, ...]`` with contiguous rows, copying only if needed."""
    packed = tensor.flatten(0, 1)
    return packed if packed.stride(-1) == 1 else packed.contiguous()


def equal_offsets(tensor: Tensor) -> Tensor:
    """Return where each sequence of ``[B, T, ...]`` starts once it is packed, and then the end."""
    batch, tokens = tensor.shape[:2]
    return torch.arange(batch + 1, device=tensor.device) * tokens


def flip_empty(lse: Tensor) -> Tensor:
    """Turn the ``-inf`` of queries with no keys into ``+inf``, in one kernel."""
    return lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)
