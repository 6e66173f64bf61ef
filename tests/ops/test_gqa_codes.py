"""gqa over e4m3 and int8 caches."""

import math

import pytest
import torch

from support.compare import assert_equal, assert_same_bits, bits
from support.gqa import CODES, NO_ROPE, check_gqa, gqa_call
from support.gqa_paths import each_kernel, each_path, shaped_call
from support.gqa_reference import assert_caches
from support.tensors import guarded

pytestmark = pytest.mark.usefixtures("default_device")

FP16, BF16 = torch.float16, torch.bfloat16
both_codes = pytest.mark.parametrize("codes", CODES)
each_scaling = pytest.mark.parametrize("scales", ["tensor", "head", "channel"])
both_kernels = pytest.mark.parametrize("tokens", [16, 32], ids=["decode", "prefill"])


@each_path
@both_codes
@pytest.mark.parametrize("scales", [None, "tensor", "head", "channel"])
def test_scales(dtype, shape, codes, scales):
    check_gqa(shaped_call(dtype, shape, codes=codes, scales=scales, with_log_sum_exp=True))


@each_kernel
@both_codes
@pytest.mark.parametrize("head_size", [8, 24, 48, 72, 96, 128, 136, 192, 248, 256, 512])
def test_head_sizes(shape, codes, head_size):
    """Rows of other than a multiple of 16 bytes are followed by poison."""
    check_gqa(shaped_call(FP16, shape, codes=codes, scales="channel", head_size=head_size))


@each_path
@both_codes
@pytest.mark.parametrize(
    ("page_size", "token_major"), [(1, True), (24, False), (16, True), (64, False)]
)
def test_pages(shape, codes, page_size, token_major):
    options = {"page_size": page_size, "token_major": token_major, "head_size": 128}
    check_gqa(shaped_call(BF16, shape, codes=codes, scales="head", **options))


@each_kernel
@pytest.mark.parametrize("by_channel", ["k_scale", "v_scale"])
@pytest.mark.parametrize("other", [None, ()], ids=["absent", "scalar"])
def test_keys_and_values_may_be_scaled_differently(shape, by_channel, other):
    scales = dict.fromkeys(("k_scale", "v_scale"), None if other is None else torch.tensor(0.03))
    scales[by_channel] = guarded(0.02 + torch.rand(2, 64) / 20, strides=(1, 3), offset=1)
    check_gqa(shaped_call(FP16, shape, codes="e4m3", **scales))


@each_kernel
@both_codes
@each_scaling
@pytest.mark.parametrize("factor", [0, -1])
def test_zero_and_negative_scales(shape, codes, scales, factor):
    call = shaped_call(FP16, shape, codes=codes, scales=scales, with_log_sum_exp=True)
    call["k_scale"].view(-1)[::3] *= factor
    call["v_scale"].view(-1)[-1] *= factor
    check_gqa(call)


@each_kernel
@each_scaling
@pytest.mark.parametrize("factor", [2.0**-40, 2.0**40], ids=["tiny", "huge"])
def test_scales_far_from_1(dtype, shape, scales, factor):
    """float16 holds no such keys or values, so its cache is only read, and its values stay."""
    options = {"scales": scales, "scale": 1 / 8 / factor, "reads_only": dtype == FP16}
    call = shaped_call(dtype, shape, codes="e4m3", **options)
    for name in ["k_scale"] if dtype == FP16 else ["k_scale", "k", "v_scale", "v"]:
        call[name].mul_(factor)
    check_gqa(call)


@each_kernel
@both_codes
@each_scaling
def test_saturation(shape, codes, scales):
    call = shaped_call(FP16, shape, codes=codes, scales=scales)
    for name in ("k_scale", "v_scale"):
        call[name].div_(16)
    check_gqa(call)


def appending(dtype, numbers, codes, tokens, scale):
    """Return a call that appends ``numbers``, unrotated, as its keys and as its values."""
    rows = numbers.view(-1, tokens, 1, 128)
    options = {"tokens": tokens, "heads": (1, 1), "head_size": 128, "codes": codes, **NO_ROPE}
    call = gqa_call(dtype, [tokens] * len(rows), **options)
    for name in "kv":
        call[name].copy_(rows)
        call[f"{name}_scale"].fill_(scale)
    return call


@both_kernels
@both_codes
@pytest.mark.parametrize("scale", [1, 0.25, 3, -0.1, 0, 1e-30, 1e30])
def test_every_number_gets_its_code(dtype, tokens, codes, scale):
    """That takes in all ties, the infinities and NaN."""
    numbers = torch.arange(-(2**15), 2**15).short().view(dtype)
    call = appending(dtype, numbers, codes, tokens, scale)
    assert_caches(call, call.run_guarded())


@both_kernels
@pytest.mark.parametrize(
    ("codes", "expected"),
    [
        ("int8", [0, 2, -2, 17, 19, 127, -128, -128]),
        ("e4m3", [0.5, 1.5, -2.5, 16, 20, 448, -448, math.nan]),
    ],
)
def test_ties_go_to_even_and_the_ends_saturate(dtype, tokens, codes, expected):
    numbers = torch.tensor([0.5, 1.5, -2.5, 17, 19, 1000, -1000, -math.inf])
    call = appending(dtype, 2 * numbers.repeat(16 * tokens), codes, tokens, scale=2).run()
    for name in ("k_cache", "v_cache"):
        assert_equal(call[name].float().view(-1, 8), expected, name)


@both_kernels
@pytest.mark.parametrize("name", "kv")
def test_infinity_appended_to_e4m3_gives_nan(dtype, tokens, name):
    call = gqa_call(dtype, [60, 70], tokens=tokens, heads=(2, 2), codes="e4m3", **NO_ROPE)
    call[name][1, 0, 0, 5] = math.inf
    out = call.run()["out"]
    assert out[1, :, 0, 5].isnan().all()
    assert out[0].isfinite().all()


@both_kernels
@both_codes
def test_every_code_is_read_exactly(dtype, tokens, codes):
    options = {"tokens": tokens, "heads": (1, 1), "head_size": 256, "reads_only": True}
    call = gqa_call(dtype, [tokens], codes=codes, scales=None, window=1, **options)
    rows = (
        torch.stack([torch.randperm(256) for _ in range(tokens)]).to(torch.uint8).view(CODES[codes])
    )
    bits(rows)[rows.float().isnan()] = 0
    call["v_cache"].copy_(rows)
    assert_equal(call.run()["out"][0, :, 0], rows.float())


@both_kernels
@pytest.mark.parametrize("name", ["k_cache", "v_cache"])
@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_nan_code_reaches_its_own_request_and_head_only(dtype, tokens, name, code):
    call = gqa_call(dtype, [60, 70], tokens=tokens, heads=(2, 2), codes="e4m3")
    clean = call.clone().run()["out"]
    call[name].view(torch.uint8)[1, 0, 3, 5] = code
    out = call.run()["out"]
    assert out[1, :, 0, 5].isnan().all()
    out[1, :, 0] = clean[1, :, 0]
    assert_same_bits(out, clean)


@each_kernel
@pytest.mark.parametrize("head_size", [64, 512])
@pytest.mark.parametrize("power", [-100, 30, 100])
def test_bfloat16_queries_beyond_the_range_of_float16(shape, head_size, power):
    """Some heads are so much smaller than their neighbours that they weigh all keys equally."""
    scale = 2.0**-power / head_size**0.5
    options = {"codes": "e4m3", "head_size": head_size, "scale": scale, "cos": None, "sin": None}
    call = shaped_call(torch.bfloat16, shape, **options)
    call["q"].mul_(2.0**power)[..., ::3, :] *= 2.0**-25
    call["q"][..., 1, :] = 0
    check_gqa(call)
