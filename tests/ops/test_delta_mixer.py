"""Prefill: lengths, checkpoints, reproducible bits and accuracy. See also test_delta_layer.py."""

import contextlib
import itertools

import pytest
import torch
import torch.nn.functional as F

import onepass
from onepass._native import HOPPER, compute_capability
from support import cuda_only
from support.compare import assert_same_bits
from support.delta_layer import (
    FORMS,
    HEAD_ERROR,
    INPUTS,
    NO_CONV,
    NO_NORM,
    check_layer,
    exact_layer,
    mixer_call,
    on_rows,
    relative_error,
)
from support.tensors import guarded, ints, pitched, poisoned

pytestmark = pytest.mark.usefixtures("default_device")

BF16 = torch.bfloat16
MIXED = [0, 1, 130, 2, 3, 64, 17, 0, 65]
RAGGED = [1300, 547, 0, 2048, 1, 963, 271, 1570]


def alone(call, n):
    """Return a call for one of a call's sequences, on views of its tensors."""
    start, end = call["cu_seqlens"][n : n + 2].tolist()
    sequence = {name: call[name][n : n + 1] for name in ("slots", "has_history")}
    return on_rows(call, slice(start, end), cu_seqlens=ints([0, end - start]), **sequence)


def prefill(call, start, end, **changes):
    """Run some tokens of a call's only sequence."""
    return on_rows(call, slice(start, end), cu_seqlens=ints([0, end - start]), **changes).run()


@pytest.mark.parametrize("length", [0, 1, 2, 3, 4, 15, 16, 17, 33, 63, 64, 65, 127, 128, 129])
def test_lengths_warm_and_cold(length):
    check_layer(mixer_call(BF16, [length, length]))


@pytest.mark.parametrize(
    "lengths",
    [MIXED, [1] * 70, [1, 2] * 5 + [600] + [3] * 10, [0] * 70 + [5] + [0] * 70],
    ids=["mixed", "decode", "skewed", "mostly-empty"],
)
def test_length_distributions(lengths):
    check_layer(mixer_call(BF16, lengths, heads=(1, 1), spare_rows=70))


def test_long_padding_is_zero():
    check_layer(mixer_call(BF16, [3, 200, 5], slots=ints([0, -1, 1])))


def test_only_flags_above_zero_read_the_pools():
    check_layer(mixer_call(BF16, [3, 1, 2, 9], has_history=ints([2**32, 0, -1, 256], torch.int64)))


@pytest.mark.parametrize("warm", [False, True], ids=["cold", "warm"])
def test_empty_sequence_keeps_its_state(warm):
    call = mixer_call(BF16, [0, 3], has_history=torch.tensor([warm, True]))
    for name in call.updates:
        call[name].normal_()
    check_layer(call)


# Checkpoints.


def with_checkpoints(lengths, counts, **options):
    """Return a call whose sequences take the first slots, and whose checkpoints take the next."""
    counts = ints(counts)
    slots = torch.arange(len(lengths) + counts.numel())
    arguments = {
        "slots": slots[: len(lengths)],
        "checkpoint_tokens": counts,
        "checkpoint_slots": slots[len(lengths) :].view_as(counts),
    }
    return mixer_call(BF16, lengths, pool=len(slots), **arguments | options)


@pytest.mark.parametrize("state_type", [torch.float32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("values_first", [False, True], ids=["kv", "vk"])
def test_checkpoints_in_any_order_repeated_and_at_the_end(state_type, values_first):
    call = with_checkpoints([150, 128], [[128, 64, 64], [64, -1, 128]], state_type=state_type)
    if values_first:
        call = call.replace(states=guarded(call["states"].mT.contiguous().mT))
    check_layer(call)


def test_checkpoints_without_a_convolution():
    check_layer(with_checkpoints([70, 130], [[64], [128]], **NO_CONV))


def test_unused_checkpoint_entries_store_nothing():
    call = with_checkpoints([100, 63, 0], [[0, -1, 65], [0, 0, 64], [0, 64, 5]])
    call["checkpoint_slots"][:2, 2] = -1
    check_layer(call)


def test_padding_stores_no_checkpoint():
    check_layer(with_checkpoints([70, 70], [[64], [64]], slots=ints([0, -1])))


def test_a_checkpoint_may_go_to_one_pool_alone():
    slots = {
        "checkpoint_slots": ints([[1, -1, 2, 4]]),
        "checkpoint_conv_slots": ints([[7, 3, -1, 6]], torch.int64),
        "conv_states": poisoned(8, 4 * 128, 5, dtype=BF16),
    }
    check_layer(with_checkpoints([140], [[64, 64, 128, 128]], **slots))


def test_resuming_from_a_checkpoint_gives_the_same_bits():
    whole = with_checkpoints([200], [[128]]).run()
    resumed = whole.clone().replace(checkpoint_tokens=None, checkpoint_slots=None)
    resumed["out"][128:] = 0
    prefill(resumed, 128, 200, slots=ints([1]))
    assert_same_bits(resumed["out"], whole["out"])
    for name in whole.updates:
        assert_same_bits(resumed[name][1], whole[name][0], name)


# Reproducible bits.


@pytest.mark.parametrize("form", FORMS)
def test_bits_do_not_depend_on_batch_mates(form):
    together = mixer_call(BF16, MIXED, form=form, heads=(2, 4))
    apart = together.clone()
    for n in range(len(MIXED)):
        alone(apart, n).run()
    apart.assert_same_bits(together.run())


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("scalar_gate", [False, True], ids=["kda", "gdn"])
def test_bits_do_not_depend_on_cuts_at_multiples_of_64(dtype, form, scalar_gate):
    whole = mixer_call(dtype, [386], form=form, scalar_gate=scalar_gate, has_history=ints([0]))
    pieces = whole.clone()
    for start, end in itertools.pairwise([0, 64, 256, 384, 386]):
        prefill(pieces, start, end, has_history=ints([start]))
    pieces.assert_same_bits(whole.run())


def prepared_apart(call, normalize):
    """Return the call's results with kda_prepare in place of its first stages."""
    parts = call.clone()
    x = torch.cat([parts[name] for name in "qkv"], 1).flatten(1)
    names = ("conv_weight", "conv_states", "cu_seqlens", "slots", "has_history")
    options = {"bias": parts["conv_bias"], "qk_heads": 2, "normalize_qk": normalize}
    q, k, v = onepass.kda_prepare(x, *(parts[name] for name in names), **options)
    parts.replace(q=q, k=k, v=v, normalize_qk=not normalize, **NO_CONV).run()
    return parts


def test_convolution_has_the_bits_of_kda_prepare(dtype):
    fused = mixer_call(dtype, MIXED, heads=(2, 4))
    prepared_apart(fused, normalize=False).assert_same_bits(fused.run())


def test_norm_agrees_with_kda_prepare(dtype):
    """The mixer does not round the normalised q and k, so the two differ by that rounding."""
    fused = mixer_call(dtype, MIXED, heads=(2, 4))
    parts = prepared_apart(fused, normalize=True)
    error = relative_error(fused.run()["out"], parts["out"].double()).item()
    assert error <= 6e-3


# On an H100, these head counts get each shape of cluster, and then more clusters than run at once.
CLUSTER_HEADS = [3, 16, 18, 22, 30, 64, 70]


@cuda_only
@pytest.mark.heavy
@pytest.mark.parametrize("heads", CLUSTER_HEADS)
@pytest.mark.parametrize("state_type", [torch.float32, BF16], ids=["fp32", "bf16"])
def test_one_long_sequence(heads, state_type):
    options = {"heads": (heads, heads), "state_type": state_type}
    check_layer(with_checkpoints([3300], [[64, 3072, 3136, 3264]], **options))


@cuda_only
@pytest.mark.heavy
def test_long_ragged_sequences():
    slots = ints([3, 2, 1, 0, 7, -1, 5, 4])
    options = {"form": "softplus", "scalar_gate": True, "slots": slots, "spare_rows": 100}
    check_layer(mixer_call(BF16, RAGGED, heads=(16, 64), **options))


@cuda_only
@pytest.mark.parametrize("heads", CLUSTER_HEADS)
def test_more_sequences_than_clusters(heads):
    check_layer(mixer_call(BF16, [3, 0, 70, 1, 130] * 10, heads=(1, heads), spare_rows=5))


POOL_LAYOUTS = {
    "keys-last": lambda states: states.mT.contiguous().mT,
    "padded-rows": lambda states: F.pad(states, (4, 8))[..., 4:-8],
    "padded-keys-last": lambda states: F.pad(states.mT, (0, 4, 0, 3))[..., :-3, :-4].mT,
    "heads-first": lambda states: states.transpose(0, 1).contiguous().transpose(0, 1),
}


@cuda_only
@pytest.mark.parametrize("heads", [16, 30])
@pytest.mark.parametrize("layout", POOL_LAYOUTS)
def test_bits_do_not_depend_on_the_pools_layout(layout, heads):
    lengths = [3, 0, 70, 1, 1, 130, 33] * 5
    call = mixer_call(BF16, lengths, heads=(1, heads), has_history=torch.rand(len(lengths)) < 0.6)
    call["states"].normal_()
    call["conv_states"].normal_()
    other = call.clone().replace(states=POOL_LAYOUTS[layout](call["states"]))
    other.run().assert_same_bits(call.run())


@cuda_only
@pytest.mark.parametrize("heads", [8, 16, 18, 22])
def test_two_long_sequences_in_one_wide_cluster(dtype, heads):
    check_layer(mixer_call(dtype, [3, 900, 0, 1, 560], heads=(1, heads)))


@cuda_only
@pytest.mark.heavy
@pytest.mark.parametrize("state_type", [torch.float32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    ("lengths", "heads"),
    [(RAGGED, 64), ([1, 40, 2000, 1, 0, 70, 1500, 3], 16), ([5, 1000, 33, 1], 22)],
    ids=["narrow", "two-long", "one-long"],
)
def test_bits_do_not_depend_on_long_batch_mates(state_type, lengths, heads):
    together = mixer_call(BF16, lengths, heads=(heads, heads), state_type=state_type)
    apart = together.clone()
    for n in range(len(lengths)):
        alone(apart, n).run()
    apart.assert_same_bits(together.run())


@cuda_only
@pytest.mark.parametrize("places", [[0], [1099], [3, 600, 1025]], ids=["first", "last", "spread"])
def test_a_few_sequences_in_a_long_table(places):
    lengths, slots = [0] * 1100, [-1] * 1100
    for slot, place in enumerate(places):
        lengths[place], slots[place] = 700 >> 3 * slot, slot
    lengths[500] = 900  # Padding that has tokens.
    check_layer(mixer_call(BF16, lengths, heads=(1, 8), slots=ints(slots), pool=len(places)))


@cuda_only
@pytest.mark.parametrize("heads", CLUSTER_HEADS[:-1])
def test_bits_do_not_depend_on_the_head_count(heads):
    whole = mixer_call(BF16, [1000, 45, 700], heads=(70, 70), **NO_CONV)
    names = ("q", "k", "v", "gate", "beta", "z", "out", "states")
    first = whole.clone().replace(
        a_log=whole["a_log"][:heads], dt_bias=whole["dt_bias"][: heads * 128]
    )
    first = first.replace(**{name: first[name][:, :heads] for name in names}).run()
    whole.run()
    for name in ("out", "states"):
        assert_same_bits(first[name], whole[name][:, :heads], name)


@contextlib.contextmanager
def multiprocessors(count):
    before = onepass.gpu_limits()
    onepass.set_gpu_limits(multiprocessors=count)
    try:
        yield
    finally:
        onepass.set_gpu_limits(*before)


@cuda_only
@pytest.mark.heavy
@pytest.mark.portable
@pytest.mark.parametrize(
    ("state_type", "overshoots"), [(torch.float32, False), (BF16, True)], ids=["usual", "unusual"]
)
def test_bits_do_not_depend_on_where_passes_end(dtype, state_type, overshoots):
    """The limit moves the cuts in the heads and in the chunks, and changes the kernels."""
    lengths, heads = [2100, 0, 3333, 70], 40
    saves = {
        "slots": torch.arange(4),
        "checkpoint_tokens": ints([[2048], [-1], [3328], [64]]),
        "checkpoint_slots": torch.arange(4, 8)[:, None],
    }
    options = {"heads": (4, heads), "state_type": state_type, "pool": 8} | saves
    call = mixer_call(dtype, lengths, activate_beta=not overshoots, **options)
    if overshoots:
        call["beta"].uniform_(0, 1)[::100] = 1.9
    expected = call.clone().run()
    for count in (3, 32, 64):
        with multiprocessors(count):
            call.clone().run().assert_same_bits(expected)
    check_layer(call)


# Long sequences run a form of each stage that is specialised for the layer's options.
LONG_OPTIONS = {
    "softplus": {"form": "softplus"},
    "activated": {"form": "activated"},
    "scalar": {"scalar_gate": True},
    "scalar-softplus": {"scalar_gate": True, "form": "softplus"},
    "silu": {"gate_activation": "silu"},
    "sigmoid": {"gate_activation": "sigmoid"},
    "no-conv": NO_CONV,
    "no-norm": NO_NORM,
}


@pytest.mark.parametrize("name", LONG_OPTIONS)
@pytest.mark.parametrize("wide_gate", [False, True], ids=["gate16", "gate32"])
def test_options_on_a_long_sequence(dtype, name, wide_gate):
    call = mixer_call(dtype, [420], heads=(1, 2), **LONG_OPTIONS[name])
    check_layer(call.replace(gate=call["gate"].float()) if wide_gate else call)


@pytest.mark.parametrize("name", [*INPUTS, "out"])
def test_alignment_does_not_change_a_long_sequences_bits(name):
    call = mixer_call(BF16, [420], heads=(2, 2))
    moved = call.clone().replace(**{name: pitched(call[name], 3, 1)})
    moved.run_guarded()
    moved.assert_same_bits(call.run())


@cuda_only
@pytest.mark.heavy
@pytest.mark.parametrize("lengths", [[8192], RAGGED, [16384]], ids=["8k", "ragged", "16k"])
@pytest.mark.parametrize(("heads", "most_bytes"), [(64, 0), (16, 16 << 20)])
def test_the_workspace_does_not_grow_with_the_tokens(lengths, heads, most_bytes):
    if compute_capability() != HOPPER:
        most_bytes = 192 << 20
    assert mixer_call(BF16, lengths, heads=(heads, heads)).peak_bytes() <= most_bytes


# Accuracy, against float64 with nothing rounded.


def plain_call(tokens, heads, dt_bias):
    """Return a call without the convolution and the output norm, from an N(0, 1) state."""
    options = {"dt_bias": dt_bias + torch.randn(heads * 128), "slots": ints([0]), "pool": 1}
    call = mixer_call(BF16, [tokens], heads=(heads, heads), **options, **NO_CONV, **NO_NORM)
    call["states"].normal_()
    return call


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("dt_bias", "parallel_keys", "fla_output", "fla_state"),
    [(-4, False, 4.9e-3, 4.2e-3), (-10, False, 5.2e-3, 4.6e-3), (-10, True, 7.2e-3, 9.3e-3)],
    ids=["weak-decay", "weaker-decay", "parallel-keys"],
)
def test_error_is_within_a_quarter_of_flas(device, dt_bias, parallel_keys, fla_output, fla_state):
    """The figures are those of flash-linear-attention 0.5.2, with 64 heads on an H100."""
    call = plain_call(2048, 64 if device == "cuda" else 4, dt_bias)
    if parallel_keys:
        call["k"][1:] = call["k"][0] + 0.05 * call["k"][1:].float()
        call["beta"].add_(3)
    exact = exact_layer(call)
    call.run()
    output = relative_error(call["out"], exact.o).item()
    state = relative_error(call["states"][0], exact.states[0]).item()
    assert max(output / fla_output, state / fla_state) <= 1.25, f"{output=:.2e}, {state=:.2e}"


@cuda_only
@pytest.mark.heavy
def test_error_does_not_grow_out_to_128k_tokens():
    call = plain_call(2**17, 2, dt_bias=-10)
    exact = exact_layer(call)
    spans = (x.view(32, -1) for x in (call.run()["out"], exact.o))
    _, settled, *later = relative_error(*spans, dim=1).tolist()
    assert all(error <= 1.1 * settled for error in later), (settled, later)
    assert max(settled, relative_error(call["states"][0], exact.states[0]).item()) <= HEAD_ERROR


# https://github.com/vllm-project/FlashKDA/pull/10
@pytest.mark.heavy
def test_repeated_keys_replace_each_others_values(device):
    call = plain_call(16384, 1, dt_bias=0).replace(has_history=ints([0]))
    call["q"][:] = call["k"][:] = torch.randn(128)
    call["v"][:] = torch.randn(16, 1, 128).repeat(1024, 1, 1)
    for name, value in {"gate": -12, "beta": 8, "a_log": 0, "dt_bias": 0}.items():
        call[name].fill_(value)
    error = relative_error(call.run()["out"], call["v"].double() / 128**0.5, dim=-1)
    # A chunk sums up to 32 differences of values, which on tensor cores are each rounded.
    assert error.max().item() < (0.1 if device == "cuda" else 0.01)
    assert call["states"].isfinite().all()
