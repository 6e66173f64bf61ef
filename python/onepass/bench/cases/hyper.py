"""All that happens to the four residual streams between two sublayers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.bench.peers import compiled
from onepass.fp8 import GROUP_SIZE
from onepass.hyper import STREAMS, HyperMix, HyperRead

_LOGITS = (2 + STREAMS) * STREAMS
_SGLANG_FUSED_TOKENS = 16
_LARGEST_POST = 2.0


class _Inputs(NamedTuple):
    streams: Tensor
    update: Tensor
    mix: HyperMix
    read: HyperRead


@dataclass(frozen=True)
class Hyper(Case[_Inputs]):
    """:func:`onepass.hyper_connection` with both halves and the norm, and maybe FP8 output."""

    tokens: int
    width: int = 4096
    fp8: bool = False

    family = "hyper"
    work = (
        "`hyper_connection`: a write-back into 4 streams of width 4096, or `d`, then the next read "
        "with float32 weights and 20 Sinkhorn rounds, and its RMSNorm. `t` is the number of "
        "tokens. `SGLang` is what it runs by default for GLM-5.3 Flash: a TileLang write-back, "
        "DeepGEMM's TF32 projection, and a TileLang read with the norm. Between a layer's halves "
        f"it joins the first two for up to {_SGLANG_FUSED_TOKENS} tokens, and that form is timed. "
        "Its kernels keep their dependent launch; ours are timed without."
    )
    absent_peers: ClassVar = {"vLLM's TileLang kernels": "no adapter in this benchmark"}

    @property
    @override
    def bytes_moved(self) -> int:
        token = 2 * (2 * (STREAMS + 1) * self.width + 4 * (STREAMS + STREAMS**2))  # In and out.
        if self.fp8:
            token += self.width + 4 * self.width // GROUP_SIZE
        return self.tokens * token + (4 * _LOGITS * STREAMS + 2) * self.width

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        flat = STREAMS * self.width
        read = HyperRead(
            weight=sampler.normal(_LOGITS, flat, dtype=torch.float32) * flat**-0.5,
            bias=sampler.normal(_LOGITS, dtype=torch.float32),
            scale=0.5 + sampler.uniform(3),
            norm_weight=sampler.normal(self.width),
        )
        comb = sampler.normal(self.tokens, STREAMS, STREAMS, dtype=torch.float32).softmax(1)
        mix = HyperMix(2 * sampler.uniform(self.tokens, STREAMS), comb)
        streams = sampler.normal(self.tokens, STREAMS, self.width)
        return _Inputs(streams, sampler.normal(self.tokens, self.width), mix, read)

    @override
    def ours(self, inputs: _Inputs) -> Call:
        streams, update, mix, read = inputs
        # In place, each replay would add the update again.
        new_streams, x, post, comb = map(torch.empty_like, (streams, update, *mix))
        out = (new_streams, x, HyperMix(post, comb))
        pair = onepass.empty_quantized(x.shape, x.device) if self.fp8 else None

        def call() -> tuple[Tensor, ...]:
            onepass.hyper_connection(
                streams, update, mix, read=read, out=out, fp8_out=pair, multiply_by_inverse=True
            )
            return new_streams, x, post, comb

        return call

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {"SGLang": _sglang, "torch.compile": _compiled}


def _sglang(inputs: _Inputs) -> Call:
    import deep_gemm  # type: ignore[import-not-found]  # Or SGLang would take a slower projection.
    from sglang.kernels.ops.layernorm import mhc
    from sglang.srt.runtime_context import get_parallel

    streams, update, mix, read = inputs
    write_back = (update, streams, mix.post[..., None], mix.comb)
    epsilons = (read.streams_eps, read.mix_eps, read.mix_eps)
    options = (read.weight, read.scale, read.bias, *epsilons, _LARGEST_POST, read.sinkhorn_rounds)
    norm = {"norm_weight": read.norm_weight, "norm_eps": read.norm_eps}

    def kernels() -> Sequence[Tensor]:
        if len(streams) <= _SGLANG_FUSED_TOKENS:
            return tuple(mhc.mhc_fused_post_pre(*write_back, *options, **norm))
        new_streams = mhc.mhc_post(*write_back)
        return new_streams, *mhc.mhc_pre(new_streams, *options, **norm)

    def call() -> tuple[Tensor, ...]:
        # These stand for the engine's start-up on one GPU. Other peers use DeepGEMM too.
        with get_parallel().override(tp_group=None, attn_cp_size=1):
            deep_gemm.set_pdl(True)
            try:
                new_streams, post, comb, x = kernels()
            finally:
                deep_gemm.set_pdl(False)
        return new_streams, x, post.squeeze(-1), comb

    return call


def _compiled(inputs: _Inputs) -> Call:
    streams, update, mix, read = inputs
    parameters = (read.weight, read.bias, read.scale, read.norm_weight)
    return compiled(_plain_hyper, streams, update, *mix, *parameters)


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _plain_hyper(
    streams: Tensor,
    update: Tensor,
    post: Tensor,
    comb: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    norm_weight: Tensor,
) -> tuple[Tensor, ...]:
    eps = HyperRead.mix_eps
    # Sums of products fuse, where a batch of 4 by 4 matrix products would be a kernel of its own.
    mixed = (comb[..., None] * streams[:, :, None]).sum(1)
    streams = (post[..., None] * update[:, None] + mixed).to(streams.dtype)

    logits = _rms_norm(streams.flatten(1).float(), HyperRead.streams_eps) @ weight.T
    pre = torch.sigmoid(logits[:, :4] * scale[0] + bias[:4]) + eps
    post = 2 * torch.sigmoid(logits[:, 4:8] * scale[1] + bias[4:8])
    comb = (logits[:, 8:] * scale[2] + bias[8:]).view(-1, STREAMS, STREAMS).softmax(2) + eps
    comb = comb / (comb.sum(1, keepdim=True) + eps)
    for _ in range(HyperRead.sinkhorn_rounds - 1):
        comb = comb / (comb.sum(2, keepdim=True) + eps)
        comb = comb / (comb.sum(1, keepdim=True) + eps)
    collapsed = (pre[..., None] * streams).sum(1).to(streams.dtype)
    x = _rms_norm(collapsed.float(), HyperRead.norm_eps) * norm_weight
    return streams, x.to(streams.dtype), post, comb


CASES = (
    *(Hyper(f"t{tokens}", tokens) for tokens in (1, 64, 512, 1500, 8192)),
    Hyper("t8192-d7168", 8192, 7168),
)

SERIES = (
    Series("tokens", lambda n: Hyper("", n), (1, 8, 9, 65, 133, 256, 257, 512, 1057, 8192, 81_920)),
    Series(
        "t2048-width", lambda n: Hyper("", 2048, n), (512, 520, 2048, 2056, 4096, 4104, 7168, 8192)
    ),
    Series("fp8-tokens", lambda n: Hyper("", n, fp8=True), (1, 64, 256, 257, 1024, 8192)),
    Series("t1-width", lambda n: Hyper("", 1, n), (512, 4096, 8192)),
)
