"""Where the requests of a gqa call have their tokens and slots, if its values are valid."""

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


def requests_of(call):
    tokens, is_packed = call["q"].shape[-3], call.get("cu_seqlens") is not None
    offsets = call["cu_seqlens"].long() if is_packed else tokens * torch.arange(len(call["q"]) + 1)
    spans = offsets.diff()

    def given(name, default):
        return torch.zeros_like(spans) + default if call.get(name) is None else call[name].long()

    lengths = given("seq_lens", capacity_of(call)) + call.get("length_offset", 0)
    counts = given("q_lens", spans if is_packed else lengths.minimum(spans)) * (lengths != 0)
    ends = lengths * (counts > 0)
    pasts = ends - counts
    first_slots = given("first_slots", 0) * (counts > 0)
    begins = first_slots.maximum(pasts + 1 - (call.get("window") or _FAR))
    return Requests(offsets[:-1], counts, pasts, begins, ends)


def visibility(call, own_slots, slots):
    """Return ``[tokens, slots]``: what the window and the lookahead let each token see."""
    lookahead = call.get("lookahead", 0)
    ages = own_slots[:, None] - slots
    return (ages < (call.get("window") or _FAR)) & (
        ages >= -(_FAR if lookahead is None else lookahead)
    )


def places(call, batch, slots):
    """Return the page and the row of some slots."""
    pages, _, page_size, _ = call["k_cache"].shape
    if call.get("page_table") is None:
        return batch.clamp(max=pages - 1), slots
    return call["page_table"][batch, slots // page_size].long(), slots % page_size


def unused_positions(call):
    """Return a mask like ``positions`` of the tokens that see no key."""
    requests, lookahead = requests_of(call), call.get("lookahead", 0)
    batch, tokens, slots = requests.tokens()
    ends = requests.ends[batch].minimum(slots + 1 + (_FAR if lookahead is None else lookahead))
    is_unused = torch.ones(call["q"].shape[:-2], dtype=torch.bool)
    is_unused.view(-1)[tokens] = ends <= requests.begins[batch]
    return is_unused
