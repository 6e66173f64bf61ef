"""Compares a router's choices with the engine's, which a near-tie may turn either way."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from onepass.bench.engines.both_ways import Comparison, Tally, row_distances

_SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "softmax": lambda logits: logits.softmax(1),
    "sqrt_softplus": lambda logits: functional.softplus(logits).sqrt(),
}


class Routes(NamedTuple):
    """Each token's experts, and their weights."""

    ids: Tensor
    weights: Tensor


class RouteComparison(Comparison):
    """Judges the ids by the engine's own logits, and the weights where the ids agree."""

    def __init__(self, tokens: Tensor) -> None:
        super().__init__(tokens)
        self._tallies = {subject: Tally(tokens.device) for subject in ("ids", "weights")}

    def judge(
        self, ours: Routes, theirs: Routes, logits: Tensor, formula: Mapping[str, Any]
    ) -> None:
        """Take in a call's routes, which a subclass finds. ``formula`` has `route`'s options."""
        logits = logits.float()
        scores = _SCORES[formula["score"]](logits)
        # A draft's graph may hold a finished request's row, which is then padding too.
        is_real = self._is_real(logits) & logits.isfinite().all(1)
        gaps = rank_gaps(ours.ids, theirs.ids, scores, formula.get("bias"))
        self._tallies["ids"].add(gaps, is_real)
        (own_ids, own), (other_ids, other) = _by_id(ours), _by_id(theirs)
        is_same = (own_ids == other_ids).all(1)
        self._tallies["weights"].add(row_distances(own, other), is_real & is_same)


def rank_gaps(ours: Tensor, theirs: Tensor, scores: Tensor, bias: Tensor | None) -> Tensor:
    """Return how far each token's two sets of experts rank apart, as a share of its best score.

    An absent route or a shared expert is infinitely far from any other. A near-tie between groups
    is not excused, since no model of the benchmark has groups.
    """
    ranks = scores if bias is None else scores + bias
    ranks = functional.pad(functional.pad(ranks, (1, 0), value=-math.inf), (0, 1), value=math.inf)
    own, other = (
        ranks.gather(1, ids.long().clamp(-1, scores.shape[1]) + 1).sort(dim=1).values
        for ids in (ours, theirs)
    )
    gaps = (own - other).abs().where(own != other, 0)
    return gaps.amax(1) / scores.amax(1).clamp(min=1e-20)


def _by_id(routes: Routes) -> tuple[Tensor, Tensor]:
    ids, order = routes.ids.sort(dim=1)
    return ids, routes.weights.gather(1, order)
