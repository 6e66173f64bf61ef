"""The FP8 codes that one stage of an engine leaves for the next."""

import pytest
import torch

import onepass
from onepass.engines import codes

ROUNDING = {"ue8m0": True}


@pytest.fixture
def offered():
    x, pair = torch.zeros(2, 128), onepass.empty_quantized((2, 128), torch.device("cpu"))
    codes.offer(x, pair, ROUNDING)
    return x, pair


def test_they_are_there_until_a_stage_takes_them(offered):
    x, pair = offered
    assert codes.peek(x, ROUNDING) is pair
    assert codes.take(x, ROUNDING) is pair
    assert codes.peek(x, ROUNDING) is x
    assert codes.take(x, ROUNDING) is x


@pytest.mark.parametrize("read", [codes.peek, codes.take])
def test_they_serve_no_other_tensor_or_rounding(offered, read):
    x, _ = offered
    view = x.view(x.shape)
    assert read(view, ROUNDING) is view
    assert read(x, {"ue8m0": False}) is x
