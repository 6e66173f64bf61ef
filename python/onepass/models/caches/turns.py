"""Lets a later turn of ``generate`` hide tokens that an earlier one has cached.

``generate`` feeds pad tokens to a row that has finished, and the next turn's mask usually hides
them. A delta state or a pool of keys cannot forget a token, so such a cache starts over.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import Cache, DynamicLayer, LinearAttentionLayer, StaticLayer

from onepass.models.caches.dense import is_plain_cache
from onepass.models.caches.drafts import DraftLayer
from onepass.models.caches.sparse import SparseLayer
from onepass.models.padding import is_padding_mask
from onepass.models.step import cache_of

# A cache has this attribute if `generate` has filled it from token ids alone. It is booleans
# [B or 1, slots]: which tokens were visible. So were all after its last column.
_VISIBLE = "onepass_visible"
_STATEFUL = {SparseLayer, LinearAttentionLayer, DraftLayer}


@contextlib.contextmanager
def new_turn(config: Any, input_ids: Tensor, kwargs: Mapping[str, Any]) -> Iterator[None]:
    """Surround ``generate``'s prefill, and empty its cache if the mask changes the past."""
    cache, mask = cache_of(kwargs), kwargs.get("attention_mask")
    visible, is_text = _visible_past(cache, input_ids), _is_text(kwargs)
    if visible is not None and is_padding_mask(mask):
        mask, past = mask.to(visible.device) != 0, visible.shape[1]
        has_changed = past and not _agree(visible, mask[:, :past])
        if has_changed and _has_whole_rows(input_ids, kwargs) and not _has_media(config, input_ids):
            _empty(cache)
            visible = mask
        elif len(visible) in (1, len(mask)):
            visible = torch.cat([visible.expand(len(mask), -1), mask[:, past:]], dim=1)
    yield
    if visible is not None and _can_start_over(cache):
        setattr(cache, _VISIBLE, visible if is_text else None)


def refuse_repeated_past(input_ids: Tensor, kwargs: Mapping[str, Any]) -> None:
    """Raise before the loop for drafts, which feeds all of its ids whatever the cache holds."""
    cache, mask = cache_of(kwargs), kwargs.get("attention_mask")
    is_used = isinstance(cache, Cache) and cache.get_seq_length() > 0
    if is_used and (mask is None or mask.shape[-1] == input_ids.shape[1]):
        raise ValueError(
            "past_key_values: with drafts, transformers would append the whole conversation to "
            "this cache again; leave out the cache, or the drafts"
        )


def _visible_past(cache: Any, input_ids: Tensor) -> Tensor | None:
    """Return which cached tokens were visible, or None unless their ids can restore them."""
    if not (isinstance(cache, Cache) and is_plain_cache(cache)):
        return None
    if not (past := int(cache.get_seq_length())):
        return input_ids.new_ones((1, 0), dtype=torch.bool)
    if (visible := getattr(cache, _VISIBLE, None)) is None:
        return None
    return F.pad(visible, (0, past - visible.shape[1]), value=True)


def _has_whole_rows(input_ids: Tensor, kwargs: Mapping[str, Any]) -> bool:
    """Return whether a turn repeats the cached tokens, and does not give only the new ones."""
    embeds, positions = kwargs.get("inputs_embeds"), kwargs.get("position_ids")
    tokens = (input_ids if embeds is None else embeds).shape[1]
    has_positions = positions is None or positions.shape[-1] == tokens
    return bool(has_positions and kwargs["attention_mask"].shape[1] == tokens)


def _agree(visible: Tensor, mask: Tensor) -> bool:
    is_alike = len(visible) in (1, len(mask)) and visible.shape[1] == mask.shape[1]
    return is_alike and bool((visible == mask).all())


def _is_text(kwargs: Mapping[str, Any]) -> bool:
    """Return False if a turn has embeddings, images or their features, which ids do not hold."""
    inputs = tree_leaves({**kwargs, "attention_mask": None, "position_ids": None})
    return not any(isinstance(x, Tensor) and x.is_floating_point() for x in inputs)


def _has_media(config: Any, input_ids: Tensor) -> bool:
    """Return whether ids stand for an image or a video, which a plain call may have cached."""
    ids = (getattr(config, name, None) for name in ("image_token_id", "video_token_id"))
    return any(bool((input_ids == each).any()) for each in ids if each is not None)


def _can_start_over(cache: Cache) -> bool:
    kinds = set(map(type, cache.layers))
    return bool(kinds & _STATEFUL) and kinds <= {*_STATEFUL, DynamicLayer, StaticLayer}


def _empty(cache: Cache) -> None:
    for index, layer in enumerate(cache.layers):
        if type(layer) is DynamicLayer:  # In transformers 5.17, its `reset` keeps the length.
            cache.layers[index] = DynamicLayer()
        else:
            layer.reset()
