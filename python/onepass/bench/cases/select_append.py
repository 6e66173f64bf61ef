"""Keeping the indexer's cache up to date during decode."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.bench.cases.select_keys import PACKED_KEY_BYTES, PAGE_SIZE, shuffled_table
from onepass.select import KEY_SIZE

_POOL_SIZE = 4
_PAGES_EACH = 8


class _Inputs(NamedTuple):
    projection: Tensor
    recent: Tensor
    parameters: Tensor
    packed: Tensor
    page_table: Tensor
    seq_lens: Tensor


@dataclass(frozen=True)
class SelectAppend(Case[_Inputs]):
    """:func:`onepass.select_append` with all of GLM-5.3 Flash's stages."""

    batch: int
    tokens: int = 1

    family = "select-append"
    work = (
        "`select_append`: one new token for each of `b` requests. A quarter of them complete a "
        "pool of 4, whose keys are normalised, averaged under their gates and stored as FP8."
    )
    absent_peers: ClassVar = {"SGLang's and vLLM's kernels": "ship only inside those engines"}

    @property
    @override
    def bytes_moved(self) -> int:
        token = 2 * 2 * KEY_SIZE  # A key and a gate.
        pool = (_POOL_SIZE - 1) * token + PACKED_KEY_BYTES
        parameters = 4 * (_POOL_SIZE + 2) * KEY_SIZE
        tokens = self.batch * self.tokens
        return 2 * tokens * token + tokens // _POOL_SIZE * pool + parameters

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        pages_each = _PAGES_EACH + self.tokens // (PAGE_SIZE * _POOL_SIZE)
        table = shuffled_table(sampler, self.batch, pages_each)
        longest = pages_each * PAGE_SIZE * _POOL_SIZE
        return _Inputs(
            sampler.normal(self.batch, self.tokens, 2 * KEY_SIZE),
            sampler.normal(self.batch, _POOL_SIZE - 1, 2, KEY_SIZE),
            sampler.normal(2 + _POOL_SIZE, KEY_SIZE, dtype=torch.float32),
            table.new_zeros(table.numel(), PAGE_SIZE, PACKED_KEY_BYTES, dtype=torch.uint8),
            table,
            sampler.integers(range(longest, longest - self.batch, -1)),
        )

    @override
    def ours(self, inputs: _Inputs) -> Call:
        keys, gates = inputs.projection.chunk(2, -1)
        cache, scales = onepass.split_select_cache(inputs.packed)
        append = functools.partial(
            onepass.select_append,
            *(keys, cache, inputs.seq_lens),
            cache_scales=scales,
            page_table=inputs.page_table,
            norm_weight=inputs.parameters[0],
            norm_bias=inputs.parameters[1],
            pool_size=_POOL_SIZE,
            gates=gates,
            position_bias=inputs.parameters[2:],
            recent=inputs.recent,
        )

        def call() -> tuple[Tensor, ...]:
            append()
            return cache, scales, inputs.recent

        return call

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {}


CASES = (SelectAppend("b32", 32),)

SERIES = (
    Series("batch", lambda n: SelectAppend("", n), (1, 32, 133, 320)),
    Series("b1-tokens", lambda n: SelectAppend("", 1, n), (4, 257, 4096, 40_960)),
)
