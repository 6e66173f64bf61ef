"""Promise 2: tensors are used where they lie, whatever their strides, with 64-bit offsets."""

import pytest

from support.call import without_copies
from support.launches import assert_only_our_kernels
from support.samples import FULLY_WRITTEN, SMALL, every_sample, is_dense, sample
from support.tensors import guarded, pitched, spread


def with_gaps(name, call, argument, gap):
    """Return an argument with poison between its rows or, if it has one axis, its indices."""
    tensor = call[argument]
    if tensor.dim() == 1:
        return tensor if tensor.is_floating_point() else guarded(tensor, strides=(3,))
    if call.get("row_format") == "fp8_584" and argument in ("k", "extra_k"):  # Pages are whole.
        return guarded(tensor, (tensor.stride(0) + gap, *tensor.stride()[1:]))
    return tensor if is_dense(name, argument) else pitched(tensor, gap)


@every_sample
@without_copies()
def test_strided_tensors_are_used_in_place(device, name):
    """Each has a gap of its own, so that no tensor's stride can serve for another's."""
    call = sample(name, device)
    gaps = {argument: 16 * count for count, argument in enumerate(call.tensors, start=1)}
    strided = call.clone()
    gapped = {arg: with_gaps(name, strided, arg, gap) for arg, gap in gaps.items()}
    strided = strided.replace(**gapped)
    strided.run_guarded()
    strided.assert_same_bits(call.run())
    if device == "cuda":
        assert_only_our_kernels(strided.run)


@pytest.mark.heavy
@pytest.mark.parametrize("name", SMALL)
@pytest.mark.usefixtures("gigabytes")
def test_offsets_beyond_4_gib(device, name):
    """Each leading axis of each tensor in turn spans 8 GiB, or 2^32 elements of 16 bits."""
    call = sample(name, device)
    expected = call.clone().run()
    for argument, tensor in call.tensors.items():
        for axis in range(0 if is_dense(name, argument) else tensor.dim() - 1):
            if tensor.shape[axis] == 1:
                continue
            stride = 2**33 // tensor.element_size() // (tensor.shape[axis] - 1) // 16 * 16 + 16
            far = {argument: spread(tensor, axis, stride)}
            call.clone().replace(**far).run().assert_same_bits(expected)
            far.clear()  # Frees the address range for the next axis.


@pytest.mark.parametrize("name", FULLY_WRITTEN)
def test_allocated_outputs_equal_given_ones(device, name):
    given = sample(name, device)
    allocated = given.clone().run_allocating()
    given.run_guarded()
    allocated.assert_same_bits(given)
    for output in given.outputs:
        assert allocated[output].stride() == given[output].stride()
