"""Storing new rows in a sparse cache."""

import math

import pytest
import torch

from support import cuda_only, cuda_only_cases
from support.compare import assert_equal, assert_same_bits
from support.culprits import runs_and_names
from support.norm import exact_norm
from support.refusals import assert_names
from support.sparse import assert_sparse, random_lists, sparse_call
from support.sparse_cache import (
    FP8_FORMATS,
    SCALED_FORMATS,
    append_call,
    assert_appended,
    check_append,
    read_rows,
    with_norm,
)
from support.tensors import INT32_MAX, guarded, ints, pitched, spread

pytestmark = pytest.mark.usefixtures("default_device")

BF16 = torch.bfloat16

every_format = pytest.mark.parametrize("row_format", [None, *FP8_FORMATS])
fp8_formats = pytest.mark.parametrize("row_format", FP8_FORMATS)
every_coding = pytest.mark.parametrize(
    ("row_format", "ue8m0"),
    [*((name, False) for name in FP8_FORMATS), *((name, True) for name in SCALED_FORMATS)],
)


def some_slots(tokens, capacity=64):
    return torch.randperm(capacity)[:tokens].int()


@pytest.mark.parametrize(("heads", "width"), [(1, 8), (1, 512), (1, 576), (2, 256), (3, 8192)])
def test_plain_rows_are_copied(dtype, heads, width):
    call = append_call(dtype, some_slots(7), heads=heads, width=width)
    call["rows"][0, 0, :3] = torch.tensor([math.nan, -math.inf, -0.0])
    check_append(call)


@every_coding
@pytest.mark.parametrize("tokens", [1, 5, 1023])
def test_fp8_rows_of_any_magnitude(row_format, ue8m0, tokens):
    call = append_call(BF16, some_slots(tokens, 1024), row_format, pages=(16, 64), ue8m0=ue8m0)
    call["rows"].mul_(2.0 ** torch.randint(-60, 60, (tokens, 1, 1)))
    call["rows"].view(-1, 64).mul_(2.0 ** torch.randint(-3, 3, (call["rows"].numel() // 64, 1)))
    check_append(call)


@every_coding
def test_every_bfloat16_value(row_format, ue8m0):
    """In order, groups hold neighbouring values; shuffled, they hold all exponents at once."""
    call = append_call(BF16, some_slots(256, 256), row_format, pages=(4, 64), ue8m0=ue8m0)
    values = torch.arange(-(2**15), 2**15).short().view(BF16)
    call["rows"][:, 0, :256] = values.view(256, 256)
    call["rows"][:, 0, 256:512] = values[torch.randperm(2**16)].view(256, 256)
    check_append(call)


@every_coding
def test_zeros_nan_and_infinity(row_format, ue8m0):
    call = append_call(BF16, torch.arange(4), row_format, ue8m0=ue8m0)
    call["rows"][0] = 0
    call["rows"][1:, 0, 130] = torch.tensor([math.nan, math.inf, -math.inf])
    check_append(call)
    stored = read_rows(call["cache"], call["slots"], row_format)[:, 0]
    channels = torch.arange(stored.shape[1])
    assert_equal(stored[0], 0)
    group = FP8_FORMATS[row_format].group
    assert_equal(stored[1:].isnan(), channels // group == 130 // group)


@fp8_formats
def test_stored_rows_are_close_to_the_given_ones(row_format):
    call = append_call(BF16, some_slots(9), row_format).run()
    stored = read_rows(call["cache"], call["slots"].long(), row_format)
    denormal = 2**-15 if row_format in SCALED_FORMATS else 2**-10
    torch.testing.assert_close(stored, call["rows"].double(), rtol=2**-4, atol=denormal)


@every_format
@pytest.mark.parametrize("slot_type", [torch.int32, torch.int64], ids=str)
def test_padding_is_skipped(row_format, slot_type):
    check_append(append_call(BF16, ints([-1, 63, -1, -1, 0], slot_type), row_format))


@every_format
@pytest.mark.parametrize("padding_slot", [0, 63])
def test_the_padding_slot_is_skipped_too(row_format, padding_slot):
    check_append(append_call(BF16, ints([0, 63, -1, 5, 0]), row_format, padding_slot=padding_slot))


@every_format
@pytest.mark.parametrize("slot", [-2, 64, INT32_MAX, 2**32 + 5, -(2**63)])
def test_a_slot_outside_the_cache_is_reported(row_format, slot):
    call = append_call(BF16, ints([-1, 63, 7, 9, 0, slot, 2], torch.int64), row_format)
    before = call.clone()
    if runs_and_names(call, "slots", 5):
        assert_appended(call, before["cache"])


def test_a_cache_without_rows_takes_only_padding():
    call = append_call(BF16, ints([-1, -1]), pages=(0, 16)).run()
    runs_and_names(call.replace(slots=ints([-1, 0])), "slots", 1)


@every_format
@cuda_only_cases("tokens", [2, 70], [1024, 1025, 8192, 20_000])
def test_the_last_token_that_names_a_slot_wins(row_format, tokens):
    """Engines point all padding at one row. Here others are named twice too, from far apart."""
    slots = torch.randint(-1, tokens, (tokens,)) * (torch.rand(tokens) < 0.8)
    slots[0] = slots[-1] = tokens
    check_append(append_call(BF16, slots, row_format, pages=(tokens // 16 + 1, 16)))


def test_the_last_token_wins_all_of_a_wide_row():
    check_append(append_call(BF16, torch.randint(4, (50,)), heads=3, width=2056))


@every_format
@pytest.mark.parametrize(("page_size", "page_gap"), [(1, 0), (2, 576), (3, 16), (256, 48)])
def test_pages(row_format, page_size, page_gap):
    options = {"pages": (768 // page_size, page_size), "gaps": {"page_gap": page_gap}}
    check_append(append_call(BF16, some_slots(100, 768), row_format, **options))


@pytest.mark.parametrize("row_format", [None, "fp8_656", "fp8_528"])
def test_unpaged_cache_with_gaps_between_rows(row_format):
    call = append_call(BF16, some_slots(9), row_format, gaps={"row_gap": 128})
    check_append(call.replace(cache=call["cache"].view(64, 1, -1)))


@every_format
@pytest.mark.parametrize(("gap", "offset"), [(64, 0), (3, 0), (0, 1)])
def test_rows_without_a_head_axis_at_any_stride(row_format, gap, offset):
    call = append_call(BF16, some_slots(9), row_format)
    check_append(call.replace(rows=pitched(call["rows"][:, 0], gap, offset)))


@fp8_formats
def test_cache_of_bytes(row_format):
    call = append_call(BF16, some_slots(9), row_format)
    check_append(call.replace(cache=guarded(call["cache"].view(torch.uint8))))


@pytest.mark.parametrize(
    ("heads", "width", "channels"), [(1, 8, 8), (1, 576, 512), (3, 264, 136), (1, 768, 768)]
)
@pytest.mark.parametrize("is_float32", [False, True])
def test_a_norm_of_plain_rows(dtype, heads, width, channels, is_float32):
    call = append_call(dtype, some_slots(7), heads=heads, width=width)
    call = with_norm(call, channels, torch.float32 if is_float32 else dtype)
    call["rows"].mul_(1 + torch.rand(width))  # Their squares need not add up exactly.
    check_append(call)


@every_coding
@pytest.mark.parametrize("channels", [8, 456, 512, None], ids=str)
def test_a_norm_is_rounded_before_it_is_quantised(row_format, ue8m0, channels):
    call = append_call(BF16, some_slots(9), row_format, ue8m0=ue8m0)
    check_append(with_norm(call, channels or call["rows"].shape[-1]))


@fp8_formats
def test_stored_rows_are_close_to_the_norm_of_any_given_ones(row_format):
    call = with_norm(append_call(BF16, some_slots(9), row_format), 512)
    call["rows"].normal_()
    stored = read_rows(call.run()["cache"], call["slots"].long(), row_format)[..., :512]
    exact = exact_norm(call["rows"][..., :512], call["norm_weight"], call["norm_eps"])
    torch.testing.assert_close(stored, exact, rtol=2**-4 + 2**-7, atol=2**-9)


@pytest.mark.parametrize("row_format", [None, "fp8_656"])
def test_a_norm_sees_only_its_own_row_and_channels(row_format):
    call = with_norm(append_call(BF16, ints([5, 6, -1, 7, 8]), row_format, width=576), 512)
    call["rows"][0] = 0
    call["rows"][1:3, 0, 3] = call["rows"][3, 0, 512:] = math.nan
    check_append(call.replace(rows=pitched(call["rows"], 3)))
    stored = read_rows(call["cache"], torch.arange(5, 9), row_format)[:, 0, :512]
    assert_equal(stored.isnan(), [[False], [True], [False], [False]])


def test_a_norms_weight_is_aligned():
    call = with_norm(append_call(BF16, some_slots(2)), 512)
    call = call.replace(norm_weight=guarded(call["norm_weight"], offset=4))
    assert_names(call.refusal(), "sparse_append", "norm_weight", "16 bytes")


@pytest.mark.parametrize("layout", ["576", *FP8_FORMATS])
def test_attention_reads_what_was_appended(layout):
    attention = sparse_call(BF16, random_lists(2, 70, 64), layout, capacity=64)
    append = append_call(BF16, some_slots(64), attention["row_format"], width=576).run()
    assert_sparse(attention.replace(k=append["cache"]).run())


@cuda_only
@pytest.mark.heavy
@pytest.mark.parametrize("row_format", [None, "fp8_584"])
def test_more_tokens_than_a_grid_axis_holds(row_format):
    slots = torch.full((300_000,), -1)
    slots[-64:] = some_slots(64)
    check_append(append_call(BF16, slots, row_format))


@pytest.mark.heavy
@pytest.mark.usefixtures("gigabytes")
def test_scales_at_the_end_of_a_page_beyond_4_gib():
    call = append_call(BF16, some_slots(40), "fp8_584")
    far = call.replace(cache=spread(call["cache"], 0, 2**31))
    assert_same_bits(far.run()["cache"], call.run()["cache"])
