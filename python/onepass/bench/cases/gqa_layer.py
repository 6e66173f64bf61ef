"""One layer of grouped-query attention: its inputs, its cost, our call and the peers' calls."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler

_ROPE_BASE = 500_000.0
_FLASH_HEAD_SIZE = 128

# Each 8-bit type's largest code, and a scale under which few normal values reach it.
_CODINGS = {torch.float8_e4m3fn: (448, 1 / 64), torch.int8: (127, 1 / 32)}


class _Places(NamedTuple):
    """Where each new token lies in the cache: indices into its first and third axes."""

    pages: Tensor
    rows: Tensor


class _Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    seq_lens: Tensor
    cos: Tensor
    sin: Tensor
    cu_seqlens: Tensor | None
    page_table: Tensor | None
    cache_scale: Tensor | None
    sinks: Tensor | None
    slots: Tensor
    places: _Places

    def results(self, out: Tensor) -> tuple[Tensor, ...]:
        return out, self.k_cache, self.v_cache, *self.places


@dataclass(frozen=True, kw_only=True)
class GqaLayer(Case[_Inputs]):
    """:func:`onepass.gqa` on a packed projection, with half-split RoPE and a causal mask.

    Attributes:
        lengths: Each request's length, the new tokens included.
        tokens: The new tokens of every request, or of each one in a packed batch.
        max_tokens: The bound on those that a packed call declares.
        heads: Query heads and KV heads.
        capacity: The slots that each request has room for; by default, the longest's length.
        page_size: Keep the cache in shuffled pages of this many slots.
        fused: Rotate and append. Otherwise the cache is only read.
    """

    lengths: tuple[int, ...]
    tokens: int | tuple[int, ...] = 1
    max_tokens: int | None = None
    heads: tuple[int, int] = (32, 8)
    head_size: int = 128
    capacity: int | None = None
    page_size: int | None = None
    cache_dtype: torch.dtype = torch.bfloat16
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    fused: bool = True

    @property
    def _counts(self) -> tuple[int, ...]:
        return (self.tokens,) * len(self.lengths) if isinstance(self.tokens, int) else self.tokens

    @property
    def _requests(self) -> list[range]:
        """The slots of each request's new tokens."""
        return [range(end - n, end) for end, n in zip(self.lengths, self._counts, strict=True)]

    def _keys_seen(self, slot: int) -> int:
        return min(slot + 1, self.window or slot + 1)

    @property
    @override
    def bytes_moved(self) -> int:
        # q and the output; k and v; the cache rows that are seen, of which the last are written.
        heads, kv_heads = self.heads
        activations = sum(self._counts) * 2 * (heads + self.fused * kv_heads)
        slots = sum(self._keys_seen(new[0]) + len(new) - 1 for new in self._requests)
        return (2 * activations + self.cache_dtype.itemsize * 2 * kv_heads * slots) * self.head_size

    @property
    def scores(self) -> int:
        """How many scores the mask leaves, over all heads."""
        return self.heads[0] * sum(map(self._keys_seen, itertools.chain(*self._requests)))

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        batch, (heads, kv_heads), device = len(self.lengths), self.heads, sampler.device
        capacity = self.capacity or max(self.lengths)
        page_size = self.page_size or capacity
        pages = batch * -(-capacity // page_size)
        is_packed = not isinstance(self.tokens, int)
        token_axes = (sum(self._counts),) if is_packed else (batch, self._counts[0])

        qkv = sampler.normal(*token_axes, (heads + 2 * kv_heads) * self.head_size)
        k_cache = self._encode(sampler.normal(pages, kv_heads, page_size, self.head_size))
        v_cache = self._encode(sampler.normal(*k_cache.shape))
        order = sampler.uniform(pages).argsort() if self.page_size else torch.arange(batch)
        table = order.to(device, torch.int32).view(batch, -1)

        exponents = torch.arange(0, self.head_size, 2, device=device) / self.head_size
        angles = torch.arange(pages // batch * page_size, device=device)[:, None]
        angles = angles / _ROPE_BASE**exponents
        slots = sampler.integers([*itertools.chain(*self._requests)]).view(token_axes)
        owners = torch.repeat_interleave(torch.tensor(self._counts)).to(device).view(token_axes)
        starts = sampler.integers([0, *itertools.accumulate(self._counts)])
        coding = _CODINGS.get(self.cache_dtype)
        return _Inputs(
            *onepass.split_qkv(qkv, heads, kv_heads),
            k_cache=k_cache,
            v_cache=v_cache,
            seq_lens=sampler.integers(self.lengths),
            cos=angles.cos().to(qkv.dtype),
            sin=angles.sin().to(qkv.dtype),
            cu_seqlens=starts if is_packed else None,
            page_table=table if self.page_size else None,
            cache_scale=torch.tensor([coding[1]], device=device) if coding else None,
            sinks=sampler.normal(heads) if self.sinks else None,
            slots=slots,
            places=_Places(table[owners, slots // page_size], slots % page_size),
        )

    def _encode(self, values: Tensor) -> Tensor:
        if self.cache_dtype not in _CODINGS:
            return values
        largest, scale = _CODINGS[self.cache_dtype]
        return values.div_(scale).clamp_(-largest, largest).to(self.cache_dtype)

    @override
    def ours(self, inputs: _Inputs) -> Call:
        out = inputs.q.new_empty(inputs.q.shape)
        k, v, cos, sin = (inputs.k, inputs.v, inputs.cos, inputs.sin) if self.fused else [None] * 4
        return lambda: inputs.results(
            onepass.gqa(
                inputs.q,
                k,
                v,
                inputs.k_cache,
                inputs.v_cache,
                inputs.seq_lens,
                cu_seqlens=inputs.cu_seqlens,
                max_tokens=self.max_tokens,
                page_table=inputs.page_table,
                k_scale=inputs.cache_scale,
                v_scale=inputs.cache_scale,
                cos=cos,
                sin=sin,
                window=self.window,
                softcap=self.softcap,
                sinks=inputs.sinks,
                out=out,
            )
        )

    @override
    def decode(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        out, k_cache, v_cache, pages, rows = results
        return out, k_cache[pages, :, rows], v_cache[pages, :, rows]

    @property
    def _is_plain(self) -> bool:
        return not (self.window or self.softcap or self.sinks or self.cache_dtype in _CODINGS)

    @property
    def _suits_flash_attention(self) -> bool:
        """Whether a build of FlashAttention 3 with one head size and no options has the case."""
        return self._is_plain and self.head_size == _FLASH_HEAD_SIZE

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        peers: dict[str, Implementation[_Inputs]] = {}
        if self._is_plain and not self.page_size and len(set(self._requests)) == 1:
            peers["cuDNN, attention alone"] = self._cudnn
        if self._suits_flash_attention and self.fused:
            peers["FlashAttention 3"] = self._flash_attention_3
        return peers

    def _prepare(self, inputs: _Inputs) -> Tensor:
        """Do the work before attention: finish the cache, and return the queries for it."""
        if not self.fused:
            return inputs.q
        cos, sin = (table[inputs.slots].unsqueeze(-2) for table in (inputs.cos, inputs.sin))
        pages, rows = inputs.places
        inputs.k_cache[pages, :, rows] = _rotate(inputs.k, cos, sin)
        inputs.v_cache[pages, :, rows] = inputs.v
        return _rotate(inputs.q, cos, sin)

    def _cudnn(self, inputs: _Inputs) -> Call:
        length, tokens = self.lengths[0], self._counts[0]
        q = self._prepare(inputs).view(-1, tokens, self.heads[0], self.head_size).transpose(1, 2)
        k, v = inputs.k_cache[:, :, :length], inputs.v_cache[:, :, :length]
        mask = None
        if 1 < tokens < length:  # `is_causal` would align the first query with the first key.
            mask = q.new_full((tokens, length), -torch.inf).triu(length - tokens + 1)

        def call() -> tuple[Tensor, ...]:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                out = scaled_dot_product_attention(
                    q, k, v, mask, is_causal=tokens == length, enable_gqa=True
                )
            return inputs.results(out.transpose(1, 2).reshape(inputs.q.shape))

        return call

    def _flash_attention_3(self, inputs: _Inputs) -> Call:
        return self._call_flash_attention_3(
            inputs,
            k=inputs.k,
            v=inputs.v,
            cu_seqlens_k_new=inputs.cu_seqlens,
            rotary_cos=inputs.cos,
            rotary_sin=inputs.sin,
            rotary_interleaved=False,
            cache_seqlens=inputs.seq_lens - inputs.seq_lens.new_tensor(self._counts),
        )

    def _flash_attention_3_alone(self, inputs: _Inputs) -> Call:
        # Without lengths it takes the kernel of `flash_attn_func`, which has less to schedule.
        is_full = not self.page_size and min(self.lengths) == inputs.k_cache.shape[2]
        return self._call_flash_attention_3(
            inputs._replace(q=self._prepare(inputs)),
            cache_seqlens=None if is_full else inputs.seq_lens,
        )

    def _call_flash_attention_3(self, inputs: _Inputs, **options: object) -> Call:
        from flash_attn_interface import flash_attn_with_kvcache  # type: ignore[import-not-found]

        return lambda: inputs.results(
            flash_attn_with_kvcache(
                inputs.q,
                inputs.k_cache.transpose(1, 2),
                inputs.v_cache.transpose(1, 2),
                page_table=inputs.page_table,
                cu_seqlens_q=inputs.cu_seqlens,
                max_seqlen_q=None if inputs.cu_seqlens is None else max(self._counts),
                causal=True,
                num_splits=0,  # Let it choose.
                **options,
            )
        )


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), dim=-1).to(x.dtype)
