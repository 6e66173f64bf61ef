"""What the families with sparse attention share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from onepass.models.adapter import FusedAttention
from onepass.models.padding import Padding, has_read_mask
from onepass.models.sparse_cache import Extent, SparseLayer, sparse_layer
from onepass.models.step import Step, cache_of, step_of
from onepass.select import KEY_SIZE, MAX_POOL_SIZE

_ROW_SIZES = (256, 512)
_MAX_INDEX_HEADS = 128


class FusedSparseAttention(FusedAttention):
    """Attention over listed rows of a :class:`SparseLayer`."""

    op = "sparse_attention"
    needs_padding = True

    def serves(self, cache: Any) -> bool:  # noqa: ARG002
        return True  # A mask would not help: `sparse_layer` refuses the caches that it cannot use.

    def admit(
        self, inputs: Tensor, cache: Any, padding: Padding | None, kwargs: dict[str, Any]
    ) -> None:
        if padding is None or kwargs.get("cu_seq_lens_q") is not None:
            raise ValueError(
                f"{self.op}: attention_mask: expected none, or [batch, all tokens] with one run of "
                "ones in each row. Patched sparse attention is causal, takes no packed sequences, "
                "and needs all layers of the cache to have one length"
            )
        layer = sparse_layer(cache, self.layer_idx)
        layer.require_same_padding(inputs, padding, has_waited=has_read_mask(kwargs))
        self.settle_positions(inputs, layer, padding, kwargs)

    def settle_positions(
        self, inputs: Tensor, layer: SparseLayer, padding: Padding, kwargs: dict[str, Any]
    ) -> None:
        """Check or fill in the backbone's ``position_ids``, if the family has a use for them."""

    def give_way(self, cache: Any, reason: str) -> None:
        if any(isinstance(layer, SparseLayer) for layer in getattr(cache, "layers", ())):
            raise RuntimeError(
                f"{self.op}: transformers' attention must run, but cannot continue from this "
                f"cache: {reason}"
            )
        super().give_way(cache, reason)

    def begin(
        self, x: Tensor, cache: Any, kwargs: Mapping[str, Any]
    ) -> tuple[Step, SparseLayer, Extent]:
        """Check a call, and count its tokens in the cache."""
        self.require_inference(x)
        step, layer = step_of(kwargs), sparse_layer(cache_of(kwargs, cache), self.layer_idx)
        return step, layer, layer.advance(x, step)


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
