"""Which tokens and slots a request of gqa has: lengths, padding and packed batches."""

import pytest
import torch

from support.compare import assert_equal
from support.gqa import NO_ROPE, check_gqa, extremes, gqa_call, packed
from support.gqa_paths import each_kernel, each_path, most_tokens, on_backends, shaped_call
from support.tensors import INT32_MAX, ints

pytestmark = pytest.mark.usefixtures("default_device")

FP16 = torch.float16
index_types = pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=["i32", "i64"])
both_kernels = pytest.mark.parametrize("tokens", [5, 40], ids=["decode", "prefill"])
each_layout = pytest.mark.parametrize("layout", ["decode", "prefill", "packed"])
read_or_append = pytest.mark.parametrize("reads_only", [False, True], ids=["append", "read"])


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


@each_path
@read_or_append
def test_q_lens(dtype, shape, reads_only):
    most = torch.tensor(most_tokens(shape))
    q_lens = (torch.rand(len(most)) * (most + 1)).long()
    q_lens[0] = (most[0] + 1) // 2
    check_gqa(
        shaped_call(dtype, shape, q_lens=q_lens, reads_only=reads_only, with_log_sum_exp=True)
    )


def counted(layout, batch):
    """Return the options that give each request as many tokens, and that number."""
    tokens = 8 if layout == "decode" else 150
    if layout == "packed":
        return packed([tokens] * batch), tokens
    return {"tokens": tokens, "q_lens": ints([tokens] * batch)}, tokens


@each_layout
@pytest.mark.parametrize("lookahead", [0, 2, None])
def test_more_queries_than_keys(layout, lookahead):
    """The last query lines up with the last key, so the first ones have slots below 0."""
    shape, tokens = counted(layout, 4)
    options = {"lookahead": lookahead, "reads_only": True, "with_log_sum_exp": True}
    check_gqa(
        gqa_call(
            FP16, [0, 1, 5, tokens - 1], **shape, **options, **NO_ROPE if lookahead != 0 else {}
        )
    )


@each_layout
@read_or_append
def test_request_of_length_0_is_padding(layout, reads_only):
    shape, tokens = counted(layout, 3)
    options = {"lookahead": None, "reads_only": reads_only, "with_log_sum_exp": True}
    first_slots = ints([-1, 0, INT32_MAX])
    call = gqa_call(FP16, [0, tokens, 0], first_slots=first_slots, page_size=16, **shape, **options)
    check_gqa(call)
    assert_equal(call["out"].view(3, -1)[::2], 0)


@both_kernels
@index_types
@pytest.mark.parametrize("is_packed", [False, True], ids=["q_lens", "packed"])
def test_request_without_tokens_may_have_any_length(tokens, index_type, is_packed):
    counts = [tokens] + [0] * len(extremes(index_type))
    shape = {"tokens": tokens, "q_lens": ints(counts)}
    shape = packed(counts) | {"max_tokens": tokens} if is_packed else shape
    values = {
        name: ints([first, *extremes(index_type)], index_type)
        for name, first in {"seq_lens": 60, "first_slots": 2}.items()
    }
    check_gqa(gqa_call(FP16, [60] * len(counts), page_size=16, **shape, **values))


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
    first_slots = ints([0, 1, 15, 16, 128, 137, 139, 140, 141, 150], index_type)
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
def test_requests_of_up_to_max_tokens(max_tokens, padding, heads):
    shape = mixed(11)
    options = packed([min(count, max_tokens) for count in shape["counts"]], padding)
    options |= {"heads": heads, "with_log_sum_exp": True}
    check_gqa(gqa_call(FP16, shape["lengths"], max_tokens=max_tokens, lookahead=None, **options))


@pytest.mark.parametrize("max_tokens", [None, 1])
def test_packed_batch_without_requests_is_padding(max_tokens):
    options = {"max_tokens": max_tokens, "with_log_sum_exp": True, **packed([], (3, 140))}
    check_gqa(gqa_call(FP16, [], capacity=8, **options))


@pytest.mark.parametrize("page_size", [None, 16])
def test_packed_batch_of_one_token_in_all(page_size):
    check_gqa(gqa_call(FP16, [5, 90, 7], page_size=page_size, **packed([0, 1, 0])))
