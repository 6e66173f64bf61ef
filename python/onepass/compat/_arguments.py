"""What the compatibility layers share in checking and translating arguments and results."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def refuse_options(op: str, **options: object) -> None:
    """Raise if any of these options is in use, which is to say neither None nor False."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{op}: {name}: onepass does not support this option")


def require_shape(op: str, name: str, tensor: Tensor, *shape: int) -> None:
    """Raise unless ``tensor`` has exactly this shape."""
    if tensor.shape != shape:
        raise ValueError(f"{op}: {name}: expected shape {list(shape)}, got {list(tensor.shape)}")


def usable_with(activation: Tensor, tensor: Tensor) -> Tensor:
    """Return a weight or gate of the other 16-bit type, as autocast leaves them, in float32."""
    is_other = {tensor.dtype, activation.dtype} == {torch.float16, torch.bfloat16}
    return tensor.float() if is_other else tensor


def contiguous_rows(tensor: Tensor) -> Tensor:
    """Return a tensor with a contiguous last axis, copying only if needed."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def pack(tensor: Tensor) -> Tensor:
    """Return ``[B, T, ...]`` as ``[B * T, ...]`` with contiguous rows, copying only if needed."""
    return contiguous_rows(tensor.flatten(0, 1))


def pad_rows(tensor: Tensor, multiple: int) -> Tensor:
    """Pad the last axis with zeros to a multiple of this size, copying only if needed."""
    missing = -tensor.shape[-1] % multiple
    return F.pad(tensor, (0, missing)) if missing else tensor


def trim_rows(tensor: Tensor, size: int) -> Tensor:
    """Undo :func:`pad_rows`. The result is dense, so that callers can view it in any shape."""
    return tensor if tensor.shape[-1] == size else tensor[..., :size].contiguous()


def equal_offsets(tensor: Tensor) -> Tensor:
    """Return where each sequence of ``[B, T, ...]`` starts once it is packed, and then the end."""
    batch, tokens = tensor.shape[:2]
    return torch.arange(batch + 1, device=tensor.device) * tokens


def flip_empty(lse: Tensor) -> Tensor:
    """Turn the ``-inf`` of queries with no keys into ``+inf``, in one kernel."""
    return lse.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=math.inf)
