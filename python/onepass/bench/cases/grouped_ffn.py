"""Experts on rows that an all-to-all exchange has already grouped."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.bench.cases import sglang_moe
from onepass.bench.cases.expert_weights import FP8
from onepass.bench.cases.ffn import LIMIT
from onepass.bench.cases.sglang_moe import Grouped, Rank
from onepass.fp8 import GROUP_SIZE

_ALIGNMENT = 128
_EXPERTS = 288
_TOP_K = 8


@dataclass(frozen=True)
class GroupedFfn(Case[Grouped]):
    """:func:`onepass.grouped_ffn` on one rank's share of the tokens of all ranks."""

    tokens: int
    is_expanded: bool
    local: int = 36
    hidden: int = 4096
    width: int = 2048

    family = "grouped-ffn"
    work = (
        "`grouped_ffn`: the 36 FP8 experts of `moe/ep8`, on FP8 rows as DeepEP delivers them when "
        "all ranks together have `t` tokens. `low-latency` has room for `t` rows for each expert, "
        "of which about 28 are filled. `expanded` has about `t` rows in all, and each expert's "
        "start at a multiple of 128. The results are not weighted. The peer is SGLang's runner: "
        "DeepGEMM's two masked or contiguous products, and the engine's kernels between them."
    )
    tolerance = 0.1  # Another order of summation moves some codes by one step.
    fp8_products = True

    @property
    def counts(self) -> list[int]:
        """Each expert's rows. They decide a shape, so all input sets have the same."""
        chosen = Sampler("cpu").uniform(self.tokens, self.local) < _TOP_K / _EXPERTS
        return chosen.sum(0).tolist()

    @property
    def _starts(self) -> list[int]:
        """Each expert's first row, and then the number of rows."""
        rooms = (
            -(-count // _ALIGNMENT) * _ALIGNMENT if self.is_expanded else self.tokens
            for count in self.counts
        )
        return list(itertools.accumulate(rooms, initial=0))

    @property
    def _ends(self) -> list[int]:
        return [start + count for start, count in zip(self._starts, self.counts, strict=False)]

    @property
    @override
    def bytes_moved(self) -> int:
        weights = sum(map(bool, self.counts)) * FP8.expert_bytes(self.hidden, self.width)
        return round(weights) + sum(self.counts) * (3 * self.hidden + 4 * self.hidden // GROUP_SIZE)

    @property
    @override
    def flops(self) -> int:
        return 6 * self.hidden * self.width * sum(self.counts)

    @override
    def inputs(self, sampler: Sampler) -> Grouped:
        rows = (self._starts[-1],) if self.is_expanded else (self.local, self.tokens)
        deviation = 64
        codes = sampler.normal(*rows, self.hidden).mul_(deviation).to(torch.float8_e4m3fn)
        scales = (sampler.uniform(*rows, self.hidden // GROUP_SIZE) + 0.5) / deviation
        return Grouped(
            (codes, scales.mT.contiguous().mT),  # DeepEP writes them by column, for DeepGEMM.
            *FP8.experts(sampler, self.local, self.hidden, self.width),
            sampler.integers(self._ends if self.is_expanded else self.counts),
        )

    @override
    def ours(self, inputs: Grouped) -> Call:
        x, gate_up, down, bounds = inputs
        counts, ends = (None, bounds) if self.is_expanded else (bounds, None)
        alignment = _ALIGNMENT if self.is_expanded else 1
        out = torch.empty_like(x[0], dtype=torch.bfloat16)
        return lambda: (
            onepass.grouped_ffn(
                x,
                gate_up,
                down,
                counts=counts,
                ends=ends,
                alignment=alignment,
                limit=LIMIT,
                out=out,
            ),
        )

    @override
    def peers(self) -> Mapping[str, Implementation[Grouped]]:
        rank = Rank(_EXPERTS, self.local, self.hidden, self.width, _TOP_K)
        if self.is_expanded:
            return {"DeepGEMM": partial(sglang_moe.deep_gemm_expanded, rank, alignment=_ALIGNMENT)}
        return {"DeepGEMM": partial(sglang_moe.deep_gemm_low_latency, rank)}

    @override
    def decode(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        rows = results[0].flatten(0, -2)  # Those of no expert hold anything.
        spans = zip(self._starts, self._ends, strict=False)
        return (torch.cat([rows[start:end] for start, end in spans]),)


CASES = (
    GroupedFfn("low-latency-t1024", 1024, is_expanded=False),
    GroupedFfn("expanded-t8192", 8192, is_expanded=True),
)

SERIES = (
    Series(
        "low-latency-tokens",
        lambda n: GroupedFfn("", n, is_expanded=False),
        (8, 64, 256, 1024, 4096, 10_240),
    ),
    Series(
        "expanded-tokens",
        lambda n: GroupedFfn("", n, is_expanded=True),
        (8, 256, 2048, 8192, 81_920),
    ),
)
