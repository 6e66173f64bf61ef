"""select_keys on CUDA with many tokens or a wide table, where one kernel chooses its own chunks.

A warp makes each list, or a team of warps if the rows are few and long. test_top_k.py has the warp
select's hard inputs.
"""

import math

import pytest
import torch

import onepass
from support import cuda_only
from support.compare import assert_same_bits
from support.culprits import runs_and_names
from support.select_keys import TYPES, assert_bad_lists, check_select, select_call
from support.tensors import ints, poison_

pytestmark = [cuda_only, pytest.mark.usefixtures("default_device")]

TAIL = {"pool_size": 4, "listing": "tokens_and_tail"}
WIDE = {"page_size": 1024, "capacity": 2**22}  # Scores of that pitch fit for about 30 tokens.


@pytest.mark.parametrize("types", TYPES)
@pytest.mark.parametrize("heads", [5, 32, 64, 128])
def test_heads_and_types(types, heads):
    lengths, tokens = [9000, 40, 0, 2500, 7000], [800, 40, 0, 301, 1]
    options = {"heads": heads, "k": 100, "page_size": 16, "margins": (2, 15)}
    check_select(select_call(types, lengths, tokens, **options, **TAIL))


@pytest.mark.parametrize("k", [1, 33, 512, 1025, 2048, 2049])
def test_k_up_to_and_beyond_a_warps_memory(k):
    check_select(select_call("fp8", [12_000, k + 300], 600, k=k))


@pytest.mark.parametrize("row_page_size", [7, 64])
@pytest.mark.parametrize("pool_size", [1, 3, 4, 32, 128])
def test_pools_become_rows(pool_size, row_page_size):
    lengths = [600 * pool_size + 1, 30 * pool_size]
    columns = lengths[0] // row_page_size + 10
    table = torch.randperm(2 * columns, dtype=torch.int32).view(2, columns)
    options = {"pool_size": pool_size, "listing": "tokens_and_tail", "k": 70}
    call = select_call("fp8", lengths, 530, row_table=table, row_page_size=row_page_size, **options)
    check_select(call)
    check_select(call.replace(row_offsets=ints([0, 33])))


@pytest.mark.parametrize("is_paged", [False, True], ids=["offset", "page"])
def test_rows_up_to_the_largest_int32(is_paged):
    call = select_call("fp8", [1200], 1100, k=150, **TAIL)
    if is_paged:
        table = (2**31 // 16 - 75 + torch.arange(75)).int()[None]
        check_select(call.replace(row_table=table, row_page_size=16))
    else:
        for offset in (2**31 - 1201, 2**31 - 1200):
            check_select(call.replace(row_offsets=ints([offset])))


def test_requests_that_have_no_choice_to_make():
    check_select(select_call("bf16-fp8", [2051, 100], [2048, 100], k=512, **WIDE, **TAIL))


@pytest.mark.parametrize("k", [3, 512, 2048])
@pytest.mark.parametrize("tokens", [40, 200, 400, 900])
def test_teams_of_warps_share_few_long_rows(tokens, k):
    """Short requests leave some of a team's warps with few scores, or none."""
    lengths, counts = [60_000, k + 20, 5 * k + 7], [tokens - 20, 10, 10]
    check_select(select_call("fp8", lengths, counts, k=k, **WIDE))


@pytest.mark.heavy
@pytest.mark.parametrize("multiprocessors", [None, 5])
@pytest.mark.parametrize(
    ("lengths", "tokens"),
    [
        ([200_000], [1500]),
        ([700, 300_000, 900, 250_000, 5], [700, 1, 900, 2, 5]),
        ([8] * 100 + [300_000], [8] * 100 + [3]),
    ],
    ids=["one-request", "long-among-short", "first-chunk-has-no-scores"],
)
def test_scores_beyond_the_workspace_take_several_chunks(lengths, tokens, multiprocessors):
    call = select_call("fp8", lengths, tokens, heads=1, page_size=1024)
    onepass.set_gpu_limits(multiprocessors=multiprocessors)
    try:
        check_select(call)
    finally:
        onepass.set_gpu_limits()


def test_a_list_does_not_depend_on_the_kernel_that_makes_it():
    call = select_call("bf16-fp8", [5000], 1100, heads=32, k=300, exact=False, hadamard=True)
    whole = call.run()["indices"]
    for tokens in (1, 50):
        last = {name: call[name][:, -tokens:] for name in ("q", "weights", "counts")}
        part = call.replace(**last, indices=torch.empty_like(whole[:, -tokens:]))
        assert_same_bits(part.run()["indices"], whole[:, -tokens:])


@pytest.mark.parametrize(("length", "tokens"), [(2000, 300), (50_000, 20)], ids=["warps", "teams"])
def test_nan_in_a_score_gives_a_bad_list(length, tokens):
    valid = select_call("fp8", [length] * 2, tokens, **WIDE)
    call = valid.clone()
    page, row = divmod(length - 1, WIDE["page_size"])
    poison_(call["cache"][call["page_table"][0, page], row])  # Only the last token sees this key.
    call["weights"][1, 5, 3] = math.nan
    call.run_guarded()
    assert_bad_lists(call, valid, ([0, 1], [tokens - 1, 5]))


def test_a_bad_length_gives_bad_lists():
    valid = select_call("fp8", [400] * 3, 400, capacity=400)
    for length in (401, -1, 2**32 + 50):
        call = valid.clone().replace(seq_lens=ints([400, length, 400], torch.int64))
        if runs_and_names(call, "seq_lens", 1):
            assert_bad_lists(call, valid, 1)


def test_a_bad_page_gives_bad_lists_to_the_tokens_that_see_it():
    valid = select_call("fp8", [9 * 64 + 2] * 2, 530, page_size=64)
    call = valid.clone()
    call["page_table"][1, 9] = -1
    if runs_and_names(call, "page_table", 1, 9):
        assert_bad_lists(call, valid, (1, slice(528, None)))


def test_a_bad_entry_of_the_row_table_spoils_only_its_rows():
    table = torch.arange(75, dtype=torch.int32)[None]
    valid = select_call("fp8", [1200], 1100, k=150, row_table=table, row_page_size=16, **TAIL)
    call = valid.clone()
    call["row_table"][0, 3] = -1
    if runs_and_names(call, "row_table", 0, 3):
        rows = valid.run()["indices"]
        assert_same_bits(call["indices"], rows.masked_fill(rows // 16 == 3, -2))


def test_offsets_that_decrease_are_reported():
    call = select_call("fp8", [500, 600, 700, 800], [400, 50, 60, 590], page_size=16)
    for starts, element in (([0, 1100, 0, 1100, 1100], 2), ([1100, 30, 30, 30, 30], 1)):
        runs_and_names(call.replace(cu_seqlens=ints(starts)), "cu_seqlens", element)
