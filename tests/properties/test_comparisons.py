"""The comparisons between backends, with the CPU and a known change standing in for the GPU."""

import functools

import pytest
import torch

from properties.cases import draw_case
from specs import SPECS
from support.agreement import assert_codes_alike, assert_rounded_alike, differs
from support.backends import on_cpu, run_on
from support.compare import bits
from support.fp8 import quantize
from support.norm import norm_call

_MOST_ELEMENTS = 400_000
each_operation = pytest.mark.parametrize("operation", SPECS)


def small_cases(operation):
    """Yield a few cases that write something."""
    found = 0
    for seed in range(20):
        call, _, compare = draw_case(f"{operation}-{seed}")
        if sum(tensor.numel() for tensor in call.tensors.values()) < _MOST_ELEMENTS:
            ran = on_cpu(call)
            if written := [n for n in ran.tensors if differs(ran[n], call[n]).any()]:
                yield call, compare, written
                if (found := found + 1) == 2:
                    return
    pytest.fail("too few small cases")


def faulty(fault):
    return functools.partial(run_on, "cpu", fault=fault)


@each_operation
def test_equal_results_agree_and_a_result_left_unwritten_does_not(operation):
    for call, compare, written in small_cases(operation):
        compare(call, on_cpu)
        for name in written:

            def forget(ran, name=name, before=call):
                if name in ran.tensors and ran[name].shape == before[name].shape:
                    bits(ran[name]).copy_(bits(before[name]))

            with pytest.raises(AssertionError):
                compare(call, faulty(forget))


@each_operation
def test_one_wrong_element_is_found(operation):
    for call, compare, written in small_cases(operation):

        def spoil(ran, name=written[0], before=call):
            """Negate the largest element, or lower it by one if it is an integer."""
            if name in ran.tensors and ran[name].shape == before[name].shape:
                result = ran[name]
                sizes = result.float().abs().nan_to_num(0, 0).add(1) * differs(result, before[name])
                place = torch.unravel_index(sizes.argmax(), sizes.shape)
                value = result[place].item()
                result[place] = (-value or 1) if result.is_floating_point() else value - 1

        with pytest.raises(AssertionError):
            compare(call, faulty(spoil))


@pytest.mark.parametrize(("name", "offset"), [("out", -1), ("out", 64), ("x", 3)])
def test_a_stray_write_is_found(name, offset):
    def scribble(ran):
        bits(ran[name]).as_strided((1,), (1,), ran[name].storage_offset() + offset).add_(1)

    with pytest.raises(AssertionError, match="stray write"):
        run_on("cpu", norm_call(torch.bfloat16, (1, 64)), scribble)


def test_float32_errors_pass_but_one_more_rounding_does_not(dtype):
    x, y = torch.randn(2, 64, 256)
    expected = (x * y).to(dtype)
    nudged = (x * y * (1 + 2**-18 * torch.randn_like(x))).to(dtype)
    twice = (x.to(dtype) * y).to(dtype)
    assert differs(nudged, expected).any()
    assert_rounded_alike(nudged, expected, "out")
    with pytest.raises(AssertionError, match="round another way"):
        assert_rounded_alike(twice, expected, "out")

    assert_codes_alike(quantize(nudged), quantize(expected), dtype, ue8m0=False)
    with pytest.raises(AssertionError, match="round another way"):
        assert_codes_alike(quantize(x * y), quantize(expected), dtype, ue8m0=False)
