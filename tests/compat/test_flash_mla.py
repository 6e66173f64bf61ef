"""FlashMLA's sparse functions, against float64 and against FlashMLA, within its own tolerances."""

import inspect
import math

import pytest
import torch

from onepass.compat import flash_mla
from support import cuda_only
from support.compare import assert_equal, assert_same_bits
from support.reports import reported
from support.sparse_cache import (
    FP8_FORMATS,
    SCALED_FORMATS,
    nan_cache,
    read_rows,
    row_count,
    write_rows,
)
from support.tensors import ints, pitched

pytestmark = pytest.mark.usefixtures("default_device")

ROWS = 768
# Absolute and relative, for each result. They presume small inputs, such as are drawn below.
PREFILL_TOLERANCES = [(8e-4, 3.01 / 128), (1e-6, 2.01 / 65536), (1e-6, 2.01 / 65536)]
DECODE_TOLERANCES = [(1e-3, 2.01 / 128), (1e-6, 8.01 / 65536)]


@pytest.fixture
def peer():
    return pytest.importorskip("flash_mla")


def _lists(*shape):
    """Return lists with holes and repeats, of which the first is empty."""
    indices = torch.randint(ROWS, shape, dtype=torch.int32)
    indices.masked_fill_(torch.rand(shape) < 0.1, -1)
    indices[:1, :1] = -1
    return indices


def _lengths(width):
    return ints([width, 0, width // 2 + 1, width])


def _sinks(heads):
    sinks = 4 + torch.randn(heads)  # About the log-sum-exp, so that they matter.
    sinks[1::5], sinks[2::5] = math.inf, -math.inf
    return sinks


def _cache(row_format, page_size, dtype=torch.bfloat16):
    size = FP8_FORMATS[row_format].channels if row_format else 576
    cache = nan_cache(dtype, (ROWS // page_size, page_size, 1, size), row_format, page_gap=576)
    rows = 0.1 * torch.randn(ROWS, 1, size, dtype=dtype)
    write_rows(cache, torch.arange(ROWS), rows, row_format, ue8m0=True)
    return cache


def _prefill_args(heads=8, size=512, width=37, dtype=torch.bfloat16, *, options=False):
    indices = _lists(4, 1, width)
    indices[..., ::7] += ROWS * (indices[..., ::7] >= 0)  # Beyond the cache, and so skipped.
    args = {
        "q": 0.1 * torch.randn(4, heads, size, dtype=dtype),
        "kv": 0.1 * torch.randn(ROWS, 1, size, dtype=dtype),
        "indices": indices,
        "sm_scale": 0.5,
    }
    return args | ({"attn_sink": _sinks(heads), "topk_length": _lengths(width)} if options else {})


def _decode_args(row_format="fp8_584", heads=8, tokens=2, width=37, *, options=False):
    size = FP8_FORMATS[row_format].channels if row_format else 576
    args = {
        "q": torch.randn(4, tokens, heads, size, dtype=torch.bfloat16).clamp(-1, 1),
        "k_cache": _cache(row_format, 64),
        "block_table": None,
        "cache_seqlens": None,
        "head_dim_v": 512,
        "is_fp8_kvcache": row_format is not None,
        "indices": _lists(4, tokens, width),
    }
    if row_format == "fp8_528":
        args["row_format"] = row_format
    if options:
        args |= {
            "softmax_scale": 0.1,
            "attn_sink": _sinks(heads),
            "topk_length": _lengths(width),
            "extra_k_cache": _cache(row_format, 2),
            "extra_indices_in_kvcache": _lists(4, tokens, 2 * width),
            "extra_topk_length": _lengths(2 * width).roll(1),
        }
    return args


def _decode(args, package=flash_mla):
    schedule, splits = package.get_mla_metadata()
    arguments = {"tile_scheduler_metadata": schedule, "num_splits": splits} | args
    return package.flash_mla_with_kvcache(**arguments)


def _listed(cache, indices, lengths, row_format=None):
    """Return the keys ``[B, S, K, Dk]`` that ``[B, S, K]`` names, and which of them count."""
    counts = (indices >= 0) & (indices < row_count(cache))
    if lengths is not None:
        counts &= torch.arange(indices.shape[2]) < lengths[:, None, None]
    keys = read_rows(cache, torch.arange(row_count(cache)), row_format)[:, 0]
    return keys[indices * counts], counts


def _attend(q, keys, counts, scale, sinks):
    scores = (scale * q.double() @ keys.mT).masked_fill(~counts[:, :, None], -math.inf)
    lse = scores.logsumexp(-1)
    total = lse if sinks is None else lse.logaddexp(sinks.double())
    out = (scores - total[..., None]).exp().nan_to_num(0) @ keys[..., :512]
    return out, scores.amax(-1), lse.where(counts.any(-1, keepdim=True), math.inf)


def _exact_prefill(q, kv, indices, sm_scale, attn_sink=None, topk_length=None):
    results = _attend(q[:, None], *_listed(kv, indices, topk_length), sm_scale, attn_sink)
    return [result[:, 0] for result in results]


def _exact_decode(args, row_format):
    q = args["q"]
    lists = [_listed(args["k_cache"], args["indices"], args.get("topk_length"), row_format)]
    if "extra_k_cache" in args:
        names = ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")
        lists.append(_listed(*map(args.get, names), row_format))
    keys, counts = (torch.cat(parts, 2) for parts in zip(*lists, strict=True))
    scale = args.get("softmax_scale", q.shape[-1] ** -0.5)
    out, _, lse = _attend(q, keys, counts, scale, args.get("attn_sink"))
    return out, lse.mT


def _assert_within(tolerances, results, references):
    """Require each element to meet either of its two tolerances, and infinities to be equal."""
    for (absolute, relative), actual, expected in zip(tolerances, results, references, strict=True):
        assert actual.shape == expected.shape
        finite = expected.isfinite()
        assert_equal(actual[~finite], expected[~finite])
        allowed = (relative * expected.double().abs()).clamp(min=absolute)
        assert ((actual.double() - expected).abs() / allowed).where(finite, 0).max() < 1


@pytest.mark.parametrize("options", [False, True], ids=["plain", "options"])
@pytest.mark.parametrize(
    ("heads", "size", "width"), [(1, 576, 37), (8, 512, 2051), (24, 576, 133), (128, 512, 128)]
)
def test_prefill(dtype, heads, size, width, options):
    args = _prefill_args(heads, size, width, dtype, options=options)
    results = flash_mla.flash_mla_sparse_fwd(**args)
    assert [result.dtype for result in results] == [dtype, torch.float32, torch.float32]
    _assert_within(PREFILL_TOLERANCES, results, _exact_prefill(**args))


@pytest.mark.parametrize("options", [False, True], ids=["plain", "options"])
@pytest.mark.parametrize(("heads", "tokens", "width"), [(8, 1, 2051), (3, 3, 37), (64, 2, 128)])
@pytest.mark.parametrize("row_format", [None, *SCALED_FORMATS])
def test_decode(row_format, heads, tokens, width, options):
    args = _decode_args(row_format, heads, tokens, width, options=options)
    results = _decode(args)
    assert [result.dtype for result in results] == [torch.bfloat16, torch.float32]
    _assert_within(DECODE_TOLERANCES, results, _exact_decode(args, row_format))


def test_an_empty_list_gives_plus_infinity_and_a_bad_query_still_gives_nan():
    args = _prefill_args()
    args["q"][1] = math.nan
    out, max_logits, lse = flash_mla.flash_mla_sparse_fwd(**args)
    assert_equal(out[0], 0)
    assert_equal(max_logits[0], -math.inf)
    assert_equal(lse[:2], [[math.inf], [math.nan]])


def test_one_schedule_serves_any_shapes_and_no_request_at_all():
    schedule, splits = flash_mla.get_mla_metadata(ints([5]), 128, 1, topk=64)
    args = _decode_args(options=True) | {"tile_scheduler_metadata": schedule, "num_splits": splits}
    per_request = ["q", "indices", "topk_length", "extra_indices_in_kvcache", "extra_topk_length"]
    for batch in (4, 1, 0):
        part = args | {name: args[name][4 - batch :] for name in per_request}
        out, lse = _decode(part)
        assert (out.shape, lse.shape) == ((batch, 2, 8, 512), (batch, 8, 2))
        if batch:
            _assert_within(DECODE_TOLERANCES, (out, lse), _exact_decode(part, "fp8_584"))


@pytest.mark.parametrize("cache_type", [torch.uint8, torch.int8])
def test_decode_inputs_in_other_types_and_layouts(cache_type):
    args = _decode_args(options=True)
    changes = {name: args[name].view(cache_type) for name in ("k_cache", "extra_k_cache")}
    changes |= {
        "q": args["q"].transpose(0, 1).contiguous().transpose(0, 1),
        "indices": pitched(args["indices"], 3),
        "block_table": ints([[-5]] * 4),
        "cache_seqlens": ints([0] * 4),
    }
    for actual, expected in zip(_decode(args | changes), _decode(args), strict=True):
        assert_same_bits(actual, expected)


def test_rows_of_528_bytes_may_lie_656_apart():
    args = _decode_args("fp8_528")
    wide = torch.nn.functional.pad(args["k_cache"].view(torch.uint8), (0, 128), value=255)
    for name in ("fp8_528", None):
        assert_same_bits(_decode(args | {"k_cache": wide, "row_format": name})[0], _decode(args)[0])


@pytest.mark.parametrize("size", [528, 288])
@pytest.mark.parametrize("name", ["k_cache", "extra_k_cache"])
def test_deepseek_v41s_rows_are_not_taken_for_glms(name, size):
    args = _decode_args("fp8_528", options=True) | {"row_format": None}
    args |= {each: torch.zeros(12, 64, 1, 656).byte() for each in ("k_cache", "extra_k_cache")}
    with pytest.raises(NotImplementedError, match=f": {name}: .*V4.1.*row_format='fp8_528'"):
        _decode(args | {name: args[name][..., :size].contiguous()})


@pytest.mark.parametrize("outside", [-(2**31), -2, ROWS, 2**31 - 1])
def test_any_index_outside_the_cache_is_padding(outside):
    def moved(args, *names):
        return args | {name: args[name].where(args[name] != -1, outside) for name in names}

    prefill, decode = _prefill_args(), _decode_args(options=True)
    out = flash_mla.flash_mla_sparse_fwd(**moved(prefill, "indices"))[0]
    assert_same_bits(out, flash_mla.flash_mla_sparse_fwd(**prefill)[0])
    out = _decode(moved(decode, "indices", "extra_indices_in_kvcache"))[0]
    assert_same_bits(out, _decode(decode)[0])


@pytest.mark.parametrize("length", [-1, 38])
def test_a_length_outside_its_list_is_reported(device, length):
    args = _prefill_args(options=True)
    args["topk_length"][2] = length
    with reported(device, "lengths"):
        flash_mla.flash_mla_sparse_fwd(**args)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("d_v", lambda _: 256, NotImplementedError, "d_v: expected 512, got 256"),
        ("q", lambda q: q[..., :256], NotImplementedError, "q: expected a head size"),
        ("q", lambda q: q[None], ValueError, "q: expected 3 axes"),
        ("kv", lambda kv: kv.expand(-1, 2, -1), NotImplementedError, "kv: expected one KV head"),
        ("indices", lambda x: x[:, 0], ValueError, "indices: expected 3 axes"),
        ("indices", lambda x: x.expand(-1, 2, -1), ValueError, "indices: expected shape"),
    ],
)
def test_prefill_refusals(name, change, error, message):
    args = _prefill_args()
    with pytest.raises(error, match=message):
        flash_mla.flash_mla_sparse_fwd(**args | {name: change(args.get(name))})


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("indices", lambda _: None, NotImplementedError, "only the sparse form"),
        ("causal", lambda _: True, NotImplementedError, "causal"),
        ("num_splits", lambda _: ints([0, 1]), NotImplementedError, "num_splits"),
        ("head_dim_v", lambda _: 448, NotImplementedError, "head_dim_v: expected 512"),
        ("k_cache", lambda k: k[..., :576], ValueError, "k_cache: expected FP8 rows"),
        ("k_cache", lambda k: k.expand(-1, -1, 2, -1), NotImplementedError, "one KV head"),
        ("indices", lambda x: x.view(2, 4, -1), ValueError, "indices: expected shape"),
        ("topk_length", lambda x: x.repeat(2), ValueError, "topk_length: expected shape"),
        ("extra_k_cache", lambda _: None, ValueError, "extra_k_cache: expected a tensor"),
        ("extra_indices_in_kvcache", lambda _: None, ValueError, "kvcache: expected a tensor"),
        ("is_fp8_kvcache", lambda _: False, ValueError, "is_fp8_kvcache: expected True"),
    ],
)
def test_decode_refusals(name, change, error, message):
    args = _decode_args(options=True)
    with pytest.raises(error, match=message):
        _decode(args | {name: change(args.get(name))})


@cuda_only
@pytest.mark.parametrize("name", ["flash_mla_sparse_fwd", "flash_mla_with_kvcache"])
def test_the_signatures_are_flash_mlas(peer, name):
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
        for function in (getattr(flash_mla, name), getattr(peer, name))
    )
    assert [each for each in ours if each[0] != "row_format"] == theirs


@cuda_only
@pytest.mark.parametrize("options", [False, True], ids=["plain", "options"])
@pytest.mark.parametrize(("heads", "size", "width"), [(64, 512, 640), (128, 576, 2048)])
def test_prefill_agrees_with_flash_mla(peer, heads, size, width, options):
    args = _prefill_args(heads, size, width, options=options)
    ours, theirs = (package.flash_mla_sparse_fwd(**args) for package in (flash_mla, peer))
    assert [x.dtype for x in ours] == [x.dtype for x in theirs]
    _assert_within(PREFILL_TOLERANCES, ours, theirs)


@cuda_only
@pytest.mark.parametrize(("heads", "tokens", "width"), [(64, 1, 2048), (128, 2, 128)])
@pytest.mark.parametrize(
    ("row_format", "options"), [("fp8_656", False), ("fp8_584", False), ("fp8_584", True)]
)
def test_decode_agrees_with_flash_mla(peer, row_format, options, heads, tokens, width):
    args = _decode_args(row_format, heads, tokens, width, options=options)
    ours, (out, lse) = _decode(args), _decode(args, peer)
    assert [x.dtype for x in ours] == [out.dtype, lse.dtype]
    _assert_within(DECODE_TOLERANCES, ours, (out, lse))

    # The few heads of one GPU under tensor parallelism, which FlashMLA would need padded.
    few = {"q": args["q"][:, :, :8]} | ({"attn_sink": args["attn_sink"][:8]} if options else {})
    _assert_within(DECODE_TOLERANCES, _decode(args | few), (out[:, :, :8], lse[:, :8]))
