"""A router, from the tokens to their experts and weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.bench.cases import sglang_moe

_TOP_K = 8
_SCALE = 2.5


class _Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor


@dataclass(frozen=True)
class Route(Case[_Inputs]):
    """:func:`onepass.route` as GLM-5.3 Flash uses it."""

    tokens: int
    experts: int = 288
    hidden: int = 4096

    family = "route"
    work = (
        "`route`: GLM-5.3 Flash's router on `t` tokens. It takes 288 float32 logits from a hidden "
        "size of 4096, ranks their sigmoids plus a bias, and normalises the best 8. SGLang "
        "multiplies with a kernel of its own up to 16 tokens and with cuBLAS above, and then runs "
        "its fused top-k."
    )
    tolerance = 1e-3

    @property
    @override
    def bytes_moved(self) -> int:
        matrices = 2 * self.hidden * (self.tokens + self.experts)
        return matrices + 4 * self.experts + 8 * self.tokens * _TOP_K

    @property
    @override
    def flops(self) -> int:
        return 2 * self.tokens * self.experts * self.hidden

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        return _Inputs(
            x=sampler.normal(self.tokens, self.hidden),
            weight=sampler.normal(self.experts, self.hidden).mul_(self.hidden**-0.5),
            bias=sampler.normal(self.experts, dtype=torch.float32).mul_(0.02),
        )

    @override
    def ours(self, inputs: _Inputs) -> Call:
        x, weight, bias = inputs
        weights = bias.new_empty(self.tokens, _TOP_K)
        out = weights, torch.empty_like(weights, dtype=torch.int32)
        return lambda: onepass.route(x, weight, _TOP_K, bias=bias, scale=_SCALE, out=out)

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {"SGLang": lambda inputs: sglang_moe.router(*inputs, _TOP_K, _SCALE)}

    @override
    def compared(self, inputs: _Inputs, results: Sequence[Tensor]) -> Sequence[Tensor]:
        # Another order of summation swaps experts that nearly tie. So what must agree is how good
        # the chosen are, and how their weights relate to their own scores.
        weights, ids = results[0], results[1].long()
        scores = (inputs.x.double() @ inputs.weight.double().T).sigmoid().gather(1, ids)
        merits = (scores + inputs.bias[ids]).sort().values
        return merits, weights * scores.sum(1, keepdim=True) / scores


CASES = tuple(Route(f"t{tokens}", tokens) for tokens in (1, 32, 256, 2048, 8192))

SERIES = (
    Series(
        "e288-tokens",
        lambda n: Route("", n),
        (1, 8, 32, 33, 256, 257, 1536, 1537, 3072, 3073, 8192, 8448, 8449, 81_920),
    ),
    Series("t32-experts", lambda n: Route("", 32, n), (8, 128, 288, 512, 1024)),
    Series("t8192-experts", lambda n: Route("", 8192, n), (8, 128, 129, 256, 257, 288, 289, 1024)),
)
