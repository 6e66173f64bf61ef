"""select_append against float64, however its tokens are divided over calls."""

import pytest
import torch

import onepass
from support import cuda_only_cases
from support.compare import assert_same_bits
from support.culprits import runs_and_names
from support.reports import reported
from support.select_cache import KEY_SIZE, Writer
from support.tensors import INT32_MAX, assert_guards_intact, guarded, ints, pitched, poisoned

pytestmark = pytest.mark.usefixtures("default_device")

BF16 = torch.bfloat16
both_caches = pytest.mark.parametrize("codes", [False, True], ids=["16-bit", "fp8"])


@both_caches
@pytest.mark.parametrize("pool_size", [1, 2, 3, 4, 16, 128])
def test_prompts_with_left_padding(dtype, codes, pool_size):
    lengths = [3 * pool_size + 1, pool_size, pool_size - 1, 2 * pool_size]
    writer = Writer(dtype, lengths, pool_size=pool_size, codes=codes)
    writer.append(lengths, max(lengths))
    writer.check(lengths)


@pytest.mark.parametrize(
    "stages",
    [(), ("gates",), ("position_bias",), ("norm_weight",), ("gates", "norm_weight", "norm_bias")],
    ids="+".join,
)
@pytest.mark.parametrize("weight_type", [BF16, torch.float32], ids=["bf16", "fp32"])
def test_each_stage_is_optional(stages, weight_type):
    writer = Writer(BF16, [21, 21], stages=stages, weight_type=weight_type)
    writer.append([10, 7], 10)
    writer.append([21, 21], [11, 14])
    writer.check([21, 21])


@pytest.mark.parametrize("options", [{"ue8m0": True}, {"amax_floor": 100.0}])
def test_the_options_for_quantising(options):
    writer = Writer(BF16, [20], codes=True, **options)
    writer.append([20], 20)
    writer.check([20])


def test_gates_far_apart_do_not_overflow():
    writer = Writer(BF16, [16], stages=("gates",))
    writer.gates.copy_(torch.randint(-2, 3, writer.gates.shape) * 1024)
    writer.append([16], 16)
    writer.check([16])


@both_caches
@pytest.mark.parametrize(("pool_size", "page_size"), [(1, 16), (4, None), (4, 1), (16, 3)])
def test_any_division_over_calls_gives_the_same_bits(codes, pool_size, page_size):
    totals = [70, 33, 100, 5]
    writer = Writer(BF16, totals, pool_size=pool_size, codes=codes, page_size=page_size)
    lengths, sizes = ints([0] * 4), ints([0, 1, 1, 2, 3, 5, 17, 40])
    while lengths.tolist() != totals:
        counts = sizes[torch.randint(len(sizes), (4,))].minimum(ints(totals) - lengths)
        lengths += counts
        writer.append(lengths.tolist(), counts.tolist(), margins=(1, 2))
    writer.check(totals)


@both_caches
@cuda_only_cases("batch", [5], [300])
def test_decode_steps(codes, batch):
    lengths = torch.arange(batch) % 7
    totals = (lengths + 9).tolist()
    writer = Writer(BF16, totals, codes=codes, page_size=2, slots=None)
    writer.args["recent"] = guarded(writer.args["recent"][:batch])
    writer.append(lengths.tolist(), 6)
    for step in range(1, 10):
        writer.append((lengths + step).tolist(), 1)
    writer.check(totals)


@cuda_only_cases("pool_size", [], [1, 4, 128])
def test_long_prompts_after_an_unfinished_pool(pool_size):
    """The call must read the tokens that `recent` holds before it replaces them."""
    totals = [70_000, 5001, 900]
    writer = Writer(BF16, totals, pool_size=pool_size, codes=True, page_size=64)
    writer.append([127, 3, 2], 127)
    writer.append([69_999, 4999, 899], [69_872, 4996, 897])
    writer.append(totals, [1, 2, 1])
    writer.check(totals)


@pytest.mark.parametrize("pool_size", [2, 4, 16])
def test_rejected_drafts_are_taken_back(pool_size):
    drafts, total = 3, 64
    writer = Writer(BF16, [total] * 3, pool_size=pool_size, take_back=drafts, codes=True)
    lengths = torch.zeros(3, dtype=torch.int64)
    for _ in range((total - drafts - 1) // (drafts + 1)):
        writer.append((lengths + drafts + 1).tolist(), drafts + 1)
        lengths += torch.randint(1, drafts + 2, (3,))
        for request, length in enumerate(lengths.tolist()):  # Other tokens follow the kept ones.
            writer.keys[request, length:].normal_()
            writer.gates[request, length:].normal_()
    writer.append([total] * 3, (total - lengths).tolist())
    writer.check([total] * 3)


def test_keys_and_gates_may_be_slices_of_a_projection():
    writer = Writer(BF16, [19, 19], codes=True, page_size=2)
    writer.args |= {name: pitched(writer.args[name], 16) for name in ("cache", "recent")}
    scales = writer.args["cache_scales"]
    writer.args["cache_scales"] = guarded(scales, (1, len(scales)))
    for length, tokens in ((9, 9), (19, 10)):
        call = writer.call([length] * 2, tokens)
        projection = pitched(torch.cat((call["keys"], call["gates"]), -1), 32)
        call.replace(keys=projection[..., :KEY_SIZE], gates=projection[..., KEY_SIZE:]).run()
    writer.check([19, 19])


def test_deep_gemms_packed_cache():
    writer = Writer(BF16, [50, 21], codes=True, page_size=4)
    packed = poisoned(len(writer.args["cache"]), 4, 1, 132, dtype=torch.uint8).fill_(255)
    writer.args["cache"], writer.args["cache_scales"] = onepass.split_select_cache(packed)
    writer.call([50, 21], 50).run()
    assert_guards_intact(packed)
    writer.check([50, 21])


@pytest.mark.parametrize("page_size", [None, 2])
@pytest.mark.parametrize(
    ("argument", "value"),
    [
        *(("seq_lens", length) for length in (28, -1, 2**32 + 8, -(2**63))),
        *(("slots", slot) for slot in (-2, 5, 2**32 + 1, INT32_MAX)),
    ],
)
def test_a_bad_length_or_slot_is_reported_and_stores_nothing(page_size, argument, value):
    """The cache has room for 6 pools, and so for a tail after them."""
    writer = Writer(BF16, [27] * 3, codes=True, capacity=6, page_size=page_size)
    writer.args["slots"] = ints([0, 1, 2], torch.int64)
    call = writer.call([27] * 3, 27)
    before = call.clone()
    call[argument][1] = value
    if runs_and_names(call, argument, 1):
        writer.check([27, 0, 27])
        assert_same_bits(call["recent"][1], before["recent"][1])


@both_caches
@pytest.mark.parametrize("page", [-1, 13, 2**32, -(2**63)])
def test_a_bad_page_is_reported_and_the_other_keys_are_stored(codes, page):
    writer = Writer(BF16, [48], codes=codes, page_size=2, pages=13)
    writer.args["page_table"] = writer.args["page_table"].long()
    writer.args["page_table"][0, 3] = page
    if runs_and_names(writer.call([48], 48), "page_table", 0, 3):
        writer.check([48])


@pytest.mark.parametrize(
    ("starts", "element", "lengths"),
    [([-5, 20, 40], 0, [0, 20]), ([0, 20, INT32_MAX], 2, [20, 0]), ([0, 20, 19], 2, [20, 0])],
)
def test_a_bad_offset_is_reported_and_its_request_stores_nothing(starts, element, lengths):
    writer = Writer(BF16, [20, 20], page_size=2)
    call = writer.call([20, 20], [20, 20]).replace(cu_seqlens=ints(starts))
    if runs_and_names(call, "cu_seqlens", element):
        writer.check(lengths)


@cuda_only_cases("case", [(2, 1)], [(300, 1), (3, 40_000)])
def test_a_slot_that_two_requests_have_is_reported(device, case):
    batch, slot = case
    call = Writer(BF16, [2] * batch).call([2] * batch, 2)
    slots = torch.arange(batch) + 2
    slots[0] = slots[-1] = slot
    recent = poisoned(batch + slot + 2, 3, 2, KEY_SIZE, dtype=BF16)
    with reported(device, "slots.* a slot that"):
        call.replace(slots=slots, recent=recent).run_guarded()


def test_values_that_are_never_used_may_be_anything():
    """Three kinds of padding follow a request that stores only its third pool."""
    writer = Writer(BF16, [15, 0, 0, 0], page_size=1)
    writer.append([9, 0, 0, 0], 9)
    call = writer.call([15, 0, 0, 0], [6, 0, 2, 2]).map(guarded)
    call["seq_lens"][1:3] = -9
    call["slots"][1:] = ints([99, -1, int(call["slots"][0])])
    call["page_table"][0, :2] = call["page_table"][0, 3:] = call["page_table"][1:] = -1
    writer.args["cache"] = call.run()["cache"]
    writer.check([15, 0, 0, 0])
