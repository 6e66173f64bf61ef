"""Masked attention for many queries of wide heads, whose neighbours may share their gathers."""

import math

import pytest
import torch

from support import cuda_only
from support.attention import (
    additive,
    assert_masked,
    check_masked,
    check_nan_for_queries,
    masked_call,
    random_mask,
)
from support.compare import assert_equal

pytestmark = pytest.mark.usefixtures("default_device")

BF16 = torch.bfloat16

# Heads and head sizes. On the GPU, the first five form groups of 8, 8, 4, 4 and 2 queries.
MODELS = {
    "h8": ((8, 1), (512, 512)),
    "h6-on-2": ((6, 2), (576, 512)),
    "h16": ((16, 1), (576, 512)),
    "h24-on-2": ((24, 2), (256, 256)),
    "h32": ((32, 1), (512, 512)),
    "h64": ((64, 1), (512, 512)),
    "h96": ((96, 1), (576, 512)),
}

every_model = pytest.mark.parametrize("model", MODELS)
some_models = pytest.mark.parametrize("model", ["h8", "h24-on-2", "h32", "h64"])


@pytest.fixture
def shape(device):
    """Queries and columns."""
    return (301, 700) if device == "cuda" else (11, 90)


def overlapping_mask(queries, columns, batch=1, dtype=torch.float16):
    """Return a mask whose rows agree on most of their columns, but on none of their biases."""
    usual = torch.rand(batch, 1, columns) < 0.4
    visible = usual ^ (torch.rand(batch, queries, columns) < 0.01)
    return (additive(visible) + torch.randn(visible.shape)).to(dtype)


def model_call(model, mask, dtype=BF16, **options):
    heads, head_sizes = MODELS[model]
    call = masked_call(dtype, mask, heads=heads, head_sizes=head_sizes, **options)
    return call if head_sizes[1] == 256 else call.replace(v=call["k"][..., :512])


@every_model
def test_overlapping_rows(dtype, model, shape):
    check_masked(model_call(model, overlapping_mask(*shape), dtype))


@cuda_only
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("model", "queries"), [("h8", 535), ("h24-on-2", 68), ("h32", 137), ("h64", 155), ("h96", 67)]
)
def test_queries_just_past_a_wave(model, queries, overlap):
    mask = (
        overlapping_mask(queries, 4096) if overlap else random_mask(1, queries, 4096, density=0.05)
    )
    check_masked(model_call(model, mask))


@every_model
@pytest.mark.parametrize("density", [0, 0.02, 0.7, 1])
def test_independent_rows(model, shape, density):
    check_masked(model_call(model, random_mask(1, *shape, density=density)))


@cuda_only
@some_models
@pytest.mark.parametrize("queries", [9, 31, 65, 127, 250, 500, 1101])
def test_query_counts(model, queries):
    """They lead from many splits of an item to several items for a block."""
    check_masked(model_call(model, overlapping_mask(queries, 1100)))


@some_models
def test_only_some_neighbours_overlap(model, shape):
    unrelated = (torch.arange(shape[0]) // 10 % 2 == 0)[:, None]
    mask = overlapping_mask(*shape).where(~unrelated, random_mask(1, *shape, density=0.05))
    check_masked(model_call(model, mask))


@some_models
@pytest.mark.parametrize("masks", [1, 3])
def test_batch_with_one_mask_or_its_own(model, shape, masks):
    mask = overlapping_mask(shape[0] // 3, shape[1], masks)
    mask[:, ::9] = random_mask(masks, 1, shape[1], density=0.9)
    check_masked(model_call(model, mask, batch=3))


@pytest.mark.parametrize("model", ["h8", "h64"])
@pytest.mark.parametrize("mask_type", [torch.float16, BF16, torch.float32], ids=str)
def test_nan_or_plus_infinity_in_an_unaligned_mask(model, shape, mask_type):
    mask = overlapping_mask(*shape, dtype=mask_type)[..., 3:-2]
    mask[0, 1, 0], mask[0, 5, -1] = math.nan, math.inf
    check_nan_for_queries(model_call(model, mask), [1, 5])


@some_models
def test_softcap_and_sinks(model, shape):
    sinks = 4 * torch.randn(MODELS[model][0][0])
    sinks[:2] = torch.tensor([math.inf, -math.inf])
    mask = overlapping_mask(*shape)
    check_masked(model_call(model, mask, sinks=sinks, softcap=1.5, scale=0.2))


@some_models
def test_causal_mask_with_empty_rows(model, shape):
    visible = torch.ones(1, *shape, dtype=torch.bool).tril(-5)
    call = model_call(model, additive(visible, torch.float16))
    check_masked(call)
    assert_equal(call["out"][:, :5], 0)


@some_models
def test_no_columns(model, shape):
    assert_equal(model_call(model, torch.empty(1, shape[0], 0)).run()["out"], 0)


@cuda_only
@pytest.mark.parametrize("model", ["h8", "h64"])
def test_few_columns_of_a_long_context(model):
    visible = torch.rand(1, 1, 200_003) < 0.002
    visible[..., -300:] = True
    visible = visible & (torch.rand(1, 140, 200_003) < 0.95)
    check_masked(model_call(model, additive(visible, torch.float16)))


@some_models
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_value_spoils_only_the_query_that_sees_it(model, shape, value):
    mask = overlapping_mask(*shape)
    mask[0, :, 50], mask[0, 5, 50] = -math.inf, 0
    call = model_call(model, mask)
    call["v"][0, 50, :, 200] = value
    out = call.run()["out"]
    assert not out[0, 5, :, 200].isfinite().any()

    others = torch.arange(shape[0]) != 5
    assert_masked(call.replace(q=call["q"][:, others], mask=mask[:, others], out=out[:, others]))


@cuda_only
@some_models
def test_workspace_grows_by_at_most_a_bit_per_column_and_query(model):
    queries, columns = 512, 2**17
    call = model_call(model, overlapping_mask(queries, 1024))
    large = call.replace(
        mask=call["mask"].repeat(1, 1, columns // 1024),
        **{name: call[name][:, :1].expand(-1, columns, -1, -1) for name in ("k", "v")},
    )
    assert large.peak_bytes() - call.peak_bytes() <= queries * columns / 8
