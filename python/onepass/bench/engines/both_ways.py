"""Runs a stage both ways on the same inputs, and keeps the distance of its worst row.

The figures are gathered on the device, so this also works inside the engine's graphs.
"""

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor
from typing_extensions import override

from onepass.engines.stage import Hook, install

# Whether the present call is part of the engine's side of another stage's comparison.
_IS_ENGINES_SIDE = ContextVar("is_engines_side", default=False)


class Distance(TypedDict):
    """The greatest and the mean relative L2 distance among so many rows."""

    worst: float
    mean: float
    rows: int


class Tally:
    """The worst distance so far, their sum, and the number of rows that have counted."""

    def __init__(self, device: torch.device) -> None:
        self._worst = torch.zeros((), device=device)
        self._sum = torch.zeros((), device=device)
        self._rows = torch.zeros((), device=device, dtype=torch.int64)

    def add(self, distances: Tensor, counts: Tensor) -> None:
        """Take in the rows for which ``counts`` is true."""
        counted = distances.where(counts, 0)
        torch.maximum(self._worst, counted.max(), out=self._worst)
        self._sum += counted.sum()
        self._rows += counts.sum()

    def take(self) -> Distance:
        """Return the figures, and start anew."""
        rows = int(self._rows)
        distance = Distance(
            worst=self._worst.item(), mean=self._sum.item() / max(rows, 1), rows=rows
        )
        for figure in (self._worst, self._sum, self._rows):
            figure.zero_()
        return distance


class Comparison:
    """The distance of one stage's results, and of any pools, from the engine's own."""

    def __init__(self, tokens: Tensor) -> None:
        """``tokens`` counts the real rows of the present batch, and is 0 during a warm-up."""
        self._tokens = tokens
        self._tallies = {"results": Tally(tokens.device)}

    def install(self, hook: Hook) -> None:
        """Make the method run both ways. The model goes on with onepass's results.

        Within the engine's side of a larger stage it goes on with the engine's, so that this side
        stays the engine's own, and the smaller stage is still compared.
        """
        stock = getattr(hook.owner, hook.method)
        reference = hook.reference or stock
        if hook.pools:
            self._tallies.setdefault("pools", Tally(self._tokens.device))

        def both_ways(*args: Any, **kwargs: Any) -> Any:
            if hook.serves and not hook.serves(*args, **kwargs):
                return stock(*args, **kwargs)
            pools = hook.pools(*args, **kwargs) if hook.pools else []
            before = [pool.clone() for pool in pools]
            ours = self._run_ours(hook, partial(hook.replacement, *args, **kwargs))
            our_pools = _exchange(pools, before)
            is_inner, token = _IS_ENGINES_SIDE.get(), _IS_ENGINES_SIDE.set(True)
            try:
                theirs = self._run_theirs(hook, partial(reference, *args, **kwargs))
            finally:
                _IS_ENGINES_SIDE.reset(token)
            their_pools = pools if is_inner else _exchange(pools, our_pools)
            self._compare_results(hook, ours, theirs)
            contents: list[Sequence[Tensor]] = [our_pools, their_pools, before]
            if hook.meaning:
                contents = [hook.meaning(each, *args, **kwargs) for each in contents]
            self._compare_pools(*contents)
            return theirs if is_inner else ours

        setattr(hook.owner, hook.method, both_ways)

    def take(self) -> dict[str, Distance]:
        """Return the figures since the last call."""
        return {subject: tally.take() for subject, tally in self._tallies.items()}

    def _run_ours(self, _hook: Hook, call: Callable[[], Any]) -> Any:
        return call()

    def _run_theirs(self, _hook: Hook, call: Callable[[], Any]) -> Any:
        return call()

    def _is_real(self, rows: Tensor) -> Tensor:
        return torch.arange(len(rows), device=self._tokens.device) < self._tokens

    def _compare_results(self, _hook: Hook, ours: Any, theirs: Any) -> None:
        if not (results := _tensors(ours)):  # The hook only steers the engine.
            return
        is_real = self._is_real(results[0])
        for own, other in zip(results, _tensors(theirs), strict=True):
            self._tallies["results"].add(row_distances(own, other), is_real)

    def _compare_pools(
        self, ours: Sequence[Tensor], theirs: Sequence[Tensor], before: Sequence[Tensor]
    ) -> None:
        for own, other, old in zip(ours, theirs, before, strict=True):
            is_written = (_bits(own) != _bits(old)) | (_bits(other) != _bits(old))
            self._tallies["pools"].add(
                row_distances(own, other), is_written.flatten(1).any(1) & (self._tokens > 0)
            )


class NoComparison(Comparison):
    """For a stage that computes nothing itself. It runs once, and only the logits show it."""

    @override
    def install(self, hook: Hook) -> None:
        install(hook)

    @override
    def take(self) -> dict[str, Distance]:
        return {}


class ProductComparison(Comparison):
    """Keeps the two sides apart where the engine has offered both the same buffer."""

    @override
    def _run_ours(self, _hook: Hook, call: Callable[[], Any]) -> Any:
        return call().clone()

    @override
    def _compare_results(self, _hook: Hook, ours: Any, theirs: Any) -> None:
        # A draft's graph may hold a finished request's row, which is then padding too.
        is_real = self._is_real(theirs) & theirs.isfinite().all(1)
        self._tallies["results"].add(row_distances(ours, theirs), is_real)


def row_distances(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return the relative L2 distance of each row, which is infinite for one that is not finite."""
    if not ours.is_floating_point():
        return _list_distances(ours, theirs)
    own, other = ours.flatten(1).float(), theirs.reshape(len(ours), -1).float()
    distances = (own - other).norm(dim=1) / other.norm(dim=1).clamp(min=1e-20)
    result: Tensor = distances.nan_to_num(math.inf, math.inf)
    return result


def _list_distances(ours: Tensor, theirs: Tensor) -> Tensor:
    """Return the share of each list's entries that the other lacks, whatever their order.

    An entry that one list repeats counts too, since attention would weigh its row twice.
    """

    def missing(entries: Tensor, others: Tensor) -> Tensor:
        ordered = others.sort(dim=1).values
        places = torch.searchsorted(ordered, entries).clamp(max=others.shape[1] - 1)
        return ((ordered.gather(1, places) != entries) & (entries != -1)).sum(1)

    own_length, length = (ours != -1).sum(1), (theirs != -1).sum(1)
    unmatched = torch.maximum(missing(ours, theirs), missing(theirs, ours))
    return torch.maximum(unmatched, (own_length - length).abs()) / length.clamp(min=1)


def _exchange(pools: Sequence[Tensor], contents: Sequence[Tensor]) -> list[Tensor]:
    """Fill the pools, and return what they held."""
    held = [pool.clone() for pool in pools]
    for pool, content in zip(pools, contents, strict=True):
        pool.copy_(content)
    return held


def _tensors(result: object) -> list[Tensor]:
    parts = result if isinstance(result, tuple) else (result,)
    return [part for part in parts if isinstance(part, Tensor)]


def _bits(pool: Tensor) -> Tensor:
    return pool.view(torch.int32 if pool.element_size() == 4 else torch.int16)
