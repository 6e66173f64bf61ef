"""Calls and references for top_k, and what a selection must satisfy."""

import math

import torch
import torch.nn.functional as F

import onepass
from support.call import Call
from support.compare import assert_same_bits
from support.tensors import guarded, poisoned


def in_range(scores, starts=None, ends=None):
    """Return which columns of each row compete."""
    columns = torch.arange(scores.shape[1], device=scores.device)
    inside = torch.ones_like(scores, dtype=torch.bool)
    if starts is not None:
        inside &= columns >= starts[:, None]
    if ends is not None:
        inside &= columns < ends[:, None]
    return inside


def top_k_call(scores, k, *, starts=None, ends=None, offset=0):
    """Return a call on a copy of ``scores``. Outside the ranges it has +inf, which would win."""
    scores = scores.where(in_range(scores, starts, ends), math.inf)
    args = {"scores": guarded(scores, offset=offset), "k": k, "starts": starts, "ends": ends}
    indices = poisoned(len(scores), k, dtype=torch.int32)
    return Call(onepass.top_k, args | {"indices": indices}, outputs=("indices",))


def best_columns(scores, inside, k):
    """Return the one right answer as int64 ``[R, k]``, by counting from the k-th highest score."""
    scores = scores.double()
    has_nan = (inside & scores.isnan()).any(1) & (inside.sum(1) > k)
    scores = scores.where(inside & ~scores.isnan(), -math.inf)
    chosen = torch.zeros_like(inside)
    if taken := min(k, scores.shape[1]):
        least = scores.topk(taken, sorted=False).values.amin(1, keepdim=True)
        above, tied = scores > least, inside & (scores == least)
        chosen = above | (tied & (tied.cumsum(1) <= k - above.sum(1, keepdim=True)))
    rows, columns = chosen.nonzero(as_tuple=True)
    lists = rows.new_full((len(scores), k), -1)
    lists[rows, chosen.cumsum(1)[rows, columns] - 1] = columns
    return lists.masked_fill(has_nan[:, None], -2)


def assert_top_k(call):
    inside = in_range(call["scores"], call["starts"], call["ends"])
    assert_same_bits(call["indices"], best_columns(call["scores"], inside, call["k"]).int())


def check_top_k(call):
    call.run_guarded()
    assert_top_k(call)


def listed(lists, columns):
    """Return which of ``columns`` each row of lists names, ignoring -1."""
    named = lists.new_zeros((*lists.shape[:-1], columns + 1), dtype=torch.bool)
    return named.scatter_(-1, lists.long() + 1, True)[..., 1:]


def assert_best_within(lists, scores, inside, slack):
    """Require full lists, in any order, whose worst score is within ``slack`` of the best left."""
    chosen = listed(lists, scores.shape[-1])
    assert not (chosen & ~inside).any()
    assert torch.equal((lists >= 0).sum(-1), chosen.sum(-1))
    assert torch.equal(chosen.sum(-1), inside.sum(-1).clamp(max=lists.shape[-1]))
    worst_chosen = F.pad(scores.where(chosen, math.inf), (0, 1), value=math.inf).amin(-1)
    best_left = F.pad(scores.where(inside & ~chosen, -math.inf), (0, 1), value=-math.inf).amax(-1)
    assert (best_left - worst_chosen <= slack).all()
