"""The projections of a decode step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.bench.cases import vllm_decode
from onepass.bench.cases.fp8_ffn import deep_gemm_product, quantize_blocks
from onepass.fp8 import GROUP_SIZE, Quantized

_EPS = 1e-6
_FP8 = torch.float8_e4m3fn


class Weight(NamedTuple):
    """The shape of one of a call's weights, whose rows are as long as a token."""

    rows: int
    dtype: torch.dtype = torch.bfloat16

    @property
    def result_dtype(self) -> torch.dtype:
        """The type of its product."""
        return torch.float32 if self.dtype == torch.float32 else torch.bfloat16


class _Inputs(NamedTuple):
    x: Tensor
    weights: tuple[Tensor | Quantized, ...]
    norm_weight: Tensor | None


@dataclass(frozen=True)
class Linear(Case[_Inputs]):
    """:func:`onepass.linear`. With ``heads``, each has its own weights and part of a token."""

    tokens: int
    width: int
    weights: tuple[Weight, ...]
    normed: bool = False
    heads: int | None = None

    family = "linear"
    work = (
        "`linear` on `t` tokens. All but the last two are a TP8 rank of GLM-5.3 Flash. `kda-in` is "
        "3336 rows of 4096, and `kda-out` 4096 of 1024. `sparse-in` is four weights with rows of "
        "4096: 2048 in FP8, twice 128, and 32 in float32. `sparse-q` is an RMSNorm of width 1536, "
        "then 2048 rows in FP8 and 4096 in bfloat16. `per-head` is 512 rows of 256 for each of 8 "
        "heads. `llama-gate-up` is Llama 8B's 28,672 rows of 4096. `fp8-prompt` is 4096 rows of "
        "4096 in FP8, with the quantisation of its tokens. cuBLAS is called through "
        "PyTorch, once for each type of weight. An FP8 weight gets SGLang's quantisation and then "
        "DeepGEMM, and the peer's norm is our `rms_norm`. Dependent launch is off, so no call "
        "starts on its weights before the last has ended. vLLM's kernels turn it on."
    )
    absent_peers: ClassVar = {"SGLang's own matrix-vector kernels": "no adapter in this benchmark"}

    @property
    def _head_axes(self) -> tuple[int, ...]:
        return () if self.heads is None else (self.heads,)

    @property
    @override
    def bytes_moved(self) -> int:
        total = 2 * self.tokens * self.width
        for weight in self.weights:
            values = weight.rows * self.width
            scales = 4 * values // GROUP_SIZE**2 if weight.dtype == _FP8 else 0
            results = self.tokens * weight.rows * weight.result_dtype.itemsize
            total += values * weight.dtype.itemsize + scales + results
        return (self.heads or 1) * total + 2 * self.width * self.normed

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        def draw(weight: Weight) -> Tensor | Quantized:
            shape = (*self._head_axes, weight.rows, self.width)
            values = sampler.normal(*shape, dtype=weight.result_dtype).mul_(self.width**-0.5)
            return quantize_blocks(values, GROUP_SIZE) if weight.dtype == _FP8 else values

        return _Inputs(
            x=sampler.normal(self.tokens, *self._head_axes, self.width),
            weights=tuple(map(draw, self.weights)),
            norm_weight=sampler.normal(self.width) if self.normed else None,
        )

    @override
    def ours(self, inputs: _Inputs) -> Call:
        x, weights, norm_weight = inputs
        out = [x.new_empty(*x.shape[:-1], w.rows, dtype=w.result_dtype) for w in self.weights]
        return lambda: onepass.linear(x, *weights, norm_weight=norm_weight, norm_eps=_EPS, out=out)

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        has_fp8 = any(weight.dtype == _FP8 for weight in self.weights)
        if has_fp8:
            return {"DeepGEMM + cuBLAS": self._unfused}
        if self.tokens not in vllm_decode.SKINNY_TOKENS:
            return {"cuBLAS": self._unfused}
        return {"cuBLAS": self._unfused, vllm_decode.NAME: _vllm}

    @override
    def decode(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        return (torch.cat([result.float() for result in results], dim=-1),)

    def _unfused(self, inputs: _Inputs) -> Call:
        x, weights, norm_weight = inputs
        y = x if norm_weight is None else torch.empty_like(x)
        products = [
            _cublas(y, weight) if isinstance(weight, Tensor) else _quantized_product(y, weight)
            for weight in _stacked(weights)
        ]

        def call() -> list[Tensor]:
            if norm_weight is not None:
                onepass.rms_norm(x, norm_weight, _EPS, out=y)
            return [result for product in products for result in product()]

        return call


def _vllm(inputs: _Inputs) -> Call:
    (weight,) = inputs.weights
    assert isinstance(weight, Tensor)
    return vllm_decode.projection(inputs.x, weight)


def _stacked(weights: Sequence[Tensor | Quantized]) -> list[Tensor | Quantized]:
    """Join neighbouring weights of one type, as an engine does when it loads them."""
    stacks: list[Tensor | Quantized] = []
    for weight in weights:
        last = stacks[-1] if stacks else None
        if isinstance(last, Tensor) and isinstance(weight, Tensor) and last.dtype == weight.dtype:
            stacks[-1] = torch.cat((last, weight), dim=-2)
        else:
            stacks.append(weight)
    return stacks


def _cublas(x: Tensor, weight: Tensor) -> Call:
    if weight.dim() == 3:
        return lambda: (torch.bmm(x.transpose(0, 1), weight.mT).transpose(0, 1),)
    return lambda: (torch.nn.functional.linear(x.to(weight.dtype), weight),)


def _sglang_quantize(x: Tensor) -> Quantized:
    from sglang.kernels.ops.quantization.fp8_kernel import sglang_per_token_group_quant_fp8

    codes, scales = sglang_per_token_group_quant_fp8(
        x, GROUP_SIZE, column_major_scales=True, scale_tma_aligned=True
    )
    return codes, scales


def _quantized_product(x: Tensor, weight: Quantized) -> Call:
    def call() -> Sequence[Tensor]:
        product = deep_gemm_product(_sglang_quantize(x), weight)
        return product()

    return call


@dataclass(frozen=True)
class Fp8Prompt(Linear):
    """So many tokens that the tensor cores set the floor."""

    fp8_products = True

    @property
    @override
    def flops(self) -> int:
        return 2 * self.tokens * self.width * sum(weight.rows for weight in self.weights)


def _at(case: Linear, tokens: int) -> Linear:
    return replace(case, variant=f"{case.variant}-t{tokens}", tokens=tokens)


_KDA_IN = Linear("kda-in", 1, 4096, (Weight(3336),))
_KDA_OUT = Linear("kda-out", 1, 1024, (Weight(4096),))
_SPARSE_IN = Linear(
    "sparse-in", 1, 4096, (Weight(2048, _FP8), Weight(128), Weight(128), Weight(32, torch.float32))
)
_SPARSE_Q = Linear("sparse-q", 1, 1536, (Weight(2048, _FP8), Weight(4096)), normed=True)
_PER_HEAD = Linear("per-head", 1, 256, (Weight(512),), heads=8)
_GATE_UP = Linear("llama-gate-up", 1, 4096, (Weight(28_672),))

CASES = (
    *(_at(_KDA_IN, tokens) for tokens in (1, 32, 64)),
    *(_at(case, n) for case in (_KDA_OUT, _SPARSE_IN, _SPARSE_Q, _PER_HEAD) for n in (1, 32)),
    *(_at(_GATE_UP, tokens) for tokens in (1, 16)),
    Fp8Prompt("fp8-prompt-t8192", 8192, 4096, (Weight(4096, _FP8),)),
)

_TOKENS = (1, 8, 9, 16, 17, 32, 33, 64)

SERIES = (
    Series("kda-in-tokens", lambda n: _at(_KDA_IN, n), _TOKENS),
    Series("sparse-in-tokens", lambda n: _at(_SPARSE_IN, n), _TOKENS),
    Series("sparse-q-tokens", lambda n: _at(_SPARSE_Q, n), _TOKENS),
    Series(
        "t1-rows",
        lambda n: Linear("", 1, 4096, (Weight(n),)),
        (32, 512, 2112, 2128, 4224, 4240, 8448, 8464, 28_672, 286_720),
    ),
    Series(
        "t16-fp8-width",
        lambda n: Linear("", 16, n, (Weight(4096, _FP8),)),
        (128, 1024, 1536, 4096, 4224, 14_336, 40_960),
    ),
)
