"""Strides, alignments and overlaps that are refused."""

import pytest
import torch

from specs import all_listed, all_named
from support.refusals import assert_names
from support.samples import SMALL, sample, spec_of
from support.tensors import guarded, pitched

every_sample = pytest.mark.parametrize("name", SMALL)


@every_sample
def test_strided_last_axis(device, name):
    call = sample(name, device)
    for argument, tensor in call.tensors.items():
        is_rows = tensor.is_floating_point() or argument.endswith("indices")
        is_rows &= tensor.shape[-1] > 1
        if is_rows and argument not in spec_of(name).any_last_stride:
            wrong = guarded(tensor, [2 * stride for stride in tensor.stride()])
            assert_names(call.replace(**{argument: wrong}).refusal(), name, argument, got=2)


@every_sample
def test_written_tensor_overlaps_itself(device, name):
    call = sample(name, device)
    for argument in call.outputs + call.updates:
        wrong = call[argument][:1].expand_as(call[argument])
        message = call.replace(**{argument: wrong}).refusal()
        assert_names(message, name, argument, "overlap", list(wrong.stride()))


@pytest.mark.parametrize(("name", "written", "other"), all_listed("overlaps"))
def test_written_tensor_overlaps_another(device, name, written, other):
    call = sample(name, device)
    memory = torch.zeros(2**22, dtype=torch.uint8, device=device)
    views = {
        argument: memory[start:][: call[argument].nbytes].view(call[argument].dtype)
        for argument, start in ((written, 0), (other, 16))
    }
    views = {argument: view.view(call[argument].shape) for argument, view in views.items()}
    assert_names(call.replace(**views).refusal(), name, written, f"no overlap with {other}")


@pytest.mark.parametrize(
    ("name", "argument"),
    [(name, each) for name, arguments in all_named("aligned").items() for each in arguments],
)
@pytest.mark.parametrize("cause", ["gap", "offset"])
def test_misaligned_rows(device, name, argument, cause):
    call, elements = sample(name, device), spec_of(name).misalignment
    gap, offset = (elements, 0) if cause == "gap" else (0, elements)
    wrong = pitched(call[argument], gap, offset)
    message = call.replace(**{argument: wrong}).refusal()
    assert_names(message, name, argument, "16 bytes", list(wrong.stride()))
