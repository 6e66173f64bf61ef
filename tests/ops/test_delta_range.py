"""The delta kernels at the ends of their numerical range."""

import math

import pytest
import torch

from onepass.compat.fla import chunk_gated_delta_rule
from support import cuda_only
from support.compare import assert_equal
from support.delta_layer import (
    NO_NORM,
    check_layer,
    exact_layer,
    mixer_call,
    one_sequence,
    relative_error,
    step_call,
)
from support.delta_rule import delta_rule
from support.tensors import ints

pytestmark = pytest.mark.usefixtures("default_device")

BF16, FP16 = torch.bfloat16, torch.float16

both_ops = pytest.mark.parametrize("build", [mixer_call, step_call], ids=["mixer", "step"])
both_gates = pytest.mark.parametrize("scalar_gate", [False, True], ids=["kda", "gdn"])


def worst_errors(call):
    """Return the relative errors of the worst output row, and of the state."""
    exact = exact_layer(call)
    call.run()
    rows = relative_error(call["out"], exact.o, dim=-1)
    return rows.max().item(), relative_error(call["states"][0], exact.states[0]).item()


# Strong decays.


@both_ops
@pytest.mark.parametrize("log_decay", [-12, -20, -60])
def test_a_strong_decay_scales_the_state(build, dtype, log_decay):
    call = one_sequence(build, dtype, 1)
    call["gate"].fill_(log_decay)
    call["beta"].zero_()
    expected = call["states"][0].double() * math.exp(log_decay)
    assert relative_error(call.run()["states"][0], expected).item() < 0.03


@both_gates
@pytest.mark.parametrize("log_decay", [-14, -30, -200, -math.inf])
@pytest.mark.parametrize("token", [64, 71, 80, 93])
def test_small_writes_after_a_strong_decay(dtype, scalar_gate, log_decay, token):
    call = one_sequence(mixer_call, dtype, 128, scalar_gate=scalar_gate, scale=64.0, **NO_NORM)
    call["q"].copy_(call["k"])  # So that no row cancels.
    call["gate"].fill_(-1e-3)
    call["gate"][token] = log_decay
    call["v"][:token] *= 100
    call["beta"][token:] = 0.0025
    assert max(worst_errors(call)) < 0.03


@both_gates
@pytest.mark.parametrize("strong", [0.02, 0.3, 1])
def test_strong_decays_among_weak_ones(dtype, scalar_gate, strong):
    call = mixer_call(dtype, [200, 45], form="softplus", scalar_gate=scalar_gate)
    call["gate"].add_(
        40 * torch.rand(call["gate"].shape) * (torch.rand(call["gate"].shape) < strong)
    )
    check_layer(call)


@cuda_only
@pytest.mark.parametrize("log_decay", [-0.05, -3, -30, -math.inf])
def test_the_worst_row_of_a_gated_deltanet_layer(log_decay):
    """After a strong decay a row is q . k times v, so rounding q or k shows where that cancels."""
    options = {"scalar_gate": True, "activate_beta": True, "heads": (2, 4), **NO_NORM}
    call = one_sequence(mixer_call, BF16, 500, **options)
    call["gate"].uniform_(0.5, 1).mul_(log_decay)
    assert max(worst_errors(call)) < 0.02


def test_a_lower_bound_of_any_strength(dtype):
    call = mixer_call(dtype, [200], lower_bound=-40.0)
    call["dt_bias"].add_(2)
    check_layer(call)


@pytest.mark.parametrize("log_decay", [-0.01, -5.4, -9.7, -30])
@pytest.mark.parametrize("size", [2**-8, 2**14])
def test_unnormalised_keys_and_queries(dtype, log_decay, size):
    options = {"normalize_qk": False, "scale": 2**-4 / size}
    call = one_sequence(mixer_call, dtype, 100, **options, **NO_NORM)
    for name in "qk":
        call[name].uniform_(-size, size)
    call["gate"].fill_(log_decay)
    call["beta"].fill_(min(2**-6 / size**2, 1))
    call["v"].mul_(size)
    call["v"].clamp_(-6e4, 6e4)
    call["states"][0] *= 10
    check_layer(call)


# Writes that overshoot.


@pytest.mark.heavy
@pytest.mark.parametrize("logit", [0.4, 2, 6])
def test_a_repeated_token_with_negative_eigenvalues(dtype, logit):
    k, v = torch.randn(2, 1, 1, 1, 128).to(dtype).expand(-1, -1, 4096, -1, -1)
    g, beta = torch.full((1, 4096, 1), -1e-3), torch.full((1, 4096, 1), float(logit))
    flags = ("use_qk_l2norm_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval")
    out, _ = chunk_gated_delta_rule(k, k, v, g, beta, **dict.fromkeys(flags, True))

    unit = torch.nn.functional.normalize(k[0].double(), dim=-1)
    gates = g[0, ..., None].double().exp(), 2 * beta[0, ..., None].double().sigmoid()
    state = torch.zeros(1, 128, 128, dtype=torch.float64)
    exact, _ = delta_rule(unit / 128**0.5, unit, v[0].double(), *gates, state)
    assert relative_error(out[0], exact).item() < 0.02


@both_gates
@pytest.mark.parametrize("heads", [2, pytest.param(34, marks=pytest.mark.heavy)])
def test_some_chunks_with_betas_up_to_two(dtype, scalar_gate, heads):
    saves = {"checkpoint_tokens": ints([[128], [-1]]), "checkpoint_slots": ints([[2], [3]])}
    options = {"heads": (1, heads), "scalar_gate": scalar_gate, "slots": ints([0, 1]), **saves}
    call = mixer_call(dtype, [300, 37], activate_beta=False, **options)
    for rows in (slice(0, 5), slice(70, 130), slice(290, 310)):
        call["beta"][rows] *= 2
    check_layer(call)


def test_long_repeated_keys_overshoot_like_a_large_beta(dtype):
    call = one_sequence(mixer_call, dtype, 1024, normalize_qk=False, **NO_NORM)
    call["q"][:] = call["k"][:] = torch.nn.functional.normalize(torch.randn(128), dim=0) * 1.41
    call["gate"].fill_(-1e-3)
    call["beta"].fill_(1)
    assert max(worst_errors(call)) < 0.02


# float16.


@cuda_only
@both_gates
@pytest.mark.parametrize("rate", [0.001, 0.1, 1, 10])
@pytest.mark.parametrize("size", [2**-7, 1, 2**12])
def test_float16_has_its_own_accuracy(scalar_gate, rate, size):
    """flash-linear-attention's tests allow 5e-3, and bfloat16 operands take about that."""
    options = {"scalar_gate": scalar_gate, "scale": 1.0, **NO_NORM}
    call = one_sequence(mixer_call, FP16, 1000, **options)
    call["gate"].copy_(rate * torch.nn.functional.logsigmoid(torch.randn(call["gate"].shape)))
    call["v"].mul_(size)
    call["states"][0] *= size
    exact = exact_layer(call)
    assert relative_error(call.run()["out"], exact.o).item() < 1e-3
    assert relative_error(call["states"][0], exact.states[0]).item() < 1e-3


def test_one_long_key_that_is_not_written():
    call = one_sequence(mixer_call, FP16, 64, normalize_qk=False, **NO_NORM)
    call["k"][5] *= 300
    call["beta"].fill_(0.7)[5] = 0
    check_layer(call)


def test_small_float16_writes_after_a_huge_state_has_decayed():
    call = one_sequence(mixer_call, FP16, 32, scale=64.0, **NO_NORM)
    call["q"].copy_(call["k"])
    call["states"][0] = 1e6
    call["gate"][0] = -30
    call["beta"].fill_(0.0025)
    assert max(worst_errors(call)) < 0.05


# https://github.com/vllm-project/vllm/pull/54146
@both_ops
@pytest.mark.parametrize("size", [1e-9, 1e6, 1e12])
def test_the_readout_may_lie_outside_float16(build, size):
    call = one_sequence(build, FP16, 1, z=None, norm_eps=0.0, scale=1.0)
    call["q"][:] = torch.eye(128)[0]
    call["v"].zero_()
    call["states"][0] = size
    call["norm_weight"].fill_(1)
    call["gate"].zero_()
    call["beta"].zero_()
    assert_equal(call.run()["out"], 1)
    assert_equal(call["states"][0], torch.tensor(size))
