"""Cases of gqa."""

import dataclasses
import itertools

import torch

from properties.agreement import (
    assert_attention_alike,
    differs,
    rounded_score_error,
)
from properties.backends import on_cpu
from properties.draw import Case
from support.compare import assert_same_bits
from support.gqa import NO_ROPE, check_gqa, gqa_call, packed, rotary_tables
from support.gqa_layout import unused_positions
from support.gqa_reference import assert_caches
from support.tensors import ints

_TANH_ERROR = 1e-5
_INDICES = ("seq_lens", "q_lens", "cu_seqlens", "first_slots", "page_table", "positions")


def _draw_shape(draw, is_paged, allows_few_keys):
    """Up to 32 rows take the decode kernel. Either kernel cuts a long request among short ones."""
    kv_heads, group = draw.pick(1, 1, 2, 3), draw.pick(1, 2, 3, 4, 7, 8, 12, 16, 33)
    size = draw.pick(64, 128, 256, 512, draw.size(256, step=8), draw.size(128, step=8))
    tokens = draw.pick(1, draw.size(17, 32 // group), draw.size(300, 128 // group, least=9))
    batch, longest = draw.pick(draw.size(5), draw.size(70)), draw.size(20000, 1024, 2048, 4096)
    others = draw.pick(longest, min(longest, 40))
    lengths = [longest] + [draw.size(others, least=0) for _ in range(batch - 1)]
    counts = [tokens] + [draw.pick(0, 1, 1, tokens, draw.randint(1, tokens)) for _ in lengths[1:]]
    if draw.chance(0.7):
        lengths = [length + count - 1 for length, count in zip(lengths, counts, strict=True)]
    requests = [(max(length, 0), count) for length, count in zip(lengths, counts, strict=True)]
    if not allows_few_keys:
        requests = [(length and max(length, count), count) for length, count in requests]
    lengths = [length for length, _ in requests]
    draw.shuffle(requests)

    layout = draw.pick("padded", "padded", "q_lens", "packed")
    visits = sum(n * (min(n, tokens) if layout == "padded" else count) for n, count in requests)
    slots = sum(lengths) if is_paged else batch * max(lengths)
    rows = sum(counts) if layout == "packed" else batch * tokens
    cost = (size + 16) * (visits * (0.008 + 0.0006 * group) + 0.05 * slots + 0.08 * rows * group)
    cost += 0.02 * visits * group
    return kv_heads * cost, (requests, layout, tokens, (kv_heads * group, kv_heads), size)


def _draw_batch(draw, layout, tokens, counts):
    if layout == "packed":
        options = packed(counts, padding=(draw.pick(0, 3), draw.pick(0, 9)))
        return options | {"max_tokens": draw.pick(None, tokens, tokens, tokens + 1)}
    return {"tokens": tokens, "q_lens": ints(counts) if layout == "q_lens" else None}


def _draw_cache(draw, lengths, counts, is_paged, reads_only):
    """Return the lengths, which a shared cache lays end to end, and the cache's options."""
    options = {
        "token_major": draw.chance(),
        "codes": draw.sometimes("e4m3", "int8"),
        "scales": draw.pick("tensor", "head", "channel", "channel", None),
    }
    if not is_paged and draw.chance(0.1):
        *starts, _ = ends = list(itertools.accumulate(lengths, initial=max(counts)))
        lengths, options = ends[1:], options | {"pool": 1, "first_slots": ints(starts)}
    elif draw.chance(0.25):
        options["first_slots"] = ints([draw.randint(0, length) for length in lengths])
    options["capacity"] = max(lengths) + draw.pick(1, 30, 0 if max(lengths) else 1)
    if is_paged:
        options["page_size"] = draw.pick(1, 7, 8, 24, 16, 16, 48, 64, 256)
    elif draw.chance(0.3):
        pasts = [
            length - count * (not reads_only) for length, count in zip(lengths, counts, strict=True)
        ]
        options["past_capacity"] = draw.pick(max(0, *pasts), options["capacity"])
    elif reads_only and options["capacity"] >= max(counts) and draw.chance(0.3):
        options["seq_lens"] = None
    return lengths, options


def draw_call(draw, *, discount=1):
    """With a ``discount``, a call may take that many times longer than the CPU can afford."""
    dtype, is_paged, reads_only = draw.dtype(), draw.chance(), draw.chance(0.2)

    def shape():
        cost, shape = _draw_shape(draw, is_paged, allows_few_keys=reads_only)
        return cost / discount, shape

    requests, layout, tokens, heads, size = draw.affordable(shape)
    lengths, counts = (list(each) for each in zip(*requests, strict=True))
    counts = [tokens] * len(counts) if layout == "padded" else counts
    lengths, options = _draw_cache(draw, lengths, counts, is_paged, reads_only)
    options |= _draw_batch(draw, layout, tokens, counts) | {
        "heads": heads,
        "head_size": size,
        "reads_only": reads_only,
        "norm_type": draw.sometimes(dtype, torch.float32),
        "norm_eps": draw.pick(1e-6, 0.1),
        "interleaved": draw.chance(),
        "scale": draw.sometimes(0.02, -0.1, 0.2),
        "window": draw.sometimes(1, draw.size(300), draw.size(max(lengths) + 1)),
        "softcap": draw.sometimes(2.0, 30.0),
        "smooth_softmax": draw.chance(0.2),
        "with_log_sum_exp": draw.chance(),
        "lookahead": draw.pick(0, 0, 0, 1, 40, None),
    }
    if draw.chance(0.35):
        options["sinks"] = 2 * torch.randn(heads[0], dtype=draw.real(dtype))
    capacity = options["capacity"]
    token_axes = [len(lengths)] * (layout != "packed") + [options["tokens"]]
    if len(lengths) * options["tokens"] * heads[0] * capacity < 2**19 * discount**0.5:
        options |= {"bias_axes": draw.sometimes("BSH", "BS", "H"), "bias_type": draw.real(dtype)}
    if size < 16 or draw.chance(0.25):
        options |= NO_ROPE
    else:
        options |= rotary_tables(capacity, 16 * draw.randint(1, size // 16), draw.real(dtype))
        has_few_keys = any(0 < length < n for length, n in zip(lengths, counts, strict=True))
        if draw.chance(0.3) or (has_few_keys and layout != "padded" and options["lookahead"] != 0):
            options["positions"] = torch.randint(capacity, token_axes)

    call = gqa_call(dtype, lengths, **options)
    if call.get("positions") is not None:
        call["positions"].masked_fill_(unused_positions(call), draw.pick(-1, capacity))
    if call["seq_lens"] is not None:
        offset = draw.pick(0, 0, 1, tokens)
        call = call.replace(seq_lens=call["seq_lens"] - offset, length_offset=offset)
    call = draw.spaced(call, ("q", "k", "v", "out", "cos", "sin"), alignment=16)
    return draw.index_types(draw.spaced(call, ("bias", "log_sum_exp")), *_INDICES)


def _on_caches_of(call, other):
    """Return the call that only reads the caches which ``other`` has left."""
    absent = dict.fromkeys(("k", "v", "past_k", "past_v", "k_norm_weight"))
    call = call.replace(k_cache=other["k_cache"], v_cache=other["v_cache"], **absent)
    return dataclasses.replace(call, updates=("log_sum_exp",))


def _compare(call, run):
    actual, expected = run(call), on_cpu(call)
    assert_same_bits(actual["v_cache"], expected["v_cache"], "v_cache")
    if differs(actual["k_cache"], expected["k_cache"]).any():
        # Only a rounding that the norm tips excuses this. It moves scores, so take the GPU's keys.
        assert call.get("k_norm_weight") is not None, "k_cache differs from the CPU's"
        assert_caches(actual, call)
        expected = on_cpu(_on_caches_of(call, actual))

    dtype, size, k_scale = call["q"].dtype, call["q"].shape[-1], call.get("k_scale")
    score_error = _TANH_ERROR * (call["softcap"] or 0)
    is_scaled = k_scale is not None and k_scale.shape[-1] == size
    if is_scaled or call.get("q_norm_weight") is not None:
        score_error += rounded_score_error(dtype, call["scale"] or size**-0.5, size)
    assert_attention_alike(actual, expected, dtype, score_error)


def gqa(draw):
    return Case(draw_call(draw), check_gqa, _compare)
