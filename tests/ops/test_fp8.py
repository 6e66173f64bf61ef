"""FP8 output: its bytes are those of the 16-bit operation followed by the quantiser."""

import math

import pytest
import torch

import onepass
from onepass.fp8 import empty_quantized
from support.compare import assert_equal, assert_rounded, assert_same_bits, bits
from support.ffn import swiglu_call, unrounded_product
from support.fp8 import E4M3_MAX, check_quantized, quantized
from support.norm import norm_call
from support.tensors import guarded, pitched

pytestmark = pytest.mark.usefixtures("default_device")

ops = pytest.mark.parametrize("build", [norm_call, swiglu_call], ids=["rms_norm", "swiglu"])
scale_modes = pytest.mark.parametrize("ue8m0", [False, True], ids=["plain", "ue8m0"])
formats = pytest.mark.parametrize(
    ("layout", "ue8m0"),
    [
        ("row_major", False),
        ("row_major", True),
        ("column_major", False),
        ("tma_aligned", False),
        ("tma_aligned", True),
        ("packed", True),
    ],
)


def check_against_unfused(call, layout="row_major", **options):
    fused = quantized(call, layout, **options)
    check_quantized(fused, call.run()["out"])
    return fused


def passing_through(y):
    """Return a swiglu call whose result is ``y``, as silu(32) is 32, where ``y / 32`` is exact."""
    return swiglu_call(y.dtype, y.shape, gate_up=torch.full_like(y, 32), up=y / 32)


@ops
@formats
@pytest.mark.parametrize("shape", [(1, 128), (7, 640), (3, 5, 768), (6, 16384)], ids=str)
def test_equals_the_unfused_steps(dtype, build, shape, layout, ue8m0):
    check_against_unfused(build(dtype, shape), layout, ue8m0=ue8m0)


@ops
@pytest.mark.parametrize("layout", ["tma_aligned", "packed"])
def test_millions_of_values(dtype, build, layout):
    check_against_unfused(build(dtype, (1001, 4224)), layout)


@ops
@pytest.mark.parametrize("shape", [(256,), (2, 3, 5, 128)], ids=str)
def test_ranks(dtype, build, shape):
    check_against_unfused(build(dtype, shape))


@scale_modes
def test_norm_options(dtype, ue8m0):
    options = {"gate_activation": "sigmoid", "unit_offset": True, "weight_type": torch.float32}
    call = norm_call(dtype, (9, 4096), with_residual=True, with_gate=True, **options)
    assert_same_bits(check_against_unfused(call, ue8m0=ue8m0)["residual"], call["residual"])


@scale_modes
@pytest.mark.parametrize("round_activation", [True, False])
def test_swiglu_options(dtype, round_activation, ue8m0):
    options = {"limit": 7.0, "alpha": 1.702, "up_plus_one": True, "separate": True}
    call = swiglu_call(dtype, (9, 2048), round_activation=round_activation, **options)
    check_against_unfused(call, ue8m0=ue8m0)


@scale_modes
def test_product_left_unrounded(dtype, ue8m0):
    call = quantized(swiglu_call(dtype, (9, 2048), limit=10.0), round_product=False, ue8m0=ue8m0)
    check_quantized(call, unrounded_product(call))


def test_nothing_rounded(dtype):
    call = quantized(swiglu_call(dtype, (9, 2048), round_activation=False), round_product=False)
    groups = unrounded_product(call).view(9, -1, 128)
    scales = groups.abs().amax(-1, keepdim=True) / E4M3_MAX
    assert_rounded(call.run()["scales"], scales[..., 0])
    assert_rounded(call["out"], (groups / scales).flatten(1))


@scale_modes
def test_every_amax(dtype, ue8m0):
    """This covers each boundary between powers of two, and many ties between codes."""
    amax = torch.arange(2**15, dtype=torch.int16).view(dtype)[:, None]
    y = amax * (2 * torch.rand(2**15, 128, dtype=dtype) - 1)
    y[:, :1] = amax
    check_against_unfused(passing_through(y), ue8m0=ue8m0)


@formats
def test_nan_or_infinity_spoils_its_own_group_only(dtype, layout, ue8m0):
    y = torch.randn(3, 5, 128, dtype=dtype)
    y[0, 0, 0], y[1, 2, 77], y[2, 4, 127] = math.nan, math.inf, -math.inf
    call = check_against_unfused(passing_through(y.flatten(1)), layout, ue8m0=ue8m0)
    assert_equal(call["out"].float().isnan().view_as(y), ~y.isfinite().all(-1, keepdim=True))


@ops
@pytest.mark.parametrize(("gap", "offset"), [(16, 0), (3, 0), (0, 1)])
def test_strided_codes_and_scales(build, gap, offset):
    call = build(torch.bfloat16, (5, 384))
    fused = quantized(call)
    moved = {"out": pitched(fused["out"], gap, offset), "scales": guarded(fused["scales"], (2, 11))}
    check_quantized(fused.replace(**moved), call.run()["out"])


@pytest.mark.parametrize(
    ("layout", "shape", "strides"),
    [
        ("row_major", (2, 7, 5), (35, 5, 1)),
        ("column_major", (2, 7, 5), (35, 1, 7)),
        ("tma_aligned", (2, 7, 5), (40, 1, 8)),
        ("packed", (2, 7, 2), (16, 1, 8)),
    ],
)
def test_scale_layouts(device, layout, shape, strides):
    _, scales = empty_quantized((2, 7, 640), device, scale_layout=layout)
    assert (scales.shape, scales.stride()) == (shape, strides)


# Faults reported in other kernels.


# https://github.com/vllm-project/vllm/issues/41935
@pytest.mark.parametrize("shape", [(1, 1), (3, 5), (2, 8200)], ids=str)
@pytest.mark.parametrize("counted", [False, True])
@pytest.mark.parametrize("layout", ["row_major", "tma_aligned"])
def test_clamp_applies_on_every_path(shape, counted, layout):
    gate_up = torch.full((*shape, 512), 20, dtype=torch.bfloat16)
    counts = torch.full(shape[:1], shape[1]) if counted else None
    options = {"limit": 10, "ue8m0": True, "counts": counts, "scale_layout": layout}
    codes, scales = onepass.swiglu_quant(gate_up, **options)
    assert_equal(scales, 0.25)
    assert_equal(bits(codes), 0x7C)


# https://github.com/huggingface/kernels-community/issues/681
# https://github.com/vllm-project/vllm/issues/53339
# https://github.com/vllm-project/vllm/pull/58032
@pytest.mark.parametrize("gap", [0, 3])
@pytest.mark.parametrize(("floor", "scales"), [(1e-10, [2**-42, 2**-38]), (1e-4, [2**-22] * 2)])
def test_zero_and_tiny_groups_get_positive_powers_of_two(floor, scales, gap):
    y = torch.tensor([[0.0] * 128 + [1e-9] * 128] * 2, dtype=torch.bfloat16)
    call = passing_through(y)
    call = call.replace(up=pitched(call["up"], gap))
    fused = check_against_unfused(call, ue8m0=True, amax_floor=floor)
    assert_equal(fused["scales"], scales)
    assert_equal(bits(fused["out"][:, :128]), 0)


@pytest.mark.parametrize("magnitude", [2.0**-20, 1, 2.0**125])
def test_multiplying_by_the_inverse(device, magnitude):
    y = (torch.randn(64, 2048).clamp(-4, 4) * magnitude).bfloat16()
    call = quantized(passing_through(y), multiply_by_inverse=True)
    call.run_guarded()
    groups = y.float().unflatten(1, (-1, 128))
    amax = groups.abs().amax(2)
    assert_same_bits(call["scales"], amax * (1 / E4M3_MAX), "scales")

    def matches(ulps):
        inverse = (bits((4 / amax.double()).float()) + ulps).view(torch.float32)
        codes = (groups * (E4M3_MAX / 4 * inverse)[..., None]).to(torch.float8_e4m3fn)
        return (bits(codes) == bits(call["out"]).view_as(codes)).all(2)

    # The GPU's reciprocal may be either neighbour of the true one.
    assert (
        torch.stack([matches(ulps) for ulps in ([0] if device == "cpu" else [-1, 0, 1])])
        .any(0)
        .all()
    )
    assert (bits(call["out"]) != bits(quantized(passing_through(y)).run()["out"])).any()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_the_inverse_of_a_group_that_is_not_finite(value):
    y = torch.randn(1, 256).bfloat16()
    y[0, 5] = value
    call = quantized(passing_through(y), multiply_by_inverse=True).run()
    assert call["scales"].isnan().tolist() == [[True, False]]
    assert call["out"].float().isnan().sum() == call["out"][0, :128].float().isnan().sum() == 128


def test_the_inverse_of_a_power_of_two_changes_nothing():
    check_against_unfused(
        swiglu_call(torch.bfloat16, (7, 640)), ue8m0=True, multiply_by_inverse=True
    )
