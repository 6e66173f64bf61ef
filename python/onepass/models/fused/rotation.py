"""RoPE in PyTorch, for the rows of ops that do not rotate them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """A step's angles, laid out so that rotating takes three launches.

    Attributes:
        cos: ``[B or 1, S, 1, R / 2, 2]`` for interleaved pairs, or ``[B or 1, S, 1, 2, R / 2]``.
        sin: Like ``cos``, and negated for the first channel of each pair.
        axis: The axis of size 2.
    """

    cos: Tensor
    sin: Tensor
    axis: int

    @classmethod
    def interleaved(cls, cos: Tensor, sin: Tensor) -> "Rotation":
        """Lay out transformers' tables ``[B or 1, S, R]``, which hold each angle in both halves."""
        cos, sin = (table[:, :, None, : table.shape[2] // 2] for table in (cos, sin))
        return cls(torch.stack([cos, cos], -1), torch.stack([-sin, sin], -1), -1)

    def half_split(self) -> "Rotation":
        """Return these interleaved angles for the pairs ``(c, c + R / 2)``."""
        return Rotation(self.cos.mT, self.sin.mT, -2)

    def run(self, start: int, tokens: int) -> "Rotation":
        """Return the angles of a run of tokens."""
        part = slice(start, start + tokens)
        return Rotation(self.cos[:, part], self.sin[:, part], self.axis)

    def rotate(self, x: Tensor) -> Tensor:
        """Return ``[B, S, H, R]`` rotated."""
        pairs = x.unflatten(3, self.cos.shape[3:])
        return torch.addcmul(pairs * self.cos, pairs.flip(self.axis), self.sin).flatten(3)
