"""A routed mixture of experts, from the router's choices to the combined result."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.bench.cases.ffn import LIMIT
from onepass.fp8 import GROUP_SIZE, Quantized

_TOP_K = 8


class _Inputs(NamedTuple):
    x: Tensor
    weights: Tensor
    ids: Tensor
    gate_up: Tensor | Quantized
    down: Tensor | Quantized


@dataclass(frozen=True)
class Experts(Case[_Inputs]):
    """:func:`onepass.moe` on a rank that holds the first ``local`` of the experts."""

    tokens: int
    experts: int = 288
    local: int = 288
    hidden: int = 4096
    width: int = 256
    is_skewed: bool = False

    family = "moe"
    work = (
        "`moe`: each of `t` tokens takes 8 experts at random, with SwiGLU clamped at 10. `tp8` and "
        "`tp4` are ranks of GLM-5.3 Flash in FP8, with 288 experts of width 256 or 512 at a hidden "
        "size of 4096. `ep8` has 36 of them at their whole width of 2048. `bf16` is Qwen3.5 35B: "
        "256 experts of width 512 at 2048. With `skewed`, expert e is chosen in proportion to "
        "1 / (e + 1)^2, so the first takes nearly every token. Bytes are those of uniform routing."
    )
    tolerance = 0.1  # Another order of summation moves some codes by one step.
    fp8_products = True

    @property
    @override
    def bytes_moved(self) -> int:
        touched = self.local * (1 - (1 - _TOP_K / self.experts) ** self.tokens)
        weight_bytes = 3 * self.hidden * self.width * (1 if self.fp8_products else 2)
        return round(touched * weight_bytes) + 4 * self.tokens * self.hidden

    @property
    @override
    def flops(self) -> int:
        return 6 * self.hidden * self.width * self.tokens * _TOP_K * self.local // self.experts

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        # The first arrivals of exponential clocks are a sample without replacement.
        arrivals = -sampler.uniform(self.tokens, self.experts).log()
        if self.is_skewed:
            arrivals *= torch.arange(1, self.experts + 1, device=sampler.device) ** 2
        return _Inputs(
            x=sampler.normal(self.tokens, self.hidden),
            weights=sampler.uniform(self.tokens, _TOP_K),
            ids=arrivals.topk(_TOP_K, largest=False).indices.int(),
            gate_up=self._matrices(sampler, 2 * self.width, self.hidden),
            down=self._matrices(sampler, self.hidden, self.width),
        )

    @override
    def ours(self, inputs: _Inputs) -> Call:
        out = torch.empty_like(inputs.x)
        return lambda: (onepass.moe(*inputs, limit=LIMIT, out=out),)

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {"SGLang": self._sglang}

    def _sglang(self, inputs: _Inputs) -> Call:
        from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts_impl
        from sglang.srt.runtime_context import get_context, get_parallel

        # Under expert parallelism, the engine's dispatcher marks the other ranks' experts.
        x, weights, ids, gate_up, down = inputs
        ids = ids.where(ids < self.local, -1)
        options: dict[str, object] = {"filter_expert": self.local < self.experts}
        if self.fp8_products:
            (gate_up, options["w1_scale"]), (down, options["w2_scale"]) = gate_up, down
            options |= {"use_fp8_w8a8": True, "block_shape": [GROUP_SIZE, GROUP_SIZE]}
        get_context().override_server_args().install()

        def call() -> tuple[Tensor]:
            with get_parallel().override(tp_group=None, attn_cp_size=1):
                operands = (x, gate_up, down, weights, ids)
                return (fused_experts_impl(*operands, swiglu_limit=LIMIT, **options),)

        return call

    def _matrices(self, sampler: Sampler, rows: int, columns: int) -> Tensor | Quantized:
        values = sampler.normal(self.local, rows, columns)
        if not self.fp8_products:
            return values.mul_(columns**-0.5)
        deviation = 64
        blocks = sampler.uniform(self.local, rows // GROUP_SIZE, columns // GROUP_SIZE)
        codes = values.mul_(deviation).to(torch.float8_e4m3fn)
        return codes, (blocks + 0.5) * columns**-0.5 / deviation


@dataclass(frozen=True)
class PlainExperts(Experts):
    """The same with bfloat16 weights."""

    fp8_products = False


_TP8 = Experts("tp8", 0)
_EP8 = Experts("ep8", 0, local=36, width=2048)
_BF16 = PlainExperts("bf16", 0, experts=256, local=256, hidden=2048, width=512)

CASES = tuple(
    replace(rank, variant=f"{rank.variant}-t{tokens}", tokens=tokens)
    for rank, counts in (
        (_TP8, (1, 8, 32, 256, 2048, 8192)),
        (Experts("tp8-skewed", 0, is_skewed=True), (8192,)),
        (Experts("tp4", 0, width=512), (32, 8192)),
        (_EP8, (1, 32, 2048, 8192)),
        (_BF16, (1, 32, 8192)),
    )
    for tokens in counts
)

SERIES = (
    Series("tp8-tokens", lambda n: replace(_TP8, tokens=n), (1, 9, 10, 256, 8192, 81_920)),
    Series("ep8-tokens", lambda n: replace(_EP8, tokens=n), (1, 9, 10, 256, 8192, 81_920)),
)
