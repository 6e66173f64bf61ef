"""Masked attention from one query to thousands, and from sparse masks to dense ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series

_COLUMNS = 8192
_HEADS = 8
_HEAD_SIZE = 512


class _Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    mask: Tensor


@dataclass(frozen=True)
class MaskedSweep(Case[_Inputs]):
    """:func:`onepass.masked_attention` where each query sees one column in ``sparsity``."""

    queries: int
    sparsity: int

    family = "masked-sweep"
    work = (
        "`masked_attention` for 8 heads on 8192 rows, each 512 wide and both key and value. Each "
        "query sees the given share of them, at random and independently of the other queries."
    )

    @property
    @override
    def cell(self) -> tuple[str, str]:
        queries = "1 query" if self.queries == 1 else f"{self.queries} queries"
        return queries, "all" if self.sparsity == 1 else f"1/{self.sparsity}"

    @property
    @override
    def bytes_moved(self) -> int:
        seen = round(_COLUMNS * (1 - (1 - 1 / self.sparsity) ** self.queries))  # On average.
        return 2 * (self.queries * _COLUMNS + (seen + 2 * self.queries * _HEADS) * _HEAD_SIZE)

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        visible = sampler.uniform(1, self.queries, _COLUMNS) < 1 / self.sparsity
        return _Inputs(
            sampler.normal(1, self.queries, _HEADS, _HEAD_SIZE),
            sampler.normal(1, _COLUMNS, 1, _HEAD_SIZE),
            torch.where(visible, 0.0, -math.inf).half(),
        )

    @override
    def ours(self, inputs: _Inputs) -> Call:
        q, k, mask = inputs
        out = torch.empty_like(q)
        return lambda: (onepass.masked_attention(q, k, k, mask, scale=_HEAD_SIZE**-0.5, out=out),)

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {}


CASES = tuple(
    MaskedSweep(f"q{queries}-s{sparsity}", queries, sparsity)
    for queries in (1, 8, 16, 32, 64, 128, 256, 512, 2048)
    for sparsity in (64, 8, 4, 2, 1)
)

SERIES = (
    Series(
        "dense-queries",
        lambda n: MaskedSweep("", n, 1),
        (1, 8, 16, 24, 25, 33, 65, 133, 257, 528, 529, 1056, 1057),
    ),
)
