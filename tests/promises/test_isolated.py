"""Promise 3: what a call must not read has no effect, and padding changes no state."""

import pytest
import torch

from specs import all_named
from support import cuda_only
from support.compare import assert_equal, assert_same_bits, bits
from support.samples import SAMPLES, SMALL, WITH_OUTPUTS, every_sample, sample, spec_of
from support.tensors import poison_
from support.unread import unread, without_poison

EMPTY = all_named("empty")
WITH_PADDING = [n for n in SMALL if spec_of(n).padding and n not in spec_of(n).never_idle]


@every_sample
def test_nan_in_what_must_not_be_read_changes_no_bit(device, name):
    call = sample(name, device)
    masks, numbers = unread(call), without_poison(call)
    poisoned_before, numbers_before = call.run_guarded(), numbers.run_guarded()
    for argument in call.tensors.keys() & {*call.outputs, *call.updates}:
        expected = bits(call[argument])
        if argument in masks:
            differs = bits(numbers[argument]) != expected
            stayed = masks[argument] & differs & (expected == bits(poisoned_before[argument]))
            expected = bits(numbers_before[argument]).where(stayed, expected)
        assert_same_bits(bits(numbers[argument]), expected, argument)


@cuda_only
@pytest.mark.parametrize("name", SAMPLES)
def test_the_workspace_may_hold_anything(device, name):
    """The allocator gives a call the block of its size that was just freed."""
    expected = sample(name, device)
    calls = {byte: expected.clone() for byte in (0x00, 0x7F, 0xFF)}  # Zero, huge, and NaN or -1.
    size = expected.peak_bytes()
    for byte, call in calls.items():
        torch.full((size,), byte, dtype=torch.uint8, device=device)
        call.run()
    for call in calls.values():
        call.assert_same_bits(expected)


@pytest.mark.parametrize("name", WITH_OUTPUTS)
def test_a_request_of_nan_spoils_no_other(device, name):
    call = sample(name, device)
    start, end = 0, 1
    if call.get("cu_seqlens") is not None:
        longest = int(call["cu_seqlens"].diff().argmax())
        start, end = call["cu_seqlens"][longest : longest + 2].tolist()
    spoiled = call.clone()
    for argument in call.tensors.keys() & spec_of(name).own_inputs:
        poison_(spoiled[argument][start:end])
    call.run()
    spoiled.run_guarded()
    for output in call.outputs:
        for others in (slice(start), slice(end, None)):
            assert_same_bits(spoiled[output][others], call[output][others], output)


@pytest.mark.parametrize("name", WITH_PADDING)
def test_padding_changes_no_state_and_gets_defined_outputs(device, name):
    call = sample(name, device)
    arguments, results = spec_of(name).padding
    for argument in arguments:
        call[argument].fill_(-1 if argument.endswith(("slots", "indices", "ids")) else 0)
    before = call.run_guarded()
    for argument, tensor in call.tensors.items():
        if argument in results:
            assert_equal(tensor, results[argument], argument)
        else:
            assert_same_bits(tensor, before[argument], argument)


@pytest.mark.usefixtures("default_device")
@pytest.mark.parametrize("name", EMPTY)
def test_empty_inputs_are_valid_and_change_nothing(name):
    call = EMPTY[name]()
    call.assert_same_bits(call.run_guarded())
