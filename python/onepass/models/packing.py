"""Describes a step's tokens as the packed forms of the ops take them: one request after another."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Packing(NamedTuple):
    """Where each request lies among the ``T = B S`` tokens of a step.

    Attributes:
        offsets: Integers ``[N + 1]``: the ops' ``cu_seqlens``. Padding follows the last request.
        order: Integers ``[T]``: the token in each place, or None if no token moves.
        places: The inverse of ``order``.
    """

    offsets: Tensor
    order: Tensor | None = None
    places: Tensor | None = None

    def pack(self, x: Tensor) -> Tensor:
        """Return ``[B, S, ...]`` as ``[T, ...]``, in the requests' order."""
        return x.flatten(0, 1) if self.order is None else x.flatten(0, 1)[self.order]

    def unpack(self, x: Tensor, batch: int) -> Tensor:
        """Undo :meth:`pack`."""
        return torch.unflatten(x if self.places is None else x[self.places], 0, (batch, -1))


def pack_rows(x: Tensor, visible: Tensor | None) -> Packing:
    """Make a request of each row of ``x`` ``[B, S, ...]``, with only its ``visible`` tokens."""
    if visible is None:
        return Packing(torch.arange(len(x) + 1, device=x.device) * x.shape[1])
    visible = visible.to(x.device, torch.bool).expand(x.shape[:2])
    order = (~visible).flatten().byte().argsort(stable=True)
    return Packing(F.pad(visible.sum(1).cumsum(0), (1, 0)), order, order.argsort())


def locate(offsets: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Return each token's request and its index there. Padding continues the last request."""
    places = torch.arange(tokens, device=offsets.device, dtype=offsets.dtype)
    requests = torch.searchsorted(offsets[1:-1], places, right=True)
    return requests, places - offsets[requests]


def named_samples(x: Tensor, kwargs: Mapping[str, Any]) -> Packing | None:
    """Return the samples into which ``cu_seq_lens_q`` or ``seq_idx`` divide ``x`` ``[B, S, ...]``.

    The end of a row ends a sample. This waits for the device, unless it is being compiled.
    """
    if (given := kwargs.get("cu_seq_lens_q")) is not None:
        offsets = torch.cat([given.to(x.device).flatten(), pack_rows(x, None).offsets])
        if torch.compiler.is_compiling():
            return Packing(offsets.sort().values)
        offsets = offsets.unique()
        if offsets[[0, -1]].tolist() != [0, x.shape[:2].numel()]:
            raise ValueError(
                f"cu_seq_lens_q: expected offsets from 0 to {x.shape[:2].numel()}, "
                f"got {int(given.min())} to {int(given.max())}"
            )
        return Packing(offsets)
    if (numbers := kwargs.get("seq_idx")) is not None:
        return split_rows(x, numbers.diff() != 0)
    return None


def split_rows(x: Tensor, ends: Tensor) -> Packing:
    """Divide the rows of ``x`` after each token that ``ends`` ``[B or 1, S - 1]`` marks."""
    ends = F.pad(ends.to(x.device).expand(len(x), -1), (0, 1), value=True)
    return Packing(F.pad(ends.flatten().nonzero().flatten() + 1, (1, 0)))
