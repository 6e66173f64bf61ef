"""delta_step with the second halves of KDA's low-rank gates inside it."""

import pytest
import torch

from support import cuda_only_cases
from support.compare import assert_rows_close, assert_same_bits
from support.delta_layer import (
    FORMS,
    check_layer,
    drafts_call,
    full_gate,
    on_rows,
    step_call,
    with_low_rank,
)
from support.refusals import altered, assert_names, unaligned
from support.tensors import BF16, guarded, ints, pitched

pytestmark = pytest.mark.usefixtures("default_device")

GATES = ("gate", "z")
WEIGHTS = ("gate_weight", "z_weight")


def with_any_values(call):
    """Return a low-rank step whose sums depend on their order."""
    call = with_low_rank(call)
    for name, weight in zip(GATES, WEIGHTS, strict=True):
        call[name].normal_()
        call[weight].normal_(std=0.1)
    return call


def multiplied_first(call):
    """Return a copy of a call that is given the products."""
    gates = {name: full_gate(call, name) for name in GATES}
    return call.clone().replace(**gates, **dict.fromkeys(WEIGHTS))


def assert_same_results(call, other):
    for name in call.outputs + call.updates:
        assert_same_bits(call[name], other[name], name)


@pytest.mark.parametrize("form", FORMS)
def test_requests_of_every_length(dtype, form):
    lengths = [3, 0, 8, 1, 5, 2, 7, 4, 6]
    check_layer(with_low_rank(step_call(dtype, lengths, form=form, spare_rows=3)))


@pytest.mark.parametrize("is_shared", [True, False], ids=["shared", "by-head"])
@pytest.mark.parametrize("names", [["gate"], ["z"], GATES], ids="-".join)
@pytest.mark.parametrize("build", [step_call, drafts_call], ids=["step", "drafts"])
def test_exact_sums_give_the_bits_of_a_separate_product(dtype, build, names, is_shared):
    call = with_low_rank(build(dtype, [3, 1], heads=(2, 4)), names, is_shared=is_shared)
    expected = multiplied_first(call).run()
    call.run_guarded()
    assert_same_results(call, expected)


@cuda_only_cases("shape", [(2, 2)], [(1, 8), (6, 8), (3, 64), (17, 64)])
@pytest.mark.parametrize("width", [1, 4])
def test_a_head_may_have_any_number_of_blocks(shape, width):
    requests, heads = shape
    call = with_low_rank(step_call(BF16, [width] * requests, heads=(heads, heads), cu_seqlens=None))
    expected = multiplied_first(call).run()
    assert_same_results(call.run(), expected)


def test_any_values_are_within_a_rounding_of_a_separate_product(dtype):
    call = with_any_values(step_call(dtype, [4, 4], heads=(2, 4)))
    expected = multiplied_first(call).run()
    assert_rows_close(call.run()["out"], expected["out"], steps=1)


def test_z_may_be_low_rank_beside_a_gate_for_each_head():
    check_layer(with_low_rank(step_call(BF16, [1, 2], scalar_gate=True), ["z"]))


def test_padding_between_requests():
    check_layer(with_low_rank(step_call(BF16, [1] * 3, slots=ints([[2], [-1], [0]]))))


@pytest.mark.parametrize("width", [2, 5, 8])
def test_verify_gives_the_bits_of_single_steps(dtype, width):
    options = {"cu_seqlens": None, "accepted": None}
    verify = with_any_values(step_call(dtype, [width] * 3, heads=(2, 4), **options))
    slots = verify["slots"]
    single = verify.clone().replace(slots=slots[:, 0])
    verify.run()
    for j in range(width):
        on_rows(single, slice(j, None, width)).run()
        assert_same_bits(verify["states"][slots[:, j]], single["states"][slots[:, 0]], "states")
    assert_same_bits(verify["out"], single["out"])


def test_the_first_halves_may_be_slices_of_one_projection():
    call = with_low_rank(step_call(BF16, [2, 3]))
    packed = guarded(torch.cat((call["gate"], call["z"]), 1))
    weights = {name: pitched(call[name], 8) for name in WEIGHTS}
    sliced = call.clone().replace(gate=packed[:, :128], z=packed[:, 128:], **weights)
    assert_same_results(sliced.run(), call.run())


@pytest.mark.parametrize("name", GATES)
def test_a_first_half_has_the_activation_type_and_aligned_rows(name):
    call = with_low_rank(step_call(BF16, [1, 1]))
    assert_names(altered(call, name, torch.Tensor.float).refusal(), "delta_step", name, "bfloat16")
    assert_names(unaligned(call, name).refusal(), "delta_step", name, "16 bytes")
