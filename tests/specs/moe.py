"""What the shared tests know of moe."""

import math

import torch

from onepass.fp8 import GROUP_SIZE
from specs.swiglu import draw_steps
from support.agreement import assert_rows_within
from support.backends import on_cpu
from support.draw import Case, given
from support.moe import BIASES, FORMATS, WEIGHTS, check_exact, moe_call, uniform_ids
from support.spec import Padding, Spec
from support.tensors import BF16, FP16, INT32_MAX, guarded


def _sample(tokens, experts, *, dtype=BF16, hidden=256, width=128, **options):
    ids = uniform_ids(tokens, 3, experts + 1) - 1
    return moe_call(dtype, ids, (experts, hidden, width), limit=10.0, **options)


def _mapped_sample(tokens, **options):
    table = guarded(torch.randperm(32).int() % 8 - 1)
    options |= {"expert_map": table, "with_shared": True, "scale": 2.5}
    return moe_call(BF16, uniform_ids(tokens, 3, 32), (6, 256, 128), **options)


def _padded_sample(tokens, **options):
    count = guarded(torch.randint(tokens // 2, tokens, (1,), dtype=torch.int32))
    return _sample(tokens, 5, token_count=count, **options)


def _gpt_oss_sample(tokens, experts, form, **options):
    options |= {"interleaved": True, "alpha": 1.702, "up_plus_one": True, "form": form}
    return _sample(tokens, experts, hidden=192, width=64, biases=torch.float32, **options)


def small_moe(hidden=384, width=128, **options):
    return moe_call(BF16, uniform_ids(2, 3, 4), (4, hidden, width), **options)


# Random calls


def compare_rows(call, run):
    """The activation may tip a code, which moves a route's whole result a little."""
    assert_rows_within(run(call)["out"], on_cpu(call)["out"], 1 / 8, "out")


def draw_experts(draw, dtype):
    """Return a format of weights, with options that suit it."""
    options = draw_steps(draw) | {"form": draw.choice(FORMATS)}
    if options["form"] == "fp8":
        options |= {name: draw.chance() for name in ("coded", "ue8m0", "multiply_by_inverse")}
    else:
        options |= {"biases": draw.pick(None, dtype, torch.float32), "interleaved": draw.chance()}
    return options


def draw_sizes(draw, options):
    """Return a hidden size and a width for those options."""
    step = GROUP_SIZE if options["form"] == "fp8" else GROUP_SIZE // 2
    return [draw.size(4500, step=step) for _ in range(2)]


def _draw_ids(draw, tokens, top_k, known):
    ids = uniform_ids(tokens, top_k, known)
    if draw.chance(0.3):  # A few experts take most routes, and tokens repeat them.
        ids = (known * torch.rand(ids.shape) ** 4).int()
    if draw.chance():
        absent = draw.pick(-1, known, INT32_MAX, -INT32_MAX)
        ids = ids.masked_fill(torch.rand(ids.shape) < draw.random(), absent)
    return ids


def _draw_case(draw):
    dtype = draw.dtype()
    options = draw_experts(draw, dtype) | given(scale=draw.sometimes(2.5, -0.5))

    def sizes():
        tokens, top_k, experts = draw.size(700, 128, least=0), draw.size(32), draw.size(300)
        hidden, width = draw_sizes(draw, options)
        cost = 3 * hidden * width * (0.05 * experts + 0.0003 * tokens * top_k)
        return cost + 0.08 * tokens * top_k * (hidden + width), (
            tokens,
            top_k,
            experts,
            hidden,
            width,
        )

    tokens, top_k, *shape = draw.affordable(sizes)
    known = shape[0]
    if draw.chance(0.3):
        known = draw.size(400)
        options["expert_map"] = guarded(torch.randint(-2, shape[0] + 2, (known,)))
    if draw.chance(0.2):
        options["token_count"] = torch.randint(tokens // 2 + 1, tokens + 3, (1,))
    ids = _draw_ids(draw, tokens, top_k, known)
    call = moe_call(dtype, ids, shape, with_shared=draw.chance(), **options)
    call = call.replace(weights=guarded(call["weights"].to(draw.real(dtype))))
    call = draw.spaced(call, ("x", "x_scales", "shared", *WEIGHTS, "out"), alignment=16)
    call = draw.spaced(
        draw.index_types(call, "ids", "expert_map", "token_count"), ("ids", "weights", *BIASES)
    )
    return Case(call, check_exact, compare_rows)


SPEC = Spec(
    samples={
        "moe": lambda: _sample(2, 24),
        "moe-16-bit": lambda: _mapped_sample(2, form="16-bit"),
        "moe-sorted": lambda: _mapped_sample(21),
        "moe-sorted-16-bit": lambda: _sample(21, 4, form="16-bit"),
        "moe-biases": lambda: _gpt_oss_sample(2, 24, "16-bit"),
        "moe-fp8-tokens": lambda: _padded_sample(21, coded=True),
        "moe-mxfp4-long": lambda: _padded_sample(400, hidden=640, width=384, form="mxfp4"),
        "moe-long": lambda: _sample(3000, 9, hidden=1152, width=384),
    },
    check=check_exact,
    empty={"moe": lambda: _sample(0, 2)},
    generator=_draw_case,
    share=3,
    other_kernels={"moe-spans": lambda: _sample(1400, 2, hidden=128)},
    other_instances={
        "moe-many-tokens": lambda: _sample(512, 2, hidden=128),
        "moe-mxfp4": lambda: _sample(1, 4, form="mxfp4"),
        "moe-sorted-mxfp4": lambda: _sample(140, 2, dtype=FP16, form="mxfp4"),
        "moe-gpt-oss": lambda: _gpt_oss_sample(1, 4, "mxfp4"),
        "moe-sorted-gpt-oss": lambda: _gpt_oss_sample(21, 4, "mxfp4"),
        "moe-float16": lambda: _sample(1, 4, dtype=FP16),
        "moe-sorted-float16": lambda: _sample(150, 2, dtype=FP16, form="16-bit"),
    },
    own_inputs=("x", "x_scales", "weights", "ids", "shared"),
    padding=Padding(["ids"], {"out": 0}),
    never_idle=("moe-16-bit", "moe-sorted"),
    domain=lambda _call, _argument: None,
    bad_options=[
        ("moe", "limit", -1),
        ("moe", "alpha", math.inf),
        ("moe", "scale", math.nan),
        ("moe", "amax_floor", 1e-30),
        # In C, 0 stands for the default. In Python it must not silently do so.
        ("moe", "scale", 0),
    ],
    product_weights=WEIGHTS,
    any_last_stride=("x_scales", "gate_up_scales", "down_scales", *BIASES),
    free_axes=[("expert_map", 0)],
    aligned={"moe-16-bit": ("x", "shared", "gate_up_weight", "down_weight", "out")},
    overlaps=[("moe", "out", "x"), ("moe", "out", "down_weight"), ("moe-16-bit", "out", "shared")],
)
