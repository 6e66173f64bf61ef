"""Compares the stages whose two sides cannot simply run in turn: `router` and `mla`."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, cast
from unittest.mock import patch

from torch import Tensor

from onepass.bench.engines.both_ways import Comparison, Tally, row_distances
from onepass.bench.engines.routes import RouteComparison, Routes
from onepass.engines.sglang.glm.mla import SparseLayer, present_backend
from onepass.engines.sglang.glm.sparse import in_16_bits
from onepass.engines.sglang.router import Router
from onepass.engines.stage import PADDING_SLOT, Hook


class RouterComparison(RouteComparison):
    """Finds the routes and the logits in the engine's results."""

    def _compare_results(self, hook: Hook, ours: Any, theirs: Any) -> None:
        if isinstance(hook.replacement, Router):  # A gate's hook only steers the engine.
            own, other = (Routes(each.topk_ids, each.topk_weights) for each in (ours, theirs))
            self.judge(own, other, theirs.router_logits, hook.replacement.formula)


class SparseLayerComparison(Comparison):
    """Judges a sparse layer in three parts, each of which starts from the same bits on both sides.

    The engine makes its own latents and lists, which are compared with ours, but goes on with ours.
    Otherwise a latent's last bit would move later codes by a step of e4m3, and a near-tie in the
    top-k would move a head by several percent. The heads are compared before the output projection,
    which is the same call on both sides, and whose quantisation would magnify any difference too.
    """

    def __init__(self, tokens: Tensor) -> None:
        super().__init__(tokens)
        self._tallies |= {subject: Tally(tokens.device) for subject in ("latents", "lists")}
        self._ours: dict[str, Tensor] = {}
        self._theirs: dict[str, Tensor] = {}
        self._counts = tokens > 0  # Which rows of the present call are real.
        self._backend: Any = None

    def _run_ours(self, hook: Hook, call: Callable[[], Any]) -> Any:
        layer = cast("SparseLayer", hook.replacement)
        attend, compress = layer.attend, layer.compress

        def watch_latents(x: Tensor, indexer: Any) -> tuple[Tensor, ...]:
            results = compress(x, indexer)()
            self._ours["latents"] = results[0]
            return results

        def watch(x: Tensor, batch: Any, given: Tensor | None) -> tuple[Tensor, Tensor]:
            heads, lists = attend(x, batch, given)
            self._ours |= {"results": heads, "lists": lists}
            # A draft's graph may hold a finished request's row, which is then padding too.
            self._counts = self._is_real(x) & (batch.out_cache_loc != PADDING_SLOT)
            self._backend = present_backend(batch)
            if not layer.module.should_run_indexer(given):
                self._theirs["lists"] = cast("Tensor", given)
            return heads, lists

        with (
            patch.object(layer, "attend", watch),
            patch.object(layer, "compress", lambda *args: partial(watch_latents, *args)),
        ):
            return call()

    def _run_theirs(self, hook: Hook, call: Callable[[], Any]) -> Any:
        from sglang.srt.layers.layer_boundary.adapters.attention import get_attn_tp_context

        # The engine has bound `prepare_qkv_latent` long before. Its layer asks this context for it.
        module, context, backend = hook.owner, get_attn_tp_context(), self._backend
        # Where the `sparse` stage is compared too, it already gives TileLang widened rows.
        tilelang = vars(backend).get("_forward_tilelang", partial(in_16_bits, backend))

        def watch_heads(_projection: object, inputs: tuple[Tensor, ...]) -> None:
            self._theirs["results"] = inputs[0]

        with (
            self._exchanging("latents", context, "fetch_qkv_latent"),
            self._exchanging("lists", module, "run_mla_indexer"),
            patch.object(backend, "_forward_tilelang", tilelang),
            module.o_proj.register_forward_pre_hook(watch_heads),
        ):
            return call()

    def _exchanging(self, subject: str, owner: object, method: str) -> AbstractContextManager[Any]:
        """Keep what the method returns, and give its caller a copy of ours, which it may change."""
        stock = getattr(owner, method)

        def exchange(*args: Any, **kwargs: Any) -> Tensor:
            self._theirs[subject] = stock(*args, **kwargs)
            return self._ours[subject].clone()

        return patch.object(owner, method, exchange)

    def _compare_results(self, _hook: Hook, _ours: Any, _theirs: Any) -> None:
        ours, theirs, self._ours, self._theirs = self._ours, self._theirs, {}, {}
        for subject in ("latents", "lists", "results"):
            if subject not in theirs:
                raise RuntimeError(f"mla: the engine's layer bypassed the hook for its {subject}")
            self._tallies[subject].add(row_distances(ours[subject], theirs[subject]), self._counts)
