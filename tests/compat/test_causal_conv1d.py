"""Both forms of causal-conv1d's functions, against the convolution in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from onepass.compat.causal_conv1d import (
    causal_conv1d_fn,
    causal_conv1d_update,
    causal_conv1d_varlen_states,
)
from support.compare import assert_equal, assert_rounded, assert_same_bits
from support.reports import reported
from support.tensors import assert_guards_intact, guarded

CHANNELS = 256

pytestmark = pytest.mark.usefixtures("default_device")
cpu_only = pytest.mark.parametrize("device", ["cpu"])
each_width = pytest.mark.parametrize("width", [2, 3, 4])
each_count = pytest.mark.parametrize("channels", [CHANNELS, 131])


def _random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype)


def _each_channel(*values):
    return torch.tensor(values, dtype=torch.bfloat16).repeat(1, CHANNELS, 1)


def _check(out, past, x, weight, bias=None, silu=False):
    """Judge ``out``, and return the state that should follow ``past``."""
    inputs = torch.cat([past, x], -1)
    windows = inputs.double().unfold(-1, weight.shape[1], 1)[..., -x.shape[-1] :, :]
    exact = (windows * weight.double()[:, None]).sum(-1) + (0 if bias is None else bias[:, None])
    exact = F.silu(exact) if silu else exact
    assert_rounded(out, exact, 1e-4 * (1 + exact.abs()))
    return inputs[..., -past.shape[-1] :]


@each_width
@pytest.mark.parametrize("activation", [None, "silu", "swish"])
@each_count
def test_a_batch(channels, width, activation, dtype):
    x, weight = _random(2, channels, 37, dtype=dtype), _random(channels, width, dtype=dtype)
    bias = torch.randn(channels)
    out = causal_conv1d_fn(x, weight, bias, activation=activation)
    assert out.mT.is_contiguous()
    _check(out, x.new_zeros(2, channels, width - 1), x, weight, bias, silu=bool(activation))


@each_width
@pytest.mark.parametrize("tokens", [1, 2, 9])
@each_count
def test_initial_and_final_states(channels, width, tokens):
    x, weight = _random(2, tokens, channels).mT, torch.randn(channels, width)
    initial = _random(2, channels, width - 1)
    out, final = causal_conv1d_fn(x, weight, None, None, initial, True)
    assert_same_bits(final, _check(out, initial, x, weight))


def test_a_filter_may_have_the_other_16_bit_type():
    x = _random(2, CHANNELS, 5, dtype=torch.float16)
    weight, bias = _random(CHANNELS, 4), _random(CHANNELS)
    _check(causal_conv1d_fn(x, weight, bias), x.new_zeros(2, CHANNELS, 3), x, weight, bias)


def test_a_short_chunk_is_saved_to_its_destination_and_not_its_source():
    source, destination = _each_channel(1, 2, 3), _each_channel(0, 0, 0)
    out, final = causal_conv1d_fn(
        _each_channel(4),
        torch.ones(CHANNELS, 4),
        initial_states=source,
        return_final_states=True,
        final_states_out=destination,
    )
    assert final is destination
    assert_equal(out, 10)
    assert_equal(destination, [2, 3, 4])
    assert_equal(source, [1, 2, 3])


@each_width
@pytest.mark.parametrize("pad", [-1, 0, -5, 2**31 - 1])
@each_count
def test_serving(channels, width, pad):
    lengths, slots, warm = [2, 20, 1, 0, 5], [pad, 4, 1, 2, 3], [True, False, True, True, True]
    x, weight = _random(sum(lengths), channels).T, torch.randn(channels, width)
    pool = guarded(_random(6, width - 1, channels).mT)
    pool[4] = torch.nan
    expected = pool.clone()
    out = causal_conv1d_fn(
        x,
        weight,
        query_start_loc=torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32),
        cache_indices=torch.tensor(slots, dtype=torch.int32),
        has_initial_state=torch.tensor(warm),
        conv_states=pool,
        pad_slot_id=pad,
    )
    xs, outs = x.split(lengths, -1), out.split(lengths, -1)
    assert_equal(outs[0], 0)
    for i in (1, 2, 4):
        past = expected[slots[i]] if warm[i] else x.new_zeros(channels, width - 1)
        expected[slots[i]] = _check(outs[i], past, xs[i], weight, silu=True)
    assert_same_bits(pool, expected)
    assert_guards_intact(pool)


def test_by_default_serving_takes_slots_in_order_and_reads_none():
    x, weight = _random(2, CHANNELS, 5), _random(CHANNELS, 4)
    pool = _random(2, CHANNELS, 3)
    out = causal_conv1d_fn(x, weight, conv_states=pool, activation=None)
    assert_same_bits(pool, _check(out, torch.zeros_like(pool), x, weight))


def test_packed_sequences_need_no_pool():
    x, weight = _random(CHANNELS, 7), _random(CHANNELS, 4)
    out = causal_conv1d_fn(x, weight, query_start_loc=torch.tensor([0, 2, 7]))
    for actual, inputs in zip(out.split([2, 5], -1), x.split([2, 5], -1), strict=True):
        _check(actual, x.new_zeros(CHANNELS, 3), inputs, weight, silu=True)


@pytest.mark.parametrize(("width", "columns"), [(2, 1), (3, 2), (2, 4), (4, 3), (4, 4), (4, 9)])
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("slots", [None, [-1, 2, -7, 0], [-1, -1, -1, -1]], ids=str)
@each_count
def test_update(channels, width, columns, tokens, slots):
    x, weight, bias = _random(4, channels, tokens), _random(channels, width), _random(channels)
    pool = guarded(_random(4, channels, columns))
    expected = pool.clone()
    indices = slots and torch.tensor(slots, dtype=torch.int32)
    out = causal_conv1d_update(x, pool, weight, bias, "silu", conv_state_indices=indices)
    for row, slot in enumerate(slots or range(4)):
        if slot < 0:
            assert_equal(out[row], 0)
        else:
            expected[slot] = _check(out[row], expected[slot], x[row], weight, bias, silu=True)
    assert_same_bits(pool, expected)
    assert_guards_intact(pool)


@each_width
@each_count
@pytest.mark.parametrize("warm", [False, True])
def test_seq_idx_keeps_sequences_apart(channels, width, warm):
    """Each run is a value and a length. A value may come back in a later row, or out of reach."""
    rows = [[(7, 1), (2, 2), (-1, 2), (7, 35)], [(7, 37), (-3, 3)], [(-1, 4), (0, 1), (1, 35)]]
    seq_idx = torch.tensor([[value for value, n in row for _ in range(n)] for row in rows])
    x, weight, bias = _random(3, channels, 40), _random(channels, width), _random(channels)
    x.mT[seq_idx < 0] = torch.nan
    initial = _random(3, channels, width - 1)
    before = initial.clone()
    out = causal_conv1d_fn(x, weight, bias, seq_idx.int(), initial if warm else None)
    assert_same_bits(initial, before)
    for b, row in enumerate(rows):
        lengths = [n for _, n in row]
        runs = zip(row, out[b].split(lengths, -1), x[b].split(lengths, -1), strict=True)
        for at, ((value, _), actual, inputs) in enumerate(runs):
            past = initial[b] if warm and at == 0 else torch.zeros_like(initial[b])
            if value < 0:
                assert_equal(actual, 0)
            else:
                _check(actual, past, inputs, weight, bias)


def test_a_seq_idx_that_returns_within_the_filter_is_reported(device):
    seq_idx = torch.tensor([[0, 1, 1, 0]])
    with reported(device, "slots"):
        causal_conv1d_fn(_random(1, CHANNELS, 4), _random(CHANNELS, 4), seq_idx=seq_idx)


@each_count
@pytest.mark.parametrize(("width", "columns"), [(2, 1), (3, 4), (4, 3), (4, 9)])
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("slots", [None, [3, -1, 0, 1]], ids=str)
def test_ring_buffers(channels, width, columns, tokens, slots):
    x, weight, lengths = _random(4, channels, tokens), _random(channels, width), [0, 2, 8, 1001]
    pool = guarded(_random(4, columns, channels).mT)
    expected = pool.clone()
    places = (torch.tensor(lengths), slots and torch.tensor(slots))
    out = causal_conv1d_update(x, pool, weight, None, "silu", *places)
    for row, (slot, length) in enumerate(zip(slots or range(4), lengths, strict=True)):
        if slot < 0:
            assert_equal(out[row], 0)
            continue
        _check(out[row], expected[slot].roll(-length, -1), x[row], weight, silu=True)
        for t in range(tokens):
            expected[slot, :, (length + t) % columns] = x[row, :, t]
    assert_same_bits(pool, expected)
    assert_guards_intact(pool)


@each_count
@pytest.mark.parametrize(("width", "columns"), [(3, 2), (4, 3), (4, 5)])
@pytest.mark.parametrize("is_ring", [False, True])
def test_a_float32_pool_acts_as_one_of_the_activations_type(channels, width, columns, is_ring):
    x, weight, pool = (
        _random(2, channels, 2),
        _random(channels, width),
        _random(3, channels, columns),
    )
    wide, places = pool.float(), (torch.tensor([4, 0]) if is_ring else None, torch.tensor([2, -1]))
    out = causal_conv1d_update(x, wide, weight, None, None, *places)
    assert_same_bits(out, causal_conv1d_update(x, pool, weight, None, None, *places))
    assert_same_bits(wide, pool.float())


def test_a_ring_in_a_bad_slot_is_reported(device):
    x, pool = _random(1, CHANNELS), _random(2, CHANNELS, 4)
    before, places = pool.clone(), (torch.tensor([5]), torch.tensor([2]))
    with reported(device, "slots"):
        causal_conv1d_update(x, pool, _random(CHANNELS, 4), None, None, *places)
    assert_same_bits(pool, before)


@pytest.mark.parametrize("lengths", [[2, 0, 9, 4], [0, 0]], ids=str)
def test_the_last_inputs_of_packed_sequences(lengths):
    x, offsets = _random(sum(lengths), 5), torch.tensor([0, *itertools.accumulate(lengths)])
    expected = [F.pad(each.T, (4, 0))[:, -4:] for each in x.split(lengths)]
    assert_same_bits(causal_conv1d_varlen_states(x, offsets, 4), torch.stack(expected))


def test_a_sequence_outside_x_has_no_last_inputs():
    states = causal_conv1d_varlen_states(_random(6, 5), torch.tensor([-1, 2, 4, 3, 7]), 2)
    assert states.isnan().all((1, 2)).tolist() == [True, False, True, True]


@each_width
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_reaches_only_its_own_window(width, value):
    x, weight = torch.ones(1, CHANNELS, 8).bfloat16(), torch.ones(CHANNELS, width)
    x[..., 2] = value
    expected = [value if 2 <= t < 2 + width else min(t + 1, width) for t in range(8)]
    assert_equal(causal_conv1d_fn(x, weight), expected)

    state = _each_channel(*[value] * 2, *[1] * (width - 1))
    assert_equal(causal_conv1d_update(x[..., 0], state, weight), width)


@pytest.mark.parametrize(("width", "columns"), [(2, 1), (3, 2), (3, 5), (4, 3), (4, 5)])
@pytest.mark.parametrize("slots", [[1, 4], [1, 1]], ids=["outside", "twice"])
def test_a_bad_slot_is_reported_and_reaches_no_other(device, width, columns, slots):
    x, pool = _random(2, CHANNELS), guarded(_random(4, CHANNELS, columns))
    before, indices = pool.clone(), torch.tensor(slots)
    with reported(device, "slots"):
        causal_conv1d_update(x, pool, _random(CHANNELS, width), conv_state_indices=indices)
    assert_same_bits(pool[[0, 2, 3]], before[[0, 2, 3]])
    assert_guards_intact(pool)


@each_width
def test_serving_reports_a_negative_slot_that_is_not_padding(device, width):
    x, weight, pool = (
        _random(*shape) for shape in ((1, 128, 2), (128, width), (2, 128, width - 1))
    )
    with reported(device, "slots"):
        causal_conv1d_fn(x, weight, conv_states=pool, cache_indices=torch.tensor([-2]))


def test_a_wide_state_is_read_from_its_end():
    state = _each_channel(1, 2, 3, 4, 5)
    out = causal_conv1d_update(_each_channel(6)[..., 0], state, torch.ones(CHANNELS, 4))
    assert out.shape == (1, CHANNELS)
    assert_equal(out, 18)
    assert_equal(state, [2, 3, 4, 5, 6])


@cpu_only
@pytest.mark.parametrize(("batch", "tokens"), [(0, 1), (2, 0)])
def test_no_tokens(batch, tokens):
    x, weight = _random(batch, CHANNELS, tokens), _random(CHANNELS, 4)
    pool = _random(2, CHANNELS, 5)
    before = pool.clone()
    assert causal_conv1d_fn(x, weight).shape == x.shape
    assert causal_conv1d_fn(x, weight, seq_idx=torch.zeros(batch, tokens).int()).shape == x.shape
    out = causal_conv1d_update(x, pool, weight, conv_state_indices=torch.arange(batch))
    assert out.shape == x.shape
    assert_same_bits(pool, before)


_SHARED_REFUSALS = [
    ({"weight": torch.ones(CHANNELS, 5)}, NotImplementedError, "width of 2 to 4, got 5"),
    ({"weight": torch.ones(128, 4)}, ValueError, "weight: expected shape"),
    ({"bias": torch.ones(CHANNELS - 1)}, ValueError, "bias: expected shape"),
    ({"x": torch.ones(2, CHANNELS, 3)}, ValueError, "x: expected"),
    ({"activation": "gelu"}, NotImplementedError, "gelu"),
]


@cpu_only
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *_SHARED_REFUSALS,
        ({"seq_idx": torch.zeros(3, 2)}, ValueError, "seq_idx: expected shape"),
        (
            {"seq_idx": torch.zeros(2, 3), "return_final_states": True},
            NotImplementedError,
            "with seq_idx: return_final_states",
        ),
        ({"cache_indices": torch.arange(2)}, NotImplementedError, "without conv_states"),
        ({"query_start_loc": torch.arange(2)}, ValueError, "x: expected 2 axes"),
        ({"initial_states": _random(1, CHANNELS, 3)}, ValueError, "initial_states: expected"),
        ({"conv_states": _random(2, CHANNELS, 5)}, ValueError, "conv_states: expected shape"),
        ({"conv_states": _random(3, CHANNELS, 3)}, ValueError, "expected 2 states"),
        (
            {"conv_states": _random(2, CHANNELS, 3), "return_final_states": True},
            NotImplementedError,
            "with conv_states: return_final_states",
        ),
    ],
)
def test_fn_refusals(changes, error, message):
    args = {"x": _random(2, CHANNELS, 3), "weight": torch.ones(CHANNELS, 4)}
    with pytest.raises(error, match=message):
        causal_conv1d_fn(**args | changes)


@cpu_only
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *_SHARED_REFUSALS,
        ({"cache_seqlens": torch.arange(3)}, ValueError, "cache_seqlens: expected shape"),
        ({"conv_state": _random(2, CHANNELS, 2)}, ValueError, "conv_state: expected shape"),
        ({"conv_state": _random(3, CHANNELS, 4)}, ValueError, "expected 2 states"),
        ({"conv_state_indices": torch.arange(1)}, ValueError, "conv_state_indices: expected"),
    ],
)
def test_update_refusals_leave_the_state_alone(changes, error, message):
    args = {"x": _random(2, CHANNELS, 3), "weight": torch.ones(CHANNELS, 4)}
    args |= {"conv_state": _random(2, CHANNELS, 4)} | changes
    before = args["conv_state"].clone()
    with pytest.raises(error, match=message):
        causal_conv1d_update(**args)
    assert_same_bits(args["conv_state"], before)
