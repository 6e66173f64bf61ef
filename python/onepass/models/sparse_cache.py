"""The cache layer of sparse attention, which holds what the ops read and nothing expanded."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, StaticLayer

from onepass.models.cache import is_plain_cache, is_writable, require_room, with_spare
from onepass.models.padding import Padding, require_all
from onepass.models.step import Step


class Extent(NamedTuple):
    """Where a step's tokens lie. A slot counts the padding on its left, and a position does not.

    Attributes:
        slots: Integers ``[S]``.
        first_slots: Integers ``[B]``: the slot of each row's position 0.
        lengths: Integers ``[B]``: each row's positions, this step's included.
    """

    slots: Tensor
    first_slots: Tensor
    lengths: Tensor


class SparseLayer(CacheLayerMixin):
    """Named tensors with the batch first. It takes the place of an empty stock layer.

    With a ``capacity`` it is static: its tensors never move, and it counts tokens on the device.
    """

    is_sliding = False
    supports_early_init = False

    def __init__(self, capacity: int | None = None) -> None:
        super().__init__()
        self.capacity = capacity
        self.is_compileable = capacity is not None
        self.length: Any = 0
        self.has_padding = False
        self.tensors: dict[str, Tensor] = {}

    def require_same_padding(self, x: Tensor, padding: Padding, *, has_waited: bool) -> None:
        """Raise unless ``x`` ``[B, S, ...]`` sees just the cached tokens that were not padding.

        A row's pools were formed without its padding, so a later mask cannot move the boundary.
        """
        self._require_batch(len(x))
        if "first_slots" not in self.tensors:
            return
        first, hidden = self.tensors["first_slots"], self.tensors["hidden"]
        if padding.first_slots is not None:
            asked = padding.first_slots.clamp(max=self.length)
            valid = (asked == first) & (asked == hidden)
            valid |= _count_visible(padding, self.length, x.shape[1]) == 0
        elif (
            self.has_padding
        ):  # The mask was forgotten, or the padded rows have since been dropped.
            valid, has_waited = hidden == 0, True
        else:
            return
        require_all(
            valid,
            "attention_mask: shows padding or hides tokens that are already cached, which patched "
            "sparse attention cannot do; extend the earlier mask, or start a new cache",
            has_waited=has_waited,
        )

    def first_slots(self, padding: Padding) -> Tensor | None:
        """Return the next step's ``Extent.first_slots``, or None for zeros. Nothing changes."""
        first, asked = self.tensors.get("first_slots"), padding.first_slots
        if first is None or asked is None:
            return asked if first is None else first
        return _settled(first, asked, self.length)

    def _require_batch(self, batch: int) -> None:
        for tensor in self.tensors.values():
            if len(tensor) != batch:
                raise ValueError(f"past_key_values: expected a batch of {batch}, got {len(tensor)}")

    def advance(self, x: Tensor, step: Step) -> Extent:
        """Count the tokens of ``x`` ``[B, S, ...]``, and return where they lie."""
        self._require_batch(len(x))
        for name, tensor in self.tensors.items():
            if self.capacity is None and not is_writable(tensor):
                self.tensors[name] = tensor.clone()
        if self.capacity is not None and not isinstance(self.length, Tensor):
            self.length = self._pinned(x.new_zeros((), dtype=torch.long))
        self.is_initialized = True
        self.length += x.shape[1]
        return step.once("extent", self._extent, x, step)

    def _extent(self, x: Tensor, step: Step) -> Extent:
        past = self.length - x.shape[1]
        first = self.fixed("first_slots", x, dtype=torch.long)
        hidden = self.fixed("hidden", x, dtype=torch.long)  # How many cached tokens are padding.
        if step.padding is not None and step.padding.first_slots is not None:
            self.has_padding = True
            hidden += x.shape[1] - _count_visible(step.padding, past, x.shape[1])
            first.copy_(_settled(first, step.padding.first_slots, past))
        return Extent(torch.arange(x.shape[1], device=x.device) + past, first, self.length - first)

    def fixed(self, name: str, x: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Return the tensor ``[B, *shape]`` of this name, which starts as zeros."""
        if name not in self.tensors:
            self.tensors[name] = self._pinned(x.new_zeros((len(x), *shape), dtype=dtype))
        return self.tensors[name]

    def rows(self, name: str, x: Tensor, width: int, step: Step, *, every: int = 1) -> Tensor:
        """Return ``[B, rows, width]`` with a row for ``every`` so many slots, grown as needed."""
        if self.capacity is not None:
            step.once("room", require_room, self.length, self.capacity)
            return self.fixed(name, x, -(-self.capacity // every), width)
        count = -(-self.length // every)
        old = self.tensors.get(name)
        if old is None or old.shape[1] < count:
            self.tensors[name] = x.new_zeros(len(x), -(-with_spare(self.length) // every), width)
            if old is not None:
                self.tensors[name][:, : old.shape[1]] = old
        return self.tensors[name][:, :count]

    def slide(self, name: str, new: Tensor, kept: int) -> Tensor:
        """Return ``new`` ``[B, S, D]`` after the ``kept`` rows before it, and keep the last."""
        if self.capacity is not None:
            tail = self.fixed(name, new, kept, new.shape[2])
            joined = torch.cat([tail, new], dim=1)
            tail.copy_(joined[:, new.shape[1] :])
            return joined
        # Zeros stand for the rows before the first token, and a short prompt does not store them.
        joined = torch.cat([self.tensors.get(name, new[:, :0]), new], dim=1)
        self.tensors[name] = joined[:, max(joined.shape[1] - kept, 0) :].clone()
        missing = kept + new.shape[1] - joined.shape[1]
        return F.pad(joined, (0, 0, missing, 0)) if missing else joined

    def _pinned(self, tensor: Tensor) -> Tensor:
        """Tell the compiler's CUDA graphs that they need not copy a static cache's tensor."""
        if self.capacity is not None and not torch.compiler.is_compiling():
            torch._dynamo.mark_static_address(tensor)
        return tensor

    # What transformers asks of a layer.

    def get_seq_length(self) -> Any:
        return self.length

    def get_max_length(self) -> int:
        return -1 if self.capacity is None else self.capacity

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length if self.capacity is None else self.capacity, 0

    def reset(self) -> None:
        self.length *= 0
        self.has_padding = False
        if self.capacity is None:
            self.tensors = {}
        for tensor in self.tensors.values():
            tensor.zero_()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map(lambda tensor: tensor.index_select(0, beam_idx.to(tensor.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map(lambda tensor: tensor[indices])

    def _map(self, change: Callable[[Tensor], Tensor]) -> None:
        self.tensors = {name: change(tensor) for name, tensor in self.tensors.items()}

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove:
            raise ValueError("past_key_values: a patched model's sparse layers cannot be cropped")

    def update(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise ValueError("past_key_values: only a patched model can continue from this cache")

    lazy_initialization = update


def _count_visible(padding: Padding, past: Any, tokens: int) -> Tensor:
    """Return how many of each row's new tokens are not padding, in a step that has some."""
    assert padding.first_slots is not None
    end = past + tokens
    if padding.end_slots is not None:
        end = padding.end_slots.clamp(max=end)
    count: Tensor = end - padding.first_slots.clamp(min=past)
    return count.clamp(min=0)


def _settled(first: Tensor, asked: Tensor, past: Any) -> Tensor:
    """Pools are aligned to a row's first token, so that cannot move within the ``past`` slots."""
    return torch.where(first < past, first, asked.clamp(min=past))


def sparse_layer(cache: Cache | None, index: int) -> SparseLayer:
    """Return the cache's layer, which becomes a :class:`SparseLayer` when it is first used."""
    if cache is None:
        return SparseLayer()
    if not is_plain_cache(cache) or index >= len(cache.layers):
        raise ValueError(
            "past_key_values: expected a DynamicCache or StaticCache made with the model's config "
            f"and without offloading, got {type(cache).__name__} of {len(cache.layers)} layers"
        )
    layer = cache.layers[index]
    if isinstance(layer, SparseLayer):
        return layer
    if layer.is_initialized and layer.get_seq_length() > 0:
        raise ValueError("past_key_values: cannot continue from the cache of an unpatched model")
    capacity = None
    if isinstance(layer, StaticLayer):
        capacity = getattr(layer, "max_compression_len", layer.max_cache_len)
    sparse = cache.layers[index] = SparseLayer(capacity)
    return sparse
