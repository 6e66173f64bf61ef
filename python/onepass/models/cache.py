"""Lets the ops update transformers' own cache objects in place.

A dynamic layer's ``keys`` and ``values`` become the filled part of larger buffers. The layer keeps
its class, so cropping, reordering and copying work as they always did.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicIndexedLayer, DynamicLayer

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


def conv_history(layer: Any, x: Tensor, kernel_size: int) -> Tensor:
    """Return a linear-attention layer's history ``[B, C, kernel_size - 1]``, to update in place.

    transformers keeps one column more. That oldest column never reaches a result, so it may go
    stale, and the stock model can still continue from this cache.
    """
    if layer.record_past:
        raise ValueError("past_key_values: a patched model cannot record a convolution's past")
    if not layer.is_conv_states_initialized[0]:
        layer.lazy_initialization(conv_states=x.mT, conv_kernel_size=kernel_size)
    layer.has_previous_state[0] = True
    history: Tensor = layer.conv_states[0][..., 1:]
    if history.shape[0] != x.shape[0]:
        raise ValueError(
            f"past_key_values: expected a batch of {x.shape[0]}, got {history.shape[0]}"
        )
    return history
