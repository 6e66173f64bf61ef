"""flash-attn's functions, against their documented behaviour in float64."""

import inspect
import itertools
import math
from functools import partial

import pytest
import torch

import onepass
from onepass.compat import flash_attn
from onepass.compat.flash_attn import (
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from support.compare import assert_equal, assert_rounded, assert_same_bits
from support.reports import reported
from support.tensors import ints

pytestmark = pytest.mark.usefixtures("default_device")

HEADS, KV_HEADS, SIZE = 4, 2, 64
CAPACITY, PAGE_SIZE = 48, 8

_random = partial(torch.randn, dtype=torch.bfloat16)

MASKS = {
    "full": {},
    "causal": {"causal": True},
    "band": {"window_size": (3, 2)},
    "left": {"window_size": (4, -1)},
    "right": {"window_size": (-1, 1)},
    "own key": {"window_size": (0, 0)},
    "causal band": {"causal": True, "window_size": (5, 7), "softmax_scale": 0.3, "softcap": 2.0},
}
each_mask = pytest.mark.parametrize("options", MASKS.values(), ids=MASKS)


def _check(out, q, k, v, lse=None, **options):
    """Compare one request's ``out`` ``[S, H, D]`` and ``lse`` ``[H, S]`` with float64."""
    k, v = (x.double().repeat_interleave(HEADS // KV_HEADS, dim=1) for x in (k, v))
    scale = options.get("softmax_scale", q.shape[-1] ** -0.5)
    scores = scale * torch.einsum("shd,lhd->hsl", q.double(), k)
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    left, right = (
        math.inf if side == -1 else side for side in options.get("window_size", (-1, -1))
    )
    visible = (ahead >= -left) & (ahead <= (0 if options.get("causal") else right))
    scores = scores.masked_fill(~visible, -math.inf)

    weights = scores.softmax(-1).nan_to_num()
    exact, magnitude = (torch.einsum("hsl,lhd->shd", weights, x) for x in (v, v.abs()))
    assert_rounded(out, exact, torch.finfo(out.dtype).eps * magnitude)
    if lse is not None:
        expected = scores.logsumexp(-1).where(visible.any(-1), math.inf)
        torch.testing.assert_close(lse, expected.float(), rtol=0, atol=4e-3)


def _rotate(x, cos, sin, interleaved):
    """Rotate ``[S, H, D]`` by the table rows ``[S, R / 2]``."""
    pairs = torch.arange(cos.shape[1])
    first, second = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    turned = torch.complex(x[..., first].double(), x[..., second].double())
    turned *= torch.complex(cos.double(), sin.double())[:, None]
    rotated = x.clone()
    # The kernels round to float32 first.
    rotated[..., first], rotated[..., second] = torch.view_as_real(turned).float().to(x).unbind(-1)
    return rotated


def _offsets(counts):
    return ints([0, *itertools.accumulate(counts)])


def _block_table(batch):
    """Return shuffled pages, as a slice of a wider table."""
    pages = CAPACITY // PAGE_SIZE
    return torch.randperm(batch * (pages + 1), dtype=torch.int32).view(batch, -1)[:, :pages]


def _pages(batch, size):
    return _random(2, batch * (CAPACITY // PAGE_SIZE + 1), PAGE_SIZE, KV_HEADS, size)


def _plain_args(tokens=3, keys=9, size=SIZE):
    k, v = _random(2, 2, keys, KV_HEADS, size)
    return {"q": _random(2, tokens, HEADS, size), "k": k, "v": v}


def _varlen_args(tokens=(3, 1), keys=(9, 4), *, paged=False, size=SIZE):
    k, v = _pages(len(keys), size) if paged else _random(2, sum(keys), KV_HEADS, size)
    return {
        "q": _random(sum(tokens), HEADS, size),
        "k": k,
        "v": v,
        "cu_seqlens_q": _offsets(tokens),
        "cu_seqlens_k": _offsets(keys),
        "max_seqlen_q": max(tokens),
        "max_seqlen_k": max(keys),
        "block_table": _block_table(len(keys)) if paged else None,
    }


def _cache_args(tokens=3, new_tokens=3, *, rotary=True, layout="rows", size=SIZE):
    k_cache, v_cache = (
        _pages(3, size) if layout == "pages" else _random(2, 5, CAPACITY, KV_HEADS, size)
    )
    args = {"q": _random(3, tokens, HEADS, size), "k_cache": k_cache, "v_cache": v_cache}
    args["cache_seqlens"] = ints([CAPACITY - max(tokens, new_tokens or 0), 0, 11])
    if new_tokens is not None:
        args["k"], args["v"] = _random(2, 3, new_tokens, KV_HEADS, size)
    if rotary:
        angles = 7 * torch.rand(CAPACITY, 16)
        args |= {"rotary_cos": angles.cos().bfloat16(), "rotary_sin": angles.sin().bfloat16()}
    if layout == "pages":
        args["block_table"] = _block_table(3)
    if "indexed" in layout:
        args["cache_batch_idx"] = ints([4, -1, 0, -1, 2])[::2]
    if "padded" in layout:
        args["cache_leftpad"] = ints([9, 0, 11])
    return args


def _check_with_kvcache(args, **options):
    q, k, v = args["q"], args.get("k"), args.get("v")
    k_cache, v_cache = args["k_cache"].clone(), args["v_cache"].clone()
    out, lse = flash_attn_with_kvcache(**args, **options, return_softmax_lse=True)
    assert lse.is_contiguous()

    def rotate(x, rows):
        if "rotary_cos" not in args:
            return x
        tables = args["rotary_cos"][rows], args["rotary_sin"][rows]
        return _rotate(x, *tables, options.get("rotary_interleaved", True))

    is_masked = options.get("causal") or options.get("window_size", (-1, -1)) != (-1, -1)
    table = args.get("block_table", args.get("cache_batch_idx", torch.arange(3))[:, None])
    first_slots = args.get("cache_leftpad", [0] * 3)
    for b, past in enumerate(args["cache_seqlens"].tolist()):
        slots = torch.arange(past + (0 if k is None else k.shape[1]))
        pages, rows = table[b, slots // k_cache.shape[1]], slots % k_cache.shape[1]
        if k is not None:
            k_cache[pages[past:], rows[past:]] = rotate(k[b], slots[past:])
            v_cache[pages[past:], rows[past:]] = v[b]
        queries = rotate(q[b], [past + i if is_masked else past for i in range(q.shape[1])])
        keys, values = (cache[pages, rows][first_slots[b] :] for cache in (k_cache, v_cache))
        _check(out[b], queries, keys, values, lse[b], **options)
    assert_equal(args["k_cache"], k_cache)
    assert_same_bits(args["v_cache"], v_cache)


@each_mask
@pytest.mark.parametrize(("tokens", "keys"), [(37, 37), (1, 20), (5, 33), (7, 2), (40, 9), (3, 0)])
def test_attention(tokens, keys, options):
    args = _plain_args(tokens, keys)
    for request in zip(flash_attn_func(**args, **options), *args.values(), strict=True):
        _check(*request, **options)


@pytest.mark.parametrize("size", [40, 128])
def test_attention_on_slices_of_one_projection(size, dtype):
    qkv = torch.randn(1, 19, HEADS + 2 * KV_HEADS, size, dtype=dtype)
    q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=2)
    _check(flash_attn_func(q, k, v, causal=True)[0], q[0], k[0], v[0], causal=True)


@pytest.mark.parametrize("size", [SIZE, 1, 59])
@pytest.mark.parametrize(("tokens", "keys"), [(1, 20), (40, 9)])
def test_log_sum_exps_at_any_head_size(tokens, keys, size):
    args = _plain_args(tokens, keys, size)
    out, lse, probabilities = flash_attn_func(**args, causal=True, return_attn_probs=True)
    assert (out.is_contiguous(), lse.is_contiguous(), probabilities.numel()) == (True, True, 0)
    for request in zip(out, *args.values(), lse, strict=True):
        _check(*request, causal=True)


@pytest.mark.parametrize("size", [SIZE, 59])
def test_log_sum_exps_of_a_packed_batch(size):
    tokens, keys = (21, 0, 3, 1), (9, 5, 0, 30)
    args = _varlen_args(tokens, keys, size=size)
    out, lse, _ = flash_attn_varlen_func(**args, causal=True, return_attn_probs=True)
    inputs = args["q"].split(tokens), args["k"].split(keys), args["v"].split(keys)
    for request in zip(out.split(tokens), *inputs, lse.split(tokens, 1), strict=True):
        _check(*request, causal=True)


@pytest.mark.parametrize("layout", ["rows", "pages", "indexed and padded"])
@pytest.mark.parametrize(("tokens", "new_tokens"), [(1, 1), (5, 2), (3, None)])
def test_a_cache_of_any_head_size(tokens, new_tokens, layout):
    rotary = new_tokens is not None
    _check_with_kvcache(_cache_args(tokens, new_tokens, rotary=rotary, layout=layout, size=59))


@pytest.mark.parametrize("name", ["qkv", "kv"])
@pytest.mark.parametrize("varlen", ["", "varlen_"])
def test_packed_projections(name, varlen):
    """The options go by position, and each changes the result."""
    qkv = _random(*([] if varlen else [2]), 9, 3, HEADS, SIZE)
    options = (0.0, 0.3, True, (2, 1), 1.5, None, False, True)
    keys = [5, 4] if name == "qkv" else [2, 7]
    batch = (_offsets([5, 4]), _offsets(keys), 5, 7) if varlen else ()
    expected = getattr(flash_attn, f"flash_attn_{varlen}func")(*qkv.unbind(-3), *batch, *options)
    q, kv = qkv.select(-3, 0), qkv.narrow(-3, 1, 2)
    inputs = (qkv, *batch[::2]) if name == "qkv" else (q, kv, *batch)
    function = getattr(flash_attn, f"flash_attn_{varlen}{name}packed_func")
    torch.testing.assert_close(function(*inputs, *options), expected, rtol=0, atol=0)


def test_a_packed_projection_must_have_its_parts():
    with pytest.raises(ValueError, match=r"qkv: expected shape \[1, 9, 3, 4, 64\]"):
        flash_attn.flash_attn_qkvpacked_func(_random(1, 9, 2, HEADS, SIZE))


def test_options_that_change_nothing():
    args = _plain_args()
    idle = {"dropout_p": 0, "window_size": [2**31 - 1, -5], "softcap": -1.0, "deterministic": True}
    assert_same_bits(flash_attn_func(**args, **idle), flash_attn_func(**args))


@each_mask
@pytest.mark.parametrize("paged", [False, True], ids=["packed", "paged"])
@pytest.mark.parametrize(
    "tokens", [(21, 0, 3, 7, 1), (1,) * 5, (4,) * 5, (17,) * 5], ids=["ragged", "1", "4", "17"]
)
def test_a_packed_batch(tokens, paged, options):
    keys = (21, 5, 0, 2, CAPACITY)
    args = _varlen_args(tokens, keys, paged=paged)
    out = flash_attn_varlen_func(**args, **options)
    if paged:
        table = args["block_table"]
        k, v = (
            [args[name][pages].flatten(0, 1)[:n] for pages, n in zip(table, keys, strict=True)]
            for name in "kv"
        )
    else:
        k, v = (args[name].split(keys) for name in "kv")
    for request in zip(out.split(tokens), args["q"].split(tokens), k, v, strict=True):
        _check(*request, **options)


def test_ragged_requests_in_a_buffer_for_the_most_tokens():
    args = _varlen_args((1, 3))
    expected = flash_attn_varlen_func(**args)
    spare = torch.full_like(args["q"][:3], math.nan)
    out = flash_attn_varlen_func(**args | {"q": torch.cat((args["q"], spare))})
    assert_same_bits(out, torch.cat((expected, torch.zeros_like(spare))))


@each_mask
@pytest.mark.parametrize("rotary", [False, True], ids=["plain", "rotary"])
@pytest.mark.parametrize(
    ("tokens", "new_tokens"), [(1, 1), (4, 4), (19, 19), (5, 2), (1, 18), (2, 0)]
)
def test_appending(tokens, new_tokens, rotary, options):
    _check_with_kvcache(_cache_args(tokens, new_tokens, rotary=rotary), **options)


@each_mask
@pytest.mark.parametrize("tokens", [1, 4, 19])
def test_reading_a_cache(tokens, options):
    _check_with_kvcache(_cache_args(tokens, None, rotary=False), **options)


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("layout", ["pages", "indexed", "padded", "indexed and padded"])
@pytest.mark.parametrize(("tokens", "new_tokens"), [(1, 1), (19, 19), (5, 2), (3, None)])
def test_cache_layouts(tokens, new_tokens, layout, causal):
    args = _cache_args(tokens, new_tokens, rotary=new_tokens is not None, layout=layout)
    _check_with_kvcache(args, causal=causal, rotary_interleaved=False)


@pytest.mark.parametrize(("length", "meant"), [(7, 7), (0, 0), (None, CAPACITY)])
def test_one_length_or_none_serves_all_requests(length, meant):
    args = _cache_args(new_tokens=None, rotary=False)
    out = flash_attn_with_kvcache(**args | {"cache_seqlens": length}, num_splits=3)
    for b in range(3):
        _check(out[b], args["q"][b], args["k_cache"][b, :meant], args["v_cache"][b, :meant])


each_bad_length = pytest.mark.parametrize("length", [CAPACITY, -1, -3])


@each_bad_length
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_length_outside_the_cache_is_reported_and_appends_nothing(device, length, tokens):
    args = _cache_args(tokens, tokens)
    args["cache_seqlens"][0] = length
    before = args["k_cache"].clone()
    with reported(device, "seq_lens"):
        out = flash_attn_with_kvcache(**args, causal=True)
        assert out[0].isnan().all()
        assert out[1:].isfinite().all()
    assert_same_bits(args["k_cache"][0], before[0])


@each_bad_length
def test_so_it_is_where_appending_takes_a_call_of_its_own(device, length):
    """On a GPU, the second call may or may not find the first one's report."""
    args = _cache_args(5, 2, rotary=False)
    args["cache_seqlens"][0] = length
    before = args["k_cache"].clone()

    def attend_and_wait():
        flash_attn_with_kvcache(**args)
        if device == "cuda":
            torch.cuda.synchronize()
            onepass.check_bad_values()

    with pytest.raises(ValueError, match="seq_lens"):
        attend_and_wait()
    assert_same_bits(args["k_cache"][0], before[0])


@pytest.mark.parametrize(
    ("layout", "name", "value", "pattern"),
    [
        ("pages", "block_table", -1, "page_table"),
        ("indexed", "cache_batch_idx", -1, "page_table"),
        ("indexed", "cache_batch_idx", 5, "page_table"),
        ("padded", "cache_leftpad", -1, "first_slots"),
    ],
)
def test_a_place_outside_the_cache_is_reported(device, layout, name, value, pattern):
    args = _cache_args(layout=layout)
    args[name][0] = value
    with reported(device, pattern):
        flash_attn_with_kvcache(**args, causal=True)


def test_places_that_no_key_is_in_may_hold_anything():
    args = _cache_args(new_tokens=None, rotary=False, layout="pages")
    args["block_table"][1], args["block_table"][2, 2:] = -1, 2**31 - 1
    _check_with_kvcache(args)
    args = _cache_args(new_tokens=None, rotary=False, layout="indexed")
    args["cache_batch_idx"][1] = -1
    _check_with_kvcache(args)


@pytest.mark.parametrize("paged", [False, True], ids=["packed", "paged"])
@pytest.mark.parametrize(
    ("name", "value", "pattern"),
    [
        ("max_seqlen_q", 2, "cu_seqlens"),
        ("cu_seqlens_q", [0, 3, 5], "cu_seqlens"),
        ("cu_seqlens_k", [0, 9, 4], "seq_lens|first_slots"),
        ("cu_seqlens_k", [0, 9, 10 + CAPACITY], "seq_lens"),
    ],
)
def test_a_packed_request_out_of_bounds_is_reported(device, paged, name, value, pattern):
    args = _varlen_args(paged=paged) | {name: ints(value) if isinstance(value, list) else value}
    with reported(device, f"({pattern})"):
        flash_attn_varlen_func(**args)


CALLS = {
    flash_attn_func: _plain_args,
    flash_attn_varlen_func: _varlen_args,
    flash_attn_with_kvcache: _cache_args,
}
each_function = pytest.mark.parametrize("function", CALLS)


@each_function
def test_no_activation_or_cache_is_copied(function, monkeypatch):
    args, seen = CALLS[function](), []

    def gqa(*tensors, **named):
        seen.extend([*tensors, *named.values()])
        return tensors[0]

    def storages(values):
        tensors = (x for x in values if torch.is_tensor(x) and x.is_floating_point())
        return {x.untyped_storage().data_ptr() for x in tensors}

    monkeypatch.setattr(flash_attn, "gqa", gqa)
    function(**args)
    assert storages(seen) == storages(args.values())


@each_function
def test_unsupported_options_raise(function):
    options = {"dropout_p": 0.1, "alibi_slopes": torch.ones(HEADS)}
    for name in options.keys() & inspect.signature(function).parameters:
        with pytest.raises(NotImplementedError, match=f"{function.__name__}: {name}:"):
            function(**CALLS[function](), **{name: options[name]})


@each_function
def test_inputs_in_any_layout(function):
    args = CALLS[function]()
    transposed = {name: args[name].mT.contiguous().mT for name in "qkv"}
    assert_same_bits(function(**args | transposed), function(**args))


@pytest.mark.parametrize(
    ("function", "name", "spoil"),
    [
        (flash_attn_func, "q", lambda q: q[0]),
        (flash_attn_func, "k", lambda k: k.to(torch.float8_e4m3fn)),
        (flash_attn_func, "v", lambda v: v[..., :-1]),
        (flash_attn_varlen_func, "k", lambda k: k[None]),
        (flash_attn_varlen_func, "cu_seqlens_k", lambda offsets: offsets[1:]),
        (flash_attn_with_kvcache, "k_cache", lambda cache: cache[:1]),
        (flash_attn_with_kvcache, "v_cache", lambda cache: cache.to(torch.int8)),
        (flash_attn_with_kvcache, "k", lambda _: None),
        (flash_attn_with_kvcache, "v", lambda _: None),
        (flash_attn_with_kvcache, "cache_seqlens", lambda _: None),
        (flash_attn_with_kvcache, "cache_seqlens", lambda lengths: lengths[1:]),
        (flash_attn_with_kvcache, "rotary_sin", lambda _: None),
        (flash_attn_with_kvcache, "rotary_cos", lambda table: table[1:]),
    ],
)
def test_a_bad_argument_is_named(function, name, spoil):
    args = CALLS[function]()
    with pytest.raises(ValueError, match=f"{function.__name__}: {name}:"):
        function(**args | {name: spoil(args[name])})


def test_rotary_tables_need_new_keys():
    with pytest.raises(ValueError, match=r"k: .* since rotary_cos is given"):
        flash_attn_with_kvcache(**_cache_args(new_tokens=None))


def test_pages_exclude_cache_indices():
    with pytest.raises(ValueError, match="cache_batch_idx: expected None"):
        flash_attn_with_kvcache(**_cache_args(layout="pages"), cache_batch_idx=ints([0, 1, 2]))
