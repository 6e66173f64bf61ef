"""Where the requests of a gqa call have their tokens and slots, whatever its indices hold."""

from typing import NamedTuple

import torch
from torch import Tensor

_FAR = 2**40  # Beyond any slot, and far from overflow.


class Requests(NamedTuple):
    """One entry per request. Tokens are counted along ``q`` with its token axes flattened."""

    starts: Tensor  # Its first token.
    counts: Tensor  # Its tokens that are not padding.
    pasts: Tensor  # The slot of its first token.
    begins: Tensor  # Its tokens see the slots in [begin, end) between them.
    ends: Tensor

    def tokens(self):
        """Return the request, the index and the slot of every token that is not padding."""
        batch, slots = _ranges(self.pasts, self.pasts + self.counts)
        return batch, slots + (self.starts - self.pasts)[batch], slots

    def seen_slots(self, *, with_new):
        """Return the request and the number of every slot that some token sees."""
        return _ranges(self.begins, self.ends if with_new else self.pasts.minimum(self.ends))


def _ranges(begins, ends):
    """Join ranges, and return for each member the index of its range, and its value."""
    sizes = (ends - begins).clamp(min=0)
    owners = torch.repeat_interleave(sizes)
    return owners, torch.arange(len(owners)) + (begins + sizes - sizes.cumsum(0))[owners]


def capacity_of(call):
    table = call.get("page_table")
    return call["k_cache"].shape[2] * (1 if table is None else table.shape[1])


def _longest(call):
    limits = [capacity_of(call)]
    if call.get("bias") is not None:
        limits.append(call["bias"].shape[-1])
    if call.get("cos") is not None and call.get("positions") is None:
        limits.append(len(call["cos"]))
    return min(limits)


def requests_of(call):
    tokens, is_packed = call["q"].shape[-3], call.get("cu_seqlens") is not None
    if is_packed:
        offsets = call["cu_seqlens"].long().clamp(0, tokens)
    else:
        offsets = tokens * torch.arange(len(call["q"]) + 1)
    spans = offsets.diff().clamp(min=0)

    def given(name, default):
        if call.get(name) is None:
            return torch.zeros_like(spans) + default
        return call[name].long().clamp(-_FAR, _FAR)

    lengths = given("seq_lens", capacity_of(call)) + call.get("length_offset", 0)
    is_valid = (lengths >= 0) & (lengths <= _longest(call))
    is_valid &= spans <= (call.get("max_tokens") or tokens)
    counts = given("q_lens", spans if is_packed else lengths).clamp(min=0).minimum(spans) * is_valid
    ends = lengths * (counts > 0)
    pasts = ends - counts
    begins = given("first_slots", 0).clamp(min=0).maximum(pasts + 1 - (call.get("window") or _FAR))
    return Requests(offsets[:-1], counts, pasts, begins, ends)


def visibility(call, own_slots, slots):
    """Return ``[tokens, slots]``: what the window and the lookahead let each token see."""
    lookahead = call.get("lookahead", 0)
    ages = own_slots[:, None] - slots
    return (ages < (call.get("window") or _FAR)) & (
        ages >= -(_FAR if lookahead is None else lookahead)
    )


def places(call, batch, slots):
    """Return the page and the row of some slots, and whether that page exists."""
    pages, _, page_size, _ = call["k_cache"].shape
    if call.get("page_table") is None:
        return batch.clamp(max=pages - 1), slots, torch.ones_like(slots, dtype=torch.bool)
    entries = call["page_table"][batch, slots // page_size].long()
    exists = (entries >= 0) & (entries < pages)
    return entries * exists, slots % page_size, exists
