"""Compares the stages whose two sides cannot simply run in turn: `linear` and `mla`."""

from collections.abc import Callable
from typing import Any, cast
from unittest.mock import patch

from torch import Tensor

from onepass.bench.sglang.both_ways import Comparison, Tally, row_distances
from onepass.engines.sglang.glm.mla import SparseLayer
from onepass.engines.sglang.stage import PADDING_SLOT, Hook


class ProductComparison(Comparison):
    """Keeps the two sides apart where the engine has offered both the same buffer."""

    def _run_ours(self, _hook: Hook, call: Callable[[], Any]) -> Any:
        return call().clone()

    def _compare_results(self, _hook: Hook, ours: Any, theirs: Any) -> None:
        # A draft's graph may hold a finished request's row, which is then padding too.
        is_real = self._is_real(theirs) & theirs.isfinite().all(1)
        self._tallies["results"].add(row_distances(ours, theirs), is_real)


class SparseLayerComparison(Comparison):
    """Judges a sparse layer's lists by the engine's, and its heads over the same lists.

    A near-tie may turn the top-k either way, and one other pool of keys moves a head by several
    percent. So the engine makes its own lists, but attends over ours. The heads are compared before
    the output projection, which is the same call on both sides, and whose quantisation would
    magnify any difference several times.
    """

    def __init__(self, tokens: Tensor) -> None:
        super().__init__(tokens)
        self._tallies["lists"] = Tally(tokens.device)
        self._ours: dict[str, Tensor] = {}
        self._theirs: dict[str, Tensor] = {}
        self._counts = tokens > 0  # Which rows of the present call are real.

    def _run_ours(self, hook: Hook, call: Callable[[], Any]) -> Any:
        layer = cast("SparseLayer", hook.replacement)
        attend = layer.attend

        def watch(x: Tensor, batch: Any, given: Tensor | None) -> tuple[Tensor, Tensor]:
            heads, lists = attend(x, batch, given)
            self._ours = {"results": heads, "lists": lists}
            # A draft's graph may hold a finished request's row, which is then padding too.
            self._counts = self._is_real(x) & (batch.out_cache_loc != PADDING_SLOT)
            self._theirs = {} if given is None else {"lists": given}
            return heads, lists

        with patch.object(layer, "attend", watch):
            return call()

    def _run_theirs(self, hook: Hook, call: Callable[[], Any]) -> Any:
        module = hook.owner
        select = module.run_mla_indexer

        def exchange_lists(*args: Any, **kwargs: Any) -> Tensor:
            self._theirs["lists"] = select(*args, **kwargs)
            return self._ours["lists"]

        def watch_heads(_projection: object, inputs: tuple[Tensor, ...]) -> None:
            self._theirs["results"] = inputs[0]

        with (
            patch.object(module, "run_mla_indexer", exchange_lists),
            module.o_proj.register_forward_pre_hook(watch_heads),
        ):
            return call()

    def _compare_results(self, _hook: Hook, _ours: Any, _theirs: Any) -> None:
        for subject, own in self._ours.items():
            distances = row_distances(own, self._theirs[subject])
            self._tallies[subject].add(distances, self._counts)
        self._ours, self._theirs = {}, {}
