"""The sparse attention functions of FlashMLA, for any number of heads and any list length.

Keys are 512 or 576 wide, on one KV head, and a value is the first 512 channels of its key. As in
FlashMLA, a log-sum-exp is a natural logarithm that leaves out the sink, and a query with no keys
gives zeros and a log-sum-exp of ``+inf``.
"""

import torch
from torch import Tensor

from onepass._checks import require_rank
from onepass.attention import KeyList, RowFormat, sparse_attention
from onepass.compat._arguments import (
    flip_empty,
    pack,
    refuse_options,
    require_shape,
)

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_KEY_SIZES = (512, 576)
_VALUE_SIZE = 512

# The layouts that a row's bytes and a key's size identify.
_FORMAT_OF_SIZES: dict[tuple[int, int], RowFormat] = {
    (656, 576): "fp8_656",
    (656, 512): "fp8_528",  # GLM-5.3 Flash's rows, at the stride of DeepSeek V3.2's.
    (584, 512): "fp8_584",
}


class FlashMLASchedMeta:
    """Stands in for FlashMLA's schedule. It holds nothing, so one serves any shapes and lengths."""


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Return ``tile_scheduler_metadata`` and ``num_splits``. As in FlashMLA, no argument counts."""
    del args, kwargs
    return FlashMLASchedMeta(), None


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the output ``[T, H, 512]``, then float32 ``[T, H]`` highest scores and log-sum-exps.

    Args:
        q: ``[T, H, Dk]``.
        kv: ``[rows, 1, Dk]``, in ``q``'s type.
        indices: int32 ``[T, 1, K]``. An entry that is negative or beyond ``kv`` is skipped.
        sm_scale: Multiplies the scores.
        d_v: 512.
        attn_sink: ``[H]``: one more logit per head, with no value.
        topk_length: Integers ``[T]``: how many entries of each list count.
    """
    op = "flash_mla_sparse_fwd"
    for name, tensor in (("q", q), ("kv", kv), ("indices", indices)):
        require_rank(op, name, tensor, 3)
    _require_sizes(op, q, "d_v", d_v)
    _require_one_head(op, "kv", kv)
    require_shape(op, "indices", indices, q.shape[0], 1, indices.shape[2])

    max_logits, lse = _per_head(q), _per_head(q)
    out = sparse_attention(
        q,
        kv,
        indices[:, 0],
        scale=sm_scale,
        lengths=topk_length,
        sinks=attn_sink,
        log_sum_exp=lse,
        max_scores=max_logits,
        skip_outside=True,
    )
    return out, max_logits, flip_empty(lse)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    row_format: RowFormat | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the output ``[B, S, H, 512]`` and float32 log-sum-exps ``[B, H, S]``.

    Args:
        q: ``[B, S, H, Dk]``.
        k_cache: ``[pages, P, 1, Dk]`` in ``q``'s type, or ``[pages, P, 1, bytes]`` in FP8.
        block_table: Not read: ``indices`` already name rows of the cache.
        cache_seqlens: Not read either.
        head_dim_v: 512.
        tile_scheduler_metadata: From :func:`get_mla_metadata`.
        num_splits: None.
        softmax_scale: Multiplies the scores; ``Dk ** -0.5`` by default.
        causal: Not supported; leave later tokens out of the lists.
        is_fp8_kvcache: The caches hold FP8 rows, whose 656 or 584 bytes tell their layout.
        indices: int32 ``[B, S, K]``: ``page * P + row``. Any other entry, such as -1, is skipped.
            Dense attention, which leaves them out, is not supported.
        attn_sink: ``[H]``: one more logit per head, with no value.
        extra_k_cache: A second cache under the same softmax, in the first one's layout.
        extra_indices_in_kvcache: Its ``indices``.
        topk_length: Integers ``[B]``: how many entries count in each list of a request.
        extra_topk_length: The same for the second cache.
        row_format: Names the FP8 layout, which FlashMLA has no argument for. GLM-5.3 Flash's rows
            need ``"fp8_528"``, because to FlashMLA 528 bytes mean DeepSeek V4.1's.
    """
    op = "flash_mla_with_kvcache"
    del block_table, cache_seqlens, tile_scheduler_metadata
    if indices is None:
        raise NotImplementedError(f"{op}: indices: onepass supports only the sparse form")
    refuse_options(op, num_splits=num_splits, causal=causal)
    require_rank(op, "q", q, 4)
    _require_sizes(op, q, "head_dim_v", head_dim_v)
    require_rank(op, "k_cache", k_cache, 4)
    if k_cache.element_size() == 1 and not is_fp8_kvcache:
        raise ValueError(f"{op}: is_fp8_kvcache: expected True for a cache of {k_cache.dtype}")
    if is_fp8_kvcache and row_format is None:
        row_format = _fp8_format(op, "k_cache", k_cache, q)
        if extra_k_cache is not None:
            _fp8_format(op, "extra_k_cache", extra_k_cache, q)

    keys = _key_list(op, q, k_cache=k_cache, indices=indices, topk_length=topk_length)
    extra = None
    if any(t is not None for t in (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)):
        extra = _key_list(
            op,
            q,
            extra_k_cache=extra_k_cache,
            extra_indices_in_kvcache=extra_indices_in_kvcache,
            extra_topk_length=extra_topk_length,
        )
    lse = _per_head(q)
    out = sparse_attention(
        pack(q),
        keys.k,
        keys.indices,
        scale=q.shape[3] ** -0.5 if softmax_scale is None else softmax_scale,
        lengths=keys.lengths,
        row_format=row_format,
        extra_keys=extra,
        sinks=attn_sink,
        log_sum_exp=lse.flatten(0, 1),
        skip_outside=True,
    )
    return out.view(*q.shape[:3], _VALUE_SIZE), flip_empty(lse).mT


def _require_sizes(op: str, q: Tensor, name: str, value_size: int) -> None:
    if q.shape[-1] not in _KEY_SIZES:
        raise NotImplementedError(f"{op}: q: expected a head size of 512 or 576, got {q.shape[-1]}")
    if value_size != _VALUE_SIZE:
        raise NotImplementedError(f"{op}: {name}: expected {_VALUE_SIZE}, got {value_size}")


def _require_one_head(op: str, name: str, cache: Tensor) -> None:
    if cache.shape[-2] != 1:
        raise NotImplementedError(f"{op}: {name}: expected one KV head, got {cache.shape[-2]}")


def _key_list(op: str, q: Tensor, **named: Tensor | None) -> KeyList:
    """Give a cache, its lists and their lengths, in that order, one axis for all queries."""
    (cache_name, cache), (indices_name, indices), (lengths_name, lengths) = named.items()
    if cache is None or indices is None:
        missing = cache_name if cache is None else indices_name
        raise ValueError(f"{op}: {missing}: expected a tensor for the second cache, got None")
    batch, tokens = q.shape[:2]
    require_rank(op, cache_name, cache, 4)
    _require_one_head(op, cache_name, cache)
    require_rank(op, indices_name, indices, 3)
    require_shape(op, indices_name, indices, batch, tokens, indices.shape[2])
    if lengths is not None:
        require_shape(op, lengths_name, lengths, batch)
        lengths = lengths[:, None].expand(batch, tokens).flatten()
    if cache.dtype == torch.int8:
        cache = cache.view(torch.uint8)
    if cache.element_size() == 1 and (cache.shape[3], q.shape[3]) == (656, 512):
        cache = cache[..., :528]
    return KeyList(cache, pack(indices), lengths=lengths)


def _fp8_format(op: str, name: str, cache: Tensor, q: Tensor) -> RowFormat:
    sizes = cache.shape[-1], q.shape[-1]
    for known, row_format in _FORMAT_OF_SIZES.items():
        if sizes == known:
            return row_format
    if sizes[0] in (528, 288):
        raise NotImplementedError(
            f"{op}: {name}: to FlashMLA, rows of {sizes[0]} bytes are DeepSeek V4.1's, which "
            "onepass does not support; for GLM-5.3 Flash's 528, pass row_format='fp8_528'"
        )
    raise ValueError(
        f"{op}: {name}: expected FP8 rows of 656 bytes, or 584 with a head size of 512, "
        f"got {sizes[0]} with {sizes[1]}"
    )


def _per_head(q: Tensor) -> Tensor:
    return q.new_empty(q.shape[:-1], dtype=torch.float32)
