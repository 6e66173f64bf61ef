"""What delta_mixer and delta_step share: the layer's options, its tensors and its pools."""

import functools
import math

import pytest
import torch

from support import cuda_only
from support.compare import assert_equal, assert_rows_close, assert_same_bits
from support.delta_layer import (
    FORMS,
    INPUTS,
    NO_CONV,
    NO_NORM,
    check_layer,
    from_projection,
    mixer_call,
    on_rows,
    step_call,
)
from support.delta_rule import by_segments, by_tokens
from support.tensors import guarded, ints, pitched, poisoned

pytestmark = pytest.mark.usefixtures("default_device")

BF16 = torch.bfloat16
RECURRENCE_ALONE = NO_CONV | NO_NORM | {"normalize_qk": False, "activate_beta": False}


@pytest.fixture(params=["mixer", "step"])
def build(request):
    """The builder of each operation's calls in turn."""
    return {"mixer": mixer_call, "step": step_call}[request.param]


@pytest.fixture
def typical(build):
    """That builder, for four sequences of lengths that suit the operation."""
    lengths = [70, 19, 2, 0] if build is mixer_call else [4, 3, 1, 0]
    return functools.partial(build, lengths=lengths, spare_rows=2)


@pytest.fixture
def single_tokens(build):
    """That builder, for sequences of one token that continue from the given slots."""

    def call(slots, **options):
        flags = {"has_history": ints([1] * len(slots))} if build is mixer_call else {}
        return build(BF16, [1] * len(slots), slots=ints(slots), **flags, **options)

    return call


@pytest.mark.parametrize("gates", [1, 128])
def test_the_two_references_agree(gates):
    q, k, v = torch.randn(3, 41, 2, 128, dtype=torch.float64) / 128**0.5
    decay, beta = (torch.rand(41, 2, width, dtype=torch.float64) ** 0.1 for width in (gates, 1))
    decay[20, 0] = 0
    inputs = (q, k, v, decay, beta, torch.randn(2, 128, 128, dtype=torch.float64))
    torch.testing.assert_close(by_segments(*inputs), by_tokens(*inputs), rtol=0, atol=1e-12)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("scalar_gate", [False, True], ids=["kda", "gdn"])
def test_gate_forms(typical, dtype, form, scalar_gate):
    check_layer(typical(dtype, form=form, scalar_gate=scalar_gate))


@pytest.mark.parametrize("heads", [(1, 1), (3, 3), (2, 4), (2, 6), (2, 8), (1, 8)], ids=str)
@pytest.mark.parametrize("scalar_gate", [False, True], ids=["kda", "gdn"])
def test_head_counts(typical, heads, scalar_gate):
    check_layer(typical(BF16, heads=heads, scalar_gate=scalar_gate))


OPTIONS = {
    "no-conv": NO_CONV,
    "no-conv-many-v-heads": NO_CONV | {"heads": (1, 9)},
    "no-conv-bias": {"conv_bias": None},
    "no-qk-norm": {"normalize_qk": False},
    "no-dt-bias": {"dt_bias": None},
    "activated-beta": {"activate_beta": False},
    "no-z": {"z": None},
    "no-norm": NO_NORM,
    "recurrence-alone": RECURRENCE_ALONE | {"form": "activated"},
    "numbers": {"scale": 0.7, "lower_bound": -1.5, "norm_eps": 0.01},
    "sigmoid": {"gate_activation": "sigmoid"},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(typical, name):
    check_layer(typical(BF16, **OPTIONS[name]))


@pytest.mark.parametrize("names", ["gate", "beta", "conv_weight norm_weight", "conv_bias"])
@pytest.mark.parametrize("scalar_gate", [False, True], ids=["kda", "gdn"])
def test_float32_in_place_of_the_activation_type(typical, names, scalar_gate):
    call = typical(torch.float16 if scalar_gate else BF16, scalar_gate=scalar_gate)
    check_layer(call.replace(**{name: 1.01 * call[name].float() for name in names.split()}))


def test_gate_weights_in_the_activation_type(typical, dtype):
    call = typical(dtype)
    check_layer(call.replace(**{name: call[name].to(dtype) for name in ("a_log", "dt_bias")}))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("closed", [0, 0.05, 0.5, 1])
def test_saturated_gates(typical, form, closed):
    """Each gate forgets nothing, or with the probability ``closed`` as much as its form can."""
    call = typical(BF16, form=form)
    ends = (-math.inf, 0.0) if form == "activated" else (3e4, -3e4)
    call["gate"].copy_(torch.where(torch.rand(call["gate"].shape) < closed, *ends))
    check_layer(call)


def test_saturated_beta_and_z(typical):
    call = typical(BF16)
    call["beta"][1:60:3], call["beta"][2:60:3] = 3e4, -3e4
    call["z"][..., 1::3], call["z"][..., 2::3] = 200, -200
    check_layer(call)


def test_zero_tiny_and_huge_norm_weights(typical):
    weight = torch.tensor([0, -0.0, 1e-20, -1e-20, 1e20, -1e20, 1, -3]).repeat(16)
    call = typical(BF16, norm_weight=weight)
    check_layer(call)
    assert_equal(call["out"][..., weight == 0], 0)


def test_zero_keys_and_queries_give_zeros(typical, dtype):
    call = typical(dtype, **NO_CONV)
    call["q"].zero_()
    call["k"].zero_()
    assert_equal(call.run()["out"], 0)


@pytest.mark.parametrize("state_type", [torch.float32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("values_first", [False, True], ids=["kv", "vk"])
@pytest.mark.parametrize("gap", [0, 8])
def test_state_layouts(typical, state_type, values_first, gap):
    call = typical(BF16, state_type=state_type)
    states = call["states"]
    states = pitched(states.mT, gap).mT if values_first else pitched(states, gap)
    check_layer(call.replace(states=states))


@pytest.mark.parametrize("spare_columns", [0, 3])
@pytest.mark.parametrize("channels_last", [False, True])
def test_history_layouts(typical, spare_columns, channels_last):
    call = typical(BF16)
    pool = torch.nn.functional.pad(call["conv_states"], (0, spare_columns), value=5)
    pool = pool.mT.contiguous().mT if channels_last else pool
    check_layer(call.replace(conv_states=guarded(pool)))


@pytest.mark.parametrize(("gap", "offset"), [(4, 0), (3, 0), (0, 1)])
def test_alignment_does_not_change_the_bits(typical, gap, offset):
    call = typical(BF16, heads=(2, 2))
    expected = call.clone().run()
    for name in (*INPUTS, "out", "conv_states"):
        moved = call.clone().replace(**{name: pitched(call[name], gap, offset)})
        moved.run_guarded()
        moved.assert_same_bits(expected)


def test_slices_of_a_projection_with_12_heads(typical):
    """Kimi K3's rows, at a tensor parallelism of 8, are aligned to 8 bytes only."""
    call = typical(BF16, heads=(12, 12))
    width = sum(call[name][0].numel() for name in INPUTS)
    assert width % 8 == 4
    check_layer(from_projection(call, poisoned(len(call["q"]), width, dtype=BF16)))


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_index_types(typical, index_type):
    call = typical(BF16, conv_slots=ints([3, 0, 1, 2]))
    check_layer(call.map(lambda t: t if t.is_floating_point() else t.to(index_type)))


def test_histories_may_have_a_pool_of_their_own_size(typical):
    pool = poisoned(40, 4 * 128, 6, dtype=BF16)
    check_layer(typical(BF16, conv_states=pool, conv_slots=ints([39, 0, 25, 1])))


@pytest.mark.parametrize("name", ["slots", "conv_slots"])
def test_a_slot_of_minus_one_is_padding(build, name):
    slots = {key: ints([1, 2, 3, 4], torch.int64) for key in ("slots", "conv_slots")}
    slots[name][1:3] = -1
    check_layer(build(BF16, [1] * 4, pool=6, **slots))


@pytest.mark.parametrize("offsets", [[0, 3, 5], [2, 5, 9], [7, 7, 7], [4, 12, 12]], ids=str)
def test_rows_in_no_sequence_are_zero(build, offsets):
    check_layer(build(BF16, [8, 4], cu_seqlens=ints(offsets)))


def test_without_sequences_all_rows_are_zero(build):
    options = {"width": 2} if build is step_call else {}
    assert_equal(build(BF16, [], spare_rows=70, **options).run()["out"], 0)


def test_nan_stays_in_its_own_sequence(typical):
    call = typical(BF16)
    clean = call.clone().run()
    start, end = call["cu_seqlens"][1:3].tolist()
    for name in INPUTS:
        call[name][start:end] = math.nan
    clean["out"][start:end] = math.nan
    assert_equal(call.run()["out"], clean["out"])
    for name in call.updates:
        assert_same_bits(call[name][call["slots"][::2]], clean[name][call["slots"][::2]], name)


# Faults reported in other kernels.


# https://github.com/vllm-project/vllm/issues/41292
@pytest.mark.parametrize("values_first", [False, True], ids=["kv", "vk"])
def test_the_state_is_not_read_transposed(single_tokens, values_first):
    call = single_tokens([0], form="activated", scale=1.0, **RECURRENCE_ALONE)
    states = call["states"].mT if values_first else call["states"]
    for tensor in (states, call["gate"], call["beta"]):
        tensor.zero_()
    states[0, :, 0, 1] = 1
    call["q"][:] = torch.eye(128)[0]
    assert_equal(call.replace(states=states).run()["out"], torch.eye(128)[1])


# https://github.com/lightseekorg/tokenspeed/pull/700
def test_graph_padding_does_not_overwrite_slot_zero(single_tokens):
    padded = single_tokens([0, -1, -1, -1])
    alone = padded.clone()
    names = alone.tensors.keys() & {"slots", "has_history", "accepted"}
    first = {name: alone[name][:1] for name in names}
    on_rows(alone, slice(1), cu_seqlens=ints([0, 1]), **first).run()
    alone["out"][1:] = 0
    check_layer(padded)
    padded.assert_same_bits(alone)


# https://github.com/sgl-project/sglang/pull/33665
@pytest.mark.heavy
@pytest.mark.usefixtures("gigabytes")
def test_row_offsets_do_not_wrap_at_32_bits(build):
    call = build(BF16, [8], heads=(1, 1))
    projection = call["q"].new_empty_strided((58400, 1024), (36864, 1))
    far = from_projection(call.clone(), projection).replace(cu_seqlens=ints([58392, 58400]))
    out = far.run_allocating()["out"]
    assert_same_bits(out[-8:], call.run()["out"])
    assert_equal(out[:-8], 0)


# https://github.com/vllm-project/vllm/pull/56974
@cuda_only
@pytest.mark.heavy
@pytest.mark.parametrize(("requests", "heads"), [(1024, (16, 64)), (65537, (1, 1))], ids=str)
@pytest.mark.usefixtures("gigabytes")
def test_more_requests_and_heads_than_a_grid_axis_holds(single_tokens, requests, heads):
    """All requests are alike, each in its own slot."""
    one = single_tokens([0], heads=heads, pool=1, state_type=BF16)
    names = one.tensors.keys() & {*INPUTS, *one.updates, "out", "has_history", "accepted"}
    alike = {name: one[name].repeat(requests, *[1] * (one[name].dim() - 1)) for name in names}
    offsets = torch.arange(requests + 1)
    many = one.replace(**alike, slots=offsets[:-1], cu_seqlens=offsets).run()
    check_layer(one)
    for name in ("out", *one.updates):
        assert_same_bits(many[name], many[name][:1].expand_as(many[name]), name)
        assert_rows_close(many[name][:1].flatten(2), one[name].flatten(2), steps=1)
