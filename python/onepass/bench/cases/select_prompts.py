"""The lightning indexer on a prefill batch, in the layouts that a server has."""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.bench.cases.select_keys import PACKED_KEY_BYTES, PAGE_SIZE
from onepass.select import KEY_SIZE

_HEADS = 32
_POOL_SIZE = 4
_MILLION_KEYS = _POOL_SIZE * 2**20  # In tokens.


class _Inputs(NamedTuple):
    q: Tensor
    weights: Tensor
    cache: Tensor
    cache_scales: Tensor
    table: Tensor
    seq_lens: Tensor
    cu_seqlens: Tensor


@dataclass(frozen=True)
class SelectPrompts(Case[_Inputs]):
    """:func:`onepass.select_keys` on the newest ``tokens`` of requests of these ``lengths``."""

    lengths: tuple[int, ...]
    tokens: tuple[int, ...]
    room: int = 0  # How many tokens the table covers, if more than the longest request has.
    k: int = 512

    family = "select-prompts"
    work = (
        "`select_keys` as SGLang calls it for GLM-5.3 Flash: 32 bf16 heads that it rotates and "
        "quantises, FP8 keys on shuffled pages of 16, and the best 512 pools listed as rows. `t` "
        "is a prompt's length, or with `l` the last chunk of a longer one. `ragged` has 32 chunks "
        "of 256 tokens, in requests of 1K to 32K. With `padded`, the page table has room for 2^20 "
        "keys a request."
    )
    fp8_products = True

    @property
    def _width(self) -> int:
        return (self.k + 1) * _POOL_SIZE - 1

    @property
    def _scored(self) -> list[int]:
        """How many pools each token sees, of the tokens that have a choice to make."""
        requests = zip(self.lengths, self.tokens, strict=True)
        seen = ((length - i) // _POOL_SIZE for length, count in requests for i in range(count))
        return [pools for pools in seen if pools > self.k]

    @property
    @override
    def bytes_moved(self) -> int:
        queries = len(self._scored) * _HEADS * (2 * KEY_SIZE + 4)
        keys = sum(pools for length in self.lengths if (pools := length // _POOL_SIZE) > self.k)
        return queries + keys * PACKED_KEY_BYTES + sum(self.tokens) * 4 * self._width

    @property
    @override
    def flops(self) -> int | None:
        return 2 * sum(self._scored) * _HEADS * KEY_SIZE or None

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        counts = [-(-length // PAGE_SIZE) for length in self.lengths]
        pages = sampler.uniform(sum(counts)).argsort().int()
        table = pages.new_zeros(len(counts), max(self.room // PAGE_SIZE, *counts))
        for row, own in zip(table, pages.split(counts), strict=True):
            row[: len(own)] = own
        packed = sampler.bytes(-(-len(pages) // _POOL_SIZE), PAGE_SIZE, PACKED_KEY_BYTES)
        cache, scales = onepass.split_select_cache(packed)
        cache.copy_(sampler.normal(*cache.shape))
        scales.copy_(0.5 + sampler.uniform(*scales.shape))
        q = sampler.normal(sum(self.tokens), _HEADS, KEY_SIZE)
        weights = sampler.normal(*q.shape[:-1], dtype=torch.float32)
        starts = sampler.integers([0, *itertools.accumulate(self.tokens)])
        return _Inputs(q, weights, cache, scales, table, sampler.integers(self.lengths), starts)

    @override
    def ours(self, inputs: _Inputs) -> Call:
        select = functools.partial(
            onepass.select_keys,
            *(inputs.q, inputs.weights, inputs.cache, inputs.seq_lens, self.k),
            cache_scales=inputs.cache_scales,
            cu_seqlens=inputs.cu_seqlens,
            page_table=inputs.table,
            table_page_size=PAGE_SIZE // _POOL_SIZE,
            pool_size=_POOL_SIZE,
            hadamard=True,
            ue8m0=True,
            listing="tokens_and_tail",
            row_table=inputs.table,
            row_page_size=PAGE_SIZE,
            out=inputs.table.new_empty(len(inputs.q), self._width),
        )
        return lambda: (select(),)

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {}


_RAGGED = (tuple(range(1024, 32_769, 1024)), (256,) * 32)

CASES = (
    SelectPrompts("t2048", (2048,), (2048,)),
    SelectPrompts("t2048-padded", (2048,), (2048,), _MILLION_KEYS),
    SelectPrompts("t8192", (8192,), (8192,)),
    SelectPrompts("t8192-padded", (8192,), (8192,), _MILLION_KEYS),
    SelectPrompts("t8192-l32768", (32_768,), (8192,)),
    SelectPrompts("t8192-l131072", (2**17,), (8192,)),
    SelectPrompts("ragged", *_RAGGED),
    SelectPrompts("ragged-padded", *_RAGGED, _MILLION_KEYS),
)

SERIES = (
    Series(
        "l8192-room131072-tokens",
        lambda n: SelectPrompts("", (8192,), (n,), 2**17),
        (128, 512, 659, 660, 2048, 8192),
    ),
)
