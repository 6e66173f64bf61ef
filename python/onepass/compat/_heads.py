"""Fits a delta layer's heads of any size to the kernels' 128 keys and 128 values.

A key channel that is zero in q and k adds to no sum. Value channels do not interact at all, so a
wide head is several heads with the same keys and gates. Heads of 128 by 128 are never copied.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from onepass.compat._arguments import pad_rows, trim_rows
from onepass.delta import HEAD_SIZE


class Heads(NamedTuple):
    """The caller's ``Hv`` heads of ``K`` keys and ``V`` values."""

    number: int
    key_size: int
    value_size: int

    @property
    def parts(self) -> int:
        """How many of the kernels' heads make up each of these."""
        return -(-self.value_size // HEAD_SIZE)

    @property
    def fit(self) -> bool:
        """Whether these are the kernels' own, which then costs a decode step no further views."""
        return self.key_size == self.value_size == HEAD_SIZE

    def state_shape(self, v_first: bool) -> tuple[int, ...]:
        """Return ``(Hv, K, V)``, or ``(Hv, V, K)`` with ``v_first``."""
        sizes = (self.key_size, self.value_size)
        return self.number, *(sizes[::-1] if v_first else sizes)

    def widen_keys(self, keys: Tensor) -> Tensor:
        """Return queries or keys ``[T, H, K]`` as ``[T, H, 128]``."""
        return pad_rows(keys, HEAD_SIZE)

    def widen_values(self, values: Tensor) -> Tensor:
        """Return ``[T, Hv, V]`` as ``[T, Hv * parts, 128]``."""
        if self.fit:
            return values
        return self._split(values).flatten(1, 2)

    def narrow_values(self, values: Tensor) -> Tensor:
        """Undo :meth:`widen_values`."""
        if self.fit:
            return values
        return trim_rows(self._by_head(values).flatten(2), self.value_size)

    def widen_gate(self, gate: Tensor) -> Tensor:
        """Return ``[T, Hv]`` or ``[T, Hv, K]`` for each of the kernels' heads."""
        gate = self.widen_keys(gate) if gate.dim() == 3 else gate
        return gate if self.parts == 1 else gate.repeat_interleave(self.parts, 1)

    def new_pool(
        self, slots: int, initial: Tensor | None, v_first: bool, device: torch.device
    ) -> Tensor:
        """Return float32 ``[slots, Hv * parts, 128 keys, 128 values]`` for an op to update.

        It holds zeros, or ``initial``, whose states have :meth:`state_shape`. The pool has their
        order of keys and values in memory.
        """
        shape = (slots, self.number * self.parts, HEAD_SIZE, HEAD_SIZE)
        memory = torch.empty(shape, dtype=torch.float32, device=device)
        pool = memory.mT if v_first else memory
        if initial is None:
            memory.zero_()
        elif self.fit:
            memory.copy_(initial)
        else:
            rows = self.widen_keys(initial if v_first else initial.mT).mT  # [slots, Hv, 128, V]
            self._by_head(pool).copy_(self._split(rows).transpose(2, 3))
        return pool

    def narrow_states(self, pool: Tensor, v_first: bool) -> Tensor:
        """Return a pool's states, dense and in :meth:`state_shape`."""
        if not self.fit:
            joined = self._by_head(pool).transpose(2, 3).flatten(3)
            pool = joined[..., : self.key_size, : self.value_size]
        return (pool.mT if v_first else pool).contiguous()

    def _split(self, values: Tensor) -> Tensor:
        """Return ``[..., V]`` as ``[..., parts, 128]``."""
        return torch.unflatten(pad_rows(values, HEAD_SIZE), -1, (self.parts, HEAD_SIZE))

    def _by_head(self, tensor: Tensor) -> Tensor:
        """View ``[N, Hv * parts, ...]`` as ``[N, Hv, parts, ...]``."""
        return torch.unflatten(tensor, 1, (self.number, self.parts))
