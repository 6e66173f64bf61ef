"""What the shared tests know of sparse_append."""

import math
from functools import partial

import torch

from specs.sparse_attention import draw_gaps, draw_pages
from support.agreement import compare_bits
from support.draw import Case, given
from support.refusals import unaligned
from support.sparse_cache import (
    FP8_FORMATS,
    SCALED_FORMATS,
    append_call,
    assert_appended,
    check_append,
    row_count,
    with_norm,
)
from support.spec import Padding, Spec, slots_of
from support.tensors import BF16, FP16, guarded, ints

WIDEST_NORMED_ROW = 768

# Samples and variants


def _sparse_append(row_format=None, **options):
    call = append_call(BF16, torch.randperm(65)[:9] - 1, row_format, **options)
    return call.replace(cache=guarded(call["cache"].view(torch.uint8))) if row_format else call


def _unaligned_rows(row_format):
    return unaligned(append_call(BF16, ints([63, 0, -1]), row_format), "rows")


# Bad input


def _domain(call, argument):
    return {"slots": slots_of(row_count(call["cache"]))}[argument]


# Random calls


def _compare_normed(call, run):
    """The backends' inverse square roots differ, so this judges one by its own norm."""
    assert_appended(run(call), guarded(call["cache"]), run)


def _draw_case(draw):
    row_format, has_norm = draw.pick(None, None, *FP8_FORMATS), draw.chance(0.3)
    widest = WIDEST_NORMED_ROW if has_norm else 8192

    def shape():
        tokens = draw.size(1000, least=0)
        heads, width = (1, 512) if row_format else (draw.size(8), draw.size(widest, widest, step=8))
        capacity, page_size = draw_pages(draw, tokens + draw.size(50))
        return 0.05 * capacity * heads * width, (tokens, heads, width, capacity, page_size)

    tokens, heads, width, capacity, page_size = draw.affordable(shape)
    call = append_call(
        torch.bfloat16 if row_format else draw.dtype(),
        draw.spoil_(torch.randperm(capacity)[:tokens], -1, 0, capacity - 1),
        row_format,
        pages=(capacity // page_size, page_size),
        heads=heads,
        width=width,
        gaps=draw_gaps(draw, row_format),
        padding_slot=draw.sometimes(0, capacity - 1),
        **given(ue8m0=draw.chance() if row_format in SCALED_FORMATS else None),
    )
    rows = call["rows"].mul_(10 ** (6 * torch.rand(tokens, 1, 1) - 3))
    if has_norm:
        channels = draw.pick(rows.shape[-1], draw.size(rows.shape[-1], 512, step=8))
        call = with_norm(call, channels, draw.real(rows.dtype))
    draw.spoil_(rows, 0, math.inf, math.nan)
    rows[torch.rand(tokens) < 0.05] = 0
    call = call.replace(rows=rows[:, 0] if heads == 1 and draw.chance() else rows)
    if row_format and draw.chance():
        call = call.replace(cache=guarded(call["cache"].view(torch.uint8)))
    call = draw.index_types(draw.spaced(call, ["rows"]), "slots")
    return Case(call, check_append, _compare_normed if has_norm else compare_bits)


SPEC = Spec(
    samples={
        "sparse_append": lambda: _sparse_append(heads=2, width=256),
        "sparse_append-fp8": lambda: _sparse_append("fp8_656"),
        "sparse_append-norm": lambda: with_norm(_sparse_append("fp8_656"), 512),
    },
    check=check_append,
    empty={
        "sparse_append-tokens": lambda: append_call(BF16, ints([]), "fp8_584"),
        "sparse_append-pages": lambda: append_call(BF16, ints([-1, -1]), pages=(0, 16)),
    },
    generator=_draw_case,
    share=1,
    other_instances={
        **{f"sparse_append-{n}": partial(_unaligned_rows, n) for n in ("fp8_584", "fp8_528")},
        "sparse_append-plain-norm": lambda: with_norm(
            append_call(FP16, ints([63, 0, -1]), heads=2, width=576), 520, torch.float32
        ),
    },
    has_outputs=False,
    padding=Padding(["slots"], {}),
    domain=_domain,
    bad_elements=[
        (
            lambda: append_call(BF16, ints([-1, 63, 64])),
            "sparse_append: slots[2]: expected -1 to 63, got 64",
        ),
    ],
    bad_options=[
        ("sparse_append", "row_format", "fp8"),
        ("sparse_append-norm", "norm_eps", -1),
        ("sparse_append", "padding_slot", 64),
    ],
    free_axes=[("cache", 0), ("cache", 1)],
    aligned={
        "sparse_append": ("cache",),
        "sparse_append-fp8": ("cache",),
    },
    overlaps=[("sparse_append", "cache", "rows"), ("sparse_append-norm", "cache", "norm_weight")],
)
