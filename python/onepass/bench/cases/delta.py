"""The convolution and norm that precede Kimi Delta Attention's recurrence."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.bench.cases import lightllm
from onepass.bench.peers import compiled
from onepass.delta import HEAD_SIZE

TAPS = 4
HISTORY = TAPS - 1
RAGGED = (1300, 547, 2048, 963, 271, 3063)
_FLA_CHUNK = 64


class _Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    conv_states: Tensor
    cu_seqlens: Tensor
    slots: Tensor
    has_history: Tensor


@dataclass(frozen=True)
class KdaPrepare(Case[_Inputs]):
    """:func:`onepass.kda_prepare`. The results are q, k and v, then the history of each."""

    heads: int
    lengths: tuple[int, ...]

    family = "kda-prepare"
    work = (
        "`kda_prepare`: causal convolution with history, SiLU, Q/K norm and history update, on a "
        "slice of a projection whose rows hold 385 H + 256 values. `h` is the number of heads H "
        "and `t` the length of one sequence; `ragged` is six sequences of 271 to 3063 tokens, 8192 "
        "in all. FLA runs its convolution on q, k and v and its norm on q and k."
    )

    @property
    def _channels(self) -> int:
        return 3 * self.heads * HEAD_SIZE

    @property
    @override
    def bytes_moved(self) -> int:
        read_and_written = sum(self.lengths) + HISTORY * len(self.lengths)
        return 2 * self._channels * (2 * read_and_written + TAPS)

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        sequences = len(self.lengths)
        # The same projection also yields a beta logit per head and two low-rank gates.
        projection = sampler.normal(sum(self.lengths), self._channels + self.heads + 2 * HEAD_SIZE)
        return _Inputs(
            x=projection[:, : self._channels],
            weight=sampler.normal(self._channels, TAPS),
            conv_states=sampler.normal(sequences, self._channels, HISTORY),
            cu_seqlens=sampler.integers([0, *itertools.accumulate(self.lengths)]),
            slots=sampler.integers(range(sequences)),
            has_history=sampler.integers([1] * sequences).bool(),
        )

    @override
    def ours(self, inputs: _Inputs) -> Call:
        q, k, v = (inputs.x.new_empty(len(inputs.x), self.heads, HEAD_SIZE) for _ in range(3))
        histories = inputs.conv_states.chunk(3, dim=1)
        return lambda: (*onepass.kda_prepare(*inputs, out=(q, k, v)), *histories)

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {lightllm.NAME: _lightllm, "FLA": _fla, "torch.compile": _torch_compile}


def fla_convolution(
    parts: Sequence[Tensor], weight: Tensor, history: Tensor, cu_seqlens: Tensor | None
) -> Call:
    """Set up FLA's convolution and SiLU of q, k and v, which are each ``[B, T, channels]``.

    The call returns them as ``[B, T, H, 128]``, and then the new history of each.
    """
    from fla.modules import convolution  # type: ignore[import-not-found]
    from fla.ops.utils import prepare_chunk_indices  # type: ignore[import-not-found]

    widths = [part.shape[-1] for part in parts]
    # FLA's state has a column per tap, and is handed over already gathered from the pool.
    states = [pad(state, (1, 0)).contiguous() for state in history.split(widths, dim=1)]
    arguments = list(zip(parts, weight.split(widths), states, strict=True))
    chunk_indices = None if cu_seqlens is None else prepare_chunk_indices(cu_seqlens, _FLA_CHUNK)

    def convolve(x: Tensor, weight: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        if x.shape[1] == 1:
            y, state = convolution.causal_conv1d_update(x, state, weight=weight, activation="silu")
        else:
            y, state = convolution.causal_conv1d(
                x,
                weight,
                initial_state=state,
                output_final_state=True,
                activation="silu",
                cu_seqlens=cu_seqlens,
                chunk_indices=chunk_indices,
            )
        return y.unflatten(-1, (-1, HEAD_SIZE)), state[..., 1:]

    def call() -> tuple[Tensor, ...]:
        outputs, histories = zip(*itertools.starmap(convolve, arguments), strict=True)
        return *outputs, *histories

    return call


def _fla(inputs: _Inputs) -> Call:
    from fla.modules.l2norm import l2norm  # type: ignore[import-not-found]

    parts = inputs.x[None].chunk(3, dim=-1)
    convolve = fla_convolution(parts, inputs.weight, inputs.conv_states, inputs.cu_seqlens)

    def call() -> tuple[Tensor, ...]:
        q, k, v, *histories = convolve()
        return l2norm(q[0]), l2norm(k[0]), v[0], *histories

    return call


def _lightllm(inputs: _Inputs) -> Call:
    return _with_histories(inputs, lightllm.kda_prepare(*inputs))


def _torch_compile(inputs: _Inputs) -> Call:
    return _with_histories(inputs, compiled(_plain_kda_prepare, inputs))


def _with_histories(inputs: _Inputs, prepare: Call) -> Call:
    histories = inputs.conv_states.chunk(3, dim=1)
    return lambda: (*prepare(), *histories)


def _plain_qkv(rows: Tensor, weight: Tensor) -> list[Tensor]:
    """Turn ``[..., 3 + T, C]``, history first, into q, k and v ``[..., T, H, 128]``."""
    tokens = rows.shape[-2] - HISTORY
    parts = []
    for x, taps, name in zip(rows.chunk(3, dim=-1), weight.chunk(3), "qkv", strict=True):
        products = [x.narrow(-2, tap, tokens).float() * taps[:, tap] for tap in range(TAPS)]
        y = silu(sum(products[1:], products[0])).unflatten(-1, (-1, HEAD_SIZE))
        if name != "v":
            y = y * torch.rsqrt(y.square().sum(-1, keepdim=True) + 1e-6)
        parts.append(y.to(rows.dtype))
    return parts


def _plain_kda_prepare(inputs: _Inputs) -> list[Tensor]:
    # One pass as if all were one sequence, then each sequence's first rows again with its history:
    # far fewer kernels than a loop over sequences. Each must have three tokens or more.
    x, weight, conv_states, cu_seqlens, slots, has_history = inputs
    steps = torch.arange(HISTORY, device=x.device)
    first_rows = cu_seqlens[:-1, None] + steps
    last_rows = cu_seqlens[1:, None] + steps - HISTORY
    history = torch.where(has_history[:, None, None], conv_states[slots].mT, 0)
    parts = _plain_qkv(pad(x, (0, 0, HISTORY, 0)), weight)
    starts = _plain_qkv(torch.cat((history, x[first_rows]), dim=1), weight)
    for part, start in zip(parts, starts, strict=True):
        part[first_rows] = start
    conv_states[slots] = x[last_rows].mT
    return parts


CASES = (
    KdaPrepare("h64-t8192", 64, (8192,)),
    KdaPrepare("h64-t2048", 64, (2048,)),
    KdaPrepare("h64-ragged", 64, RAGGED),
    KdaPrepare("h8-t8192", 8, (8192,)),
)

SERIES = (
    Series("h64-tokens", lambda n: KdaPrepare("", 64, (n,)), (1, 9, 65, 257, 2048, 81_920)),
    Series("t2048-heads", lambda n: KdaPrepare("", n, (2048,)), (1, 8, 9, 64, 640)),
    Series("h64-t16-sequences", lambda n: KdaPrepare("", 64, (16,) * n), (1, 65, 512)),
)
