"""What the shared tests know of route."""

import math

import torch

import onepass
from support.draw import Case, given
from support.route import check_route, hash_table, judge_route, route_call, with_logits
from support.spec import Incomplete, Padding, Spec
from support.tensors import BF16, FP16, INT32_MAX, guarded

MOST_FEW_TOKENS = 256
"""More tokens take the kernel for many, unless the weights are float32."""

_BIASES = ("bias", "logit_bias")


def _sample(shape, k, *, dtype=BF16, **options):
    count = guarded(torch.randint(shape[0] // 2, shape[0], (1,), dtype=torch.int32))
    return route_call(dtype, shape, k, token_count=count, scale=2.5, **options)


def _grouped_sample(shape, **options):
    return _sample(shape, 4, biases=_BIASES, groups=4, top_groups=2, shared_weight=0.4, **options)


def _hash_sample():
    options = {"score": "sqrt_softplus", "round_logits": True, **hash_table(11, 3, 24)}
    return with_logits(_sample((11, 72, 24), 3, **options))


def small_route(hidden=16, experts=8, k=2, **options):
    return route_call(BF16, (2, hidden, experts), k, **options)


# Random calls


def _compare(call, run):
    """Near a tie the backends may choose differently, so this judges one by its own logits."""
    ran = run(call)
    judge_route(ran, (ran if call.updates else run(with_logits(call)))["logits"])


def _draw_choice(draw, tokens, experts, k):
    """Return the options of hash routing, or of ranking."""
    if draw.chance(0.2):
        options = hash_table(tokens, k, experts, vocabulary := draw.size(300))
        draw.spoil_(options["table"], -1, experts, INT32_MAX)
        draw.spoil_(options["token_ids"], -1, vocabulary, INT32_MAX)
        return options | {"biases": draw.pick((), _BIASES[1:])}
    options = {"biases": [name for name in _BIASES if draw.chance()]}
    divisors = [count for count in range(2, min(33, experts)) if experts % count == 0]
    if divisors and draw.chance():
        groups = draw.choice(divisors)
        kept = draw.randint(-(-k * groups // experts), groups)
        options |= {"groups": groups, "top_groups": kept}
    return options


def _draw_case(draw):
    def sizes():
        tokens = draw.size(5000, MOST_FEW_TOKENS, 2048, least=0)
        hidden, experts = draw.size(9000, 4096, step=8), draw.size(1024, 288, 576)
        k = draw.size(min(experts, 32))
        cost = experts * (0.02 * hidden + tokens * (0.001 * hidden + 0.02 * k + 0.5))
        return cost + 0.03 * tokens * hidden, (tokens, hidden, experts, k)

    tokens, hidden, experts, k = draw.affordable(sizes)
    dtype = draw.dtype()
    options = _draw_choice(draw, tokens, experts, k) | given(
        score=draw.pick("sigmoid", "softmax", "sqrt_softplus"),
        normalize=draw.chance(0.7),
        round_logits=draw.chance(),
        scale=draw.sometimes(2.5, -0.5),
        shared_weight=draw.sometimes(1.0, 0.4),
        token_count=draw.sometimes(torch.randint(tokens // 2 + 1, tokens + 3, (1,))),
        weight_type=draw.sometimes(torch.float32),
    )
    call = route_call(dtype, (tokens, hidden, experts), k, **options)
    call = call.replace(**{name: call[name].to(draw.real(dtype)) for name in options["biases"]})
    if draw.chance(0.2):  # Many experts are equal.
        call["weight"].copy_(call["weight"][torch.randint(draw.size(experts), (experts,))])
    if tokens > 1 and draw.chance(0.2):
        call["x"][draw.randrange(1, tokens), draw.randrange(hidden)] = math.nan
    call = with_logits(call) if draw.chance() else call
    call = draw.index_types(call, "table", "token_ids", "token_count")
    call = draw.spaced(call, ("x", "weight"), alignment=16)
    return Case(draw.spaced(call, ("table", "weights", "ids", "logits")), check_route, _compare)


SPEC = Spec(
    samples={
        "route": lambda: _grouped_sample((19, 1040, 40)),
        "route-hash": _hash_sample,
        "route-many": lambda: _sample((270, 136, 40), 5, score="softmax"),
        "route-long": lambda: _grouped_sample((300, 1024, 576)),
    },
    check=check_route,
    empty={"route": lambda: route_call(BF16, (0, 8, 4), 2)},
    generator=_draw_case,
    share=2,
    other_instances={
        "route-float16": lambda: _sample((9, 72, 20), 2, dtype=FP16),
        "route-float32-weight": lambda: _sample((9, 72, 20), 2, weight_type=torch.float32),
        "route-many-256": lambda: _sample((260, 64, 300), 8, dtype=FP16),
        "route-tiles": lambda: _sample((70, 520, 40), 3),
        "route-many-288": lambda: _sample((260, 128, 288), 8),
    },
    own_inputs=("x", "token_ids"),
    padding=Padding(["token_count"], {"weights": 0, "ids": -1}),
    never_idle=("route-hash",),
    domain=lambda _call, _argument: None,
    bad_options=[
        ("route", "k", 0),
        ("route", "k", 41),
        ("route", "score", "tanh"),
        ("route", "groups", 3),
        ("route", "groups", 40),
        ("route", "top_groups", 5),
        ("route", "scale", math.nan),
        ("route", "shared_weight", math.inf),
        # In C, 0 stands for the default. In Python it must not silently do so.
        ("route", "groups", 0),
        ("route", "top_groups", 0),
        ("route", "scale", 0),
        ("route", "shared_weight", 0),
    ],
    incomplete=[
        Incomplete("route-hash", ("table",), "table", "token_ids is given", "none"),
        Incomplete("route-hash", ("token_ids",), "token_ids", "table is given", "none"),
    ],
    unallocatable=[
        (lambda: onepass.route(torch.ones(8), torch.ones(4, 8), 2), ("route", "x", "2 axes", [8]))
    ],
    product_weights=("weight",),
    free_axes=[("table", 0), ("weight", 0)],
    aligned={"route": ("x", "weight")},
    overlaps=[("route", "weights", "x"), ("route-hash", "logits", "weight")],
)
