"""The causal convolution, SiLU and Q/K norm that precede the delta rule."""

import math

import pytest
import torch

from support import cuda_only
from support.compare import assert_equal, assert_same_bits
from support.delta import check_kda, joined, kda_call
from support.tensors import guarded, ints, pitched, poisoned

pytestmark = pytest.mark.usefixtures("default_device")

MIXED = [0, 1, 2, 3, 4, 7, 8, 9, 0, 15, 16, 17, 31, 32, 33, 97]
CHANNELS = 3 * 128


@pytest.mark.parametrize("heads", [(1, 1), (2, 2), (1, 3), (2, 5), (8, 8)], ids=str)
def test_head_counts(dtype, heads):
    check_kda(kda_call(dtype, MIXED, heads=heads))


@pytest.mark.parametrize("length", [0, 1, 2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 65])
@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
def test_one_sequence(length, warm):
    check_kda(kda_call(torch.bfloat16, [length], has_history=torch.tensor([warm])))


@pytest.mark.parametrize(
    "lengths",
    [
        [1] * 300,
        [0, 1, 2, 3] * 300,
        [4099],
        [1] * 40 + [3000] + [2] * 40,
        [0] * 70 + [5] + [0] * 70,
    ],
    ids=["decode", "short", "long", "skewed", "mostly-empty"],
)
def test_length_distributions(dtype, lengths):
    check_kda(kda_call(dtype, lengths))


@cuda_only
@pytest.mark.parametrize("copies", [4, 8, 16])
def test_inputs_large_enough_for_each_tile_size(dtype, copies):
    check_kda(kda_call(dtype, MIXED * copies, heads=(16, 33), spare_rows=40))


@pytest.mark.parametrize("float32_weight", [False, True])
@pytest.mark.parametrize("float32_bias", [False, True])
def test_weight_and_bias_types(dtype, float32_weight, float32_bias):
    weight = torch.randn(CHANNELS, 4, dtype=torch.float32 if float32_weight else dtype)
    bias = torch.randn(CHANNELS, dtype=torch.float32 if float32_bias else dtype)
    check_kda(kda_call(dtype, MIXED, weight=weight, bias=bias, spare_rows=3))


@pytest.mark.parametrize("activate", [False, True])
@pytest.mark.parametrize("normalize_qk", [False, True])
def test_optional_steps(dtype, activate, normalize_qk):
    check_kda(kda_call(dtype, MIXED, activate=activate, normalize_qk=normalize_qk))


@pytest.mark.parametrize("magnitude", [0, 1e-4, 200])
def test_tiny_and_large_inputs(dtype, magnitude):
    call = kda_call(dtype, [40], has_history=torch.tensor([False]))
    call["x"].mul_(magnitude)
    check_kda(call)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_index_types(index_type):
    call = kda_call(torch.bfloat16, [3, 1, 2, 9], has_history=ints([256, 0, -1, 1]))
    names = ("cu_seqlens", "slots", "has_history")
    check_kda(call.replace(**{name: call[name].to(index_type) for name in names}))


@pytest.mark.parametrize("columns", [3, 4, 7])
@pytest.mark.parametrize("channels_last", [False, True])
def test_pool_layouts(dtype, columns, channels_last):
    pool = poisoned(33, CHANNELS, columns, dtype=dtype)
    if channels_last:
        pool = guarded(pool.mT.contiguous().mT)
    pool[..., 3:] = 5
    call = kda_call(dtype, MIXED)
    pool[..., :3] = call["conv_states"]
    check_kda(call.replace(conv_states=pool))


@pytest.mark.parametrize(("gap", "offset"), [(264, 0), (3, 0), (0, 1), (2, 4)])
@pytest.mark.parametrize("name", ["x", "conv_states", "q", "v"])
def test_alignment_does_not_change_the_bits(name, gap, offset):
    call = kda_call(torch.bfloat16, MIXED, heads=(2, 2))
    moved = call.clone().replace(**{name: pitched(call[name], gap, offset)})
    moved.run_guarded()
    moved.assert_same_bits(call.run())


def test_equals_the_convolution_and_then_the_norm(dtype):
    fused = kda_call(dtype, MIXED, heads=(2, 3))
    y = joined(fused.clone().replace(normalize_qk=False).run())
    identity = torch.tensor([0, 0, 0, 1], dtype=dtype).repeat(y.shape[1], 1)
    norm = fused.clone().replace(x=y, weight=identity, activate=False)
    assert_equal(joined(fused.run()), joined(norm.run()))


def test_prefill_in_pieces_equals_prefill_at_once(dtype):
    whole = kda_call(dtype, [sum(MIXED)], heads=(2, 3), has_history=torch.tensor([False]))
    pieces = whole.clone()
    start = 0
    for length in MIXED:
        rows = {name: pieces[name][start : start + length] for name in "xqkv"}
        pieces.replace(**rows, cu_seqlens=ints([0, length]), has_history=ints([start])).run()
        start += length
    pieces.assert_same_bits(whole.run())


def test_nan_stays_in_its_own_sequence(dtype):
    call = kda_call(dtype, [5, 6, 1, 20])
    clean = call.clone().run()
    call["x"][5:11] = math.nan
    assert_equal(joined(call.run())[5:11], math.nan)
    assert_same_bits(joined(call)[:5], joined(clean)[:5])
    assert_same_bits(joined(call)[11:], joined(clean)[11:])


@pytest.mark.parametrize("offsets", [[0, 30, 60], [2, 5, 90], [7, 7, 7], [4, 100, 100]], ids=str)
def test_rows_in_no_sequence_are_zero(dtype, offsets):
    check_kda(kda_call(dtype, [50, 50], cu_seqlens=ints(offsets)))


def test_without_sequences_all_rows_are_zero(dtype):
    assert_equal(joined(kda_call(dtype, [], spare_rows=20).run()), 0)


@pytest.mark.parametrize("name", ["slots", "dst_slots"])
def test_a_slot_of_minus_one_touches_no_state(name):
    slots = {"slots": ints([1, 2, 3, 4], torch.int64), "dst_slots": ints([5, 6, 7, 8], torch.int64)}
    slots[name][::2] = -1
    check_kda(kda_call(torch.bfloat16, [2, 3, 40, 1], bias=torch.randn(CHANNELS), **slots))


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
def test_empty_sequence_keeps_its_history(dtype, warm):
    call = kda_call(dtype, [0, 3], slots=ints([0, 1]), has_history=torch.tensor([warm, False]))
    history = call["conv_states"][0].normal_().clone()
    assert_same_bits(call.run()["conv_states"][0], history)


def test_separate_destinations(dtype):
    slots, destinations = torch.randperm(2 * len(MIXED)).chunk(2)
    destinations[1::3] = slots[1::3]
    check_kda(kda_call(dtype, MIXED, slots=slots, dst_slots=destinations))


def test_sequences_may_continue_one_shared_prefix(dtype):
    slots = {"slots": ints([0, 0, 0]), "dst_slots": ints([1, 2, 3]), "has_history": ints([1] * 3)}
    check_kda(kda_call(dtype, [1, 0, 20], **slots))


# Faults reported in other kernels.


# https://github.com/lightseekorg/tokenspeed/pull/700
def test_graph_padding_does_not_overwrite_slot_zero(dtype):
    padded = kda_call(dtype, [1] * 4, slots=ints([0, -1, -1, -1]), has_history=ints([1] * 4))
    padded["x"][1:] = math.nan
    alone = padded.clone()
    first = {name: alone[name][:1] for name in (*"xqkv", "slots", "has_history")}
    alone.replace(**first, cu_seqlens=ints([0, 1])).run()
    check_kda(padded)
    assert_same_bits(padded["conv_states"], alone["conv_states"])
    assert_same_bits(joined(padded)[0], joined(alone)[0])
    assert_equal(joined(padded)[1:], 0)


# https://github.com/vllm-project/vllm/pull/56196
def test_chunk_shorter_than_the_history_goes_to_the_destination(dtype):
    slots = {"slots": ints([0]), "dst_slots": ints([1]), "has_history": ints([1])}
    call = kda_call(dtype, [1], activate=False, normalize_qk=False, **slots)
    call["conv_states"][0] = ints([1, 2, 3])
    call["x"].fill_(4)
    call["weight"].fill_(1)
    assert_equal(joined(call.run()), 10)
    assert_equal(call["conv_states"][0], [1, 2, 3])
    assert_equal(call["conv_states"][1], [2, 3, 4])


# https://github.com/sgl-project/sglang/pull/33665
@pytest.mark.heavy
@pytest.mark.usefixtures("gigabytes")
def test_row_offsets_do_not_wrap_at_32_bits():
    call = kda_call(torch.bfloat16, [400])
    x = call["x"].new_empty_strided((58400, CHANNELS), (36864, 1))
    x[-400:] = call["x"]
    far = call.clone().replace(x=x, cu_seqlens=ints([58000, 58400]))
    assert_same_bits(joined(far.run_allocating())[-400:], joined(call.run()))


# https://github.com/vllm-project/vllm/pull/56974
@pytest.mark.heavy
@pytest.mark.parametrize(("requests", "heads"), [(1024, (16, 32)), (65537, (1, 1))], ids=str)
def test_more_requests_and_heads_than_a_grid_axis_holds(requests, heads):
    """All requests are alike, and continue one slot without storing."""
    one = kda_call(torch.bfloat16, [1], heads=heads, has_history=ints([1]), dst_slots=ints([-1]))
    alike = {name: one[name].repeat(requests) for name in ("slots", "has_history", "dst_slots")}
    many = one.replace(
        **alike, x=one["x"].repeat(requests, 1), cu_seqlens=torch.arange(requests + 1)
    )
    check_kda(one)
    assert_same_bits(joined(many.run_allocating()), joined(one).expand(requests, -1))
