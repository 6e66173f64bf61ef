"""SwiGLU, with FP8 quantisation and for the experts of a mixture."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import silu
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.bench.cases import lightllm
from onepass.bench.peers import compiled
from onepass.fp8 import GROUP_SIZE, empty_quantized

LIMIT = 10.0
_E4M3_MAX = 448.0
_MANTISSA_BITS = (1 << 23) - 1


@dataclass(frozen=True)
class SwigluQuant(Case[Tensor]):
    """:func:`onepass.swiglu_quant` as DeepGEMM's down projection takes it on Hopper."""

    width: int
    tokens: int

    family = "swiglu-quant"
    work = (
        "`swiglu_quant`: SwiGLU clamped at 10, then e4m3 codes with TMA-aligned UE8M0 scales. `i` "
        "is the output width and `t` the number of tokens."
    )
    tolerance = 0.1  # Inductor drops the 16-bit roundings, which moves some codes by one step.

    @property
    @override
    def bytes_moved(self) -> int:
        values = self.tokens * self.width
        return (2 + 2 + 1) * values + 4 * values // GROUP_SIZE

    @override
    def inputs(self, sampler: Sampler) -> Tensor:
        return sampler.normal(self.tokens, 2 * self.width)

    @override
    def ours(self, inputs: Tensor) -> Call:
        out = self._empty_output(inputs.device)
        return lambda: onepass.swiglu_quant(inputs, limit=LIMIT, ue8m0=True, out=out)

    @override
    def peers(self) -> Mapping[str, Implementation[Tensor]]:
        return {
            lightllm.NAME: lambda inputs: partial(lightllm.swiglu_quant, inputs, LIMIT),
            "torch.compile": self._torch_compile,
        }

    @override
    def decode(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        return (dequantized(*results),)

    def _empty_output(self, device: torch.device) -> tuple[Tensor, Tensor]:
        return empty_quantized((self.tokens, self.width), device, scale_layout="tma_aligned")

    def _torch_compile(self, gate_up: Tensor) -> Call:
        _, scales = self._empty_output(gate_up.device)
        return compiled(_plain_swiglu_quant, gate_up, scales)


def dequantized(codes: Tensor, scales: Tensor) -> Tensor:
    """Return the float32 values of codes that have one scale for each group of a row."""
    return codes.float() * scales.repeat_interleave(GROUP_SIZE, dim=-1)


def power_of_two_scales(amax: Tensor) -> Tensor:
    """Return the UE8M0 scales, in float32, of groups with these largest magnitudes."""
    exact = amax.clamp(min=1e-10) / _E4M3_MAX
    return ((exact.view(torch.int32) + _MANTISSA_BITS) & ~_MANTISSA_BITS).view(exact.dtype)


def _plain_swiglu_quant(gate_up: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = gate_up.chunk(2, dim=-1)
    product = silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT)
    groups = product.float().unflatten(-1, (-1, GROUP_SIZE))
    power_of_two = power_of_two_scales(groups.abs().amax(-1))
    codes = (groups / power_of_two[..., None]).to(torch.float8_e4m3fn)
    return codes.flatten(-2), scales.copy_(power_of_two)


@dataclass(frozen=True)
class ExpertSwiglu(Case[Tensor]):
    """:func:`onepass.swiglu` on the first ``live`` of each expert's rows."""

    experts: int
    live: int
    rows: int = 256
    width: int = 2048

    family = "swiglu"
    work = "`swiglu` with `counts`, and 16-bit results."

    @property
    @override
    def bytes_moved(self) -> int:
        return 2 * 3 * self.experts * self.live * self.width

    @override
    def inputs(self, sampler: Sampler) -> Tensor:
        return sampler.normal(self.experts, self.rows, 2 * self.width)

    @override
    def ours(self, inputs: Tensor) -> Call:
        counts = inputs.new_full((self.experts,), self.live, dtype=torch.int32)
        out = inputs.new_empty(self.experts, self.rows, self.width)
        return lambda: (onepass.swiglu(inputs, counts=counts, out=out),)

    @override
    def peers(self) -> Mapping[str, Implementation[Tensor]]:
        return {}


CASES = tuple(
    SwigluQuant(f"i{width}-t{tokens}", width, tokens)
    for width, tokens in ((12288, 1), (12288, 64), (12288, 8192), (2048, 8192))
)

SERIES = (
    Series("e32-rows", lambda n: ExpertSwiglu("", 32, n), (1, 9, 65, 256)),
    Series("r16-experts", lambda n: ExpertSwiglu("", n, 16), (1, 8, 33, 257)),
    Series("i12288-tokens", lambda n: SwigluQuant("", 12_288, n), (1, 65, 257, 8192, 81_920)),
    Series("t2048-width", lambda n: SwigluQuant("", n, 2048), (128, 1152, 12_288, 122_880)),
)
