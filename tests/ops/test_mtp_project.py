"""The input norms of a multi-token-prediction layer, with its projection.

Shapes are (tokens, D, N). Up to 64 tokens the library makes the product, and beyond that PyTorch.
"""

import math

import pytest
import torch

from support import cuda_only, cuda_only_cases
from support.compare import assert_equal, assert_same_bits
from support.norm import check_project, normed_input, project_call
from support.tensors import ints, pitched

pytestmark = pytest.mark.usefixtures("default_device")

BF16 = torch.bfloat16

both_paths = pytest.mark.parametrize("tokens", [5, 70])


@pytest.mark.parametrize("tokens", [1, 3, 8, 9, 16, 17, 33, 63, 64, 65])
@cuda_only_cases("widths", [(8, 8), (72, 264), (576, 136)], [(4096, 4096)])
def test_token_counts(dtype, tokens, widths):
    check_project(project_call(dtype, (tokens, *widths)))


@cuda_only_cases(
    "shape",
    [(3, 8, 264), (3, 72, 8), (2, 4104, 8), (1, 16384, 24), (2, 32, 34056), (8191, 72, 8)],
    [(64, 16384, 264), (33, 264, 34056), (8191, 4096, 4096)],
)
def test_shapes(dtype, shape):
    check_project(project_call(dtype, shape))


@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 32), (5, 13)], ids=str)
def test_ranks(leading):
    check_project(project_call(BF16, (*leading, 72, 16), positions=torch.randint(2, leading)))


@both_paths
@pytest.mark.parametrize(
    "options",
    [
        {"with_final": False},
        {"write_back": True},
        {"unit_offset": True},
        {"eps": 0.5},
        {"weight_type": torch.float32},
    ],
    ids="-".join,
)
def test_options(dtype, tokens, options):
    check_project(project_call(dtype, (tokens, 576, 264), **options))


@cuda_only_cases("shape", [(5, 72, 144), (70, 72, 144), (9, 264, 528)], [(64, 4096, 8192)])
def test_a_permutation_gives_the_values_of_mtp_norm(dtype, shape):
    call = project_call(dtype, shape)
    order = torch.randperm(shape[2])
    call["weight"].copy_(order[:, None] == torch.arange(shape[2]))
    assert_equal(call.run()["out"], normed_input(call)[:, order])


@both_paths
def test_the_embedding_at_position_zero_counts_as_zero(tokens):
    call = project_call(BF16, (tokens, 72, 16), positions=ints(range(tokens)))
    call["embeddings"][0] = math.nan
    check_project(call)
    assert call["out"].isfinite().all()


@both_paths
@pytest.mark.parametrize(
    ("name", "gap", "offset"),
    [("weight", 8, 8), ("out", 24, 8), ("embeddings", 3, 0), ("hidden", 0, 1)],
)
def test_padded_rows(tokens, name, gap, offset):
    call = project_call(BF16, (tokens, 264, 264), write_back=True)
    check_project(call.replace(**{name: pitched(call[name], gap, offset)}))


@pytest.mark.parametrize("tokens", [5, 63, 70])
@pytest.mark.parametrize("name", ["embeddings", "hidden"])
def test_nan_spoils_its_own_token_only(dtype, tokens, name):
    call = project_call(dtype, (tokens, 576, 264))
    clean = call.clone().run()["out"]
    call[name][::2, -1] = math.nan
    call.run_guarded()
    assert_equal(call["out"][::2], math.nan)
    assert_same_bits(call["out"][1::2], clean[1::2])


@both_paths
def test_parameters_need_no_detaching(tokens):
    call = project_call(BF16, (tokens, 72, 16))
    names = [name for name in call.tensors if name.endswith("weight")]
    parameters = {name: torch.nn.Parameter(call[name]) for name in names}
    out = call.replace(**parameters).run_allocating()["out"]
    assert out.requires_grad
    assert_same_bits(out, call.run()["out"])


@cuda_only
@both_paths
def test_the_weight_is_not_copied(tokens):
    call = project_call(BF16, (tokens, 4096, 4096))
    assert call.run().peak_bytes() < call["weight"].nbytes / 4
