"""The ops that no patched model uses, at GLM-5.3 Flash's shapes, against plain PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from onepass.delta import HEAD_SIZE, kda_prepare
from onepass.demo.measure import Comparison, difference, say, show, timed
from onepass.ffn import swiglu_quant
from onepass.fp8 import GROUP_SIZE
from onepass.norm import mtp_norm

_T = TypeVar("_T")

HIDDEN_SIZE = 4096
INTERMEDIATE_SIZE = 12288
KDA_HEADS = 64
EPS = 1e-5
LIMIT = 10.0
TOKENS = {"cpu": 256, "cuda": 8192}
TOLERANCE = 0.005  # Both sides round at the same points, so only a rare value differs.
_RUNS = 5


def compare(device: torch.device) -> list[Comparison]:
    """Compare each op with the PyTorch calls that it stands for."""
    tokens = TOKENS[device.type]
    say(f"{tokens} tokens of random input; stock is eager PyTorch.")
    random = partial(torch.randn, dtype=torch.bfloat16, device=device)
    embeddings, hidden = random(2, tokens, HIDDEN_SIZE)
    embedding_weight, hidden_weight, final_weight = 1 + 0.1 * random(3, HIDDEN_SIZE)
    mtp_inputs = (embeddings, hidden, embedding_weight, hidden_weight)
    gate_up = 4 * random(tokens, 2 * INTERMEDIATE_SIZE)  # Wide enough to reach the limit.
    channels = 3 * KDA_HEADS * HEAD_SIZE
    qkv, taps, history = random(tokens, channels), random(channels, 4), random(1, channels, 3)
    # One sequence, in slot 0, with no history.
    sequence = [torch.tensor(values, device=device) for values in ([0, tokens], [0], [False])]

    def row(
        name: str, stock: Callable[[], _T], fused: Callable[[], _T], values: Callable[[_T], Tensor]
    ) -> Comparison:
        error = difference(values(fused()), values(stock()))  # This is the warm-up too.
        best = [min(timed(work, device).seconds for _ in range(_RUNS)) for work in (stock, fused)]
        return Comparison(name, best[0], best[1], error, TOLERANCE)

    comparisons = [
        row(
            f"mtp_norm, width {HIDDEN_SIZE}",
            partial(_mtp_norm, *mtp_inputs, final_weight),
            partial(mtp_norm, *mtp_inputs, EPS, final_weight=final_weight),
            Tensor.float,
        ),
        row(
            f"swiglu_quant, width {INTERMEDIATE_SIZE}",
            partial(_swiglu_quant, gate_up),
            partial(swiglu_quant, gate_up, limit=LIMIT),
            _dequantize,
        ),
        row(
            f"kda_prepare, {KDA_HEADS} heads",
            partial(_kda_prepare, qkv, taps),
            partial(kda_prepare, qkv, taps, history, *sequence),
            _balance,
        ),
    ]
    show(comparisons)
    return comparisons


def _mtp_norm(
    embeddings: Tensor, hidden: Tensor, embedding_weight: Tensor, weight: Tensor, final: Tensor
) -> Tensor:
    def norm(x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x, (HIDDEN_SIZE,), gain, EPS)

    return torch.cat([norm(embeddings, embedding_weight), norm(norm(hidden, final), weight)], -1)


def _swiglu_quant(gate_up: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = gate_up.chunk(2, dim=-1)
    product = F.silu(gate.clamp(max=LIMIT)) * up.clamp(-LIMIT, LIMIT)
    groups = product.float().view(len(product), -1, GROUP_SIZE)
    # A tensor, because CUDA divides by a Python number through its reciprocal, which moves ties.
    largest_code = groups.new_full((), torch.finfo(torch.float8_e4m3fn).max)
    scales = groups.abs().amax(-1).clamp(min=1e-10) / largest_code
    return (groups / scales[..., None]).to(torch.float8_e4m3fn).flatten(1), scales


def _kda_prepare(x: Tensor, taps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def normalize(heads: Tensor) -> Tensor:
        heads = heads.float()
        return (heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)

    padded = F.pad(x.T.float(), (taps.shape[1] - 1, 0))
    y = F.silu(F.conv1d(padded, taps.float()[:, None], groups=len(taps))).to(x.dtype)
    q, k, v = y.T.unflatten(1, (3, KDA_HEADS, HEAD_SIZE)).unbind(1)
    return normalize(q), normalize(k), v


def _balance(qkv: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    """Join q, k and v at a like scale, so that an error in any of them shows."""
    q, k, v = qkv
    return torch.cat([q.float(), k.float(), v.float() * HEAD_SIZE**-0.5])


def _dequantize(quantized: tuple[Tensor, Tensor]) -> Tensor:
    codes, scales = quantized
    return codes.float() * scales.repeat_interleave(GROUP_SIZE, dim=-1)
