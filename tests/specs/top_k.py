"""What the shared tests know of top_k."""

import math

import torch

import onepass
from support.agreement import compare_bits
from support.draw import MULTIPROCESSORS, Case
from support.spec import Domain, Padding, Spec
from support.tensors import BF16, FP16, ints
from support.top_k import check_top_k, top_k_call

SCORE_TYPES = (torch.float32, torch.float32, torch.float16, torch.bfloat16)

# A row's cluster doubles at the first of these, and a block's share of it is full at the last.
CLUSTER_EDGES = (2**14, 2**15, 2**16, 2**17)


# Samples and variants


def _top_k(rows, columns, k):
    starts, ends = torch.randint(columns // 4, (2, rows), dtype=torch.int32)
    return top_k_call(torch.randn(rows, columns), k, starts=starts, ends=columns - ends)


def _instance(dtype, repeats=1, columns=1001):
    scores = torch.randn(3 * repeats, columns).to(dtype)
    return top_k_call(scores, 33, ends=ints([columns, 7, 500] * repeats))


# Bad input


def _domain(call, argument):
    return dict.fromkeys(("starts", "ends"), Domain(0, call["scores"].shape[1]))[argument]


# Random calls


def _draw_scores(draw, shape):
    """Scores that tie, or differ only in their last bits, take every digit of the radix select."""
    scores = torch.randn(shape)
    kind = draw.pick("normal", "normal", "ties", "close", "wide", "sorted")
    if kind == "ties":
        scores = (scores * draw.pick(0, 1, 8)).round()
    elif kind == "close":
        scores = draw.pick(1, -3) + scores * draw.pick(1e-6, 1e-3)
    elif kind == "wide":
        scores *= (20 * torch.randn(shape)).exp()
    elif kind == "sorted":
        scores = torch.linspace(-1, 1, shape[1]) * scores[:, :1]
    if draw.chance(0.3):
        special = draw.pick(math.nan, math.inf, -math.inf, -0.0)
        scores[torch.rand(shape) < draw.pick(0.01, 0.9)] = special
    return scores.to(draw.choice(SCORE_TYPES))


def _draw_case(draw):
    def shape():
        rows = draw.pick(draw.size(9), draw.size(400, MULTIPROCESSORS, 2 * MULTIPROCESSORS))
        columns = draw.size(2_500_000, *CLUSTER_EDGES, least=0)
        return 0.08 * rows * (columns + 100), (rows, columns)

    rows, columns = draw.affordable(shape)
    ranges = {
        "starts": draw.sometimes(torch.randint(columns // 2 + 1, (rows,))),
        "ends": draw.sometimes(torch.randint(columns // 3, columns + 1, (rows,))),
    }
    scores, k = _draw_scores(draw, (rows, columns)), draw.size(columns + 2)
    call = draw.spaced(top_k_call(scores, k, **ranges), ("scores", "indices"))
    return Case(draw.index_types(call, *ranges), check_top_k, compare_bits)


SPEC = Spec(
    samples={
        "top_k": lambda: _top_k(5, 300, 20),
        "top_k-long": lambda: _top_k(2, 70_000, 512),
        "top_k-parts-long": lambda: _top_k(1, 300_000, 20),
        "top_k-many-rows-long": lambda: _top_k(2200, 2000, 20),
    },
    check=check_top_k,
    empty={
        "top_k-rows": lambda: top_k_call(torch.empty(0, 8), 4),
        "top_k-k": lambda: top_k_call(torch.ones(2, 8), 0),
    },
    generator=_draw_case,
    share=2,
    other_instances={
        "top_k-fp16": lambda: _instance(FP16),
        "top_k-bf16": lambda: _instance(BF16),
        "top_k-fp16-parts": lambda: _instance(FP16, columns=70_001),
        "top_k-bf16-parts": lambda: _instance(BF16, columns=70_001),
        "top_k-fp16-many-rows": lambda: _instance(FP16, 750),
        "top_k-bf16-many-rows": lambda: _instance(BF16, 750),
    },
    sanitized_long=("top_k-long", "top_k-parts-long", "top_k-many-rows-long"),
    own_inputs=("scores",),
    padding=Padding(["ends"], {"indices": -1}),
    domain=_domain,
    bad_elements=[
        (
            lambda: top_k_call(torch.ones(2, 8), 1, ends=ints([8, 9])),
            "top_k: ends[1]: expected 0 to 8, got 9",
        ),
    ],
    bad_options=[("top_k", "k", -1)],
    unallocatable=[(lambda: onepass.top_k(torch.ones(8), 2), ("top_k", "scores", "2 axes", [8]))],
    free_axes=[("scores", 1)],
    overlaps=[("top_k", "indices", "scores")],
)
