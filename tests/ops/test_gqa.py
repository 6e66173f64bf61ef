"""Grouped-query attention with RoPE and cache append."""

import math

import pytest
import torch

import onepass
from support import cuda_only
from support.attention import check_gqa, gqa_call, rotary_tables
from support.compare import assert_equal, assert_rounded, assert_rows_close, assert_same_bits
from support.tensors import INT32_MAX, guarded, ints, spread

pytestmark = pytest.mark.usefixtures("default_device")

HEAD_SIZES = [64, 96, 128, 256]
RAGGED = [0, 1, 15, 16, 17, 97, 300]
CACHES = ("k_cache", "v_cache")

# On the GPU, a request's keys go to one block, to the blocks of a cluster, or to several clusters.
splits = pytest.mark.parametrize(
    "shape",
    [
        {"lengths": [3, 16] * 80, "heads": (8, 4)},
        {"lengths": [5, 700, 333], "heads": (8, 2)},
        {"lengths": [9001], "heads": (8, 1)},
    ],
    ids=["block", "cluster", "clusters"],
)


@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize("group", [1, 3, 4, 7, 8, 12, 16, 64])
def test_decode(dtype, group, head_size):
    check_gqa(gqa_call(dtype, RAGGED, heads=(2 * group, 2), head_size=head_size))


@pytest.mark.parametrize("head_size", HEAD_SIZES)
@pytest.mark.parametrize(("tokens", "group"), [(2, 4), (2, 7), (5, 3), (5, 12), (17, 1), (17, 4)])
def test_several_new_tokens(dtype, tokens, group, head_size):
    heads = (2 * group, 2)
    check_gqa(gqa_call(dtype, RAGGED, tokens=tokens, heads=heads, head_size=head_size))


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_whole_padded_and_continued_prompts(dtype, head_size):
    check_gqa(gqa_call(dtype, [131, 40, 200], tokens=131, heads=(3, 1), head_size=head_size))


@cuda_only
def test_long_prompt(dtype):
    check_gqa(gqa_call(dtype, [1500], tokens=1200, heads=(8, 2), head_size=128))


@pytest.mark.parametrize("length", [0, 1, 17, 1000, 8191, 8192])
@pytest.mark.parametrize(("tokens", "group", "head_size"), [(1, 4, 128), (1, 12, 96), (5, 7, 256)])
def test_one_request_in_a_long_cache(dtype, length, tokens, group, head_size):
    shape = {"tokens": tokens, "heads": (group, 1), "head_size": head_size}
    check_gqa(gqa_call(dtype, [length], capacity=8192, **shape))


def test_skewed_lengths(dtype):
    check_gqa(gqa_call(dtype, [20000, 0, 2], heads=(4, 1)))


@splits
def test_every_key_counts_once(shape):
    """With equal weights and one-hot values, each output channel counts the keys of one residue."""
    call = gqa_call(torch.float16, **shape)
    lengths = call["seq_lens"].long()
    slots = torch.arange(max(shape["lengths"]))
    values = torch.eye(64)[slots % 64]
    call["q"].zero_()
    call["v_cache"].copy_(values)
    call["v"].copy_(values[lengths - 1, None, None])
    expected = (slots < lengths[:, None]).double() @ values.double() / lengths[:, None]
    assert_rounded(call.run()["out"], expected[:, None, None].expand_as(call["out"]))


@splits
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("window", [1, 16, 130, 5000, 2**32 + 1])
def test_window(shape, tokens, window):
    check_gqa(gqa_call(torch.float16, **shape, tokens=tokens, window=window))


@splits
@pytest.mark.parametrize("softcap", [1.5, 50.0])
def test_softcap(dtype, shape, softcap):
    check_gqa(gqa_call(dtype, **shape, softcap=softcap, scale=0.5))


@pytest.mark.parametrize("scale", [-0.2, 0.0, 0.01, 10.0])
def test_scale(dtype, scale):
    check_gqa(gqa_call(dtype, RAGGED, tokens=2, scale=scale))


@splits
@pytest.mark.parametrize("float32", [False, True])
def test_sinks(dtype, shape, float32):
    sinks = torch.tensor([0, 2.5, -3, 9, 200, -200, math.inf, -math.inf])
    check_gqa(gqa_call(dtype, **shape, sinks=sinks if float32 else sinks.to(dtype)))


@pytest.mark.parametrize("float32", [False, True])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("head_size", "width"), [(64, 16), (64, 64), (96, 48), (128, 96), (256, 64), (256, 256)]
)
def test_rope(dtype, head_size, width, interleaved, float32):
    tables = rotary_tables(40, width, torch.float32 if float32 else dtype)
    options = {"head_size": head_size, "interleaved": interleaved, **tables}
    check_gqa(gqa_call(dtype, [40, 3, 18], tokens=3, **options))


def test_without_rope(dtype):
    check_gqa(gqa_call(dtype, RAGGED, tokens=2, cos=None, sin=None))


@cuda_only
@pytest.mark.parametrize("interleaved", [False, True])
def test_both_backends_cache_the_same_bits(dtype, interleaved):
    tables = rotary_tables(512, 128, torch.float32)
    call = gqa_call(dtype, [512] * 4, tokens=512, heads=(1, 1), head_size=128, **tables)
    call = call.replace(interleaved=interleaved)
    on_cpu = call.map(torch.Tensor.cpu).run()
    assert_same_bits(call.run()["k_cache"].cpu(), on_cpu["k_cache"])


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
def test_positions_choose_table_rows_and_are_clamped(dtype, index_type):
    extremes = torch.iinfo(index_type)
    positions = ints([[4, 0, 9], [-1, 10, 3], [extremes.min, extremes.max, 1]], index_type)
    tables = rotary_tables(10, 64, dtype)  # Shorter than the requests, which positions allow.
    check_gqa(gqa_call(dtype, [3, 40, 17], tokens=3, positions=positions, **tables))


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64])
@pytest.mark.parametrize("offset", [0, 1, 3])
def test_length_offset(index_type, offset):
    call = gqa_call(torch.float16, RAGGED, tokens=3, length_offset=offset)
    check_gqa(call.replace(seq_lens=call["seq_lens"].to(index_type) - offset))


@splits
def test_token_major_cache(dtype, shape):
    call = gqa_call(dtype, **shape, tokens=2)
    caches = {name: call[name].transpose(1, 2).contiguous().transpose(1, 2) for name in CACHES}
    check_gqa(call.replace(**{name: guarded(cache) for name, cache in caches.items()}))


def test_padding_tokens_may_hold_nan(dtype):
    call = gqa_call(dtype, [2, 0, 5], tokens=5)
    for name in "qkv":
        call[name][0, 2:] = call[name][1] = math.nan
    check_gqa(call)


def test_request_longer_than_the_rotary_table_is_padding(dtype):
    call = gqa_call(dtype, [20, 21, 30], tokens=2, **rotary_tables(20, 64, dtype))
    check_gqa(call)
    assert_equal(call["out"][1:], 0)


@pytest.mark.parametrize("length", [2**32 + 4, -(2**32) + 4, 2**63 - 1, -(2**63)])
def test_int64_lengths_are_not_truncated(length):
    seq_lens = ints([length, 3], torch.int64)
    call = gqa_call(torch.float16, [8, 4], seq_lens=seq_lens, length_offset=1)
    check_gqa(call)
    assert_equal(call["out"][0], 0)


def test_split_qkv_returns_views():
    qkv = torch.randn(2, 3, (4 + 2 * 2) * 64)
    q, k, v = onepass.split_qkv(qkv, 4, 2)
    qkv.neg_()
    assert (q.shape[2], k.shape[2], v.shape[2]) == (4, 2, 2)
    assert_same_bits(torch.cat((q, k, v), 2).flatten(2), qkv)


# Faults reported in other kernels.


def counting_call(dtype, lengths, *, tokens=1, capacity=8, **options):
    """Return a call with equal weights and the value ``j + 1`` in slot ``j``."""
    call = gqa_call(dtype, lengths, tokens=tokens, heads=(1, 1), capacity=capacity, **options)
    first = (call["seq_lens"] - tokens).clamp(min=0)
    counting = torch.arange(1, capacity + 1, dtype=dtype)[:, None]
    call["q"].zero_()
    call["v_cache"].copy_(counting.where(call["v_cache"].isfinite(), math.nan))
    call["v"].copy_(first.view(-1, 1, 1, 1) + counting[:tokens, None])
    return call


def assert_means(call, means):
    """Run a counting call, and require the mean of the values that each token sees."""
    check_gqa(call)
    assert_equal(call["out"], torch.tensor(means)[..., None, None])


# https://github.com/microsoft/onnxruntime/issues/27079
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("rope", [False, True])
def test_prompt_then_decode_equals_one_prompt(dtype, packed, rope):
    options = {} if rope else {"cos": None, "sin": None}
    whole = gqa_call(dtype, [8], tokens=8, heads=(16, 8), head_size=128, **options)
    steps = whole.clone()
    check_gqa(whole)
    qkv = [steps[name] for name in "qkv"]
    if packed:
        qkv = onepass.split_qkv(torch.cat(qkv, 2).flatten(2), 16, 8)
    for start, end in [(0, 5), (5, 6), (6, 7), (7, 8)]:
        q, k, v, out = (tensor[:, start:end] for tensor in (*qkv, steps["out"]))
        steps.replace(q=q, k=k, v=v, out=out, seq_lens=ints([end])).run()
    assert_rows_close(steps["out"], whole["out"], steps=1)
    for name in CACHES:
        assert_same_bits(steps[name], whole[name], name)


# https://github.com/microsoft/onnxruntime/pull/25927
def test_window_counts_the_token_itself_in_each_request(dtype):
    assert_means(counting_call(dtype, [4, 3, 8], window=2), [[3.5], [2.5], [7.5]])


# https://github.com/microsoft/onnxruntime/pull/29002
def test_right_padded_prompt_starts_at_position_zero(dtype):
    cos, sin = torch.tensor([[1, 0, -1, 0], [0, 1, 0, -1]], dtype=dtype)[..., None].repeat(1, 1, 32)
    call = counting_call(dtype, [4, 2], tokens=4, cos=cos, sin=sin)
    unit = torch.eye(64)
    call["k"].copy_(unit[0])
    assert_means(call, [[1, 1.5, 2, 2.5], [1, 1.5, 0, 0]])
    assert_equal(call["k_cache"][1, 0, :2], unit[[0, 32]])


# https://github.com/microsoft/onnxruntime/pull/20521
def test_each_request_appends_at_its_own_length(dtype):
    assert_means(counting_call(dtype, [2, 4]), [[1.5], [2.5]])


# https://github.com/microsoft/onnxruntime/pull/29240
@pytest.mark.parametrize("length", [-1, -5, 8, INT32_MAX, -INT32_MAX - 1])
def test_length_out_of_range_is_padding(length):
    call = counting_call(torch.float16, [4, 4], length_offset=1)
    assert_means(call.replace(seq_lens=ints([length, 3])), [[0], [2.5]])


# https://github.com/microsoft/onnxruntime/pull/31641
def test_several_tokens_append_right_after_the_past(dtype):
    call = counting_call(dtype, [7], tokens=2, length_offset=1)
    assert_means(call.replace(seq_lens=ints([6])), [[3.5, 4]])


# https://github.com/Dao-AILab/flash-attention/issues/772
@pytest.mark.heavy
@pytest.mark.parametrize("name", CACHES)
@pytest.mark.usefixtures("gigabytes")
def test_cache_offsets_do_not_wrap_at_32_bits(name):
    call = gqa_call(torch.float16, [0, 0, 0, 0, 8], tokens=3)
    far = call.clone().replace(**{name: spread(call[name], 0, 2**30)})
    far.run().assert_same_bits(call.run())


# https://github.com/flashinfer-ai/flashinfer/issues/996
@pytest.mark.parametrize("heads", [(24, 8), (40, 8), (24, 4), (28, 4), (64, 4)], ids=str)
def test_query_heads_read_their_own_kv_head(dtype, heads):
    q_heads, kv_heads = heads
    call = gqa_call(dtype, [8], heads=heads, head_size=128)
    call["q"].zero_()
    call["v"].copy_(torch.arange(kv_heads)[:, None])
    call["v_cache"].copy_(torch.arange(kv_heads)[:, None, None])
    assert_equal(call.run()["out"], torch.arange(q_heads)[:, None] // (q_heads // kv_heads))


# https://github.com/flashinfer-ai/flashinfer/issues/3864
def test_window_slides_with_each_new_token(dtype):
    call = counting_call(dtype, [12], tokens=8, capacity=16, window=4)
    assert_means(call, [[3.5 + token for token in range(8)]])
    check_gqa(gqa_call(dtype, [1100], tokens=8, heads=(32, 16), head_size=256, window=1024))


# https://github.com/vllm-project/vllm/pull/56974
@pytest.mark.heavy
@pytest.mark.parametrize(("batch", "heads"), [(1024, 64), (65537, 1)])
def test_more_requests_and_heads_than_a_grid_axis_holds(batch, heads):
    call = gqa_call(torch.float16, [1] * batch, heads=(heads, heads))
    assert_equal(call.run()["out"], call["v"])
