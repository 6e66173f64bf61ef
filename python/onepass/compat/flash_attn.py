"""The forward pass of flash-attn 2's attention functions, on :func:`onepass.gqa`.

Masks are aligned to the bottom right: of ``S`` queries on ``L`` keys, query ``i`` stands at key
``p = L - S + i``. With ``window_size=(left, right)`` it sees keys ``p - left`` to ``p + right``. A
negative side has no limit, and ``causal`` sets ``right`` to 0. A query with no keys gives zeros.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onepass._checks import require_rank
from onepass.attention import gqa
from onepass.compat._arguments import (
    contiguous_rows,
    flip_empty,
    pad_rows,
    refuse_options,
    require_shape,
    trim_rows,
)

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_Result = Tensor | tuple[Tensor, Tensor, Tensor]

_HEAD_MULTIPLE = 8  # Other head sizes are padded with zeros, as flash-attn pads them.
_WIDEST_WINDOW = 2**31 - 1
_BAD_LENGTH = -(2**31)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """Return attention ``[B, S, H, D]``.

    Args:
        q: ``[B, S, H, D]``.
        k: ``[B, L, Hkv, D]``, with ``Hkv`` any divisor of ``H``.
        v: Like ``k``.
        dropout_p: 0.
        softmax_scale: Multiplies the scores; ``D ** -0.5`` by default.
        causal: Hide the keys after each query's own.
        window_size: How many keys a query sees before and after its own; -1 for all.
        softcap: If positive, replace each score ``x`` by ``softcap * tanh(x / softcap)``.
        alibi_slopes: Not supported.
        deterministic: Has no effect: it concerns the backward pass.
        return_attn_probs: Also return float32 log-sum-exps ``[B, H, S]``, which are ``+inf`` for a
            query that sees no key, and an empty tensor, as flash-attn does without dropout.
    """
    op = "flash_attn_func"
    del deterministic
    refuse_options(op, dropout_p=dropout_p or None, alibi_slopes=alibi_slopes)
    require_rank(op, "q", q, 4)
    _require_keys(op, q, 4, k=k, v=v)

    attend = _attention(q, softmax_scale, causal, window_size, softcap)
    attend = partial(attend, q_lens=_all_queries(q, fewest_keys=k.shape[1]))
    return _read(attend, q, k, v, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> _Result:
    """Return attention ``[T, H, D]`` for a packed batch.

    Args:
        q: ``[T, H, D]``.
        k: ``[keys, Hkv, D]``, or ``[pages, page size, Hkv, D]`` with ``block_table``.
        v: Like ``k``.
        cu_seqlens_q: Integers ``[B + 1]``: where each request starts in ``q``, and then ``T``.
        cu_seqlens_k: The same for ``k``. With ``block_table``, only its differences count.
        max_seqlen_q: At least the most queries of any request.
        max_seqlen_k: Not read.
        dropout_p: 0.
        softmax_scale: As for :func:`flash_attn_func`.
        causal: The same.
        window_size: The same.
        softcap: The same.
        alibi_slopes: Not supported.
        deterministic: Has no effect: it concerns the backward pass.
        return_attn_probs: As for :func:`flash_attn_func`, with log-sum-exps ``[H, T]``.
        block_table: Integers ``[B, pages per request]``.
    """
    op = "flash_attn_varlen_func"
    del max_seqlen_k, deterministic
    refuse_options(op, dropout_p=dropout_p or None, alibi_slopes=alibi_slopes)
    require_rank(op, "q", q, 3)
    _require_keys(op, q, 3 if block_table is None else 4, k=k, v=v)
    require_rank(op, "cu_seqlens_q", cu_seqlens_q, 1)
    require_shape(op, "cu_seqlens_k", cu_seqlens_k, *cu_seqlens_q.shape)

    attend = _attention(q, softmax_scale, causal, window_size, softcap)
    if block_table is None:
        k, v = k[None], v[None]  # One cache, of which each request sees a stretch.
        attend = partial(attend, first_slots=cu_seqlens_k[:-1], seq_lens=cu_seqlens_k[1:])
    else:
        attend = partial(attend, page_table=block_table, seq_lens=cu_seqlens_k.diff())
    attend = partial(attend, cu_seqlens=cu_seqlens_q, max_tokens=max(max_seqlen_q, 1))
    return _read(attend, q, k, v, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """Return :func:`flash_attn_func` of the three parts of ``[B, S, 3, H, D]``."""
    q, k, v = _unpack("flash_attn_qkvpacked_func", "qkv", qkv, rank=5)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """Return :func:`flash_attn_func` with the keys and values of ``[B, L, 2, Hkv, D]``."""
    k, v = _unpack("flash_attn_kvpacked_func", "kv", kv, rank=5)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """Return :func:`flash_attn_varlen_func` of the three parts of ``[T, 3, H, D]``."""
    q, k, v = _unpack("flash_attn_varlen_qkvpacked_func", "qkv", qkv, rank=4)
    inputs = (q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_varlen_func(*inputs, *options, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """Return :func:`flash_attn_varlen_func` with the keys and values of ``[keys, 2, Hkv, D]``."""
    k, v = _unpack("flash_attn_varlen_kvpacked_func", "kv", kv, rank=4)
    inputs = (q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    return flash_attn_varlen_func(*inputs, *options, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Append ``k`` and ``v`` to the cache, and return attention ``[B, S, H, D]`` over it.

    Args:
        q: ``[B, S, H, D]``.
        k_cache: ``[B or more, capacity, Hkv, D]``, or ``[pages, page size, Hkv, D]`` with
            ``block_table``. Updated in place.
        v_cache: Like ``k_cache``.
        k: ``[B, new tokens, Hkv, D]``, stored from slot ``cache_seqlens``.
        v: Like ``k``.
        rotary_cos: ``[capacity or more, R / 2]``, only with ``k``. A key is rotated by its slot's
            row. Query ``i`` takes row ``cache_seqlens + i`` if ``causal`` or a window is set, and
            otherwise row ``cache_seqlens``.
        rotary_sin: Like ``rotary_cos``.
        cache_seqlens: Each request's length before ``k``, as integers ``[B]`` or one for all. It is
            needed with ``k``; otherwise the default is the capacity.
        cache_batch_idx: Integers ``[B]``: each request's index in the cache.
        cache_leftpad: Integers ``[B]``: slots to hide at the start. They count in the length.
        block_table: Integers ``[B, pages per request]``.
        softmax_scale: As for :func:`flash_attn_func`.
        causal: The same.
        window_size: The same.
        softcap: The same.
        rotary_interleaved: Rotate channel pairs ``(2c, 2c + 1)`` instead of ``(c, c + R / 2)``.
        alibi_slopes: Not supported.
        num_splits: Not read: onepass chooses how to split the keys.
        return_softmax_lse: Also return float32 log-sum-exps ``[B, H, S]``. They are natural
            logarithms, and ``+inf`` for a query that sees no key.
    """
    op = "flash_attn_with_kvcache"
    del num_splits
    refuse_options(op, alibi_slopes=alibi_slopes)
    require_rank(op, "q", q, 4)
    _require_keys(op, q, 4, k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    _require_with(op, "k", k, v=v, cache_seqlens=cache_seqlens)
    _require_with(op, "v", v, k=k)
    _require_with(op, "rotary_cos", rotary_cos, rotary_sin=rotary_sin, k=k)
    _require_with(op, "rotary_sin", rotary_sin, rotary_cos=rotary_cos)
    batch, tokens, _, size = q.shape
    new_tokens = 0 if k is None else k.shape[1]

    page_table = _page_table(op, batch, k_cache, cache_batch_idx, block_table)
    if page_table is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if rotary_cos is not None:
        pages = 1 if page_table is None else page_table.shape[1]
        _require_rows(op, "rotary_cos", rotary_cos, pages * k_cache.shape[1])
    if isinstance(cache_seqlens, int):
        cache_seqlens = q.new_full((batch,), cache_seqlens, dtype=torch.int32)
    elif cache_seqlens is not None:
        require_shape(op, "cache_seqlens", cache_seqlens, batch)
    if new_tokens and cache_seqlens is not None:
        # Adding the new tokens must not make a negative length valid.
        cache_seqlens = F.threshold(cache_seqlens, -1, _BAD_LENGTH)
    padded_caches = [pad_rows(each, _HEAD_MULTIPLE) for each in (k_cache, v_cache)]
    cache = {
        "k_cache": padded_caches[0].transpose(1, 2),
        "v_cache": padded_caches[1].transpose(1, 2),
        "seq_lens": cache_seqlens,
        "length_offset": new_tokens,
        "first_slots": cache_leftpad,
        "page_table": page_table,
    }
    rotary = {"cos": rotary_cos, "sin": rotary_sin, "interleaved": rotary_interleaved}
    lse = _empty_lse(q) if return_softmax_lse else None
    attend = partial(
        _attention(q, softmax_scale, causal, window_size, softcap),
        q_lens=_all_queries(q, fewest_keys=new_tokens),
        log_sum_exp=None if lse is None else lse.mT,
    )

    q = pad_rows(q, _HEAD_MULTIPLE)
    if k is not None and v is not None:
        k, v = pad_rows(k, _HEAD_MULTIPLE), pad_rows(v, _HEAD_MULTIPLE)

    # gqa appends one key for each query, and rotates the two alike.
    is_ordered = causal or max(window_size) >= 0
    if k is None or (new_tokens == tokens and (rotary_cos is None or is_ordered or tokens == 1)):
        out = attend(q, k, v, **cache, **rotary)
    else:
        _append(k, v, **cache, **rotary)
        positions = None
        if rotary_cos is not None and cache_seqlens is not None:
            positions = cache_seqlens[:, None] + torch.arange(tokens, device=q.device) * is_ordered
        out = attend(q, None, None, positions=positions, **cache, **rotary)
    if new_tokens and size % _HEAD_MULTIPLE:
        for given, padded in zip((k_cache, v_cache), padded_caches, strict=True):
            given.copy_(padded[..., :size])
    out = trim_rows(out, size)
    return out if lse is None else (out, flip_empty(lse))


def _attention(
    q: Tensor, scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float
) -> Callable[..., Tensor]:
    """Return :func:`gqa` with flash-attn's options for the scores and the mask."""
    left, right = window_size
    if scale is None and q.shape[-1] % _HEAD_MULTIPLE:  # gqa would count the padding.
        scale = q.shape[-1] ** -0.5
    return partial(
        gqa,
        scale=scale,
        window=None if left < 0 else min(left + 1, _WIDEST_WINDOW),
        lookahead=0 if causal else None if right < 0 else right,
        softcap=None if softcap <= 0 else softcap,
    )


def _read(
    attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, return_attn_probs: bool
) -> _Result:
    """Attend to keys and values ``[B or pages, slots, Hkv, D]``, which gqa takes for its cache."""
    k, v = (contiguous_rows(pad_rows(each, _HEAD_MULTIPLE)).transpose(1, 2) for each in (k, v))
    lse = _empty_lse(q) if return_attn_probs else None
    out = attend(
        pad_rows(q, _HEAD_MULTIPLE), None, None, k, v, log_sum_exp=None if lse is None else lse.mT
    )
    out = trim_rows(out, q.shape[-1])
    return out if lse is None else (out, flip_empty(lse), q.new_empty(0))


def _empty_lse(q: Tensor) -> Tensor:
    """Allocate ``[..., H, S]`` for queries ``[..., S, H, D]``."""
    *batch, tokens, heads, _ = q.shape
    return q.new_empty((*batch, heads, tokens), dtype=torch.float32)


def _unpack(op: str, name: str, packed: Tensor, rank: int) -> tuple[Tensor, ...]:
    """Return one view for each letter of ``name``, along the axis before the heads."""
    require_rank(op, name, packed, rank)
    require_shape(op, name, packed, *packed.shape[:-3], len(name), *packed.shape[-2:])
    return packed.unbind(-3)


def _append(k: Tensor, v: Tensor | None, **arguments: Any) -> None:
    """Only append. gqa must attend too, so the keys stand in as queries that see one key each."""
    gqa(k, k, v, window=1, **arguments)


def _all_queries(q: Tensor, fewest_keys: int = 0) -> Tensor | None:
    """Return the ``q_lens`` that keep gqa from taking queries that outnumber keys for padding."""
    batch, tokens = q.shape[:2]
    if tokens <= max(fewest_keys, 1):  # A lone query with no keys gives zeros either way.
        return None
    return q.new_full((batch,), tokens, dtype=torch.int32)


def _page_table(
    op: str, batch: int, k_cache: Tensor, cache_batch_idx: Tensor | None, block_table: Tensor | None
) -> Tensor | None:
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError(f"{op}: cache_batch_idx: expected None with block_table, got a tensor")
        require_rank(op, "block_table", block_table, 2)
        return block_table
    if cache_batch_idx is not None:
        require_shape(op, "cache_batch_idx", cache_batch_idx, batch)
        return cache_batch_idx[:, None]  # A request's whole cache is one page.
    _require_rows(op, "k_cache", k_cache, batch)
    return None


def _require_keys(op: str, q: Tensor, rank: int, **named: Tensor | None) -> None:
    """Check what padding would hide, and types: gqa would read 8-bit keys as codes."""
    for name, tensor in named.items():
        if tensor is not None:
            require_rank(op, name, tensor, rank)
            require_shape(op, name, tensor, *tensor.shape[:-1], q.shape[-1])
            if tensor.dtype != q.dtype:
                raise ValueError(f"{op}: {name}: expected q's {q.dtype}, got {tensor.dtype}")


def _require_with(op: str, name: str, given: Tensor | None, **needed: object) -> None:
    for other, value in needed.items():
        if given is not None and value is None:
            raise ValueError(f"{op}: {other}: expected a value, since {name} is given, got None")


def _require_rows(op: str, name: str, tensor: Tensor, rows: int) -> None:
    if tensor.shape[:1] < (rows,):
        raise ValueError(
            f"{op}: {name}: expected a first axis of at least {rows}, "
            f"got shape {list(tensor.shape)}"
        )
