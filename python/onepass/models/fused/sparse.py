"""What the families with sparse attention share."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from onepass.models.adapter import FusedAttention
from onepass.models.caches.drafts import require_stock_rollback
from onepass.models.caches.sparse import Extent, SparseLayer, sparse_layer
from onepass.models.padding import Padding, has_read_mask, require_all
from onepass.models.step import Step, cache_of, step_of
from onepass.select import KEY_SIZE, MAX_POOL_SIZE, select_append, select_keys

_ROW_SIZES = (256, 512)
_MAX_INDEX_HEADS = 128


class Selection(NamedTuple):
    """Each token's rows of a cache ``[B, S, W]``, and how many they are ``[B, S]``."""

    rows: Tensor
    counts: Tensor


class FusedSparseAttention(FusedAttention):
    """Attention over listed rows of a :class:`SparseLayer`.

    Attributes:
        rotates_by_position: It rotates pooled keys by their distance from a request's first token,
            so the backbone's ``position_ids`` must count from there too.
    """

    op = "sparse_attention"
    needs_padding = True
    rotates_by_position: ClassVar[bool] = False

    def serves(self, cache: Any) -> bool:  # noqa: ARG002
        return True  # A mask would not help: `sparse_layer` refuses the caches that it cannot use.

    def admit(
        self, inputs: Tensor, cache: Any, padding: Padding | None, kwargs: dict[str, Any]
    ) -> None:
        if padding is None:
            raise ValueError(
                f"{self.op}: attention_mask: expected none, or [batch, all tokens]. Patched sparse "
                "attention is causal, needs all layers of the cache to have one length, and cannot "
                "find packed samples in position_ids while it is being compiled or captured"
            )
        layer = sparse_layer(cache, self.layer_idx)
        x = inputs
        if (device := layer.device_in_use()) not in (None, x.device):
            x, padding = tree_map_only(Tensor, lambda tensor: tensor.to(device), (x, padding))
        layer.require_same_padding(x, padding, has_waited=has_read_mask(kwargs))
        if self.rotates_by_position:
            _settle_positions(layer.locate(x, padding).positions.to(inputs.device), kwargs)

    def give_way(self, cache: Any, reason: str) -> None:
        if any(isinstance(layer, SparseLayer) for layer in getattr(cache, "layers", ())):
            raise RuntimeError(
                f"{self.op}: transformers' attention must run, but cannot continue from this "
                f"cache: {reason}"
            )
        require_stock_rollback(cache)
        super().give_way(cache, reason)

    def begin(
        self, x: Tensor, cache: Any, kwargs: Mapping[str, Any]
    ) -> tuple[Step, SparseLayer, Extent]:
        """Check a call, and count its tokens in the cache."""
        self.require_inference()
        step, layer = step_of(kwargs), sparse_layer(cache_of(kwargs, cache), self.layer_idx)
        return step, layer, layer.advance(x, step)


def _settle_positions(positions: Tensor, kwargs: dict[str, Any]) -> None:
    """Check the backbone's ``position_ids``, or fill them in."""
    if (given := kwargs.get("position_ids")) is None:
        kwargs["position_ids"] = positions.clamp(min=0)
        return
    require_all(
        (given.to(positions.device) == positions) | (positions < 0),
        "position_ids: patched sparse attention expects them to count from 0 over each row's or "
        "sample's visible tokens, as they do if left out",
        has_waited=has_read_mask(kwargs),
    )


def row_obstacle(size: int) -> str | None:
    """Return why ``sparse_attention`` cannot read rows of this size."""
    return None if size in _ROW_SIZES else f"its latent size is {size}, not one of {_ROW_SIZES}"


def indexer_obstacle(head_size: int, heads: int, pool_size: int) -> str | None:
    """Return why ``select_keys`` cannot do this indexer's work."""
    if head_size != KEY_SIZE:
        return f"its indexer's head size is {head_size}, not {KEY_SIZE}"
    if heads > _MAX_INDEX_HEADS:
        return f"its indexer has {heads} heads, above {_MAX_INDEX_HEADS}"
    if pool_size > MAX_POOL_SIZE:
        return f"its indexer's pools have {pool_size} tokens, above {MAX_POOL_SIZE}"
    return None


def page_starts(rows: Tensor) -> Tensor:
    """Return the index of each request's first row, when ``[B, P, D]`` is read as ``B`` pages."""
    batch, page_size = rows.shape[:2]
    return torch.arange(0, batch * page_size, page_size, device=rows.device)


def new_rows(cache: Tensor, extent: Extent) -> Tensor:
    """Return each new token's row of a cache ``[N, P, D]``, or -1 for padding, as ``[T]``."""
    rows = extent.requests * cache.shape[1] + extent.positions
    return rows.masked_fill_(extent.positions < 0, -1).flatten()


def store_keys(
    extent: Extent, keys: Tensor, cache: Tensor, *, gates: Tensor | None = None, **options: Any
) -> None:
    """Call ``select_append`` for a step's keys ``[B, S, 128]``."""
    if (packing := extent.packing) is not None:
        keys, gates = packing.pack(keys), None if gates is None else packing.pack(gates)
        options["cu_seqlens"] = packing.offsets
    select_append(keys, cache, extent.lengths, gates=gates, **options)


def select_rows(
    extent: Extent, q: Tensor, weights: Tensor, keys: Tensor, k: int, cache: Tensor, **options: Any
) -> Selection:
    """Call ``select_keys`` for a step's queries, and list the rows of ``cache`` ``[N, P, D]``."""
    batch = len(q)
    if (packing := extent.packing) is not None:
        q, weights = packing.pack(q), packing.pack(weights)
        options["cu_seqlens"] = packing.offsets
    counts = q.new_empty(q.shape[:-2], dtype=torch.int32)
    options |= {"row_offsets": page_starts(cache), "counts": counts}
    rows = select_keys(q, weights, keys, extent.lengths, k, **options)
    if packing is None:
        return Selection(rows, counts)
    return Selection(packing.unpack(rows, batch), packing.unpack(counts, batch))
