"""The input norm of a multi-token-prediction layer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler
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

    family = "mtp-norm"
    work = (
        "`mtp_norm`: three RMSNorms of width 4096 and the concatenation, with both inputs written "
        "back. `t` is the number of tokens."
    )
    absent_peers: ClassVar = {"LightLLM's fused kernel": "ships only inside that engine"}

    @property
    @override
    def bytes_moved(self) -> int:
        rows = 6 * self.tokens + 3  # Two inputs, each read once and written twice; three weights.
        return 2 * rows * _WIDTH

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        rows = (sampler.normal(self.tokens, _WIDTH) for _ in range(2))
        # Every replay multiplies the inputs by the weights again. Only ±1 keeps them normal.
        weights = (sampler.normal(_WIDTH).sign() for _ in range(3))
        return _Inputs(*rows, *weights)

    @override
    def ours(self, inputs: _Inputs) -> Call:
        embeddings, hidden, embedding_weight, hidden_weight, final_weight = inputs
        out = hidden.new_empty(self.tokens, 2 * _WIDTH)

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
        return {"torch.compile": lambda inputs: compiled(_plain_mtp_norm, inputs)}


def _rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + _EPS) * weight).to(x.dtype)


def _plain_mtp_norm(inputs: _Inputs) -> tuple[Tensor, ...]:
    embeddings = _rms_norm(inputs.embeddings, inputs.embedding_weight)
    hidden = _rms_norm(_rms_norm(inputs.hidden, inputs.final_weight), inputs.hidden_weight)
    out = torch.cat((embeddings, hidden), dim=-1)
    return out, inputs.embeddings.copy_(embeddings), inputs.hidden.copy_(hidden)


CASES = tuple(MtpNorm(f"t{tokens}", tokens) for tokens in (1, 64, 8192))
