"""What the shared tests know of rms_norm."""

import dataclasses
import math

import onepass
from support.agreement import assert_outputs_alike
from support.backends import on_cpu
from support.compare import assert_same_bits
from support.draw import Case
from support.fp8 import check_either_output, check_quantized, quantized
from support.norm import check_norm, norm_call
from support.refusals import unaligned
from support.spec import Spec
from support.tensors import BF16, FP16

_WIDEST = 16384


# Samples and variants


def _rms_norm():
    return norm_call(BF16, (3, 5, 256), with_residual=True, with_gate=True)


# Reference


def _check_rms_norm(call):
    check_either_output(call, onepass.rms_norm, check_norm, call["x"].dtype)


# Random calls


def draw_shape(draw, step, cost):
    def shape():
        rows, width = draw.size(600, least=0), draw.size(_WIDEST, 512, _WIDEST, step=step)
        return cost * rows * width, (*draw.axes(rows), width)

    return draw.affordable(shape)


def draw_options(draw, dtype):
    return {
        "weight_type": draw.real(dtype),
        "eps": draw.pick(1e-6, 1e-5, 0.1),
        "unit_offset": draw.chance(),
    }


def _compare_norm(call, run):
    actual, expected = run(call), on_cpu(call)
    if call["residual"] is not None:
        assert_same_bits(actual["residual"], expected["residual"], "residual")
    assert_outputs_alike(actual, expected, call["x"].dtype)


def _draw_case(draw):
    dtype, is_quantized = draw.dtype(), draw.chance(0.4)
    call = norm_call(
        dtype,
        draw_shape(draw, 128 if is_quantized else 8, cost=0.15),
        with_residual=draw.chance(),
        with_gate=draw.chance(),
        gate_activation=draw.pick("silu", "sigmoid"),
        **draw_options(draw, dtype),
    )
    plain = draw.spaced(call, ("x", "residual", "gate", "out", "weight"))
    if not is_quantized:
        if draw.chance(0.2):
            plain = dataclasses.replace(plain.replace(out=plain["x"]), updates=("x", "residual"))
        return Case(plain, check_norm, _compare_norm)

    def check(call):
        check_norm(plain)
        check_quantized(call, plain["out"])

    return Case(draw.spaced(quantized(plain, **draw.quantizer()), ["out"]), check, _compare_norm)


SPEC = Spec(
    samples={
        "rms_norm": _rms_norm,
        "rms_norm-fp8": lambda: quantized(_rms_norm(), "column_major"),
    },
    check=_check_rms_norm,
    empty={
        "rms_norm": lambda: norm_call(BF16, (0, 128), with_residual=True),
        "rms_norm-fp8": lambda: quantized(norm_call(BF16, (3, 0, 128)), "tma_aligned"),
    },
    generator=_draw_case,
    share=2,
    other_instances={
        "rms_norm-wide": lambda: norm_call(FP16, (2, 16384), with_residual=True),
        "rms_norm-unaligned": lambda: unaligned(norm_call(BF16, (3, 2056)), "x"),
    },
    own_inputs=("x", "residual", "gate"),
    bad_options=[
        ("rms_norm", "eps", -1),
        ("rms_norm", "eps", math.nan),
        ("rms_norm", "gate_activation", "relu"),
        ("rms_norm-fp8", "amax_floor", -1),
    ],
    any_last_stride=("scales",),
    overlaps=[
        ("rms_norm", "residual", "x"),
        ("rms_norm", "residual", "out"),
        ("rms_norm", "out", "x"),
        ("rms_norm", "out", "gate"),
    ],
)
