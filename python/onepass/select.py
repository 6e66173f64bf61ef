"""Choosing the keys that sparse attention reads.

A selection is exact, and has one answer: -0 equals 0, and of equal scores the one with the lower
index wins. It is listed by ascending index, and then padded with -1.

Where a float result would be NaN, a list holds -2, which is a bad index for ``sparse_attention``.
So it does throughout if there are more than ``k`` candidates and one of their scores is NaN, and on
a GPU wherever it depends on a bad value.
"""

from typing import Literal

import torch
from torch import Tensor

from onepass._checks import MAX_AXIS_SIZE, require_range, require_rank
from onepass._operators import operation, ops, run_op

Listing = Literal["pools", "tokens", "tokens_and_tail"]

KEY_SIZE = 128
MAX_POOL_SIZE = 128  # ONEPASS_MAX_POOL_SIZE
_MAX_CANDIDATES = 2**22  # ONEPASS_MAX_CANDIDATES
_PACKED_KEY_BYTES = KEY_SIZE + 4


@operation
def top_k(
    scores: Tensor,
    k: int,
    *,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return the columns of each row's ``k`` highest scores, as int32 ``[R, k]``.

    A row whose range has fewer than ``k`` columns lists them all. What lies outside the range is
    never read.

    Args:
        scores: float32, float16 or bfloat16 ``[R, N]``, with ``N`` up to 2²². Rows may be strided.
        k: The length of each list.
        starts: Integers ``[R]``, from 0 to ``N``: the first column of each row's range.
        ends: The same for the column past its last.
        out: Where to write.
    """
    require_range("top_k", "k", k, 0, MAX_AXIS_SIZE)
    if out is None:
        require_rank("top_k", "scores", scores, 2)
        out = scores.new_empty((scores.shape[0], k), dtype=torch.int32)
    elif out.shape[-1:] != (k,):
        raise ValueError(f"top_k: out: expected {k} columns, got shape {list(out.shape)}")
    run_op(ops.top_k, scores, starts, ends, out)
    return out


def _list_width(k: int, pool_size: int, listing: Listing) -> int:
    if listing == "pools":
        return k
    return k * pool_size + (pool_size - 1 if listing == "tokens_and_tail" else 0)


@operation
def select_keys(
    q: Tensor,
    weights: Tensor,
    cache: Tensor,
    seq_lens: Tensor,
    k: int,
    *,
    cache_scales: Tensor | None = None,
    page_table: Tensor | None = None,
    table_page_size: int | None = None,
    cu_seqlens: Tensor | None = None,
    pool_size: int = 1,
    listing: Listing | None = None,
    row_offsets: Tensor | None = None,
    row_table: Tensor | None = None,
    row_page_size: int | None = None,
    hadamard: bool = False,
    ue8m0: bool = False,
    amax_floor: float = 1e-10,
    out: Tensor | None = None,
    counts: Tensor | None = None,
) -> Tensor:
    """Score each token's earlier keys as the lightning indexer does, and list the best ``k``.

    The cache has one key for each *pool*, a run of ``pool_size`` tokens. The token at position
    ``p`` selects among the first ``(p + 1) // pool_size`` pools, by
    ``sum over h of weights[h] * max(q[h] · key, 0)``. Its selection does not depend on the rest of
    the batch.

    A request's ``n`` new tokens are the last of its ``seq_lens``. Those before position 0 are
    padding, and select nothing. So are tokens outside all requests. The length of a request with
    tokens is not negative, and has no more pools than its cache holds.

    Args:
        q: ``[B, S, H, 128]``, with 1 to 128 heads, in the cache's type. If that is float8_e4m3fn,
            multiply ``q``'s scales into ``weights``, or pass 16 bits to have each head quantised.
        weights: float32, float16 or bfloat16 ``[B, S, H]``. Only their ratios matter.
        cache: float16, bfloat16 or float8_e4m3fn ``[B, capacity, 128]`` or ``[pages, P, 128]``,
            with room for up to 2²² keys a request. See :func:`select_append`.
        seq_lens: Integers ``[B]``: each request's tokens, the new ones included.
        k: The most pools that a token selects, from 1 to 2²².
        cache_scales: For an FP8 cache: float32 like its first two axes.
        page_table: Integers ``[B, pages per request]``. Unread entries may be anything.
        table_page_size: The keys that an entry of ``page_table`` stands for, if not ``P``. So the
            attention's table serves here too, with its page size over ``pool_size``.
        cu_seqlens: Integers ``[B + 1]``: where each request starts in a packed batch. The axes
            ``[B, S]`` of every tensor are then one axis ``[T]``.
        pool_size: From 1 to 128.
        listing: What the ``W`` entries of a list are. It must be given if ``pool_size`` is above 1.
            ``"pools"``: the ``k`` selected pools, as for DeepSeek V4's compressed entries.
            ``"tokens"``: their ``k * pool_size`` tokens. ``"tokens_and_tail"``: those, then the up
            to ``pool_size - 1`` newest tokens that are in no complete pool, as in GLM-5.3 Flash.
        row_offsets: Integers ``[B]``, added to each index of a request.
        row_table: Integers ``[B, columns]``: the page table of the attention's cache. It then turns
            each index into a row of that cache, which must be from 0 to 2³¹ - 1.
        row_page_size: That cache's rows a page.
        hadamard: When quantising ``q``, first rotate each head as :func:`select_append` can.
        ue8m0: When quantising ``q``, round each scale up to a power of two.
        amax_floor: When quantising ``q``, as in :func:`onepass.swiglu_quant`.
        out: Where to write.
        counts: int32 ``[B, S]``, to fill with the length of each list before its padding.

    Returns:
        int32 ``[B, S, W]``. :func:`onepass.sparse_attention` takes it as ``.flatten(0, 1)``.
    """
    require_range("select_keys", "k", k, 1, _MAX_CANDIDATES)
    require_range("select_keys", "pool_size", pool_size, 1, MAX_POOL_SIZE)
    if listing is None:
        if pool_size > 1:
            raise ValueError(
                "select_keys: listing: expected 'pools', 'tokens' or 'tokens_and_tail' with "
                "pool_size above 1, got none"
            )
        listing = "pools"
    if out is None:
        require_rank("select_keys", "q", q, 4 if cu_seqlens is None else 3)
        out = q.new_empty((*q.shape[:-2], _list_width(k, pool_size, listing)), dtype=torch.int32)
    keys = (cache, cache_scales, page_table, seq_lens, cu_seqlens)
    options = (k, pool_size, listing, row_page_size, ue8m0, amax_floor)
    lists = (row_offsets, row_table, out, counts)
    run_op(ops.select_keys, q, weights, *keys, *lists, *options, table_page_size, hadamard)
    return out


@operation
def select_append(
    keys: Tensor,
    cache: Tensor,
    seq_lens: Tensor,
    *,
    cache_scales: Tensor | None = None,
    page_table: Tensor | None = None,
    table_page_size: int | None = None,
    rows: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    norm_eps: float = 1e-6,
    pool_size: int = 1,
    gates: Tensor | None = None,
    position_bias: Tensor | None = None,
    recent: Tensor | tuple[Tensor, Tensor] | None = None,
    slots: Tensor | None = None,
    padding_slot: int | None = None,
    hadamard: bool = False,
    ue8m0: bool = False,
    amax_floor: float = 1e-10,
) -> None:
    """Store the key of each pool that a new token completes, in a cache for :func:`select_keys`.

    Each channel of a pool's key is the mean over its tokens, weighted by the softmax of
    ``gates + position_bias``. Its bits do not depend on how the tokens were divided over calls.
    Padding stores nothing. Requests may share only pages that none of them writes.

    Args:
        keys: float16 or bfloat16 ``[B, S, 128]``, which may be a slice of a projection.
        cache: As in :func:`select_keys`, in ``keys``' type or float8_e4m3fn. Updated in place.
        seq_lens: As in :func:`select_keys`.
        cache_scales: As in :func:`select_keys`. Updated in place.
        page_table: As in :func:`select_keys`. Only the pages of the stored keys are looked up.
        table_page_size: As in :func:`select_keys`.
        rows: Integers ``[B, S]``, in place of ``page_table``: each token's row in the attention's
            cache, or -1. A pool's key goes to this cache's row ``rows[last token] // pool_size``.
        cu_seqlens: As in :func:`select_keys`.
        norm_weight: ``[128]``, in ``keys``' type or float32, for a LayerNorm of each token's key.
        norm_bias: That norm's bias.
        norm_eps: That norm's epsilon.
        pool_size: From 1 to 128.
        gates: Like ``keys``.
        position_bias: ``[pool_size, 128]``, in ``keys``' type or float32.
        recent: With pools, ``[slots, L, 2, 128]`` in ``keys``' type: it keeps the newest tokens for
            a later call, and needs no clearing. ``L`` is at least ``pool_size - 1``, plus the most
            tokens that a request may take back by coming with a lower length. It may also be a pair
            of tensors ``[slots, L, 128]``, for the normalised keys and for the gates.
        slots: Integers ``[B]``: each request's place in ``recent``, if not its place in the batch.
            A request with -1 is padding, and no two others may have the same.
        padding_slot: A slot that counts as -1, such as SGLang's 0.
        hadamard: For an FP8 cache, first multiply each key by Sylvester's Hadamard matrix over
            ``sqrt(128)``, as SGLang and vLLM do. The queries must be rotated too.
        ue8m0: For an FP8 cache, round each scale up to a power of two.
        amax_floor: For an FP8 cache, as in :func:`onepass.swiglu_quant`.
    """
    recent, recent_gates = recent if isinstance(recent, tuple | list) else (recent, None)
    run_op(
        ops.select_append,
        *(keys, gates, position_bias, norm_weight, norm_bias, cache, cache_scales, page_table),
        *(seq_lens, cu_seqlens, recent, recent_gates, slots, rows, pool_size, norm_eps),
        *(ue8m0, amax_floor, table_page_size, hadamard, padding_slot),
    )


def split_select_cache(packed: Tensor) -> tuple[Tensor, Tensor]:
    """View DeepGEMM's paged indexer cache as ``cache`` and ``cache_scales``, without a copy.

    Args:
        packed: uint8 ``[pages, P, 132]`` or ``[pages, P, 1, 132]``. Despite that shape, a page is
            ``P`` keys of 128 codes and then their ``P`` float32 scales. Each page is contiguous,
            and starts at a multiple of 16 bytes.
    """
    shape = list(packed.shape)
    has_packed_keys = shape[2:] in ([_PACKED_KEY_BYTES], [1, _PACKED_KEY_BYTES])
    if packed.dtype != torch.uint8 or not has_packed_keys:
        raise ValueError(
            f"split_select_cache: packed: expected uint8 [pages, P, {_PACKED_KEY_BYTES}] or "
            f"[pages, P, 1, {_PACKED_KEY_BYTES}], got {packed.dtype} {shape}"
        )
    pages, page_size = shape[:2]
    if not packed[:1].is_contiguous() or packed.stride(0) % 16:
        raise ValueError(
            "split_select_cache: packed: expected contiguous pages at multiples of 16 bytes, "
            f"got strides {list(packed.stride())}"
        )
    by_page = packed.view(pages, page_size * _PACKED_KEY_BYTES)
    codes, scales = by_page[:, : page_size * KEY_SIZE], by_page[:, page_size * KEY_SIZE :]
    cache = codes.view(torch.float8_e4m3fn).view(pages, page_size, KEY_SIZE)
    return cache, scales.view(torch.float32)
