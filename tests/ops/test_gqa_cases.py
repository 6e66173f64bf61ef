"""Faults reported in other attention kernels, reduced to calls of gqa."""

import pytest
import torch

import onepass
from support import cuda_only
from support.compare import assert_equal, assert_rows_close, assert_same_bits
from support.gqa import CACHES, NO_ROPE, check_gqa, gqa_call, packed
from support.tensors import ints, poisoned, spread

pytestmark = pytest.mark.usefixtures("default_device")


def counting_call(dtype, lengths, *, capacity=8, **options):
    """Return a call with equal weights and the value ``j + 1`` in slot ``j``."""
    options |= {"heads": (1, 1), "capacity": capacity}
    call = gqa_call(dtype, lengths, values=lambda slots: 1 + slots[:, None, None], **options)
    call["q"].zero_()
    return call


def assert_means(call, means):
    """Run a counting call, and require the mean of the values that each token sees.

    Its requests then go into a packed batch, which takes the GPU's other kernel.
    """
    batch, tokens = call["q"].shape[:2]
    lengths = call["seq_lens"].long() + call.get("length_offset", 0)
    as_packed = call.clone()
    as_packed = as_packed.replace(
        **{name: as_packed[name].flatten(0, 1) for name in ("q", "k", "v", "out")},
        cu_seqlens=packed([tokens] * batch)["cu_seqlens"],
        q_lens=lengths.clamp(max=tokens),
    )
    for each in (call, as_packed):
        check_gqa(each)
        assert_equal(each["out"].view(batch, tokens, -1), torch.tensor(means)[..., None])


# https://github.com/microsoft/onnxruntime/issues/27079
@pytest.mark.parametrize("one_projection", [False, True])
@pytest.mark.parametrize("rope", [False, True])
@pytest.mark.parametrize("separate", [False, True])
def test_prompt_then_decode_equals_one_prompt(dtype, one_projection, rope, separate):
    whole = gqa_call(dtype, [8], tokens=8, heads=(16, 8), head_size=128, **{} if rope else NO_ROPE)
    steps = whole.clone()
    check_gqa(whole)
    qkv = [steps[name] for name in "qkv"]
    if one_projection:
        qkv = onepass.split_qkv(torch.cat(qkv, 2).flatten(2), 16, 8)
    for start, end in [(0, 5), (5, 6), (6, 7), (7, 8)]:
        if separate:
            pasts = {f"past_{name}": steps[f"{name}_cache"][:, :, :start] for name in "kv"}
            presents = {name: poisoned(1, 8, end, 128, dtype=dtype) for name in CACHES}
            steps = steps.replace(**pasts, **presents)
        q, k, v, out = (tensor[:, start:end] for tensor in (*qkv, steps["out"]))
        steps.replace(q=q, k=k, v=v, out=out, seq_lens=ints([end])).run()
    assert_rows_close(steps["out"], whole["out"], steps=1)
    for name in CACHES:
        assert_same_bits(steps[name], whole[name], name)


# https://github.com/microsoft/onnxruntime/pull/25927
def test_window_counts_the_token_itself_in_each_request(dtype):
    assert_means(counting_call(dtype, [4, 3, 8], window=2), [[3.5], [2.5], [7.5]])


# https://github.com/microsoft/onnxruntime/pull/29002
def test_right_padded_prompt_starts_at_position_zero(dtype):
    cos, sin = torch.tensor([[1, 0, -1, 0], [0, 1, 0, -1]], dtype=dtype)[..., None].repeat(1, 1, 32)
    call = counting_call(dtype, [4, 2], tokens=4, cos=cos, sin=sin)
    unit = torch.eye(64)
    call["k"].copy_(unit[0])
    assert_means(call, [[1, 1.5, 2, 2.5], [1, 1.5, 0, 0]])
    assert_equal(call["k_cache"][1, 0, :2], unit[[0, 32]])


# https://github.com/microsoft/onnxruntime/pull/20521
@pytest.mark.parametrize("past_capacity", [None, 3, 8])
def test_each_request_appends_at_its_own_length(dtype, past_capacity):
    assert_means(counting_call(dtype, [2, 4], past_capacity=past_capacity), [[1.5], [2.5]])


# https://github.com/microsoft/onnxruntime/pull/29240
def test_seqlens_k_of_minus_1_is_padding():
    call = counting_call(torch.float16, [4, 4])
    assert_means(call.replace(seq_lens=ints([-1, 3]), length_offset=1), [[0], [2.5]])


# https://github.com/microsoft/onnxruntime/pull/31641
def test_several_tokens_append_right_after_the_past(dtype):
    call = counting_call(dtype, [7], tokens=2, seq_lens=ints([6]), length_offset=1)
    assert_means(call, [[3.5, 4]])


# https://github.com/Dao-AILab/flash-attention/issues/772
@pytest.mark.heavy
@pytest.mark.parametrize("name", CACHES)
@pytest.mark.parametrize("heads", [(4, 2), (24, 2)], ids=["decode", "prefill"])
@pytest.mark.usefixtures("gigabytes")
def test_cache_offsets_do_not_wrap_at_32_bits(name, heads):
    call = gqa_call(torch.float16, [0, 0, 0, 0, 8], tokens=3, heads=heads)
    far = call.clone().replace(**{name: spread(call[name], 0, 2**30)})
    far.run().assert_same_bits(call.run())


# https://github.com/flashinfer-ai/flashinfer/issues/996
@pytest.mark.parametrize("heads", [(24, 8), (40, 8), (24, 4), (28, 4), (64, 4)], ids=str)
@pytest.mark.parametrize("tokens", [1, 20])
def test_query_heads_read_their_own_kv_head(dtype, heads, tokens):
    q_heads, kv_heads = heads
    options = {"heads": heads, "head_size": 128, "tokens": tokens}
    call = gqa_call(
        dtype, [7 + tokens], values=lambda _: torch.arange(kv_heads)[:, None], **options
    )
    call["q"].zero_()
    assert_equal(call.run()["out"], torch.arange(q_heads)[:, None] // (q_heads // kv_heads))


# https://github.com/flashinfer-ai/flashinfer/issues/3864
@pytest.mark.parametrize("codes", [None, "e4m3"])
def test_window_slides_with_each_new_token(dtype, codes):
    options = {"codes": codes, "k_scale": torch.ones(1), "v_scale": torch.ones(1)} if codes else {}
    call = counting_call(dtype, [12], tokens=8, capacity=16, window=4, **options)
    assert_means(call, [[3.5 + token for token in range(8)]])


def check_paged_e4m3_window(lengths, tokens):
    options = {"heads": (32, 16), "head_size": 256, "window": 1024, "page_size": 16}
    check_gqa(gqa_call(torch.bfloat16, lengths, tokens=tokens, codes="e4m3", **options))


def test_window_over_paged_e4m3():
    check_paged_e4m3_window([1100], tokens=8)


@cuda_only
@pytest.mark.parametrize("tokens", [8, 17], ids=["decode", "prefill"])
@pytest.mark.parametrize("seed", range(12))
def test_window_over_paged_e4m3_with_any_data(seed, tokens):
    torch.manual_seed(seed)
    check_paged_e4m3_window([1025 + seed, *torch.randint(1025, 4000, (seed % 4,)).tolist()], tokens)


# https://github.com/vllm-project/vllm/pull/56974
@pytest.mark.heavy
@pytest.mark.parametrize(("batch", "heads"), [(1024, 64), (65537, 1)])
@pytest.mark.parametrize("is_packed", [False, True])
def test_more_requests_and_heads_than_a_grid_axis_holds(batch, heads, is_packed):
    options = packed([1] * batch) if is_packed else {}
    call = gqa_call(torch.float16, [1] * batch, heads=(heads, heads), head_size=16, **options)
    assert_equal(call.run()["out"], call["v"])
