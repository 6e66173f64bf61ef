"""Lets the ops update transformers' own cache layers in place.

A dynamic layer's ``keys`` and ``values`` become the filled part of larger buffers. The layer keeps
its class, so cropping, reordering and copying work as they always did. A buffer starts as zeros:
memory that is merely allocated still holds earlier requests.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    StaticCache,
    StaticLayer,
)

from onepass.models.caches.drafts import DraftLayer

CONV_SIZE = 4
_BUFFER = "onepass_buffer"


class Slots(NamedTuple):
    """A layer's keys and values, with room for a step's tokens.

    Attributes:
        keys: ``[B, H, slots, D]``.
        values: Like ``keys``.
        length: The slots in use after the step. A static cache counts them on the device.
        dropped: The tokens before slot 0, which a sliding window has let go.
    """

    keys: Tensor
    values: Tensor
    length: int | Tensor
    dropped: int | Tensor = 0


class ReservedLayer(StaticLayer):
    """A static layer whose owner counts the tokens, once for all layers.

    Attributes:
        slots: What :func:`reserve` returns for the next step, which has one token.
    """

    slots: Slots


def is_plain_cache(cache: Cache) -> bool:
    """Return whether all that its ``update`` does is call that of a layer."""
    return type(cache) in (Cache, DynamicCache, StaticCache) and not cache.offloading


def writable_layer(cache: Cache | None, index: int) -> Any:
    """Return the cache's layer if :func:`reserve` knows its layout, and otherwise None."""
    if cache is None:
        return DynamicLayer()
    if not is_plain_cache(cache):
        return None
    while len(cache.layers) <= index and cache.layer_class_to_replicate is not None:
        cache.layers.append(cache.layer_class_to_replicate())
    layer = cache.layers[index]
    known = (DynamicLayer, DynamicSlidingWindowLayer, StaticLayer, ReservedLayer)
    return layer if type(layer) in known else None


def with_spare(tokens: int) -> int:
    """Return the capacity for a cache that has outgrown its last.

    A fixed share bounds both the unused memory and the copying, at about five copies a token.
    """
    return tokens + tokens // 4


def is_writable(tensor: Tensor) -> bool:
    """Return False for a tensor from inference mode, once that has ended."""
    return torch.is_inference_mode_enabled() or not tensor.is_inference()


def require_room(length: Tensor, capacity: int) -> None:
    """Have the device check a static cache's length."""
    torch._assert_async(length <= capacity, "past_key_values: the static cache is full")


def reserve(layer: Any, keys: Tensor, values: Tensor) -> Slots:
    """Lengthen ``layer`` by slots for these ``[B, H, S, D]``, which the caller must write."""
    if type(layer) is ReservedLayer:
        return layer.slots
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    tokens = keys.shape[2]
    if type(layer) is StaticLayer:
        _require_shape(layer.keys, keys, layer.keys.shape[2])
        return Slots(layer.keys, layer.values, layer.cumulative_length.add_(tokens))
    held = layer.keys.shape[2] if layer.keys.dim() == 4 else 0
    kept = total = held + tokens
    dropped = 0
    if layer.is_sliding:
        dropped = layer.cumulative_length - held
        layer.cumulative_length += tokens
        if not layer.record_past:
            kept = min(total, layer.sliding_window - 1)
    all_keys, layer.keys = _lengthen(layer.keys, held, keys, kept)
    all_values, layer.values = _lengthen(layer.values, held, values, kept)
    return Slots(all_keys, all_values, total, dropped)


def append(cache: Cache | None, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Do what ``cache.update`` does, without copying the past where the cache allows it."""
    if cache is None:
        return keys, values
    layer = writable_layer(cache, index)
    if type(layer) is not DynamicLayer:
        keys, values = cache.update(keys, values, index)
        return keys, values
    start = layer.get_seq_length()
    slots = reserve(layer, keys, values)
    slots.keys[:, :, start:] = keys
    slots.values[:, :, start:] = values
    return slots.keys, slots.values


def _require_shape(past: Tensor, new: Tensor, held: int) -> None:
    expected = (*new.shape[:2], held, new.shape[3])
    if past.shape != expected:
        raise ValueError(
            f"past_key_values: expected shape {list(expected)}, got {list(past.shape)}; "
            "did another model or batch fill it?"
        )


def _lengthen(past: Tensor, held: int, new: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """Return ``past`` with slots for ``new``, and the last ``kept`` of all those slots."""
    batch, heads, tokens, width = new.shape
    if held:
        _require_shape(past, new, held)
    total = held + tokens
    is_eager = not torch.compiler.is_compiling()  # A compiled step cannot hand on spare slots.
    # The newest view owns the spare slots. A tensor that was cropped, reordered or already
    # lengthened by a second cache has none, so nothing that others can see is ever overwritten.
    buffer: Tensor | None = vars(past).pop(_BUFFER, None) if is_eager else None
    if buffer is None or not _can_extend(buffer, past, total):
        # A prompt far longer than its window gets no spare slots, so the next step lets it go.
        capacity = max(total, with_spare(kept)) if is_eager else total
        buffer = new.new_zeros((batch, heads, capacity, width))
        if held:
            buffer[:, :, :held] = past
    rest = buffer if kept == total else buffer[:, :, total - kept :]
    view = _owner(rest, kept) if is_eager else rest
    return (view if kept == total else buffer.narrow(2, 0, total)), view


def _can_extend(buffer: Tensor, past: Tensor, total: int) -> bool:
    """Return whether there is room, and no assignment to ``past.data`` has moved it elsewhere."""
    is_in_place = buffer.data_ptr() == past.data_ptr() and buffer.stride() == past.stride()
    return is_in_place and buffer.shape[2] >= total and is_writable(buffer)


def _owner(buffer: Tensor, filled: int) -> Tensor:
    """Return a view of the buffer's filled slots, which owns the others.

    PyTorch saves and copies a view with all of its storage, where a shallow copy of the cache may
    since have put another request's tokens. This view gives only what it shows. It is no subclass,
    since compiled code refuses those.
    """
    view = buffer.narrow(2, 0, filled)
    itself = weakref.proxy(view)  # A cycle would keep the buffer until the next collection.

    def clone(_memo: object = None) -> Any:
        return itself.clone()

    def reduce(protocol: int) -> Any:
        return clone().__reduce_ex__(protocol)

    vars(view).update({_BUFFER: buffer, "__deepcopy__": clone, "__reduce_ex__": reduce})
    return view


def has_plain_states(cache: Cache | None, index: int) -> bool:
    """Return whether :func:`delta_states` may write a layer's states without asking the cache."""
    if cache is None:
        return True
    return is_plain_cache(cache) and type(cache.layers[index]) in (LinearAttentionLayer, DraftLayer)


def has_past(cache: Cache | None, index: int) -> bool:
    """Return whether a delta layer's plain states hold earlier tokens."""
    return cache is not None and cache.layers[index].has_previous_state[0]


def delta_states(
    cache: Cache | None, index: int, v: Tensor, channels: int, batch: int
) -> tuple[Tensor, Tensor]:
    """Return a delta layer's state and history, to update in place. They then count as a past.

    For values ``[B, S, H, D]``, they are float32 ``[batch, H, D, D]`` and
    ``[batch, channels, 3]``. transformers keeps one column more of history. That oldest column
    never reaches a result, so it may go stale, and the stock layer can still continue from it.
    """
    _, tokens, heads, size = v.shape
    layer = LinearAttentionLayer() if cache is None else cache.layers[index]
    if not layer.is_conv_states_initialized[0]:
        layer.lazy_initialization(conv_states=v.new_empty(batch, channels, CONV_SIZE))
    if not layer.is_recurrent_states_initialized[0]:
        state = v.new_empty((batch, heads, size, size), dtype=torch.float32)
        layer.lazy_initialization(recurrent_states=state)
    state, history = layer.recurrent_states[0], layer.conv_states[0][..., 1:]
    if len(state) != batch:
        raise ValueError(f"past_key_values: expected a batch of {batch}, got {len(state)}")
    if hasattr(layer, "cumulative_length_linear"):  # Later releases count these tokens too.
        layer.cumulative_length_linear.add_(tokens)
    layer.has_previous_state[0] = True
    return state, history
