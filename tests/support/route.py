"""Calls of route, and a float64 judge of their logits, ids and weights.

The judge takes the scores from the call's own logits, and gives each an interval for float32's
error. Experts whose intervals overlap may come in either order, unless their inputs are equal.
"""

import dataclasses
import math

import torch
import torch.nn.functional as F

import onepass
from support.call import Call
from support.compare import FLOAT32_ERROR, assert_equal, assert_rounded, assert_same_bits
from support.tensors import guarded, poisoned

_SUM_ERROR = 2.0**-18  # Of the sum of a logit's terms' magnitudes.
_SCORE_ERROR = 2.0**-17
_ADDITION_ERROR = 2.0**-22


def with_logits(call):
    """Return a call that also writes its logits."""
    logits = poisoned(len(call["x"]), len(call["weight"]), dtype=torch.float32)
    return dataclasses.replace(call, updates=("logits",)).replace(logits=logits)


def route_call(dtype, shape, k, *, weight_type=None, biases=(), **options):
    """Return a call for ``shape = (T, H, E)``. ``biases`` names those to make."""
    tokens, hidden, experts = shape
    routes = k + (options.get("shared_weight") is not None)
    weight = 1.5 / math.sqrt(hidden) * torch.randn(experts, hidden)
    args = {
        "x": guarded(torch.randn(tokens, hidden).to(dtype)),
        "weight": guarded(weight.to(weight_type or dtype)),
        "k": k,
        "weights": poisoned(tokens, routes, dtype=torch.float32),
        "ids": poisoned(tokens, routes, dtype=torch.int32),
    }
    args |= {name: guarded(torch.randn(experts) / 8) for name in biases}
    return Call(onepass.route, args | options, outputs=("weights", "ids"))


def call_with_logits(logits, k, tokens, **options):
    """Return a call whose tokens have these rows of bfloat16 logits in turn, of up to 8."""
    weight = F.pad(logits.T, (0, 8 - len(logits))).bfloat16()
    call = route_call(torch.bfloat16, (tokens, 8, len(weight)), k, **options)
    call["x"].copy_(F.one_hot(torch.arange(tokens) % len(logits), 8))
    return call.replace(weight=guarded(weight.contiguous()))


def hash_table(tokens, k, experts, vocabulary=50):
    """Return the arguments of hash routing."""
    table = torch.rand(vocabulary, experts).argsort()[:, :k].contiguous()
    return {"table": guarded(table), "token_ids": guarded(torch.randint(vocabulary, (tokens,)))}


def _vector(call, name):
    return torch.zeros(len(call["weight"])).double() if call.get(name) is None else call[name]


def _assert_logits(call, logits):
    x, weight, bias = call["x"].double(), call["weight"].double(), _vector(call, "logit_bias")
    slack = _SUM_ERROR * (x.abs() @ weight.abs().T + bias.abs()).nan_to_num(0, 0, 0)
    if call.get("round_logits"):
        rounded = logits.to(call["x"].dtype)
        assert_equal(logits, rounded, "rounded logits")
        logits = rounded
    assert_rounded(logits, x @ weight.T + bias, slack, "logits")


def _score_bound(call, logits, sign):
    def moved(values):
        return values * (1 + sign * _SCORE_ERROR)

    def rounded(values):
        return values.to(call["x"].dtype).double() if call.get("round_logits") else values

    score = call.get("score", "sigmoid")
    if score == "sqrt_softplus":
        return rounded(moved(rounded(moved(F.softplus(logits))).sqrt()))
    return moved(logits.sigmoid() if score == "sigmoid" else logits.softmax(-1))


def _merit_bound(scores, bias, sign):
    merits = scores + bias + sign * _ADDITION_ERROR * (scores + bias.abs())
    return merits.nan_to_num(-math.inf)


def _kept_groups(call, low, high):
    """Return for each expert whether its group is surely kept, and whether it may be."""
    groups = call.get("groups", 1)
    kept = call.get("top_groups") or groups
    if kept == groups:
        return (torch.ones_like(low, dtype=torch.bool),) * 2
    low, high = (each.unflatten(1, (groups, -1)).topk(2).values for each in (low, high))
    is_earlier = torch.arange(groups)[:, None] < torch.arange(groups)
    beats = low.sum(-1)[:, :, None] > high.sum(-1)[:, None]
    beats |= (low[:, :, None] == low[:, None]).all(-1) & is_earlier
    masks = (beats.sum(2) >= groups - kept, beats.sum(1) < kept)
    return (mask.repeat_interleave(len(call["weight"]) // groups, 1) for mask in masks)


def _assert_ranked(call, logits, scores, ids):
    """Require that every expert which surely beats a route has an earlier slot."""
    (_, experts), k, bias = logits.shape, call["k"], _vector(call, "bias").double()
    assert ((ids >= 0) & (ids < experts)).all(), "an id is no expert"
    assert (ids.sort().values.diff() > 0).all(), "a token repeats an expert"
    low, high = _merit_bound(scores[0], bias, -1), _merit_bound(scores[1], bias, 1)
    is_kept, may_be_kept = _kept_groups(call, low, high)
    low, high = low.where(is_kept, -math.inf), high.where(may_be_kept, -math.inf)

    def of_routes(values):
        return values.gather(1, ids)[..., None]

    is_equal = (logits[:, None] == of_routes(logits)) & (bias == bias[ids, None]) & is_kept[:, None]
    is_equal |= of_routes(high) == -math.inf
    beats = (low[:, None] > of_routes(high)) | is_equal & (torch.arange(experts) < ids[..., None])
    slots = torch.full(logits.shape, k).scatter_(1, ids, torch.arange(k).expand_as(ids))
    wrong = (beats & (slots[:, None] > torch.arange(k)[:, None])).nonzero()
    assert not len(wrong), f"[token, slot, an expert that ranks before it]: {wrong[0].tolist()}"


def _listed_ids(call):
    table, rows = F.pad(call["table"].long(), (0, 0, 0, 1), value=-1), call["token_ids"].long()
    ids = table[rows.where((rows >= 0) & (rows < len(table)), -1)]
    return ids.where((ids >= 0) & (ids < len(call["weight"])), -1)


def _assert_weights(call, scores, ids, weights):
    low, high = (each.gather(1, ids.clamp(min=0)).where(ids >= 0, 0) for each in scores)
    if call.get("normalize", True):
        low, high = (a / (b.sum(1, keepdim=True) + 1e-20) for a, b in ((low, high), (high, low)))
    scale = call.get("scale", 1)
    slack = abs(scale) * ((high - low) / 2 + FLOAT32_ERROR * high)
    expected = (scale * (low + high) / 2).where(ids >= 0, 0)
    assert_rounded(weights, expected, slack.where(ids >= 0, 0), "weights")


def judge_route(call, logits):
    """Judge a call that has run, whose logits these are."""
    k, count = call["k"], call.get("token_count")
    real = len(logits) if count is None else max(int(count), 0)
    assert_equal(call["ids"][real:], -1, "the padding's ids")
    assert_equal(call["weights"][real:], 0, "the padding's weights")
    if (shared_weight := call.get("shared_weight")) is not None:
        assert_equal(call["ids"][:real, k], len(call["weight"]), "the shared expert's id")
        assert_equal(call["weights"][:real, k], torch.tensor(shared_weight), "its weight")

    _assert_logits(call, logits)
    logits, ids = logits[:real].double(), call["ids"][:real, :k].long()
    scores = [_score_bound(call, logits, sign) for sign in (-1, 1)]
    if call.get("table") is None:
        _assert_ranked(call, logits, scores, ids)
    else:
        assert_equal(ids, _listed_ids(call)[:real], "ids")
    _assert_weights(call, scores, ids, call["weights"][:real, :k])


def check_route(call):
    """Run a call and judge it. Asking for the logits must change no other result."""
    told = call if call.updates else with_logits(call.clone())
    told.run_guarded()
    if told is not call:
        call.run_guarded()
        for name in call.outputs:
            assert_same_bits(call[name], told[name], name)
    judge_route(call, told["logits"])
