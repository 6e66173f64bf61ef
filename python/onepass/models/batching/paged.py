"""Runs ``gqa`` on the paged cache of transformers' continuous batching.

Its scheduler describes a batch of decodes by a page table, and any other by the cache's row for
each token that is read or written. Nothing here waits for the device, and whatever is decided on
the host follows from sizes by which the scheduler tells its CUDA graphs apart.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.attention import gqa
from onepass.models.packing import locate
from onepass.models.route import SLIDING
from onepass.models.step import Step

PAGES_KEY = "onepass_pages"
"""The keyword under which a model takes a :class:`PagedBatch`."""


class _Storage(NamedTuple):
    """A layer's part of the cache.

    Attributes:
        keys: ``[rows, H, D]``.
        values: Like ``keys``.
        group: Layers of one group have their tokens in the same rows.
        page_size: The rows of a page.
        page_step: The layer uses one page in this many. The others hold its values, or its keys.
        window: A sliding layer's, whose rows are a ring of this many for each request.
    """

    keys: Tensor
    values: Tensor
    group: int
    page_size: int
    page_step: int
    window: int | None

    @property
    def used_rows(self) -> int:
        """The rows of each page that hold tokens."""
        return min(self.page_size, self.window or self.page_size)

    @property
    def ends_within_page(self) -> bool:
        """Whether a ring's last page has fewer rows than its others."""
        return self.window is not None and self.window % self.used_rows != 0

    def pages(self, rows: Tensor) -> Tensor:
        """View ``keys`` or ``values`` as the pages that ``gqa`` takes."""
        pages = torch.unflatten(rows, 0, (-1, self.page_size))
        return pages[:: self.page_step, : self.used_rows].transpose(1, 2)


class PagedBatch:
    """The scheduler's description of one forward pass."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._arguments = arguments

    # The compiler would copy a buffer that all layers write through views of their own.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def attend(
        self, step: Step, index: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """Append packed tokens ``[T, heads, D]`` to a layer's cache, and return their attention."""
        storage = _storage(self._arguments["cache"], index)
        longest = self._argument(storage, "max_length_q", "max_seqlen_q")
        options = options | {"max_tokens": longest, "window": storage.window}
        # Once a ring is full, a request's later tokens would overwrite what its earlier ones must
        # see. Pages also cannot describe a ring that ends within one.
        may_be_full = storage.window is not None and self._most_keys(storage) >= storage.window
        if may_be_full and (longest > 1 or storage.ends_within_page):
            return self._attend_to_copy(step, storage, q, k, v, options)
        keys, values = storage.pages(storage.keys), storage.pages(storage.values)
        requests = step.once(("pages", storage.group), self._requests, storage)
        return gqa(q, k, v, keys, values, **requests, **options)

    def _attend_to_copy(
        self,
        step: Step,
        storage: _Storage,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        options: dict[str, Any],
    ) -> Tensor:
        rows, places = step.once(("rows", storage.group), self._rows, storage)
        keys, values = storage.keys[rows], storage.values[rows]
        offsets = self._arguments["cu_seq_lens_q"], self._argument(storage, "cu_seq_lens_k")
        out = attend_end_to_end(q, k, v, keys, values, *offsets, options)
        written = self._arguments["write_index"][storage.group]
        storage.keys[written], storage.values[written] = keys[places], values[places]
        return out

    def _requests(self, storage: _Storage) -> dict[str, Any]:
        """Return each request's tokens, extent and pages, as ``gqa`` takes them."""
        offsets = self._argument(storage, "cu_seq_lens_k")
        requests = {"cu_seqlens": self._arguments["cu_seq_lens_q"], "seq_lens": offsets.diff()}
        if (tables := self._arguments["block_table"]) is not None:
            return requests | {"page_table": tables[storage.group] // storage.page_step}
        rows, size = self._rows(storage)[0], storage.used_rows
        # A window may start anywhere in its first page. An empty request gets another's pages.
        starts = offsets[:-1, None].clamp(max=len(rows) - 1)
        first_slots = rows[starts] % storage.page_size
        slots = torch.arange(0, self._most_keys(storage) + size, size, device=rows.device)
        places = (starts + (slots - first_slots).clamp(min=0)).clamp(max=len(rows) - 1)
        return requests | {
            "seq_lens": requests["seq_lens"] + first_slots[:, 0],
            "first_slots": first_slots[:, 0],
            "page_table": rows[places] // (storage.page_size * storage.page_step),
        }

    def _rows(self, storage: _Storage) -> tuple[Tensor, Tensor]:
        """Return the cache's rows for all requests' keys, and each new token's place among them."""
        read, written = (self._arguments[x][storage.group] for x in ("read_index", "write_index"))
        if not len(read):  # No request has a past.
            return written, torch.arange(len(written), device=written.device)
        offsets = self._arguments["cu_seq_lens_q"]
        requests, indices = locate(offsets, len(written))
        pasts_end = self._argument(storage, "cu_seq_lens_k")[1:] - offsets.diff()
        places = (pasts_end[requests] + indices).long()
        return read.index_copy(0, places, written), places

    def _most_keys(self, storage: _Storage) -> int:
        count: int = self._argument(storage, "max_length_k", "max_seqlen_k")
        return count

    def _argument(self, storage: _Storage, *names: str) -> Any:
        """Return an argument under any release's name, for this layer's type if types differ."""
        value = next(self._arguments[name] for name in names if name in self._arguments)
        kind = SLIDING if storage.window else "full_attention"
        return value[kind] if isinstance(value, dict) else value


def attend_end_to_end(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    offsets: Tensor,
    key_offsets: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """Run ``gqa`` on caches ``[slots, H, D]`` in which each request follows the last."""
    keys, values = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
    starts, ends = key_offsets[:-1], key_offsets[1:]
    return gqa(q, k, v, keys, values, ends, first_slots=starts, cu_seqlens=offsets, **options)


def _storage(cache: Any, index: int) -> _Storage:
    if hasattr(cache, "key_cache"):  # transformers 5.17
        group, place = cache.layer_index_to_group_indices[index]
        window = getattr(cache.group_cache_managers[group], "sliding_window", None)
        keys, values = cache.key_cache[place], cache.value_cache[place]
        return _Storage(keys, values, group, cache.block_size, 1, window)
    owner = cache.layer_to_allocator[index]
    keys, values = owner._kv_token_views[index]
    if values.data_ptr() != keys.data_ptr() + owner.tokens_per_page * keys[0].nbytes:
        raise RuntimeError("gqa: expected transformers' pages of keys and values to alternate")
    window = getattr(owner, "sliding_window", None)
    return _Storage(keys[: len(values)], values, owner.index, owner.tokens_per_page, 2, window)
