"""A routed mixture of experts, from the router's choices to the combined result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal

import torch
from torch import Tensor
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.bench.cases import sglang_moe, vllm_decode
from onepass.bench.cases.expert_weights import BF16, FP8, MXFP4, WeightFormat
from onepass.bench.cases.ffn import LIMIT
from onepass.bench.cases.sglang_moe import Rank, Routed
from onepass.fp8 import Quantized

_DRAWS = 48  # Of a routing, among which the most typical is taken.
_SPECIALISED_WIDTH, _SPECIALISED_TOKENS = 512, 64  # vLLM's kernels are for decode on a TP4 rank.


@dataclass(frozen=True)
class Experts(Case[Routed]):
    """:func:`onepass.moe` on a rank that holds the first ``local`` of the experts."""

    tokens: int
    experts: int = 288
    local: int = 288
    hidden: int = 4096
    width: int = 256
    top_k: int = 8
    routing: Literal["uniform", "skewed", "one"] = "uniform"

    family = "moe"
    work = (
        "`moe`: each of `t` tokens takes 8 experts at random, with SwiGLU clamped at 10. `tp8` and "
        "`tp4` are ranks of GLM-5.3 Flash in FP8, with 288 experts of width 256 or 512 at a hidden "
        "size of 4096. `ep8` has 36 of them at their whole width of 2048. `bf16` is Qwen3.5 35B: "
        "256 experts of width 512 at 2048. `mxfp4` is a TP8 rank of DeepSeek V4 Flash: 6 of 256 "
        "experts of width 256 at 4096, on bfloat16 activations. With `skewed`, expert e is chosen "
        "in proportion to 1 / (e + 1)^2, so the first takes nearly every token. With `one`, it "
        "takes every token and the other routes are uniform. Bytes are those that uniform routing "
        "is expected to touch. A few input sets do not average that out, so each has the routing, "
        f"of {_DRAWS} drawn, whose number of local experts in use is nearest the expectation. A "
        "single token's is taken as drawn: under `ep8`, a third of those have no local route. "
        "Three peers are SGLang's runners. `SGLang` is its default, in Triton. `DeepGEMM` "
        "has memory to spare, so it takes the masked layout under `ep8`; narrower experts allow "
        "only the contiguous one. Marlin's weights are repacked beforehand. vLLM's kernels add a "
        "shared expert, and leave the weighted sum to its all-reduce."
    )
    absent_peers: ClassVar = {"FlashInfer and Alpha-MoE": "their FP8 kernels have no clamp"}
    tolerance = 0.1  # Another order of summation moves some codes by one step.
    fp8_products = True
    weight_format: ClassVar[WeightFormat[Tensor | Quantized]] = FP8

    @property
    def expected_experts(self) -> float:
        """How many local experts get a token under uniform routing, on average."""
        return self.local * (1 - (1 - self.top_k / self.experts) ** self.tokens)

    @property
    @override
    def bytes_moved(self) -> int:
        expert_bytes = self.weight_format.expert_bytes(self.hidden, self.width)
        return round(self.expected_experts * expert_bytes) + 4 * self.tokens * self.hidden

    @property
    @override
    def flops(self) -> int:
        return 6 * self.hidden * self.width * self.tokens * self.top_k * self.local // self.experts

    @override
    def inputs(self, sampler: Sampler) -> Routed:
        ids = self.draw_ids(sampler)
        return Routed(
            sampler.normal(self.tokens, self.hidden),
            sampler.uniform(self.tokens, self.top_k),
            ids,
            *self.weight_format.experts(sampler, self.local, self.hidden, self.width),
        )

    def draw_ids(self, sampler: Sampler) -> Tensor:
        """Draw each token's experts."""
        leaves_some_idle = self.expected_experts < self.local - 0.5
        draws = _DRAWS if self.routing == "uniform" and self.tokens > 1 and leaves_some_idle else 1
        # The first arrivals of exponential clocks are a sample without replacement.
        arrivals = -sampler.uniform(draws, self.tokens, self.experts).log()
        if self.routing == "skewed":
            arrivals *= torch.arange(1, self.experts + 1, device=sampler.device) ** 2
        elif self.routing == "one":
            arrivals[..., 0] = 0
        ids = arrivals.topk(self.top_k, largest=False).indices
        in_use = ids.new_zeros(draws, self.experts).scatter_(1, ids.flatten(1), 1)
        distances = (in_use[:, : self.local].sum(1) - self.expected_experts).abs()
        return ids[distances.argmin(0, keepdim=True)][0].int()

    @override
    def ours(self, inputs: Routed) -> Call:
        out = torch.empty_like(inputs.x)
        return lambda: (onepass.moe(*inputs, limit=LIMIT, out=out),)

    @override
    def peers(self) -> Mapping[str, Implementation[Routed]]:
        runners = {
            "SGLang": partial(sglang_moe.triton, self._rank),
            "DeepGEMM": partial(sglang_moe.deep_gemm, self._rank),
        }
        if self.width != _SPECIALISED_WIDTH or self.tokens > _SPECIALISED_TOKENS:
            return runners
        return {**runners, vllm_decode.NAME: _vllm}

    @override
    def compared(self, inputs: Routed, results: Sequence[Tensor]) -> Sequence[Tensor]:
        (out,) = results
        if out.dim() == 2:
            return results
        return ((inputs.weights[..., None] * out).sum(1),)  # The peer stops before the sum.

    @property
    def _rank(self) -> Rank:
        return Rank(self.experts, self.local, self.hidden, self.width, self.top_k)


def _vllm(inputs: Routed) -> Call:
    x, _, ids, gate_up, down = inputs
    assert isinstance(gate_up, tuple)
    assert isinstance(down, tuple)
    return vllm_decode.experts(x, ids, gate_up, down, LIMIT)


@dataclass(frozen=True)
class PlainExperts(Experts):
    """The same with bfloat16 weights."""

    absent_peers: ClassVar = {"FlashInfer": "the benchmark does not drive it"}
    fp8_products = False
    weight_format = BF16

    @override
    def peers(self) -> Mapping[str, Implementation[Routed]]:
        return {"SGLang": partial(sglang_moe.triton, self._rank)}


@dataclass(frozen=True)
class Mxfp4Experts(Experts):
    """The same with MXFP4 weights."""

    absent_peers: ClassVar = {"Humming and FlashInfer": "the benchmark does not drive them"}
    fp8_products = False
    weight_format = MXFP4

    @override
    def peers(self) -> Mapping[str, Implementation[Routed]]:
        return {"Marlin": partial(sglang_moe.marlin, self._rank)}


_TP8 = Experts("tp8", 0)
_EP8 = Experts("ep8", 0, local=36, width=2048)
_BF16 = PlainExperts("bf16", 0, experts=256, local=256, hidden=2048, width=512)
_MXFP4 = Mxfp4Experts("mxfp4", 0, experts=256, local=256, top_k=6)

CASES = tuple(
    replace(rank, variant=f"{rank.variant}-t{tokens}", tokens=tokens)
    for rank, counts in (
        (_TP8, (1, 8, 32, 256, 2048, 8192)),
        (Experts("tp8-skewed", 0, routing="skewed"), (8192,)),
        (Experts("tp8-one", 0, routing="one"), (8192,)),
        (Experts("tp4", 0, width=512), (32, 8192)),
        (_EP8, (1, 32, 2048, 8192)),
        (_BF16, (1, 32, 8192)),
        (_MXFP4, (1, 32, 8192)),
    )
    for tokens in counts
)

SERIES = (
    Series("tp8-tokens", lambda n: replace(_TP8, tokens=n), (1, 12, 13, 256, 8192, 81_920)),
    Series("ep8-tokens", lambda n: replace(_EP8, tokens=n), (1, 12, 13, 256, 8192, 81_920)),
    Series("mxfp4-tokens", lambda n: replace(_MXFP4, tokens=n), (1, 21, 22, 256, 8192, 81_920)),
)
