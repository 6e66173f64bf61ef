"""Softmax attention: over a whole cache, under a mask, and over listed rows of a cache.

Queries, keys and values are float16 or bfloat16, unless a function says otherwise. Their last axis
is contiguous and their rows start at multiples of 16 bytes; other strides are free. A query that
sees no key gives zeros.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from onepass._checks import MAX_AXIS_SIZE, require_range, require_rank, row_width
from onepass._operators import operation, ops, run_op

RowFormat = Literal["fp8_656", "fp8_584", "fp8_528", "fp8_512"]
"""The FP8 layouts of a sparse cache, named for their bytes a row."""

_Q8_CHANNELS, _Q8_BYTES = 32, 34  # Of a block.
_LARGEST_VALUE = 512
_ALL_KEYS = 2**31 - 1


def split_qkv(qkv: Tensor, heads: int, kv_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """View a packed projection ``[..., (H + 2 Hkv) D]`` as q, k and v, without a copy."""
    width = row_width("split_qkv", "qkv", qkv)
    if heads < 1 or kv_heads < 1:
        raise ValueError(
            f"split_qkv: heads and kv_heads: expected at least 1, got {heads} and {kv_heads}"
        )
    total = heads + 2 * kv_heads
    if width % total:
        raise ValueError(f"split_qkv: qkv: expected a width that {total} heads divide, got {width}")
    by_head = qkv.view(*qkv.shape[:-1], total, width // total)
    q, k, v = by_head.split_with_sizes((heads, kv_heads, kv_heads), dim=-2)
    return q, k, v


@operation
def gqa(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_lens: Tensor | None = None,
    *,
    length_offset: int = 0,
    q_lens: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    max_tokens: int | None = None,
    first_slots: Tensor | None = None,
    page_table: Tensor | None = None,
    past_k: Tensor | None = None,
    past_v: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    positions: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    lookahead: int | None = 0,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    smooth_softmax: bool = False,
    out: Tensor | None = None,
    log_sum_exp: Tensor | None = None,
) -> Tensor:
    """Normalise and rotate q and k, append k and v to the cache, and return attention like ``q``.

    A request of length ``L`` keeps its ``n`` new tokens in the slots from ``L - n``. ``n`` is
    ``min(L, S)``, unless ``q_lens`` or ``cu_seqlens`` gives it. Tokens from ``n`` on are padding:
    they append nothing and give zeros. So is a whole request of length 0. Any other ``L`` must hold
    the tokens that are appended, and fit the cache, the bias's columns and, without ``positions``,
    the rotary table. The CPU refuses a bad value; a GPU gives its request NaN, and reports it.

    Args:
        q: ``[B, S, H, D]``, with ``D`` a multiple of 8 up to 256, or 512. See :func:`split_qkv` for
            a packed projection.
        k: ``[B, S, Hkv, D]``, with ``Hkv`` any divisor of ``H``. None if the cache already holds
            the new tokens; it is then only read.
        v: Like ``k``.
        k_cache: ``[B, Hkv, capacity, D]`` or ``[pages, Hkv, page size, D]``, updated in place, in
            ``q``'s type, float8_e4m3fn or int8, with rows at multiples of 16 bytes. If it has slots
            before heads, pass ``cache.transpose(1, 2)``. Requests may share the pages that none of
            them appends to.
        v_cache: Like ``k_cache``.
        seq_lens: Integers ``[B]``: each request's length, the new tokens included. Without ``k``,
            it is the capacity by default.
        length_offset: Added to ``seq_lens``. Pass ``S`` if they exclude the new tokens, and every
            request has that many.
        q_lens: Integers ``[B]``: each request's new tokens, up to ``S``.
        cu_seqlens: Integers ``[B + 1]``: where each request starts in a packed batch. The axes
            ``[B, S]`` of every tensor are then one axis ``[T]``.
        max_tokens: With ``cu_seqlens``, the most rows of ``q`` that a request may have. Pass it to
            let a batch of decodes take the kernel that is quickest for them.
        first_slots: Integers ``[B]``: slots before these are neither seen nor written. They still
            count in ``seq_lens``. The cache's ``B`` may then be 1, for all requests to lie in.
        page_table: Integers ``[B, pages per request]``. Entries that no token sees may be anything.
        past_k: ``[B, Hkv, up to capacity, D]``, which holds each request's past. ``k_cache`` is
            first set to this, and then zeros.
        past_v: The same for ``v_cache``.
        k_scale: float32, one value, ``[Hkv, 1]`` or ``[Hkv, D]``. An 8-bit cache holds
            ``k / k_scale``.
        v_scale: The same for ``v``.
        q_norm_weight: ``[D]``, in ``q``'s type or float32, for an RMSNorm of each head before RoPE.
        k_norm_weight: The same for ``k``.
        norm_eps: Those norms' epsilon.
        cos: ``[rows, R / 2]``, in ``q``'s type or float32. The first ``R`` channels rotate; ``R``
            is a multiple of 16.
        sin: Like ``cos``.
        interleaved: Rotate channel pairs ``(2c, 2c + 1)`` instead of ``(c, c + R / 2)``.
        positions: Integers ``[B, S]``: each token's table row, if that is not its cache slot.
        scale: Multiplies the scores; ``1 / sqrt(D)`` by default.
        window: Each token sees this many keys up to its own, which is one of them.
        lookahead: It also sees this many later keys: 0 for causal attention, None for all.
        softcap: Replace each score ``x`` by ``softcap * tanh(x / softcap)``.
        bias: ``[B, H, S, columns]`` or ``[H, T, columns]``, in ``q``'s type or float32. Column
            ``j`` is then added to the score of slot ``j``. Any of the other axes may have size 1.
        sinks: ``[H]``, in ``q``'s type or float32: one more logit per head, with no value.
        smooth_softmax: Without ``sinks``, give every head a sink of 0.
        out: Where to write.
        log_sum_exp: float32 ``[B, S, H]``, to fill with the natural logarithm of the sum of
            ``exp(score)``. It leaves out the sink, and is ``-inf`` for a token that sees no key.
    """
    if out is None:
        out = q.new_empty(q.shape)
    if lookahead is None:
        lookahead = _ALL_KEYS
    op = ops.gqa_read if k is None and past_k is None else ops.gqa
    run_op(
        op,
        *(q, k, v, k_cache, v_cache, seq_lens, q_lens, first_slots, cu_seqlens, page_table),
        *(past_k, past_v, k_scale, v_scale, q_norm_weight, k_norm_weight, cos, sin, positions),
        *(bias, sinks, out, log_sum_exp, scale, softcap, norm_eps, max_tokens, window),
        *(lookahead, length_offset, interleaved, smooth_softmax),
    )
    return out


@operation
def masked_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    *,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    row_format: Literal["q8_0"] | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return attention ``[B, Sq, H, Dv]`` under an additive mask, reading only visible keys.

    ``Dk / Dv`` is 64, 96, 128, 256 or 512 for both, 128 / 96 or 576 / 512. The order of a query's
    sums, and so its last bits, can depend on its neighbours.

    Args:
        q: ``[B, Sq, H, Dk]``, in the type of the cache's values. Or it is float32, and is first
            rounded to that type, beyond whose range it gives NaN; the result is then float32 too.
        k: ``[B, Skv, Hkv, Dk]``, with ``Hkv`` any divisor of ``H``.
        v: ``[B, Skv, Hkv, Dv]``. If it is ``k[..., :Dv]``, each row is read once.
        mask: float16, bfloat16 or float32 ``[B or 1, Sq, Skv]``. An entry is added to its score.
            Only ``-inf`` hides a key: the type's minimum is finite, and NaN or ``+inf`` gives NaN.
        scale: Multiplies the scores.
        softcap: Replace each score ``x`` by ``softcap * tanh(x / softcap)`` before adding the mask.
        sinks: ``[H]``, in ``q``'s type or float32: one more logit per head, with no value.
        row_format: ``k`` and ``v`` are uint8 rows of ggml's blocks: a float16 scale and 32 int8
            codes, whose products are rounded to float16. This suits sparse masks only.
        out: Where to write.
    """
    if out is None:
        require_rank("masked_attention", "q", q, 4)
        require_rank("masked_attention", "v", v, 4)
        width = v.shape[3] if row_format is None else v.shape[3] // _Q8_BYTES * _Q8_CHANNELS
        out = q.new_empty((*q.shape[:3], width))
    run_op(ops.masked_attention, q, k, v, mask, sinks, out, scale, softcap, row_format)
    return out


@operation
def mask_to_indices(
    mask: Tensor, capacity: int, *, group: int = 1, out: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """List the columns of a mask that are not ``-inf``, and count them.

    Args:
        mask: float16, bfloat16 or float32 ``[Sq, Skv]``.
        capacity: The length of each list.
        group: Make one list, the union, for each run of this many rows.
        out: Indices and counts to write.

    Returns:
        int32 indices ``[ceil(Sq / group), capacity]``, ascending and padded with -1, and int32
        counts. A list that overflows keeps its lowest columns, and its count exceeds ``capacity``.
    """
    require_rank("mask_to_indices", "mask", mask, 2)
    if group < 1:
        raise ValueError(f"mask_to_indices: group: expected at least 1, got {group}")
    require_range("mask_to_indices", "capacity", capacity, 0, MAX_AXIS_SIZE)
    if out is None:
        lists = -(-mask.shape[0] // group)
        indices = mask.new_empty((lists, capacity), dtype=torch.int32)
        counts = mask.new_empty((lists,), dtype=torch.int32)
    else:
        indices, counts = out
        if indices.shape[-1:] != (capacity,):
            raise ValueError(
                f"mask_to_indices: out: expected indices with {capacity} columns, "
                f"got shape {list(indices.shape)}"
            )
    run_op(ops.mask_to_indices, mask, indices, counts, group)
    return indices, counts


class KeyList(NamedTuple):
    """A second cache and list for :func:`sparse_attention`, which describes the fields."""

    k: Tensor
    indices: Tensor
    v: Tensor | None = None
    lengths: Tensor | None = None


@operation
def sparse_attention(
    q: Tensor,
    k: Tensor,
    indices: Tensor,
    *,
    scale: float,
    v: Tensor | None = None,
    lengths: Tensor | None = None,
    row_format: RowFormat | None = None,
    extra_keys: KeyList | None = None,
    sinks: Tensor | None = None,
    out: Tensor | None = None,
    log_sum_exp: Tensor | None = None,
    max_scores: Tensor | None = None,
    skip_outside: bool = False,
) -> Tensor:
    """Return attention ``[T, H, Dv]`` of each query over the cache rows that it lists.

    ``Dk / Dv`` is 256 / 256, 512 / 512 or 576 / 512. Rows that a query does not list never enter
    its sums, but the order of those, and so its last bits, can depend on its neighbours.

    Args:
        q: ``[T, H, Dk]``, the tokens of all requests.
        k: ``[pages, P, Hkv, Dk]`` or ``[rows, Hkv, Dk]``, with ``Hkv`` any divisor of ``H``. Row
            ``r`` is row ``r % P`` of page ``r // P``. Without pages, ``Dk >= 512`` needs
            ``Hkv = 1``, so that ``[pages, P, Dk]`` is an error.
        indices: int32 ``[T, K]``, in any order. An entry of -1 is skipped; one that is repeated
            counts each time.
        scale: Multiplies the scores.
        v: Like ``k`` and with its strides, but ``Dv`` wide. Without it, a value is the first
            ``min(Dk, 512)`` channels of its key.
        lengths: Integers ``[T]``: how many entries of each list count, from 0 to ``K``.
        row_format: The cache holds FP8 rows, as uint8 or float8_e4m3fn ``[pages, P, 1, bytes]``,
            and ``q`` is bfloat16. ``"fp8_656"`` has ``Dk = 576``; ``"fp8_584"`` and ``"fp8_528"``
            have 512. A page of ``"fp8_584"`` is contiguous, and that format needs the page axis.
        extra_keys: More rows under the same softmax. Their cache has the first one's format,
            heads and sizes, and ``v`` if that has; its pages and list may differ in size.
        sinks: ``[H]``, in ``q``'s type or float32: one more logit per head, with no value.
        out: Where to write.
        log_sum_exp: float32 ``[T, H]``, to fill with the natural logarithm of the sum of
            ``exp(score)``. It leaves out the sink, and is ``-inf`` for a query with no rows.
        max_scores: The same for the highest score.
        skip_outside: Skip every index that is not a row of its cache, as FlashMLA does.
    """
    if out is None:
        require_rank("sparse_attention", "q", q, 3)
        key_size = q.shape[2]
        size = min(key_size, _LARGEST_VALUE) if v is None else row_width("sparse_attention", "v", v)
        out = q.new_empty((*q.shape[:2], size))
    extra = (None,) * 4 if extra_keys is None else KeyList(*extra_keys)
    extra_k, extra_indices, extra_v, extra_lengths = extra
    lists = (k, indices, v, lengths, extra_k, extra_indices, extra_v, extra_lengths)
    results = (out, log_sum_exp, max_scores)
    run_op(ops.sparse_attention, q, *lists, sinks, *results, scale, row_format, skip_outside)
    return out


@operation
def sparse_append(
    rows: Tensor,
    cache: Tensor,
    slots: Tensor,
    *,
    row_format: RowFormat | None = None,
    ue8m0: bool = False,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    padding_slot: int | None = None,
) -> None:
    """Store new rows in a cache for :func:`sparse_attention`, quantising them if it is FP8.

    Args:
        rows: ``[T, Hkv, D]``, or ``[T, D]`` for one head, with any row stride.
        cache: Like ``k`` of :func:`sparse_attention`, updated in place.
        slots: Integers ``[T]``: the cache row for each token, or -1 to skip it. Of several tokens
            that name one row, the last is stored.
        row_format: The cache's FP8 layout; ``rows`` is then bfloat16. A group's scale is
            ``max(amax, 1e-10) / 448``, and a group with NaN or an infinity becomes NaN throughout.
            ``"fp8_512"`` has no scales: a value beyond e4m3's range becomes NaN.
        ue8m0: Round the format's scales up to powers of two, as ``"fp8_584"`` always does.
        norm_weight: ``[C]``, in the rows' type or float32: first apply :func:`rms_norm` to the
            first ``C`` channels of each row, which is then at most 768 wide.
        norm_eps: That norm's ``eps``.
        padding_slot: A row of the cache that the engine sets aside for padding. It counts as -1.
    """
    options = (row_format, ue8m0, norm_weight, norm_eps, padding_slot)
    run_op(ops.sparse_append, rows, cache, slots, *options)
