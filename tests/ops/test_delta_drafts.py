"""Speculative verification that only reads its pools, and stores each token's state elsewhere."""

import dataclasses

import pytest
import torch

from support import cuda_only
from support.compare import assert_equal, assert_same_bits
from support.culprits import runs_and_names
from support.delta import HISTORY
from support.delta_layer import FORMS, NO_CONV, check_layer, drafts_call, on_rows
from support.reports import reported
from support.tensors import BF16, INT32_MAX, ints, poisoned

pytestmark = pytest.mark.usefixtures("default_device")

DRAFTS = ("draft_states", "draft_rows", "draft_conv_states")
each_state_type = pytest.mark.parametrize("state_type", [torch.float32, BF16], ids=["fp32", "bf16"])


def without_drafts(call):
    """Return a plain step on a copy of a call's tokens and pools."""
    args = {name: arg for name, arg in call.clone().args.items() if name not in DRAFTS}
    return dataclasses.replace(call, args=args, updates=("states", "conv_states"))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("width", "scalar_gate"), [(1, False), (2, False), (5, True), (8, False)])
@pytest.mark.parametrize("values_first", [False, True], ids=["kv", "vk"])
def test_drafts_have_the_bits_of_single_steps(dtype, form, width, scalar_gate, values_first):
    options = {"form": form, "scalar_gate": scalar_gate, "cu_seqlens": None}
    call = drafts_call(dtype, [width] * 3, heads=(2, 4), **options)
    if values_first:
        call = call.replace(states=call["states"].mT, draft_states=call["draft_states"].mT)
    single = without_drafts(call)
    before = call.run_guarded()
    for j in range(width):
        on_rows(single, slice(j, None, width)).run()
        for pool in single.updates:
            drafts = call[f"draft_{pool}"][call["draft_rows"], j]
            assert_same_bits(drafts, single[pool][call["slots"]], pool)
    assert_same_bits(call["out"], single["out"])
    for pool in single.updates:
        assert_same_bits(call[pool], before[pool], pool)


@each_state_type
@pytest.mark.parametrize("options", [{}, NO_CONV], ids=["conv", "no-conv"])
def test_requests_of_every_length(dtype, state_type, options):
    lengths = [3, 0, 8, 1, 5, 2, 7, 4, 6]
    check_layer(drafts_call(dtype, lengths, spare_rows=3, state_type=state_type, **options))


def test_a_bfloat16_pool_is_rounded_as_without_drafts():
    call = drafts_call(BF16, [4], state_type=BF16, slots=ints([0]), pool=4)
    wide = torch.cat((call["conv_states"], call["conv_states"]), -1)
    plain = without_drafts(call).replace(slots=ints([[0, 1, 2, 3]]), conv_states=wide).run()
    assert_same_bits(call.run()["draft_states"][call["draft_rows"]][0], plain["states"])


@cuda_only
@pytest.mark.parametrize("heads", [(8, 8), (64, 64), (16, 32)], ids=str)
@pytest.mark.parametrize(("requests", "width"), [(1, 4), (6, 3), (17, 2)])
def test_model_sizes(heads, requests, width):
    check_layer(drafts_call(BF16, [width] * requests, heads=heads, cu_seqlens=None))


@each_state_type
@pytest.mark.parametrize("windows", ["transposed", "dense", "sliding"])
def test_sglangs_layouts(state_type, windows):
    """KDA has its columns before its channels. Gated DeltaNet's windows slide, or are dense."""
    width, is_kda = 4, windows == "transposed"
    options = {"scalar_gate": not is_kda, "state_type": state_type, "cu_seqlens": None}
    plain = drafts_call(BF16, [width] * 3, heads=(2, 2 if is_kda else 4), **options)
    buffers = []

    def second_layer(*shape, dtype=BF16):
        buffers.append(poisoned(3, *shape, dtype=dtype))
        return buffers[-1][1]

    views = {
        name: second_layer(*plain[name].shape, dtype=state_type).mT
        for name in ("states", "draft_states")
    }
    for name in ("conv_states", "draft_conv_states"):
        *leading, channels, _ = plain[name].shape
        if is_kda:
            views[name] = second_layer(*leading, HISTORY, channels).mT
        elif windows == "dense" or name == "conv_states":
            views[name] = second_layer(*leading, channels, HISTORY)
        else:
            columns = second_layer(leading[0], channels, width + HISTORY - 1)
            views[name] = columns.unfold(2, HISTORY, 1).transpose(1, 2)
    for name in ("states", "conv_states"):
        views[name].copy_(plain[name])

    call = plain.clone().replace(**views).run()
    call.assert_same_bits(plain.run())
    assert all(buffer[::2].isnan().all() for buffer in buffers)


def test_a_sliding_window_may_not_run_into_the_next_channel():
    call = drafts_call(BF16, [4, 4])
    histories = call["draft_conv_states"]
    wrong = histories.as_strided(histories.shape, (histories.stride(0), 1, 5, 1))
    with pytest.raises(ValueError, match="draft_conv_states: expected elements that do not"):
        call.replace(draft_conv_states=wrong).run()


@pytest.mark.parametrize("conv_slots", [None, [2, 0, 2]], ids=str)
def test_requests_may_share_a_slot(conv_slots):
    options = {"slots": ints([1, 1, 1]), "conv_slots": conv_slots and ints(conv_slots)}
    check_layer(drafts_call(BF16, [2, 3, 3], **options))


@pytest.mark.parametrize("row", [0, 1, -1, -7, INT32_MAX])
def test_padding_and_empty_requests_may_have_any_row(row):
    requests = {"slots": ints([-1, 2, -1, 0]), "draft_rows": ints([row, 1, row, row])}
    call = drafts_call(BF16, [2, 2, 2, 0], **requests)
    check_layer(call)
    assert_equal(call["out"][[0, 1, 4, 5]], 0, "padding")
    assert all(call[name][[0, 2, 3, 4]].isnan().all() for name in call.updates)


def test_a_row_of_minus_one_stores_nothing():
    check_layer(drafts_call(BF16, [2, 2, 2], draft_rows=ints([-1, 1, -1])))


@pytest.mark.parametrize("row", [-2, 4, INT32_MAX])
def test_a_bad_row_costs_its_own_drafts_alone(row):
    call = drafts_call(BF16, [3, 3, 3])
    call["draft_rows"][1] = -1
    expected = call.clone().run()
    call["draft_rows"][1] = row
    if runs_and_names(call, "draft_rows", 1):
        for name in call.outputs + call.updates:
            assert_same_bits(call[name], expected[name], name)


@pytest.mark.parametrize(("count", "pair"), [(2, (0, 1)), (150, (3, 140))])
def test_two_requests_in_one_row(device, count, pair):
    call = drafts_call(BF16, [1] * count)
    call["draft_rows"][pair[0]] = call["draft_rows"][pair[1]]
    with reported(device, "draft_rows"):
        call.run_guarded()


def test_a_request_with_too_many_tokens(device):
    call = drafts_call(BF16, [2, 4, 3], width=3)
    with reported(device, "cu_seqlens"):
        call.run_guarded()
    assert all(call[name][call["draft_rows"][1]].isnan().all() for name in call.updates)


@pytest.mark.heavy
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_call_writes_one_layer_of_the_drafts():
    eager = drafts_call(BF16, [3, 3], cu_seqlens=None)
    eager = eager.replace(states=eager["states"].mT, draft_states=eager["draft_states"].mT)
    call = eager.clone()
    states = torch.stack([call["draft_states"].mT] * 2)
    histories = torch.stack([call["draft_conv_states"].mT] * 2)

    def verify(states, histories):
        call.replace(draft_states=states[1].mT, draft_conv_states=histories[1].mT).run()

    torch.compile(verify, fullgraph=True, backend="aot_eager")(states, histories)
    written = call.replace(draft_states=states[1].mT, draft_conv_states=histories[1].mT)
    written.assert_same_bits(eager.run())
    assert states[0].isnan().all()
    assert histories[0].isnan().all()
