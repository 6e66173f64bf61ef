"""SwiGLU with 16-bit output. test_fp8.py has the quantised form."""

import math

import pytest
import torch

import onepass
from support import cuda_only
from support.compare import assert_equal, assert_rounded, assert_same_bits, bits
from support.culprits import runs_and_names
from support.ffn import activation, check_swiglu, swiglu_call
from support.fp8 import quantized
from support.tensors import INT32_MAX, ints, pitched
from support.used_memory import UsedMemory, storage_bytes

pytestmark = pytest.mark.usefixtures("default_device")


def every_value(dtype):
    return torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 128)


@pytest.mark.parametrize("alpha", [1.0, 1.702])
def test_activation_of_every_gate_is_correctly_rounded(dtype, alpha):
    gate = every_value(dtype)
    exponent = -alpha * gate.double()
    exact = gate.double() / (1 + exponent.exp())
    # A few float32 steps, and the error of alpha * gate as exp magnifies it.
    error = 2**-23 * (4 + (alpha != 1) * exponent.clamp(min=0))
    error[exponent > 88.7] = 1  # float32's exp overflows, and the result is zero.
    assert_rounded(activation(gate, alpha), exact, (error * exact.abs()).nan_to_num(0, 0))


@cuda_only
def test_activation_of_every_gate_has_the_bits_of_float32_torch(dtype):
    gate = every_value(dtype)
    expected = gate.float() / (1 + torch.exp(-gate.float()))
    assert_same_bits(activation(gate), expected.to(dtype), any_nan=True)


def test_output_may_be_the_gate(dtype):
    gate, up = torch.randn(2, 5, 136, dtype=dtype)
    expected = onepass.swiglu(gate, up=up)
    assert_same_bits(onepass.swiglu(gate, up=up, out=gate), expected)


@pytest.mark.parametrize("separate", [False, True])
@pytest.mark.parametrize(
    "shape", [(8,), (1, 72), (3, 1536), (2, 5, 136), (2, 3, 4, 128), (1, 12288)], ids=str
)
def test_shapes(dtype, shape, separate):
    check_swiglu(swiglu_call(dtype, shape, separate=separate))


@pytest.mark.parametrize("shape", [(1031, 4104), (65537, 2, 8)], ids=str)
def test_large_shapes(dtype, shape):
    check_swiglu(swiglu_call(dtype, shape, limit=10.0))


@pytest.mark.parametrize("round_activation", [True, False])
@pytest.mark.parametrize(
    "options",
    [{}, {"limit": 2.5}, {"alpha": 1.702}, {"limit": 7.0, "alpha": 1.702, "up_plus_one": True}],
    ids=["plain", "limit", "alpha", "gpt-oss"],
)
def test_options(dtype, options, round_activation):
    check_swiglu(swiglu_call(dtype, (33, 256), round_activation=round_activation, **options))


def test_limit_is_not_rounded_to_the_activation_type(dtype):
    limit = 1.2345
    out = onepass.swiglu(torch.full((16,), 20, dtype=dtype), limit=limit, round_activation=False)
    assert_rounded(out, torch.full((8,), limit**2 / (1 + math.exp(-limit)), dtype=torch.float64))


def test_every_up_value_is_clamped_and_nan_passes_through(dtype):
    values = every_value(dtype)
    call = swiglu_call(dtype, values.shape, separate=True, limit=10.0)
    check_swiglu(call.replace(up=values))
    assert_equal(call["out"].isnan(), values.isnan())
    check_swiglu(call.replace(gate_up=values))
    assert_equal(call["out"][values.isnan()], math.nan)


@pytest.mark.parametrize(("gap", "offset"), [(8, 0), (3, 0), (0, 1), (2, 4)])
@pytest.mark.parametrize("name", ["gate_up", "up", "out"])
def test_alignment(name, gap, offset):
    call = swiglu_call(torch.bfloat16, (2, 3, 264), separate=name == "up")
    check_swiglu(call.replace(**{name: pitched(call[name], gap, offset)}))


every_form = pytest.mark.parametrize("form", ["16-bit", "row_major", "tma_aligned", "packed"])


@every_form
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_only_counted_rows_are_touched(dtype, index_type, form):
    full = swiglu_call(dtype, (4, 10, 640), limit=10.0)
    if form != "16-bit":
        full = quantized(full, form)
    masked = full.clone().replace(counts=ints([0, 1, 9, 10], index_type))
    unused = torch.arange(10) >= masked["counts"][:, None]
    masked["gate_up"][unused] = math.nan
    before = masked.run_guarded()
    full.run()
    for name in full.outputs:
        expected = torch.where(unused[..., None], bits(before[name]), bits(full[name]))
        assert_same_bits(bits(masked[name]), expected, name)


@every_form
@pytest.mark.parametrize("count", [-1, 11, INT32_MAX, 2**32 + 3, -(2**63)])
def test_a_bad_count_gives_nan_for_its_expert_alone(form, count):
    call = swiglu_call(torch.bfloat16, (3, 10, 640), counts=ints([4, 10, 10], torch.int64))
    if form != "16-bit":
        call = quantized(call, form)
    for name in call.outputs:
        bits(call[name]).zero_()  # Poison would pass for NaN.
    expected = call.clone()
    expected["gate_up"][1] = math.nan
    call["counts"][1] = count
    if runs_and_names(call, "counts", 1):
        expected.run()
        for name in call.outputs:
            assert_same_bits(call[name], expected[name], name, any_nan=True)


def test_what_no_kernel_writes_is_zero(device):
    experts = torch.ones(2, 3, 256, dtype=torch.bfloat16, device=device)
    counts = torch.zeros(2, dtype=torch.int32, device=device)
    with UsedMemory(0x11):
        results = (
            onepass.swiglu(experts, counts=counts),
            *onepass.swiglu_quant(experts, counts=counts),
            *onepass.empty_quantized((3, 128), device, scale_layout="tma_aligned"),
        )
    assert not any(storage_bytes(result).any() for result in results)
