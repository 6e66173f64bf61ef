"""Lets the ops update transformers' own cache objects in place.

A dynamic layer's ``keys`` and ``values`` become the filled part of larger buffers. The layer keeps
its class, so cropping, reordering and copying work as they always did.
"""

import torch
from torch import Tensor
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicIndexedLayer,
    DynamicLayer,
    LinearAttentionLayer,
)

CONV_SIZE = 4
_BUFFER = "onepass_buffer"
_MIN_SPARE_TOKENS = 256


def growable_layer(cache: Cache, index: int) -> DynamicLayer | None:
    """Return the cache's layer, if all that its ``update`` would do is concatenate."""
    if type(cache) is not DynamicCache or cache.offloading:
        return None
    while len(cache.layers) <= index:  # A cache made without a config starts with no layers.
        cache.layers.append(DynamicLayer())
    layer = cache.layers[index]
    return layer if type(layer) in (DynamicLayer, DynamicIndexedLayer) else None


def reserve(layer: DynamicLayer, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Lengthen ``layer`` by unwritten slots for these ``[B, H, S, D]``, and return all it holds."""
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    length = layer.get_seq_length()
    layer.keys = _lengthen(layer.keys, length, keys)
    layer.values = _lengthen(layer.values, length, values)
    return layer.keys, layer.values


def append(cache: Cache | None, index: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Do what ``cache.update`` does, without copying the past where the cache allows it."""
    if cache is None:
        return keys, values
    layer = growable_layer(cache, index)
    if layer is None:
        keys, values = cache.update(keys, values, index)
        return keys, values
    start = layer.get_seq_length()
    all_keys, all_values = reserve(layer, keys, values)
    all_keys[:, :, start:] = keys
    all_values[:, :, start:] = values
    return all_keys, all_values


def _lengthen(past: Tensor, length: int, new: Tensor) -> Tensor:
    batch, heads, tokens, width = new.shape
    if length and past.shape != (batch, heads, length, width):
        raise ValueError(
            f"past_key_values: expected shape {[batch, heads, length, width]}, "
            f"got {list(past.shape)}; did another model or batch fill it?"
        )
    total = length + tokens
    # The newest view owns the spare slots. A tensor that was cropped, reordered or already
    # lengthened by a second cache has none, so nothing that others can see is ever overwritten.
    buffer: Tensor | None = vars(past).pop(_BUFFER, None)
    if buffer is None or buffer.shape[2] < total or not _is_writable(buffer):
        buffer = new.new_empty(batch, heads, total + max(total // 4, _MIN_SPARE_TOKENS), width)
        if length:
            buffer[:, :, :length] = past
    view = buffer[:, :, :total]
    setattr(view, _BUFFER, buffer)
    return view


def _is_writable(tensor: Tensor) -> bool:
    return torch.is_inference_mode_enabled() or not tensor.is_inference()


def delta_states(
    cache: Cache | None, index: int, v: Tensor, channels: int
) -> tuple[Tensor, Tensor, bool]:
    """Return a delta layer's state and history, to update in place, and whether they hold a past.

    For values ``[B, S, H, D]``, they are float32 ``[B, H, D, D]`` and ``[B, channels, 3]``.
    transformers keeps one column more of history. That oldest column never reaches a result, so it
    may go stale, and the stock layer can still continue from this cache.
    """
    batch, _, heads, size = v.shape
    layer = LinearAttentionLayer() if cache is None else cache.layers[index]
    if layer.record_past:
        raise ValueError("past_key_values: a patched model cannot record a convolution's past")
    if not layer.is_conv_states_initialized[0]:
        layer.lazy_initialization(conv_states=v.new_empty(batch, channels, CONV_SIZE))
    if not layer.is_recurrent_states_initialized[0]:
        state = v.new_empty((batch, heads, size, size), dtype=torch.float32)
        layer.lazy_initialization(recurrent_states=state)
    state, history = layer.recurrent_states[0], layer.conv_states[0][..., 1:]
    if len(state) != batch:
        raise ValueError(f"past_key_values: expected a batch of {batch}, got {len(state)}")
    warm, layer.has_previous_state[0] = layer.has_previous_state[0], True
    return state, history, warm
