"""A static mirror of a dynamic cache, on which a graph can decode.

While the mirror serves a cache, that cache's tensors are views of its own. So the cache is up to
date after each step, and it stays valid if ``generate`` fails.
"""

import copy
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import (
    Cache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionLayer,
    StaticLayer,
)

from onepass.models.caches.dense import ReservedLayer, Slots, is_plain_cache
from onepass.models.caches.sparse import SparseLayer
from onepass.models.graphs.snapshot import Attributes

# Each mirror needs a capture, so it should last for many steps, without wasting much on many rows.
_LEAST_SLOTS = 512
_LEAST_STRIDE = 32


class Layout(NamedTuple):
    """What two caches of one model must share for one mirror to serve them in turn.

    Attributes:
        layers: What distinguishes each layer.
        capacity: The most tokens in a row.
        stride: The most steps until a row has that many.
        is_masked: Attention reads a mask, which has a column for each slot.
    """

    layers: tuple[Hashable, ...]
    capacity: int
    stride: int
    is_masked: bool


def cached_tokens(cache: Cache) -> int | None:
    """Return the length of a row, or None if the cache can have no mirror."""
    if not (is_plain_cache(cache) and all(map(_is_known, cache.layers))):
        return None
    lengths = {x.get_seq_length() for x in cache.layers if type(x) is not LinearAttentionLayer}
    return lengths.pop() if len(lengths) == 1 else None


def layout_for(cache: Cache, batch: int, length: int, *, is_masked: bool) -> Layout | None:
    """Return the layout for the next step, or None if a mask would not fit a sliding window.

    The capacity decides the order of attention's sums. It depends on no earlier call, so neither
    do the results. A long row gets at most an eighth more than it has.
    """
    layers = tuple(map(_traits, cache.layers))
    if is_masked and any(type(layer) is DynamicSlidingWindowLayer for layer in cache.layers):
        return None
    stride = max(_LEAST_SLOTS // batch, _LEAST_STRIDE, (1 << length.bit_length()) // 16)
    return Layout(layers, (length // stride + 1) * stride, stride, is_masked)


def detach(cache: Cache) -> None:
    """Give a cache copies of what it shares with a mirror."""
    for layer in cache.layers:
        vars(layer).update(_mapped(Tensor.clone, vars(layer)))


class _Counts(NamedTuple):
    """What all reserved layers with one window share, on the device.

    Attributes:
        past: The tokens so far.
        slots: Those in use after the next step.
        dropped: The tokens before slot 0.
    """

    past: Tensor
    slots: Tensor
    dropped: Tensor


class Mirror:
    """Static layers, which keep their addresses from one cache to the next.

    Attributes:
        cache: What the model is given.
        length: The tokens in a row of the cache that it serves.
    """

    def __init__(self, layout: Layout) -> None:
        self.cache = Cache([])
        self.length = 0
        self._layout = layout
        self._counts: dict[int | None, _Counts] = {}  # By window.
        self._first_length = 0
        self._shown: tuple[list[Any], Attributes] | None = None

    @property
    def nbytes(self) -> int:
        """The memory of its tensors."""
        return sum(x.nbytes for layer in self.cache.layers for x in _tensors(layer))

    @property
    def only_appends(self) -> bool:
        """Whether the served cache is as it was after a step, until :meth:`show_step`."""
        return all(isinstance(layer, StaticLayer) for layer in self.cache.layers)

    def serve(self, cache: Cache) -> bool:
        """Overwrite all that it holds with this cache, whose own tensors go layer by layer.

        Returns:
            Whether its tensors have kept their addresses, as they do if the shapes are the same.
        """
        self.length = self._first_length = cached_tokens(cache) or 0
        statics, has_stayed = self.cache.layers, True
        for index, layer in enumerate(cache.layers):
            fresh = self._static_copy(layer)
            if index < len(statics) and _shapes(statics[index]) == _shapes(fresh):
                for old, new in zip(_tensors(statics[index]), _tensors(fresh), strict=True):
                    old.copy_(new)
            else:
                statics[index : index + 1], has_stayed = [fresh], False
            if type(layer) is LinearAttentionLayer:
                vars(layer).update(_mapped(lambda x: x, vars(statics[index])))
            self._show(layer, statics[index])
        for window, counts in self._counts.items():
            counts.past.fill_(self.length)
            counts.slots.fill_(self.length - self._dropped(window) + 1)
            counts.dropped.fill_(self._dropped(window))
        self._shown = list(cache.layers), Attributes(cache.layers)
        return has_stayed

    def can_extend(self, cache: Cache) -> bool:
        """Return False if it is full, or someone has cropped or reordered the cache meanwhile."""
        if self._shown is None or self.length == self._layout.capacity:
            return False
        layers, attributes = self._shown
        return cache.layers == layers and attributes.is_current()

    def count_step(self) -> None:
        """Count, on the device, the token that the model has just written."""
        for counts in self._counts.values():
            counts.past.add_(1)
            counts.slots.add_(1)

    def show_step(self, cache: Cache) -> None:
        """Let the served cache have that token too."""
        self.length += 1
        for layer, static in zip(cache.layers, self.cache.layers, strict=True):
            self._show(layer, static)
        self._shown = list(cache.layers), Attributes(cache.layers)

    def forget(self) -> None:
        """Let go of the served cache's layers."""
        self._shown = None

    def _show(self, layer: Any, static: Any) -> None:
        if type(layer) is SparseLayer:
            layer.tensors, layer.length = dict(static.tensors), self.length
        elif type(layer) is not LinearAttentionLayer:
            window = _window(layer)
            start, end = 0, self.length - self._dropped(window)
            if window:
                layer.cumulative_length, start = self.length, max(end - window + 1, 0)
            layer.keys = static.keys.narrow(2, start, end - start)
            layer.values = static.values.narrow(2, start, end - start)

    def _static_copy(self, layer: Any) -> Any:
        if type(layer) is LinearAttentionLayer:
            states = copy.copy(layer)  # `deepcopy` refuses the states of a pass outside `no_grad`.
            vars(states).update(_mapped(Tensor.clone, vars(layer)))
            return states
        capacity, held = self._layout.capacity, self.length
        if type(layer) is SparseLayer:
            return layer.as_static(capacity)
        if window := _window(layer):
            held -= self._dropped(window)
            capacity = min(capacity, window - 1 + self._layout.stride)
        static = (StaticLayer if self._layout.is_masked else ReservedLayer)(capacity)
        spare = (0, 0, 0, capacity - held)
        static.keys, static.values = F.pad(layer.keys, spare), F.pad(layer.values, spare)
        static.device, static.is_initialized = layer.keys.device, True
        if type(static) is StaticLayer:
            static.cumulative_length = torch.full((), self.length, device=static.device)
            return static
        if window not in self._counts:
            self._counts[window] = _Counts(*(_new_count(static.device) for _ in _Counts._fields))
        static.cumulative_length, slots, dropped = self._counts[window]
        static.slots = Slots(static.keys, static.values, slots, dropped if window else 0)
        return static

    def _dropped(self, window: int | None) -> int:
        """Return how many tokens a layer had let go when the mirror began to serve it."""
        return max(self._first_length - window + 1, 0) if window else 0


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return new dictionaries with changed tensors. ``tree_map`` would slow a short call."""
    if isinstance(value, dict):
        return {name: _mapped(change, inner) for name, inner in value.items()}
    return change(value) if isinstance(value, Tensor) else value


def _new_count(device: torch.device) -> Tensor:
    return torch.empty((), dtype=torch.long, device=device)


def _window(layer: Any) -> int | None:
    return layer.sliding_window if type(layer) is DynamicSlidingWindowLayer else None


def _is_known(layer: Any) -> bool:
    if getattr(layer, "record_past", False):
        return False
    if type(layer) is LinearAttentionLayer:
        return all(layer.has_previous_state.values())
    if type(layer) is SparseLayer:
        return layer.capacity is None and bool(layer.tensors)
    if type(layer) is DynamicSlidingWindowLayer and layer.is_initialized:
        return bool(layer.keys.shape[-2] == min(layer.cumulative_length, layer.sliding_window - 1))
    return type(layer) is DynamicLayer and layer.get_seq_length() > 0


def _traits(layer: Any) -> Hashable:
    if type(layer) is SparseLayer:
        return tuple(layer.tensors)
    return type(layer).__name__, _window(layer)


def _tensors(static: Any) -> list[Tensor]:
    """Return those of a static layer's tensors that it shares with no other."""
    if type(static) is ReservedLayer:
        return [static.keys, static.values]
    return [x for x in tree_leaves(vars(static)) if isinstance(x, Tensor)]


def _shapes(static: Any) -> list[Hashable]:
    return [(x.shape, x.dtype) for x in _tensors(static)]
