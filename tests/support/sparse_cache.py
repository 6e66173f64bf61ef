"""The layouts of a sparse cache written in torch, and calls of sparse_append."""

import math
from typing import NamedTuple

import torch

import onepass
from support.call import Call
from support.compare import assert_rounded, assert_same_bits, bits
from support.fp8 import quantize
from support.norm import EPS, exact_norm
from support.tensors import BF16, coarse, guarded, poison_

E4M3 = torch.float8_e4m3fn


class Fp8Format(NamedTuple):
    row_bytes: int
    channels: int
    coded_channels: int
    group: int


FP8_FORMATS = {
    "fp8_656": Fp8Format(656, 576, 512, 128),
    "fp8_584": Fp8Format(584, 512, 448, 64),
    "fp8_528": Fp8Format(528, 512, 512, 128),
    "fp8_512": Fp8Format(512, 512, 512, 1),
}
SCALED_FORMATS = ("fp8_656", "fp8_584", "fp8_528")


def nan_cache(dtype, shape, row_format=None, *, row_gap=0, page_gap=0):
    """Return a guarded cache for ``[pages, P, Hkv, D]`` values. Gaps are in elements or bytes.

    All its bits are set, which is NaN as a value, as a code and as either kind of scale.
    """
    pages, page_size, heads, width = shape
    if row_format:
        dtype, width = E4M3, FP8_FORMATS[row_format].row_bytes
    row = heads * width + row_gap
    page = math.ceil(page_size * row / 16) * 16 + page_gap
    cache = poison_(torch.empty(pages, page_size, heads, width, dtype=dtype))
    return guarded(cache, (page, row, width, 1))


def _paged(cache):
    return cache if cache.dim() == 4 else cache[:, None]


def row_count(cache):
    return cache.shape[:-2].numel()


def _fp8_parts(cache, row_format):
    """Return views ``[pages, P, bytes]`` of the codes, the scales and the bfloat16 channels."""
    rows = cache.view(torch.uint8)[:, :, 0]
    if row_format != "fp8_584":
        return rows[..., :512], rows[..., 512:528], rows[..., 528:]
    pages, page_size, _ = rows.shape
    bodies, scales = rows.view(pages, page_size * 584).split((page_size * 576, page_size * 8), 1)
    bodies = bodies.view(pages, page_size, 576)
    return bodies[..., :448], scales.view(pages, page_size, 8), bodies[..., 448:]


def write_rows(cache, slots, rows, row_format=None, ue8m0=False, spare=0):
    """Store ``rows`` ``[n, Hkv, D]``. ``spare`` is the byte after the scales of "fp8_584"."""
    cache = _paged(cache)
    place = (slots // cache.shape[1], slots % cache.shape[1])
    if not row_format:
        bits(cache)[place] = bits(rows)
        return
    if row_format == "fp8_512":
        codes = rows.to(E4M3).view(torch.uint8)
        bits(cache)[place] = codes.where(rows.abs() <= 464, 0x7F).view(bits(cache).dtype)
        return
    _, _, coded, group = FP8_FORMATS[row_format]
    as_exponents = row_format == "fp8_584"
    codes, scales = quantize(rows[:, 0, :coded], ue8m0 or as_exponents, group_size=group)
    nan_groups = scales.isnan()
    codes = codes.view(torch.uint8).masked_fill(nan_groups.repeat_interleave(group, 1), 0x7F)
    if as_exponents:
        exponents = (scales.frexp().exponent + 126).masked_fill(nan_groups, 255)
        scales = torch.nn.functional.pad(exponents, (0, 1), value=spare).to(torch.uint8)
    parts = (codes, scales, rows[:, 0, coded:])
    for destination, part in zip(_fp8_parts(cache, row_format), parts, strict=True):
        if part.numel():
            destination[place] = part.contiguous().view(torch.uint8)


def read_rows(cache, slots, row_format=None):
    """Return rows as float64 ``[n, Hkv, D]``."""
    cache = _paged(cache)
    place = (slots // max(cache.shape[1], 1), slots % max(cache.shape[1], 1))
    if not row_format:
        return cache[place].double()
    if row_format == "fp8_512":
        return bits(cache)[place].view(E4M3).double()
    _, channels, coded, group = FP8_FORMATS[row_format]
    codes, scales, plain = (part[place] for part in _fp8_parts(cache, row_format))
    if row_format == "fp8_584":
        exponents = scales[:, :7].long()
        scales = ((exponents - 127 + 1023) << 52).view(torch.float64)
        scales = scales.masked_fill(exponents == 255, math.nan)
    else:
        scales = scales.view(torch.float32).double()
    values = codes.view(E4M3).double() * scales.repeat_interleave(group, 1)
    if channels > coded:
        values = torch.cat((values, plain.view(torch.bfloat16).double()), 1)
    return values[:, None]


def append_call(
    dtype, slots, row_format=None, *, pages=(4, 16), heads=1, width=512, gaps=None, **options
):
    """Return a call that appends to a cache of NaN. ``pages`` is their count and size."""
    if row_format:
        width = FP8_FORMATS[row_format].channels
    args = {
        "rows": torch.randn(len(slots), heads, width, dtype=dtype),
        "cache": nan_cache(dtype, (*pages, heads, width), row_format, **(gaps or {})),
        "slots": slots,
        "row_format": row_format,
    }
    return Call(onepass.sparse_append, args | options, outputs=(), updates=("cache",))


def with_norm(call, channels, weight_type=BF16):
    """Return a call with a norm, and with new rows whose squares add up exactly in any order."""
    rows = call["rows"]
    magnitudes = 2.0 ** torch.randint(-9, 7, (*rows.shape[:-1], 1))
    rows.copy_(magnitudes * coarse(*rows.shape))
    return call.replace(norm_weight=guarded(torch.randn(channels).to(weight_type)), norm_eps=EPS)


def _normed(call, rows, run):
    """Return the rows as the backend stores them in a plain cache, having judged those."""
    tokens, heads, width = rows.shape
    cache = nan_cache(rows.dtype, (1, tokens, heads, width))
    options = {"row_format": None, "ue8m0": False, "padding_slot": None}
    plain = call.replace(cache=cache, slots=torch.arange(tokens), **options)
    normed, channels = run(plain)["cache"][0], len(call["norm_weight"])
    exact = exact_norm(rows[..., :channels], call["norm_weight"], call["norm_eps"])
    assert_rounded(normed[..., :channels], exact, name="the norm")
    assert_same_bits(normed[..., channels:], rows[..., channels:], "the other channels")
    return normed


def assert_appended(call, expected, run=Call.run):
    """Require the bytes that torch gives, in every row. ``expected`` is the cache as it was."""
    rows, slots = call["rows"], call["slots"].long()
    rows = rows if rows.dim() == 3 else rows[:, None]
    if call.get("norm_weight") is not None:
        rows = _normed(call, rows, run)
    last_writers = {slot: token for token, slot in enumerate(slots.tolist())}
    last_writers.pop(call.get("padding_slot"), None)
    stored = [token for slot, token in last_writers.items() if 0 <= slot < row_count(expected)]
    write_rows(expected, slots[stored], rows[stored], call["row_format"], call.get("ue8m0", False))
    assert_same_bits(call["cache"], expected, "cache")


def check_append(call):
    assert_appended(call, call.run_guarded()["cache"])
