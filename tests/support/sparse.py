"""Calls and references for sparse_attention."""

import math

import torch

import onepass
from support.call import Call
from support.compare import FLOAT32_ERROR, assert_rounded
from support.sparse_cache import FP8_FORMATS, nan_cache, read_rows, row_count, write_rows
from support.tensors import poisoned

PLAIN_LAYOUTS = ["256", "512", "576"]
LAYOUTS = [*PLAIN_LAYOUTS, *FP8_FORMATS]
"""A layout is a plain row's channels, or an FP8 format."""

_QUERIES_AT_ONCE = 64


def channels_of(layout):
    return FP8_FORMATS[layout].channels if layout in FP8_FORMATS else int(layout)


def random_lists(queries, width, capacity=1024):
    """Return lists that are independent of each other, unordered, and may repeat a row."""
    return torch.randint(capacity, (queries, width), dtype=torch.int32)


def overlapping_lists(queries, width, capacity):
    """Return lists like a model's: each is the one before it with a few rows replaced.

    Entry 0 is the query's own row, ``capacity - queries + query``, which no other lists.
    """
    shared = capacity - queries
    replaced = torch.rand(queries, width) < 0.05
    last_change = (replaced * torch.arange(queries)[:, None]).cummax(0).values
    # Every entry draws from rows of its own, so no list repeats one.
    rows = random_lists(queries, width, shared // width) * width + torch.randperm(width)
    lists = rows.gather(0, last_change).gather(1, torch.rand(queries, width).argsort(1))
    lists[:, 0] = shared + torch.arange(queries)
    return lists.int()


def in_runs(lists):
    """Return lists in which each entry has become a run of four rows, as a pool of tokens does."""
    return (4 * lists[..., None] + torch.arange(4)).flatten(1).int()


def _followed(indices, lengths, capacity):
    """Return which entries name a row."""
    followed = (indices >= 0) & (indices < capacity)
    if lengths is not None:
        followed &= torch.arange(indices.shape[1]) < lengths[:, None]
    return followed


def key_list(
    dtype,
    indices,
    layout,
    *,
    kv_heads=1,
    capacity=1024,
    page_size=64,
    lengths=None,
    separate_v=False,
    rows=None,
    ue8m0=False,
    **gaps,
):
    """Return ``k``, ``indices``, ``v`` and ``lengths``. All that no list follows holds NaN.

    ``rows``, ``[capacity, Hkv, D]``, replaces the random keys.
    """
    row_format = layout if layout in FP8_FORMATS else None
    size = channels_of(layout)
    slots = indices[_followed(indices, lengths, capacity)].unique().long()

    def cache(rows):
        shape = (capacity // page_size, page_size, kv_heads, size)
        cache = nan_cache(dtype, shape, row_format, **gaps)
        listed = torch.randn(len(slots), kv_heads, size) if rows is None else rows[slots]
        write_rows(cache, slots, listed.to(dtype), row_format, ue8m0, spare=255)
        return cache

    v = cache(None)[..., :512] if separate_v else None
    return {"k": cache(rows), "indices": indices, "v": v, "lengths": lengths}


def _flat_sparse_attention(
    *, extra_k=None, extra_indices=None, extra_v=None, extra_lengths=None, **args
):
    """The operation with every tensor as an argument, under the name that errors give it."""
    if extra_k is not None:
        args["extra_keys"] = onepass.KeyList(extra_k, extra_indices, extra_v, extra_lengths)
    return onepass.sparse_attention(**args)


def sparse_call(dtype, indices, layout="512", *, heads=(8, 1), extra=None, **cache_options):
    """Return a call that also asks for both statistics. ``extra`` comes from :func:`key_list`."""
    (q_heads, kv_heads), queries, size = heads, len(indices), channels_of(layout)
    args = {
        "q": torch.randn(queries, q_heads, size, dtype=dtype),
        **key_list(dtype, indices, layout, kv_heads=kv_heads, **cache_options),
        **{f"extra_{name}": tensor for name, tensor in (extra or {}).items()},
        "row_format": layout if layout in FP8_FORMATS else None,
        "scale": size**-0.5,
        "out": poisoned(queries, q_heads, min(size, 512), dtype=dtype),
        "log_sum_exp": poisoned(queries, q_heads, dtype=torch.float32),
        "max_scores": poisoned(queries, q_heads, dtype=torch.float32),
    }
    return Call(_flat_sparse_attention, args, updates=("log_sum_exp", "max_scores"))


def _listed_rows(call, prefix):
    """Return the keys and values that any query lists, and how often each query does."""
    cache, indices, values = (call.get(prefix + name) for name in ("k", "indices", "v"))
    followed = _followed(indices, call.get(prefix + "lengths"), row_count(cache))
    slots, columns = indices[followed].long().unique(return_inverse=True)
    counts = torch.zeros(len(indices), len(slots), dtype=torch.float64)
    counts.index_put_(
        (followed.nonzero()[:, 0], columns), counts.new_ones(len(columns)), accumulate=True
    )
    k = read_rows(cache, slots, call["row_format"])
    return k, k[..., :512] if values is None else read_rows(values, slots), counts.T


def _operands(call):
    """Return keys and values ``[rows, Hkv, D]`` and counts ``[T, rows]``, over both lists."""
    prefixes = [""] if call.get("extra_k") is None else ["", "extra_"]
    lists = [_listed_rows(call, prefix) for prefix in prefixes]
    k, v, counts = (torch.cat(parts) for parts in zip(*lists, strict=True))
    return k, v, counts.T


def _products(q, k):
    return torch.einsum("ihgd,jhd->ihgj", q.unflatten(1, (k.shape[1], -1)), k).flatten(1, 2)


def _weighted_sums(weights, v):
    by_kv_head = weights.unflatten(1, (v.shape[1], -1))
    return torch.einsum("ihgj,jhd->ihgd", by_kv_head, v).flatten(1, 2)


def _softmax(call, logits):
    sinks = call.get("sinks")
    sinks = torch.full(logits.shape[1:2], -math.inf) if sinks is None else sinks
    sinks = sinks.double()[:, None].expand(len(logits), -1, 1)
    return torch.cat((logits, sinks), -1).softmax(-1).nan_to_num(0)[..., :-1]


def exact_output(call):
    """Return the formula's result in float64."""
    k, v, counts = _operands(call)
    logits = call["scale"] * _products(call["q"].double(), k) + counts.log()[:, None]
    return _weighted_sums(_softmax(call, logits), v)


def _assert_queries(call, queries, k, v, counts, row_rounding):
    """Judge the results of some queries. Errors that are independent add up as squares."""
    q = call["q"][queries].double()
    scores = call["scale"] * _products(q, k)
    score_errors = (
        abs(call["scale"]) * (FLOAT32_ERROR + row_rounding) * _products(q**2, k**2).sqrt()
    )
    logits = scores + counts.log()[:, None]

    # As for the other attention operations, allow seven standard deviations of what rounding the
    # weights does. The worst case is no use as a bound: in a long list it would hide a dropped row.
    weights = _softmax(call, logits)
    exact = _weighted_sums(weights, v)
    rounding = torch.finfo(call["out"].dtype).eps / 2
    variances = weights**2 * (rounding**2 + row_rounding**2 + score_errors**2)
    sum_errors = (logits.softmax(-1).nan_to_num(0) * score_errors).norm(dim=-1)
    slack = 4 * _weighted_sums(variances, v**2).sqrt()
    slack += (rounding + 4 * sum_errors[..., None]) * exact.abs()
    slack += FLOAT32_ERROR * _weighted_sums(weights, v.abs().mean(-1, keepdim=True))
    assert_rounded(call["out"][queries], exact, slack, "out")

    def assert_statistic(name, exact, slack):
        if call[name] is not None:
            slack = slack + FLOAT32_ERROR * (1 + exact.nan_to_num(neginf=0).abs())
            assert_rounded(call[name][queries], exact, slack, name)

    def highest(scores):
        scores = scores.masked_fill(counts[:, None] == 0, -math.inf)
        return torch.nn.functional.pad(scores, (0, 1), value=-math.inf).amax(-1)

    assert_statistic("log_sum_exp", logits.logsumexp(-1), 4 * sum_errors)
    peak = highest(scores)
    assert_statistic("max_scores", peak, (highest(scores + 4 * score_errors) - peak).nan_to_num(0))


def assert_sparse(call, spoiled=()):
    """Judge a call that has run. The queries in ``spoiled`` list a row that is not finite."""
    k, v, counts = _operands(call)
    bad_rows = ~torch.cat((k, v), -1).flatten(1).isfinite().all(1)
    is_spoiled = counts[:, bad_rows].any(1)
    assert is_spoiled.nonzero()[:, 0].tolist() == list(spoiled)
    assert not call["out"][is_spoiled].isfinite().all(-1).any(), "a bad row went unnoticed"

    k, v, counts = k[~bad_rows], v[~bad_rows], counts[:, ~bad_rows]
    # The GPU may round code * scale, which is exact only if the scale is a power of two.
    is_inexact = k.is_cuda and not torch.equal(k, k.to(call["q"].dtype).double())
    row_rounding = torch.finfo(call["q"].dtype).eps / 2 if is_inexact else 0
    healthy = (~is_spoiled).nonzero()[:, 0]
    for first in range(0, len(healthy), _QUERIES_AT_ONCE):
        queries = healthy[first : first + _QUERIES_AT_ONCE]
        seen = counts[queries].any(0)
        _assert_queries(call, queries, k[seen], v[seen], counts[queries][:, seen], row_rounding)


def check_sparse(call, spoiled=()):
    call.run_guarded()
    assert_sparse(call, spoiled)
