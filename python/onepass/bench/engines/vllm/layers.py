"""Compares the stages of a sparse layer: `sparse`, `indexer` and `mla`.

A draft model's first pass also has rows for the rejected drafts. The engine leaves their positions
stale, lists the wrong keys for them, and never uses their results. So those rows do not count.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, cast
from unittest.mock import patch

import torch
from torch import Tensor

from onepass.bench.engines.both_ways import Comparison, Tally, row_distances
from onepass.engines.stage import Hook
from onepass.engines.vllm.glm import sparse
from onepass.engines.vllm.glm.indexer import Indexer
from onepass.engines.vllm.glm.mla import SparseLayer
from onepass.engines.vllm.step import step_metadata


class _ChosenRows(Comparison):
    """A subclass says at each call which rows count."""

    _chosen: Tensor

    def _is_real(self, rows: Tensor) -> Tensor:
        return self._chosen[: len(rows)] & (self._tokens > 0)


class AttentionComparison(_ChosenRows):
    """The backend gets no positions, so in such a pass only the first row is known to count."""

    def _run_ours(self, _hook: Hook, call: Callable[[], Any]) -> Any:
        _q, _cache, batch, attention = _arguments(call)
        self._chosen = batch.slot_mapping >= 0
        if attention.is_draft_layer and batch.max_query_len > 1:
            self._chosen[1:] = False
        return call()


class IndexerComparison(_ChosenRows):
    """Keeps the two sides' lists apart, since both write them to the engine's one buffer.

    The attention goes on with the engine's. Storing a step's keys twice changes nothing.
    """

    def _run_ours(self, hook: Hook, call: Callable[[], Any]) -> Any:
        _x, _low_rank, positions, _rotary = _arguments(call)
        self._chosen = _has_own_position(cast("Indexer", hook.replacement).attention, positions)
        return call()[: len(positions)].clone()

    def _run_theirs(self, _hook: Hook, call: Callable[[], Any]) -> Any:
        return call()[: len(self._chosen)]


class SparseLayerComparison(_ChosenRows):
    """Judges a sparse layer by what it stores of each token, by its lists and by its heads.

    A near-tie in the top-k would move a head by several percent, so our heads are made once more,
    from the engine's lists. They are compared before the output projection, which is the same call
    on both sides.
    """

    def __init__(self, tokens: Tensor) -> None:
        super().__init__(tokens)
        self._tallies |= {each: Tally(tokens.device) for each in ("latents", "keys", "lists")}
        self._ours: dict[str, Tensor] = {}
        self._theirs: dict[str, Tensor] = {}

    def _run_ours(self, hook: Hook, call: Callable[[], Any]) -> Any:
        layer, attention = cast("SparseLayer", hook.replacement), hook.owner.mla_attn
        positions, _x = _arguments(call)
        self._chosen, attend = _has_own_position(attention, positions), layer.attend

        def watch(q: Tensor, rows: Tensor) -> Tensor:
            self._ours = {"queries": q, "lists": rows, **_stored(hook.owner)}
            return attend(q, rows)

        with patch.object(layer, "attend", watch):
            return call()

    def _run_theirs(self, hook: Hook, call: Callable[[], Any]) -> Any:
        attention = hook.owner.mla_attn
        batch = _metadata(attention.layer_name)

        def watch(_projection: object, inputs: tuple[Tensor, ...]) -> None:
            rows, _ = sparse.listed_rows(attention, batch, len(inputs[0]))
            self._theirs = {"results": inputs[0], "lists": rows, **_stored(hook.owner)}

        with hook.owner.o_proj.register_forward_pre_hook(watch):
            return call()

    def _compare_results(self, hook: Hook, _ours: Any, _theirs: Any) -> None:
        ours, theirs, self._ours, self._theirs = self._ours, self._theirs, {}, {}
        layer = cast("SparseLayer", hook.replacement)
        ours["results"] = layer.attend(ours["queries"], theirs["lists"])
        for subject, other in theirs.items():
            self._tallies[subject].add(row_distances(ours[subject], other), self._is_real(other))


def _arguments(call: Callable[[], Any]) -> tuple[Any, ...]:
    return cast("partial[Any]", call).args


def _metadata(name: str) -> Any:
    return cast("dict[str, Any]", step_metadata())[name]


def _slots(attention: Any) -> Tensor:
    """Unlike the metadata's, these have a graph's padding and one address for every replay."""
    from vllm.forward_context import get_forward_context

    slots: Tensor = get_forward_context().slot_mapping[attention.layer_name]
    return slots


def _has_own_position(attention: Any, positions: Tensor) -> Tensor:
    """Return which tokens have a slot, and a position that agrees with it."""
    slots, page_size = _slots(attention)[: len(positions)], attention.kv_cache.shape[1]
    agrees: Tensor = slots % page_size == positions % page_size
    return agrees & (slots >= 0)


def _stored(layer: Any) -> dict[str, Tensor]:
    """Return the present tokens' latents, and their keys and gates in the indexer's tail."""
    attention, tails = layer.mla_attn, layer.indexer.tail_cache
    latents = _rows(attention.kv_cache, _slots(attention))
    if sparse.row_format(attention) is not None:
        latents = latents.view(torch.float8_e4m3fn)
    if layer.skip_topk:
        return {"latents": latents}
    places = _metadata(tails.prefix).slot_mapping
    return {"latents": latents, "keys": _rows(tails.kv_cache.transpose(1, 2), places)}


def _rows(pages: Tensor, slots: Tensor) -> Tensor:
    """Padding gets the first row."""
    slots = slots.clamp(min=0)
    return pages[slots // pages.shape[1], slots % pages.shape[1]]
