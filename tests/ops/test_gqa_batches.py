"""Which tokens and slots a request of gqa has: lengths, padding and packed batches."""

import pytest
import torch

from support.compare import assert_equal
from support.gqa import NO_ROPE, check_gqa, gqa_call, packed, rotary_tables
from support.gqa_paths import each_kernel, each_path, on_backends, shaped_call
from support.tensors import INT32_MAX, ints

pytestmark = pytest.mark.usefixtures("default_device")

FP16 = torch.float16
index_types = pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=["i32", "i64"])
both_kernels = pytest.mark.parametrize("tokens", [5, 40], ids=["decode", "prefill"])
read_or_append = pytest.mark.parametrize("reads_only", [False, True], ids=["append", "read"])


def extremes(index_type):
    """Return integers that are no valid index, though some are if cut to 32 bits."""
    limits = torch.iinfo(index_type)
    wrapping = [2**32 + 4, -(2**32) + 4] if index_type == torch.int64 else []
    return [-1, limits.min, limits.max, *wrapping]


@each_kernel
@index_types
@pytest.mark.parametrize("offset", [1, 3, -2])
def test_length_offset(shape, index_type, offset):
    seq_lens = ints(shape["lengths"], index_type) - offset
    check_gqa(shaped_call(FP16, shape, seq_lens=seq_lens, length_offset=offset))


@each_path
@pytest.mark.parametrize("page_size", [None, 16])
def test_without_lengths_requests_fill_the_cache(shape, page_size):
    check_gqa(shaped_call(FP16, shape, seq_lens=None, reads_only=True, page_size=page_size))


@index_types
@pytest.mark.parametrize("layout", ["decode", "prefill", "packed"])
def test_length_out_of_range_is_padding(index_type, layout):
    lengths = [50, *extremes(index_type), 51, 44]
    shape = {"decode": {}, "prefill": {"tokens": 40}, "packed": packed([7] * len(lengths))}[layout]
    options = {"seq_lens": ints(lengths, index_type), "with_log_sum_exp": True}
    check_gqa(gqa_call(FP16, [50] * len(lengths), **shape, **options, **NO_ROPE))


@both_kernels
def test_request_longer_than_the_rotary_table_is_padding(tokens):
    call = gqa_call(FP16, [50, 51, 60], tokens=tokens, **rotary_tables(50, 64, FP16))
    check_gqa(call)
    assert_equal(call["out"][1:], 0)


@both_kernels
def test_request_longer_than_the_bias_is_padding(tokens):
    call = gqa_call(FP16, [50, 51, 60], tokens=tokens, bias=torch.randn(3, 4, 1, 50))
    check_gqa(call)
    assert_equal(call["out"][1:], 0)


@each_path
@read_or_append
def test_q_lens(dtype, shape, reads_only):
    most = max(shape.get("counts", [shape.get("tokens", 1)]))
    q_lens = torch.randint(most + 1, (len(shape["lengths"]),))
    q_lens[0] = (most + 1) // 2
    check_gqa(
        shaped_call(dtype, shape, q_lens=q_lens, reads_only=reads_only, with_log_sum_exp=True)
    )


@both_kernels
@index_types
def test_q_lens_are_clamped(tokens, index_type):
    q_lens = ints([*extremes(index_type), 0, tokens + 1, 3], index_type)
    check_gqa(gqa_call(FP16, [60] * len(q_lens), tokens=tokens, q_lens=q_lens))


@read_or_append
@pytest.mark.parametrize("lookahead", [0, 2, None])
@pytest.mark.parametrize("layout", ["decode", "prefill", "packed"])
def test_more_queries_than_keys(layout, lookahead, reads_only):
    """The last query lines up with the last key, so the first ones have slots below 0."""
    tokens = 8 if layout == "decode" else 150
    shape = {"tokens": tokens, "q_lens": ints([tokens] * 4)}
    shape = packed([tokens] * 4) if layout == "packed" else shape
    options = {"lookahead": lookahead, "reads_only": reads_only, "with_log_sum_exp": True}
    check_gqa(gqa_call(FP16, [0, 1, 5, tokens - 1], **shape, **options))


@each_path
@pytest.mark.parametrize(
    "options", [{}, {"window": 50}, {"page_size": 16}, {"page_size": 7, "codes": "e4m3"}], ids=str
)
def test_left_padding(dtype, shape, options):
    lengths = torch.tensor(shape["lengths"])
    first_slots = (lengths * torch.rand(len(lengths))).int()
    check_gqa(shaped_call(dtype, shape, first_slots=first_slots, **options))


@both_kernels
@index_types
@pytest.mark.parametrize("lookahead", [0, None])
def test_first_slots_anywhere(tokens, index_type, lookahead):
    first_slots = ints([*extremes(index_type), 1, 15, 16, 128, 137, 139, 140, 141], index_type)
    options = {"first_slots": first_slots, "lookahead": lookahead, "with_log_sum_exp": True}
    check_gqa(gqa_call(FP16, [140] * len(first_slots), tokens=tokens, capacity=150, **options))


@each_path
@read_or_append
@pytest.mark.parametrize("gap", [0, 3])
def test_all_requests_in_one_cache(shape, reads_only, gap):
    lengths = torch.tensor(shape["lengths"])
    ends = (lengths + gap).cumsum(0)
    options = {"lengths": ends.tolist(), "first_slots": ends - lengths, "pool": 1}
    check_gqa(shaped_call(FP16, shape, **options, reads_only=reads_only, token_major=True))


def mixed(batch):
    counts = [(1, 1, 0, 3, 1, 70, 1, 33, 0, 0, 130)[index % 11] for index in range(batch)]
    lengths = [count + 97 * index % 300 for index, count in enumerate(counts)]
    return {"lengths": lengths, "counts": counts}


@on_backends(
    {
        "one-token": {"lengths": [9], "counts": [1]},
        "one-prompt": {"lengths": [70], "counts": [70]},
        "all-empty": {"lengths": [0, 5, 0], "counts": [0, 0, 0]},
        "empty-at-the-ends": {"lengths": [3, 0, 9, 50, 0], "counts": [0, 0, 9, 20, 0]},
        "mixed-8": mixed(8),
    },
    {f"mixed-{batch}": mixed(batch) for batch in (31, 32, 33, 64, 65, 300)},
)
@pytest.mark.parametrize("padding", [(0, 0), (0, 200), (131, 1)], ids=str)
@pytest.mark.parametrize("heads", [(2, 2), (7, 1)], ids=str)
def test_packed_batches(shape, padding, heads):
    options = packed(shape["counts"], padding) | {"heads": heads, "with_log_sum_exp": True}
    check_gqa(gqa_call(torch.bfloat16, shape["lengths"], **options))


@pytest.mark.parametrize("max_tokens", [1, 3, 16, 33, 2**31 - 1])
@pytest.mark.parametrize("padding", [(0, 0), (131, 300)], ids=str)
@pytest.mark.parametrize("heads", [(2, 2), (7, 1)], ids=str)
def test_request_with_more_than_max_tokens_is_padding(max_tokens, padding, heads):
    shape = mixed(11)
    options = packed(shape["counts"], padding) | {"heads": heads, "with_log_sum_exp": True}
    check_gqa(gqa_call(FP16, shape["lengths"], max_tokens=max_tokens, lookahead=None, **options))


@pytest.mark.parametrize("max_tokens", [None, 1])
def test_packed_batch_without_requests_is_padding(max_tokens):
    options = {"max_tokens": max_tokens, "with_log_sum_exp": True, **packed([], (3, 140))}
    check_gqa(gqa_call(FP16, [], capacity=8, **options))


@pytest.mark.parametrize("page_size", [None, 16])
def test_packed_batch_of_one_token_in_all(page_size):
    check_gqa(gqa_call(FP16, [5, 90, 7], page_size=page_size, **packed([0, 1, 0])))


@index_types
@pytest.mark.parametrize("max_tokens", [None, 13])
def test_cu_seqlens_are_clamped(index_type, max_tokens):
    outside = extremes(index_type)
    below, above = ([each for each in outside if sign * each > 0] for sign in (-1, 1))
    offsets = ints([*below, 7, 20, 41, *above], index_type)
    check_gqa(
        gqa_call(
            FP16, [60] * (len(offsets) - 1), tokens=40, cu_seqlens=offsets, max_tokens=max_tokens
        )
    )


@pytest.mark.parametrize(
    "offsets",
    [[0, 90, 40, 150], [150, 0], [100, 20, 150], [0, 150, 10], [0, INT32_MAX] * 20],
    ids=lambda offsets: str(offsets[:4]),
)
@pytest.mark.parametrize("max_tokens", [None, 16])
def test_decreasing_cu_seqlens_stay_within_the_tensors(offsets, max_tokens):
    options = {"tokens": 150, "cu_seqlens": ints(offsets), "max_tokens": max_tokens}
    gqa_call(FP16, [2048] * (len(offsets) - 1), heads=(1, 1), **options).run_guarded()
    check_gqa(gqa_call(FP16, [160, 40], **packed([100, 40])))  # The counters are in order.
