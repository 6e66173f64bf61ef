"""A causal convolution of 2 to 4 taps over any number of channels, on :func:`onepass.kda_prepare`.

That kernel has four taps and whole heads of channels. Further channels are padded with zeros. For
fewer taps every input is given twice, so that the four span only the filter's own inputs: of
``a b c`` they see ``a b b c`` at the first ``c``, and ``b b c c`` at the second. Padding the filter
would not do, since zero times an older NaN or infinity is NaN.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from onepass.compat._arguments import pack, pad_rows, trim_rows
from onepass.delta import HEAD_SIZE, kda_prepare

MAX_WIDTH = 4
_HISTORY = MAX_WIDTH - 1


class Sequences(NamedTuple):
    """As in :func:`onepass.kda_prepare`. By default, sequence ``n`` reads and writes slot ``n``."""

    offsets: Tensor
    slots: Tensor | None = None
    has_history: Tensor | None = None
    destinations: Tensor | None = None


class Filter(NamedTuple):
    """Taps ``[C, width]``, which turn ``[B, T, C]`` into ``[B, C, T]`` with contiguous channels."""

    weight: Tensor
    bias: Tensor | None
    silu: bool

    @property
    def width(self) -> int:
        """The number of taps."""
        return self.weight.shape[1]

    def run_in_place(self, batch: Tensor, pool: Tensor, sequences: Sequences) -> Tensor:
        """Convolve, and update a pool ``[slots, C, width - 1]``."""
        if self.width == MAX_WIDTH and len(self.weight) % HEAD_SIZE == 0:
            return self.run(batch, pool, sequences)
        out, states = self.run_on_copy(batch, gather(pool, sequences.slots), len(pool), sequences)
        scatter(pool, sequences.slots, states)
        return out

    def run_on_copy(
        self, batch: Tensor, states: Tensor, slot_count: int, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        """Convolve after each sequence's state ``[N, C, width - 1]``, and return the new ones too.

        The copy has all of the pool's slots, so that the kernel checks the caller's own. Only those
        in use are filled.
        """
        wide = self.widen(states)
        copy = wide.new_empty((slot_count, *wide.shape[1:]))
        scatter(copy, sequences.slots, wide)
        out = self.run(batch, copy, sequences)
        wide = gather(copy, sequences.slots)[:, : len(self.weight)]
        return out, wide if self.width == MAX_WIDTH else wide[..., ::2][..., 1 - self.width :]

    def widen(self, states: Tensor) -> Tensor:
        """Return states ``[N, C, width - 1]`` as the kernel reads them."""
        if self.width < MAX_WIDTH:
            states = states.repeat_interleave(MAX_WIDTH + 1 - self.width, 2)[..., -_HISTORY:]
        return pad_rows(states.mT, HEAD_SIZE).mT

    def run(self, batch: Tensor, pool: Tensor, sequences: Sequences) -> Tensor:
        """Convolve with a pool in the form that :meth:`widen` gives."""
        x, weight = pad_rows(pack(batch), HEAD_SIZE), self.weight
        offsets, slots, has_history, destinations = sequences
        if self.width < MAX_WIDTH:
            x, offsets, weight = x.repeat_interleave(2, 0), 2 * offsets.long(), self._four_taps()
        if slots is None:
            slots = torch.arange(len(pool), device=pool.device)
        out = x.new_empty((len(x), x.shape[1] // HEAD_SIZE, HEAD_SIZE))
        no_heads = x.new_empty((len(x), 0, HEAD_SIZE))  # Every channel is a V channel.
        kda_prepare(
            x,
            pad_rows(weight.T, HEAD_SIZE).T.contiguous(),
            pool,
            offsets,
            slots,
            torch.ones_like(slots) if has_history is None else has_history,
            bias=None if self.bias is None else pad_rows(self.bias, HEAD_SIZE).contiguous(),
            dst_slots=destinations,
            activate=self.silu,
            normalize_qk=False,
            out=(no_heads, no_heads, out),
        )
        out = out.flatten(1) if self.width == MAX_WIDTH else out.flatten(1)[3 - self.width :: 2]
        return trim_rows(out, batch.shape[2]).contiguous().view(batch.shape).mT

    def _four_taps(self) -> Tensor:
        weight = self.weight.float()
        shared = weight.repeat_interleave(2, 1) / 2  # Two taps on one input share its weight.
        if self.width == 2:
            return shared
        return torch.cat([weight[:, :1], shared[:, 2:4], weight[:, 2:]], 1)


def gather(pool: Tensor, slots: Tensor | None) -> Tensor:
    """Return each sequence's state. That of padding is arbitrary."""
    return pool if slots is None else pool[slots.clamp(0, len(pool) - 1)]


def scatter(pool: Tensor, slots: Tensor | None, states: Tensor) -> None:
    """Store each sequence's state, but for padding, without the host learning which that is."""
    if slots is None:
        pool.copy_(states)
    elif len(slots):
        # Padding repeats a real sequence's store. If there is none, one slot gets its own contents.
        real = (slots >= 0) & (slots < len(pool))
        source = torch.arange(len(slots), device=pool.device).where(real, real.int().argmax())
        states = states.where(real[:, None, None], gather(pool, slots))
        pool[slots.clamp(0, len(pool) - 1)[source]] = states[source]
