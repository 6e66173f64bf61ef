"""What the shared tests know of fp8_ffn."""

import math
from functools import partial

import torch

from specs.fp8_gate_up import (
    check_fp8_layer,
    compare_gate_up,
    draw_fp8_layer,
    layer_sample,
    prompt_sample,
)
from support.agreement import assert_rounded_alike, assert_rows_within, differs
from support.backends import on_cpu
from support.draw import Case
from support.fp8_ffn import check_exact, ffn_call, first_half
from support.spec import Spec
from support.tensors import BF16, FP16

# Bad input


def small_ffn(**options):
    return ffn_call(BF16, (2, 384, 256), **options)


# Random calls


def _compare_ffn(call, run):
    """A token for which the activation tips a code or a scale may be off by a step of e4m3."""
    out, cpu_out = run(call)["out"], on_cpu(call)["out"]
    if not differs(out, cpu_out).any():
        return
    half, cpu_half = compare_gate_up(first_half(call), run)
    is_tipped = differs(half["out"], cpu_half["out"]).any(-1)
    is_tipped |= ~half["scales"].isclose(cpu_half["scales"], rtol=2**-20, atol=0).all(-1)
    assert_rows_within(out[is_tipped], cpu_out[is_tipped], 1 / 4, "out")
    assert_rounded_alike(out[~is_tipped], cpu_out[~is_tipped], "out")


def _draw_case(draw):
    options = draw.quantizer()
    del options["scale_layout"]
    return Case(draw_fp8_layer(draw, ffn_call, 3, **options), check_exact, _compare_ffn)


SPEC = Spec(
    samples={
        "fp8_ffn": lambda: layer_sample(ffn_call, separate=True),
        "fp8_ffn-16-bit": lambda: layer_sample(ffn_call, coded=False),
        "fp8_ffn-long": lambda: prompt_sample(ffn_call, coded=False),
    },
    check=check_fp8_layer,
    empty={
        "fp8_ffn": lambda: ffn_call(BF16, (0, 128, 128)),
        "fp8_ffn-16-bit": lambda: ffn_call(BF16, (0, 128, 128), coded=False),
    },
    generator=_draw_case,
    share=2,
    other_instances={
        **{f"fp8_ffn-{n}": partial(ffn_call, FP16, (n, 256, 128)) for n in (9, 17, 65)},
        "fp8_ffn-tiles": lambda: ffn_call(BF16, (600, 1792, 128)),
    },
    own_inputs=("x", "x_scales"),
    bad_options=[
        ("fp8_ffn", "limit", -1),
        ("fp8_ffn", "alpha", math.inf),
        ("fp8_ffn", "amax_floor", 1e-30),
        ("fp8_ffn", "dtype", torch.float32),
        # In C, 0 stands for the default. In Python it must not silently do so.
        ("fp8_ffn", "alpha", 0),
    ],
    product_weights=(
        "gate_up_weight",
        "gate_up_scales",
        "up_weight",
        "up_scales",
        "down_weight",
        "down_scales",
    ),
    any_last_stride=("x_scales", "gate_up_scales", "up_scales", "down_scales"),
    aligned={"fp8_ffn-16-bit": ("x", "gate_up_weight", "down_weight", "out")},
    overlaps=[
        ("fp8_ffn", "out", "x"),
        ("fp8_ffn", "out", "down_weight"),
        ("fp8_ffn-16-bit", "out", "x"),
    ],
)
