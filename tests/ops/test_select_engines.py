"""The indexer's operations on the layouts of SGLang and vLLM, against those on the plain ones."""

import pytest
import torch
import torch.nn.functional as F

from support.compare import FLOAT32_ERROR, assert_rounded, assert_same_bits
from support.reports import reported
from support.select_cache import KEY_SIZE, Writer, requests_of, rotated
from support.select_keys import check_select, check_select_by_score, select_call
from support.tensors import BF16, guarded, ints

pytestmark = pytest.mark.usefixtures("default_device")

LENGTHS = [37, 9, 70]
PAGE_SIZE = 8


def test_the_references_rotation_is_sylvesters():
    signs = torch.ones(1, 1, dtype=torch.float64)
    while len(signs) < KEY_SIZE:
        signs = torch.cat((torch.cat((signs, signs), 1), torch.cat((signs, -signs), 1)))
    x = torch.randn(5, KEY_SIZE).to(BF16)
    assert_rounded(rotated(x), x.double() @ signs / KEY_SIZE**0.5, FLOAT32_ERROR, "rotated")


@pytest.mark.parametrize("ue8m0", [False, True])
@pytest.mark.parametrize("pool_size", [1, 4])
def test_keys_are_rotated_before_they_are_quantised(dtype, ue8m0, pool_size):
    writer = Writer(dtype, LENGTHS, pool_size=pool_size, codes=True, hadamard=True, ue8m0=ue8m0)
    writer.append([6, 0, 33], [6, 0, 33])
    writer.append(LENGTHS, [31, 9, 37])
    writer.check(LENGTHS)


@pytest.mark.parametrize("types", ["bf16-fp8", "fp16-fp8"])
@pytest.mark.parametrize(
    ("heads", "tokens"), [(32, 1), (3, 2), (128, [5, 0, 20]), (32, [30, 9, 70])]
)
def test_queries_are_rotated_before_they_are_quantised(types, heads, tokens):
    call = select_call(types, LENGTHS, tokens, heads=heads, exact=False, hadamard=True)
    by_hand = call.clone().replace(q=rotated(call["q"]), hadamard=False).run()
    check_select_by_score(call)
    assert_same_bits(call["indices"], by_hand["indices"], "indices")


def in_smaller_pages(call, size):
    """Return the arguments that name the same keys in pages of ``size``."""
    parts = PAGE_SIZE // size
    table = (call["page_table"][..., None] * parts + torch.arange(parts)).flatten(1)
    return {"page_table": table, "table_page_size": size}


@pytest.mark.parametrize("size", [1, 2, PAGE_SIZE])
def test_a_table_of_smaller_pages(size):
    call = select_call("fp8", LENGTHS, 3, page_size=PAGE_SIZE)
    other = call.clone().replace(**in_smaller_pages(call, size)).run()
    check_select(call)
    assert_same_bits(other["indices"], call["indices"], "indices")

    writer = Writer(BF16, LENGTHS, codes=True, page_size=PAGE_SIZE)
    call = writer.call(LENGTHS, LENGTHS)
    call.replace(**in_smaller_pages(call, size)).run_guarded()
    writer.check(LENGTHS)


def test_a_small_page_past_the_cache(device):
    call = select_call("fp8", [40], page_size=PAGE_SIZE)
    call = call.replace(**in_smaller_pages(call, 2))
    call["page_table"][0, 3] = end = 4 * len(call["cache"])
    with reported(device, f"got {end}"):
        call.run_guarded()


def by_rows(call):
    """Return the call with each token's row in the attention's cache, in place of the table."""
    leading, size = call["keys"].shape[:-1], PAGE_SIZE * call["pool_size"]
    rows = torch.full((leading.numel(),), -1)
    for request, own, positions in requests_of(call, leading):
        rows[own] = call["page_table"][request, positions // size].long() * size + positions % size
    return call.replace(page_table=None, rows=rows.view(leading))


@pytest.mark.parametrize("pool_size", [1, 4])
def test_appending_by_rows(pool_size):
    writer = Writer(BF16, LENGTHS, pool_size=pool_size, codes=True, page_size=PAGE_SIZE)
    by_rows(writer.call([34, 6, 67], [34, 6, 67], (1, 2))).run_guarded()
    by_rows(writer.call(LENGTHS, 3)).run_guarded()
    writer.check(LENGTHS)


def test_a_row_of_minus_one_stores_no_key():
    writer = Writer(BF16, [12], page_size=PAGE_SIZE)
    call = by_rows(writer.call([12], 12))
    call["rows"][0, 11] = -1
    call.run_guarded()
    writer.check([8])


@pytest.mark.parametrize("row", [-2, 2, 2 * PAGE_SIZE * 4 + 3, 2**32 + 3])
def test_a_row_that_ends_no_pool_of_the_cache(device, row):
    call = by_rows(Writer(BF16, [12], page_size=PAGE_SIZE, pages=2).call([12], [12]))
    call["rows"][7] = row
    with reported(device, r"(rows\[7\]|element 7 of rows)"):
        call.run_guarded()


def test_the_tail_in_two_tensors_holds_normalised_keys():
    writer = Writer(BF16, LENGTHS, take_back=1)
    keys, gates = (guarded(part.contiguous()) for part in writer.args["recent"].unbind(2))
    for lengths, tokens in (([34, 6, 67], [34, 6, 67]), (LENGTHS, 3)):
        writer.call(lengths, tokens).replace(recent=(keys, gates)).run_guarded()
    writer.check(LENGTHS)

    norm = [writer.args[name].double() for name in ("norm_weight", "norm_bias")]
    for request, (length, slot) in enumerate(zip(LENGTHS, writer.args["slots"], strict=True)):
        positions = torch.arange(length - 4, length)
        raw = writer.keys[request, positions].double()
        exact = F.layer_norm(raw, (KEY_SIZE,), *norm, writer.args["norm_eps"])
        assert_rounded(keys[slot, positions % 4], exact, FLOAT32_ERROR * (1 + exact.abs()), "keys")
        assert_same_bits(gates[slot, positions % 4], writer.gates[request, positions], "gates")


def test_the_padding_slot_counts_as_minus_one():
    writer = Writer(BF16, LENGTHS, slots=ints([0, 3, 0]), padding_slot=0)
    before = writer.args["recent"].clone()
    writer.append(LENGTHS, LENGTHS)
    writer.check([0, LENGTHS[1], 0])
    assert_same_bits(writer.args["recent"][0], before[0], "recent")


def append(**changes):
    return Writer(BF16, [8], page_size=PAGE_SIZE).call([8], 8).replace(**changes)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: append(hadamard=True), "hadamard: expected false for a 16-bit cache"),
        (lambda: select_call("fp8", [9], hadamard=True), "hadamard: expected false, since q"),
        (lambda: select_call("fp8", [9], table_page_size=2), "table_page_size: expected 0 without"),
        (lambda: append(table_page_size=0), "table_page_size: expected a positive number"),
        (lambda: append(rows=ints([[0] * 8])), "page_table: expected none, since rows"),
        (lambda: append(rows=ints([0] * 8), page_table=None), "rows: expected"),
        (lambda: append(padding_slot=3), "padding_slot: expected -1 to 2, got 3"),
        (lambda: append(recent=(append()["recent"], append()["recent"])), "recent: expected"),
    ],
)
def test_refusals(build, message):
    assert message in build().refusal()
