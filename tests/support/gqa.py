"""Calls of gqa in which all that must not be read is poison, and their checker."""

import math

import torch

import onepass
from support.call import Call
from support.compare import bits
from support.gqa_layout import capacity_of, places, requests_of, visibility
from support.gqa_reference import E4M3, assert_caches, assert_outputs, encode
from support.tensors import INT32_MAX, guarded, ints, poison_, poisoned

CACHES = ("k_cache", "v_cache")
CODES = {"e4m3": E4M3, "int8": torch.int8}
NO_ROPE = {"cos": None, "sin": None}


def rotary_tables(rows, width, dtype):
    """Return ``cos`` and ``sin`` that rotate ``width`` channels, each pair by its own angle."""
    angles = 2 * math.pi * torch.rand(rows, width // 2)
    return {"cos": angles.cos().to(dtype), "sin": angles.sin().to(dtype)}


def packed(counts, padding=(0, 0)):
    """Return the options for a packed batch, with padding before and after its requests."""
    offsets = ints([padding[0], *counts]).cumsum(0).int()
    return {"tokens": sum(counts) + sum(padding), "cu_seqlens": offsets}


def extremes(index_type):
    """Return integers that are no valid index, though some are if cut to 32 bits."""
    limits = torch.iinfo(index_type)
    wrapping = [2**32 + 4, -(2**32) + 4] if index_type == torch.int64 else []
    return [-1, limits.min, limits.max, *wrapping]


def _poisoned_cache(pages, heads, rows, size, dtype, token_major):
    pitch = size + -size % (16 // dtype.itemsize)
    strides = (pitch, heads * pitch) if token_major else (rows * pitch, pitch)
    cache = poison_(torch.empty(pages, heads, rows, size, dtype=dtype))
    return guarded(cache, (heads * rows * pitch, *strides, 1))


def _scales(kind, heads, size):
    """With these, a few normal deviates saturate int8."""
    shape = {"tensor": (1,), "head": (heads, 1), "channel": (heads, size)}[kind]
    return 2 ** (2 * torch.rand(shape) - 6)


def _page_table(call, pool):
    """Return a shuffled table with garbage wherever no token looks, and the number of its pages."""
    table, page_size = call["page_table"], call["k_cache"].shape[2]
    batch, slots = requests_of(call).seen_slots(with_new=True)
    is_used = torch.zeros_like(table, dtype=torch.bool)
    is_used[batch, slots // page_size] = True
    used = int(is_used.sum())
    pages = pool or used + 2
    order = torch.randperm(pages).int()
    garbage = ints([-1, pages, INT32_MAX, -INT32_MAX - 1, *[int(order[-1])] * 2])
    table = garbage[torch.randint(len(garbage), table.shape)]
    table[is_used] = order[:used]
    return table, pages


def _bias(call, axes, dtype):
    """Return a bias that varies along ``axes``, of "BSH", and is NaN where no token looks."""
    *token_axes, heads, _ = call["q"].shape
    requests, columns = requests_of(call), torch.arange(capacity_of(call))
    batch, tokens, slots = requests.tokens()
    seen = torch.zeros(*token_axes, 1, len(columns), dtype=torch.bool)
    within = (columns >= requests.begins[batch, None]) & (columns < requests.ends[batch, None])
    seen.flatten(0, -2)[tokens] = within & visibility(call, slots, columns)
    for axis, name in enumerate("BS"[-len(token_axes) :]):
        seen = seen if name in axes else seen.any(axis, keepdim=True)
    bias = torch.randn(*seen.shape[:-2], heads if "H" in axes else 1, len(columns), dtype=dtype)
    return guarded(bias.masked_fill_(~seen, math.nan).transpose(-2, -3).contiguous())


def _fill(call, values):
    """Fill the tokens that are not padding, and the earlier slots that they see."""
    requests, dtype = requests_of(call), call["q"].dtype

    def heads(name, slots, shape):
        if name == "v" and values:
            return values(slots).to(dtype).expand(len(slots), *shape)
        return torch.randn(len(slots), *shape, dtype=dtype)

    _, tokens, slots = requests.tokens()
    for name in "q" if call["k"] is None else "qkv":
        call[name].flatten(0, -3)[tokens] = heads(name, slots, call[name].shape[-2:])

    batch, slots = requests.seen_slots(with_new=call["k"] is None)
    pages, rows = places(call, batch, slots)
    for name in "kv":
        cache = call.get(f"past_{name}", call[f"{name}_cache"])
        held = rows < cache.shape[2]  # Some calls are built to be refused.
        old = heads(name, slots[held], cache.shape[1::2])
        old = encode(old, cache.dtype, call.get(f"{name}_scale"))
        bits(cache)[pages[held], :, rows[held]] = bits(old)


def gqa_call(
    dtype,
    lengths,
    *,
    tokens=1,
    heads=(4, 2),
    head_size=64,
    capacity=None,
    page_size=None,
    pool=None,
    token_major=False,
    past_capacity=None,
    reads_only=False,
    codes=None,
    scales="tensor",
    norm_type=None,
    bias_axes=None,
    bias_type=None,
    with_log_sum_exp=False,
    values=None,
    **options,
):
    """Return a call with as wide a RoPE as the head allows.

    Args:
        dtype: The activation type.
        lengths: Of the requests, with their new tokens.
        tokens: ``S``, or ``T`` if the options have ``cu_seqlens``.
        heads: ``H`` and ``Hkv``.
        head_size: ``D``.
        capacity: Of a request; by default the longest length.
        page_size: Gives the call a page table.
        pool: The size of the caches' first axis, if not just enough.
        token_major: Whether slots lie before heads in memory.
        past_capacity: Gives the call a separate past.
        reads_only: Leaves out ``k`` and ``v``.
        codes: A key of ``CODES``, for an 8-bit cache.
        scales: Its scales vary by "tensor", "head" or "channel", or are None.
        norm_type: Gives the call norm weights.
        bias_axes: Gives the call a bias that varies along these, of "BSH".
        bias_type: Its type, if not ``dtype``.
        with_log_sum_exp: Asks for that output.
        values: Maps slots to their values, broadcast to ``[slots, Hkv, D]``; by default random.
        **options: Arguments of the operation, in place of those that would be built.
    """
    (q_heads, kv_heads), batch = heads, len(lengths)
    capacity = max([1, *lengths]) if capacity is None else capacity
    token_axes = (batch, tokens) if options.get("cu_seqlens") is None else (tokens,)
    args = {
        name: poisoned(*token_axes, count, head_size, dtype=dtype)
        for name, count in {"q": q_heads, "k": kv_heads, "v": kv_heads, "out": q_heads}.items()
    }

    def caches(names, pages, rows):
        shape = (pages, kv_heads, rows, head_size, CODES.get(codes, dtype), token_major)
        return {name: _poisoned_cache(*shape) for name in names}

    args |= caches(CACHES, 0 if page_size else pool or batch, page_size or capacity)
    args["seq_lens"] = ints(lengths)
    if reads_only:
        args |= {"k": None, "v": None}
    if page_size:
        args["page_table"] = torch.empty(batch, -(-capacity // page_size))
        capacity += -capacity % page_size
    if past_capacity is not None:
        args |= caches(("past_k", "past_v"), pool or batch, past_capacity)
    if codes and scales:
        args |= {f"{name}_scale": _scales(scales, kv_heads, head_size) for name in "kv"}
    for name in ("q" if reads_only else "qk") if norm_type else "":
        args[f"{name}_norm_weight"] = (1 + torch.randn(head_size) / 4).to(norm_type)
    if head_size >= 16:
        args |= rotary_tables(max(capacity, 1), head_size // 16 * 16, dtype)
    updates = () if reads_only and past_capacity is None else CACHES
    if with_log_sum_exp:
        args["log_sum_exp"] = poisoned(*token_axes, q_heads, dtype=torch.float32)
        updates += ("log_sum_exp",)

    call = Call(onepass.gqa, args | options, updates=updates)
    if page_size:
        table, pages = _page_table(call, pool)
        call = call.replace(page_table=table, **caches(CACHES, pages, page_size))
    if bias_axes is not None:
        call = call.replace(bias=_bias(call, bias_axes, bias_type or dtype))
    _fill(call, values)
    return call


def check_gqa(call, *, exact_weights=False):
    """Run a call, and judge its outputs and every slot of both caches.

    With ``exact_weights``, nothing is allowed for rounding the weights to 16 bits.
    """
    assert_caches(call, call.run_guarded())
    assert_outputs(call, exact_weights=exact_weights)
