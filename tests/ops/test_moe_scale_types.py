"""FP8 experts with narrow scales give the bits of the same scales in float32, on every path."""

import pytest
import torch

from support import cuda_only_cases
from support.compare import assert_same_bits
from support.moe import grouped_call, moe_call, uniform_ids
from support.tensors import BF16, guarded

pytestmark = pytest.mark.usefixtures("default_device")

E8M0 = torch.float8_e8m0fnu
SCALES = ("gate_up_scales", "down_scales")


def random_exponents(call, names):
    return {name: torch.randint(116, 124, call[name].shape, dtype=torch.uint8) for name in names}


def assert_bits_of_float32(call, exponents):
    """The scales are also tried in columns, at odd places and with NaN between them."""
    floats = {name: x.cpu().view(E8M0).float().to(x.device) for name, x in exponents.items()}
    expected = call.clone().replace(**floats).run()["out"]
    for strides in (None, (1000, 3, 3 * 9)):
        e8m0 = {name: guarded(x, strides, 1).view(E8M0) for name, x in exponents.items()}
        bfloat16 = {name: guarded(x.to(BF16), strides, 1) for name, x in floats.items()}
        for scales in (e8m0, bfloat16):
            assert_same_bits(call.clone().replace(**scales).run()["out"], expected)
    return expected


@pytest.mark.parametrize("names", [SCALES, SCALES[:1], SCALES[1:]], ids=["both", "gate-up", "down"])
@cuda_only_cases("tokens", [1, 5], [300])
def test_moe(tokens, names):
    call = moe_call(BF16, uniform_ids(tokens, 2, 3), (3, 640, 256), exact=False)
    assert assert_bits_of_float32(call, random_exponents(call, names)).isfinite().all()


@cuda_only_cases("tokens", [1], [40])
def test_a_row_of_more_than_32_scales(tokens):
    call = moe_call(BF16, uniform_ids(tokens, 1, 2), (2, 4480, 128), exact=False)
    assert assert_bits_of_float32(call, random_exponents(call, SCALES[:1])).isfinite().all()


@pytest.mark.parametrize("tokens", [1, 5])
def test_the_least_exponent_is_not_zero_and_the_greatest_is_nan(tokens):
    call = moe_call(BF16, uniform_ids(tokens, 1, 1), (1, 256, 128), exact=False)
    call["x"].mul_(2**20)
    down = torch.tensor([0, 255], dtype=torch.uint8).view(1, 2, 1)
    out = assert_bits_of_float32(call, {"down_scales": down})
    assert out[:, :128].isfinite().all()
    assert out[:, :128].any()
    assert out[:, 128:].isnan().all()


def test_grouped_ffn():
    call = grouped_call(BF16, [3, 0, 9], (384, 256), coded=True)
    assert_bits_of_float32(call, random_exponents(call, SCALES))
