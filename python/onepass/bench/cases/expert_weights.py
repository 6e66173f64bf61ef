"""Random weights for a rank's experts, in each format that checkpoints have."""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from onepass.bench.case import Sampler
from onepass.fp8 import GROUP_SIZE, Quantized

_MatricesT_co = TypeVar("_MatricesT_co", covariant=True)

_MXFP4_GROUP = 32
_E2M1_DEVIATION = 2.93  # Of the sixteen codes, taken equally often.
_E8M0_BIAS = 127


class WeightFormat(NamedTuple, Generic[_MatricesT_co]):
    """How to draw a stack of matrices that keeps a row's variance, and what a weight takes."""

    draw: Callable[[Sampler, int, int, int], _MatricesT_co]
    weight_bytes: float

    def experts(
        self, sampler: Sampler, count: int, hidden: int, width: int
    ) -> tuple[_MatricesT_co, _MatricesT_co]:
        """Draw the gate-up matrices and the down matrices."""
        gate_up = self.draw(sampler, count, 2 * width, hidden)
        return gate_up, self.draw(sampler, count, hidden, width)

    def expert_bytes(self, hidden: int, width: int) -> float:
        """Return the size of one expert."""
        return 3 * hidden * width * self.weight_bytes


def _plain(sampler: Sampler, count: int, rows: int, columns: int) -> Tensor:
    return sampler.normal(count, rows, columns).mul_(columns**-0.5)


def _fp8(sampler: Sampler, count: int, rows: int, columns: int) -> Quantized:
    deviation = 64
    codes = sampler.normal(count, rows, columns).mul_(deviation).to(torch.float8_e4m3fn)
    blocks = sampler.uniform(count, rows // GROUP_SIZE, columns // GROUP_SIZE)
    return codes, (blocks + 0.5) * columns**-0.5 / deviation


def _mxfp4(sampler: Sampler, count: int, rows: int, columns: int) -> Quantized:
    codes = sampler.bytes(count, rows, columns // 2)
    factors = sampler.uniform(count, rows, columns // _MXFP4_GROUP) + 0.5
    exponents = (factors * columns**-0.5 / _E2M1_DEVIATION).log2().round()
    return codes, (exponents + _E8M0_BIAS).to(torch.uint8)


BF16 = WeightFormat(_plain, 2)
FP8 = WeightFormat(_fp8, 1)  # The scales add one part in 4096.
MXFP4 = WeightFormat(_mxfp4, 1 / 2 + 1 / _MXFP4_GROUP)
