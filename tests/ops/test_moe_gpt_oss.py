"""Experts like gpt-oss's: biases, an interleaved gate and up, and odd multiples of 64 as sizes."""

import math

import pytest
import torch

from support import cuda_only
from support.compare import assert_equal, assert_same_bits
from support.moe import (
    BIASES,
    WEIGHTS,
    check_exact,
    check_grouped,
    grouped_call,
    ids_with_counts,
    moe_call,
    some_tokens,
    uniform_ids,
)
from support.tensors import BF16, guarded, pitched

pytestmark = pytest.mark.usefixtures("default_device")

GATE = {"limit": 7.0, "alpha": 1.702, "up_plus_one": True}

each_format = pytest.mark.parametrize("form", ["16-bit", "mxfp4"])
each_order = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])

# With 32 experts and two routes a token, the GPU sorts the routes of 37 tokens, and not of four.
few_and_many = pytest.mark.parametrize("tokens", [4, 37])


def gpt_oss_call(ids, shape, form, dtype=BF16, **options):
    return moe_call(
        dtype, ids, shape, form, **{"biases": dtype, "interleaved": True} | GATE | options
    )


@each_format
@each_order
@pytest.mark.parametrize(
    ("tokens", "top_k", "shape"),
    [
        (1, 1, (1, 64, 64)),
        (1, 19, (5, 576, 192)),
        (3, 2, (24, 128, 320)),
        (40, 2, (3, 64, 64)),
        (150, 2, (3, 448, 192)),
    ],
)
def test_exact_sums(dtype, tokens, top_k, shape, interleaved, form):
    ids = uniform_ids(tokens, top_k, shape[0] + 1)
    check_exact(gpt_oss_call(ids, shape, form, dtype, interleaved=interleaved, with_shared=True))


@cuda_only
@each_format
@pytest.mark.parametrize(("hidden", "width"), [(320, 448), (576, 128), (1152, 320)])
def test_any_number_of_row_and_column_tiles(hidden, width, form):
    ids = ids_with_counts([1, 32, 0, 33, 64, 65, 128, 129, 256, 300, 8, 16, 17])
    check_exact(gpt_oss_call(ids, (13, hidden, width), form))


@cuda_only
@each_format
@pytest.mark.parametrize("tokens", [1, 150])
def test_the_checkpoints_sizes(tokens, form):
    call = gpt_oss_call(uniform_ids(tokens, 4, 2), (2, 2880, 2880), form)
    for name in WEIGHTS[::2] if form == "mxfp4" else ():
        blocks = call.replace(**{name: call[name].unflatten(2, (90, 16))})
        assert_same_bits(blocks.run_allocating()["out"], call.run_allocating()["out"])
    check_exact(call)


@cuda_only
@each_format
def test_the_last_slab_may_end_in_half_a_block(form):
    call = gpt_oss_call(uniform_ids(9000, 8, 16), (16, 4160, 64), form)
    some = some_tokens(call, slice(None, None, 131)).map(torch.Tensor.contiguous).clone()
    check_exact(some)
    assert_same_bits(call.run()["out"][::131], some["out"])


@each_format
@few_and_many
@pytest.mark.parametrize("name", BIASES)
def test_one_bias_alone_in_float32_and_in_columns(tokens, name, form):
    """Its values are not exact in 16 bits."""
    call = gpt_oss_call(uniform_ids(tokens, 2, 32), (32, 192, 64), form, biases=torch.float32)
    bias = guarded((call[name] + 2**-9).T.contiguous().T)
    check_exact(call.replace(**dict.fromkeys(BIASES) | {name: bias}))


@each_format
@few_and_many
def test_nothing_past_the_end_of_a_row_counts(tokens, form):
    """NaN follows each row of the tokens, the weights and the scales."""
    call = gpt_oss_call(uniform_ids(tokens, 2, 32), (32, 192, 64), form)
    names = call.tensors.keys() & {"x", "out", *WEIGHTS}
    check_exact(call.replace(**{name: pitched(call[name], 64) for name in names}))


@each_order
@few_and_many
@pytest.mark.parametrize("gap", [0, 1, 2, 3])
@pytest.mark.parametrize("size", [128, 192])
def test_rows_of_scales_may_start_at_any_byte(size, gap, tokens, interleaved):
    ids = uniform_ids(tokens, 2, 32)
    call = gpt_oss_call(ids, (32, size, size), "mxfp4", interleaved=interleaved)
    check_exact(call.replace(**{name: pitched(call[name], gap) for name in WEIGHTS[1::2]}))


@few_and_many
def test_a_scale_of_nan_reaches_only_its_own_row(tokens):
    """In memory, an even row's last scales share a word with the next row's first."""
    call = gpt_oss_call(uniform_ids(tokens, 2, 32), (32, 128, 192), "mxfp4")
    call["down_scales"][:, 5, 0] = call["down_scales"][:, 8, -1] = 255
    out = call.run()["out"]
    assert out.isnan().any(0).nonzero().flatten().tolist() == [5, 8]
    assert_equal(out[:, [5, 8]], math.nan)


@each_format
@pytest.mark.parametrize("layout", [{"room": 130}, {"alignment": 16}], ids=["counts", "ends"])
def test_grouped_rows(layout, form):
    options = {"biases": BF16, "interleaved": True, "weighted": True} | GATE | layout
    check_grouped(grouped_call(BF16, [3, 0, 130, 16], (192, 64), form, **options))
