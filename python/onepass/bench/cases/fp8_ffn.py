"""A block-scaled FP8 feed-forward layer: its first half, and all of it."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.bench.cases import lightllm, vllm_decode
from onepass.bench.cases.ffn import LIMIT, dequantized, power_of_two_scales
from onepass.fp8 import GROUP_SIZE, Quantized, empty_quantized

_HIDDEN = 4096
_SCALE_BYTES = 4
_SPECIALISED = {(1536, 1)}  # vLLM's kernels take only a rank's share of a dense layer.

_Inputs = tuple[Quantized, ...]
"""The codes and scales of the tokens, and then those of each weight."""

_Activation = Callable[[Tensor], Quantized]
"""A quantising SwiGLU, which an unfused chain puts after the first product."""


@dataclass(frozen=True)
class _Fp8Layer(Case[_Inputs]):
    width: int
    tokens: int

    tolerance = 0.1  # Another order of summation moves some codes by one step.
    fp8_products = True

    @property
    @abstractmethod
    def _weight_shapes(self) -> Sequence[tuple[int, int]]: ...

    @property
    def _weight_count(self) -> int:
        return sum(rows * columns for rows, columns in self._weight_shapes)

    @property
    def _input_bytes(self) -> int:
        blocks = self._weight_count // GROUP_SIZE**2
        return self._quantized_bytes(_HIDDEN) + self._weight_count + _SCALE_BYTES * blocks

    def _quantized_bytes(self, width: int) -> int:
        return self.tokens * (width + _SCALE_BYTES * width // GROUP_SIZE)

    @property
    @override
    def flops(self) -> int:
        return 2 * self.tokens * self._weight_count

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        codes, scales = quantize_blocks(sampler.normal(self.tokens, _HIDDEN), block_rows=1)
        _, aligned = empty_quantized(codes.shape, codes.device, scale_layout="tma_aligned")
        weights = (
            quantize_blocks(sampler.normal(rows, columns) * columns**-0.5, block_rows=GROUP_SIZE)
            for rows, columns in self._weight_shapes
        )
        return (codes, aligned.copy_(scales)), *weights

    def _empty_activations(self, device: torch.device) -> Quantized:
        return empty_quantized((self.tokens, self.width), device, scale_layout="tma_aligned")

    @abstractmethod
    def _chain(self, activation: _Activation, inputs: _Inputs) -> Call: ...

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        ours = partial(onepass.swiglu_quant, limit=LIMIT, ue8m0=True, scale_layout="tma_aligned")
        theirs = partial(lightllm.swiglu_quant, limit=LIMIT)
        return {
            "DeepGEMM + swiglu_quant": partial(self._chain, ours),
            "DeepGEMM + LightLLM": partial(self._chain, theirs),
        }


@dataclass(frozen=True)
class GateUp(_Fp8Layer):
    """:func:`onepass.fp8_gate_up`, with the output that DeepGEMM's down projection takes."""

    family = "gate-up"
    work = (
        "`fp8_gate_up`: the block-scaled FP8 gate and up projections from a hidden size of 4096, "
        "then the work of `swiglu-quant`. `i` is the output width and `t` the number of tokens. "
        "The input is e4m3 with TMA-aligned scales, and every scale is a power of two. Weights are "
        "normal values of variance 1 / their row length, quantised in blocks of 128 by 128. "
        "DeepGEMM's product alone does less than we do: it stops at the bfloat16 projections."
    )

    @property
    @override
    def _weight_shapes(self) -> Sequence[tuple[int, int]]:
        return ((2 * self.width, _HIDDEN),)

    @property
    @override
    def bytes_moved(self) -> int:
        return self._input_bytes + self._quantized_bytes(self.width)

    @override
    def ours(self, inputs: _Inputs) -> Call:
        x, gate_up = inputs
        out = self._empty_activations(x[0].device)
        return lambda: onepass.fp8_gate_up(x, gate_up, limit=LIMIT, ue8m0=True, out=out)

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {
            **super().peers(),
            "DeepGEMM, product alone": lambda inputs: deep_gemm_product(*inputs),
        }

    @override
    def decode(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        if len(results) == 1:  # The product alone is judged by what follows from it.
            results = onepass.swiglu_quant(results[0], limit=LIMIT, ue8m0=True)
        return (dequantized(*results),)

    @override
    def _chain(self, activation: _Activation, inputs: _Inputs) -> Call:
        product = deep_gemm_product(*inputs)
        return lambda: activation(*product())


@dataclass(frozen=True)
class Fp8Ffn(_Fp8Layer):
    """:func:`onepass.fp8_ffn` on tokens that are already quantised."""

    family = "fp8-ffn"
    work = (
        "`fp8_ffn`: the work of `gate-up`, then the down projection to bfloat16. In GLM-5.3 Flash "
        "`i12288` is a dense layer, `i2048` the shared expert, and `i1536` and `i256` an eighth of "
        "each. The unfused chains put our `swiglu_quant`, or LightLLM's kernel, between DeepGEMM's "
        "two products. Dependent launch is off, so no call starts on its weights before the last "
        "has ended. vLLM's kernels turn it on, and also quantise the tokens."
    )

    @property
    @override
    def _weight_shapes(self) -> Sequence[tuple[int, int]]:
        return (2 * self.width, _HIDDEN), (_HIDDEN, self.width)

    @property
    @override
    def bytes_moved(self) -> int:
        return self._input_bytes + 2 * self.tokens * _HIDDEN

    @override
    def ours(self, inputs: _Inputs) -> Call:
        x, gate_up, down = inputs
        out = torch.empty_like(x[0], dtype=torch.bfloat16)
        return lambda: (onepass.fp8_ffn(x, gate_up, down, limit=LIMIT, ue8m0=True, out=out),)

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        if (self.width, self.tokens) not in _SPECIALISED:
            return super().peers()
        return {**super().peers(), vllm_decode.NAME: _vllm}

    @override
    def _chain(self, activation: _Activation, inputs: _Inputs) -> Call:
        x, gate_up, down = inputs
        first_product = deep_gemm_product(x, gate_up)

        def call() -> Sequence[Tensor]:
            second_product = deep_gemm_product(activation(*first_product()), down)
            return second_product()

        return call


def _vllm(inputs: _Inputs) -> Call:
    x, gate_up, down = inputs
    # With scales that are powers of two, these tokens quantise to the same values again.
    return vllm_decode.dense_ffn(dequantized(*x).bfloat16(), gate_up, down, LIMIT)


def quantize_blocks(values: Tensor, block_rows: int) -> Quantized:
    """Return e4m3 codes, and a power of two for each block of so many rows and 128 columns."""
    blocks = values.view(len(values) // block_rows, block_rows, -1, GROUP_SIZE)
    scales = power_of_two_scales(blocks.abs().amax((1, 3)).float())
    codes = (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn)
    return codes.view(values.shape), scales


def deep_gemm_product(x: Quantized, weight: Quantized) -> Call:
    """Set up DeepGEMM's product, with a bfloat16 result."""
    from deep_gemm import fp8_gemm_nt  # type: ignore[import-not-found]

    out = x[0].new_empty(len(x[0]), len(weight[0]), dtype=torch.bfloat16)

    def call() -> tuple[Tensor]:
        fp8_gemm_nt(x, weight, out)
        return (out,)

    return call


_TOKENS_BY_WIDTH = {12288: (1, 64, 256, 1024, 8192), 2048: (1, 64, 8192), 1536: (1,), 256: (1,)}

CASES = (
    *(GateUp(f"i{width}-t8192", width, 8192) for width in (12288, 2048)),
    *(
        Fp8Ffn(f"i{width}-t{tokens}", width, tokens)
        for width, counts in _TOKENS_BY_WIDTH.items()
        for tokens in counts
    ),
)

SERIES = (
    Series("i12288-tokens", lambda n: GateUp("", 12_288, n), (1, 64, 65, 256, 257, 8192, 81_920)),
    Series(
        "i12288-tokens",
        lambda n: Fp8Ffn("", 12_288, n),
        (1, 8, 9, 32, 33, 64, 65, 128, 129, 256, 257, 512, 513, 1024, 1025, 8192, 81_920),
    ),
    Series(
        "i2048-tokens",
        lambda n: Fp8Ffn("", 2048, n),
        (1, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 1024, 1025, 8192),
    ),
    Series(
        "t1-width",
        lambda n: Fp8Ffn("", n, 1),
        (256, 2048, 2176, 4224, 4352, 8448, 8576, 16_896, 17_024, 122_880),
    ),
)
