"""The types of the delta operations' pools: float32 histories, and 16-bit states."""

import math

import pytest
import torch

from support import cuda_only
from support.compare import assert_equal, assert_same_bits
from support.delta import kda_call
from support.delta_layer import (
    NO_NORM,
    check_layer,
    drafts_call,
    mixer_call,
    on_rows,
    one_sequence,
    step_call,
)
from support.tensors import BF16, FP16, guarded, ints

pytestmark = pytest.mark.usefixtures("default_device")

SMALLEST_FP16 = 2**-24

both_ops = pytest.mark.parametrize("build", [mixer_call, step_call], ids=["mixer", "step"])
both_state_types = pytest.mark.parametrize("state_type", [BF16, FP16], ids=["bf16", "fp16"])


def _prefill(dtype, **options):
    """Sequences of under three tokens keep a part of their histories."""
    saves = {
        "checkpoint_tokens": ints([[64], [-1], [-1], [-1]]),
        "checkpoint_slots": ints([[4]] * 4),
    }
    sequences = {"slots": ints([3, 0, 2, 1]), "has_history": ints([1, 1, 1, 0])}
    return mixer_call(dtype, [70, 1, 2, 2], **saves, **sequences, **options)


def _decode(dtype, **options):
    slots = {"slots": ints([2, 0]), "checkpoint_slots": ints([[3], [-1]])}
    return step_call(dtype, [1, 1], accepted=None, **slots, **options)


LAYERS = {
    "prefill": _prefill,
    "decode": lambda dtype, **options: step_call(dtype, [1, 1], **options),
    "checkpoints": _decode,
    "verify": lambda dtype, **options: step_call(dtype, [8, 1, 3], **options),
    "drafts": lambda dtype, **options: drafts_call(dtype, [4, 1, 2], **options),
}
CALLS = LAYERS | {
    "prepare": lambda dtype, **options: kda_call(
        dtype,
        [19, 1, 2, 0],
        has_history=ints([1] * 4),
        dst_slots=ints([0, 5, 2, 7]),
        slots=ints([0, 1, 2, 3]),
        **options,
    )
}


def _transposed(pool):
    return guarded(pool.mT.contiguous().mT)


def _histories(call):
    return call.tensors.keys() & {"conv_states", "draft_conv_states"}


# Histories.


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_float32_pool_of_histories_gives_the_bits_of_its_rounding(dtype, name, channels_last):
    wide = CALLS[name](dtype, history_type=torch.float32)
    if channels_last:
        wide = wide.replace(**{pool: _transposed(wide[pool]) for pool in _histories(wide)})
    narrow = wide.clone().replace(**{pool: wide[pool].to(dtype) for pool in _histories(wide)})
    wide.run_guarded()
    narrow.run()
    for result in wide.outputs + wide.updates:
        assert_equal(wide[result].to(narrow[result].dtype), narrow[result], result)


def test_float32_drafts_in_a_sliding_window():
    dense = drafts_call(BF16, [4, 4], history_type=torch.float32)
    rows, _, channels, _ = dense["draft_conv_states"].shape
    window = torch.full((rows, channels, 4 + 2), math.nan).unfold(2, 3, 1).transpose(1, 2)
    dense.clone().replace(draft_conv_states=window).run()
    assert_equal(window, dense.run()["draft_conv_states"])


@pytest.mark.parametrize("name", ["prepare", "prefill", "decode"])
def test_histories_in_the_other_16_bit_type_are_refused(dtype, name):
    other = BF16 if dtype == FP16 else FP16
    own_name, other_name = (str(each).removeprefix("torch.") for each in (dtype, other))
    with pytest.raises(
        ValueError, match=f"conv_states: expected {own_name} or float32, got {other_name}"
    ):
        CALLS[name](dtype, history_type=other).run()


def test_drafts_have_the_type_of_the_pool_of_histories():
    call = drafts_call(BF16, [2], history_type=torch.float32)
    with pytest.raises(ValueError, match="draft_conv_states: expected float32, got bfloat16"):
        call.replace(draft_conv_states=call["draft_conv_states"].to(BF16)).run()


# States.


def _decaying(build, state_type, log_decay, dtype=BF16, **options):
    """Return a call of one token, which changes its state by the decay alone."""
    call = one_sequence(build, dtype, 1, heads=(1, 1), state_type=state_type, **options)
    call["gate"].fill_(log_decay)
    call["beta"].zero_()
    return call


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("values_first", [False, True], ids=["kv", "vk"])
def test_float16_states_beside_float32_histories(dtype, name, values_first):
    call = LAYERS[name](dtype, state_type=FP16, history_type=torch.float32)
    if values_first:
        pools = call.tensors.keys() & {"states", "draft_states"}
        call = call.replace(**{pool: _transposed(call[pool]) for pool in pools})
    check_layer(call)


@cuda_only
@pytest.mark.parametrize("name", ["prefill", "checkpoints", "drafts"])
def test_so_many_heads_that_none_is_split(name):
    check_layer(LAYERS[name](BF16, heads=(34, 68), state_type=FP16, history_type=torch.float32))


@both_ops
@both_state_types
@pytest.mark.heavy
def test_small_changes_add_up(build, state_type):
    """Each step's change is about an eighth of the type's own."""
    log_decay = -torch.finfo(state_type).eps / 8
    call = _decaying(build, state_type, log_decay)
    call["states"][0] = 100
    for _ in range(1000):
        call.run()
    state, exact = call["states"][0].double(), 100 * math.exp(1000 * log_decay)
    assert state.mean().item() == pytest.approx(exact, rel=5 * -log_decay)
    assert (state - exact).square().mean().sqrt().item() < 120 * -log_decay * exact


@both_ops
@both_state_types
@pytest.mark.heavy
def test_small_changes_add_up_in_one_element(build, state_type):
    log_decay = -torch.finfo(state_type).eps / 8
    call = _decaying(build, state_type, log_decay)
    call["states"][0] = 0
    call["states"][0, 0, 5, 7] = 100
    for _ in range(1000):
        call["q"].normal_()
        call.run()
    exact = 100 * math.exp(1000 * log_decay)
    assert call["states"][0, 0, 5, 7].item() == pytest.approx(exact, rel=350 * -log_decay)


@both_ops
@both_state_types
def test_what_does_not_change_is_kept(build, state_type):
    call = _decaying(build, state_type, 0)
    before = call["states"].clone()
    assert_same_bits(call.run()["states"], before)


@both_ops
def test_every_finite_float16_is_kept(build):
    call = _decaying(build, FP16, 0)
    for quarter in torch.arange(-(2**15), 2**15).short().view(FP16).nan_to_num(0).chunk(4):
        call["states"][0, 0] = quarter.view(128, 128)
        assert_equal(call.run()["states"][0].flatten(), quarter)


@both_ops
@pytest.mark.parametrize("steps", [1, -1, 3, 1023, 1025])
def test_float16_subnormals_decay_at_the_right_rate(build, steps):
    """Rounding to nearest would keep the smallest for ever, and flushing would lose them all."""
    call = _decaying(build, FP16, -0.125)
    call["states"][0] = steps * SMALLEST_FP16
    state, exact = call.run()["states"][0].double() / SMALLEST_FP16, steps * math.exp(-0.125)
    assert state.unique().tolist() == [math.floor(exact), math.ceil(exact)]
    assert state.mean().item() == pytest.approx(exact, abs=0.01, rel=1e-4)


@both_ops
@pytest.mark.parametrize("options", [{}, NO_NORM], ids=["norm", "no-norm"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_state_that_overflows_float16_gives_no_plausible_value(build, dtype, options, sign):
    """A short key with a long value writes 2^17 to one element."""
    call = _decaying(build, FP16, 0, dtype, normalize_qk=False, **options)
    call["states"][0] = 0
    call["k"][:] = torch.eye(128)[5] / 8
    call["v"][..., 7] = sign * 2**15
    call["beta"].fill_(32)
    state = call.run()["states"][0, 0]
    assert state[5, 7].item() == sign * math.inf
    assert state.isfinite().sum().item() == 128 * 128 - 1

    # Not even the strongest decay makes it a number again.
    call["gate"].fill_(-math.inf)
    call["beta"].zero_()
    assert not call.run()["out"][..., 7].isfinite().any()
    assert not state[5, 7].isfinite()


@both_ops
@both_state_types
def test_nan_stays_nan(build, state_type):
    call = one_sequence(build, BF16, 1, state_type=state_type)
    call["v"].fill_(math.nan)
    assert call.run()["states"][0].isnan().all()


@both_state_types
def test_a_steps_rounding_does_not_depend_on_its_batch(state_type):
    together = step_call(BF16, [1] * 70, state_type=state_type, cu_seqlens=None, accepted=None)
    slot = together["slots"][:1]
    alone = on_rows(together.clone(), slice(1), slots=slot).run()
    assert_same_bits(together.run()["states"][slot], alone["states"][slot])
