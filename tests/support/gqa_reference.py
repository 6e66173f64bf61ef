"""The formulas of gqa in float64, and how far a result may lie from them."""

import math

import torch

from support.compare import FLOAT32_ERROR, assert_rounded, assert_same_bits, bits
from support.gqa_layout import places, requests_of, visibility

E4M3 = torch.float8_e4m3fn
_FEW_ULPS = 2.0**-22  # Of float32.
_NORM_ERROR = 2.0**-19
_TANH_ERROR = 1e-5  # Of the GPU's approximation.


def encode(x, cache_type, scale=None):
    """Return what a cache holds for the heads ``x``."""
    if cache_type.itemsize > 1:
        return x.to(cache_type)
    is_finite = x.isfinite()
    x = x.float() if scale is None else (x.float() / scale).where(scale != 0, 0)
    if cache_type == E4M3:
        return x.clamp(-448, 448).where(is_finite, math.nan).to(E4M3)
    return x.nan_to_num(0).round().clamp(-128, 127).to(torch.int8)


def _halves(x, call):
    head = x[..., : 2 * call["cos"].shape[1]]
    return (head[..., 0::2], head[..., 1::2]) if call.get("interleaved") else head.chunk(2, -1)


def _transformed(call, name, tokens, slots):
    """Normalise and rotate tokens of q or k, and return the middle and the radius of the results.

    The radius is 0 unless float32's error can tip one of the roundings.
    """

    def rounded(x, radius):
        low, high = ((x + shift).to(call["q"].dtype).double() for shift in (-radius, radius))
        return (low + high) / 2, (high - low).nan_to_num(0) / 2

    x = call[name].flatten(0, -3)[tokens].double()
    radius = torch.zeros_like(x)
    if (weight := call.get(f"{name}_norm_weight")) is not None:
        x = x / (x.square().mean(-1, keepdim=True) + call.get("norm_eps", 1e-6)).sqrt() * weight
        x, radius = rounded(x, _NORM_ERROR * x.abs())
    if call.get("cos") is not None:
        rows = slots if call.get("positions") is None else call["positions"].flatten()[tokens]
        rows = rows.long().clamp(0, len(call["cos"]) - 1)  # For tokens that see no key.
        cos, sin = (call[table][rows, None].double() for table in ("cos", "sin"))
        (a, b), (a_radius, b_radius) = _halves(x, call), _halves(radius, call)
        a_error, b_error = a_radius + _FEW_ULPS * a.abs(), b_radius + _FEW_ULPS * b.abs()
        a_radius[...] = a_error * cos.abs() + b_error * sin.abs()
        b_radius[...] = b_error * cos.abs() + a_error * sin.abs()
        a[...], b[...] = a * cos - b * sin, b * cos + a * sin
        x, radius = rounded(x, radius)
    return x, radius


def _assert_appended(call, name, stored, tokens, slots):
    def encoded(x):
        return encode(x, stored.dtype, call.get(f"{name}_scale"))

    if name == "v":
        values = encoded(call["v"].flatten(0, -3)[tokens])
        assert_same_bits(stored, values, "appended values", any_nan=True)
        return
    keys, radius = _transformed(call, "k", tokens, slots)
    one, other = (encoded(keys + shift).double() for shift in (-radius, radius))
    slack = (one - other).abs().nan_to_num(0) / 2
    assert_rounded(stored.double(), (one + other) / 2, slack, "appended keys")


def assert_caches(call, before):
    """Judge every slot of both caches, given a copy of the call from before it ran."""
    requests = requests_of(call)
    batch, tokens, slots = requests.tokens()
    batch, tokens, slots = (
        each[slots >= requests.begins[batch]] for each in (batch, tokens, slots)
    )
    pages, rows = places(call, batch, slots)
    for name in "kv":
        cache, expected = call[f"{name}_cache"], before[f"{name}_cache"].clone()
        if (past := before.get(f"past_{name}")) is not None:
            bits(expected).zero_()[:, :, : past.shape[2]] = bits(past)
        if call["k"] is not None:
            bits(expected)[pages, :, rows] = stored = bits(cache)[pages, :, rows]
            _assert_appended(call, name, stored.view(cache.dtype), tokens, slots)
        assert_same_bits(cache, expected, f"{name}_cache")


def read_cache(call, name, batch, slots):
    """Return the keys or values ``[slots, Hkv, D]`` that some slots stand for."""
    pages, rows = places(call, batch, slots)
    cache, scale = call[f"{name}_cache"], call.get(f"{name}_scale")
    heads = bits(cache)[pages, :, rows].view(cache.dtype).double()
    return heads if scale is None else heads * scale


def _scores(call, q, radius, k, bias):
    """Return the scores ``[Hkv, group, tokens, keys]`` of a request, and their squared errors."""

    def products(q, k):
        return torch.einsum("ihgd,jhd->hgij", q.unflatten(1, (k.shape[1], -1)), k)

    scale = q.shape[-1] ** -0.5 if call.get("scale") is None else call["scale"]
    k_scale, softcap = call.get("k_scale"), call.get("softcap")
    radius = radius + 4 * _FEW_ULPS * q.abs()
    if q.is_cuda and k_scale is not None and k_scale.shape[1:] == q.shape[2:]:
        radius += torch.finfo(call["q"].dtype).eps / 2 * q.abs()
    scores, errors = products(scale * q, k), products((scale * radius).square(), k.square())
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
        errors += (softcap * _TANH_ERROR * q.is_cuda) ** 2
    if bias is not None:
        scores += bias.transpose(0, 1).unflatten(0, scores.shape[:2])
        errors += (_FEW_ULPS * scores).nan_to_num(0, 0, 0).square()
    return scores, errors


def _attend(call, scores, errors, v, rounding):
    """Return the output, its slack, the log-sum-exp and its slack, all by token and head."""

    def weighted_sum(weights, values):
        return torch.einsum("hgij,jhd->ihgd", weights, values).flatten(1, 2)

    def by_token(rows):
        return rows.flatten(0, 1).T[..., None]

    log_sum = by_token(scores.logsumexp(-1))
    sinks = call.get("sinks")
    if sinks is None:
        sinks = torch.tensor([0 if call.get("smooth_softmax") else -math.inf])
    beside_sink = (log_sum - sinks[:, None]).sigmoid().nan_to_num(0)
    weights = scores.softmax(-1).nan_to_num(0)
    out = beside_sink * weighted_sum(weights, v)

    # Allow seven standard deviations of the error that rounded weights and uncertain scores cause.
    # The worst case is no use as a bound: in a long row it would hide a dropped key.
    noise = weighted_sum(weights.square() * (rounding**2 + errors), v.square()).sqrt()
    drift = by_token((weights * errors.sqrt()).sum(-1))
    typical = v.square().mean(0).sqrt().repeat_interleave(scores.shape[1], 0)
    slack = 4 * beside_sink * noise + out.abs() * (rounding + drift + FLOAT32_ERROR)
    slack += FLOAT32_ERROR * typical * (slack > 0)
    log_slack = 4 * drift + FLOAT32_ERROR * (1 + log_sum.nan_to_num(0, 0, 0).abs())
    return out, slack, log_sum, log_slack


def reference(call, *, exact_weights=False):
    """Return :func:`_attend`'s results for a call that has run, from the caches that it left."""
    requests = requests_of(call)
    _, tokens, own_slots = requests.tokens()
    batch, slots = requests.seen_slots(with_new=True)
    q, radius = _transformed(call, "q", tokens, own_slots)
    k, v = (read_cache(call, name, batch, slots) for name in "kv")
    assert all(each.isfinite().all() for each in (q, k, v)), "a token sees poison"
    rounding = 0 if exact_weights else torch.finfo(call["q"].dtype).eps / 2

    shape = call["q"].shape[:-1]
    out, slack, log_sum, log_slack = results = [
        torch.zeros(*shape, width, dtype=torch.float64) for width in (*[q.shape[-1]] * 2, 1, 1)
    ]
    log_sum.fill_(-math.inf)
    token_at = key_at = 0
    for index, (start, count, _, begin, end) in enumerate(torch.stack(requests, 1).tolist()):
        own = slice(token_at, token_at := token_at + count)
        seen = slice(key_at, key_at := key_at + max(end - begin, 0))
        if begin >= end:
            continue
        is_packed = len(shape) == 2
        where = (slice(start, start + count),) if is_packed else (index, slice(count))
        if (bias := call.get("bias")) is not None:
            bias = bias.transpose(-2, -3).expand(*shape, -1)[where][..., begin:end]
        scores, errors = _scores(call, q[own], radius[own], k[seen], bias)
        scores.masked_fill_(~visibility(call, own_slots[own], slots[seen]), -math.inf)
        for whole, part in zip(
            results, _attend(call, scores, errors, v[seen], rounding), strict=True
        ):
            whole[where] = part
    return out, slack, log_sum[..., 0], log_slack[..., 0]


def assert_outputs(call, **options):
    out, slack, log_sum, log_slack = reference(call, **options)
    assert_rounded(call["out"], out, slack, "out")
    if call.get("log_sum_exp") is not None:
        assert_rounded(call["log_sum_exp"], log_sum, log_slack, "log_sum_exp")
