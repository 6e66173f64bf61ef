"""What the shared tests know of gqa."""

import dataclasses
import itertools
import math
from functools import partial

import torch

import onepass
from support import gqa_layout
from support.agreement import assert_attention_alike, differs, rounded_score_error
from support.backends import on_cpu
from support.compare import assert_same_bits
from support.draw import Case
from support.gqa import NO_ROPE, check_gqa, gqa_call, packed, rotary_tables
from support.gqa_layout import requests_of, unused_positions
from support.gqa_reference import assert_caches
from support.spec import Domain, Padding, Spec, slots_of
from support.tensors import BF16, FP16, ints

_TANH_ERROR = 1e-5
_INDICES = ("seq_lens", "q_lens", "cu_seqlens", "first_slots", "page_table", "positions")


# Samples and variants


def _gqa_call(lengths, **options):
    """The rotary tables' rows too are NaN unless a token has their position."""
    call = gqa_call(BF16, lengths, **options)
    _, tokens, slots = requests_of(call).tokens()
    rows = slots if call.get("positions") is None else call["positions"].flatten()[tokens]
    is_unused = torch.ones(len(call["cos"]), dtype=torch.bool)
    is_unused[rows] = False
    call["cos"][is_unused] = call["sin"][is_unused] = math.nan
    return call


def _gqa(batch, capacity):
    lengths = torch.randint(2, capacity + 1, (batch,)).tolist()
    options = {"positions": torch.randint(capacity, (batch, 2)), "sinks": torch.randn(6)}
    return _gqa_call(lengths, tokens=2, heads=(6, 3), capacity=capacity, **options)


def _gqa_packed(capacity, **options):
    """Prompts and decodes over shuffled pages, with padding after them."""
    counts = torch.randint(12, (4,)).tolist()
    lengths = torch.randint(12, 100, (4,)).tolist()
    lengths[torch.randint(4, ())] = int(torch.randint(capacity // 2, capacity, ()))
    options |= {"heads": (6, 3), "page_size": 16, "pool": capacity // 16 + 24, "capacity": capacity}
    return _gqa_call(lengths, **packed(counts, (0, 48 - sum(counts))), **options)


def _gqa_skewed():
    lengths = torch.tensor([16000, 700, 30, 2])[torch.randperm(4)].tolist()
    return _gqa_call(lengths, heads=(8, 2), page_size=64, pool=270, codes="int8")


def _gqa_read():
    lengths = torch.randint(20, 61, (3,)).tolist()
    options = {"q_lens": torch.randint(15, 21, (3,)), "first_slots": torch.randint(9, (3,))}
    options |= {"reads_only": True, "bias_axes": "BSH", "with_log_sum_exp": True, "lookahead": None}
    return _gqa_call(lengths, tokens=20, heads=(6, 3), capacity=60, **options)


def _gqa_past():
    lengths = torch.randint(2, 31, (3,)).tolist()
    return _gqa_call(lengths, tokens=2, heads=(6, 3), capacity=30, past_capacity=28)


def _instance(head_size, codes, tokens):
    options = {"heads": (6, 1), "head_size": head_size, "codes": codes, "page_size": 64}
    return gqa_call(BF16 if codes else FP16, [150, 41], tokens=tokens, **options)


# Bad input


def _domain(call, argument):
    tokens, capacity = call["q"].shape[-3], gqa_layout.capacity_of(call)
    if argument == "positions":
        return Domain(0, len(call["cos"]) - 1)
    return {
        "seq_lens": Domain(0, capacity),
        "q_lens": Domain(0, tokens),
        "first_slots": Domain(0, capacity),
        "cu_seqlens": Domain(0, tokens),
        "page_table": slots_of(len(call["k_cache"])),
    }[argument]


def small_gqa(**options):
    return gqa_call(BF16, [4, 8], **options)


def paged_gqa(page_table, **options):
    return small_gqa(page_size=2, pool=6, **options).replace(page_table=ints(page_table))


# Random calls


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


def _draw_case(draw):
    return Case(draw_call(draw), check_gqa, _compare)


SPEC = Spec(
    samples={
        "gqa": lambda: _gqa(3, 200),
        "gqa-long": lambda: _gqa(1, 8192),
        "gqa-skewed-long": _gqa_skewed,
        "gqa-packed": lambda: _gqa_packed(112, codes="e4m3", scales="channel", norm_type=BF16),
        "gqa-packed-long": lambda: _gqa_packed(8192),
        "gqa-packed-decode": lambda: _gqa_packed(112, max_tokens=11),
        "gqa-read": _gqa_read,
        "gqa-past": _gqa_past,
    },
    check=check_gqa,
    empty={
        "gqa-requests": lambda: gqa_call(BF16, [], capacity=8),
        "gqa-tokens": lambda: gqa_call(BF16, [5, 8], tokens=0),
        "gqa-packed-tokens": lambda: gqa_call(BF16, [5, 8], page_size=4, **packed([0, 0])),
        "gqa-heads": lambda: gqa_call(BF16, [5, 8], heads=(0, 1), reads_only=True),
    },
    generator=_draw_case,
    share=8,
    other_instances={
        f"gqa-{size}-{codes or 'fp16'}-{tokens}": partial(_instance, size, codes, tokens)
        for size, coding in ((64, "int8"), (128, "e4m3"), (256, "int8"), (512, "e4m3"))
        for codes in (None, coding)
        for tokens in (1, 4, 40)
    },
    sanitized_long=("gqa-long", "gqa-skewed-long", "gqa-packed-long"),
    own_inputs=("q", "k", "v"),
    padding=Padding(["seq_lens"], {"out": 0, "log_sum_exp": -math.inf}),
    never_idle=("gqa-past",),  # It copies the past anyway.
    domain=_domain,
    bad_elements=[
        (lambda: small_gqa(seq_lens=ints([0, 9])), "gqa: seq_lens[1]: expected 0 to 8, got 9"),
        (lambda: small_gqa(seq_lens=ints([8, -1])), "gqa: seq_lens[1]: expected 0 to 8, got -1"),
        (
            lambda: small_gqa(seq_lens=ints([-1, 8]), length_offset=1),
            "gqa: seq_lens[1]: expected -1 to 7, got 8",
        ),
        (
            lambda: small_gqa(**rotary_tables(6, 64, BF16)),
            "gqa: seq_lens[1]: expected 0 to 6, got 8",
        ),
        (
            lambda: small_gqa(tokens=2, positions=ints([[0, 7], [8, 1]], torch.int64)),
            "gqa: positions[1, 0]: expected 0 to 7, got 8",
        ),
        (
            lambda: small_gqa(bias=torch.ones(1, 1, 1, 7)),
            "gqa: seq_lens[1]: expected 0 to 7, got 8",
        ),
        (
            lambda: small_gqa(tokens=3).replace(q_lens=ints([3, 4])),
            "gqa: q_lens[1]: expected 0 to 3, got 4",
        ),
        (
            lambda: small_gqa(first_slots=ints([8, -1])),
            "gqa: first_slots[1]: expected 0 to 8, got -1",
        ),
        (
            lambda: small_gqa(**packed([2, 3])).replace(cu_seqlens=ints([0, 2, 6])),
            "gqa: cu_seqlens[2]: expected 0 to 5, got 6",
        ),
        (
            lambda: small_gqa(tokens=5, cu_seqlens=ints([0, 4, 3])),
            "gqa: cu_seqlens[2]: expected at least 4, got 3",
        ),
        (
            lambda: small_gqa(max_tokens=2, **packed([2, 3])),
            "gqa: cu_seqlens[2]: expected at most 4, got 5",
        ),
        # Entries beyond a request's length, its window or its first slot may hold anything.
        (
            lambda: paged_gqa([[0, 1, -1, 9], [2, 3, 4, 6]]),
            "gqa: page_table[1, 3]: expected 0 to 5, got 6",
        ),
        (
            lambda: paged_gqa([[-1, 1, 9, 9], [-1, -1, -2, 5]], window=3, first_slots=ints([2, 0])),
            "gqa: page_table[1, 2]: expected 0 to 5, got -2",
        ),
        (
            lambda: paged_gqa([[9, 9, 9, 9], [-1, 3, 4, 5]], **packed([0, 2])),
            "gqa: page_table[1, 0]: expected 0 to 5, got -1",
        ),
    ],
    bad_options=[
        ("gqa", "window", -1),
        ("gqa", "length_offset", 2**32 + 1),
        ("gqa", "softcap", -1),
        ("gqa", "lookahead", -1),
        ("gqa", "lookahead", -(2**32)),
        ("gqa", "max_tokens", 2),
        ("gqa-packed", "max_tokens", -1),
        ("gqa-packed", "norm_eps", -1),
        ("gqa-packed", "norm_eps", math.nan),
        ("gqa", "scale", math.inf),
        # In C, 0 stands for the default. In Python it must not silently do so.
        ("gqa", "window", 0),
        ("gqa", "softcap", 0),
        ("gqa-packed", "max_tokens", 0),
    ],
    unallocatable=[
        (lambda: onepass.split_qkv(torch.ones(1, 1, 100), 4, 1), ("split_qkv", "qkv", 6, 100)),
        (lambda: onepass.split_qkv(torch.ones(()), 4, 1), ("split_qkv", "qkv", "1 axis", [])),
    ],
    any_last_stride=("k_scale", "v_scale", "log_sum_exp"),
    free_axes=[("page_table", 1), ("bias", 3)],
    aligned={
        "gqa": ("q", "k", "v", "k_cache", "v_cache", "cos", "sin", "out"),
        "gqa-packed": ("q", "k", "k_cache", "v_cache", "out"),
        "gqa-past": ("past_k", "past_v"),
    },
    overlaps=[
        ("gqa", "k_cache", "v_cache"),
        ("gqa", "k_cache", "k"),
        ("gqa", "out", "q"),
        ("gqa-packed", "k_cache", "page_table"),
        ("gqa-packed", "v_cache", "v_scale"),
        ("gqa-past", "k_cache", "past_k"),
        ("gqa-past", "v_cache", "past_k"),
        ("gqa-read", "out", "k_cache"),
        ("gqa-read", "log_sum_exp", "bias"),
    ],
)
