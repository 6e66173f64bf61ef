"""select_keys against float64 scores, on inputs that make every sum exact unless a test says not.

On CUDA, groups of queries meet tiles of 64 keys, and blocks share those tiles evenly. A group has
12, 6 or 3 queries on Hopper, and 16 or 8 elsewhere. On Hopper, calls of up to 32 tokens and 64
heads have another kernel: see test_select_few_tokens.py.
"""

import math

import pytest
import torch

import onepass
from support import cuda_only, cuda_only_cases
from support.compare import assert_equal, assert_rows_close, assert_same_bits, bits
from support.culprits import runs_and_names
from support.graphs import MIB
from support.select_cache import E4M3, KEY_SIZE, store_keys
from support.select_keys import (
    TYPES,
    assert_bad_lists,
    check_select,
    check_select_by_score,
    select_call,
)
from support.tensors import INT32_MAX, guarded, ints, pitched, poison_, poisoned

pytestmark = pytest.mark.usefixtures("default_device")

every_type = pytest.mark.parametrize("types", TYPES)
both_widths = pytest.mark.parametrize("types", ["bf16", "fp8"])
both_paths = pytest.mark.parametrize("heads", [4, 65], ids=["one-kernel", "two-kernels"])
TAIL = {"pool_size": 4, "listing": "tokens_and_tail"}


@every_type
@cuda_only_cases("heads", [1, 33], [4, 24, 32, 64, 65, 128])
def test_heads_and_types(types, heads):
    check_select(select_call(types, [150, 13, 65], 13, heads=heads))


@pytest.mark.parametrize("weight_type", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("types", ["bf16", "fp8", "fp16-fp8"])
def test_16_bit_weights(types, weight_type):
    check_select(select_call(types, [90, 40], 5, heads=5, weight_type=weight_type))


@both_widths
@cuda_only_cases("heads", [2], [32, 64, 128])
def test_queries_around_a_group_and_keys_around_a_tile(types, heads):
    for tokens in (1, 2, 3, 4, 6, 7, 9, 12, 13, 16, 17, 25):
        check_select(select_call(types, [63, 64, 65, 128, 129, tokens], tokens, heads=heads))


@every_type
@cuda_only_cases("shape", [(300, 7, 24, 30)], [(5000, 200, 32, 512), (40_000, 2, 64, 2048)])
def test_normal_values_agree_but_for_near_ties(types, shape):
    length, tokens, heads, k = shape
    call = select_call(types, [length, length // 2], tokens, heads=heads, k=k, exact=False)
    check_select_by_score(call)


@pytest.mark.parametrize("options", [{"ue8m0": True}, {"amax_floor": 3000.0}])
def test_the_options_for_quantising_q(options):
    call = select_call("bf16-fp8", [400], 30, heads=8, k=40, exact=False, **options)
    check_select_by_score(call)


@pytest.mark.parametrize("listing", ["pools", "tokens", "tokens_and_tail"])
@pytest.mark.parametrize("pool_size", [1, 3, 4, 16, 128])
def test_pools_and_listings(pool_size, listing):
    lengths = [20 * pool_size + 1, 5 * pool_size, pool_size - 1, pool_size + 9]
    check_select(select_call("fp8", lengths, 20, k=5, pool_size=pool_size, listing=listing))


@cuda_only_cases("length", [300], [20_000])
def test_k_from_one_to_beyond_the_cache(length):
    for k in (1, 2, length // 4 - 1, length // 4, length // 4 + 50):
        check_select(select_call("bf16", [length, 9], 3, k=k, **TAIL))


@pytest.mark.parametrize("types", ["fp16", "fp8", "bf16-fp8"])
@pytest.mark.parametrize("page_size", [1, 16, 64, 100])
def test_pages(types, page_size):
    check_select(select_call(types, [333, 1, 100, 64], 1, page_size=page_size))
    check_select(select_call(types, [900, 256, 30], 14, page_size=page_size, **TAIL))


@both_widths
@pytest.mark.parametrize("page_size", [None, 16])
@cuda_only_cases("heads", [3], [32, 64, 128])
def test_packed_batches(types, page_size, heads):
    lengths, tokens = [200, 50, 0, 7, 130, 1, 90], [1, 50, 0, 12, 13, 1, 0]
    options = {"heads": heads, "page_size": page_size, "margins": (2, 15)}
    check_select(select_call(types, lengths, tokens, **options))
    check_select(select_call(types, lengths, tokens, **options, **TAIL))


@both_widths
@cuda_only_cases("batch", [40], [133, 264, 1100])
def test_many_short_requests(types, batch):
    call = select_call(types, [200] * batch, 1, page_size=64)
    call["seq_lens"].random_(201)
    check_select(call)


@cuda_only
@both_widths
@pytest.mark.parametrize(
    ("lengths", "tokens", "heads"),
    [
        ([130_000, 3, 700, 0, 64, 9000, 1, 40_001], 1, 32),
        ([700] * 70 + [130_000] + [0, 3, 9000] * 10, 1, 32),
        ([40_000, 600, 9000] * 7, 3, 32),
        ([5, 64, 1, 70_000], 2, 64),
        ([30_000] + [100] * 40, 4, 128),
        ([3000], 3000, 32),
        ([9000, 2000, 60_000, 20], [700, 1, 1, 20], 24),
    ],
    ids=[
        "decode",
        "many-requests",
        "consumers-take-turns",
        "last-is-long",
        "drafts",
        "prompt",
        "mixed",
    ],
)
def test_long_and_skewed_batches(types, lengths, tokens, heads):
    check_select(select_call(types, lengths, tokens, heads=heads, k=512, page_size=64))


@both_widths
@pytest.mark.parametrize("tokens", [70, [1, 100, 0, 45]], ids=["padded", "packed"])
@cuda_only_cases("k", [8], [2049])
def test_a_wide_table(types, tokens, k):
    """With room for 2²² keys, a large k takes the queries in chunks of about 30."""
    options = {"page_size": 1024, "capacity": 2**22, "margins": (3, 40), "heads": 2, "k": k}
    call = select_call(types, [4 * k + 470, 120, 9, 4 * k + 270], tokens, **options, **TAIL)
    check_select(call.replace(row_offsets=ints([0, 1000, 2000, 3000])))


@cuda_only
@pytest.mark.heavy
@pytest.mark.usefixtures("gigabytes")
@pytest.mark.parametrize(("types", "pool_size"), [("bf16", 4), ("bf16-fp8", 1)])
def test_a_million_tokens_take_under_512_mib(types, pool_size):
    options = {"k": 2048 // pool_size, "page_size": 64, "pool_size": pool_size}
    check_select(select_call(types, [2**20], 140, **options))
    assert select_call(types, [2**20], 4096, heads=64, **options).peak_bytes() < 512 * MIB


@both_widths
def test_a_tokens_selection_does_not_depend_on_its_batch(types, device):
    """Keys that are nearly equal leave each selection to the last bits of the sums."""
    length, tokens = (3000, 100) if device == "cuda" else (200, 14)
    call = select_call(types, [length] * 2, tokens, heads=24, k=50, exact=False)
    keys = torch.randn(KEY_SIZE).repeat(length, 1)
    keys[torch.arange(length), torch.randint(KEY_SIZE, (length,))] = 2.0**-9
    keys[:, 0] = torch.randn(length) / 64
    store_keys(
        call, 1, keys.to(call["cache"].dtype), torch.ones(length) if types == "fp8" else None
    )
    whole = call.run()["indices"]
    for start, end in ((0, 1), (5, 6), (tokens - 1, tokens), (1, 13)):
        part = {name: call[name][1:, start:end] for name in ("q", "weights")}
        part |= {name: call[name][1:] for name in ("cache", "cache_scales") if name in call.tensors}
        alone = onepass.select_keys(**part, seq_lens=ints([length - tokens + end]), k=50)
        assert_same_bits(alone, whole[1:, start:end])


@pytest.mark.parametrize("weight", [0.0, -1.0])
def test_scores_that_are_zero_or_negative(weight):
    call = select_call("fp8", [300], 5, heads=1, k=200)
    call["weights"].fill_(weight)
    check_select(call)


@every_type
def test_strided_tensors(types):
    call = select_call(types, [100, 70], 5, heads=3, page_size=16, **TAIL)
    gaps = {"q": 16, "weights": 1, "cache": 32, "page_table": 1, "indices": 3, "counts": 1}
    call = call.replace(**{name: pitched(call[name], gap) for name, gap in gaps.items()})
    if (scales := call["cache_scales"]) is not None:
        call = call.replace(cache_scales=guarded(scales, (1, len(scales))))
    check_select(call.replace(counts=None))
    check_select(call)


@pytest.mark.parametrize("shape", [(64, 1, 132), (4, 132)])
def test_deep_gemms_packed_cache(shape):
    call = select_call("fp8", [200, 70], 2, page_size=shape[0])
    by_page = (call[name].flatten(1).view(torch.uint8) for name in ("cache", "cache_scales"))
    packed = pitched(torch.cat(tuple(by_page), 1), 48).unflatten(1, shape)
    cache, scales = onepass.split_select_cache(packed)
    assert cache.data_ptr() == packed.data_ptr()
    assert_same_bits(cache, call["cache"])
    assert_same_bits(scales, call["cache_scales"])
    check_select(call.replace(cache=cache, cache_scales=scales))


@pytest.mark.parametrize("k", [8, 24])
@pytest.mark.parametrize("page_size", [None, 8])
@both_paths
def test_a_bad_length_gives_bad_lists(page_size, k, heads):
    """The cache has room for 24 pools, and so for a tail after them."""
    options = {"k": k, "heads": heads, "capacity": 24, "page_size": page_size}
    valid = select_call("fp8", [99, 99, 0], 3, **options, **TAIL)
    for length in (100, -1, INT32_MAX, 2**32 + 50, -(2**63)):
        call = valid.clone().replace(seq_lens=ints([99, length, 0], torch.int64))
        if runs_and_names(call, "seq_lens", 1):
            assert_bad_lists(call, valid, 1)


@both_widths
@pytest.mark.parametrize("page_size", [5, 64])
@both_paths
def test_a_bad_page_gives_bad_lists_to_the_tokens_that_see_it(types, page_size, heads):
    valid = select_call(types, [5 * page_size + 2] * 2, 4, heads=heads, page_size=page_size)
    for page in (-1, len(valid["cache"]), 2**32, -(2**63)):
        call = valid.clone().replace(page_table=valid["page_table"].long())
        call["page_table"][1, 5] = page
        if runs_and_names(call, "page_table", 1, 5):
            assert_bad_lists(call, valid, (1, slice(2, None)))


def test_values_that_are_never_used_may_be_anything():
    """Request 0 has no choice to make, and request 1 no token."""
    call = select_call("bf16", [8, 40, 20], [2, 0, 3], page_size=4)
    expected = call.clone().run()
    call["seq_lens"][1] = call["page_table"][:2] = call["page_table"][2, 5:] = -7
    assert_same_bits(call.run()["indices"], expected["indices"])


@pytest.mark.parametrize(
    ("element", "offset", "tokens"), [(0, -7, slice(4)), (3, 16, slice(9, None))]
)
@both_paths
def test_an_offset_outside_the_tokens_gives_bad_lists(element, offset, tokens, heads):
    valid = select_call("bf16", [50, 60, 70], [4, 5, 6], heads=heads)
    call = valid.clone()
    call["cu_seqlens"][element] = offset
    if runs_and_names(call, "cu_seqlens", element):
        assert_bad_lists(call, valid, tokens)


def test_offsets_that_decrease_are_reported():
    call = select_call("fp8", [50, 60, 70, 80], [20, 5, 6, 9], page_size=16)
    for starts, element in (([0, 40, 0, 40, 40], 2), ([40, 30, 30, 30, 30], 1)):
        runs_and_names(call.replace(cu_seqlens=ints(starts)), "cu_seqlens", element)


@every_type
@both_paths
def test_nan_in_a_score_gives_a_bad_list(types, heads):
    valid = select_call(types, [100] * 3, 4, heads=heads, **TAIL)
    call = valid.clone()
    poison_(call["cache"][0, 24])  # Only the last token sees this key.
    poison_(call["q"][1, 1, 2])
    call["weights"][2, 0, 3] = math.nan
    call.run_guarded()
    assert_bad_lists(call, valid, ([0, 1, 2], [3, 1, 0]))


@pytest.mark.parametrize("argument", ["cache", "q"])
@cuda_only_cases("tokens", [1], [5])
def test_one_nan_code_gives_a_bad_list(argument, tokens):
    """Without FP8 products, NaN has a path of its own. Request r has it in channel r."""
    valid = select_call("fp8", [140] * (KEY_SIZE + 1), tokens, heads=40)
    call, spoilt = valid.clone(), torch.arange(KEY_SIZE)
    nans = torch.where(spoilt % 3 == 0, 0x7F, 0xFF).byte()
    codes = call[argument].view(torch.uint8)
    if argument == "cache":
        codes[spoilt, torch.randperm(KEY_SIZE), spoilt] = nans
    else:
        codes[spoilt, :, spoilt % 40, spoilt] = nans[:, None]
    call.run_guarded()
    assert_bad_lists(call, valid, slice(KEY_SIZE))


@pytest.mark.parametrize("tokens", [1, 3])
def test_every_fp8_code_keeps_its_place_in_the_order(tokens):
    """Each key has one code, which two heads of opposite signs make its score."""
    codes = torch.randperm(256).byte()
    codes = codes[codes % 128 != 0x7F]
    keys = torch.zeros(len(codes), KEY_SIZE, dtype=torch.uint8)
    keys[torch.arange(len(codes)), torch.randint(KEY_SIZE, codes.shape)] = codes
    signs = torch.tensor([1.0, -1.0])
    for k in (1, 60, *range(118, 137), 200):  # The subnormal codes lie in the middle.
        call = select_call("fp8", [len(codes)], tokens, heads=2, k=k)
        store_keys(call, 0, keys.view(E4M3), torch.ones(len(codes)))
        call["q"].copy_((signs[:, None] * 2.0**-9).expand_as(call["q"]).to(E4M3))
        call["weights"][:] = signs
        check_select(call)


@pytest.mark.parametrize("listing", ["pools", "tokens_and_tail"])
@pytest.mark.parametrize("row_page_size", [None, 1, 7, 64])
def test_indices_become_rows(listing, row_page_size):
    call = select_call("fp8", [150, 99, 30], 6, pool_size=4, listing=listing)
    if row_page_size:
        table = torch.randperm(600, dtype=torch.int32).view(3, 200)
        call = call.replace(row_table=table, row_page_size=row_page_size)
        check_select(call)
    check_select(call.replace(row_offsets=ints([0, 33, 5])))


@pytest.mark.parametrize("offset", [-20, INT32_MAX - 20, 2**32, 2**63 - 1, -(2**63)])
def test_an_offset_that_leaves_an_index_no_row(offset):
    call = select_call("bf16", [42] * 2, 1, k=10, **TAIL)
    call = call.replace(row_offsets=ints([5, offset], torch.int64))
    if runs_and_names(call, "row_offsets", 1):
        rows = [row if 0 <= row <= INT32_MAX else -2 for row in range(offset, offset + 42)]
        assert_equal(call["indices"][:, 0], [[*range(5, 47), -1], [*rows, -1]])


@pytest.mark.parametrize("page", [-1, 2**28, 2**61, -(2**63)])
def test_a_bad_entry_of_the_row_table(page):
    table = ints([[0, 1, 2], [0, page, 2**28 - 1]], torch.int64)
    call = select_call("bf16", [18] * 2, 1, k=18, row_table=table, row_page_size=8)
    if runs_and_names(call, "row_table", 1, 1):
        rows = [*range(8), *[-2] * 8, 2**31 - 8, 2**31 - 7]
        assert_equal(call["indices"][:, 0], [[*range(18)], rows])


def test_a_row_table_that_is_too_narrow():
    call = select_call("bf16", [8, 9], 1, k=9, row_table=ints([[0], [0]]), row_page_size=8)
    if runs_and_names(call, "seq_lens", 1):
        assert_equal(call["indices"][:, 0], [[*range(8), -1], [*range(8), -2]])


def test_entries_of_the_row_table_that_no_chosen_key_follows_may_be_anything():
    call = select_call("bf16", [50], 1)
    chosen = call.clone().run()["indices"].flatten()
    table = torch.full((1, 50), -1)
    table[0, chosen] = 7
    assert_equal(call.replace(row_table=table, row_page_size=1).run()["indices"], 7)


def test_the_lists_feed_sparse_attention():
    lengths, tokens, page_size = [200, 45, 3], [2, 6, 3], 16
    call = select_call("fp8", lengths, tokens, page_size=8, **TAIL)
    positions = call.clone().run()["indices"]
    table = torch.randperm(3 * 13, dtype=torch.int32).view(3, 13)
    rows = call.replace(row_table=table, row_page_size=page_size).run()["indices"]

    latents = torch.randn(3, 13 * page_size, 512).bfloat16()
    cache = latents.new_empty(3 * 13, page_size, 1, 512)
    cache[table.flatten()] = latents.view(cache.shape)
    q = torch.randn(sum(tokens), 8, 512).bfloat16()
    out = onepass.sparse_attention(q, cache, rows, scale=0.05, lengths=call["counts"])
    for token, request in enumerate(torch.repeat_interleave(ints(tokens))):
        seen = latents[request, positions[token][positions[token] >= 0]].double()
        assert_rows_close(out[token], (0.05 * q[token].double() @ seen.T).softmax(-1) @ seen, 1)


# https://github.com/vllm-project/vllm/pull/55201
def test_a_short_request_leaves_no_slot_unwritten():
    """Stale slots were expanded as if they were pools."""
    call = select_call("fp8", [10], k=512, **TAIL)
    call["indices"].fill_(7)
    assert_equal(call.run()["indices"], [*range(10)] + [-1] * 2041)
    assert_equal(call["counts"], 10)


# https://github.com/ROCm/aiter/pull/4774
@pytest.mark.heavy
@pytest.mark.usefixtures("gigabytes")
def test_pages_on_both_sides_of_2_gib():
    """A 32-bit offset made the later page score 0."""
    call = select_call("fp8", [64], page_size=64)
    check_select(call)
    own = call["page_table"][0, 0]
    cache = call["cache"].new_empty_strided((2144, 64, KEY_SIZE), (1_002_240, KEY_SIZE, 1))
    scales = torch.empty_strided((2144, 64), (1_002_240 // 4, 1))
    bits(cache)[2142:], scales[2142:] = bits(call["cache"])[own], call["cache_scales"][own]
    for page in (2142, 2143):
        far = call.replace(cache=cache, cache_scales=scales, page_table=ints([[page]]))
        far = far.replace(indices=poisoned(1, 1, 8, dtype=torch.int32))
        assert_same_bits(far.run()["indices"], call["indices"])


# https://github.com/ikawrakow/ik_llama.cpp/pull/2286
# https://github.com/ggml-org/llama.cpp/issues/27835
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("length", "tokens", "heads"),
    [(1024, 1024, 64), (262_144, 1, 2), (8, 66_000, 1)],
    ids=["queries-times-heads", "pools", "queries"],
)
def test_counts_beyond_a_grids_short_axis(length, tokens, heads):
    """The launch failed above 65,535."""
    check_select(select_call("bf16", [length], tokens, heads=heads, pool_size=4))
