"""The delta family's bad values that no range describes. The shared tests have the others."""

import pytest
import torch

from support import cuda_only
from support.compare import assert_same_bits
from support.delta import kda_call
from support.delta_layer import mixer_call, step_call
from support.reports import reported
from support.tensors import INT32_MAX, ints

pytestmark = pytest.mark.usefixtures("default_device")

BF16 = torch.bfloat16
all_ops = pytest.mark.parametrize("build", [kda_call, mixer_call, step_call])


@all_ops
@pytest.mark.parametrize(
    "offsets", [[0, 7, 1, 9], [200, 70, 5, 0], [0, 200, 0, 200], [INT32_MAX, -5, 3, -1]], ids=str
)
def test_decreasing_offsets_touch_no_other_slot(device, build, offsets):
    call = build(BF16, [8, 8, 8], spare_rows=176).replace(cu_seqlens=ints(offsets))
    before = call.clone()
    with reported(device, "cu_seqlens"):
        call.run_guarded()
    others = sorted(set(range(len(call["conv_states"]))) - set(call["slots"].flatten().tolist()))
    for name in call.updates:
        assert_same_bits(call[name][others], before[name][others], name)


@cuda_only
@pytest.mark.portable
def test_decreasing_offsets_store_no_state_from_the_workspace(device):
    """The first and the last sequence would both have the chunk numbered 3."""
    call = mixer_call(BF16, [8, 8, 8], spare_rows=176).replace(cu_seqlens=ints([0, 100, 50, 200]))
    before = call.clone()
    with reported(device, "cu_seqlens"):
        call.run_guarded()
    assert call["out"].isnan().all()
    assert_same_bits(call["states"], before["states"])


def test_many_decreasing_offsets_leave_no_row_unwritten(device):
    call = mixer_call(BF16, [4] * 60, heads=(1, 8), spare_rows=60)
    call["cu_seqlens"].copy_(torch.randint(-50, 400, (61,)))
    call["out"].fill_(7)
    with reported(device, "cu_seqlens"):
        call.run_guarded()
    assert device == "cpu" or not (call["out"] == 7).any()


@all_ops
@pytest.mark.parametrize(("count", "pair"), [(2, (0, 1)), (150, (3, 140))])
def test_two_sequences_in_one_slot(device, build, count, pair):
    call = build(BF16, [1] * count)
    call["slots"][pair[0]] = call["slots"][pair[1]]
    with reported(device, "slots"):
        call.run_guarded()


@pytest.mark.parametrize("build", [mixer_call, step_call])
def test_two_histories_in_one_slot(device, build):
    with reported(device, "conv_slots"):
        build(BF16, [1] * 3, conv_slots=ints([2, 0, 2])).run_guarded()


def test_a_destination_that_another_sequence_reads(device):
    slots = {"slots": ints([0, 1]), "dst_slots": ints([1, 2])}
    kda_call(BF16, [2, 2], has_history=ints([1, 0]), **slots).run()
    with reported(device, "slots"):
        kda_call(BF16, [2, 2], has_history=ints([1, 1]), **slots).run_guarded()


@pytest.mark.parametrize("saves", [[[2, 2], [-1, -1]], [[2, 1], [-1, -1]], [[2, 3], [3, -1]]])
def test_a_checkpoint_in_a_slot_that_is_taken(device, saves):
    options = {"checkpoint_tokens": ints([[64, 64]] * 2), "checkpoint_slots": ints(saves)}
    with reported(device, "slots"):
        mixer_call(BF16, [70, 70], slots=ints([0, 1]), **options).run_guarded()


@pytest.mark.parametrize("count", [-64, 16, 63, 65, 100, 128, INT32_MAX - 63])
def test_a_checkpoint_that_cannot_be_stored(device, count):
    options = {"checkpoint_tokens": ints([[64, count]]), "checkpoint_slots": ints([[1, 2]])}
    call = mixer_call(BF16, [100], slots=ints([0]), **options)
    with reported(device, "checkpoint_tokens"):
        call.run_guarded()
    assert call["states"][2].isnan().all()


def test_a_bad_offset_before_empty_padding(device):
    call = mixer_call(BF16, [10, 30, 0], heads=(1, 64))
    before = call.clone()
    call["cu_seqlens"][2] = 999
    with reported(device, "cu_seqlens"):
        call.run_guarded()
    assert call["out"][10:].isnan().all()
    assert_same_bits(call["states"][call["slots"][1:]], before["states"][call["slots"][1:]])


def test_a_request_with_too_many_tokens(device):
    call = step_call(BF16, [2, 4, 3], width=3)
    call["out"].zero_()
    with reported(device, "cu_seqlens"):
        call.run_guarded()
    is_nan = call["out"].isnan().flatten(1).all(1).tolist()
    assert is_nan == [False] * 2 + [device == "cuda"] * 4 + [False] * 3


# https://github.com/vllm-project/vllm/pull/51508
@pytest.mark.parametrize(
    ("build", "name", "value"),
    [
        *(
            (build, "slots", slot)
            for build in (kda_call, mixer_call, step_call)
            for slot in (-2, 99)
        ),
        *((build, "cu_seqlens", 10) for build in (kda_call, mixer_call, step_call)),
        *((step_call, "accepted", count) for count in (0, 4)),
    ],
)
def test_a_bad_value_costs_its_own_sequence_alone(device, build, name, value):
    call = build(BF16, [3, 3, 3])
    before, good = call.clone(), call.clone().run()
    call[name][-1] = value
    for output in call.outputs:
        call[output].zero_()
    with reported(device, name):
        call.run_guarded()
    if device == "cpu":
        return
    for output in call.outputs:
        assert_same_bits(call[output][:6], good[output][:6], output)
        assert call[output][6:].isnan().all()
    for pool in call.updates:
        good[pool][good["slots"][-1]] = before[pool][good["slots"][-1]]
        assert_same_bits(call[pool], good[pool], pool)
