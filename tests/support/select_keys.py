"""Calls and references for select_keys."""

import torch

import onepass
from support.call import Call
from support.compare import assert_same_bits
from support.fp8 import quantize
from support.select_cache import (
    E4M3,
    KEY_SIZE,
    empty_cache,
    load_keys,
    new_tokens,
    poison_padding_,
    requests_of,
    rotated,
    store_keys,
)
from support.tensors import ints, poisoned
from support.top_k import assert_best_within, best_columns

TYPES = {
    "bf16": (torch.bfloat16, torch.bfloat16),
    "fp16": (torch.float16, torch.float16),
    "fp8": (E4M3, E4M3),
    "bf16-fp8": (torch.bfloat16, E4M3),
    "fp16-fp8": (torch.float16, E4M3),
}
"""The types of q and of the cache."""

_PRODUCTS_AT_ONCE = 2**25


def select_call(
    types,
    lengths,
    tokens=1,
    *,
    k=8,
    heads=4,
    exact=True,
    weight_type=torch.float32,
    margins=(0, 0),
    page_size=None,
    capacity=None,
    pages=None,
    **options,
):
    """Return a call in which all that should go unread is NaN.

    With ``exact``, values are small integers and scales powers of two. Every sum is then exact even
    in an FP8 tensor core, and many scores tie.
    """

    def values(*shape):
        return torch.randint(-2, 3, shape).float() if exact else torch.randn(shape)

    def scales(*shape):
        return (1 << torch.randint(3, shape)) / 2 if exact else 0.5 + torch.rand(shape)

    q_type, cache_type = TYPES[types]
    pool_size, listing = options.get("pool_size", 1), options.get("listing", "pools")
    leading, cu_seqlens = new_tokens(len(lengths), tokens, margins)
    key_counts = [length // pool_size for length in lengths]
    args = empty_cache(cache_type, key_counts, page_size=page_size, capacity=capacity, pages=pages)
    for request, count in enumerate(key_counts):
        keys = values(count, KEY_SIZE).to(cache_type)
        store_keys(args, request, keys, scales(count) if cache_type == E4M3 else None)
    args |= {"seq_lens": ints(lengths), "k": k, "cu_seqlens": cu_seqlens, "listing": listing}
    args |= ({"ue8m0": exact} if q_type != cache_type else {}) | options

    q = (values(*leading, heads, KEY_SIZE) * scales(*leading, heads, 1)).to(q_type)
    weights = (values(*leading, heads) + 0.5).to(weight_type)
    queries = {"q": q, "weights": weights}
    queries = {name: poison_padding_(tensor, args, leading) for name, tensor in queries.items()}
    width = k if listing == "pools" else k * pool_size
    width += pool_size - 1 if listing == "tokens_and_tail" else 0
    results = {
        "indices": poisoned(*leading, width, dtype=torch.int32),
        "counts": poisoned(*leading, dtype=torch.int32),
    }
    return Call(onepass.select_keys, queries | args | results, ("indices",), updates=("counts",))


def _queries(call):
    """Return q as the product takes it, and the weights, in float64 and with one token axis."""
    q = call["q"]
    if q.dtype != call["cache"].dtype:
        q = rotated(q) if call.get("hadamard") else q
        codes, scales = quantize(q, call.get("ue8m0", False), call.get("amax_floor", 1e-10))
        q = codes.double() * scales
    return q.double().flatten(0, -3), call["weights"].double().flatten(0, -2)


def scored_runs(call):
    """Yield runs of real tokens with their float64 scores, visible pools and a bound on sums."""
    q, weights = _queries(call)
    pool_size = call.get("pool_size", 1)
    for request, own, positions in requests_of(call, call["q"].shape[:-2]):
        keys = load_keys(call, request, (int(positions[-1]) + 1) // pool_size)
        longest = keys.norm(dim=1).max() if len(keys) else 0
        step = max(_PRODUCTS_AT_ONCE // (q.shape[1] * max(len(keys), 1)), 1)
        all_rows = torch.arange(own.start, own.stop)
        for rows, run in zip(all_rows.split(step), positions.split(step), strict=True):
            scores = ((q[rows] @ keys.T).relu_() * weights[rows, :, None]).sum(1)
            visible = torch.arange(len(keys)) < (run[:, None] + 1) // pool_size
            bound = (q[rows].norm(dim=2) * weights[rows].abs()).sum(1) * longest
            yield request, rows, run, scores, visible, bound


def _expanded(call, pools, positions):
    """Return the lists that ``listing`` makes of selected pools, before any mapping to rows."""
    pool_size, listing = call.get("pool_size", 1), call.get("listing", "pools")
    if listing == "pools":
        return pools
    offsets = torch.arange(pool_size)
    tokens = (pools[..., None] * pool_size + offsets).where(pools[..., None] >= 0, -1).flatten(1)
    if listing == "tokens":
        return tokens
    tail = (positions[:, None] + 1) // pool_size * pool_size + offsets[:-1]
    tokens = torch.cat((tokens, tail.where(tail <= positions[:, None], -1)), 1)
    return tokens.gather(1, (tokens < 0).byte().argsort(dim=1, stable=True))


def _mapped(call, request, indices):
    """Return each index's row of the attention's cache, and keep the padding."""
    rows, listed = indices, indices >= 0
    if call.get("row_offsets") is not None:
        rows = rows + call["row_offsets"][request].long()
    if call.get("row_table") is not None:
        size, table = call["row_page_size"], call["row_table"][request].long()
        rows = table[(rows // size).where(listed, 0)] * size + rows % size
    return rows.where(listed, -1)


def check_select(call):
    """Require the one right answer, for exact inputs."""
    call.run_guarded()
    indices = torch.full_like(call["indices"].flatten(0, -2), -1)
    counts = indices.new_zeros(len(indices))
    for request, rows, positions, scores, visible, _ in scored_runs(call):
        lists = _expanded(call, best_columns(scores, visible, call["k"]), positions)
        indices[rows], counts[rows] = _mapped(call, request, lists).int(), (lists >= 0).sum(1).int()
    assert_same_bits(call["indices"].flatten(0, -2), indices, "indices")
    if call["counts"] is not None:
        assert_same_bits(call["counts"].flatten(), counts, "counts")


def assert_bad_lists(call, valid, tokens):
    """Require bad lists for these tokens, and the results of the call ``valid`` for all others."""
    check_select(valid)
    valid["indices"][tokens], valid["counts"][tokens] = -2, valid["indices"].shape[-1]
    for name in ("indices", "counts"):
        assert_same_bits(call[name], valid[name], name)


def assert_selects_by_score(call, pools, error):
    """Require lists of pools to be the best, but for scores within ``error`` times their bound."""
    for _, rows, _, scores, visible, bound in scored_runs(call):
        assert_best_within(pools.flatten(0, -2)[rows], scores, visible, error * bound)


def assert_best_but_for_near_ties(call):
    """Judge a call that has run. An FP8 tensor core's sums keep about 14 bits."""
    error = 2.0**-12 if call["cache"].dtype == E4M3 else 2.0**-20
    assert_selects_by_score(call, call["indices"], error)
    earlier, later = call["indices"][..., :-1], call["indices"][..., 1:]
    assert ((later == -1) | ((earlier >= 0) & (earlier < later))).all()


def check_select_by_score(call):
    call.run_guarded()
    assert_best_but_for_near_ties(call)
