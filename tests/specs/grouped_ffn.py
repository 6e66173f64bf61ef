"""What the shared tests know of grouped_ffn."""

import math

import torch

from specs.moe import compare_rows, draw_experts, draw_sizes
from support.draw import Case, given
from support.moe import WEIGHTS, check_grouped, grouped_call
from support.spec import Domain, Incomplete, Padding, Spec
from support.tensors import BF16, FP16, guarded, ints

_RULE_OF_ENDS = "from the aligned end before it to the number of rows"


def _counts(experts, most):
    return torch.randint(1, most + 1, (experts,)).tolist()


def _expanded(form, *, dtype=BF16, **options):
    options |= {"alignment": 8, "rows": 70, "limit": 10.0}
    return grouped_call(dtype, _counts(4, 16), (256, 128), form, **options)


def _low_latency(room, shape, form, **options):
    return grouped_call(BF16, _counts(5, room), shape, form, room=room, **options)


def small_grouped(**options):
    return grouped_call(BF16, [1, 0, 2], (128, 128), **options)


def _domain(call, argument):
    return Domain(0, call["x"].shape[-2]) if argument in ("counts", "ends") else None


def _draw_case(draw):
    dtype = draw.dtype()
    options = draw_experts(draw, dtype) | {"weighted": draw.chance()}

    def sizes():
        experts, most = draw.size(300), draw.size(700, 128)
        hidden, width = draw_sizes(draw, options)
        cost = 3 * hidden * width * (0.05 + 0.0003 * most) + 0.08 * (most + 64) * (hidden + width)
        return experts * cost, (experts, most, hidden, width)

    experts, most, *shape = draw.affordable(sizes)
    counts = [draw.pick(0, most, draw.size(most), draw.size(most)) for _ in range(experts)]
    if draw.chance():
        options["room"] = most
    else:
        options |= given(alignment=draw.sometimes(3, 16, 128))
    call = grouped_call(dtype, counts, shape, **options)
    if options["weighted"]:
        call = call.replace(weights=guarded(call["weights"].to(draw.real(dtype))))
    call = draw.spaced(call, ("x", "out"), alignment=16, axes=())
    call = draw.spaced(call, WEIGHTS, alignment=16)
    return Case(draw.index_types(call, "counts", "ends"), check_grouped, compare_rows)


SPEC = Spec(
    # The shared tests of small samples give each axis a stride of its own, which `counts` forbids.
    samples={
        "grouped_ffn": lambda: _expanded("fp8", coded=True, weighted=True),
        "grouped_ffn-counts-long": lambda: _low_latency(300, (640, 256), "fp8"),
    },
    check=check_grouped,
    empty={
        "grouped_ffn-ends": lambda: grouped_call(BF16, [0, 0], (128, 128), rows=0),
        "grouped_ffn-counts": lambda: grouped_call(BF16, [0, 0], (128, 128), room=0),
    },
    generator=_draw_case,
    share=2,
    other_instances={
        "grouped_ffn-counts": lambda: _low_latency(9, (128, 128), "16-bit", weighted=True),
        "grouped_ffn-mxfp4": lambda: _expanded("mxfp4", dtype=FP16),
        "grouped_ffn-biases": lambda: _expanded("16-bit", biases=BF16, interleaved=True),
    },
    partly_written=("grouped_ffn", "grouped_ffn-counts-long"),
    own_inputs=("x", "x_scales", "weights"),
    padding=Padding(["ends"], {}),
    domain=_domain,
    bad_elements=[
        (
            lambda: small_grouped(form="16-bit", room=2).replace(counts=ints([1, 3, 2])),
            "grouped_ffn: counts[1]: expected a value from 0 to the rows of an expert, got 3",
        ),
        (
            lambda: small_grouped(form="16-bit", alignment=4).replace(ends=ints([1, 3, 6])),
            f"grouped_ffn: ends[1]: expected a value {_RULE_OF_ENDS}, got 3",
        ),
    ],
    bad_options=[
        ("grouped_ffn", "alignment", -1),
        ("grouped_ffn", "alignment", 0),
        ("grouped_ffn", "limit", -1),
        ("grouped_ffn", "alpha", math.inf),
    ],
    incomplete=[
        Incomplete("grouped_ffn", ("ends",), "counts", "or else ends", "neither"),
        Incomplete("grouped_ffn", ("x_scales",), "x_scales", "a tensor", "none"),
    ],
    product_weights=WEIGHTS,
    any_last_stride=("x_scales", "weights", "gate_up_scales", "down_scales"),
    aligned={"grouped_ffn": ("x", "gate_up_weight", "down_weight", "out")},
    overlaps=[("grouped_ffn", "out", "x"), ("grouped_ffn", "out", "down_weight")],
)
