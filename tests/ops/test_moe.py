"""The routed mixture of experts."""

import math

import pytest
import torch

import onepass
from support import cuda_only
from support.compare import assert_equal, assert_same_bits
from support.fp8 import quantize
from support.moe import (
    FORMATS,
    WEIGHTS,
    check_exact,
    ids_with_counts,
    moe_call,
    row_errors,
    run_in_batches,
    some_tokens,
    uniform_ids,
)
from support.tensors import BF16, FP16, INT32_MAX, guarded, ints, spread

pytestmark = pytest.mark.usefixtures("default_device")

each_format = pytest.mark.parametrize("form", FORMATS)

# With 32 experts and two routes a token, the GPU sorts the routes of 37 tokens, and not of four.
few_and_many = pytest.mark.parametrize("tokens", [1, 4, 37])
SHAPE = (32, 128, 128)


@each_format
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
@pytest.mark.parametrize(
    ("tokens", "top_k", "shape"),
    [
        (1, 1, (1, 128, 128)),
        (1, 9, (10, 1152, 256)),
        (1, 32, (3, 128, 384)),
        (3, 2, (24, 4224, 128)),
        (5, 11, (7, 384, 640)),
        (300, 2, (3, 640, 256)),
    ],
)
def test_exact_sums(dtype, tokens, top_k, shape, form):
    ids = uniform_ids(tokens, top_k, shape[0])
    check_exact(moe_call(dtype, ids, shape, form, with_shared=True, scale=2.5, limit=10.0))


@cuda_only
@each_format
@pytest.mark.parametrize(("hidden", "width"), [(128, 128), (384, 256), (768, 384), (1152, 128)])
def test_any_number_of_row_and_column_tiles(dtype, hidden, width, form):
    """A cluster takes two tiles of either kind. Products come in sizes from 8 to 128 rows."""
    ids = ids_with_counts([1, 32, 0, 33, 64, 65, 128, 129, 256, 300, 384, 1300, 8, 9, 16, 17])
    check_exact(moe_call(dtype, ids, (16, hidden, width), form, limit=10.0))


@cuda_only
@each_format
@pytest.mark.parametrize("multiprocessors", [2, 5])
def test_a_tiny_gpu_gives_the_same_bits(gpu_limits, multiprocessors, form):
    """Its few blocks make the gate-up tiles that their own down tiles wait for."""
    call = moe_call(BF16, ids_with_counts([300, 1, 0, 129, 40]), (5, 768, 384), form)
    limited = call.clone()
    check_exact(call)
    gpu_limits(multiprocessors, 2)
    assert_same_bits(limited.run()["out"], call["out"])


@cuda_only
@each_format
def test_a_block_may_take_many_weight_blocks(gpu_limits, form):
    """Without wgmma they come in runs, of which an expert's last is shorter."""
    gpu_limits(2, 2)
    check_exact(moe_call(BF16, ids_with_counts([3, 200, 12, 50, 20]), (5, 1408, 128), form))


@each_format
@pytest.mark.parametrize("batch", [1, 4, 96])
def test_is_as_accurate_as_separate_steps(batch, form):
    ids = uniform_ids(96, 2, 4)
    call = moe_call(BF16, ids, (4, 512, 256), form, exact=False, limit=10.0)
    table = torch.arange(32) % 4  # With this many ids, a batch of 4 is not sorted.
    fused, steps = row_errors(run_in_batches(call.replace(expert_map=table), batch))
    assert steps.max() < (1 / 16 if form == "fp8" else 1 / 100)
    assert fused.norm() <= 1.1 * steps.norm()


@pytest.mark.parametrize("tokens", [1, 37])
@pytest.mark.parametrize("strides", [None, (1, 40)], ids=["row-major", "column-major"])
def test_fp8_tokens(dtype, tokens, strides):
    call = moe_call(dtype, uniform_ids(tokens, 2, 3), (3, 384, 128), coded=True, with_shared=True)
    check_exact(call.replace(x_scales=guarded(call["x_scales"], strides)))


def test_fp8_tokens_give_the_bits_of_those_that_they_were_quantised_from():
    call = moe_call(BF16, uniform_ids(37, 2, 3), (3, 384, 128), exact=False).run()
    codes, scales = quantize(call["x"])
    coded = call.replace(x=codes, x_scales=scales).run_allocating()
    assert_same_bits(coded["out"], call["out"])


@few_and_many
@pytest.mark.parametrize("count", [-1, 0, 1, 3, 2**32])
def test_padding_gets_only_the_shared_result(tokens, count):
    options = {"with_shared": True, "token_count": torch.tensor(count)}
    call = moe_call(BF16, uniform_ids(tokens, 2, 32), SHAPE, **options)
    padding = slice(max(count, 0), None)
    call["x"][padding] = math.nan
    check_exact(call)
    assert_equal(call["out"][padding], call["shared"][padding])


@each_format
@pytest.mark.parametrize("tokens", [63, 64, 65, 127, 128, 129, 257])
def test_one_expert_takes_every_token(tokens, form):
    ids = torch.stack([torch.full((tokens,), 2), torch.arange(tokens) % 2], 1)
    check_exact(moe_call(BF16, ids, (3, 384, 128), form))


@each_format
@few_and_many
@pytest.mark.parametrize("absent", [-1, 32, 2**30, 2**32 + 1, -INT32_MAX])
def test_an_absent_route_adds_nothing_whatever_its_weight(tokens, absent, form):
    ids = uniform_ids(tokens, 2, 32).long()
    ids[:, 0] = ids[1::2, 1] = absent
    call = moe_call(BF16, ids, SHAPE, form)
    check_exact(call)
    assert call["weights"][:, 0].isnan().all()
    assert_equal(call["out"][1::2], 0)


@each_format
@few_and_many
def test_a_token_may_repeat_an_expert(tokens, form):
    """Some routers give a row of NaN logits the id 0 in every slot."""
    check_exact(moe_call(BF16, ints([[0, 0]] * tokens), SHAPE, form))


@cuda_only
@each_format
@few_and_many
def test_an_absent_route_reads_no_nan_from_the_workspace(tokens, form):
    ids = uniform_ids(tokens, 2, 32)
    ids[:, 0] = -1
    call = moe_call(BF16, ids, SHAPE, form)
    call["weights"][:, 0] = 0
    size = call.clone().peak_bytes()
    torch.full((size,), 0xFF, dtype=torch.uint8)  # The allocator hands this block on.
    out = call.run()["out"].clone()
    check_exact(call)
    assert_same_bits(out, call["out"])


@few_and_many
def test_a_map_gives_the_result_of_its_local_ids(tokens):
    table = ints([3, -1, 0, 4, 1, -1, 2, -1] * 4)
    ids = uniform_ids(tokens, 2, 32)
    ids[0, 0] = 0
    call = moe_call(BF16, ids, (4, 256, 128), expert_map=table).run()
    local = call.clone().replace(ids=table[ids], expert_map=None).run()
    assert call["out"].any()
    assert_same_bits(call["out"], local["out"])


@each_format
@few_and_many
@pytest.mark.parametrize("replaced", ["x", "shared"])
def test_in_place(tokens, replaced, form):
    call = moe_call(BF16, uniform_ids(tokens, 2, 32), SHAPE, form, with_shared=True).run()
    in_place = call.clone()
    in_place.replace(out=in_place[replaced]).run()
    assert_same_bits(in_place[replaced], call["out"])


@each_format
@pytest.mark.parametrize("tokens", [4, 37])
def test_a_token_of_nan_leaves_the_others_alone(tokens, form):
    call = moe_call(BF16, uniform_ids(tokens, 2, 3), SHAPE, form, exact=False).run()
    spoiled = call.clone()
    spoiled["x"][0, 100] = math.nan
    spoiled.run()
    assert_equal(spoiled["out"][0], math.nan)
    assert_same_bits(spoiled["out"][1:], call["out"][1:])


@pytest.mark.parametrize("tokens", [1, 9])
def test_the_limit_clamps_gate_and_up_in_a_shared_expert_too(tokens):
    x = torch.zeros(tokens, 128, dtype=BF16).index_fill(1, ints([0]).long(), 1)
    gate_up, down = x.new_full((2, 256, 128), 20), x.new_full((2, 128, 128), 1 / 128)
    routes = onepass.route(x, x[:1], 1, scale=2.0, shared_weight=1.0)
    assert_equal(routes[1], [0, 1])
    assert_equal(onepass.moe(x, *routes, gate_up, down, limit=10.0), 2 * 100 + 100)


@each_format
@pytest.mark.parametrize("tokens", [1, 9])
def test_the_last_expert_may_lie_past_2_to_the_32_bytes(tokens, form):
    call = moe_call(BF16, torch.full((tokens, 1), 2), (3, 128, 128), form).run()
    for name in call.tensors.keys() & WEIGHTS:
        far = spread(call[name], 0, 2**31 // call[name].element_size())
        assert_same_bits(call.clone().replace(**{name: far}).run()["out"], call["out"], name)
        del far


@cuda_only
@each_format
@pytest.mark.parametrize("tokens", [9000, 40_000], ids=["slabs", "chunks"])
def test_a_long_batch_stays_within_the_workspace_limit(tokens, form):
    ids = uniform_ids(tokens, 8, 17) - 1
    call = moe_call(BF16, ids, (16, 4224, 128), form, with_shared=True)
    some = some_tokens(call, slice(None, None, 131)).map(torch.Tensor.contiguous).clone()
    check_exact(some)
    assert call.replace(out=call["x"]).peak_bytes() <= 481 << 20
    assert_same_bits(call["x"][::131], some["out"])


@cuda_only
@pytest.mark.heavy
@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize("tokens", [8192, 81920])
def test_glms_prefill_needs_less_than_512_mib(tokens):
    """The tokens and the 288 experts of one rank of eight are copies of a few."""
    few = moe_call(BF16, uniform_ids(64, 8, 4), (4, 4096, 256), limit=10.0)
    check_exact(few)
    call = few.replace(
        **{name: few[name].repeat(72, 1, 1) for name in WEIGHTS},
        **{name: few[name].repeat(tokens // 64, 1) for name in ("x", "weights", "ids")},
    )
    call["ids"].add_(4 * torch.randint(72, (tokens, 8)))
    assert call.replace(out=call["x"]).peak_bytes() < 512 << 20
    out = call["x"].unflatten(0, (-1, 64))
    assert_same_bits(out, few["out"].expand_as(out))
