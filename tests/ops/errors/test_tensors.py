"""Every operation refuses a tensor of the wrong type, rank, size or device, and changes nothing."""

import re

import pytest
import torch

from support import cuda_only
from support.refusals import assert_names
from support.samples import SMALL, op_of, sample, spec_of
from support.tensors import BF16

every_sample = pytest.mark.parametrize("name", SMALL)


def type_name(tensor):
    return str(tensor.dtype).removeprefix("torch.").removesuffix("fn")


@every_sample
def test_wrong_type(device, name):
    call = sample(name, device)
    for argument, tensor in call.tensors.items():
        wrong = torch.zeros_like(tensor, dtype=torch.int64 if tensor.is_floating_point() else BF16)
        message = call.replace(**{argument: wrong}).refusal()
        assert_names(message, name, argument, type_name(tensor), type_name(wrong))


@every_sample
def test_type_that_the_library_lacks(device, name):
    call = sample(name, device)
    for argument, tensor in call.tensors.items():
        wrong = torch.zeros_like(tensor, dtype=torch.float64)
        assert_names(call.replace(**{argument: wrong}).refusal(), name, argument)


@every_sample
def test_wrong_rank(device, name):
    call = sample(name, device)
    for argument, tensor in list(call.tensors.items())[1:]:  # The first may have any rank.
        message = call.replace(**{argument: tensor[None]}).refusal()
        assert_names(message, name, argument, got=[1, *tensor.shape])


@every_sample
def test_no_tensor_may_be_too_short(device, name):
    """Which of two tensors that disagree is at fault is open, so the message may name either."""
    free_axes = spec_of(name).free_axes
    call = sample(name, device)
    for argument, tensor in call.tensors.items():
        for axis, size in enumerate(tensor.shape):
            if size > 1 and (argument, axis) not in free_axes:
                message = call.replace(**{argument: tensor.narrow(axis, 0, size - 1)}).refusal()
                assert re.fullmatch(rf"{op_of(name)}: \S+: expected .+, got .+", message)


@cuda_only
@every_sample
def test_wrong_device(device, name):
    call = sample(name, device)
    for argument, tensor in list(call.tensors.items())[1:]:  # The first sets the device.
        wrong = call.replace(**{argument: tensor.cpu()})
        assert_names(wrong.refusal(), name, argument, "cuda:0", "cpu")
