"""What the shared tests know of mtp_project."""

from functools import partial

import torch

import onepass
from specs.mtp_norm import compare_mtp_norm, draw_mtp_call, mtp_domain, with_positions
from support.agreement import assert_within
from support.backends import on_cpu
from support.call import Call
from support.compare import FLOAT32_ERROR, assert_same_bits
from support.draw import MULTIPROCESSORS, Case
from support.norm import MAX_FUSED_TOKENS, check_project, project_call
from support.refusals import altered
from support.spec import Spec
from support.tensors import BF16, FP16, poisoned

# Samples and variants


def _mtp_project(**options):
    return with_positions(project_call(BF16, (5, 256, 264), **options))


# Random calls


def _compare_project(call, run):
    """The products may also differ by what the two backends' norms do."""
    args = {name: arg for name, arg in call.args.items() if name != "weight"}
    *leading, width = call["hidden"].shape
    args["out"] = poisoned(*leading, 2 * width, dtype=call["out"].dtype)
    x, cpu_x = compare_mtp_norm(Call(onepass.mtp_norm, args, updates=call.updates), run)

    actual, expected = run(call), on_cpu(call)
    for name, half in zip(call.updates, x.chunk(2, -1), strict=False):
        assert_same_bits(actual[name], half, name)
    errors = (x.float() - cpu_x.float()).abs() + FLOAT32_ERROR * cpu_x.float().abs()
    assert_within(actual["out"], expected["out"], errors @ call["weight"].float().abs().T, "out")


def _draw_case(draw):
    def shape():
        tokens, width = draw.size(MAX_FUSED_TOKENS, least=0), draw.size(4096, step=8)
        # From each of these on, a tile has half as many splits, or shares a multiprocessor.
        edges = (128 * (MULTIPROCESSORS // splits) for splits in (8, 4, 2, 1))
        columns = draw.size(18000, *edges, step=8)
        cost = width * columns * (0.08 + tokens * 0.001) + tokens * (0.3 * width + 0.1 * columns)
        return cost, (*draw.axes(tokens), width, columns)

    shape = draw.affordable(shape)
    call = draw_mtp_call(draw, project_call, shape, shape[:-2])
    call = draw.spaced(call, ("weight", "out"), alignment=16, axes=())
    return Case(call, check_project, _compare_project)


SPEC = Spec(
    samples={
        "mtp_project": _mtp_project,
        "mtp_project-write_back": lambda: _mtp_project(write_back=True),
    },
    check=check_project,
    empty={"mtp_project": lambda: project_call(BF16, (0, 128, 8), write_back=True)},
    generator=_draw_case,
    share=2,
    other_instances={
        **{f"mtp_project-{n}": partial(project_call, FP16, (n, 256, 136)) for n in (9, 17, 64)}
    },
    own_inputs=("embeddings", "hidden"),
    domain=mtp_domain,
    bad_options=[("mtp_project", "eps", -1)],
    unallocatable=[
        (
            lambda: altered(project_call(BF16, (2, 8, 8)), "weight", torch.sum).run_allocating(),
            ("mtp_project", "weight", "2 axes", []),
        ),
    ],
    product_weights=("weight",),
    aligned={"mtp_project": ("weight", "out")},
    overlaps=[
        ("mtp_project", "out", "hidden"),
        ("mtp_project", "out", "weight"),
        ("mtp_project-write_back", "hidden", "weight"),
    ],
)
