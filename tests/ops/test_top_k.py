"""top_k gives the one right answer for any scores, ranges and sizes.

On CUDA, few or long rows take a cluster of blocks each, more rows a block, and very many a warp.
Without clusters, blocks select in parts of a row, and the last of them among the parts' best.
"""

import math

import pytest
import torch

import onepass
from support import cuda_only, cuda_only_cases
from support.compare import assert_equal, assert_same_bits, bits
from support.culprits import runs_and_names
from support.tensors import INT32_MAX, ints, pitched
from support.top_k import assert_top_k, best_columns, check_top_k, in_range, top_k_call

pytestmark = pytest.mark.usefixtures("default_device")

SCORE_TYPES = pytest.mark.parametrize(
    "score_type", [torch.float32, torch.bfloat16, torch.float16], ids=["fp32", "bf16", "fp16"]
)
SPECIAL = [math.inf, -math.inf, 0.0, -0.0, 1e-45, -1e-45, 3e38, -3e38]


def drawn_from(values, shape):
    return torch.tensor(values)[torch.randint(len(values), shape)]


def with_bits(low, high, shape):
    return torch.randint(low, high, shape).int().view(torch.float32)


DISTRIBUTIONS = {
    "normal": torch.randn,
    "negative": lambda shape: -1e5 - 1e5 * torch.rand(shape),
    "any bits": lambda shape: with_bits(-(2**31), 2**31, shape).nan_to_num(-math.inf),
    "low bits": lambda shape: with_bits(0x3F800000, 0x3F800000 + 700, shape),
    "middle bits": lambda shape: with_bits(0x3F800000, 0x3F800000 + 2**18, shape),
    "one outlier": lambda shape: (1 + torch.rand(shape) / 1024).index_fill(
        1, ints([7]).long(), 1e30
    ),
    "denormal": lambda shape: with_bits(0, 5000, shape).copysign(torch.randn(shape)),
    "equal": torch.ones,
    "few values": lambda shape: drawn_from([-1.0, 0.5, 0.5000001, 2.0], shape),
    "mostly zero": lambda shape: (torch.randn(shape) - 3).relu(),
    "signed zeros": lambda shape: drawn_from([0.0, -0.0], shape),
    "-inf": lambda shape: torch.full(shape, -math.inf),
    "special": lambda shape: drawn_from(SPECIAL, shape),
    "rising": lambda shape: torch.randn(shape).sort().values,
    "falling": lambda shape: torch.randn(shape).sort(descending=True).values,
}


def random_ranges(rows, columns):
    starts, ends = torch.randint(columns + 1, (2, rows)).sort(0).values.int()
    return {"starts": starts, "ends": ends}


def test_the_reference_is_a_stable_sort():
    scores = drawn_from([*SPECIAL, 1.0, 2.0], (20, 30))
    ranges = random_ranges(20, 30)
    lists = best_columns(scores, in_range(scores, **ranges), 7)
    for row, start, end, actual in zip(scores.tolist(), *ranges.values(), lists, strict=True):
        costs = [-score for score in row]
        best = sorted(sorted(range(start, end), key=costs.__getitem__)[:7])
        assert actual.tolist() == best + [-1] * (7 - len(best))


@cuda_only_cases(
    "shape",
    [(3, 3001)],
    [
        (300, 3001),
        (140, 12288),
        (2, 70_001),
        (20, 131_072),
        (140, 70_001),
        (1, 2**20),
        (2200, 6001),
    ],
)
def test_any_distribution(shape):
    for draw in DISTRIBUTIONS.values():
        scores = draw(shape)
        for k in (512, shape[1] * 2 // 3):
            check_top_k(top_k_call(scores, k))


@cuda_only
@pytest.mark.parametrize("bias", [10, -10], ids=["too-high", "too-low"])
def test_a_sample_that_misleads(bias):
    """A warp guesses its threshold from the first 16 of every 128 of these columns."""
    scores = torch.randn(2200, 8192)
    scores.view(-1, 128)[:, :16] += bias
    check_top_k(top_k_call(scores, 512))


@SCORE_TYPES
@cuda_only_cases("rows", [2], [1, 9, 270])
def test_lengths(rows, score_type, device):
    lengths = [1, 2, 7, 33, 255, 1025, 4099]
    if device == "cuda":
        lengths += [8192, 12_289, 16_384, 16_385, 32_768, 49_153, 65_537]
        lengths += [2**18 + 3, 2**20 - 1] if rows < 10 else []
    for columns in lengths:
        scores = torch.randn(rows, columns).to(score_type)
        for k in (1, 100, 2048):
            check_top_k(top_k_call(scores, k))


@cuda_only_cases("shape", [(2, 5000)], [(200, 5000), (2, 40_000), (2200, 3000)])
def test_k_from_nothing_to_beyond_the_row(shape):
    scores, columns = torch.randn(shape), shape[1]
    for k in (0, 1, 2, 31, 2047, 2049, 4097, columns - 1, columns, columns + 1, 2 * columns):
        check_top_k(top_k_call(scores, k))


@pytest.mark.heavy
@cuda_only_cases("distribution", [], ["normal", "few values", "low bits"])
def test_the_longest_rows(distribution):
    scores = DISTRIBUTIONS[distribution]((2, 2**22))
    check_top_k(top_k_call(scores, 2048))
    check_top_k(top_k_call(scores, 70_000, starts=ints([3, 2**22 - 70_003])))


@cuda_only
@SCORE_TYPES
@pytest.mark.parametrize("k", [300, 200_000], ids=["parts", "segments"])
def test_rows_beyond_a_blocks_bitmaps(gpu_limits, score_type, k):
    """With 99 KB or 163 KB of shared memory, those hold 2¹⁸ or 2¹⁹ columns."""
    gpu_limits(multiprocessors=2, cluster_size=1)
    columns = 2**19 + 40_001
    kinds = ("normal", "equal", "few values", "rising", "falling", "normal", "normal")
    scores = torch.cat([DISTRIBUTIONS[kind]((1, columns)) for kind in kinds]).to(score_type)
    scores[-2, 9] = scores[-1, -1] = math.nan
    call = top_k_call(scores, k, starts=torch.arange(len(kinds)))
    check_top_k(call.replace(scores=scores))
    assert_equal(call["indices"][-2:], -2)


@pytest.mark.parametrize("score_type", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def test_every_16_bit_value(score_type):
    scores = (torch.randperm(2**16) - 2**15).short().view(score_type)[None]
    scores = scores.masked_fill(scores.isnan(), -math.inf)
    positive = int((scores > 0).sum())
    for k in (1, 300, positive + 1, 2**16 - 5):  # The third splits the two zeros.
        check_top_k(top_k_call(scores, k))


@SCORE_TYPES
@cuda_only_cases("shape", [(12, 700)], [(300, 9001), (5, 150_001), (40, 50_000), (2200, 5001)])
def test_ranges_and_unaligned_rows(shape, score_type):
    scores = torch.randn(shape).to(score_type)
    for offset, names in enumerate((("starts",), ("ends",), ("starts", "ends"))):
        ranges = {name: value for name, value in random_ranges(*shape).items() if name in names}
        call = top_k_call(scores, 200, **ranges)
        strided = {name: pitched(call[name], 3, offset + 1) for name in ("scores", "indices")}
        check_top_k(call.replace(**strided))


@cuda_only_cases("columns", [40], [40_000])
def test_short_ranges_at_every_alignment(columns):
    starts, sizes = torch.cartesian_prod(torch.arange(9), torch.arange(10)).T
    scores = torch.randn(len(starts), columns).bfloat16()
    check_top_k(top_k_call(scores, 4, starts=starts, ends=starts + sizes))


@SCORE_TYPES
@cuda_only_cases("shape", [(8, 700)], [(300, 9001), (8, 150_001), (2200, 5001)])
def test_nan_among_the_candidates_gives_a_bad_list(shape, score_type):
    scores = torch.randn(shape).to(score_type)
    scores[0, 1], scores[1, -1], scores[2, shape[1] // 2] = math.nan, -math.nan, math.nan
    bits(scores)[3, 77] = bits(torch.tensor(-math.inf, dtype=score_type)) + 1
    scores[4:6], scores[6, 0], scores[7, ::2] = math.nan, math.nan, math.inf
    starts, ends = ints([1] * shape[0]), ints([shape[1]] * shape[0])
    ends[5] = 21  # With no choice to make, the scores do not matter.
    call = top_k_call(scores, 20, starts=starts, ends=ends)
    check_top_k(call.replace(scores=scores))
    assert_equal((call["indices"][:8] == -2).all(1), [1, 1, 1, 1, 1, 0, 0, 0])


def test_a_range_that_ends_before_it_starts_is_empty():
    """So it is for the padding to the left of a causal prompt."""
    call = top_k_call(torch.randn(2, 50), 8, starts=ints([20, 50]), ends=ints([3, 0]))
    assert_equal(call.run()["indices"], -1)


@pytest.mark.parametrize("argument", ["starts", "ends"])
@cuda_only_cases("shape", [(3, 50)], [(3, 50_000), (2200, 50)])
def test_a_bad_bound_gives_a_bad_list(shape, argument):
    columns = shape[1]
    for value in (-1, columns + 1, INT32_MAX, 2**32 + 5, -(2**63)):
        call = top_k_call(torch.randn(shape), 8, **random_ranges(*shape))
        call = call.replace(**{argument: call[argument].long()})
        call[argument][1] = value
        if runs_and_names(call, argument, 1):
            assert_equal(call["indices"][1], -2)
            assert_top_k(call.map(lambda tensor: tensor[::2]))


def test_rows_without_columns_list_nothing():
    assert_equal(top_k_call(torch.empty(3, 0), 4).run()["indices"], -1)


def test_more_rows_than_a_grids_short_axis():
    check_top_k(top_k_call(torch.randn(70_000, 5), 2))


# https://github.com/sgl-project/sglang/issues/36807
@pytest.mark.parametrize("shuffled", [False, True])
@cuda_only_cases("rows", [1], [64, 200])
def test_a_crowded_boundary_loses_no_winner(rows, shuffled):
    """Radix selection kept only 4096 candidates of the boundary's bucket."""
    order = torch.randperm(32_768) if shuffled else torch.arange(32_768)
    scores = (1 + order * 2.0**-23).repeat(rows, 1)
    assert_equal(onepass.top_k(scores, 2048), (order >= 30_720).nonzero().flatten())


# https://github.com/NVIDIA/cudnn-frontend/issues/446
@pytest.mark.parametrize("infinite", [False, True])
def test_lanes_past_the_end_do_not_compete(infinite):
    """They held -inf, as did float16 keys of scores below -65504."""
    columns = torch.arange(4099.0)
    scores = torch.where(columns < 100, 1, -math.inf if infinite else -100_000 - columns)
    assert_equal(onepass.top_k(scores.repeat(200, 1), 2048), torch.arange(2048))


# https://github.com/ggml-org/llama.cpp/issues/28497
def test_a_cut_inside_a_tie_falls_the_same_way_every_time(device):
    """Each pool's score comes four times, and 2051 are taken."""
    pools = torch.randperm(65_536)
    scores = pools.float().repeat_interleave(4)[None]
    cells = pools.argsort(descending=True)[:513, None] * 4 + torch.arange(4)
    for _ in range(20 if device == "cuda" else 2):
        assert_equal(onepass.top_k(scores, 2051), cells.flatten()[:2051].sort().values)


# https://github.com/ROCm/aiter/pull/4244
@pytest.mark.heavy
@pytest.mark.usefixtures("gigabytes")
def test_rows_beyond_2_gib():
    """Only the last columns are touched, so the rest cost little."""
    rows, columns, width = 520, 2**20, 300
    scores = torch.empty(rows, columns)
    scores[:, -width:] = torch.randn(rows, width)
    actual = onepass.top_k(scores, 16, starts=torch.full((rows,), columns - width))
    assert_same_bits(actual, onepass.top_k(scores[:, -width:].clone(), 16) + (columns - width))


@cuda_only
def test_a_rows_answer_does_not_depend_on_how_many_share_the_call():
    scores = DISTRIBUTIONS["low bits"]((300, 40_000))
    whole = onepass.top_k(scores, 777)
    for rows in (1, 2, 5, 8, 9, 17, 33, 66, 67, 132, 133):
        assert_same_bits(onepass.top_k(scores[:rows], 777), whole[:rows])
