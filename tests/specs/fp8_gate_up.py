"""What the shared tests know of fp8_gate_up."""

import math

import torch

import onepass
from onepass.fp8 import GROUP_SIZE
from specs.swiglu import draw_steps
from support.agreement import assert_outputs_alike
from support.backends import on_cpu
from support.compare import assert_equal, assert_same_bits, bits
from support.draw import MULTIPROCESSORS, Case
from support.fp8_ffn import check_exact, gate_up_call, row_errors
from support.refusals import codes
from support.spec import Spec
from support.tensors import BF16, guarded, poisoned

_STREAM_TOKENS = 64


# Samples and variants


def layer_sample(build, shape=(5, 384, 256), **options):
    return build(BF16, shape, exact=False, limit=10.0, **options)


def prompt_sample(build, **options):
    return layer_sample(build, (4100, 1152, 640), **options)


# Reference


def check_fp8_layer(call):
    """Require the error of the unfused chain, in which e4m3 rounds by up to 1/16."""
    unpacked = call
    if call.get("scale_layout") == "packed":
        groups = call["out"].shape[-1] // onepass.fp8.GROUP_SIZE
        scales = poisoned(len(call["out"]), groups, dtype=torch.float32)
        unpacked = call.clone().replace(scales=scales, scale_layout="row_major")
    fused, chain = row_errors(unpacked)
    assert chain.max() < 1 / 16
    assert fused.norm() <= 1.1 * chain.norm()
    assert fused.max() <= 1.25 * chain.max()
    if unpacked is not call:
        call.run_guarded()
        assert_same_bits(call["out"], unpacked["out"], "codes")
        exponents = call["scales"][..., None] >> torch.arange(0, 32, 8) & 0xFF
        assert_equal(exponents.flatten(1)[:, :groups], bits(scales) >> 23, "scales")


# Bad input


def small_gate_up(**options):
    return gate_up_call(BF16, (2, 384, 256), **options)


# Random calls


def _draw_tiled_shape(draw, has_down):
    """Return a shape just large enough for one product to take the kernel for many tokens."""
    tokens = draw.size(520, 256, least=_STREAM_TOKENS + 1)
    blocks = MULTIPROCESSORS // -(-tokens // _STREAM_TOKENS) + 1
    # In the last, there are more tiles than clusters.
    gate_up = [(1, blocks // 2 + 1), (draw.pick(2, 5), blocks // 2 + 1), (1, blocks + 1)]
    hidden, width = (blocks, 1) if has_down and draw.chance() else draw.choice(gate_up)
    return (*draw.axes(tokens), GROUP_SIZE * hidden, GROUP_SIZE * width)


def draw_fp8_layer(draw, build, products, **options):
    """Return a call whose sums are exact, so that the tensor cores' precision plays no part."""

    def shape():
        tokens = draw.size(700, least=0)
        hidden, width = (draw.size(9000, step=GROUP_SIZE) for _ in range(2))
        cost = products * hidden * width * (0.03 + tokens * 0.0003)
        return cost + 0.08 * tokens * (hidden + width), (*draw.axes(tokens), hidden, width)

    options |= draw_steps(draw) | {"round_product": draw.chance(0.8)}
    # A floor would make the codes of a 16-bit x inexact.
    coded = "amax_floor" in options or draw.chance()
    shape = _draw_tiled_shape(draw, products == 3) if draw.chance(0.12) else draw.affordable(shape)
    call = build(draw.dtype(), shape, coded=coded, separate=draw.chance(), **options)
    operands = ("x", "gate_up_weight", "up_weight", "down_weight", "out")
    call = draw.spaced(call, operands, alignment=16, axes=())
    for name in ("gate_up_scales", "up_scales", "down_scales"):
        if call.get(name) is not None and draw.chance(0.2):
            call = call.replace(**{name: guarded(call[name].to(BF16))})
    for name in ("x_scales", "gate_up_scales", "up_scales", "down_scales"):
        if (scales := call.get(name)) is not None and scales.dim() == 2 and draw.chance(0.3):
            call = call.replace(**{name: guarded(scales, (1, len(scales) + draw.pick(1, 4)))})
    return call


def _activation_type(call):
    return call.get("dtype") or call["x"].dtype


def compare_gate_up(call, run):
    actual, expected = run(call), on_cpu(call)
    assert_outputs_alike(actual, expected, _activation_type(call))
    return actual, expected


def _draw_case(draw):
    return Case(
        draw_fp8_layer(draw, gate_up_call, 2, **draw.quantizer()), check_exact, compare_gate_up
    )


SPEC = Spec(
    samples={
        "fp8_gate_up": lambda: layer_sample(
            gate_up_call, separate=True, scale_layout="tma_aligned"
        ),
        "fp8_gate_up-16-bit": lambda: layer_sample(
            gate_up_call, coded=False, scale_layout="packed"
        ),
        "fp8_gate_up-long": lambda: prompt_sample(gate_up_call),
    },
    check=check_fp8_layer,
    empty={
        "fp8_gate_up": lambda: gate_up_call(BF16, (0, 128, 128), scale_layout="tma_aligned"),
        "fp8_gate_up-16-bit": lambda: gate_up_call(BF16, (2, 0, 128, 128), coded=False),
    },
    generator=_draw_case,
    share=2,
    other_kernels={"fp8_gate_up-tiles": lambda: gate_up_call(BF16, (600, 256, 896))},
    other_instances={
        "fp8_gate_up-unpaired": lambda: gate_up_call(BF16, (100, 384, 12288)),
        "fp8_gate_up-split-tiles": lambda: gate_up_call(BF16, (380, 2176, 1536)),
    },
    own_inputs=("x", "x_scales"),
    bad_options=[
        ("fp8_gate_up", "limit", math.nan),
        ("fp8_gate_up", "alpha", math.inf),
        ("fp8_gate_up", "amax_floor", 1e-30),
        # In C, 0 stands for the default. In Python it must not silently do so.
        ("fp8_gate_up", "limit", 0),
        ("fp8_gate_up", "amax_floor", 0),
    ],
    unallocatable=[
        (
            lambda: small_gate_up(gate_up_weight=codes(384)).run_allocating(),
            ("fp8_gate_up", "gate_up[0]", "2 axes", [384]),
        ),
        (
            lambda: onepass.fp8_gate_up(torch.ones(2, 128), codes(2, 128)),
            ("fp8_gate_up", "gate_up", "(codes, scales)", "Tensor"),
        ),
    ],
    product_weights=("gate_up_weight", "gate_up_scales", "up_weight", "up_scales"),
    any_last_stride=("scales", "x_scales", "gate_up_scales", "up_scales"),
    aligned={"fp8_gate_up": ("x", "gate_up_weight", "up_weight", "out")},
    overlaps=[
        ("fp8_gate_up", "out", "x"),
        ("fp8_gate_up", "out", "up_weight"),
        ("fp8_gate_up", "scales", "x_scales"),
    ],
)
