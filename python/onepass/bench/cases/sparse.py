"""Attention over index lists, in prefill and decode, and the writes to its cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from typing_extensions import override

import onepass
from onepass.attention import RowFormat
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.fp8 import GROUP_SIZE

_ROW_BYTES = {None: 1024, "fp8_656": 656, "fp8_584": 584, "fp8_528": 528}
_VALUE_SIZE = 512
_ROPE_SIZE = 64
_LATENT_WIDTH = _VALUE_SIZE + _ROPE_SIZE
_PAGE_SIZE = 64
_WINDOW_PAGE_SIZE = 256
_FLASH_MLA_HEADS = 64
_LARGE_CACHE_BYTES = 2**32


class _Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    indices: Tensor
    extra: onepass.KeyList | None = None
    sinks: Tensor | None = None


@dataclass(frozen=True)
class _SparseCase(Case[_Inputs]):
    """:func:`onepass.sparse_attention` where all heads share one row, which holds the value too."""

    heads: int
    queries: int
    row_format: RowFormat | None = None
    listed: int = 2048
    cache_rows: int = 49_152
    run: int = 1  # A list is made of aligned runs of rows, as an indexer that selects pools gives.

    def _bytes_moved(self, rows_read: int, entries: int) -> int:
        per_query = 2 * self.heads * (_key_size(self.row_format) + _VALUE_SIZE) + 4 * entries
        return rows_read * _ROW_BYTES[self.row_format] + self.queries * per_query

    def _draw_queries(self, sampler: Sampler) -> Tensor:
        return sampler.normal(self.queries, self.heads, _key_size(self.row_format))

    def _draw_lists(self, sampler: Sampler) -> Tensor:
        runs = sampler.subsets(self.queries, self.listed // self.run, self.cache_rows // self.run)
        return (self.run * runs[..., None] + torch.arange(self.run, device=runs.device)).flatten(1)

    def _draw_cache(self, sampler: Sampler, rows: int, page_size: int = _PAGE_SIZE) -> Tensor:
        pages = sampler.normal(rows // page_size, page_size, 1, _key_size(self.row_format))
        return _encode(pages, self.row_format)

    @override
    def ours(self, inputs: _Inputs) -> Call:
        q, k, indices, extra, sinks = inputs
        out = q.new_empty(self.queries, self.heads, _VALUE_SIZE)
        return lambda: (
            onepass.sparse_attention(
                q,
                k,
                indices,
                scale=q.shape[-1] ** -0.5,
                row_format=self.row_format,
                extra_keys=extra,
                sinks=sinks,
                out=out,
            ),
        )


@dataclass(frozen=True)
class SparsePrefill(_SparseCase):
    """Many queries on one cache. Each keeps the share ``kept`` of the previous one's rows."""

    kept: float | None = None
    spread: bool = False

    family = "sparse-prefill"
    work = (
        "`sparse_attention` for 4096 queries on one cache of 49,152 rows, each 512 wide and both "
        "key and value. `h` is the number of heads and `k` the length of a list; `fp8` rows have "
        "528 bytes. Lists are sorted, random and independent, except that with `overlap` each "
        "keeps 80% of the one before. With `spread`, the same rows lie in pages all over a cache "
        "of 4 GiB. With `runs`, 3000 queries each list 512 runs of four of 32,768 rows. FlashMLA "
        "is given bfloat16 rows, and queries already padded to 64 heads."
    )

    @property
    @override
    def bytes_moved(self) -> int:
        return self._bytes_moved(min(self.cache_rows, self.queries * self.listed), self.listed)

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        if self.kept is None:
            lists = self._draw_lists(sampler)
        else:
            lists = self._drifting_lists(sampler, self.listed - round(self.kept * self.listed))
        k, lists = self._draw_cache(sampler, self.cache_rows), lists.sort().values
        if self.spread:
            k, lists = _spread(sampler, k, lists)
        return _Inputs(self._draw_queries(sampler), k, lists.int())

    def _drifting_lists(self, sampler: Sampler, redrawn: int) -> Tensor:
        # A list is the start of an order of all rows. Each step swaps some with rows from the rest.
        order = sampler.uniform(self.cache_rows).argsort()
        inside = sampler.subsets(self.queries, redrawn, self.listed)
        outside = sampler.subsets(self.queries, redrawn, self.cache_rows - self.listed)
        places = torch.cat((inside, self.listed + outside), dim=1)
        lists = order.new_empty(self.queries, self.listed)
        for rows, targets, sources in zip(lists, places, places.roll(redrawn, 1), strict=True):
            order.scatter_(0, targets, order.gather(0, sources))
            rows.copy_(order[: self.listed])
        return lists

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {"FlashMLA": self._flash_mla}

    def _flash_mla(self, inputs: _Inputs) -> Call:
        k = inputs.k if self.row_format is None else _decode_528(inputs.k)
        return flash_mla_prefill(inputs.q, k.flatten(0, 1), inputs.indices)


@dataclass(frozen=True)
class SparseDecode(_SparseCase):
    """One query a request, on its own part of a paged cache and, as in V4, a ``window`` too."""

    cache_rows: int = 8192
    window: int = 0

    family = "sparse-decode"
    work = (
        "`sparse_attention` for one query a request, which lists 2048 random rows of its own "
        "cache. `h` is the number of heads and `b` the batch. With `fp8` that cache has 8192 rows "
        "of 656 bytes and lists are unsorted; otherwise it has 12,288 rows of 512 bfloat16 values, "
        "lists are sorted, and FlashMLA runs its prefill kernel. `v4` is DeepSeek V4: rows of 584 "
        "bytes, a window of 128 in one cache and 512 of 8192 in another, and sinks. `b24` is "
        "GLM-5.3 Flash: 8192 rows of 528 bytes, of which a list has 512 sorted runs of four. "
        "FlashMLA is given its schedule, and queries already padded to 64 heads."
    )

    @property
    @override
    def bytes_moved(self) -> int:
        entries = self.window + self.listed
        return self._bytes_moved(self.queries * entries, entries)

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        q = self._draw_queries(sampler)
        k = self._draw_cache(sampler, self.queries * self.cache_rows)
        requests = torch.arange(self.queries, device=sampler.device)[:, None]
        lists = self._draw_lists(sampler)
        is_sorted = self.row_format is None or self.run > 1
        order = (lists if is_sorted else sampler.uniform(*lists.shape)).argsort()
        indices = (requests * self.cache_rows + lists.gather(1, order)).int()
        if not self.window:
            return _Inputs(q, k, indices)
        recent = self._draw_cache(sampler, self.queries * _WINDOW_PAGE_SIZE, _WINDOW_PAGE_SIZE)
        window = requests * _WINDOW_PAGE_SIZE + torch.arange(self.window, device=sampler.device)
        sinks = sampler.normal(self.heads, dtype=torch.float32)
        return _Inputs(q, recent, window.int(), onepass.KeyList(k, indices), sinks)

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        if self.row_format is None:
            return {"FlashMLA": lambda x: flash_mla_prefill(x.q, x.k.flatten(0, 1), x.indices)}
        return {} if self.row_format == "fp8_528" else {"FlashMLA": _flash_mla_decode}


def _spread(sampler: Sampler, pages: Tensor, lists: Tensor) -> tuple[Tensor, Tensor]:
    """Move pages to random places in a large cache, and return it with the lists to match."""
    cache = pages.new_empty(_LARGE_CACHE_BYTES // pages[0].nbytes, *pages.shape[1:])
    places = sampler.subsets(1, len(pages), len(cache))[0]
    cache[places] = pages
    return cache, places[lists // _PAGE_SIZE] * _PAGE_SIZE + lists % _PAGE_SIZE


def _key_size(row_format: RowFormat | None) -> int:
    return _VALUE_SIZE + (_ROPE_SIZE if row_format == "fp8_656" else 0)


def _encode(pages: Tensor, row_format: RowFormat | None) -> Tensor:
    """Store ``[pages, P, 1, Dk]`` in a row format."""
    if row_format is None:
        return pages
    cache = pages.new_empty(*pages.shape[:3], _ROW_BYTES[row_format], dtype=torch.uint8)
    rows = pages.flatten(0, 1)
    slots = torch.arange(len(rows), device=rows.device)
    onepass.sparse_append(rows, cache, slots, row_format=row_format)
    return cache


def _decode_528(rows: Tensor) -> Tensor:
    codes = rows[..., :_VALUE_SIZE].view(torch.float8_e4m3fn)
    scales = rows[..., _VALUE_SIZE:].view(torch.float32)
    return (codes.float() * scales.repeat_interleave(GROUP_SIZE, dim=-1)).bfloat16()


def _pad_heads(q: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor | None]:
    missing = -q.shape[1] % _FLASH_MLA_HEADS
    return pad(q, (0, 0, 0, missing)), None if sinks is None else pad(sinks, (0, missing))


def flash_mla_prefill(q: Tensor, k: Tensor, indices: Tensor, sinks: Tensor | None = None) -> Call:
    """Set up FlashMLA's prefill kernel on ``[T, H, D]``, ``[rows, 1, D]`` and ``[T, K]``."""
    from flash_mla import flash_mla_sparse_fwd  # type: ignore[import-not-found]

    padded, sinks = _pad_heads(q, sinks)
    heads, scale = q.shape[1], q.shape[2] ** -0.5
    return lambda: (
        flash_mla_sparse_fwd(padded, k, indices[:, None], scale, attn_sink=sinks)[0][:, :heads],
    )


def _flash_mla_decode(inputs: _Inputs) -> Call:
    from flash_mla import flash_mla_with_kvcache, get_mla_metadata

    q, k, indices, extra, sinks = inputs
    padded, sinks = _pad_heads(q, sinks)
    schedule, _ = get_mla_metadata()  # Filled in by the first call, which is not timed.

    def call() -> tuple[Tensor]:
        out, _ = flash_mla_with_kvcache(
            padded[:, None],
            k,
            block_table=None,
            cache_seqlens=None,
            head_dim_v=_VALUE_SIZE,
            tile_scheduler_metadata=schedule,
            is_fp8_kvcache=True,
            indices=indices[:, None],
            attn_sink=sinks,
            extra_k_cache=None if extra is None else extra.k,
            extra_indices_in_kvcache=None if extra is None else extra.indices[:, None],
        )
        return (out[:, 0, : q.shape[1]],)

    return call


class _AppendInputs(NamedTuple):
    rows: Tensor
    slots: Tensor


@dataclass(frozen=True)
class SparseAppend(Case[_AppendInputs]):
    """:func:`onepass.sparse_append` into random slots."""

    tokens: int

    family = "sparse-append"
    work = "`sparse_append`: quantise rows of 576 values, and store them as 656 bytes each."

    @property
    def _pages(self) -> int:
        return 1 + 2 * self.tokens // _PAGE_SIZE

    @property
    @override
    def bytes_moved(self) -> int:
        return self.tokens * (2 * _LATENT_WIDTH + _ROW_BYTES["fp8_656"] + 8)

    @override
    def inputs(self, sampler: Sampler) -> _AppendInputs:
        slots = sampler.uniform(self._pages * _PAGE_SIZE).argsort()[: self.tokens]
        return _AppendInputs(sampler.normal(self.tokens, _LATENT_WIDTH), slots)

    @override
    def ours(self, inputs: _AppendInputs) -> Call:
        rows, slots = inputs
        cache = rows.new_empty(self._pages, _PAGE_SIZE, 1, _ROW_BYTES["fp8_656"], dtype=torch.uint8)

        def call() -> tuple[Tensor]:
            onepass.sparse_append(rows, cache, slots, row_format="fp8_656")
            return (cache,)

        return call

    @override
    def peers(self) -> Mapping[str, Implementation[_AppendInputs]]:
        return {}


CASES = (
    SparsePrefill("h64-k2048", 64, 4096),
    SparsePrefill("h64-k640", 64, 4096, listed=640),
    SparsePrefill("h8-k2048", 8, 4096),
    SparsePrefill("h8-k2048-fp8", 8, 4096, "fp8_528"),
    SparsePrefill("h16-runs-fp8", 16, 3000, "fp8_528", cache_rows=32_768, run=4),
    SparsePrefill("h32-runs-fp8", 32, 3000, "fp8_528", cache_rows=32_768, run=4),
    SparsePrefill("h8-k2048-overlap", 8, 4096, kept=0.8),
    SparsePrefill("h8-k2048-spread", 8, 4096, spread=True),
    SparsePrefill("h8-k2048-overlap-spread", 8, 4096, kept=0.8, spread=True),
    SparseDecode("h8-b1-fp8", 8, 1, "fp8_656"),
    SparseDecode("h8-b32-fp8", 8, 32, "fp8_656"),
    SparseDecode("h8-b128-fp8", 8, 128, "fp8_656"),
    SparseDecode("h64-b32-fp8", 64, 32, "fp8_656"),
    SparseDecode("h16-b24-fp8", 16, 24, "fp8_528", run=4),
    SparseDecode("h32-b24-fp8", 32, 24, "fp8_528", run=4),
    SparseDecode("h8-b32", 8, 32, cache_rows=12_288),
    SparseDecode("h64-b32-v4", 64, 32, "fp8_584", listed=512, window=128),
)

SERIES = (
    Series("tokens", lambda n: SparseAppend("", n), (1, 65, 1057, 8192, 81_920)),
    Series(
        "h8-queries",
        lambda n: SparsePrefill("", 8, n),
        (65, 132, 133, 264, 265, 392, 393, 1057, 4096, 40_960),
    ),
    Series(
        "h8-overlap-queries",
        lambda n: SparsePrefill("", 8, n, kept=0.8),
        (392, 393, 528, 529, 1056, 1057),
    ),
    Series("h64-queries", lambda n: SparsePrefill("", 64, n), (132, 133, 265, 4096, 40_960)),
    Series(
        "q1024-heads",
        lambda n: SparsePrefill("", n, 1024),
        (8, 9, 16, 17, 32, 33, 64, 65, 128, 640),
    ),
    Series(
        "q1024-runs-fp8-heads",
        lambda n: SparsePrefill("", n, 1024, "fp8_528", run=4),
        (8, 9, 16, 17, 32, 33, 64),
    ),
    Series(
        "h8-q1024-k",
        lambda n: SparsePrefill("", 8, 1024, listed=n),
        (65, 640, 2048, 3072, 3073, 20_480),
    ),
    Series(
        "h8-fp8-batch",
        lambda n: SparseDecode("", 8, n, "fp8_656"),
        (1, 7, 8, 16, 17, 33, 34, 66, 67, 132, 133, 265, 1280),
    ),
    Series(
        "h64-fp8-batch",
        lambda n: SparseDecode("", 64, n, "fp8_656"),
        (1, 7, 8, 16, 17, 33, 34, 66, 67, 132, 133, 320),
    ),
    Series(
        "h8-b1-fp8-k",
        lambda n: SparseDecode("", 8, 1, "fp8_656", listed=n, cache_rows=32_768),
        (65, 511, 512, 2048, 20_480),
    ),
)
