"""What the shared tests know of sparse_attention."""

import itertools
import math
from functools import partial

import torch

from specs.masked_attention import attention_cost, draw_heads, queries_of_a_group
from support.agreement import assert_attention_alike, rounded_score_error
from support.backends import on_cpu
from support.draw import MULTIPROCESSORS, Case, given
from support.sparse import (
    LAYOUTS,
    channels_of,
    check_sparse,
    in_runs,
    key_list,
    overlapping_lists,
    random_lists,
    sparse_call,
)
from support.sparse_cache import FP8_FORMATS, row_count
from support.spec import Domain, Padding, Spec
from support.tensors import BF16, INT32_MAX, ints

_LEAST_SPARSE_GROUPS = MULTIPROCESSORS // 2 - MULTIPROCESSORS // 8


# Samples and variants


def _sparse_attention(layout, heads, queries, width):
    def lists(width):
        return {
            "indices": random_lists(queries, width, 257) - 1,
            "lengths": torch.randint(width // 2, width + 1, (queries,)),
            "capacity": 256,
        }

    extra = key_list(BF16, layout=layout, kv_heads=heads[1], page_size=2, **lists(20))
    call = sparse_call(BF16, layout=layout, heads=heads, extra=extra, **lists(width))
    return call.replace(sinks=torch.randn(heads[0]))


def _sparse_prefill(heads, queries):
    lists = overlapping_lists(queries, 96, 2048)
    return sparse_call(BF16, lists, heads=(heads, 1), capacity=2048)


def _sparse_groups(layout):
    return sparse_call(BF16, overlapping_lists(400, 32, 1024), layout)


def _sparse_groups_of_runs():
    return sparse_call(BF16, in_runs(overlapping_lists(400, 8, 1024)), capacity=4096)


# Bad input


def _domain(call, argument):
    prefix = "extra_" if argument.startswith("extra_") else ""
    return {
        "indices": Domain(-1, row_count(call[f"{prefix}k"]) - 1, may_be_int64=False, has_nan=True),
        "lengths": Domain(0, call[f"{prefix}indices"].shape[1]),
    }[argument.removeprefix(prefix)]


def small_sparse(layout="512", dtype=BF16, **options):
    return sparse_call(dtype, random_lists(2, 3, 8), layout, capacity=8, page_size=2, **options)


def small_extra(layout="512", **options):
    return key_list(BF16, random_lists(2, 3, 4), layout, capacity=4, page_size=2, **options)


# Random calls


def draw_pages(draw, rows):
    page_size = draw.pick(1, 2, 7, 16, 64, 256)
    return rows + -rows % page_size, page_size


def draw_gaps(draw, layout):
    return {
        "row_gap": 0 if layout == "fp8_584" else draw.pick(0, 0, 16, 128),
        "page_gap": draw.pick(0, 0, 48),
    }


def _draw_list(draw, layout, queries, width, overlaps, skip_outside):
    rows = 2 * width + queries if overlaps else draw.size(min(2 * queries * width + 1, 1500))
    capacity, page_size = draw_pages(draw, rows)
    indices = (overlapping_lists if overlaps else random_lists)(queries, width, capacity)
    options = {"capacity": capacity, "page_size": page_size, **draw_gaps(draw, layout)}
    outside = (capacity, INT32_MAX, -INT32_MAX - 1) if skip_outside else ()
    options["indices"] = draw.spoil_(indices, -1, -1, *outside)
    if draw.chance(0.35):
        least = width - width // 8 if overlaps else 0
        options["lengths"] = draw.spoil_(torch.randint(least, width + 1, (queries,)), 0, width)
    return options


def _draw_case(draw):
    layout, queries_share = draw.choice(LAYOUTS), draw.chance(0.2)
    is_fp8, size = layout in FP8_FORMATS, channels_of(layout)
    dtype, ue8m0 = torch.bfloat16 if is_fp8 else draw.dtype(), draw.chance()

    def shape():
        group, kv_heads = draw_heads(draw, queries_share)
        kv_heads = 1 if is_fp8 else kv_heads
        queries, width = draw.size(300), draw.size(4200, 512, 1024, 2048, least=0)
        if queries_share:
            groups = draw.size(MULTIPROCESSORS + 10, least=_LEAST_SPARSE_GROUPS) / kv_heads
            queries = math.ceil(groups * queries_of_a_group(group)) + draw.pick(0, 1)
            width = draw.size(200, least=4)
        elif is_fp8 and group <= 8 and draw.chance(0.3):  # So much work a split takes wide slices.
            queries, width = draw.pick((8, 1536), (16, 1540), (MULTIPROCESSORS + 1, 192))
        cost = attention_cost(queries * kv_heads, group, width, size)
        # Shared gathers take so many queries that they could hardly meet the lowest budget.
        return cost / (1 + queries_share), (queries, width, (group * kv_heads, kv_heads))

    queries, width, heads = draw.affordable(shape)
    separate_v = not is_fp8 and draw.chance(0.3 if size == 256 or not queries_share else 0)
    shared = {"layout": layout, "separate_v": separate_v, "ue8m0": ue8m0}
    extra, skip_outside = None, draw.chance()
    if width > 1 and draw.chance(0.3):
        extra_width = draw.size(width - 1)
        width -= extra_width
        own = _draw_list(draw, layout, queries, extra_width, queries_share, skip_outside)
        extra = key_list(dtype, kv_heads=heads[1], **shared, **own)
    own = _draw_list(draw, layout, queries, width, queries_share, skip_outside)
    call = sparse_call(dtype, heads=heads, extra=extra, **shared, **own)
    if own["page_size"] == 1 and layout != "fp8_584" and (heads[1] == 1 or size == 256):
        call = call.replace(**{name: call[name][:, 0] for name in "kv" if name in call.tensors})
    call = call.replace(
        **{name: None for name in call.updates if draw.chance(0.4)},
        **given(scale=draw.sometimes(0.02, -0.1, 0.2)),
        sinks=draw.sometimes(2 * torch.randn(heads[0]).to(draw.real(dtype))),
        skip_outside=skip_outside,
    )
    call = draw.spaced(call, ("q", "out"), alignment=16)
    call = draw.spaced(call, ("indices", "extra_indices", *call.updates))

    def compare(call, run):
        rounds_rows = is_fp8 and not ue8m0 and layout != "fp8_584"
        score_error = rounds_rows * rounded_score_error(dtype, call["scale"], size)
        assert_attention_alike(run(call), on_cpu(call), dtype, score_error)

    return Case(draw.index_types(call, "lengths", "extra_lengths"), check_sparse, compare)


SPEC = Spec(
    samples={
        "sparse_attention": lambda: _sparse_attention("256", (6, 3), 3, 70),
        "sparse_attention-fp8": lambda: _sparse_attention("fp8_656", (64, 1), 2, 70),
        "sparse_attention-long": lambda: _sparse_attention("fp8_584", (8, 1), 1, 2051),
        "sparse_attention-mid-long": lambda: _sparse_attention("fp8_528", (24, 1), 4, 1100),
        "sparse_attention-wide-long": lambda: _sparse_attention("576", (64, 1), 1, 2051),
        "sparse_attention-prefill-long": lambda: _sparse_prefill(8, 1060),
        "sparse_attention-wide-prefill-long": lambda: _sparse_prefill(64, 140),
    },
    check=check_sparse,
    empty={
        "sparse_attention-queries": lambda: sparse_call(BF16, random_lists(0, 8)),
        "sparse_attention-heads": lambda: sparse_call(BF16, random_lists(2, 8), heads=(0, 1)),
    },
    generator=_draw_case,
    share=4,
    other_kernels={
        "sparse_attention-many-rows": lambda: _sparse_attention("576", (64, 1), 8, 70),
        "sparse_attention-mid-rows": lambda: _sparse_attention("fp8_528", (13, 1), 4, 1100),
        "sparse_attention-groups": lambda: _sparse_groups("512"),
    },
    other_instances={
        **{
            f"sparse_attention-{layout}-{heads}": partial(
                _sparse_attention, layout, (heads, 1), queries, 40
            )
            for layout in LAYOUTS
            for heads, queries in ((8, 2), (16, 3), (64, 8))
        },
        **{
            f"sparse_attention-mid-rows-{layout}-{heads}": partial(
                _sparse_attention, layout, (heads, 1), 33, 700
            )
            for layout, heads in itertools.product(("fp8_528", "fp8_512"), (8, 16, 24))
        },
        "sparse_attention-stragglers": lambda: _sparse_attention("576", (64, 1), 133, 640),
        "sparse_attention-groups-runs": _sparse_groups_of_runs,
        **{f"sparse_attention-groups-{n}": partial(_sparse_groups, n) for n in ("256", "fp8_656")},
    },
    sanitized_long=("sparse_attention-long", "sparse_attention-wide-long"),
    own_inputs=("q",),
    padding=Padding(
        ["indices", "extra_indices"],
        {"out": 0, "log_sum_exp": -math.inf, "max_scores": -math.inf},
    ),
    domain=_domain,
    bad_elements=[
        (
            lambda: small_sparse().replace(indices=ints([[-1, 7, 0], [0, -3, 8]])),
            "sparse_attention: indices[1, 1]: expected -1 to 7, got -3",
        ),
        (
            lambda: small_sparse(lengths=ints([1, 3])).replace(
                indices=ints([[0, 9, 9], [0, 1, 8]])
            ),
            "sparse_attention: indices[1, 2]: expected -1 to 7, got 8",
        ),
        (
            lambda: small_sparse(lengths=ints([0, 4])),
            "sparse_attention: lengths[1]: expected 0 to 3, got 4",
        ),
        (
            lambda: small_sparse(extra=small_extra() | {"indices": ints([[3], [4]])}),
            "sparse_attention: extra_indices[1, 0]: expected -1 to 3, got 4",
        ),
    ],
    bad_options=[
        ("sparse_attention", "scale", math.nan),
        ("sparse_attention", "row_format", "fp8"),
    ],
    any_last_stride=("log_sum_exp", "max_scores"),
    free_axes=[
        (prefix + argument, axis)
        for prefix in ("", "extra_")
        for argument, axis in (("k", 0), ("k", 1), ("indices", 1))
    ],
    aligned={"sparse_attention": ("q", "k", "extra_k", "out"), "sparse_attention-fp8": ("k",)},
    overlaps=[
        ("sparse_attention", "out", "extra_k"),
        ("sparse_attention", "log_sum_exp", "max_scores"),
    ],
)
