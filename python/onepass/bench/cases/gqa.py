"""Grouped-query attention over a cache."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler

_HEADS = 32
_KV_HEADS = 8
_HEAD_SIZE = 128
_ROPE_BASE = 500_000.0


class _Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    seq_lens: Tensor
    cos: Tensor
    sin: Tensor


@dataclass(frozen=True)
class GqaDecode(Case[_Inputs]):
    """:func:`onepass.gqa` on one new token a request, which fills the cache."""

    batch: int
    length: int

    family = "gqa-decode"
    work = (
        "`gqa` on one token a request: unpack QKV, half-split RoPE, cache append and attention, "
        "with 32 query heads on 8 KV heads of size 128. `b` is the batch and `l` each request's "
        "length. cuDNN does less: it is given rotated queries and a finished cache."
    )

    @property
    @override
    def bytes_moved(self) -> int:
        # q and the output; the caches, whose last rows are written; k and v, which fill those.
        rows = 2 * _HEADS + 2 * _KV_HEADS * (self.length + 1)
        return 2 * self.batch * rows * _HEAD_SIZE

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        qkv = sampler.normal(self.batch, 1, (_HEADS + 2 * _KV_HEADS) * _HEAD_SIZE)
        cache_shape = (self.batch, _KV_HEADS, self.length, _HEAD_SIZE)
        exponents = torch.arange(0, _HEAD_SIZE, 2, device=sampler.device) / _HEAD_SIZE
        angles = torch.arange(self.length, device=sampler.device)[:, None] / _ROPE_BASE**exponents
        return _Inputs(
            *onepass.split_qkv(qkv, _HEADS, _KV_HEADS),
            k_cache=sampler.normal(*cache_shape),
            v_cache=sampler.normal(*cache_shape),
            seq_lens=sampler.integers([self.length] * self.batch),
            cos=angles.cos().to(qkv.dtype),
            sin=angles.sin().to(qkv.dtype),
        )

    @override
    def ours(self, inputs: _Inputs) -> Call:
        q, k, v, k_cache, v_cache, seq_lens, cos, sin = inputs
        out = q.new_empty(q.shape)

        def call() -> tuple[Tensor, ...]:
            onepass.gqa(q, k, v, k_cache, v_cache, seq_lens, cos=cos, sin=sin, out=out)
            return out, *_newest_rows(inputs)

        return call

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {"cuDNN, attention alone": _cudnn, "FlashAttention 3": _flash_attention_3}


def _newest_rows(inputs: _Inputs) -> tuple[Tensor, Tensor]:
    return inputs.k_cache[:, :, -1], inputs.v_cache[:, :, -1]


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1).to(x.dtype)


def _cudnn(inputs: _Inputs) -> Call:
    q, k, v, k_cache, v_cache, _, cos, sin = inputs
    q = _rotate(q, cos[-1], sin[-1]).transpose(1, 2)
    k_cache[:, :, -1] = _rotate(k[:, 0], cos[-1], sin[-1])
    v_cache[:, :, -1] = v[:, 0]

    def call() -> tuple[Tensor, ...]:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = scaled_dot_product_attention(q, k_cache, v_cache, enable_gqa=True)
        return out.transpose(1, 2), *_newest_rows(inputs)

    return call


def _flash_attention_3(inputs: _Inputs) -> Call:
    from flash_attn_interface import flash_attn_with_kvcache  # type: ignore[import-not-found]

    past_lengths = inputs.seq_lens - 1

    def call() -> tuple[Tensor, ...]:
        out = flash_attn_with_kvcache(
            inputs.q,
            inputs.k_cache.transpose(1, 2),
            inputs.v_cache.transpose(1, 2),
            k=inputs.k,
            v=inputs.v,
            rotary_cos=inputs.cos,
            rotary_sin=inputs.sin,
            rotary_interleaved=False,
            cache_seqlens=past_lengths,
            causal=True,
            num_splits=0,  # Let it choose.
        )
        return out, *_newest_rows(inputs)

    return call


CASES = tuple(
    GqaDecode(f"b{batch}-l{length}", batch, length)
    for batch, length in ((1, 1024), (1, 8192), (1, 32768), (8, 8192), (64, 4096))
)
