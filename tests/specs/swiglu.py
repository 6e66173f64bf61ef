"""What the shared tests know of swiglu."""

import math

import torch

import onepass
from support.agreement import assert_codes_alike, assert_outputs_alike
from support.backends import on_cpu
from support.compare import assert_same_bits, bits
from support.draw import MULTIPROCESSORS, Case, given
from support.ffn import check_swiglu, swiglu_call, unrounded_product
from support.fp8 import check_either_output, check_quantized, pack_exponents, quantize, quantized
from support.refusals import unaligned
from support.spec import Domain, Padding, Spec
from support.tensors import BF16, FP16, ints

_GROUPS_AT_ONCE = 8 * 64 * MULTIPROCESSORS  # With counts and more groups than this, blocks loop.


# Samples and variants


def _swiglu(**options):
    return swiglu_call(BF16, (3, 5, 256), limit=7.0, **options)


def _swiglu_experts():
    call = _swiglu(counts=torch.randperm(6)[:3])
    call["gate_up"][torch.arange(5) >= call["counts"][:, None]] = math.nan
    return quantized(call, "packed")


# Reference


def _check_swiglu(call):
    every_row = call.clone().replace(counts=None)
    check_either_output(every_row, onepass.swiglu, check_swiglu, call["gate_up"].dtype)
    before = call.run_guarded()
    rows = call["out"].shape[-2]
    counts = torch.tensor(rows) if call.get("counts") is None else call["counts"]
    is_counted = torch.arange(rows)[:, None] < counts[..., None, None]
    for name in call.outputs:
        expected = bits(every_row[name]).where(is_counted, bits(before[name]))
        assert_same_bits(bits(call[name]), expected, name)


# Bad input


def _domain(call, argument):
    return {"counts": Domain(0, call["gate_up"].shape[1])}[argument]


# Random calls


def draw_steps(draw):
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


def _draw_case(draw):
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
    plain = swiglu_call(dtype, shape, separate=draw.chance(), **draw_steps(draw))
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


SPEC = Spec(
    samples={
        "swiglu": lambda: _swiglu(separate=True),
        "swiglu-fp8": lambda: quantized(_swiglu(), "tma_aligned"),
        "swiglu-experts": _swiglu_experts,
    },
    check=_check_swiglu,
    empty={
        "swiglu": lambda: swiglu_call(BF16, (0, 128)),
        "swiglu-experts": lambda: quantized(swiglu_call(BF16, (2, 0, 128), counts=torch.arange(2))),
    },
    generator=_draw_case,
    share=2,
    other_instances={"swiglu-unaligned": lambda: unaligned(swiglu_call(FP16, (3, 264)), "gate_up")},
    partly_written=("swiglu-experts",),
    own_inputs=("gate_up", "up"),
    padding=Padding(["counts"], {}),
    never_idle=("swiglu", "swiglu-fp8"),  # They have no counts.
    domain=_domain,
    bad_elements=[
        (
            lambda: swiglu_call(BF16, (3, 4, 8), counts=ints([0, 4, 5])),
            "swiglu: counts[2]: expected 0 to 4, got 5",
        ),
    ],
    bad_options=[
        ("swiglu", "limit", -1),
        ("swiglu", "limit", math.nan),
        ("swiglu", "alpha", math.nan),
        # In C, 0 stands for the default. In Python it must not silently do so.
        ("swiglu", "limit", 0),
        ("swiglu", "alpha", 0),
        ("swiglu-fp8", "amax_floor", 0),
    ],
    unallocatable=[(lambda: onepass.swiglu(torch.ones(())), ("swiglu", "gate_up", "1 axis", []))],
    any_last_stride=("scales",),
    overlaps=[
        ("swiglu", "out", "up"),
        ("swiglu-fp8", "out", "gate_up"),
        ("swiglu-fp8", "out", "scales"),
    ],
)
