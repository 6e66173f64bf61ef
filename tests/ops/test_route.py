"""The router of a mixture of experts."""

import math

import pytest
import torch

import onepass
from specs.route import MOST_FEW_TOKENS
from support import cuda_only, cuda_only_cases
from support.compare import assert_equal, assert_rounded, assert_same_bits
from support.route import call_with_logits, check_route, hash_table, route_call, with_logits
from support.tensors import BF16, INT32_MAX, guarded, ints, pitched

pytestmark = pytest.mark.usefixtures("default_device")

MANY = MOST_FEW_TOKENS + 37
both_kernels = cuda_only_cases("tokens", [11], [MANY])
each_score = pytest.mark.parametrize("score", ["sigmoid", "softmax", "sqrt_softplus"])


def check_shape(dtype, shape, **options):
    *sizes, k = shape
    check_route(with_logits(route_call(dtype, sizes, k, biases=["bias"], **options)))


@cuda_only_cases(
    "shape",
    [(1, 8, 1, 1), (7, 136, 5, 5), (9, 1032, 17, 3), (3, 4104, 33, 32), (2, 72, 1024, 32)],
    [(32, 4096, 288, 8), (256, 4096, 288, 8), (33, 9224, 100, 6), (8, 2056, 1000, 10)],
)
@pytest.mark.parametrize("weight_type", [None, torch.float32], ids=["16-bit", "float32"])
def test_few_tokens(dtype, shape, weight_type):
    check_shape(dtype, shape, weight_type=weight_type)


@cuda_only
@pytest.mark.parametrize("tokens", [2048, 2049, 4200])
def test_float32_weights_take_many_tokens_in_chunks(tokens):
    options = {"weight_type": torch.float32, "token_count": ints([tokens - 1])}
    check_shape(BF16, (tokens, 1032, 40, 4), **options)


@cuda_only
@pytest.mark.parametrize(
    "experts", [3, 31, 49, 96, 97, 128, 129, 256, 257, 288, 289, 512, 513, 769, 1024]
)
@pytest.mark.parametrize("hidden", [8, 200, 328, 1096])
def test_many_tokens_in_every_tile_and_split(experts, hidden):
    """A cluster has a tile of 128, 256 or 288 experts, or 2 or 4 of 256, and 1 to 8 parts of H.

    Without wgmma, a block has 96 experts and a warp 48.
    """
    dtype = torch.float16 if hidden in (8, 328) else BF16
    check_shape(dtype, (MANY, hidden, experts, min(experts, 8 if hidden > 8 else 32)))


@cuda_only
@pytest.mark.parametrize("tokens", [257, 384, 385, 1700, 3300, 17_000])
def test_more_tokens_leave_room_for_fewer_splits(tokens):
    check_shape(BF16, (tokens, 4096 if tokens < 4000 else 520, 288, 8))


@cuda_only
@pytest.mark.parametrize("tokens", [5888, 5889, 11_900])
def test_the_most_experts_take_many_tokens_in_chunks(tokens):
    """Without wgmma, the sums of 5888 such tokens fill the workspace."""
    check_shape(BF16, (tokens, 72, 1024, 4), token_count=ints([tokens - 1]))


@cuda_only
@pytest.mark.parametrize("limits", [(1, 1), (3, 2), (100, 1), (100, 4)], ids=str)
@pytest.mark.parametrize("experts", [288, 512, 1024])
@pytest.mark.parametrize("tokens", [45, MANY])
def test_a_small_gpu(gpu_limits, limits, experts, tokens):
    gpu_limits(*limits)
    check_shape(BF16, (tokens, 1096, experts, 8))


@both_kernels
@each_score
@pytest.mark.parametrize("rounds", [False, True], ids=["unrounded", "rounded"])
@pytest.mark.parametrize("normalize", [False, True], ids=["plain", "normalised"])
def test_formulas(dtype, tokens, score, rounds, normalize):
    options = {"score": score, "round_logits": rounds, "normalize": normalize, "scale": -2.5}
    call = route_call(dtype, (tokens, 64, 70), 6, biases=["bias", "logit_bias"], **options)
    narrowed = "bias" if normalize else "logit_bias"
    check_route(call.replace(**{narrowed: guarded(call[narrowed].to(dtype))}))


@both_kernels
@pytest.mark.parametrize(
    ("experts", "groups", "top_groups", "k"),
    [(256, 8, 4, 8), (64, 32, 3, 6), (15, 3, 1, 5), (1024, 2, 1, 32), (330, 10, 9, 7)],
)
def test_groups(tokens, experts, groups, top_groups, k):
    """The bias makes every merit negative, so the losers must not rank as 0."""
    call = route_call(BF16, (tokens, 64, experts), k, groups=groups, top_groups=top_groups)
    check_route(call.replace(bias=torch.randn(experts) / 8 - 3))


@both_kernels
def test_a_group_counts_its_two_best_experts_and_the_first_of_equal_groups_wins(tokens):
    logits = torch.tensor([[9.0, -9, -9, 1, 1, -9, 0, 0, 0, -9, 1, 1]])
    call = call_with_logits(logits, 3, tokens, groups=4, top_groups=1).run()
    assert_equal(call["ids"], [3, 4, 5])


@both_kernels
@each_score
@pytest.mark.parametrize(("experts", "k"), [(20, 20), (288, 8), (1024, 32)])
def test_of_equals_the_lower_id_comes_first(tokens, score, experts, k):
    """One lane of a warp looks at a run of 9, 17 or 32 experts, and 9 to 16 are in one."""
    ids = torch.arange(experts)
    in_one_lane = ((ids >= 9) & (ids < 17)).float()
    logits = torch.stack(
        [
            torch.zeros(experts),
            torch.randint(3, (experts,)),
            in_one_lane,
            in_one_lane * ids / 8,
            in_one_lane * torch.randint(4, (experts,)),
            (ids % 16 == 15) * torch.randint(1, 3, (experts,)),
            ids % 32 / 8,
            (ids >= experts - 3).float(),
        ]
    )
    call = call_with_logits(logits, k, tokens, score=score).run()
    expected = logits.argsort(dim=1, descending=True, stable=True)[:, :k]
    assert_equal(call["ids"], expected[torch.arange(tokens) % len(logits)])


@both_kernels
@pytest.mark.parametrize("source", ["bias", "logit_bias"])
def test_nan_ranks_after_minus_infinity(tokens, source):
    values = torch.full((40,), math.nan)
    values[[37, 5, 33]] = torch.tensor([1, -math.inf, 0])
    call = call_with_logits(torch.zeros(1, 40), 6, tokens, **{source: values}).run()
    assert_equal(call["ids"], [37, 33, 5, 0, 1, 2])


def test_an_infinite_float32_weight_gives_the_highest_logit():
    weight = torch.zeros(4, 16)
    weight[2, 0] = math.inf
    _, ids = onepass.route(torch.ones(1, 16, dtype=BF16), weight, 2)
    assert_equal(ids, [2, 0])


@both_kernels
@each_score
@pytest.mark.parametrize("groups", [{}, {"groups": 8, "top_groups": 2}], ids=["all", "groups"])
def test_a_token_of_nan_gets_distinct_experts_and_leaves_the_others_alone(tokens, score, groups):
    call = route_call(BF16, (tokens, 64, 40), 8, score=score, **groups).run()
    spoiled = call.clone()
    spoiled["x"][0, 9] = math.nan
    spoiled.run()
    assert_equal(spoiled["ids"][0], range(8))
    assert_equal(spoiled["weights"][0], math.nan)
    for name in call.outputs:
        assert_same_bits(spoiled[name][1:], call[name][1:], name)


@both_kernels
@pytest.mark.parametrize(
    ("score", "logit", "weight"),
    [
        ("sigmoid", -200, 0),
        ("sqrt_softplus", -200, 0),
        ("softmax", -200, 1 / 40),
        ("sigmoid", 256, 1),
        ("sqrt_softplus", 256, 16),
        ("softmax", 256, 1 / 40),
    ],
)
def test_extreme_logits(tokens, score, logit, weight):
    """Scores that are all 0 give weights of 0, and not 0 / 0."""
    call = call_with_logits(torch.full((1, 40), float(logit)), 4, tokens, score=score)
    for normalize, expected in ((False, weight), (True, (weight > 0) / 4)):
        call.replace(normalize=normalize).run()
        assert_equal(call["ids"], range(4))
        assert_rounded(call["weights"], torch.full((tokens, 4), expected, dtype=torch.float64))


@both_kernels
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_hash_routing_makes_a_stray_index_an_absent_route(tokens, index_type):
    tables = {name: each.to(index_type) for name, each in hash_table(tokens, 6, 40).items()}
    huge = 2**32 + 1 if index_type == torch.int64 else INT32_MAX
    tables["token_ids"][:4] = ints([len(tables["table"]), -1, huge, 7], index_type)
    tables["table"][7] = ints([2**30, 3, -1, 40, huge, 3], index_type)
    tables["table"] = guarded(tables["table"].T.contiguous().T)
    call = route_call(BF16, (tokens, 64, 40), 6, score="sqrt_softplus", scale=1.5, **tables)
    check_route(call)
    assert_equal(call["ids"][:3], -1)
    assert_equal(call["ids"][3], [-1, 3, -1, -1, -1, 3])
    assert_equal(call["weights"][3], [0, 0.75, 0, 0, 0, 0.75])


@both_kernels
@pytest.mark.parametrize("count", [-1, 0, 9, 2**32])
def test_padding_has_no_route_even_to_the_shared_expert(tokens, count):
    options = {"token_count": torch.tensor(count), "shared_weight": 0.4}
    call = route_call(BF16, (tokens, 64, 40), 32, **options)
    call["x"][max(count, 0) :] = math.nan
    check_route(call)
    assert (call["ids"][:, -1] == 40).sum() == min(max(count, 0), tokens)


@both_kernels
def test_rows_may_have_any_pitch(tokens):
    call = with_logits(route_call(BF16, (tokens, 200, 37), 5))
    gaps = {"x": 8, "weight": 24, "weights": 1, "ids": 2, "logits": 3}
    check_route(call.replace(**{name: pitched(call[name], gap) for name, gap in gaps.items()}))


def test_out_is_a_pair():
    call = route_call(BF16, (2, 8, 4), 2)
    with pytest.raises(ValueError, match=r"route: out: expected \(weights, ids\), got a Tensor"):
        onepass.route(**call.inputs, out=call["weights"])
