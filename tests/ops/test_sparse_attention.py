"""Attention over listed rows of a cache."""

import itertools
import math

import pytest
import torch

import onepass
from onepass._native import HOPPER, compute_capability
from support import cuda_only
from support.compare import assert_equal, assert_same_bits
from support.culprits import runs_and_names
from support.launches import launches
from support.sparse import (
    LAYOUTS,
    PLAIN_LAYOUTS,
    assert_sparse,
    channels_of,
    check_sparse,
    exact_output,
    in_runs,
    key_list,
    overlapping_lists,
    random_lists,
    sparse_call,
)
from support.sparse_cache import FP8_FORMATS, SCALED_FORMATS, write_rows
from support.tensors import INT32_MAX, guarded, ints, pitched, poisoned, spread

pytestmark = pytest.mark.usefixtures("default_device")

BF16 = torch.bfloat16
MID_ROWS_LAYOUTS = ("fp8_528", "fp8_512")
NO_ROWS = [-3, 1024, INT32_MAX, -INT32_MAX - 1]  # Of the usual cache.

every_layout = pytest.mark.parametrize("layout", LAYOUTS)
fp8_layouts = pytest.mark.parametrize("layout", FP8_FORMATS)

# On the GPU, few heads and many take different kernels, from this many queries on.
QUERIES = 8
few_and_many_heads = pytest.mark.parametrize("heads", [(8, 1), (64, 1)], ids=["h8", "h64"])


def every_core(*layouts):
    """Few heads and many for each layout, and counts between where those have their own core."""
    between = [(name, heads) for name in layouts for heads in (13, 32) if name in MID_ROWS_LAYOUTS]
    cases = [*itertools.product(layouts, (8, 64)), *between]
    return pytest.mark.parametrize(
        ("layout", "heads"),
        [pytest.param(name, (heads, 1), id=f"{name}-h{heads}") for name, heads in cases],
    )


some_cores = every_core("576", "fp8_584", "fp8_528")


@pytest.fixture(params=["split", "whole"])
def shape(request, device):
    """Queries and list length for which the GPU deals a list to many blocks, or to one."""
    if device == "cpu":
        return {"split": (4, 200), "whole": (9, 70)}[request.param]
    return {"split": (QUERIES, 1100), "whole": (300, 260)}[request.param]


@every_layout
@pytest.mark.parametrize("heads", [1, 3, 8, 12, 16, 17, 32, 48, 64, 96, 128])
def test_heads(layout, heads):
    check_sparse(sparse_call(BF16, random_lists(QUERIES, 261), layout, heads=(heads, 1)))


@pytest.mark.parametrize("separate_v", [False, True])
@pytest.mark.parametrize(
    ("layout", "heads"),
    [("256", (24, 2)), ("256", (128, 2)), ("512", (16, 2)), ("512", (64, 1)), ("576", (96, 1))],
    ids=str,
)
def test_kv_heads_and_separate_values(dtype, layout, heads, separate_v):
    call = sparse_call(
        dtype, random_lists(QUERIES, 133), layout, heads=heads, separate_v=separate_v
    )
    check_sparse(call)


@pytest.mark.parametrize("layout", PLAIN_LAYOUTS)
def test_values_may_be_given_as_the_start_of_the_keys(layout):
    call = sparse_call(BF16, random_lists(3, 133), layout)
    given = call.clone()
    given.replace(v=given["k"][..., :512]).run()
    given.assert_same_bits(call.run())


def test_keys_and_values_are_halves_of_each_page():
    call = sparse_call(BF16, random_lists(3, 133), "256", heads=(24, 2), separate_v=True)
    v, k = torch.stack((call["v"], call["k"]), 1).unbind(1)
    check_sparse(call.replace(k=k, v=v))


@some_cores
@pytest.mark.parametrize("width", [0, 1, 63, 65, 133, 640, 2051])
def test_list_length_for_one_query(layout, heads, width):
    lists = random_lists(1, width, 4096)
    check_sparse(sparse_call(BF16, lists, layout, heads=heads, capacity=4096))


def test_speculative_draft():
    check_sparse(sparse_call(BF16, random_lists(7, 256), heads=(32, 1)))


@cuda_only
@pytest.mark.parametrize("layout", ["512", "fp8_656", "fp8_528"])
@pytest.mark.parametrize("heads", [3, 16, 32, 64, 128])
@pytest.mark.parametrize(
    ("queries", "width"), [(2, 2051), (17, 2051), (33, 3072), (67, 640), (133, 640), (600, 133)]
)
def test_query_counts(layout, heads, queries, width):
    lists = random_lists(queries, width, 4096)
    check_sparse(sparse_call(BF16, lists, layout, heads=(heads, 1), capacity=4096))


@cuda_only
@pytest.mark.parametrize(
    ("layout", "heads", "queries", "lists"),
    [
        ("512", (8, 1), 140, random_lists),
        ("256", (16, 2), 69, random_lists),
        ("576", (64, 1), 160, random_lists),
        ("fp8_584", (128, 1), 70, random_lists),
        ("fp8_656", (64, 1), 70, random_lists),
        ("fp8_528", (16, 1), 140, random_lists),
        ("512", (32, 1), 271, overlapping_lists),
    ],
)
def test_queries_just_past_a_wave_have_their_own_launch(layout, heads, queries, lists):
    call = sparse_call(BF16, lists(queries, 2048, 8192), layout, heads=heads, capacity=8192)
    check_sparse(call)
    if compute_capability() == HOPPER:  # Elsewhere, these all take the few-rows core.
        assert len(launches(call.run)) >= (2 if lists is random_lists else 4)


@cuda_only
@pytest.mark.heavy
def test_more_queries_than_a_grid_axis_holds():
    lists = random_lists(70_000, 1)
    call = sparse_call(BF16, lists, "256", heads=(1, 1)).run()
    assert_same_bits(call["out"], call["k"].flatten(0, 1)[lists[:, 0].long()])


@pytest.mark.parametrize(
    ("layout", "heads", "width"),
    [
        ("576", 128, 2048),
        ("512", 64, 640),
        ("512", 8, 2051),
        ("fp8_656", 128, 2048),
        ("fp8_656", 16, 2048),
        ("fp8_584", 64, 640),
        ("fp8_528", 8, 2051),
        ("fp8_528", 16, 2051),
    ],
)
def test_within_the_tolerances_of_flash_mla(layout, heads, width):
    """They are absolute, so they go with keys as small as those of FlashMLA's tests."""
    rows = torch.randn(4096, 1, channels_of(layout)) / 10
    lists = random_lists(QUERIES, width, 4096)
    call = sparse_call(BF16, lists, layout, heads=(heads, 1), capacity=4096, rows=rows)
    call = call.replace(sinks=torch.randn(heads)).run()
    exact = exact_output(call)
    allowed = (exact.abs() * 2.01 / 128).clamp(min=8e-4)
    assert ((call["out"] - exact).abs() <= allowed).all()


@every_core(*LAYOUTS)
@pytest.mark.parametrize("skip_outside", [False, True])
def test_padding_is_skipped(layout, heads, shape, skip_outside):
    lists = random_lists(*shape)
    strays = ints([-1, -1, -1, *(NO_ROWS if skip_outside else [])])
    lists = lists.where(torch.rand(shape) < 0.6, strays[torch.randint(len(strays), shape)])
    lists[0, :-1] = -1
    lists[1, :64] = -1
    lists[2, 16 : shape[1] - 5] = -1
    lists[3, 3:] = -1
    check_sparse(sparse_call(BF16, lists, layout, heads=heads).replace(skip_outside=skip_outside))


def check_bad_query(call, argument, query, *place):
    """Require the value to be named, NaN for its query, and the right results for all others."""
    if runs_and_names(call, argument, query, *place):
        for name in ("out", *call.updates):
            assert_equal(call[name][query], math.nan, name)
        others = torch.arange(len(call["q"])) != query
        by_query = [name for name in call.tensors if not name.endswith(("k", "v", "sinks"))]
        assert_sparse(call.replace(**{name: call[name][others] for name in by_query}))


def with_two_lists(layout, heads, shape):
    queries, width = shape
    extra = key_list(BF16, random_lists(queries, 37), layout, lengths=ints([37] * queries))
    lengths = torch.full((queries,), width)
    call = sparse_call(
        BF16, random_lists(*shape), layout, heads=heads, lengths=lengths, extra=extra
    )
    return call.replace(sinks=torch.randn(heads[0]))


@some_cores
@pytest.mark.parametrize("argument", ["indices", "extra_indices"])
def test_a_bad_index_gives_nan_for_its_query_alone(layout, heads, shape, argument):
    call = with_two_lists(layout, heads, shape)
    width = call[argument].shape[1]
    for place, value in zip((0, width - 1, width // 2, 17), NO_ROWS, strict=True):
        bad = call.clone()
        bad[argument][2, place] = value
        check_bad_query(bad, argument, 2, place)


@some_cores
@pytest.mark.parametrize("argument", ["indices", "extra_indices"])
def test_a_selections_nan_gives_nan_and_no_error(layout, heads, shape, argument):
    """A server must outlive one request's NaN."""
    call = with_two_lists(layout, heads, shape)
    call[argument][2, 0] = -2
    call.run()
    onepass.check_bad_values()
    for name in ("out", "log_sum_exp", "max_scores"):
        is_nan = call[name].flatten(1).isnan()
        assert is_nan[2].all()
        assert is_nan.sum() == is_nan.shape[1]


@few_and_many_heads
def test_a_bad_index_in_a_list_without_rows(heads, shape):
    lists = random_lists(*shape)
    lists[1], lists[1, -3] = -1, -3
    check_bad_query(sparse_call(BF16, lists, heads=heads), "indices", 1, shape[1] - 3)


@some_cores
@pytest.mark.parametrize("prefix", ["", "extra_"])
def test_a_bad_length_gives_nan_for_its_query_alone(layout, heads, shape, prefix):
    call = with_two_lists(layout, heads, shape)
    for value in (-1, call[f"{prefix}indices"].shape[1] + 1, 2**32 + 1):
        lengths = call[f"{prefix}lengths"].long().index_fill(0, torch.tensor(3), value)
        bad = call.clone().replace(**{f"{prefix}lengths": lengths}, skip_outside=value > 0)
        check_bad_query(bad, f"{prefix}lengths", 3)


@some_cores
def test_a_repeated_row_counts_each_time(layout, heads, shape):
    lists = random_lists(*shape, capacity=40)
    lists[0] = 7
    lists[1, 1:] = 1023
    check_sparse(sparse_call(BF16, lists, layout, heads=heads))


@some_cores
@pytest.mark.parametrize("length_type", [torch.int32, torch.int64], ids=str)
def test_rows_beyond_a_length_are_never_followed(layout, heads, shape, length_type):
    queries, width = shape
    lengths = torch.randint(width + 1, (queries,), dtype=length_type)
    lengths[:3] = ints([0, width, 1], length_type)
    within = torch.arange(width) < lengths[:, None]
    lists = random_lists(*shape, capacity=512) + 512 * ~within  # The upper half stays NaN.
    lists[:, ::3] += 1024 * ~within[:, ::3]  # Nor are entries that are no rows an error there.
    check_sparse(sparse_call(BF16, lists.int(), layout, heads=heads, lengths=lengths))


@some_cores
@pytest.mark.parametrize("with_sinks", [False, True])
def test_queries_with_no_rows_give_zeros(layout, heads, shape, with_sinks):
    lists, lengths = random_lists(*shape), ints([shape[1]] * shape[0])
    lists[1], lengths[3] = -1, 0
    call = sparse_call(BF16, lists, layout, heads=heads, lengths=lengths)
    check_sparse(call.replace(sinks=torch.randn(heads[0])) if with_sinks else call)
    assert_equal(call["out"][[1, 3]], 0)
    assert_equal(call["log_sum_exp"][[1, 3]], -math.inf)
    assert_equal(call["max_scores"][[1, 3]], -math.inf)


@some_cores
def test_cache_without_rows(layout, heads):
    call = sparse_call(BF16, random_lists(QUERIES, 70), layout, heads=heads, capacity=0)
    check_sparse(call.replace(skip_outside=True))


@pytest.mark.parametrize("layout", ["512", *FP8_FORMATS])
@few_and_many_heads
@pytest.mark.parametrize(("page_size", "page_gap"), [(1, 0), (2, 576), (3, 16), (64, 0), (256, 48)])
def test_pages(layout, heads, page_size, page_gap):
    cache = {"capacity": 768, "page_size": page_size, "page_gap": page_gap}
    check_sparse(sparse_call(BF16, random_lists(QUERIES, 133, 768), layout, heads=heads, **cache))


@every_core("576", "fp8_656", "fp8_528")
@pytest.mark.parametrize("paged", [True, False], ids=["paged", "unpaged"])
def test_gaps_between_rows(layout, heads, paged):
    """With this gap, rows of 528 bytes lie 656 apart."""
    call = sparse_call(BF16, random_lists(QUERIES, 261), layout, heads=heads, row_gap=128)
    check_sparse(call if paged else call.replace(k=call["k"].view(1024, 1, -1)))


def test_heads_outermost_in_a_page():
    call = sparse_call(BF16, random_lists(2, 133), "256", heads=(24, 2))
    check_sparse(call.replace(k=call["k"].transpose(1, 2).contiguous().transpose(1, 2)))


@fp8_layouts
def test_cache_of_bytes(layout):
    call = sparse_call(BF16, random_lists(2, 133), layout)
    as_bytes = call.clone()
    as_bytes.replace(k=as_bytes["k"].view(torch.uint8)).run()
    as_bytes.assert_same_bits(call.run())


@some_cores
def test_strided_queries_lists_and_results(layout, heads, shape):
    call = sparse_call(BF16, random_lists(*shape), layout, heads=heads)
    queries, size = shape[0], call["q"].shape[-1]
    strided = {
        "q": guarded(call["q"], (size + 8, queries * (size + 8), 1)),
        "indices": pitched(call["indices"], 3, offset=1),
        "out": pitched(call["out"], 8),
        "log_sum_exp": guarded(call["log_sum_exp"], (1, queries)),
        "max_scores": guarded(call["max_scores"], (2 * heads[0] + 1, 2)),
    }
    check_sparse(call.replace(**strided))


@few_and_many_heads
def test_one_list_for_all_queries(heads, shape):
    lists = random_lists(1, shape[1]).expand(shape)
    call = sparse_call(BF16, lists, heads=heads)
    assert_sparse(call.run())


@every_core(*LAYOUTS)
def test_extra_list_shares_the_softmax(layout, heads, shape):
    """A window of 128 beside a longer list in pages of 2, as in DeepSeek V4."""
    queries, width = shape
    window_lengths, lengths = torch.randint(129, (queries,)), torch.randint(width + 1, (queries,))
    window_lengths[:2], lengths[1:3] = 0, 0
    lists = random_lists(*shape, capacity=2100)  # Some entries are beyond this cache.
    extra = key_list(BF16, lists, layout, capacity=2048, page_size=2, page_gap=32, lengths=lengths)
    window = random_lists(queries, 128, 600)
    cache = {"capacity": 512, "page_size": 256, "lengths": window_lengths}
    call = sparse_call(BF16, window, layout, heads=heads, extra=extra, **cache)
    check_sparse(call.replace(sinks=torch.randn(heads[0]), skip_outside=True))


@few_and_many_heads
@pytest.mark.parametrize("widths", [(0, 70), (70, 0), (1, 1), (133, 37)], ids=str)
def test_extra_list_of_any_length(heads, widths):
    extra = key_list(BF16, random_lists(QUERIES, widths[1]), "512")
    check_sparse(sparse_call(BF16, random_lists(QUERIES, widths[0]), heads=heads, extra=extra))


def test_extra_list_with_its_own_values_and_strides(dtype):
    extra = key_list(dtype, random_lists(3, 37), "256", kv_heads=2, separate_v=True, row_gap=8)
    lists = random_lists(3, 133)
    call = sparse_call(dtype, lists, "256", heads=(24, 2), separate_v=True, extra=extra)
    check_sparse(call)
    check_sparse(call.replace(v=call["k"]))


@some_cores
@pytest.mark.parametrize("sink_type", [BF16, torch.float32], ids=str)
def test_sinks(layout, heads, shape, sink_type):
    sinks = 5 + 2 * torch.randn(heads[0], dtype=sink_type)
    sinks[:4] = torch.tensor([math.inf, -math.inf, 1e4, -1e4])
    call = sparse_call(BF16, random_lists(*shape), layout, heads=heads).replace(sinks=sinks)
    check_sparse(call)
    assert_equal(call["out"][:, 0], 0)


@few_and_many_heads
@pytest.mark.parametrize(
    "absent", [["log_sum_exp"], ["max_scores"], ["log_sum_exp", "max_scores"]], ids="+".join
)
def test_statistics_are_optional(heads, shape, absent):
    call = sparse_call(BF16, random_lists(*shape), heads=heads)
    without = call.clone().replace(**dict.fromkeys(absent))
    without.run().assert_same_bits(call.run())


@every_core("512", "fp8_656", "fp8_528")
@pytest.mark.parametrize("scale", [0, -0.05, 2])
def test_flat_negative_and_sharp_scores(layout, heads, scale):
    lists = random_lists(QUERIES, 300)
    lists[:, ::3] = -1
    check_sparse(sparse_call(BF16, lists, layout, heads=heads, ue8m0=True).replace(scale=scale))


@few_and_many_heads
def test_all_scores_far_below_zero(dtype, heads, shape):
    """Neither a skipped entry's score nor a running maximum may start at a finite number."""
    lists = random_lists(*shape)
    lists[:, ::3] = -1
    call = sparse_call(dtype, lists, heads=heads, rows=torch.randn(1024, 1, 512) / 8 - 4)
    call["q"].abs_().mul_(4)
    check_sparse(call)


@every_core("512", "fp8_528", "fp8_584")
@pytest.mark.parametrize("growth", ["scores", "values"])
def test_rows_that_grow_along_the_list(layout, heads, shape, growth):
    """What a kernel has summed so far must be rescaled again and again."""
    queries, width = shape
    rows = torch.randn(width, 1, channels_of(layout))
    ramp = torch.linspace(0, 1, width)[:, None, None]
    if growth == "scores":
        rows[..., :128] = 8 * ramp
    else:
        rows[..., 128:256] *= 2 ** (40 * ramp - 30)
    lists = torch.arange(width).int().repeat(queries, 1)
    call = sparse_call(BF16, lists, layout, heads=heads, capacity=width, page_size=1, rows=rows)
    call["q"][..., :128].abs_()
    call["q"][..., 128:256] = 0
    check_sparse(call)


@every_core(*SCALED_FORMATS)
@pytest.mark.parametrize("exponent", [-30, 30])
def test_large_and_tiny_queries(layout, heads, exponent):
    rows = torch.randn(1024, 1, channels_of(layout)) * 2.0**-exponent
    call = sparse_call(BF16, random_lists(QUERIES, 261), layout, heads=heads, rows=rows)
    call["q"].mul_(2.0**exponent)
    call["q"][0, 0] = 0
    check_sparse(call)


@every_core(*SCALED_FORMATS)
def test_scales_differ_between_the_groups_of_a_row(layout, heads):
    size = channels_of(layout)
    magnitudes = (2.0 ** torch.randint(-4, 2, (1024, 1, size // 64))).repeat_interleave(64, -1)
    rows = torch.randn(1024, 1, size) * magnitudes
    rows[::5, :, 128:256] = 0
    check_sparse(sparse_call(BF16, random_lists(QUERIES, 261), layout, heads=heads, rows=rows))


@every_core(*SCALED_FORMATS)
def test_a_tiny_group_keeps_its_precision_beside_the_others(layout, heads, shape):
    rows = torch.randn(1024, 1, channels_of(layout))
    rows[..., :128] *= 2.0**20
    rows[..., 128:256] *= 2.0**-20
    call = sparse_call(BF16, random_lists(*shape), layout, heads=heads, rows=rows)
    call["q"][..., :128] = 0
    tiny, exact = call.run()["out"][..., 128:256], exact_output(call)[..., 128:256]
    assert ((tiny - exact).norm(dim=2) < 0.02 * exact.norm(dim=2)).all()


@every_core(*SCALED_FORMATS)
def test_scales_differ_by_2_to_the_40_between_rows(layout, heads, shape):
    """Odd rows are huge. They carry some queries' results, and must not drown the others'."""
    rows = torch.randn(1024, 1, channels_of(layout)) * 2.0**-20
    rows[1::2] = rows[1::2].abs() * -(2.0**40)
    call = sparse_call(BF16, random_lists(*shape), layout, heads=heads, rows=rows)
    call["q"][0::2].mul_(2.0**-20)
    call["q"][1::2].abs_().mul_(2.0**20)  # The huge rows' scores are about -2^44.
    check_sparse(call)


@every_core("fp8_656", "fp8_528")
def test_scales_may_be_zero_or_negative(layout, heads):
    call = sparse_call(BF16, random_lists(QUERIES, 261), layout, heads=heads)
    scales = call["k"][..., 512:528].view(torch.float32)
    scales *= torch.randint(-1, 2, scales.shape)
    check_sparse(call)


@every_core("512", "fp8_528")
def test_a_score_of_nan_shows_in_both_statistics(layout, heads, shape):
    lists = random_lists(*shape, capacity=1000)
    lists[1, 5] = 1023
    rows = torch.randn(1024, 1, 512)
    rows[1023] = math.nan
    call = sparse_call(BF16, lists, layout, heads=heads, rows=rows)
    check_sparse(call, spoiled=[1])
    for name in call.updates:
        assert_equal(call[name][1], math.nan, name)


@pytest.fixture
def prefill(device):
    """Lists for hundreds of neighbouring queries, and the capacity that they need."""
    queries, width, capacity = (1091, 320, 4096) if device == "cuda" else (131, 24, 256)
    return overlapping_lists(queries, width, capacity), capacity


@pytest.mark.parametrize(
    ("layout", "heads"),
    [
        *((layout, (8, 1)) for layout in LAYOUTS),
        ("512", (1, 1)),
        ("512", (12, 1)),
        ("576", (16, 1)),
        ("576", (32, 1)),
        ("256", (24, 2)),
    ],
    ids=str,
)
@pytest.mark.parametrize("repeats", [False, True], ids=["distinct", "repeats"])
def test_overlapping_lists(prefill, layout, heads, repeats):
    lists, capacity = prefill
    if repeats:
        lists[::11, 5] = lists[::11, 9]
        lists[100, 10:] = lists[100, 1]
    cache = {"capacity": capacity, "separate_v": heads[1] > 1}
    check_sparse(sparse_call(BF16, lists, layout, heads=heads, **cache))


@cuda_only
@pytest.mark.parametrize(("layout", "heads"), [("512", 8), ("fp8_656", 16), ("576", 24)])
@pytest.mark.parametrize("groups", [52, 64, 113])
def test_overlapping_lists_of_a_short_prompt(layout, heads, groups):
    """Too few groups to fill the GPU, so most of their unions are split."""
    lists = overlapping_lists(groups * (64 // heads) - 1, 320, 4096)
    rows = torch.randn(4096, 1, channels_of(layout))
    rows[lists[77, 0]] = math.nan
    call = sparse_call(BF16, lists, layout, heads=(heads, 1), capacity=4096, rows=rows)
    check_sparse(call.replace(sinks=torch.randn(heads)), spoiled=[77])


@cuda_only
@pytest.mark.parametrize("width", [320, 2304])
def test_overlapping_lists_are_gathered_as_unions(width):
    """A union has an order of its own, so only then do reversed lists give the same bits."""
    groups = torch.cuda.get_device_properties().multi_processor_count
    lists = overlapping_lists(8 * groups - 7, width, 16384)  # The last group has one query.
    call = sparse_call(BF16, lists, capacity=16384)
    check_sparse(call)
    if compute_capability() == HOPPER:  # Other GPUs form no unions.
        assert_equal(call.clone().replace(indices=lists.flip(1)).run()["out"], call["out"])


@pytest.mark.parametrize("heads", [8, 32])
def test_only_some_neighbours_overlap(prefill, heads):
    lists, capacity = prefill
    unrelated = (torch.arange(len(lists)) // 20 % 2 == 0)[:, None]
    lists = lists.where(~unrelated, torch.rand(len(lists), capacity).argsort()[:, : lists.shape[1]])
    check_sparse(sparse_call(BF16, lists.int(), heads=(heads, 1), capacity=capacity))


@pytest.mark.parametrize("layout", ["512", "fp8_584"])
def test_overlapping_lists_with_holes_lengths_and_a_window(prefill, layout):
    lists, capacity = prefill
    queries, width = lists.shape
    lists[torch.rand(queries, width) < 0.1] = -1
    lists[40], lists[64:80], lists[::7, 3] = -1, -1, capacity
    lengths = torch.randint(width // 2, width + 1, (queries,))
    window = (torch.arange(queries)[:, None] - torch.arange(width // 5)).clamp(min=-1).int()
    window[40] = -1
    extra = key_list(BF16, window, layout, page_size=256)
    call = sparse_call(BF16, lists, layout, capacity=capacity, lengths=lengths, extra=extra)
    check_sparse(call.replace(sinks=torch.randn(8), skip_outside=True))


@pytest.mark.parametrize(("layout", "heads"), [("512", 8), ("fp8_656", 32)])
def test_a_bad_value_among_overlapping_lists(prefill, layout, heads):
    """The last group is short, so its union also takes in the query before the last three."""
    lists, capacity = prefill
    lengths = ints([lists.shape[1]] * len(lists))
    call = sparse_call(BF16, lists, layout, heads=(heads, 1), capacity=capacity, lengths=lengths)
    for query in (77, len(lists) - 4, len(lists) - 1):
        bad = call.clone()
        bad["indices"][query, 9] = capacity
        check_bad_query(bad, "indices", query, 9)
    call["lengths"][78] += 1
    check_bad_query(call, "lengths", 78)


def test_overlapping_lists_in_float16(prefill):
    lists, capacity = prefill
    check_sparse(sparse_call(torch.float16, lists.sort().values, "576", capacity=capacity))


@pytest.mark.parametrize(("layout", "heads"), [("512", 8), ("576", 16), ("fp8_656", 8)])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_row_spoils_only_the_query_that_lists_it(prefill, layout, heads, value):
    lists, capacity = prefill
    spoiled = [0, 77, len(lists) - 1]
    rows = torch.randn(capacity, 1, channels_of(layout))
    rows[lists[spoiled, 0].long()] = value
    call = sparse_call(BF16, lists, layout, heads=(heads, 1), capacity=capacity, rows=rows)
    check_sparse(call, spoiled)


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_value_beside_a_good_key_spoils_only_its_query(prefill, value):
    lists, capacity = prefill
    call = sparse_call(BF16, lists, "256", heads=(24, 2), capacity=capacity, separate_v=True)
    row = torch.randn(1, 2, 256, dtype=BF16)
    row[..., 200] = value
    write_rows(call["v"], lists[77, :1].long(), row)
    check_sparse(call, spoiled=[77])


@pytest.mark.parametrize("layout", MID_ROWS_LAYOUTS)
@pytest.mark.parametrize("heads", [8, 13, 32])
@pytest.mark.parametrize("pages", [(64, 0), (3, 16), (1, 0)], ids=str)
def test_runs_of_any_length_and_start(layout, heads, shape, pages):
    """Rows that follow each other in memory are copied together, which a gap must prevent."""
    queries, width = shape
    follows = torch.rand(queries, width) < torch.linspace(0.3, 1, queries)[:, None]
    lists = (random_lists(queries, width).where(~follows, 1).cumsum(1) % 960).int()
    lists[1::3, 7::29] = -1
    cache = {"capacity": 960, "page_size": pages[0], "page_gap": pages[1]}
    check_sparse(sparse_call(BF16, lists, layout, heads=(heads, 1), **cache))


def prompt_in_runs(device):
    """Return overlapping lists of runs with a tail of up to three rows, and their capacity.

    The cache ends within the last query's tail.
    """
    queries, pools, capacity = (1091, 130, 2048) if device == "cuda" else (131, 6, 256)
    lists = in_runs(overlapping_lists(queries, pools + 1, capacity).roll(-1, 1))[:, :-1]
    kept = (torch.arange(queries)[:, None] + 1) % 4
    lists[:, -3:] = lists[:, -3:].where(torch.arange(3) < kept, -1)
    return lists.contiguous(), 4 * capacity - 1


@pytest.mark.parametrize(("layout", "heads"), [("512", 8), ("576", 16), ("fp8_656", 32)])
@pytest.mark.parametrize("flaw", [None, "repeat", "swap", "shift", "holes"])
def test_overlapping_runs(device, layout, heads, flaw):
    lists, capacity = prompt_in_runs(device)
    if flaw == "repeat":
        lists[::11, 4:8] = lists[::11, 12:16]
    elif flaw == "swap":
        lists[::11, [5, 9]] = lists[::11, [9, 5]]
    elif flaw == "shift":
        lists[::11, 4:8] += 1
    elif flaw == "holes":
        lists[torch.rand(lists.shape) < 0.1] = -1
    cache = {"capacity": capacity, "page_size": 1}
    check_sparse(sparse_call(BF16, lists, layout, heads=(heads, 1), **cache))


def test_overlapping_runs_with_lengths_and_a_second_list(device):
    lists, capacity = prompt_in_runs(device)
    queries, width = lists.shape
    lengths = torch.randint(width - width // 8, width + 1, (queries,))
    extra = key_list(BF16, lists[:, : width // 2].clone(), "512", capacity=capacity + 1)
    call = sparse_call(BF16, lists, capacity=capacity, page_size=1, lengths=lengths, extra=extra)
    check_sparse(call)


def test_a_bad_value_among_overlapping_runs(device):
    lists, capacity = prompt_in_runs(device)
    lengths = ints([lists.shape[1]] * len(lists))
    call = sparse_call(BF16, lists, capacity=capacity, page_size=1, lengths=lengths)
    for run in ([-1, -1, capacity - 1, capacity], [-1, -1, -1, -5]):
        bad = call.clone()
        bad["indices"][77, 8:12] = ints(run)
        check_bad_query(bad, "indices", 77, 11)
    call["lengths"][78] += 1
    check_bad_query(call, "lengths", 78)


@cuda_only
@pytest.mark.parametrize("pools", [130, 600])
def test_overlapping_runs_are_gathered_as_unions(pools):
    groups = torch.cuda.get_device_properties().multi_processor_count
    lists = overlapping_lists(8 * groups - 7, pools, 4096)
    call = sparse_call(BF16, in_runs(lists), capacity=16384)
    check_sparse(call)
    if compute_capability() == HOPPER:
        assert_equal(call.clone().replace(indices=in_runs(lists.flip(1))).run()["out"], call["out"])


@pytest.mark.parametrize("layout", MID_ROWS_LAYOUTS)
@pytest.mark.parametrize("heads", [3, 16, 24])
def test_short_lists_for_each_block_in_turn(device, layout, heads):
    """Several queries are then in a block's pipeline at once, and some have no rows."""
    queries = 1500 if device == "cuda" else 20
    lengths = torch.randint(-20, 71, (queries,)).clamp(min=0)
    lists = random_lists(queries, 70)
    check_sparse(sparse_call(BF16, lists, layout, heads=(heads, 1), lengths=lengths))


@pytest.mark.heavy
@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize("layout", ["512", *FP8_FORMATS])
@few_and_many_heads
def test_cache_above_4_gib(layout, heads, shape):
    """It is mostly gaps between its 16 pages, which are never touched."""
    call = sparse_call(BF16, random_lists(*shape), layout, heads=heads)
    page_stride = 5 * 2**30 // call["k"].element_size() // 15 // 16 * 16
    far = call.clone().replace(k=spread(call["k"], 0, page_stride))
    far.run().assert_same_bits(call.run())


@pytest.mark.heavy
@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize("layout", ["512", "fp8_656"])
def test_millions_of_rows(prefill, layout):
    """Here it is the row numbers that are large, in a dense cache above 4 GiB."""
    lists, capacity = prefill
    call = sparse_call(BF16, lists, layout, capacity=capacity)
    pages, *page = call["k"].shape
    unused = 9 * 2**29 // call["k"][0].nbytes
    cache = call["k"].new_empty(unused + pages, *page)
    cache[unused:] = call["k"]
    assert_sparse(call.replace(k=cache, indices=lists + unused * 64).run())


@few_and_many_heads
def test_last_of_almost_2_to_the_31_rows(heads):
    call = sparse_call(BF16, random_lists(QUERIES, 70, 64), heads=heads, capacity=64)
    pages = 2**25 - 1
    lists = call["indices"] + (pages - 1) * 64
    lists[:, 0] = INT32_MAX
    call = call.replace(k=call["k"].expand(pages, -1, -1, -1), indices=lists, skip_outside=True)
    assert_sparse(call.run())


@cuda_only
@few_and_many_heads
def test_workspace_grows_by_at_most_a_bit_per_row_and_query(heads):
    queries, pages = 512, 2**14
    call = sparse_call(BF16, random_lists(queries, 640, 64), heads=heads, capacity=64)
    large = call.replace(k=call["k"].expand(pages, -1, -1, -1))
    assert large.peak_bytes() - call.peak_bytes() <= queries * pages * 64 / 8


def test_output_is_as_wide_as_the_values():
    call = sparse_call(BF16, random_lists(2, 5), "576", separate_v=True)
    assert call.run_allocating()["out"].shape == (2, 8, 512)
    assert "shape [2, 8, 512]" in call.replace(out=poisoned(2, 8, 576, dtype=BF16)).refusal()
