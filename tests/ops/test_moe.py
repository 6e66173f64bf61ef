"""The routed mixture of experts."""

import math

import pytest
import torch

import onepass
from specs.moe import small_moe
from support import cuda_only
from support.compare import assert_equal, assert_same_bits
from support.moe import check_exact, moe_call, row_errors, uniform_ids
from support.tensors import BF16, FP16, INT32_MAX, ints, spread

pytestmark = pytest.mark.usefixtures("default_device")

both_formats = pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "16-bit"])

# With 32 experts and two routes a token, the GPU sorts the routes of more than four tokens.
few_and_many = pytest.mark.parametrize("tokens", [1, 4, 37])
SHAPE = (32, 256, 128)


@both_formats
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
def test_exact_sums(dtype, tokens, top_k, shape, fp8):
    ids = uniform_ids(tokens, top_k, shape[0])
    check_exact(moe_call(dtype, ids, shape, fp8=fp8, with_shared=True, scale=2.5, limit=10.0))


@both_formats
@few_and_many
def test_is_as_accurate_as_separate_steps(tokens, fp8):
    ids = uniform_ids(tokens, 2, 32)
    fused, chain = row_errors(moe_call(BF16, ids, (32, 512, 256), fp8=fp8, exact=False, limit=10.0))
    assert chain.max() < (1 / 16 if fp8 else 1 / 100)
    assert fused.norm() <= 1.15 * chain.norm()


@both_formats
@pytest.mark.parametrize("tokens", [63, 64, 65, 127, 128, 129, 257])
def test_one_expert_takes_every_token(tokens, fp8):
    ids = torch.stack([torch.full((tokens,), 2), torch.arange(tokens) % 2], 1)
    check_exact(moe_call(BF16, ids, (3, 384, 128), fp8=fp8))


@both_formats
@few_and_many
@pytest.mark.parametrize("absent", [-1, 32, 2**30, 2**32 + 1, -INT32_MAX])
def test_an_absent_route_adds_nothing_whatever_its_weight(tokens, absent, fp8):
    ids = uniform_ids(tokens, 2, 32).long()
    ids[:, 0] = ids[1::2, 1] = absent
    call = moe_call(BF16, ids, SHAPE, fp8=fp8)
    check_exact(call)
    assert call["weights"][:, 0].isnan().all()
    assert_equal(call["out"][1::2], 0)


@few_and_many
def test_a_map_gives_the_result_of_its_local_ids(tokens):
    table = ints([3, -1, 0, 4, 1, -1, 2, -1] * 4)
    ids = uniform_ids(tokens, 2, 32)
    ids[0, 0] = 0
    call = moe_call(BF16, ids, (4, 256, 128), expert_map=table).run()
    local = call.clone().replace(ids=table[ids], expert_map=None).run()
    assert call["out"].any()
    assert_same_bits(call["out"], local["out"])


@both_formats
@few_and_many
@pytest.mark.parametrize("replaced", ["x", "shared"])
def test_in_place(tokens, replaced, fp8):
    call = moe_call(BF16, uniform_ids(tokens, 2, 32), SHAPE, fp8=fp8, with_shared=True).run()
    in_place = call.clone()
    in_place.replace(out=in_place[replaced]).run()
    assert_same_bits(in_place[replaced], call["out"])


@both_formats
@pytest.mark.parametrize("tokens", [4, 37])
def test_a_token_of_nan_leaves_the_others_alone(tokens, fp8):
    call = moe_call(BF16, uniform_ids(tokens, 2, 3), SHAPE, fp8=fp8, exact=False).run()
    spoiled = call.clone()
    spoiled["x"][0, 200] = math.nan
    spoiled.run()
    assert_equal(spoiled["out"][0], math.nan)
    assert_same_bits(spoiled["out"][1:], call["out"][1:])


def test_the_limit_clamps_gate_and_up():
    x = torch.zeros(1, 128, dtype=BF16).index_fill(1, ints([0]).long(), 1)
    gate_up, down = x.new_full((1, 256, 128), 20), x.new_full((1, 128, 128), 1 / 128)
    out = onepass.moe(x, torch.ones(1, 1), ints([[0]]), gate_up, down, limit=10.0)
    assert_equal(out, 100)


@both_formats
@pytest.mark.parametrize("tokens", [1, 9])
def test_the_last_expert_may_lie_past_2_to_the_32_bytes(tokens, fp8):
    call = moe_call(BF16, torch.full((tokens, 1), 2), (3, 128, 128), fp8=fp8).run()
    stride = 2**31 // call["down_weight"].element_size()
    far = {name: spread(call[name], 0, stride) for name in ("gate_up_weight", "down_weight")}
    assert_same_bits(call.clone().replace(**far).run()["out"], call["out"])


@cuda_only
@both_formats
@pytest.mark.parametrize("tokens", [9000, 40_000], ids=["slabs", "chunks"])
def test_a_long_batch_stays_within_the_workspace_limit(tokens, fp8):
    ids = uniform_ids(tokens, 8, 17) - 1
    call = moe_call(BF16, ids, (16, 4224, 128), fp8=fp8, with_shared=True)
    by_token = ("x", "weights", "ids", "shared", "out")
    some = call.replace(**{name: call[name][::131].contiguous() for name in by_token}).clone()
    check_exact(some)
    assert call.replace(out=call["x"]).peak_bytes() <= 481 << 20
    assert_same_bits(call["x"][::131], some["out"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda _: {"down_scales": None}, "down_scales: expected a tensor"),
        (
            lambda call: {"gate_up_weight": call["gate_up_weight"][:, :128]},
            "expected a gate and an up whose width is a positive multiple of 128",
        ),
        (
            lambda call: {"ids": call["ids"].repeat(1, 11)},
            "ids: expected at most 32 routes a token, got 33",
        ),
    ],
)
def test_refusals(change, message):
    call = small_moe()
    with pytest.raises(ValueError, match=message):
        call.replace(**change(call)).run()
