"""Reads a batch's padding from its attention mask, so that no layer needs a dense mask."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from onepass.models.packing import Packing

MASK_KEY = "onepass_padding"
"""A patched backbone takes ``{MASK_KEY: padding}`` as its ``attention_mask``."""


class Padding(NamedTuple):
    """What each token of a causal step sees, in place of a dense mask.

    Attributes:
        first_slots: Integers ``[B]``: the padding on each row's left, or None if there is none.
        visible: Booleans ``[B, S]`` for this step's tokens, or None if none needs hiding.
        mask: Booleans ``[B, slots or more]`` for all tokens. None means that all padding is on the
            left, and that each row's newest token is visible.
        samples: The samples, if the rows are packed. They have neither padding nor a cache.
    """

    first_slots: Tensor | None = None
    visible: Tensor | None = None
    mask: Tensor | None = None
    samples: Packing | None = None


def is_bidirectional(config: Any, kwargs: Mapping[str, Any]) -> bool:
    """Return whether a backbone's call asks for attention that is not causal."""
    return kwargs.get("is_causal", getattr(config, "is_causal", None)) is False


def is_padding_mask(mask: object) -> TypeGuard[Tensor]:
    """Return whether it is a mask ``[B, slots]``, as a tokenizer makes."""
    return isinstance(mask, Tensor) and mask.dim() == 2


def read_padding(
    mask: Tensor, tokens: int, past: int | Tensor, *, required: bool
) -> Padding | None:
    """Return the padding of a mask ``[B, past + tokens]``, or None if it takes a dense mask.

    ``gqa`` needs each row's visible tokens to be one run, since none of those looks at the padding
    on its right. Like transformers' own look at a mask, finding that out waits for the device. A
    compiler or a graph capture cannot, and gets None. Attention for which padding is ``required``
    takes gaps too, and so needs no wait.
    """
    can_wait = _can_wait(mask)
    if not (can_wait or required):
        return None
    length = past + tokens
    is_whole = length <= mask.shape[1]  # transformers hides the keys beyond a mask's end.
    if isinstance(is_whole, Tensor) and not can_wait:
        torch._assert_async(is_whole, "attention_mask: expected a column for every token")
    elif not is_whole:
        return None
    if can_wait and mask.all():
        return Padding()
    mask = mask.bool()
    # A mask may go on beyond this step, but the ops take no slot that lies beyond the length.
    first_slots = (mask.cumsum(1) == 0).sum(1).clamp(max=length)
    if can_wait and ((mask[:, 1:] >= mask[:, :-1]).all(1) & (first_slots < length)).all():
        return Padding(first_slots, new_columns(mask, tokens, past) if tokens > 1 else None)
    if not required and (mask[:, 0] + (mask[:, 1:] > mask[:, :-1]).sum(1) > 1).any():
        return None
    return Padding(first_slots, new_columns(mask, tokens, past), mask)


def new_columns(x: Tensor, tokens: int, past: int | Tensor) -> Tensor:
    """Return the columns of ``[B, slots]`` that belong to a step's tokens."""
    if not isinstance(past, Tensor):
        return x[:, past : past + tokens]
    slots = torch.arange(tokens, device=x.device) + past.to(x.device)
    return x[:, slots.clamp(max=x.shape[1] - 1)]


def has_read_mask(kwargs: Mapping[str, Any]) -> bool:
    """Return whether the backbone's padding comes from a tensor, whose reading waits if it can."""
    return isinstance(kwargs.get("attention_mask"), Tensor)


def may_hold_image(inputs: Tensor, kwargs: Mapping[str, Any]) -> bool:
    """Return whether some of these tokens may see later ones, as those of Gemma's images do."""
    types = kwargs.get("token_type_ids")
    if types is None or inputs.shape[1] == 1:
        return False
    return not _can_wait(types) or bool(types.any())


def read_jumps(positions: Tensor) -> Tensor | None:
    """Return where the next position is not one higher, or None if the host cannot wait for it."""
    return positions.diff() != 1 if _can_wait(positions) else None


def require_all(valid: Tensor, message: str, *, has_waited: bool) -> None:
    """Raise unless all is ``valid``. A GPU checks that itself, unless the step ``has_waited``."""
    if not (_can_wait(valid) and (has_waited or not valid.is_cuda)):
        torch._assert_async(valid.all(), message)
    elif not valid.all():
        raise ValueError(message)


def _can_wait(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not (
        tensor.is_cuda and torch.cuda.is_current_stream_capturing()
    )
