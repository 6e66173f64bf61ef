"""Compaction of a mask into sorted lists of columns."""

import math

import pytest
import torch

from support import cuda_only
from support.attention import additive, check_indices, indices_call, random_mask
from support.compare import assert_equal

pytestmark = pytest.mark.usefixtures("default_device")

mask_types = pytest.mark.parametrize(
    "mask_type", [torch.float16, torch.bfloat16, torch.float32], ids=str
)


def test_lists_are_sorted_padded_and_truly_counted():
    visible = torch.tensor([[0, 1, 0, 0, 0], [1, 1, 0, 1, 1], [0, 0, 0, 0, 0]], dtype=torch.bool)
    call = indices_call(additive(visible), capacity=3).run()
    assert_equal(call["indices"], [[1, -1, -1], [0, 1, 3], [-1, -1, -1]])
    assert_equal(call["counts"], [1, 4, 0])


@mask_types
@pytest.mark.parametrize("keys", [0, 1, 7, 8, 33, 2048, 2049, 5003, 49152, 262144, 2**21 + 77])
def test_widths(keys, mask_type):
    mask = random_mask(2, keys, density=0.04, dtype=mask_type)
    mask[0, :1] = mask[1, -1:] = 0
    check_indices(indices_call(mask, capacity=keys // 16 + 5))


@pytest.mark.parametrize("keys", [300, 49152])
@pytest.mark.parametrize(("queries", "group"), [(8, 8), (67, 8), (7, 3), (3, 16), (70, 33)])
def test_union_of_each_group(queries, group, keys):
    check_indices(indices_call(random_mask(queries, keys, density=0.02), keys, group))


@pytest.mark.parametrize("density", [0, 0.5, 1])
@pytest.mark.parametrize("capacity", [0, 1, 2048, 20000, 20001, 30000])
def test_overflow_keeps_the_lowest_columns(capacity, density):
    check_indices(indices_call(random_mask(3, 20001, density=density), capacity))


@cuda_only
@pytest.mark.parametrize("capacity", [500, 2000])
def test_many_long_rows(capacity):
    check_indices(indices_call(random_mask(300, 140001, density=0.01), capacity))


@mask_types
def test_all_but_minus_infinity_is_listed(mask_type):
    limits = torch.finfo(mask_type)
    entries = [limits.min, limits.max, -0.0, math.nan, -math.nan, math.inf, -math.inf]
    mask = torch.tensor(entries, dtype=mask_type)[torch.randint(len(entries), (4, 999))]
    check_indices(indices_call(mask, capacity=999))


@mask_types
@pytest.mark.parametrize("offset", [1, 3, 4])
def test_mask_is_a_slice_of_a_wider_one(mask_type, offset):
    wider = random_mask(5, 5008, density=0.6, dtype=mask_type)
    check_indices(indices_call(wider[:, offset:5001], capacity=5000, group=2))


# https://github.com/ggml-org/llama.cpp/issues/27835
@pytest.mark.heavy
def test_more_lists_than_a_grid_axis_holds():
    check_indices(indices_call(random_mask(65537, 9, density=0.5), capacity=4))
