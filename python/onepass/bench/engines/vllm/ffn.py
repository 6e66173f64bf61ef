"""Compares `ffn`, which in vLLM also runs the shared experts."""

from typing import Any

from torch import Tensor
from typing_extensions import override

from onepass.bench.engines.both_ways import Comparison, Tally, row_distances
from onepass.engines.stage import Hook


class FeedForwardComparison(Comparison):
    """Counts the shared experts apart, so that their wider limit is not the dense layers' too."""

    def __init__(self, tokens: Tensor) -> None:
        super().__init__(tokens)
        self._tallies = {}  # A draft model has no dense layer.

    @override
    def install(self, hook: Hook) -> None:
        self._tallies.setdefault(_subject(hook), Tally(self._tokens.device))
        super().install(hook)

    @override
    def _compare_results(self, hook: Hook, ours: Any, theirs: Any) -> None:
        self._tallies[_subject(hook)].add(row_distances(ours, theirs), self._is_real(ours))


def _subject(hook: Hook) -> str:
    return "experts" if ".shared_experts." in hook.owner.down_proj.prefix else "results"
