"""Attention under an additive mask."""

import math

import pytest
import torch

from support import cuda_only
from support.attention import (
    additive,
    check_masked,
    check_nan_for_queries,
    masked_call,
    random_mask,
)
from support.compare import assert_equal, assert_rounded, assert_same_bits
from support.tensors import pitched

pytestmark = pytest.mark.usefixtures("default_device")

HEAD_SIZES = [(64, 64), (96, 96), (128, 96), (128, 128), (256, 256), (512, 512), (576, 512)]
MASK_TYPES = [torch.float16, torch.bfloat16, torch.float32]

# On the GPU, a query's keys go to one block, to the blocks of a cluster, or to several clusters.
splits = pytest.mark.parametrize(
    "shape", [(3, 200, 90), (2, 5, 2003), (1, 1, 49152)], ids=["block", "cluster", "clusters"]
)


def with_v_in_k(call):
    return call.replace(v=call["k"][..., : call["v"].shape[-1]])


@pytest.mark.parametrize("v_in_k", [False, True])
@pytest.mark.parametrize("head_sizes", HEAD_SIZES, ids=str)
@pytest.mark.parametrize("heads", [(2, 2), (6, 2), (12, 1), (32, 2), (64, 1)], ids=str)
def test_head_sizes_and_groups(dtype, heads, head_sizes, v_in_k):
    call = masked_call(
        dtype, random_mask(2, 3, 301, density=0.2), heads=heads, head_sizes=head_sizes
    )
    check_masked(with_v_in_k(call) if v_in_k else call)


@cuda_only
@pytest.mark.parametrize("multiprocessors", [1, 2, 3, 4, 5, 9, 33, 63])
@pytest.mark.parametrize(("heads", "size"), [(1, 64), (3, 96), (7, 256), (8, 512)])
def test_any_number_of_kv_splits(gpu_limits, multiprocessors, heads, size):
    """Without clusters, a lone query has one or two splits for each multiprocessor."""
    gpu_limits(multiprocessors)
    mask = random_mask(1, 1, 6001, density=0.5) + torch.linspace(-4, 4, 6001).half()
    check_masked(masked_call(torch.float16, mask, heads=(heads, 1), head_sizes=(size, size)))


@pytest.mark.parametrize(
    ("heads", "head_sizes"),
    [((8, 1), (512, 512)), ((16, 1), (576, 512)), ((24, 2), (256, 256)), ((64, 1), (576, 512))],
    ids=str,
)
def test_sparse_decode_in_a_long_context(heads, head_sizes):
    mask = random_mask(1, 1, 49152, density=1 / 24)
    call = masked_call(torch.float16, mask, heads=heads, head_sizes=head_sizes)
    check_masked(with_v_in_k(call) if head_sizes == (576, 512) else call)


@splits
@pytest.mark.parametrize("density", [0, 0.001, 0.1, 1])
def test_density(dtype, shape, density):
    check_masked(masked_call(dtype, random_mask(*shape, density=density), heads=(4, 1)))


@cuda_only
@pytest.mark.parametrize("density", [0.9, 1])
def test_dense_mask_for_many_queries(dtype, density):
    check_masked(masked_call(dtype, random_mask(1, 1100, 5003, density=density), heads=(8, 1)))


@pytest.mark.parametrize("keys", [0, 1, 7, 8, 15, 16, 17, 255, 256, 257, 4096, 5003])
@pytest.mark.parametrize("mask_type", MASK_TYPES, ids=str)
def test_mask_widths_and_types(keys, mask_type):
    mask = random_mask(2, 3, keys, density=0.5, dtype=mask_type)
    mask[..., -1:] = 1
    check_masked(masked_call(torch.float16, mask))


@pytest.mark.parametrize("offset", [1, 3, 4])
@pytest.mark.parametrize("mask_type", MASK_TYPES, ids=str)
def test_mask_is_a_slice_of_a_wider_one(mask_type, offset):
    wider = random_mask(2, 3, 1024, density=0.7, dtype=mask_type)
    check_masked(masked_call(torch.bfloat16, wider[..., offset:1001]))


@pytest.mark.parametrize("start", [0, 20001, 49152 - 2048])
def test_clustered_selection(dtype, start):
    visible = torch.zeros(1, 1, 49152, dtype=torch.bool)
    visible[..., start : start + 2048] = True
    check_masked(masked_call(dtype, additive(visible, dtype), heads=(8, 1)))


def test_causal_mask_shared_by_the_batch(dtype):
    visible = torch.ones(1, 70, 100, dtype=torch.bool).tril(30)
    check_masked(masked_call(dtype, additive(visible, dtype), batch=3))


@splits
def test_every_visible_key_counts_once(shape):
    """With equal weights and one-hot values, each output channel counts the keys of one residue."""
    visible = torch.rand(shape) < 0.25
    call = masked_call(torch.float16, additive(visible), heads=(2, 1))
    values = torch.eye(64)[torch.arange(shape[-1]) % 64]
    call["q"].zero_()
    call["v"].copy_(values[:, None])
    expected = visible.double() @ values.double() / visible.sum(-1, keepdim=True)
    assert_rounded(call.run()["out"], expected[:, :, None].expand_as(call["out"]))


@pytest.mark.parametrize("mask_type", MASK_TYPES, ids=str)
def test_nan_or_plus_infinity_in_the_mask_gives_nan(mask_type):
    mask = random_mask(1, 6, 2003, density=0.1, dtype=mask_type)
    mask[0, 4] = -math.inf
    mask[0, 0, 0], mask[0, 2, -1], mask[0, 3, 700] = math.nan, -math.nan, math.inf
    mask[0, 4, 9] = math.inf
    check_nan_for_queries(masked_call(torch.float16, mask, softcap=30.0), [0, 2, 3, 4])


@splits
@pytest.mark.parametrize("mask_type", MASK_TYPES, ids=str)
def test_finite_minimum_is_visible(shape, mask_type):
    """Such keys weigh nothing beside any other, but share the weight when they are alone."""
    lowest = torch.finfo(mask_type).min
    mask = random_mask(*shape, density=0.1, dtype=mask_type)
    mask[..., -1] = 0
    check_masked(masked_call(torch.float16, mask.clamp(min=lowest)))
    alone = masked_call(torch.float16, mask.masked_fill(mask.isfinite(), lowest))
    alone["q"].zero_()
    check_masked(alone)


def test_nan_in_a_key_affects_only_the_queries_that_see_it(dtype):
    mask = random_mask(1, 8, 200, density=0.5)
    mask[0, 0, 50], mask[0, 1:, 50] = 0, -math.inf
    clean = masked_call(dtype, mask)
    tainted = clean.clone()
    tainted["k"][0, 50] = tainted["v"][0, 50] = math.nan
    assert_same_bits(tainted.run()["out"][:, 1:], clean.run()["out"][:, 1:])
    assert_equal(tainted["out"][:, 0], math.nan)


@splits
def test_softcap_comes_before_the_mask(dtype, shape):
    check_masked(masked_call(dtype, 3 * random_mask(*shape, density=0.1), softcap=1.5, scale=0.5))


@splits
@pytest.mark.parametrize("float32", [False, True])
def test_sinks(dtype, shape, float32):
    sinks = torch.tensor([0, 2.5, -3, 9, 200, -200, math.inf, -math.inf])
    options = {"heads": (8, 1), "sinks": sinks if float32 else sinks.to(dtype)}
    check_masked(masked_call(dtype, random_mask(*shape, density=0.05), **options))


def test_head_major_tensors(dtype):
    call = masked_call(dtype, random_mask(2, 5, 300, density=0.3), head_sizes=(128, 128))
    for name in ("q", "k", "v", "out"):
        call = call.replace(**{name: pitched(call[name].transpose(1, 2), 8).transpose(1, 2)})
    check_masked(call)


def test_values_that_start_at_k_with_other_strides_are_not_k(dtype):
    call = masked_call(dtype, random_mask(1, 2, 100, density=1))
    rows = torch.randn(1, 200, 2, 64, dtype=dtype)
    check_masked(call.replace(k=rows[:, :100], v=rows[:, ::2]))


# Faults reported in other kernels.


# https://github.com/vllm-project/vllm/pull/49054
@pytest.mark.parametrize("keys", [100, 20000])
@pytest.mark.parametrize("with_sinks", [False, True])
def test_fully_masked_rows_give_zeros(dtype, keys, with_sinks):
    mask = random_mask(4, 1, keys, density=0.1)
    mask[1::2] = -math.inf
    options = {"sinks": torch.randn(4)} if with_sinks else {}
    call = masked_call(dtype, mask, heads=(4, 1), **options)
    call["q"][1::2] = math.nan
    check_masked(call)
    assert_equal(call["out"][1::2], 0)


# https://github.com/flashinfer-ai/flashinfer/issues/3828
@pytest.mark.parametrize(("count", "heads"), [(256, 32), (1, 3), (133, 8), (640, 12), (2051, 3)])
def test_any_number_of_visible_keys(count, heads):
    visible = torch.rand(1, 7, 4096).argsort(-1) < count
    shape = {"heads": (heads, 1), "head_sizes": (512, 512)}
    check_masked(masked_call(torch.bfloat16, additive(visible, torch.float16), **shape))


# https://github.com/ROCm/aiter/pull/4774
@pytest.mark.heavy
@pytest.mark.usefixtures("gigabytes")
def test_key_offsets_do_not_wrap_at_2_gib():
    visible = (torch.arange(2144) >= 2142).view(1, 1, -1)
    call = with_v_in_k(masked_call(torch.float16, additive(visible), heads=(4, 1)))
    k = call["k"].new_empty_strided(call["k"].shape, (0, 1002240 // 2, 64, 1))
    k[:, 2142:] = call["k"][:, 2142:]
    far = call.clone().replace(k=k, v=k)
    assert_same_bits(far.run()["out"], call.run()["out"])


# https://github.com/ikawrakow/ik_llama.cpp/pull/2286
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("shape", "heads"), [((1, 1024, 256), 64), ((1, 65537, 4), 1), ((65537, 1, 2), 1)], ids=str
)
def test_more_queries_and_heads_than_a_grid_axis_holds(shape, heads):
    batch, queries, keys = shape
    chosen = torch.randint(keys, (batch, queries))
    mask = additive(torch.arange(keys) == chosen[..., None])
    call = masked_call(torch.float16, mask, heads=(heads, heads))
    assert_equal(call.run()["out"], call["v"][torch.arange(batch)[:, None], chosen])
