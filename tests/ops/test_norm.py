"""RMSNorm and the input norm of a multi-token-prediction layer."""

import math

import pytest
import torch

import onepass
from support.compare import assert_equal, assert_same_bits
from support.norm import EPS, check_mtp, check_norm, mtp_call, norm_call
from support.tensors import guarded, ints, pitched

pytestmark = pytest.mark.usefixtures("default_device")

widths = pytest.mark.parametrize("width", [8, 72, 128, 576, 4096, 4104, 16384])
ranks = pytest.mark.parametrize("leading", [(), (1,), (2, 3), (2, 3, 5)], ids=str)
alignments = pytest.mark.parametrize(("gap", "offset"), [(8, 0), (3, 0), (0, 1), (2, 4)])


@widths
@pytest.mark.parametrize("fused", [False, True])
def test_widths(dtype, width, fused):
    check_norm(norm_call(dtype, (37, width), with_residual=fused, with_gate=fused))


@ranks
def test_ranks(dtype, leading):
    check_norm(norm_call(dtype, (*leading, 72), with_residual=True))


@pytest.mark.parametrize("gate_activation", ["silu", "sigmoid"])
def test_gate(dtype, gate_activation):
    check_norm(norm_call(dtype, (9, 4, 128), with_gate=True, gate_activation=gate_activation))


@pytest.mark.parametrize("unit_offset", [False, True])
@pytest.mark.parametrize("weight_type", [None, torch.float32], ids=["16-bit", "float32"])
def test_weights(dtype, weight_type, unit_offset):
    check_norm(norm_call(dtype, (5, 576), weight_type=weight_type, unit_offset=unit_offset))


@pytest.mark.parametrize("eps", [0.0, 0.5])
def test_eps(dtype, eps):
    check_norm(norm_call(dtype, (20, 128), eps=eps))


def test_squares_do_not_overflow_float16():
    call = norm_call(torch.float16, (2, 4096))
    call["x"][0], call["x"][1] = 65504, 0
    check_norm(call)


@widths
def test_in_place(dtype, width):
    call = norm_call(dtype, (5, width), with_residual=True)
    expected = call.clone().run()
    assert_same_bits(call.replace(out=call["x"]).run()["x"], expected["out"])


@widths
def test_a_row_depends_on_nothing_but_itself(dtype, width):
    call = norm_call(dtype, (2**20 // max(width, 256) * 2 + 1, width))
    call["x"][1::2] = math.nan
    alone = onepass.rms_norm(call["x"][-1], call["weight"], EPS)
    assert_same_bits(call.run()["out"][-1], alone)
    assert call["out"][::2].isfinite().all()
    assert_equal(call["out"][1::2], math.nan)


def test_heads_of_a_packed_projection(dtype):
    x, gate = torch.randn(7, 2, 3, 5, 128, dtype=dtype)[:, 0, :2].unbind(1)
    check_norm(norm_call(dtype, (7, 5, 128), x=x, gate=gate))


@alignments
@pytest.mark.parametrize("width", [72, 4096])
@pytest.mark.parametrize("name", ["x", "weight", "residual", "gate", "out"])
def test_alignment_does_not_change_the_bits(name, width, gap, offset):
    call = norm_call(torch.bfloat16, (2, 3, width), with_residual=True, with_gate=True)
    moved = call.clone().replace(**{name: pitched(call[name], gap, offset)})
    check_norm(moved)
    moved.assert_same_bits(call.run())


def test_more_rows_than_a_grid_axis_holds():
    check_norm(norm_call(torch.bfloat16, (65537, 2, 8)))


@widths
@pytest.mark.parametrize("with_final", [False, True])
@pytest.mark.parametrize("write_back", [False, True])
def test_mtp_equals_separate_norms(dtype, width, with_final, write_back):
    check_mtp(mtp_call(dtype, (37, width), with_final=with_final, write_back=write_back))


@ranks
def test_mtp_ranks(dtype, leading):
    check_mtp(mtp_call(dtype, (*leading, 72), positions=torch.randint(2, leading)))


@pytest.mark.parametrize("unit_offset", [False, True])
@pytest.mark.parametrize("weight_type", [None, torch.float32], ids=["16-bit", "float32"])
def test_mtp_weights(dtype, weight_type, unit_offset):
    check_mtp(mtp_call(dtype, (5, 576), weight_type=weight_type, unit_offset=unit_offset))


@pytest.mark.parametrize(
    ("index_type", "large"), [(torch.int32, 2**31 - 1), (torch.int64, 2**32)], ids=str
)
def test_mtp_zeroes_the_embedding_at_position_zero(dtype, index_type, large):
    positions = ints([0, 1, -1, 0, large], index_type)
    call = mtp_call(dtype, (5, 128), positions=positions, write_back=True)
    call["embeddings"][0] = math.nan
    check_mtp(call)
    assert_equal(call["out"][[0, 3], :128], 0)


@alignments
@pytest.mark.parametrize("name", ["embeddings", "hidden", "final_weight", "out"])
def test_mtp_alignment(name, gap, offset):
    call = mtp_call(torch.bfloat16, (5, 4096), write_back=True)
    check_mtp(call.replace(**{name: pitched(call[name], gap, offset)}))


def test_mtp_writes_back_to_two_halves_of_one_tensor(dtype):
    call = mtp_call(dtype, (5, 128), write_back=True)
    both = guarded(torch.cat((call["embeddings"], call["hidden"]), -1))
    call.replace(embeddings=both[:, :128], hidden=both[:, 128:]).run()
    assert_same_bits(both, call.run()["out"])
