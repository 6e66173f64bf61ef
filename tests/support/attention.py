"""Calls and references for masked_attention and mask_to_indices."""

import math

import torch

import onepass
from support.call import Call
from support.compare import FLOAT32_ERROR, assert_equal, assert_rounded
from support.tensors import poisoned


def _assert_attention(call, q, k, v, mask):
    """Judge ``call``'s output, given ``[B, tokens, heads, D]`` operands and an additive mask."""
    seen = mask.isfinite().flatten(0, 1).any(0)
    q, k, v = (t.double().nan_to_num(0) for t in (q, k[:, seen], v[:, seen]))
    mask = mask[:, None, None, :, seen].double()
    q = q.unflatten(2, (k.shape[2], -1))

    scores = call.get("scale", q.shape[-1] ** -0.5) * torch.einsum("bihgd,bjhd->bhgij", q, k)
    if softcap := call.get("softcap"):
        scores = softcap * torch.tanh(scores / softcap)
    sinks = call.get("sinks", torch.full(q.shape[2:4], -math.inf)).double()
    sinks = sinks.view(*q.shape[2:4], 1, 1).expand(*scores.shape[:-1], 1)
    weights = torch.cat((scores + mask, sinks), -1).softmax(-1).nan_to_num(0)[..., :-1]

    def weighted_sum(weights, values):
        return torch.einsum("bhgij,bjhd->bihgd", weights, values).flatten(2, 3)

    # The weights may be rounded to 16 bits. Allow seven standard deviations of the error that this
    # causes. The worst case is no use as a bound: in a long row it would hide a dropped key.
    exact = weighted_sum(weights, v)
    rounding = torch.finfo(call["k"].dtype).eps / 2
    slack = rounding * (4 * weighted_sum(weights**2, v**2).sqrt() + exact.abs())
    assert_rounded(call["out"], exact, slack + FLOAT32_ERROR * (slack > 0), "out")


def to_q8_0(rows):
    """Return ggml's blocks for ``rows``, and the float16 values that they stand for."""
    blocks = rows.float().unflatten(-1, (-1, 32))
    scales = (blocks.abs().amax(-1, keepdim=True) / 127).half()
    codes = (blocks / scales).nan_to_num(0).round().clamp(-127, 127).to(torch.int8)
    stored = torch.cat((scales.view(torch.uint8), codes.view(torch.uint8)), -1)
    return stored.flatten(-2), (scales.float() * codes).half().flatten(-2)


def additive(visible, dtype=torch.float32):
    """Return the mask that is 0 where ``visible`` and -inf elsewhere."""
    return torch.where(visible, 0.0, -math.inf).to(dtype)


def random_mask(*shape, density, dtype=torch.float16):
    """Return a mask that shows each column with probability ``density``, under a random bias."""
    return (additive(torch.rand(shape) < density) + torch.randn(shape)).to(dtype)


def masked_call(dtype, mask, *, batch=None, heads=(4, 2), head_sizes=(64, 64), **options):
    """Return a call in which the key and value of every column that no query sees hold NaN."""
    (q_heads, kv_heads), (k_size, v_size) = heads, head_sizes
    batch = batch or len(mask)
    _, queries, keys = mask.shape
    seen = (mask != -math.inf).any(1).expand(batch, keys)

    def cache(size):
        rows = torch.full((batch, keys, kv_heads, size), math.nan, dtype=dtype)
        rows[seen] = torch.randn(int(seen.sum()), kv_heads, size, dtype=dtype)
        return rows

    args = {
        "q": torch.randn(batch, queries, q_heads, k_size, dtype=dtype),
        "k": cache(k_size),
        "v": cache(v_size),
        "mask": mask,
        "scale": k_size**-0.5,
        "out": poisoned(batch, queries, q_heads, v_size, dtype=dtype),
    }
    return Call(onepass.masked_attention, args | options)


def assert_masked(call):
    _assert_attention(call, call["q"], call["k"], call["v"], call["mask"])


def check_masked(call):
    call.run_guarded()
    assert_masked(call)


def check_nan_for_queries(call, queries):
    """Require NaN for these queries of each request, and the right results for all others."""
    call.run_guarded()
    assert_equal(call["out"][:, queries], math.nan)
    others = [query for query in range(call["q"].shape[1]) if query not in queries]
    assert_masked(call.replace(**{name: call[name][:, others] for name in ("q", "mask", "out")}))


def indices_call(mask, capacity, group=1):
    lists = math.ceil(len(mask) / group)
    args = {
        "mask": mask,
        "capacity": capacity,
        "group": group,
        "indices": poisoned(lists, capacity, dtype=torch.int32),
        "counts": poisoned(lists, dtype=torch.int32),
    }
    return Call(onepass.mask_to_indices, args, outputs=("indices", "counts"))


def check_indices(call):
    call.run_guarded()
    (lists, capacity), group = call["indices"].shape, call["group"]
    queries, keys = call["mask"].shape
    visible = torch.zeros(lists * group, keys, dtype=torch.bool)
    visible[:queries] = call["mask"] != -math.inf
    visible = visible.unflatten(0, (lists, group)).any(1)
    ranks = visible.cumsum(1) - 1
    rows, columns = (visible & (ranks < capacity)).nonzero(as_tuple=True)
    expected = torch.full((lists, capacity), -1)
    expected[rows, ranks[rows, columns]] = columns
    assert_equal(call["indices"], expected, "indices")
    assert_equal(call["counts"], visible.sum(1), "counts")
