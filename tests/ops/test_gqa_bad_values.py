"""A bad value of gqa is refused on the CPU. On the GPU it is reported, and its request is NaN."""

import re

import pytest
import torch

from support.compare import assert_same_bits, bits
from support.gqa import CACHES, NO_ROPE, check_gqa, extremes, gqa_call, packed, rotary_tables
from support.gqa_layout import places, requests_of
from support.gqa_paths import each_kernel, each_path, most_tokens, shaped_call
from support.gqa_reference import assert_outputs
from support.reports import reported
from support.tensors import INT32_MAX, guarded, ints

pytestmark = pytest.mark.usefixtures("default_device")

FP16 = torch.float16
RESULTS = ("out", "log_sum_exp")
both_kernels = pytest.mark.parametrize("tokens", [5, 40], ids=["decode", "prefill"])
index_types = pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=["i32", "i64"])


def valid_call(shape, **options):
    return shaped_call(FP16, shape, with_log_sum_exp=True, **options)


def longest(call):
    """Return the request with the most keys, which the GPU is the most likely to split."""
    return int(requests_of(call).ends.argmax())


def planted(call, argument, index, value):
    values = guarded(call[argument])
    values[index] = value
    return call.replace(**{argument: values})


def run_reported(call, pattern):
    """Run a copy of a bad call, and return that on a GPU. The CPU must write nothing."""
    ran = call.clone()
    with reported(call["q"].device, pattern):
        ran.run_guarded()
    if call["q"].is_cuda:
        return ran
    ran.assert_same_bits(call)
    return None


def naming(call, argument, index):
    """Return a pattern for the element's name and value, in either backend's words."""
    value, index = int(call[argument][index]), index if isinstance(index, tuple) else (index,)
    if not call["q"].is_cuda:
        return re.escape(f"gqa: {argument}{list(index)}: expected ") + f".+, got {value}$"
    flat = torch.arange(call[argument].numel()).view(call[argument].shape)[index]
    return f"gqa .*got {max(min(value, INT32_MAX), -INT32_MAX - 1)} as element {flat} of {argument}"


def check_spoiled(valid, bad, pattern, request, lost_slots=range(INT32_MAX)):
    """Require NaN for one request, which appends nothing to ``lost_slots``, and all else right."""
    if (ran := run_reported(bad, pattern)) is None:
        return
    expected, requests = valid.clone().run(), requests_of(valid)
    start = int(requests.starts[request])
    is_packed = valid.get("cu_seqlens") is not None
    rows = slice(start, int(valid["cu_seqlens"][request + 1])) if is_packed else request
    for name in RESULTS:
        assert ran[name][rows].numel()
        assert ran[name][rows].isnan().all(), name
        ran[name][rows] = expected[name][rows]
    assert_outputs(expected.replace(**{name: ran[name] for name in RESULTS}))

    batch, _, slots = requests.tokens()
    is_lost = (batch == request) & (slots >= lost_slots.start) & (slots < lost_slots.stop)
    is_lost &= slots >= requests.begins[batch]
    pages, rows = places(valid, batch[is_lost], slots[is_lost])
    for name in CACHES:
        bits(expected[name])[pages, :, rows] = bits(valid[name])[pages, :, rows]
        assert_same_bits(ran[name], expected[name], name)


def check_planted(valid, argument, index, value, **options):
    """The value belongs to the request that its first index names, unless the options say so."""
    bad = planted(valid, argument, index, value)
    options.setdefault("request", index[0] if isinstance(index, tuple) else index)
    check_spoiled(valid, bad, naming(bad, argument, index), **options)


@each_path
@pytest.mark.parametrize(
    "options", [{}, {"page_size": 16}, {"codes": "e4m3", "head_size": 256}], ids=str
)
def test_length_beyond_the_cache(shape, options):
    capacity = -(-max(shape["lengths"]) // 16) * 16
    call = valid_call(shape, capacity=capacity, sinks=torch.randn(8), **options, **NO_ROPE)
    check_planted(call, "seq_lens", longest(call), capacity + 1)


@each_kernel
@index_types
@pytest.mark.parametrize("argument", ["seq_lens", "q_lens", "first_slots"])
def test_extreme_values(shape, index_type, argument):
    values = {"seq_lens": shape["lengths"], "q_lens": most_tokens(shape)}
    values = values.get(argument, [0] * len(shape["lengths"]))
    call = valid_call(shape, **{argument: ints(values, index_type)})
    for value in extremes(index_type):
        check_planted(call, argument, 1, value)


@both_kernels
@pytest.mark.parametrize("offset", [1, 5, -2])
def test_length_offset_moves_the_range(tokens, offset):
    options = {"seq_lens": ints([50, 0, 50]) - offset, "length_offset": offset}
    call = valid_call({"lengths": [50, 0, 50]}, tokens=tokens, **options)
    for length in (-1, 51):
        check_planted(call, "seq_lens", 2, length - offset)


@both_kernels
@pytest.mark.parametrize("limit", ["rotary table", "bias"])
def test_length_beyond_a_table(tokens, limit):
    tables = (
        {"bias": torch.randn(3, 4, 1, 128)} if limit == "bias" else rotary_tables(128, 64, FP16)
    )
    call = valid_call({"lengths": [128, 60, 7]}, tokens=tokens, capacity=256, **tables)
    check_planted(call, "seq_lens", 1, 129)


@both_kernels
@pytest.mark.parametrize("reads_only", [False, True], ids=["append", "read"])
def test_length_beyond_a_separate_past(tokens, reads_only):
    most = 50 if reads_only else 50 + tokens
    options = {"tokens": tokens, "capacity": 100, "past_capacity": 50, "reads_only": reads_only}
    call = valid_call({"lengths": [most, 45]}, **options)
    for name in "kv":  # What a lost append leaves.
        bits(call[f"{name}_cache"]).zero_()[:, :, :50] = bits(call[f"past_{name}"])
    check_planted(call, "seq_lens", 1, most + 1)


@both_kernels
@pytest.mark.parametrize("is_packed", [False, True], ids=["q_lens", "packed"])
@pytest.mark.parametrize(
    "options", [{}, {"reads_only": True, "lookahead": None}], ids=["stored", "rotated"]
)
def test_length_that_leaves_a_token_no_slot(tokens, is_packed, options):
    shape = {"counts": [tokens] * 3, "max_tokens": tokens}
    shape = shape if is_packed else {"tokens": tokens, "q_lens": ints([tokens] * 3)}
    call = valid_call(shape | {"lengths": [tokens, 60, 50]}, **options)
    for length in (1, tokens - 1):
        check_planted(call, "seq_lens", 1, length)


@each_kernel
def test_q_len_beyond_the_rows_of_a_request(shape):
    call = valid_call(shape, q_lens=ints(most_tokens(shape)))
    check_planted(call, "q_lens", 0, shape.get("counts", [shape.get("tokens", 1)])[0] + 1)


@both_kernels
def test_first_slot_beyond_the_cache(tokens):
    call = valid_call({"lengths": [50, 45]}, tokens=tokens, first_slots=ints([50, 3]))
    check_planted(call, "first_slots", 1, 51)


@both_kernels
def test_stretch_of_a_shared_cache_that_ends_before_it_starts(tokens):
    options = {"first_slots": ints([0, 50, 95]), "pool": 1, "reads_only": True}
    call = valid_call({"lengths": [50, 95, 150]}, tokens=tokens, **options)
    check_planted(call, "first_slots", 1, 96)


@pytest.mark.parametrize("max_tokens", [1, 4, 20])
@pytest.mark.parametrize("request_index", [0, 1, 2])
def test_request_with_more_than_max_tokens(max_tokens, request_index):
    counts = [max_tokens] * 3
    counts[request_index] += 1 + 40 * request_index
    call = valid_call({"lengths": [200, 150, 170], "counts": counts})
    bad = call.replace(max_tokens=max_tokens)
    check_spoiled(call, bad, naming(bad, "cu_seqlens", request_index + 1), request_index)


@index_types
@pytest.mark.parametrize("max_tokens", [None, 13], ids=["prefill", "decode"])
def test_offset_outside_the_tokens(index_type, max_tokens):
    options = {"tokens": 33, "cu_seqlens": ints([0, 7, 20, 33], index_type)}
    call = valid_call({"lengths": [60, 50, 40]}, max_tokens=max_tokens, **options)
    for value in (34, *extremes(index_type)):
        index, request = (0, 0) if value < 0 else (3, 2)
        check_planted(call, "cu_seqlens", index, value, request=request)


@pytest.mark.parametrize(
    "offsets",
    [[0, 12, 5, 16], [16, 0], [10, 2, 16], [0, 16, 1], [0, INT32_MAX] * 20],
    ids=lambda offsets: str(offsets[:4]),
)
@pytest.mark.parametrize("heads", [(1, 1), (64, 1)], ids=["decode", "prefill"])
@pytest.mark.parametrize("page_size", [None, 16])
def test_offsets_that_decrease(offsets, heads, page_size):
    """They belong to no one request, but no result may be left as it was."""
    batch = len(offsets) - 1
    options = {"heads": heads, "page_size": page_size, **packed([16] + [0] * (batch - 1))}
    call = gqa_call(FP16, [2048] * batch, **options).replace(cu_seqlens=ints(offsets))
    if page_size:
        call["page_table"][1:] = call["page_table"][0]
        call = call.replace(k=None, v=None)
    call["out"].fill_(1000)
    if ran := run_reported(call, "cu_seqlens"):
        assert not (ran["out"] == 1000).any()
    check_gqa(gqa_call(FP16, [160, 40], **packed([100, 40])))  # The counters are in order.


def check_position(call, request, token, value):
    requests = requests_of(call)
    is_packed = call.get("cu_seqlens") is not None
    index = int(requests.starts[request]) + token if is_packed else (request, token)
    slot = int(requests.pasts[request]) + token
    check_planted(
        call, "positions", index, value, request=request, lost_slots=range(slot, slot + 1)
    )


def with_positions(call, index_type=torch.int64):
    rows = torch.randint(len(call["cos"]), call["q"].shape[:-2], dtype=index_type)
    return call.replace(positions=rows)


@each_path
@pytest.mark.parametrize("reads_only", [False, True], ids=["append", "read"])
def test_position_beyond_the_table(shape, reads_only):
    call = with_positions(valid_call(shape, reads_only=reads_only))
    request = longest(call)
    for token in {0, most_tokens(shape)[request] - 1}:
        check_position(call, request, token, len(call["cos"]))


@each_kernel
@index_types
def test_extreme_positions(shape, index_type):
    call = with_positions(valid_call(shape), index_type)
    for value in extremes(index_type):
        check_position(call, 1, 0, value)


@both_kernels
def test_position_of_left_padding_that_looks_ahead(tokens):
    options = {"tokens": tokens, "first_slots": ints([0, 3]), "lookahead": 2}
    check_position(with_positions(valid_call({"lengths": [tokens] * 2}, **options)), 1, 1, -1)


def check_entry(call, request, slot, value):
    size = call["k_cache"].shape[2]
    column = slot // size
    lost_slots = range(column * size, (column + 1) * size)
    check_planted(call, "page_table", (request, column), value, lost_slots=lost_slots)


@each_path
@pytest.mark.parametrize(
    "options",
    [
        {"page_size": 16},
        {"page_size": 1},
        {"page_size": 7, "window": 100},
        {"page_size": 64, "codes": "e4m3", "head_size": 512},
        {"page_size": 16, "reads_only": True},
    ],
    ids=["16", "1", "7-window", "e4m3-512", "read"],
)
def test_entry_that_is_not_a_page(shape, options):
    call = valid_call(shape, **options)
    request, requests = longest(call), requests_of(call)
    begin, end = int(requests.begins[request]), int(requests.ends[request])
    check_entry(call, request, begin, -1)
    check_entry(call, request, (begin + 2 * end) // 3, len(call["k_cache"]))
    check_entry(call, request, end - 1, -1)


@each_kernel
@index_types
@pytest.mark.parametrize("page_size", [16, 301], ids=["pages", "one-page"])
def test_extreme_entries(shape, index_type, page_size):
    call = valid_call(shape, page_size=page_size)
    call = call.replace(page_table=call["page_table"].to(index_type))
    for value in extremes(index_type):
        check_entry(call, 0, 0, value)


@both_kernels
@pytest.mark.parametrize("page_size", [16, 7])
@pytest.mark.parametrize("batch", [2, 300])
def test_forks_that_append_to_one_page(tokens, page_size, batch):
    call = gqa_call(FP16, [60] * batch, tokens=tokens, heads=(1, 1), page_size=page_size)
    call["page_table"][-1] = call["page_table"][0]
    run_reported(call, "page_table.* no other token")


@both_kernels
@pytest.mark.parametrize("behind", [0, 1])
def test_fork_that_appends_over_the_past_of_another(tokens, behind):
    """Their new tokens have different slots. With a window of 1, neither sees the other's."""
    lengths = [100 + 2 * tokens] * 2
    lengths[behind] -= tokens
    call = gqa_call(FP16, lengths, tokens=tokens, page_size=200)
    call["page_table"][1] = call["page_table"][0]
    run_reported(call, "page_table.* no other token")
    check_gqa(call.replace(window=1))


@both_kernels
def test_request_that_lists_a_page_twice(tokens):
    call = gqa_call(FP16, [60], tokens=tokens, page_size=2)
    call["page_table"][0, -1] = call["page_table"][0, -2]
    run_reported(call, "page_table.* no other token")


@both_kernels
def test_collisions_are_found_all_over_a_large_pool(tokens):
    """The GPU divides the pool's rows among blocks, in parts of 2^18."""
    options = {"tokens": tokens, "heads": (1, 1), "head_size": 8, "page_size": 64}
    call = gqa_call(FP16, [tokens] * 3, pool=3 * 4096, **options)
    call["page_table"][:, 0] = ints([4095, 2 * 4096 - 1, 3 * 4096 - 1])
    check_gqa(call)
    for other in (0, 2):
        run_reported(planted(call, "page_table", 1, call["page_table"][other]), "no other token")


@both_kernels
def test_stretches_that_overlap(tokens):
    options = {"tokens": tokens, "first_slots": ints([0, 50]), "pool": 1}
    call = gqa_call(FP16, [50, 50 + tokens], **options)
    check_gqa(call.clone())
    call["first_slots"][1] -= 1
    call["seq_lens"][1] -= 1
    run_reported(call, "seq_lens.* no other request")


@both_kernels
def test_padding_of_length_1_may_share_a_spare_page(tokens):
    call = gqa_call(FP16, [60, 1, 1, 1], tokens=tokens, page_size=16)
    expected = call.clone().run()
    call["page_table"][2:] = call["page_table"][1]
    call.run_guarded()
    assert_same_bits(call["out"][0], expected["out"][0])
