"""Cases of swiglu, fp8_gate_up and fp8_ffn."""

import torch

from onepass.fp8 import GROUP_SIZE
from properties.agreement import (
    assert_codes_alike,
    assert_outputs_alike,
    assert_rounded_alike,
    assert_rows_within,
    differs,
)
from properties.backends import on_cpu
from properties.draw import MULTIPROCESSORS, Case, given
from support.compare import assert_same_bits, bits
from support.ffn import check_swiglu, swiglu_call, unrounded_product
from support.fp8 import check_quantized, pack_exponents, quantize, quantized
from support.fp8_ffn import check_exact, ffn_call, first_half, gate_up_call
from support.tensors import guarded, ints

_STREAM_TOKENS = 64
_GROUPS_AT_ONCE = 8 * 64 * MULTIPROCESSORS  # With counts and more groups than this, blocks loop.


def _draw_steps(draw):
    """Without most of these, a call takes the kernel for 16-bit pairs. 6.9 is no such number."""
    return given(
        limit=draw.pick(None, 3.0, 7.0, 10.0, 6.9),
        alpha=draw.sometimes(1.702, 0.5),
        up_plus_one=draw.chance(0.2),
        round_activation=draw.chance(0.8),
    )


def _check_whole(call, plain):
    """Judge a call without counts, given its 16-bit form."""
    check_swiglu(plain)
    if "scales" not in call.outputs:
        assert_same_bits(call.run()["out"], plain["out"])
    elif call["round_product"]:
        check_quantized(call, plain["out"])
    elif call["round_activation"]:
        check_quantized(call, unrounded_product(plain))
    else:
        floor = call.get("amax_floor", 1e-10)
        codes, scales = quantize(unrounded_product(plain), call["ue8m0"], floor)
        scales = pack_exponents(scales) if call["scale_layout"] == "packed" else scales
        assert_codes_alike(call.run().out, (codes, scales), torch.float16, ue8m0=call["ue8m0"])


def _compare_swiglu(call, run):
    assert_outputs_alike(run(call), on_cpu(call), call["gate_up"].dtype, roundings=2)


def swiglu(draw):
    dtype, is_quantized, has_counts = draw.dtype(), draw.chance(), draw.chance(0.3)

    def shape():
        rows, width = draw.size(2000, least=0), draw.size(20000, step=128 if is_quantized else 8)
        experts = draw.size(300) if has_counts else 1
        leading = (experts, rows) if has_counts else draw.axes(rows)
        return 0.15 * experts * rows * width, (*leading, width)

    shape = draw.affordable(shape)
    if has_counts and not is_quantized and draw.chance(0.2):
        experts = draw.size(2000)
        shape = (experts, 2 * _GROUPS_AT_ONCE // experts, 8)
    plain = swiglu_call(dtype, shape, separate=draw.chance(), **_draw_steps(draw))
    plain = draw.spaced(plain, ("gate_up", "up", "out"))
    if is_quantized:
        call = quantized(plain, round_product=draw.chance(0.7), **draw.quantizer())
        call = draw.spaced(call, ["out"])
    else:
        call = plain.clone()
        if call["up"] is not None and draw.chance(0.3):
            call = call.replace(out=call["gate_up"])
    counts = None
    if has_counts:
        counts = draw.spoil_(ints(torch.randint(shape[1] + 1, shape[:1])), 0, shape[1])

    def check(call):
        before, whole = call.clone(), call.clone().replace(counts=None)
        _check_whole(whole, plain)
        call.run()
        for name in call.outputs:
            expected = bits(whole[name])
            if has_counts:
                is_live = torch.arange(shape[1]) < counts[:, None]
                expected = expected.where(is_live[..., None], bits(before[name]))
            assert_same_bits(bits(call[name]), expected, name)

    return Case(draw.index_types(call.replace(counts=counts), "counts"), check, _compare_swiglu)


def _draw_tiled_shape(draw, has_down):
    """Return a shape just large enough for one product to take the kernel for many tokens."""
    tokens = draw.size(520, 256, least=_STREAM_TOKENS + 1)
    blocks = MULTIPROCESSORS // -(-tokens // _STREAM_TOKENS) + 1
    # In the last, there are more tiles than clusters.
    gate_up = [(1, blocks // 2 + 1), (draw.pick(2, 5), blocks // 2 + 1), (1, blocks + 1)]
    hidden, width = (blocks, 1) if has_down and draw.chance() else draw.choice(gate_up)
    return (*draw.axes(tokens), GROUP_SIZE * hidden, GROUP_SIZE * width)


def _draw_layer(draw, build, products, **options):
    """Return a call whose sums are exact, so that the tensor cores' precision plays no part."""

    def shape():
        tokens = draw.size(700, least=0)
        hidden, width = (draw.size(9000, step=GROUP_SIZE) for _ in range(2))
        cost = products * hidden * width * (0.03 + tokens * 0.0003)
        return cost + 0.08 * tokens * (hidden + width), (*draw.axes(tokens), hidden, width)

    options |= _draw_steps(draw) | {"round_product": draw.chance(0.8)}
    # A floor would make the codes of a 16-bit x inexact.
    coded = "amax_floor" in options or draw.chance()
    shape = _draw_tiled_shape(draw, products == 3) if draw.chance(0.12) else draw.affordable(shape)
    call = build(draw.dtype(), shape, coded=coded, separate=draw.chance(), **options)
    operands = ("x", "gate_up_weight", "up_weight", "down_weight", "out")
    call = draw.spaced(call, operands, alignment=16, axes=())
    for name in ("x_scales", "gate_up_scales", "up_scales", "down_scales"):
        if (scales := call.get(name)) is not None and scales.dim() == 2 and draw.chance(0.3):
            call = call.replace(**{name: guarded(scales, (1, len(scales) + draw.pick(1, 4)))})
    return call


def _activation_type(call):
    return call.get("dtype") or call["x"].dtype


def _compare_gate_up(call, run):
    actual, expected = run(call), on_cpu(call)
    assert_outputs_alike(actual, expected, _activation_type(call))
    return actual, expected


def fp8_gate_up(draw):
    return Case(
        _draw_layer(draw, gate_up_call, 2, **draw.quantizer()), check_exact, _compare_gate_up
    )


def _compare_ffn(call, run):
    """A token for which the activation tips a code or a scale may be off by a step of e4m3."""
    out, cpu_out = run(call)["out"], on_cpu(call)["out"]
    if not differs(out, cpu_out).any():
        return
    half, cpu_half = _compare_gate_up(first_half(call), run)
    is_tipped = differs(half["out"], cpu_half["out"]).any(-1)
    is_tipped |= ~half["scales"].isclose(cpu_half["scales"], rtol=2**-20, atol=0).all(-1)
    assert_rows_within(out[is_tipped], cpu_out[is_tipped], 1 / 4, "out")
    assert_rounded_alike(out[~is_tipped], cpu_out[~is_tipped], "out")


def fp8_ffn(draw):
    options = draw.quantizer()
    del options["scale_layout"]
    return Case(_draw_layer(draw, ffn_call, 3, **options), check_exact, _compare_ffn)
