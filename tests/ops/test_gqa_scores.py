"""What gqa does to scores: masks, scale, softcap, bias, sinks and the log-sum-exp."""

import math

import pytest
import torch

from support.compare import assert_equal, assert_rounded, assert_rows_close
from support.gqa import NO_ROPE, check_gqa, gqa_call
from support.gqa_paths import each_kernel, each_path, shaped_call
from support.gqa_reference import reference
from support.tensors import guarded, pitched

pytestmark = pytest.mark.usefixtures("default_device")

FP16, BF16 = torch.float16, torch.bfloat16
own_or_float32 = pytest.mark.parametrize("float32", [False, True], ids=["own", "fp32"])


@each_path
@pytest.mark.parametrize("window", [1, 2, 16, 64, 127, 130, 5000, 2**32 + 1])
def test_window(shape, window):
    check_gqa(shaped_call(FP16, shape, window=window))


@each_path
@pytest.mark.parametrize("window", [None, 1, 20, 200])
@pytest.mark.parametrize("lookahead", [1, 3, 130, None])
def test_lookahead(shape, window, lookahead):
    check_gqa(shaped_call(FP16, shape, window=window, lookahead=lookahead))


@each_kernel
@pytest.mark.parametrize("head_size", [128, 256, 512])
@pytest.mark.parametrize(("window", "lookahead"), [(33, 0), (70, 5), (None, 2**40)])
def test_masks_of_larger_heads(shape, head_size, window, lookahead):
    check_gqa(shaped_call(FP16, shape, head_size=head_size, window=window, lookahead=lookahead))


@pytest.mark.parametrize("tokens", [8, 140], ids=["decode", "prefill"])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_key_that_is_not_finite_reaches_only_tokens_that_see_it(tokens, poison):
    call = gqa_call(FP16, [tokens + 30], tokens=tokens, window=3)
    clean = call.clone().run()["out"]
    call["k"][0, 2] = poison
    out = call.run()["out"]
    out[0, 2:5] = clean[0, 2:5]
    assert_rows_close(out, clean, steps=1)


@each_path
@pytest.mark.parametrize("scale", [-0.2, 0.0, 0.01, 10.0])
def test_scale(dtype, shape, scale):
    check_gqa(shaped_call(dtype, shape, scale=scale, with_log_sum_exp=True))


@each_path
@pytest.mark.parametrize("scale", [1e9, -1e9, 1e30])
def test_huge_scores_share_the_weight_among_the_highest(dtype, shape, scale):
    """Products of small integers are exact, so the highest scores tie exactly."""
    call = shaped_call(dtype, shape, scale=scale, with_log_sum_exp=True, **NO_ROPE)
    for name in ("q", "k", "k_cache"):
        call[name].round_()
    call.run_guarded()
    out, _, log_sum, _ = reference(call.replace(scale=math.copysign(2.0**100, scale)))
    assert_rounded(call["out"], out, torch.full_like(out, 1e-5), "out")
    log_sum = log_sum.where(log_sum.abs() > 2.0**99, 0) * abs(scale) / 2.0**100
    slack = 1e-6 * log_sum.nan_to_num(0, 0, 0).abs() + 10
    assert_rounded(call["log_sum_exp"], log_sum, slack, "log_sum_exp")


@pytest.mark.parametrize("head_size", [64, 128, 256, 512])
@pytest.mark.parametrize("softcap", [None, 200.0])
def test_keys_that_tower_over_those_seen_before(dtype, head_size, softcap):
    """Hopper's prefill goes from the last key to the first, and weighs most before it looks."""
    call = gqa_call(dtype, [800], tokens=40, head_size=head_size, scale=1.0, **NO_ROPE)
    call["q"].zero_()[0, [3, 37], 1, 0] = 1
    heights = {600: 9, 450: 12, 300: 30, 200: 31, 150: 140, 10: 141}
    for slot, height in heights.items():
        call["k_cache"][0, :, slot, 0] = height
    for window in (200, 400, 650, 800):
        check_gqa(call.replace(window=window, softcap=softcap))


@pytest.mark.parametrize("head_size", [64, 128, 256, 512])
@pytest.mark.parametrize("token", [1, 6], ids=["upper-rows", "lower-rows"])
def test_keys_that_tower_over_earlier_ones(dtype, head_size, token):
    """Other GPUs go from the first key to the last, and one row of a warp may raise its maximum."""
    options = {"tokens": 40, "heads": (8, 2), "head_size": head_size, "scale": 1.0, **NO_ROPE}
    call = gqa_call(dtype, [800], **options)
    call["q"].zero_()[0, token, 1, 0] = 1
    for slot, height in {70: 4, 200: 9, 300: 30, 450: 31, 600: 140, 700: 141}.items():
        call["k_cache"][0, :, slot, 0] = height
        check_gqa(call)


@each_path
@pytest.mark.parametrize(("softcap", "scale"), [(1.5, 0.5), (50.0, 0.5), (30.0, -0.2), (5.0, 1e4)])
def test_softcap(dtype, shape, softcap, scale):
    options = NO_ROPE if scale > 1 else {}
    check_gqa(
        shaped_call(dtype, shape, softcap=softcap, scale=scale, with_log_sum_exp=True, **options)
    )


@each_path
@own_or_float32
@pytest.mark.parametrize("axes", ["BSH", "BS", "SH", "BH", ""])
def test_bias(shape, axes, float32):
    options = {"bias_axes": axes, "bias_type": torch.float32 if float32 else None}
    check_gqa(shaped_call(BF16 if float32 else FP16, shape, with_log_sum_exp=True, **options))


@each_kernel
@pytest.mark.parametrize(
    "options",
    [
        {"softcap": 2.0},
        {"scale": 0.0},
        {"scale": -0.2, "window": 20, "lookahead": 2},
        {"codes": "int8", "page_size": 16, "smooth_softmax": True},
        {"head_size": 128},
        {"head_size": 256},
        {"head_size": 512},
    ],
    ids=lambda options: "-".join(f"{name}={value}" for name, value in options.items()),
)
def test_bias_with_other_options(dtype, shape, options):
    check_gqa(shaped_call(dtype, shape, bias_axes="BSH", **options))


@each_kernel
def test_bias_may_be_wide_unaligned_and_token_major(dtype, shape):
    call = shaped_call(dtype, shape, bias_axes="BSH")
    wide = torch.nn.functional.pad(call["bias"], (0, 5), value=math.nan)
    check_gqa(call.replace(bias=pitched(wide.transpose(-2, -3), 2, offset=1).transpose(-2, -3)))


@each_path
@own_or_float32
@pytest.mark.parametrize("hidden", ["-inf", "minimum"])
def test_bias_hides_keys(dtype, shape, float32, hidden):
    """Heads lose half of their keys, all but a few, the early ones, the late ones, and all."""
    bias_type = torch.float32 if float32 else dtype
    call = shaped_call(dtype, shape, bias_axes="BSH", bias_type=bias_type, with_log_sum_exp=True)
    bias = call["bias"].transpose(-2, -3)
    is_hidden = torch.rand(bias.shape) < torch.tensor([0.5, 0.99, 0, 0, 1, 0.5, 0, 0.9])[:, None]
    middle = bias.shape[-1] // 2
    is_hidden[..., 2, :middle] = is_hidden[..., 3, middle:] = True
    bias[is_hidden & bias.isfinite()] = (
        -math.inf if hidden == "-inf" else torch.finfo(bias_type).min
    )
    check_gqa(call)


@each_path
@own_or_float32
@pytest.mark.parametrize("sign", [-1, 1])
def test_largest_finite_bias_on_every_key_gives_equal_weights(dtype, shape, float32, sign):
    bias_type = torch.float32 if float32 else dtype
    call = shaped_call(dtype, shape, bias_axes="", bias_type=bias_type, scale=0.0)
    call["bias"].fill_(sign * torch.finfo(bias_type).max)
    out, slack, _, _ = reference(call.run().replace(bias=None))
    assert_rounded(call["out"], out, slack)


@each_path
@own_or_float32
def test_sinks(dtype, shape, float32):
    sinks = torch.tensor([0, 2.5, -3, 9, 200, -200, math.inf, -math.inf])
    sinks = sinks if float32 else sinks.to(dtype)
    check_gqa(shaped_call(dtype, shape, sinks=sinks, with_log_sum_exp=True))


@each_path
@pytest.mark.parametrize("with_sinks", [False, True], ids=["alone", "with-sinks"])
def test_smooth_softmax(shape, with_sinks):
    options = {"sinks": torch.randn(8) if with_sinks else None, "softcap": 3.0, "window": 9}
    check_gqa(shaped_call(FP16, shape, smooth_softmax=True, **options))


@each_path
@pytest.mark.parametrize("head_size", [64, 512])
def test_log_sum_exp_with_any_strides(shape, head_size):
    call = shaped_call(BF16, shape, head_size=head_size, with_log_sum_exp=True)
    by_head = pitched(call["log_sum_exp"].transpose(-1, -2), 1).transpose(-1, -2)
    check_gqa(call.replace(log_sum_exp=guarded(by_head, [3 * each for each in by_head.stride()])))


@each_kernel
def test_log_sum_exp_changes_no_output(shape):
    call = shaped_call(BF16, shape, with_log_sum_exp=True)
    without = call.clone().replace(log_sum_exp=None).run()
    assert_equal(call.run()["out"], without["out"])
