"""Cases of masked_attention, mask_to_indices, sparse_attention and sparse_append."""

import math

import torch

from properties.agreement import assert_attention_alike, compare_bits, rounded_score_error
from properties.backends import on_cpu
from properties.draw import MULTIPROCESSORS, Case, given
from support.attention import (
    additive,
    assert_masked,
    check_indices,
    indices_call,
    masked_call,
    to_q8_0,
)
from support.sparse import (
    LAYOUTS,
    channels_of,
    check_sparse,
    key_list,
    overlapping_lists,
    random_lists,
    sparse_call,
)
from support.sparse_cache import FP8_FORMATS, append_call, check_append
from support.tensors import INT32_MAX, guarded, poisoned

_NARROW_HEADS = [(64, 64), (96, 96), (128, 96), (128, 128)]
_WIDE_HEADS = [(256, 256), (512, 512), (576, 512)]  # Only these reach the many-rows core.
_LEAST_SPARSE_GROUPS = MULTIPROCESSORS // 2 - MULTIPROCESSORS // 8


def _draw_heads(draw, queries_share):
    """Up to 32 heads of a query may share a gather, and over 16 may take the many-rows core."""
    group = draw.pick(1, 2, 3, 8, 9, 16, 17, 32) if queries_share else draw.size(130, 16, 32, 64)
    return group, draw.pick(1, 1, 1, 2, 3)


def _queries_of_a_group(heads):
    return 64 // max(1 << (heads - 1).bit_length(), 8)


def _attention_cost(key_sets, group, keys, size):
    return key_sets * size * (keys * (0.005 + 0.0004 * group) + 0.06 * group)


def _draw_mask(draw, shape, density, *, overlaps=False):
    *_, queries, columns = shape
    kind = "overlapping" if overlaps else draw.pick("random", "random", "band", "overlapping")
    if kind == "band":
        ages = torch.arange(queries)[:, None] + draw.randint(-2, columns) - torch.arange(columns)
        visible = ((ages >= 0) & (ages < density * columns)).expand(shape)
    elif kind == "overlapping":
        usual = torch.rand(*shape[:-2], 1, columns) < density
        visible = usual ^ (torch.rand(shape) < density * draw.pick(0, 0.01, 0.05))
    else:
        visible = torch.rand(shape) < density
    mask = additive(visible) + draw.pick(0, 1) * torch.randn(shape)
    return mask.to(draw.pick(torch.float16, torch.float16, torch.bfloat16, torch.float32))


def _compare_masked(call, run):
    dtype = torch.float16 if call.get("row_format") else call["k"].dtype
    assert_attention_alike(run(call), on_cpu(call), dtype)


def masked_attention(draw):
    queries_share = draw.chance(0.25)
    is_q8 = not queries_share and draw.chance(0.2)
    dtype = torch.float16 if is_q8 else draw.dtype()
    sizes = draw.choice(_WIDE_HEADS if queries_share or draw.chance() else _NARROW_HEADS)
    v_in_k = (queries_share and sizes[1] == 512) or draw.chance(0.7 if sizes[1] == 512 else 0.3)

    def shape():
        (group, kv_heads), batch = _draw_heads(draw, queries_share), draw.pick(1, 1, 2, 3)
        queries, columns = draw.size(300), draw.size(40000, 2048, 4096, least=0)
        if queries_share:  # That pays only if the groups, with their splits, fill much of the GPU.
            groups = draw.size(MULTIPROCESSORS + 10, least=8) / (batch * kv_heads)
            queries = math.ceil(groups * _queries_of_a_group(group)) + draw.pick(0, 1)
            columns = draw.size(1100, least=128)
        seen = draw.size(max(columns, 1), least=min(columns, 4) or 1)
        cost = _attention_cost(batch * queries * kv_heads, group, seen, sizes[0])
        cost += (
            batch * columns * (kv_heads * sizes[0] * (0.05 if is_q8 else 0.015) + 0.05 * queries)
        )
        return cost, (batch, queries, columns, seen, (group * kv_heads, kv_heads))

    batch, queries, columns, seen, heads = draw.affordable(shape)
    mask_shape = (draw.pick(1, batch), queries, columns)
    mask = _draw_mask(draw, mask_shape, seen / max(columns, 1), overlaps=queries_share)
    is_wide = draw.chance(0.25)
    options = given(
        scale=draw.sometimes(0.02, -0.1, 0.2),
        softcap=draw.sometimes(2.0, 30.0),
        sinks=draw.sometimes(2 * torch.randn(heads[0]).to(torch.float32 if is_wide else dtype)),
    )
    call = plain = masked_call(dtype, mask, batch=batch, heads=heads, head_sizes=sizes, **options)
    if is_wide:
        q = torch.randn(call["q"].shape)
        call = call.replace(q=q, out=poisoned(*call["out"].shape, dtype=torch.float32))
        plain = plain.replace(q=q.to(dtype))
    if is_q8:
        (k, k_values), (v, v_values) = to_q8_0(call["k"]), to_q8_0(call["v"])
        call = draw.spaced(call.replace(k=k, v=v, row_format="q8_0"), "kv", alignment=2)
        plain = plain.replace(k=k_values, v=v_values)
    else:
        call = draw.spaced(call, "kv", alignment=16)
    if v_in_k:
        call, plain = (c.replace(v=c["k"][..., : c["v"].shape[-1]]) for c in (call, plain))
    call = draw.spaced(draw.spaced(call, ("q", "out"), alignment=16), ["mask"])

    def check(call):
        call.run_guarded()
        assert_masked(plain.replace(out=call["out"]))

    return Case(call, check, _compare_masked)


def mask_to_indices(draw):
    def shape():
        # A cluster grows by a block at multiples of the first two, and takes passes from the last.
        rows, columns = draw.size(300), draw.size(600_000, 4096, 16384, 2**19, least=0)
        return 0.04 * rows * columns, (rows, columns)

    rows, columns = draw.affordable(shape)
    seen = draw.size(max(columns, 1))
    mask = _draw_mask(draw, (rows, columns), seen / max(columns, 1))
    capacity = draw.pick(seen, draw.size(2 * seen))
    call = indices_call(mask, capacity, draw.pick(1, draw.size(rows + 1)))
    return Case(draw.spaced(call, ("mask", "indices")), check_indices, compare_bits)


def _draw_pages(draw, rows):
    page_size = draw.pick(1, 2, 7, 16, 64, 256)
    return rows + -rows % page_size, page_size


def _draw_gaps(draw, layout):
    return {
        "row_gap": 0 if layout == "fp8_584" else draw.pick(0, 0, 16, 128),
        "page_gap": draw.pick(0, 0, 48),
    }


def _draw_list(draw, layout, queries, width, overlaps, skip_outside):
    rows = 2 * width + queries if overlaps else draw.size(min(2 * queries * width + 1, 1500))
    capacity, page_size = _draw_pages(draw, rows)
    indices = (overlapping_lists if overlaps else random_lists)(queries, width, capacity)
    options = {"capacity": capacity, "page_size": page_size, **_draw_gaps(draw, layout)}
    outside = (capacity, INT32_MAX, -INT32_MAX - 1) if skip_outside else ()
    options["indices"] = draw.spoil_(indices, -1, -1, *outside)
    if draw.chance(0.35):
        least = width - width // 8 if overlaps else 0
        options["lengths"] = draw.spoil_(torch.randint(least, width + 1, (queries,)), 0, width)
    return options


def sparse_attention(draw):
    layout, queries_share = draw.choice(LAYOUTS), draw.chance(0.2)
    is_fp8, size = layout in FP8_FORMATS, channels_of(layout)
    dtype, ue8m0 = torch.bfloat16 if is_fp8 else draw.dtype(), draw.chance()

    def shape():
        group, kv_heads = _draw_heads(draw, queries_share)
        kv_heads = 1 if is_fp8 else kv_heads
        queries, width = draw.size(300), draw.size(4200, 512, 1024, 2048, least=0)
        if queries_share:
            groups = draw.size(MULTIPROCESSORS + 10, least=_LEAST_SPARSE_GROUPS) / kv_heads
            queries = math.ceil(groups * _queries_of_a_group(group)) + draw.pick(0, 1)
            width = draw.size(200, least=4)
        elif is_fp8 and group <= 8 and draw.chance(0.3):  # So much work a split takes wide slices.
            queries, width = draw.pick((8, 1536), (16, 1540), (MULTIPROCESSORS + 1, 192))
        cost = _attention_cost(queries * kv_heads, group, width, size)
        # Shared gathers take so many queries that they could hardly meet the lowest budget.
        return cost / (1 + queries_share), (queries, width, (group * kv_heads, kv_heads))

    queries, width, heads = draw.affordable(shape)
    separate_v = not is_fp8 and draw.chance(0.3 if size == 256 or not queries_share else 0)
    shared = {"layout": layout, "separate_v": separate_v, "ue8m0": ue8m0}
    extra, skip_outside = None, draw.chance()
    if width > 1 and draw.chance(0.3):
        extra_width = draw.size(width - 1)
        width -= extra_width
        own = _draw_list(draw, layout, queries, extra_width, queries_share, skip_outside)
        extra = key_list(dtype, kv_heads=heads[1], **shared, **own)
    own = _draw_list(draw, layout, queries, width, queries_share, skip_outside)
    call = sparse_call(dtype, heads=heads, extra=extra, **shared, **own)
    if own["page_size"] == 1 and layout != "fp8_584" and (heads[1] == 1 or size == 256):
        call = call.replace(**{name: call[name][:, 0] for name in "kv" if name in call.tensors})
    call = call.replace(
        **{name: None for name in call.updates if draw.chance(0.4)},
        **given(scale=draw.sometimes(0.02, -0.1, 0.2)),
        sinks=draw.sometimes(2 * torch.randn(heads[0]).to(draw.real(dtype))),
        skip_outside=skip_outside,
    )
    call = draw.spaced(call, ("q", "out"), alignment=16)
    call = draw.spaced(call, ("indices", "extra_indices", *call.updates))

    def compare(call, run):
        rounds_rows = is_fp8 and not ue8m0 and layout != "fp8_584"
        score_error = rounds_rows * rounded_score_error(dtype, call["scale"], size)
        assert_attention_alike(run(call), on_cpu(call), dtype, score_error)

    return Case(draw.index_types(call, "lengths", "extra_lengths"), check_sparse, compare)


def sparse_append(draw):
    row_format = draw.pick(None, None, *FP8_FORMATS)

    def shape():
        tokens = draw.size(1000, least=0)
        heads, width = (1, 512) if row_format else (draw.size(8), draw.size(8192, 8192, step=8))
        capacity, page_size = _draw_pages(draw, tokens + draw.size(50))
        return 0.05 * capacity * heads * width, (tokens, heads, width, capacity, page_size)

    tokens, heads, width, capacity, page_size = draw.affordable(shape)
    call = append_call(
        torch.bfloat16 if row_format else draw.dtype(),
        draw.spoil_(torch.randperm(capacity)[:tokens], -1, 0, capacity - 1),
        row_format,
        pages=(capacity // page_size, page_size),
        heads=heads,
        width=width,
        gaps=_draw_gaps(draw, row_format),
        **given(ue8m0=draw.chance() if row_format else None),
    )
    rows = call["rows"].mul_(10 ** (6 * torch.rand(tokens, 1, 1) - 3))
    draw.spoil_(rows, 0, math.inf, math.nan)
    rows[torch.rand(tokens) < 0.05] = 0
    call = call.replace(rows=rows[:, 0] if heads == 1 and draw.chance() else rows)
    if row_format and draw.chance():
        call = call.replace(cache=guarded(call["cache"].view(torch.uint8)))
    return Case(draw.index_types(draw.spaced(call, ["rows"]), "slots"), check_append, compare_bits)
