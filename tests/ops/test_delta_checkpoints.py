"""Checkpoints and padding as engines spell them, against the plain spelling."""

import pytest
import torch

from support.compare import assert_same_bits
from support.delta_layer import check_layer, drafts_call, mixer_call, step_call
from support.reports import reported
from support.tensors import BF16, INT32_MAX, ints

pytestmark = pytest.mark.usefixtures("default_device")


def column(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)[:, None]


def assert_same_results(plain, **spelling):
    other = plain.clone().replace(**spelling)
    check_layer(plain)
    other.run_guarded()
    for name in plain.outputs + plain.updates:
        assert_same_bits(other[name], plain[name], name)


def decode(count=3, **options):
    options = {"slots": 1 + torch.arange(count), "pool": 2 * count + 2} | options
    return step_call(BF16, [1] * count, accepted=None, cu_seqlens=None, **options)


def prefill(**options):
    options = {
        "checkpoint_tokens": column([64, -1, 128]),
        "checkpoint_slots": column([4, -1, 6]),
    } | options
    return mixer_call(BF16, [70, 5, 128], pool=8, slots=ints([1, 2, 3]), **options)


@pytest.mark.parametrize("state_type", [torch.float32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(("count", "heads"), [(3, (2, 4)), (20, (8, 8))])
def test_a_steps_checkpoint_has_the_bits_of_its_own_slot(state_type, count, heads):
    own, saved = 1 + torch.arange(count), 1 + count + torch.arange(count)
    saved[1::3] = -1
    call = decode(count, heads=heads, state_type=state_type, checkpoint_slots=saved[:, None])
    without = call.clone().replace(checkpoint_slots=None).run()
    check_layer(call)
    assert_same_bits(call["out"], without["out"], "out")
    for pool in call.updates:
        assert_same_bits(call[pool][saved[saved > 0]], without[pool][own[saved > 0]], pool)


def test_a_steps_checkpoint_in_pools_with_their_own_slots():
    slots = {"conv_slots": ints([5, 0, 2]), "checkpoint_conv_slots": column([1, 7, -1])}
    check_layer(decode(checkpoint_slots=column([7, -1, 4]), **slots))


@pytest.mark.parametrize("mask_type", [torch.bool, torch.int32, torch.int64])
@pytest.mark.parametrize("stale", [1, 4, INT32_MAX, -7])
def test_a_masked_entry_may_hold_anything(mask_type, stale):
    spelling = {
        "checkpoint_slots": column([4, stale, 6]),
        "checkpoint_mask": column([1, 0, 2], mask_type),
    }
    assert_same_results(decode(checkpoint_slots=column([4, -1, 6])), **spelling)
    assert_same_results(prefill(), checkpoint_tokens=column([64, stale, 128]), **spelling)


def by_rows(rows):
    mask = column([1, 0, 1])
    return {
        "checkpoint_tokens": None,
        "checkpoint_history_rows": column(rows),
        "checkpoint_mask": mask,
    }


def test_a_checkpoint_named_by_the_first_row_of_its_history():
    assert_same_results(prefill(), **by_rows([64 - 3, 0, 75 + 128 - 3]))


@pytest.mark.parametrize("row", [-1, 75 - 4, 75 - 3, 75 + 64, 75 + 192 - 3, INT32_MAX])
def test_a_row_that_starts_no_checkpoint_of_its_sequence(device, row):
    with reported(device, "checkpoint_history_rows"):
        prefill().replace(**by_rows([61, 0, row])).run_guarded()


@pytest.mark.parametrize("saved", [[4, 1, 6], [4, 2, 6], [4, 6, 6], [4, 8, 6], [4, -2, 6]])
def test_a_steps_checkpoint_needs_a_slot_of_its_own(device, saved):
    with reported(device, "slots"):
        decode(checkpoint_slots=column(saved)).run_guarded()


@pytest.mark.parametrize("padding", [0, 5])
def test_the_padding_slot_counts_as_minus_one(padding):
    def spelt(slots):
        return slots.where(slots >= 0, padding)

    slots, saved = ints([-1, 2, -1, 3]), column([7, -1, 7, 4])
    tokens = {"checkpoint_tokens": column([64] * 4), "checkpoint_slots": saved}
    for call in (
        decode(4, slots=slots, checkpoint_slots=saved),
        decode(4, conv_slots=slots),
        mixer_call(BF16, [64] * 4, pool=8, slots=slots, **tokens),
        drafts_call(BF16, [2] * 4, pool=8, slots=slots),
    ):
        names = {"slots", "conv_slots", "checkpoint_slots"} & call.tensors.keys()
        assert_same_results(
            call, padding_slot=padding, **{name: spelt(call[name]) for name in names}
        )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: decode(padding_slot=8), "padding_slot: expected -1 to 7, got 8"),
        (lambda: decode(checkpoint_mask=column([1] * 3)), "checkpoint_slots: expected a tensor"),
        (lambda: decode(checkpoint_slots=ints([[4, 5]] * 3)), "checkpoint_slots: expected"),
        (
            lambda: decode(checkpoint_tokens=column([1] * 3), checkpoint_slots=column([4, 5, 6])),
            "checkpoints: expected neither tokens nor history_rows",
        ),
        (
            lambda: step_call(BF16, [2]).replace(checkpoint_slots=column([-1])),
            "checkpoint_slots: expected none",
        ),
        (
            lambda: drafts_call(BF16, [1]).replace(checkpoint_slots=column([-1])),
            "checkpoint_slots: expected none",
        ),
        (
            lambda: prefill().replace(**by_rows([0] * 3) | {"checkpoint_mask": None}),
            "checkpoint_mask: expected a tensor",
        ),
        (
            lambda: prefill().replace(checkpoint_history_rows=column([0] * 3)),
            "checkpoint_history_rows: expected none",
        ),
    ],
)
def test_refusals(build, message):
    assert message in build().refusal()
