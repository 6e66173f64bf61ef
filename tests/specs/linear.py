"""What the shared tests know of linear."""

import math
from functools import partial

import torch

import onepass
from onepass.fp8 import GROUP_SIZE
from onepass.projection import MAX_LINEAR_TOKENS
from support.draw import MULTIPROCESSORS, Case, given
from support.fp8_ffn import E4M3
from support.linear import (
    MOST_WEIGHTS,
    Weight,
    check_linear,
    judge_linear,
    linear_call,
    with_weights,
)
from support.spec import Incomplete, Spec
from support.tensors import BF16, FP16, guarded

FP32 = torch.float32

MOST_SINGLE_TILE_ROWS = 128 * (2 * MULTIPROCESSORS // 8)
"""With more rows, each warp in a cluster of 8 blocks takes two tiles of 16.

From 33 tokens on, half as many are enough.
"""

_WEIGHTS = tuple(f"weight_{index}" for index in range(MOST_WEIGHTS))
_SCALES = tuple(f"scales_{index}" for index in range(MOST_WEIGHTS))


# Samples and variants


def every_type(dtype, shape, rows=37, **options):
    """Return a call with each type of weight, bias and result. No N fills its last tile."""
    weights = (
        Weight(rows, bias=dtype),
        Weight(133, E4M3, bias=FP32),
        Weight(3, FP32, out=dtype),
        Weight(19, out=FP32),
    )
    return linear_call(dtype, shape, *weights, **options)


def _sample(tokens):
    weights = (Weight(21, bias=BF16), Weight(130, E4M3), Weight(7, FP32, bias=FP32), Weight(16))
    return linear_call(BF16, (tokens, 256), *weights, norm=BF16)


def _grouped_sample():
    return linear_call(FP16, (5, 3, 72), Weight(20, bias=FP32), grouped=True)


def prompt(dtype, shape, **options):
    """Return a call for the GEMMs, with each kind of result. No N fills its last weight block."""
    weights = (
        Weight(136, E4M3),
        Weight(40, E4M3, bias=dtype),
        Weight(133, E4M3, bias=FP32),
        Weight(8, E4M3, out=FP32),
    )
    return linear_call(dtype, shape, *weights, **options)


def _tiles_sample():
    call = linear_call(FP16, (1030, 128), Weight(1928, E4M3, bias=FP16))
    return call.replace(scales_0=guarded(call["scales_0"].to(BF16)))


INSTANCES = {
    f"linear-{name}-{tokens}-{rows}": partial(every_type, dtype, (tokens, 256), rows, norm=dtype)
    for name, dtype in (("bf16", BF16), ("fp16", FP16))
    for tokens in (1, 9, 17, 33)
    for rows in (37, MOST_SINGLE_TILE_ROWS + 5)
    if tokens > 8 or rows == 37
}
"""A call of each instance of both kernels: by type, tiles of tokens, and tiles of rows."""


def small_linear(shape=(2, 8), **options):
    return linear_call(BF16, shape, Weight(8), **options)


def _on_ones(*weights, **options):
    return lambda: onepass.linear(torch.ones(2, 8, dtype=BF16), *weights, **options)


# Random calls


def _compare(call, run):
    """One tipped rounding of the norm can change a group's codes, so this judges by float64."""
    judge_linear(run(call), run)


def _draw_case(draw):
    dtype = draw.dtype()
    types = [draw.pick(dtype, dtype, E4M3, E4M3, FP32) for _ in range(draw.size(MOST_WEIGHTS))]
    is_prompt = draw.chance(0.2)
    if is_prompt:
        types = [E4M3] * len(types)
    # No prompt with more groups would fit the least budget.
    groups = (draw.size(2 if is_prompt else 16),) if draw.chance(0.25) else ()
    has_norm = draw.chance()

    def sizes():
        tokens = draw.size(MAX_LINEAR_TOKENS, 8, 16, 32, least=0)
        if is_prompt:
            tokens = draw.size(700, least=MAX_LINEAR_TOKENS + 1)
        width = draw.size(9000, 512, 1024, 3072, step=GROUP_SIZE if E4M3 in types else 8)
        rows = [draw.size(6000, MOST_SINGLE_TILE_ROWS) for _ in types]
        probed = width * min(0.06 * tokens, 1) * has_norm
        cost = (sum(rows) + probed) * (width * (0.03 + 0.001 * tokens) + 0.1 * tokens)
        return math.prod(groups) * (cost + 0.2 * tokens * width), (tokens, width, rows)

    tokens, width, rows = draw.affordable(sizes)
    weights = [
        Weight(count, own, bias=draw.sometimes(dtype, FP32), out=draw.sometimes(dtype, FP32))
        for count, own in zip(rows, types, strict=True)
    ]
    options = given(
        ue8m0=draw.sometimes(True),
        multiply_by_inverse=draw.sometimes(True),
        amax_floor=draw.sometimes(1e-4, 3.0),
    )
    if has_norm:
        options |= {"norm": draw.real(dtype), "unit_offset": draw.chance(0.3)}
    shape = (*draw.axes(tokens), *groups, width)
    call = linear_call(dtype, shape, *weights, grouped=bool(groups), **options)
    if tokens > 1 and draw.chance(0.2):
        call["x"].view(tokens, -1)[draw.randrange(1, tokens), draw.randrange(width)] = math.nan
    call = draw.spaced(call, ("x", *_WEIGHTS), alignment=16, axes=(-3,))
    for name in _SCALES:
        if name in call.args and draw.chance(0.2):
            call = call.replace(**{name: guarded(call[name].to(BF16))})
    call = draw.spaced(call, (*_SCALES, *call.outputs), axes=(-3,))
    for name in _SCALES:
        if name in call.args and draw.chance(0.3):
            call = call.replace(**{name: guarded(call[name].mT.contiguous().mT)})
    return Case(call, check_linear, _compare)


SPEC = Spec(
    samples={
        "linear": partial(_sample, 9),
        "linear-few": partial(_sample, 3),
        "linear-groups": _grouped_sample,
        "linear-prompt": lambda: with_weights(prompt(BF16, (67, 256), norm=BF16), 0, 1, 2),
        # The most tiles of tokens and of rows, in rings that wrap for each weight.
        "linear-long": lambda: every_type(BF16, (33, 3200), 1701, norm=FP32, ue8m0=True),
    },
    check=check_linear,
    empty={
        "linear-tokens": lambda: every_type(BF16, (0, 128), norm=BF16),
        "linear-rows": lambda: linear_call(BF16, (2, 128), Weight(0), Weight(0, E4M3)),
        "linear-no-groups": lambda: small_linear((2, 0, 8), grouped=True),
    },
    generator=_draw_case,
    share=2,
    other_kernels={"linear-tiles": _tiles_sample},
    other_instances=INSTANCES,
    sanitized_long=("linear-long",),
    own_inputs=("x",),
    bad_options=[
        ("linear", "norm_eps", -1),
        ("linear", "norm_eps", math.nan),
        ("linear", "amax_floor", 1e-30),
        # In C, 0 stands for the default. In Python it must not silently do so.
        ("linear", "amax_floor", 0),
    ],
    incomplete=[Incomplete("linear", ("scales_1",), "scales_1", "float8_e4m3fn", "none")],
    unallocatable=[
        (_on_ones(), ("linear", "weights", "1 to 4", 0)),
        (_on_ones(*[torch.ones(4, 8)] * 5), ("linear", "weights", "1 to 4", 5)),
        (_on_ones(torch.ones(8)), ("linear", "weights[0]", "2 or 3 axes", [8])),
        (_on_ones(torch.ones(4, 8), None), ("linear", "weights[1]", "(codes, scales)", "None")),
        (_on_ones(*torch.ones(2, 4, 8), bias=torch.ones(4)), ("linear", "bias", 2, 1)),
        (_on_ones(torch.ones(4, 8), out=[None, None]), ("linear", "out", 1, 2)),
        (
            lambda: onepass.linear(torch.ones(()), torch.ones(4, 8)),
            ("linear", "x", "at least 1 axis", []),
        ),
    ],
    product_weights=(*_WEIGHTS, *_SCALES),
    any_last_stride=_SCALES,
    aligned={"linear": ("x", "weight_0", "weight_1", "weight_2"), "linear-groups": ("x",)},
    misalignment=2,
    overlaps=[
        ("linear", "out_0", "x"),
        ("linear", "out_0", "out_3"),
        ("linear", "out_2", "weight_1"),
        ("linear", "out_1", "norm_weight"),
    ],
)
