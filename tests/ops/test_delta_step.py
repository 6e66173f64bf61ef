"""Decode and speculative verification. See also test_delta_layer.py."""

import math

import pytest
import torch

from support import cuda_only
from support.compare import assert_same_bits
from support.delta_layer import FORMS, INPUTS, NO_CONV, check_layer, on_rows, step_call
from support.tensors import guarded, ints, pitched

pytestmark = pytest.mark.usefixtures("default_device")

BF16 = torch.bfloat16


def decode_call(dtype, requests, **options):
    """Return a plain decode: one token and one slot a request, without offsets or counts."""
    call = step_call(dtype, [1] * requests, cu_seqlens=None, accepted=None, **options)
    return call.replace(slots=call["slots"][:, 0])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("heads", [(2, 2), (2, 8)], ids=str)
def test_decode(dtype, form, heads):
    check_layer(decode_call(dtype, 3, form=form, heads=heads))


@pytest.mark.parametrize("state_type", [torch.float32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("values_first", [False, True], ids=["kv", "vk"])
def test_decode_state_layouts(state_type, values_first):
    call = decode_call(BF16, 3, state_type=state_type)
    if values_first:
        call = call.replace(states=guarded(call["states"].mT.contiguous().mT))
    check_layer(call)


@cuda_only
@pytest.mark.parametrize("heads", [(8, 8), (64, 64), (16, 64)], ids=str)
@pytest.mark.parametrize(("requests", "width"), [(1, 1), (32, 1), (8, 4)])
def test_model_sizes(heads, requests, width):
    check_layer(step_call(BF16, [width] * requests, heads=heads, cu_seqlens=None))


@cuda_only
@pytest.mark.parametrize("state_type", [torch.float32, BF16], ids=["fp32", "bf16"])
@pytest.mark.parametrize("layout", ["kv", "vk", "padded"])
def test_batches_of_many_waves(state_type, layout):
    """These prefetch a state whole, unless its rows have gaps."""
    call = decode_call(BF16, 17, heads=(64, 64), state_type=state_type)
    layouts = {
        "kv": guarded,
        "vk": lambda s: guarded(s.mT.contiguous().mT),
        "padded": lambda s: pitched(s, 8),
    }
    check_layer(call.replace(states=layouts[layout](call["states"])))


@pytest.mark.parametrize("width", range(1, 9))
def test_every_width_and_accepted_count(width):
    accepted = torch.arange(width) + 1
    check_layer(step_call(BF16, [width] * width, accepted=accepted, cu_seqlens=None))


def test_without_counts_one_token_was_accepted():
    check_layer(step_call(BF16, [3, 3], accepted=None))


def test_requests_of_every_length(dtype):
    check_layer(step_call(dtype, [3, 0, 8, 1, 5, 2, 7, 4, 6], spare_rows=3))


def test_the_slot_that_a_request_resumes_from_decides_whether_it_is_padding():
    slots = ints([[0, -1, 1], [-1, 2, 3], [4, 5, -1]])
    requests = {"slots": slots, "conv_slots": ints([0, 1, 2]), "accepted": ints([2, 2, 1])}
    check_layer(step_call(BF16, [3, 3, 3], **requests))


@pytest.mark.parametrize("options", [{}, NO_CONV], ids=["conv", "no-conv"])
def test_a_first_slot_of_minus_one_is_padding_only_with_a_convolution(options):
    requests = {"slots": ints([[-1, 0], [1, 2]]), "accepted": ints([2, 2])}
    check_layer(step_call(BF16, [2, 2], **requests, **options))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("width", "scalar_gate"), [(2, False), (5, True), (8, False)])
@pytest.mark.parametrize("values_first", [False, True], ids=["kv", "vk"])
def test_verify_gives_the_bits_of_single_steps(dtype, form, width, scalar_gate, values_first):
    options = {"form": form, "scalar_gate": scalar_gate, "cu_seqlens": None, "accepted": None}
    verify = step_call(dtype, [width] * 3, heads=(2, 4), **options)
    if values_first:
        verify = verify.replace(states=verify["states"].mT)
    slots = verify["slots"]
    single = verify.clone().replace(slots=slots[:, 0])
    verify.run()
    for j in range(width):
        on_rows(single, slice(j, None, width)).run()
        assert_same_bits(verify["states"][slots[:, j]], single["states"][slots[:, 0]], "states")
        history = verify["conv_states"][slots[:, 0], :, j : j + 3]
        assert_same_bits(history, single["conv_states"][slots[:, 0], :, :3], "conv_states")
    assert_same_bits(verify["out"], single["out"])


@pytest.mark.parametrize("accepted", [1, 2, 3, 4])
def test_rejected_drafts_leave_no_trace(accepted):
    """Two steps of four tokens equal one step on those that were kept."""
    straight = step_call(BF16, [accepted + 4], width=8, accepted=None)
    drafted = straight.clone().replace(slots=straight["slots"][:, :4], cu_seqlens=None)
    first = on_rows(drafted, torch.arange(4))
    for name in INPUTS:
        first[name][accepted:] = math.nan
    first.run()
    second = on_rows(drafted, slice(accepted, None), accepted=ints([accepted])).run()
    assert_same_bits(second["out"], straight.run()["out"][accepted:])


def test_padding_may_have_any_accepted_count():
    requests = {"slots": ints([[1, 2], [-1, -1], [3, 4]]), "accepted": ints([1, 0, 7])}
    check_layer(step_call(BF16, [2, 2, 0], **requests))
