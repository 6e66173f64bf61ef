"""The best columns of each row of scores."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series


@dataclass(frozen=True)
class TopK(Case[Tensor]):
    """:func:`onepass.top_k` on whole rows."""

    rows: int
    columns: int
    k: int

    family = "top-k"
    work = (
        "`top_k`: the best `k` of `n` normal float32 scores in each of `r` rows. We list them in "
        "order and break ties by index; the peers do neither. FlashInfer's is "
        "`top_k_ragged_transform`, which like ours writes no values. For the best 512 in 16 or "
        "more rows it prefers a sampled kernel, which needs nvidia-cutlass-dsl. Unless that is "
        "among the versions above, its times here and in `select-keys` may understate it."
    )
    tolerance = 0.0

    @property
    @override
    def bytes_moved(self) -> int:
        return 4 * self.rows * (self.columns + self.k)

    @override
    def inputs(self, sampler: Sampler) -> Tensor:
        return sampler.normal(self.rows, self.columns, dtype=torch.float32)

    @override
    def ours(self, inputs: Tensor) -> Call:
        out = inputs.new_empty(self.rows, self.k, dtype=torch.int32)
        return lambda: (onepass.top_k(inputs, self.k, out=out),)

    @override
    def peers(self) -> Mapping[str, Implementation[Tensor]]:
        return {"torch.topk": self._torch, "FlashInfer": self._flashinfer}

    @override
    def compared(self, inputs: Tensor, results: Sequence[Tensor]) -> Sequence[Tensor]:
        return (inputs.gather(1, results[0].long()).sort().values,)

    def _torch(self, scores: Tensor) -> Call:
        return lambda: (scores.topk(self.k, sorted=False).indices,)

    def _flashinfer(self, scores: Tensor) -> Call:
        from flashinfer import top_k_ragged_transform  # type: ignore[import-not-found]

        offsets = scores.new_zeros(self.rows, dtype=torch.int32)
        lengths = offsets + self.columns
        return lambda: (top_k_ragged_transform(scores, offsets, lengths, self.k),)


CASES = tuple(
    TopK(f"r{rows}-n{columns}-k{k}", rows, columns, k)
    for rows, columns, k in (
        (4096, 12_288, 512),
        (1, 32_768, 512),
        (1, 2**20, 2048),
        (64, 2**17, 2048),
    )
)

SERIES = (
    Series(
        "n32768-rows",
        lambda n: TopK("", n, 32_768, 512),
        (1, 33, 34, 66, 67, 132, 133, 264, 265, 527, 528, 4096, 40_960),
    ),
    Series(
        "r1-columns",
        lambda n: TopK("", 1, n, 512),
        (1024, 16_352, 16_384, 32_768, 32_769, 2**17, 2**20, 2**22),
    ),
    Series(
        "r512-columns",
        lambda n: TopK("", 512, n, 512),
        (1024, 12_288, 16_384, 16_385, 2**17, 2**17 + 1, 2**20),
    ),
    Series("r64-n131072-k", lambda n: TopK("", 64, 2**17, n), (1, 65, 2048, 20_480)),
)
