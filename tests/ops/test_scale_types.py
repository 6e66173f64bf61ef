"""Narrow scales of FP8 weights give the bits of the same scales in float32, in every kernel."""

import pytest
import torch

from support import cuda_only_cases
from support.compare import assert_same_bits
from support.fp8_ffn import E4M3, ffn_call, gate_up_call
from support.linear import Weight, linear_call
from support.tensors import BF16, guarded

pytestmark = pytest.mark.usefixtures("default_device")

E8M0 = torch.float8_e8m0fnu


def check_narrow(call, names, dtype, layout=guarded):
    """Round these scales to ``dtype``, and run the call with them in that type and in float32."""
    device, value_type = call["x"].device, BF16 if dtype == BF16 else E8M0
    rounded = {name: call[name].cpu().to(value_type) for name in names}
    widened = {name: scales.float().to(device) for name, scales in rounded.items()}
    words = torch.int16 if dtype == BF16 else torch.uint8
    narrow = {n: layout(s.view(words).to(device)).view(dtype) for n, s in rounded.items()}
    actual, expected = (call.clone().replace(**scales).run() for scales in (narrow, widened))
    for name in call.outputs:
        assert_same_bits(actual[name], expected[name], name, any_nan=True)
    return actual


def odd_columns(words):
    """Return a transposed layout that starts at an odd element, with NaN between the scales."""
    wide = ~words.new_zeros(*words.mT.shape, 3)
    wide[..., 1] = words.mT
    return wide[..., 1].mT


types_and_layouts = pytest.mark.parametrize(
    ("scale_type", "layout"),
    [(E8M0, guarded), (torch.uint8, odd_columns), (BF16, odd_columns)],
    ids=["e8m0", "uint8", "bfloat16"],
)


@types_and_layouts
@cuda_only_cases("tokens", [3], [1, 9, 33, 64, 200])
def test_linear(tokens, scale_type, layout):
    """The second weight keeps its float32 scales."""
    weights = (Weight(264, E4M3), Weight(16, E4M3), Weight(136, E4M3))
    call = linear_call(BF16, (tokens, 2, 1152), *weights, grouped=True)
    check_narrow(call, ("scales_0", "scales_2"), scale_type, layout)


@cuda_only_cases("tokens", [2], [33, 65])
def test_every_exponent(tokens):
    """Each group has one, and its tokens are of a size that keeps the results normal and finite."""
    call = linear_call(BF16, (tokens, 256, 128), Weight(8, E4M3, out=torch.float32), grouped=True)
    exponents = torch.arange(256)
    call["x"].mul_(2.0 ** ((127 - exponents[:, None]) // 4))
    call["scales_0"].copy_(exponents.byte().cpu().view(E8M0).float().view(-1, 1, 1))
    out = check_narrow(call, ("scales_0",), E8M0)["out_0"]
    assert out[:, 255].isnan().all()
    assert out[:, :255].isfinite().all()
    assert out[:, 0].any()


@types_and_layouts
@pytest.mark.parametrize("separate", [False, True], ids=["fused", "separate"])
@cuda_only_cases("shape", [(5, 384, 256)], [(40, 1152, 640), (100, 640, 384), (4100, 1152, 640)])
def test_feed_forward(shape, separate, scale_type, layout):
    """A separate up keeps its float32 scales."""
    options = {"exact": False, "separate": separate}
    check_narrow(gate_up_call(BF16, shape, **options), ("gate_up_scales",), scale_type, layout)
    check_narrow(
        ffn_call(BF16, shape, **options), ("gate_up_scales", "down_scales"), scale_type, layout
    )
