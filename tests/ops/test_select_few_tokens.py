"""select_keys for up to 32 tokens of up to 64 heads, which on Hopper is one kernel.

It deals clusters to the tokens by their lengths, and a token's last cluster makes the list. That
holds a row in registers if it can, with 8 scores to a thread and 4096 to a block.

Other GPUs take two kernels, of which the second divides a long row into parts.
"""

import math

import pytest
import torch

from support import cuda_only, cuda_only_cases
from support.compare import assert_equal, assert_same_bits
from support.culprits import runs_and_names
from support.launches import kernel_of, launches
from support.select_cache import E4M3, KEY_SIZE, places, store_keys
from support.select_keys import TYPES, assert_bad_lists, check_select, select_call
from support.tensors import ints

pytestmark = pytest.mark.usefixtures("default_device")

BLOCK_SCORES = 4096
TAIL = {"pool_size": 4, "listing": "tokens_and_tail"}

both_widths = pytest.mark.parametrize("types", ["bf16", "fp8"])


@cuda_only
@pytest.mark.hopper
@pytest.mark.parametrize(
    ("tokens", "heads", "kernels"),
    [
        (1, 1, ["select_keys_few_tokens"]),
        (32, 64, ["select_keys_few_tokens"]),
        (33, 64, ["select_keys_lists", "select_keys_scores"]),
        (1, 65, ["select_keys_lists", "select_keys_scores"]),
    ],
)
def test_which_kernels_a_call_takes(tokens, heads, kernels):
    call = select_call("fp8", [100], tokens, heads=heads).run()
    assert sorted(map(kernel_of, launches(call.run))) == kernels


@cuda_only
@pytest.mark.portable
@pytest.mark.parametrize(
    ("tokens", "capacity", "kernels"),
    [
        (1, 1024, ["select_keys_lists", "select_keys_scores_mma"]),
        (1, 2**19, ["select_keys_parts", "select_keys_scores_mma"]),
        (1000, 2**19, ["select_keys_many_tokens_mma"]),
    ],
)
def test_which_kernels_a_call_takes_without_wgmma(tokens, capacity, kernels):
    call = select_call("fp8", [1000], tokens, page_size=1024, capacity=capacity).run()
    assert sorted(map(kernel_of, launches(call.run))) == kernels


# The scores


@pytest.mark.parametrize("types", TYPES)
@cuda_only_cases("heads", [1, 33], [2, 31, 32, 64])
def test_heads_and_types(types, heads):
    check_select(select_call(types, [600, 63, 64, 65, 9], 2, heads=heads, k=20))


@pytest.mark.parametrize("types", ["bf16", "fp16", "fp8", "bf16-fp8"])
@cuda_only_cases("heads", [32], [40, 64])
def test_a_larger_batch_gives_the_same_lists(device, types, heads):
    """That takes two kernels. Nearly equal keys leave each list to the last bits of the scores."""
    length, tokens = 5000 if device == "cuda" else 200, 40
    options = {"hadamard": True} if types == "bf16-fp8" else {}
    call = select_call(types, [length], tokens, heads=heads, k=length // 4, exact=False, **options)
    keys = torch.randn(KEY_SIZE).repeat(length, 1)
    keys[:, :4] = torch.randint(-3, 4, (length, 4)) * 2.0 ** (-9 if "fp8" in types else -18)
    scales = 0.7 + torch.randint(4, (length,)) * 2.0**-24 if "fp8" in types else None
    store_keys(call, 0, keys.to(call["cache"].dtype), scales)
    whole = call.run()["indices"]
    assert (whole[..., -1] >= length // 4).any(), "all scores tie"
    for start, end in ((0, 1), (37, 40), (4, 36)):
        part = call.replace(
            **{name: call[name][:, start:end].clone() for name in ("q", "weights")},
            seq_lens=ints([length - tokens + end]),
            counts=None,
        )
        assert_same_bits(part.run_allocating()["indices"], whole[:, start:end])


# The selection


def call_with_scores(rows, k):
    """Return a call with a token for each row of scores, which are its keys' scales."""
    call = select_call("fp8", [len(row) for row in rows], heads=1, k=k, page_size=64)
    call["q"].copy_(torch.eye(1, KEY_SIZE).expand_as(call["q"]).to(E4M3))
    call["weights"].fill_(1)
    for request, row in enumerate(rows):
        store_keys(call, request, torch.ones(len(row), KEY_SIZE).to(E4M3), row)
    return call


SCORES = {
    "spread": lambda count: (8 * torch.randn(count)).exp2(),
    "last-digits": lambda count: 1 + torch.randint(700, (count,)) * 2.0**-23,
    "rising": lambda count: torch.arange(count) + 1.0,
}


@pytest.mark.parametrize("scores", SCORES)
@cuda_only_cases("cluster", [1], [2, 8])
def test_rows_around_the_registers_of_a_block_and_of_a_cluster(gpu_limits, cluster, scores):
    gpu_limits(cluster_size=cluster)
    edges = {BLOCK_SCORES, cluster * BLOCK_SCORES}
    lengths = [301, *(edge + step for edge in sorted(edges) for step in (-1, 0, 1))]
    call = call_with_scores([SCORES[scores](length) for length in lengths], 300)
    check_select(call)
    call["weights"].fill_(-1)
    check_select(call)


@cuda_only
@pytest.mark.parametrize("scores", SCORES)
@pytest.mark.parametrize("k", [5, 8192, 20_000])
def test_rows_around_the_lengths_that_add_a_part(scores, k):
    """A row of over 2¹⁶ scores has a part for each 8192, but n parts only from n² k scores on."""
    lengths = [k + 1, 65_536, 65_537, 73_727, 73_728, 73_729, 80_003]
    check_select(call_with_scores([SCORES[scores](length) for length in lengths], k))


@pytest.mark.parametrize("k", [1, 5, 259, BLOCK_SCORES, BLOCK_SCORES + 3, 2 * BLOCK_SCORES + 99])
def test_ties_go_to_the_lowest_keys_across_threads_and_blocks(k):
    """In the second row, only the last block has scores above the ties."""
    equal = torch.ones(2 * BLOCK_SCORES + 100)
    late_winners = equal + (torch.arange(len(equal)) >= len(equal) - 3)
    call = call_with_scores([equal, late_winners, 1.0 + torch.randint(3, equal.shape)], k)
    check_select(call)
    assert_equal(call["indices"][0, 0], list(range(k)))


@cuda_only_cases("length", [BLOCK_SCORES + 9], [300, 8 * BLOCK_SCORES + 9, 70_001])
def test_nan_anywhere_in_a_row_gives_a_bad_list(length):
    valid = call_with_scores([1 + torch.rand(length) for _ in range(4)], 100)
    call = valid.clone()
    for request, key in enumerate((0, length // 2, length - 1)):
        page, row, _ = places(call, request, length)
        call["cache_scales"][page[key], row[key]] = -math.nan if request == 1 else math.nan
    call.run_guarded()
    assert_bad_lists(call, valid, slice(3))


# Batches

BATCHES = {
    "skewed": ([3, 9000, 0, 700, 64, 65, 4200, 1], 1),
    "full": ([70] * 31 + [9000], 1),
    "only-padding": ([0, 0], 2),
    "drafts": ([4098, 66, 2, 0], 4),
    "packed": ([5000, 300, 0, 2, 90], [3, 1, 0, 5, 8]),
}
"""Lengths and new tokens. The drafts lie on both sides of k, and of a block's registers."""


@both_widths
@pytest.mark.parametrize("batch", BATCHES)
def test_skewed_and_padded_batches(types, batch):
    call = select_call(types, *BATCHES[batch], k=64, page_size=48, capacity=9000, margins=(2, 6))
    for _ in range(2):  # The second call gets the first one's counters.
        check_select(call.clone())


@both_widths
@pytest.mark.parametrize("lengths", [[9000], [300, 5000]], ids=["one", "two"])
def test_small_gpus(gpu_limits, types, lengths):
    blank = select_call(types, lengths, k=200, page_size=64)
    expected = blank.clone()
    check_select(expected)
    for limits in ((1, 1), (2, 2), (3, 2), (8, 8), (24, 4), (132, 1)):
        gpu_limits(*limits)
        blank.clone().run().assert_same_bits(expected)


@both_widths
def test_a_bad_page_that_one_of_many_clusters_meets(types):
    valid = select_call(types, [9000, 9000], k=64, page_size=64)
    call = valid.clone()
    call["page_table"][1, 77] = -1
    if runs_and_names(call, "page_table", 1, 77):
        assert_bad_lists(call, valid, 1)


# Rows


@pytest.mark.parametrize("row_page_size", [3, 4, 6])
@pytest.mark.parametrize("tokens", [3, 11], ids=["one-kernel", "two-kernels"])
def test_pools_and_tails_that_straddle_a_page_of_rows(tokens, row_page_size):
    table = torch.randperm(300, dtype=torch.int32).view(3, 100)
    rows = {"row_table": table, "row_page_size": row_page_size, "row_offsets": ints([0, 1, 3])}
    check_select(select_call("fp8", [203, 163, 31], tokens, k=30, **rows, **TAIL))


def test_a_pool_that_straddles_a_bad_page_of_rows_keeps_its_other_rows():
    rows = {"row_table": ints([[5, -1, 2]]), "row_page_size": 6}
    call = select_call("bf16", [18], k=4, **rows, **TAIL)
    if runs_and_names(call, "row_table", 0, 1):
        assert_equal(call["indices"][0, 0], [*range(30, 36), *[-2] * 6, *range(12, 18), -1])
