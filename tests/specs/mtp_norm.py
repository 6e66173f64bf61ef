"""What the shared tests know of mtp_norm."""

import math

import torch

from specs.rms_norm import draw_options, draw_shape
from support.agreement import assert_rounded_alike
from support.backends import on_cpu
from support.compare import assert_same_bits
from support.draw import Case
from support.norm import check_mtp, mtp_call
from support.refusals import unaligned
from support.spec import Spec
from support.tensors import BF16, FP16

# Samples and variants


def with_positions(call):
    positions = torch.randperm(len(call["embeddings"])) // 2
    call["embeddings"][positions == 0] = math.nan
    return call.replace(positions=positions)


def _mtp_norm(**options):
    return with_positions(mtp_call(BF16, (5, 256), **options))


# Bad input


def mtp_domain(_call, argument):
    return {"positions": None}[argument]


# Random calls


def draw_mtp_call(draw, build, shape, leading):
    dtype = draw.dtype()
    options = {"with_final": draw.chance(), "write_back": draw.chance(0.3)}
    options["positions"] = draw.sometimes(torch.randint(3, leading))
    call = build(dtype, shape, **options, **draw_options(draw, dtype))
    return draw.index_types(draw.spaced(call, ("embeddings", "hidden")), "positions")


def compare_mtp_norm(call, run):
    actual, expected = run(call), on_cpu(call)
    halves = zip(actual["out"].chunk(2, -1), expected["out"].chunk(2, -1), strict=True)
    for name, (half, cpu_half) in zip(("embeddings", "hidden"), halves, strict=True):
        is_normed_twice = name == "hidden" and call["final_weight"] is not None
        assert_rounded_alike(half, cpu_half, f"normed {name}", roundings=1 + is_normed_twice)
        if name in call.updates:
            assert_same_bits(actual[name], half, name)
    return actual["out"], expected["out"]


def _draw_case(draw):
    shape = draw_shape(draw, 8, cost=0.2)
    call = draw_mtp_call(draw, mtp_call, shape, shape[:-1])
    return Case(draw.spaced(call, ["out"]), check_mtp, compare_mtp_norm)


SPEC = Spec(
    samples={
        "mtp_norm": _mtp_norm,
        "mtp_norm-write_back": lambda: _mtp_norm(write_back=True),
    },
    check=check_mtp,
    empty={"mtp_norm": lambda: mtp_call(BF16, (0, 128), write_back=True)},
    generator=_draw_case,
    share=1,
    other_instances={
        "mtp_norm-wide": lambda: mtp_call(FP16, (2, 4096)),
        "mtp_norm-unaligned": lambda: unaligned(mtp_call(BF16, (3, 2056)), "hidden"),
    },
    own_inputs=("embeddings", "hidden"),
    domain=mtp_domain,
    bad_options=[("mtp_norm", "eps", math.inf)],
    overlaps=[
        ("mtp_norm", "out", "hidden"),
        ("mtp_norm-write_back", "embeddings", "hidden"),
    ],
)
