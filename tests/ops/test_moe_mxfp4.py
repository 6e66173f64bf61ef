"""What each MXFP4 code and scale stands for, and how checkpoints spell them."""

import math

import pytest
import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from support import cuda_only_cases
from support.compare import assert_equal, assert_same_bits
from support.moe import (
    MXFP4_GROUP,
    check_exact,
    moe_call,
    mxfp4_values,
    pack_mxfp4,
    run_in_batches,
    uniform_ids,
)
from support.tensors import BF16, FP16, ints

pytestmark = pytest.mark.usefixtures("default_device")

WIDTH = 128
ONE = 2  # The code.


def read_back(packed, scales, dtype, batch=WIDTH):
    """Return a down matrix ``[1, H, WIDTH]`` as moe sees it. Token t's activation is unit t."""
    hidden = packed.shape[1]
    call = moe_call(dtype, ints([[0]] * WIDTH), (1, hidden, WIDTH), "mxfp4")
    call["x"].copy_(torch.eye(WIDTH, hidden))
    call["weights"].fill_(1)
    call["gate_up_weight"].copy_(pack_mxfp4(ONE * call["x"].int().repeat(2, 1)))
    call["gate_up_scales"][:, :WIDTH] = 127 + 5  # The SiLU of 32 is 32.
    call["gate_up_scales"][:, WIDTH:] = 127 - 5
    call = call.replace(down_weight=packed, down_scales=scales)
    call = call.replace(gate_up_weight=call["gate_up_weight"].view(packed.dtype))
    return run_in_batches(call, batch)["out"].T


def random_matrix(hidden=256):
    packed = torch.randint(256, (1, hidden, WIDTH // 2), dtype=torch.uint8)
    return packed, torch.randint(115, 135, (1, hidden, WIDTH // MXFP4_GROUP), dtype=torch.uint8)


@cuda_only_cases("batch", [WIDTH], [1, 32, 64])
def test_every_code_with_every_scale(dtype, batch):
    """A weight that overflows makes NaN of its row, as it does in any product with zeros."""
    packed = pack_mxfp4(torch.rand(1, 256, WIDTH).argsort() % 16)
    scales = torch.arange(256).to(torch.uint8)[None, :, None].repeat(1, 1, WIDTH // MXFP4_GROUP)
    values = mxfp4_values(packed, scales, dtype)[0]
    assert values[127].abs().unique().tolist() == [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    expected = values.where(values.isfinite().all(1, keepdim=True), math.nan)
    assert_equal(read_back(packed, scales, dtype, batch), expected)


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize(
    ("dtype", "scale"), [(BF16, 250), (BF16, 255), (FP16, 255), (FP16, 143)], ids=str
)
@pytest.mark.parametrize("row", [5, WIDTH + 5], ids=["gate", "up"])
def test_no_limit_hides_a_scale_that_is_too_large(dtype, scale, tokens, row):
    ids = torch.arange(tokens)[:, None] % 2
    call = moe_call(dtype, ids, (2, 256, WIDTH), "mxfp4", limit=10.0)
    call["gate_up_scales"][0, row, 6] = scale
    check_exact(call)
    assert_equal(call["out"][::2], math.nan)
    assert call["out"][1::2].isfinite().all()


def test_the_weights_are_those_of_transformers_gpt_oss():
    packed, scales = random_matrix()
    blocks = packed.unflatten(-1, (-1, MXFP4_GROUP // 2))
    assert_equal(read_back(blocks, scales, BF16), convert_moe_packed_tensors(blocks, scales)[0].T)


def test_the_weights_are_those_of_transformers_deepseek_v4():
    packed, scales = random_matrix()
    packed, scales = packed.view(torch.int8), scales.view(torch.float8_e8m0fnu)
    expected = Fp8Dequantize(None)._dequantize_one(packed[0], scales[0])
    assert_equal(read_back(packed, scales, BF16), expected)


@pytest.mark.parametrize("code_type", [torch.uint8, torch.int8, torch.float4_e2m1fn_x2], ids=str)
@pytest.mark.parametrize("scale_type", [torch.uint8, torch.float8_e8m0fnu], ids=str)
@pytest.mark.parametrize("axes", [(-1,), (-1, 16)], ids=["3-axes", "4-axes"])
def test_every_spelling_gives_the_same_bits(code_type, scale_type, axes):
    call = moe_call(BF16, uniform_ids(5, 2, 3), (3, 256, WIDTH), "mxfp4").run()
    spelled = {}
    for name in ("gate_up", "down"):
        spelled[f"{name}_weight"] = call[f"{name}_weight"].unflatten(-1, axes).view(code_type)
        spelled[f"{name}_scales"] = call[f"{name}_scales"].view(scale_type)
    assert_same_bits(call.replace(**spelled).run_allocating()["out"], call["out"])
