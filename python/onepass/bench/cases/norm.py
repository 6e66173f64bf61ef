"""RMSNorm, and a multi-token-prediction layer's input norms, alone and with the projection."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.bench.cases import lightllm
from onepass.bench.peers import compiled

_WIDTH = 4096
_EPS = 1e-5


class _Inputs(NamedTuple):
    embeddings: Tensor
    hidden: Tensor
    embedding_weight: Tensor
    hidden_weight: Tensor
    final_weight: Tensor


@dataclass(frozen=True)
class MtpNorm(Case[_Inputs]):
    """:func:`onepass.mtp_norm` with all three norms and write-back."""

    tokens: int
    width: int = _WIDTH

    family = "mtp-norm"
    work = (
        "`mtp_norm`: three RMSNorms of width 4096 and the concatenation, with both inputs written "
        "back. `t` is the number of tokens."
    )

    @property
    @override
    def bytes_moved(self) -> int:
        rows = 6 * self.tokens + 3  # Two inputs, each read once and written twice; three weights.
        return 2 * rows * self.width

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        rows = (sampler.normal(self.tokens, self.width) for _ in range(2))
        # Every replay multiplies the inputs by the weights again. Only ±1 keeps them normal.
        weights = (sampler.normal(self.width).sign() for _ in range(3))
        return _Inputs(*rows, *weights)

    @override
    def ours(self, inputs: _Inputs) -> Call:
        embeddings, hidden, embedding_weight, hidden_weight, final_weight = inputs
        out = hidden.new_empty(self.tokens, 2 * self.width)

        def call() -> tuple[Tensor, ...]:
            onepass.mtp_norm(
                embeddings,
                hidden,
                embedding_weight,
                hidden_weight,
                _EPS,
                final_weight=final_weight,
                write_back=True,
                out=out,
            )
            return out, embeddings, hidden

        return call

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {
            lightllm.NAME: _lightllm,
            "torch.compile": lambda inputs: compiled(_plain_mtp_norm, inputs),
        }


def _lightllm(inputs: _Inputs) -> Call:
    embeddings, hidden, *weights, final_weight = inputs
    return lightllm.mtp_norm(embeddings, hidden, final_weight, *weights, eps=_EPS)


class _ProjectInputs(NamedTuple):
    norms: _Inputs
    weight: Tensor


@dataclass(frozen=True)
class MtpProject(Case[_ProjectInputs]):
    """:func:`onepass.mtp_project` with all three norms and write-back."""

    tokens: int
    width: int = _WIDTH

    family = "mtp-project"
    work = (
        "`mtp_project`: the work of `mtp-norm`, then the projection from 8192 to 4096. The peers "
        "are unfused chains. The first, our `mtp_norm` and `torch.mm`, is also what `mtp_project` "
        "runs above 64 tokens."
    )

    @property
    @override
    def bytes_moved(self) -> int:
        rows = 5 * self.tokens + 3  # Two inputs, each read and written; the output; three weights.
        return 2 * (rows + 2 * self.width) * self.width

    @property
    @override
    def flops(self) -> int:
        return 2 * self.tokens * 2 * self.width * self.width

    @property
    def _norms(self) -> MtpNorm:
        return MtpNorm(self.variant, self.tokens, self.width)

    @override
    def inputs(self, sampler: Sampler) -> _ProjectInputs:
        weight = sampler.normal(self.width, 2 * self.width) * (2 * self.width) ** -0.5
        return _ProjectInputs(self._norms.inputs(sampler), weight)

    @override
    def ours(self, inputs: _ProjectInputs) -> Call:
        (embeddings, hidden, embedding_weight, hidden_weight, final_weight), weight = inputs
        out = torch.empty_like(hidden)

        def call() -> tuple[Tensor, ...]:
            onepass.mtp_project(
                embeddings,
                hidden,
                embedding_weight,
                hidden_weight,
                weight,
                _EPS,
                final_weight=final_weight,
                write_back=True,
                out=out,
            )
            return out, embeddings, hidden

        return call

    @override
    def peers(self) -> Mapping[str, Implementation[_ProjectInputs]]:
        return {
            "mtp_norm + cuBLAS": partial(_unfused, self._norms.ours),
            "LightLLM + cuBLAS": partial(_unfused, _lightllm),
        }


def _unfused(set_up_norms: Implementation[_Inputs], inputs: _ProjectInputs) -> Call:
    norms, out = set_up_norms(inputs.norms), torch.empty_like(inputs.norms.hidden)

    def call() -> tuple[Tensor, ...]:
        joined, *written_back = norms()
        return torch.mm(joined, inputs.weight.T, out=out), *written_back

    return call


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + _EPS) * weight).to(x.dtype)


def _plain_mtp_norm(inputs: _Inputs) -> tuple[Tensor, ...]:
    embeddings = _rms_norm(inputs.embeddings, inputs.embedding_weight)
    hidden = _rms_norm(_rms_norm(inputs.hidden, inputs.final_weight), inputs.hidden_weight)
    out = torch.cat((embeddings, hidden), dim=-1)
    return out, inputs.embeddings.copy_(embeddings), inputs.hidden.copy_(hidden)


class _NormInputs(NamedTuple):
    x: Tensor
    weight: Tensor
    residual: Tensor


@dataclass(frozen=True)
class RmsNorm(Case[_NormInputs]):
    """:func:`onepass.rms_norm` with a residual."""

    tokens: int
    width: int = _WIDTH

    family = "rms-norm"
    work = "`rms_norm`: add to the residual in place, and normalise the sum."

    @property
    @override
    def bytes_moved(self) -> int:
        return 2 * (4 * self.tokens + 1) * self.width

    @override
    def inputs(self, sampler: Sampler) -> _NormInputs:
        x, residual = sampler.normal(2, self.tokens, self.width)
        return _NormInputs(x, sampler.normal(self.width), residual)

    @override
    def ours(self, inputs: _NormInputs) -> Call:
        x, weight, residual = inputs
        out = torch.empty_like(x)
        return lambda: (onepass.rms_norm(x, weight, _EPS, residual=residual, out=out), residual)

    @override
    def peers(self) -> Mapping[str, Implementation[_NormInputs]]:
        return {}


CASES = tuple(
    case(f"t{tokens}", tokens) for case in (MtpNorm, MtpProject) for tokens in (1, 64, 8192)
)

SERIES = (
    Series("tokens", lambda n: RmsNorm("", n), (1, 132, 133, 1057, 8192, 81_920)),
    Series(
        "t8192-width",
        lambda n: RmsNorm("", 8192, n),
        (64, 128, 136, 512, 520, 2880, 4096, 8192, 8200, 16_384),
    ),
    Series("tokens", lambda n: MtpNorm("", n), (1, 66, 67, 529, 8192, 81_920)),
    Series("t2048-width", lambda n: MtpNorm("", 2048, n), (512, 520, 4096, 7168, 16_384)),
    Series("tokens", lambda n: MtpProject("", n), (1, 8, 9, 32, 33, 64, 65, 257, 8192, 81_920)),
    Series(
        "t1-width",
        lambda n: MtpProject("", 1, n),
        (1024, 2048, 2176, 4224, 4352, 7168, 8448, 8576, 16_384),
    ),
)
