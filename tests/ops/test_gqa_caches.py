"""How gqa's cache is laid out and updated: axis orders, pages, a separate past, no append."""

import dataclasses

import pytest
import torch

from support.compare import assert_equal
from support.gqa import CACHES, NO_ROPE, check_gqa, gqa_call
from support.gqa_paths import each_kernel, each_path, most_tokens, shaped_call
from support.gqa_reference import assert_outputs
from support.tensors import guarded, ints, spread

pytestmark = pytest.mark.usefixtures("default_device")

FP16 = torch.float16
both_kernels = pytest.mark.parametrize("tokens", [5, 40], ids=["decode", "prefill"])

# The GPU fetches pages of a multiple of 16 rows by TMA, and others row by row.
both_fetches = pytest.mark.parametrize("page_size", [16, 7])


@each_path
def test_token_major_cache(dtype, shape):
    check_gqa(shaped_call(dtype, shape, token_major=True))


@each_kernel
@pytest.mark.parametrize("page_size", [None, 16, 7])
def test_keys_and_values_may_differ_in_layout(shape, page_size):
    call = shaped_call(FP16, shape, page_size=page_size, token_major=True)
    check_gqa(call.replace(v_cache=guarded(call["v_cache"].contiguous())))


@each_path
@pytest.mark.parametrize("token_major", [False, True], ids=["HND", "NHD"])
@pytest.mark.parametrize("page_size", [1, 7, 8, 24, 16, 48, 64, 256])
def test_pages(shape, page_size, token_major):
    check_gqa(shaped_call(torch.bfloat16, shape, page_size=page_size, token_major=token_major))


@each_kernel
@pytest.mark.parametrize("page_size", [7, 16, 80])
@pytest.mark.parametrize("head_size", [24, 128, 136, 512])
def test_pages_of_other_head_sizes(shape, page_size, head_size):
    check_gqa(shaped_call(FP16, shape, page_size=page_size, head_size=head_size))


@each_kernel
@pytest.mark.parametrize("page_size", [301, 320])
@pytest.mark.parametrize("codes", [None, "int8"])
def test_one_page_a_request(shape, page_size, codes):
    call = shaped_call(FP16, shape, page_size=page_size, codes=codes)
    assert call["page_table"].shape[1] == 1
    check_gqa(call)


@each_path
@both_fetches
@pytest.mark.parametrize("window", [1, 20, 130])
def test_pages_before_the_window_are_not_followed(shape, page_size, window):
    check_gqa(shaped_call(FP16, shape, page_size=page_size, window=window))


@both_kernels
@both_fetches
def test_requests_may_share_the_pages_of_a_prefix(tokens, page_size):
    call = gqa_call(FP16, [200, 160, 177], tokens=tokens, page_size=page_size)
    call["page_table"][1:, :7] = call["page_table"][0, :7]
    check_gqa(call)


@both_fetches
def test_prompt_finds_the_prefix_that_a_later_request_appends(page_size):
    """On the GPU, the first request's work tiles start before the append reaches the last."""
    shape = {"tokens": 112, "heads": (16, 8), "head_size": 128, "page_size": page_size}
    call = gqa_call(FP16, [224, *[112] * 39], **shape)
    pages = 112 // page_size
    call["page_table"][0, :pages] = call["page_table"][-1, :pages]
    check_gqa(call)


@each_kernel
@both_fetches
def test_page_table_may_be_strided(shape, page_size):
    call = shaped_call(FP16, shape, page_size=page_size)
    batch = len(call["page_table"])
    check_gqa(call.replace(page_table=guarded(call["page_table"], (1, batch + 3))))


@each_path
@pytest.mark.parametrize("spare", [0, 30], ids=["exact", "long"])
@pytest.mark.parametrize("codes", [None, "int8"])
def test_separate_past(shape, spare, codes):
    past = max(length - n for length, n in zip(shape["lengths"], most_tokens(shape), strict=True))
    capacity = max(shape["lengths"]) + 30
    options = {"capacity": capacity, "past_capacity": past + spare, "codes": codes}
    check_gqa(shaped_call(FP16, shape, **options))


@each_kernel
@pytest.mark.parametrize(
    "options",
    [
        {"reads_only": True},
        {"token_major": True, "head_size": 512},
        {"codes": "e4m3", "head_size": 24},
    ],
    ids=["read", "NHD-512", "e4m3-24"],
)
def test_other_separate_pasts(shape, options):
    check_gqa(shaped_call(FP16, shape, **{"past_capacity": max(shape["lengths"])} | options))


@both_kernels
def test_empty_past(tokens):
    check_gqa(gqa_call(FP16, [tokens, 2, 0], tokens=tokens, capacity=50, past_capacity=0))


def test_past_is_copied_without_new_tokens():
    call = gqa_call(FP16, [5, 8], tokens=0, past_capacity=6)
    call["past_k"].normal_()
    check_gqa(call)


@each_kernel
@pytest.mark.parametrize("shared", ["kv", "k", "v"])
def test_past_may_be_the_cache(shape, shared):
    call = shaped_call(FP16, shape, past_capacity=max(shape["lengths"]))
    pasts = tuple(f"past_{name}" for name in shared)
    call = call.replace(**{f"{name}_cache": call[f"past_{name}"] for name in shared})
    check_gqa(dataclasses.replace(call, updates=call.updates + pasts))


@each_path
@pytest.mark.parametrize(
    "options", [{}, NO_ROPE, {"page_size": 16}, {"page_size": 7}], ids=["rope", "bare", "16", "7"]
)
def test_without_append(dtype, shape, options):
    check_gqa(shaped_call(dtype, shape, reads_only=True, **options))


@each_kernel
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["requests", "heads", "slots"])
def test_cache_that_is_only_read_may_be_expanded(shape, axis):
    call = shaped_call(FP16, shape, reads_only=True)
    caches = {
        name: torch.randn_like(call[name].narrow(axis, 0, 1)).expand_as(call[name])
        for name in CACHES
    }
    assert_outputs(call.replace(**caches).run())


@each_kernel
def test_keys_that_are_only_read_may_be_the_values(shape):
    call = shaped_call(FP16, shape, reads_only=True)
    check_gqa(call.replace(v_cache=call["k_cache"]))


@both_kernels
@pytest.mark.parametrize("reads_only", [False, True])
def test_cache_without_slots(tokens, reads_only):
    options = {"q_lens": ints([tokens, 0]), "reads_only": reads_only, "with_log_sum_exp": True}
    call = gqa_call(FP16, [0, 0], tokens=tokens, capacity=0, **options)
    call.run_guarded()
    assert_equal(call["out"], 0)
    assert_equal(call["log_sum_exp"], -torch.inf)


@pytest.mark.heavy
@pytest.mark.usefixtures("gigabytes")
@each_kernel
@pytest.mark.parametrize(
    "options",
    [{}, {"page_size": 16}, {"page_size": 7}, {"page_size": 16, "codes": "e4m3"}],
    ids=["plain", "16", "7", "e4m3"],
)
def test_caches_above_4_gib(shape, options):
    call = shaped_call(FP16, shape, **options)
    pages, item = len(call["k_cache"]), call["k_cache"].element_size()
    stride = 9 * 2**30 // item // (pages - 1) // 16 * 16
    expected = call.clone().run()
    for name in CACHES:
        far = {name: spread(call[name], 0, stride)}
        call.clone().replace(**far).run().assert_same_bits(expected)
        far.clear()  # Frees the address range for the other cache.
