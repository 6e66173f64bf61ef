"""The cache layer of sparse attention, which holds what the ops read and nothing expanded."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.cache_utils import Cache, CacheLayerMixin, StaticLayer

from onepass.models.caches.dense import is_plain_cache, is_writable, require_room, with_spare
from onepass.models.packing import Packing, locate, pack_rows
from onepass.models.padding import Padding, require_all
from onepass.models.step import Step

_FEWEST_RECORDED = 64  # A ring has room for this many drafts, so that it is seldom resized.


class Extent(NamedTuple):
    """Where a step's tokens lie. A slot counts the padding before it, and a position does not.

    The cache's ``N`` requests are the rows of the batch, or the samples that are packed in them.

    Attributes:
        requests: Integers ``[B, S or 1]``: each token's request.
        positions: Integers ``[B, S]``, which are negative for padding.
        pasts: Integers ``[N]``: each request's positions before this step.
        lengths: Integers ``[N]``: those with this step's, or maybe 0 if it has none.
        visible: Booleans ``[B, S]``, unless all padding is on the left.
        packing: For the ops that count back from a request's length, if they cannot take rows.
    """

    requests: Tensor
    positions: Tensor
    pasts: Tensor
    lengths: Tensor
    visible: Tensor | None = None
    packing: Packing | None = None


class SparseLayer(CacheLayerMixin):
    """Named tensors with the requests first. It takes the place of an empty stock layer.

    It stores tokens by position, so padding leaves no trace but in the first layer's ``hidden``.
    With a ``capacity`` it is static: its tensors never move, and it counts tokens on the device.
    """

    is_sliding = False
    supports_early_init = False

    def __init__(self, capacity: int | None = None, *, record_past: bool = False) -> None:
        super().__init__()
        self.capacity = capacity
        self.record_past = record_past
        self.length: Any = 0
        self.tensors: dict[str, Tensor] = {}
        self._requests = 0
        self._recorded = 0  # The newest tokens, which the tails and rings can do without.
        self._slots_per_row: dict[str, int] = {}  # Of each tensor that grows.
        self._tails: dict[str, int] = {}  # The rows that each tensor that slides must keep.
        self._has_ring = False

    def as_static(self, capacity: int) -> "SparseLayer":
        """Return a static copy of a dynamic layer, which can also continue from those tensors."""
        static = SparseLayer(capacity)
        static.is_initialized = True
        for name, tensor in self.tensors.items():
            if every := self._slots_per_row.get(name):
                copy = F.pad(tensor, (0, 0, 0, -(-capacity // every) - tensor.shape[1]))
            elif kept := self._tails.get(name):
                copy = F.pad(tensor, (0, 0, kept - tensor.shape[1], 0))
            else:
                copy = tensor.clone()
            static.tensors[name] = copy
            static.length = tensor.new_full((), self.length, dtype=torch.long)
        return static

    def device_in_use(self) -> torch.device | None:
        """Return where its tensors are. In a spread model, the backbone's inputs may not be."""
        return next((tensor.device for tensor in self.tensors.values()), None)

    def require_same_padding(self, x: Tensor, padding: Padding, *, has_waited: bool) -> None:
        """Raise unless ``x`` ``[B, S, ...]`` sees just the cached tokens that were not padding.

        A row's pools were formed without its padding, so a later mask cannot change what that is.
        """
        self._require_batch(len(x))
        if not self.tensors or (padding.first_slots is None and "hidden" not in self.tensors):
            return
        slots = torch.arange(self.capacity or self.length, device=x.device)
        hidden = self._hidden(x, len(slots))
        if padding.first_slots is None:  # It was forgotten, or the padded rows have been dropped.
            valid, has_waited = ~hidden, True
        elif padding.mask is None:
            valid = hidden == (slots < padding.first_slots[:, None])
        else:
            assert padding.visible is not None
            valid = hidden != _resized(padding.mask, len(slots))
            valid |= ~padding.visible.any(1, keepdim=True)
        require_all(
            valid if self.capacity is None else valid | (slots >= self.length),
            "attention_mask: shows padding or hides tokens that are already cached, which patched "
            "sparse attention cannot do; extend the earlier mask, or start a new cache",
            has_waited=has_waited,
        )

    def _hidden(self, x: Tensor, slots: int) -> Tensor:
        """Return booleans ``[B, slots]``: which cached tokens were padding."""
        if "hidden" not in self.tensors:
            return x.new_zeros((len(x), slots), dtype=torch.bool)
        return _resized(self.tensors["hidden"][..., 0], slots)

    def _require_batch(self, batch: int) -> None:
        for tensor in self.tensors.values():
            if len(tensor) != batch:
                raise ValueError(f"past_key_values: expected a batch of {batch}, got {len(tensor)}")

    def locate(self, x: Tensor, padding: Padding) -> Extent:
        """Return where the tokens of ``x`` ``[B, S, ...]`` would lie. Nothing changes."""
        batch, tokens = x.shape[:2]
        if (samples := padding.samples) is not None:
            lengths = samples.offsets.diff()
            requests, positions = (
                y.view(batch, -1) for y in locate(samples.offsets, batch * tokens)
            )
            return Extent(requests, positions, torch.zeros_like(lengths), lengths, None, samples)
        requests = torch.arange(batch, device=x.device)[:, None]
        if padding.mask is None:
            first = padding.first_slots
            pasts = self.length - (requests.new_zeros(batch) if first is None else first)
            positions = pasts[:, None] + torch.arange(tokens, device=x.device)
            return Extent(requests, positions, pasts.clamp(min=0), pasts + tokens)
        visible = padding.visible
        assert visible is not None
        pasts = self.length - self._hidden(x, self.capacity or self.length).sum(1)
        counts = pasts[:, None] + visible.cumsum(1)
        positions = torch.where(visible, counts - 1, -1)
        if tokens == 1:  # To the ops, the one token of a request of length 0 is padding.
            return Extent(requests, positions, pasts, positions[:, 0] + 1, visible)
        lengths = counts[:, -1].contiguous()
        return Extent(requests, positions, pasts, lengths, visible, pack_rows(x, visible))

    def advance(self, x: Tensor, step: Step) -> Extent:
        """Count the tokens of ``x`` ``[B, S, ...]``, and return where they lie."""
        self._require_batch(len(x))
        for name, tensor in self.tensors.items():
            if self.capacity is None and not is_writable(tensor):
                self.tensors[name] = tensor.clone()
        if self.capacity is not None and not isinstance(self.length, Tensor):
            self.length = self._pinned(x.new_zeros((), dtype=torch.long))
        padding, tokens = step.padding or Padding(), x.shape[1]
        extent = step.once("extent", self.locate, x, padding)
        if padding.samples is not None:
            tokens = step.once("longest", lambda: int(extent.lengths.max()))
        self.is_initialized, self._requests = True, len(extent.lengths)
        self.length += tokens
        self._recorded = self._recorded + tokens if self.record_past else 0
        if padding.visible is not None:
            step.once("hidden", self._hide, padding.visible, step)
        return extent

    def _hide(self, visible: Tensor, step: Step) -> None:
        tokens = visible.shape[1]
        slots = torch.arange(-tokens, 0, device=visible.device) + self.length
        self.rows("hidden", visible, 1, step)[:, slots, 0] = ~visible

    def fixed(self, name: str, x: Tensor, *shape: int) -> Tensor:
        """Return the tensor ``[N, *shape]`` of this name, which starts as zeros of ``x``'s type."""
        if name not in self.tensors:
            self.tensors[name] = self._pinned(x.new_zeros((self._requests, *shape)))
        return self.tensors[name]

    def rows(self, name: str, x: Tensor, width: int, step: Step, *, every: int = 1) -> Tensor:
        """Return ``[N, rows, width]`` with a row for ``every`` so many slots, grown as needed."""
        if self.capacity is not None:
            step.once("room", require_room, self.length, self.capacity)
            return self.fixed(name, x, -(-self.capacity // every), width)
        self._slots_per_row[name], count = every, -(-self.length // every)
        old = self.tensors.get(name)
        if old is None or old.shape[1] < count:
            capacity = -(-with_spare(self.length) // every)
            self.tensors[name] = x.new_zeros(self._requests, capacity, width)
            if old is not None:
                self.tensors[name][:, : old.shape[1]] = old
        return self.tensors[name][:, :count]

    def ring(self, name: str, x: Tensor, extent: Extent, kept: int, *shape: int) -> Tensor:
        """Return ``[N, L, *shape]``, in which an op keeps position ``p`` in place ``p % L``.

        It has room for ``kept`` positions before any that may be cropped.
        """
        self._has_ring, size = True, kept
        if self.record_past:
            size += -(-self._recorded // _FEWEST_RECORDED) * _FEWEST_RECORDED
        if name in self.tensors and self.tensors[name].shape[1] != size:
            old, requests = self.tensors.pop(name), extent.requests
            ages = torch.arange(min(size, old.shape[1]), device=x.device)
            positions = extent.pasts[:, None] - 1 - ages
            new = self.fixed(name, x, size, *shape)
            new[requests, positions % size] = old[requests, positions % old.shape[1]]
        return self.fixed(name, x, size, *shape)

    def slide(self, name: str, new: Tensor, extent: Extent, kept: int) -> Tensor:
        """Return ``new`` ``[B, S, D]`` after the ``kept`` rows before it, and keep the last.

        Padding moves to the front, so that each row ends with its positions in order.
        """
        self._tails[name], is_static = kept, self.capacity is not None
        if is_static:
            tail = self.fixed(name, new, kept, new.shape[2])
        else:  # Zeros stand for the rows before the first token, and are not stored.
            tail = self.tensors.get(name, new[:, :0])
        joined = torch.cat([tail, new], dim=1)
        if extent.visible is not None:
            visible = F.pad(extent.visible, (tail.shape[1], 0), value=True)
            joined = joined[extent.requests, visible.byte().argsort(stable=True)]
        if self.record_past:
            self.tensors[name] = joined
        elif is_static and tail.shape[1] == kept:
            tail.copy_(_newest(joined, kept))
        else:
            self.tensors[name] = _newest(joined, kept).clone()
        missing = kept + new.shape[1] - joined.shape[1]
        return F.pad(joined, (0, 0, missing, 0)) if missing else joined

    def _pinned(self, tensor: Tensor) -> Tensor:
        """Tell the compiler's CUDA graphs that they need not copy a static cache's tensor."""
        if self.capacity is not None and not torch.compiler.is_compiling():
            torch._dynamo.mark_static_address(tensor)
        return tensor

    # What transformers asks of a layer.

    @property
    def is_compileable(self) -> bool:
        return self.capacity is not None and not self.record_past

    @property
    def is_croppable(self) -> bool:
        # `generate` would otherwise start to record in the middle of compiled steps.
        return not self.is_compileable

    def activate_past_recording(self, **_options: Any) -> None:
        self.record_past = True

    def get_seq_length(self) -> Any:
        return self.length

    def get_max_length(self) -> int:
        return -1 if self.capacity is None else self.capacity

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length if self.capacity is None else self.capacity, 0

    def reset(self) -> None:
        self.length *= 0
        self._recorded = 0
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
        if count := -int(tokens_to_remove):
            self._require_croppable(count)
            self.length -= count
        for name, kept in self._tails.items() if self._recorded else ():
            tail = self.tensors[name]
            self.tensors[name] = _newest(tail[:, : tail.shape[1] - count], kept)
        self._recorded = 0

    def _require_croppable(self, count: int) -> None:
        length = int(self.length)
        most = self._recorded if self._tails or self._has_ring else length
        if not 0 < count <= most:
            raise ValueError(
                f"past_key_values: a sparse layer cannot be cropped by {-count}, only by {-most} "
                "to 0; call activate_past_recording before the tokens that may be taken back"
            )
        if "hidden" in self.tensors and self.tensors["hidden"][:, length - count : length].any():
            raise ValueError("past_key_values: a sparse layer's padding cannot be cropped")

    def update(self, *_args: Any, **_kwargs: Any) -> NoReturn:
        raise ValueError("past_key_values: only a patched model can continue from this cache")

    lazy_initialization = update


def _resized(flags: Tensor, slots: int) -> Tensor:
    """Cut ``[B, ...]`` to this many columns, or extend it with False."""
    return F.pad(flags, (0, slots - flags.shape[1]))


def _newest(rows: Tensor, count: int) -> Tensor:
    return rows[:, max(rows.shape[1] - count, 0) :]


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
    # The stock layer may have had no use for a record, and so not have kept the request for one.
    record_past = any(getattr(other, "record_past", False) for other in cache.layers)
    sparse = cache.layers[index] = SparseLayer(capacity, record_past=record_past)
    return sparse
