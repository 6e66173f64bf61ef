"""Reads a batch's padding from its attention mask, so that no layer needs a dense mask."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

MASK_KEY = "onepass_padding"
"""A patched backbone takes ``{MASK_KEY: padding}`` as its ``attention_mask``."""


class Padding(NamedTuple):
    """A causal mask in which each row's visible tokens are one run.

    No visible token looks at the padding on its right, so attention needs to know only the left.

    Attributes:
        first_slots: Integers ``[B]``: the padding on each row's left, or None if there is none.
        visible: Booleans ``[B, S]`` for this step's tokens, or None if none needs hiding.
        end_slots: Integers ``[B]``: where each row's run ends, or None if it does not.
    """

    first_slots: Tensor | None = None
    visible: Tensor | None = None
    end_slots: Tensor | None = None


def read_padding(
    mask: Tensor, tokens: int, past: int | Tensor, *, required: bool
) -> Padding | None:
    """Return the padding of a mask ``[B, past + tokens]``, or None if it hides anything else.

    Like transformers' own look at a mask, this waits for the device. A compiler or a graph capture
    cannot: there the answer is None, unless padding is ``required``, which the device then checks.
    """
    can_wait = _can_wait(mask)
    if not (can_wait or required):
        return None
    length = past + tokens
    is_whole = length <= mask.shape[1]  # transformers hides the keys beyond a mask's end.
    if can_wait and mask.all() and is_whole:
        return Padding()
    visible = mask.bool()
    runs = visible[:, 0] + (visible[:, 1:] > visible[:, :-1]).sum(1)
    is_padding = (runs <= 1).all() & is_whole
    if not can_wait:
        torch._assert_async(is_padding, "attention_mask: expected one run of ones in each row")
    elif not is_padding:
        return None
    first_slots = (visible.cumsum(1) == 0).sum(1)
    end_slots = first_slots + visible.sum(1)
    # A mask may go on beyond this step, but the ops take no slot that lies beyond the length.
    first_slots = first_slots.clamp(max=length)
    return Padding(first_slots, visible[:, -tokens:] if tokens > 1 else None, end_slots)


def has_read_mask(kwargs: Mapping[str, Any]) -> bool:
    """Return whether the backbone's padding comes from a tensor, whose reading waits if it can."""
    return isinstance(kwargs.get("attention_mask"), Tensor)


def may_hold_image(inputs: Tensor, kwargs: Mapping[str, Any]) -> bool:
    """Return whether some of these tokens may see later ones, as those of Gemma's images do."""
    types = kwargs.get("token_type_ids")
    if types is None or inputs.shape[1] == 1:
        return False
    return not _can_wait(types) or bool(types.any())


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
