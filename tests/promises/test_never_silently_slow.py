"""Promise 7: CUDA tensors run the library's own kernels and nothing else, or get an error."""

import pytest
import torch

from support import cuda_only
from support.call import without_copies
from support.launches import assert_only_our_kernels
from support.samples import SAMPLES, SMALL, op_of, sample
from support.tensors import guarded


def refusal_of(call):
    try:
        call.run()
    except ValueError as error:
        return str(error)
    return None


@cuda_only
@pytest.mark.parametrize("name", SAMPLES)
def test_a_call_launches_only_our_kernels(device, name):
    call = sample(name, device)
    assert_only_our_kernels(call.run)


@cuda_only
@pytest.mark.parametrize("extra", [torch.clone, torch.neg], ids=["copy", "kernel"])
def test_work_by_pytorch_would_be_noticed(device, extra):
    call = sample("rms_norm", device)
    with pytest.raises(AssertionError, match=r"graph node|at::native"):
        assert_only_our_kernels(lambda: call.replace(x=extra(call["x"])).run())


@pytest.mark.parametrize("name", SMALL)
@without_copies()
def test_gaps_within_a_row_are_refused_or_need_no_copy(device, name):
    """The library itself never copies. Python's copies of activations have their own tests."""
    call = sample(name, device)
    expected = call.clone().run()
    for argument, tensor in call.tensors.items():
        gapped = guarded(tensor, [2 * stride for stride in tensor.stride()])
        awkward = call.clone().replace(**{argument: gapped})
        if refusal := refusal_of(awkward):
            assert refusal.startswith(f"{op_of(name)}: {argument}: expected ")
            continue
        awkward.assert_same_bits(expected)
        if device == "cuda":
            assert_only_our_kernels(awkward.run)


@cuda_only
@pytest.mark.parametrize("name", SMALL)
def test_a_tensor_left_on_the_cpu_is_refused(device, name):
    call = sample(name, device)
    for argument, tensor in call.tensors.items():
        with pytest.raises(ValueError, match=r"(?i)expected .*(cpu|cuda)"):
            call.replace(**{argument: tensor.cpu()}).run()
