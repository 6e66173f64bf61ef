"""Shapes and combinations that an operation has no kernel for."""

import pytest
import torch

import onepass
from specs.delta_mixer import checkpointed, small_mixer
from specs.delta_step import small_drafts, small_step
from specs.fp8_ffn import small_ffn
from specs.fp8_gate_up import small_gate_up
from specs.gqa import small_gqa
from specs.kda_prepare import small_kda
from specs.linear import small_linear
from specs.masked_attention import small_masked
from specs.select_append import small_append
from specs.select_keys import small_select
from specs.sparse_attention import small_extra, small_sparse
from support.asking import ask
from support.delta_layer import drafts_call, step_call
from support.ffn import swiglu_call
from support.fp8 import quantized
from support.fp8_ffn import gate_up_call
from support.gqa import packed, rotary_tables
from support.hyper import hyper_call
from support.linear import Weight, linear_call
from support.norm import norm_call
from support.refusals import altered, assert_names, codes
from support.sparse_cache import append_call, with_norm
from support.tensors import BF16, guarded, ints, pitched
from support.top_k import top_k_call


@pytest.mark.usefixtures("default_device")
@pytest.mark.parametrize(
    ("build", "parts"),
    [
        (lambda: norm_call(BF16, (2, 12)), ("rms_norm", "x", 8, 12)),
        (lambda: norm_call(BF16, (2, 16392)), ("rms_norm", "x", 16384, 16392)),
        (lambda: quantized(norm_call(BF16, (2, 192))), ("rms_norm", "x", 128, 192)),
        (
            lambda: norm_call(BF16, (3, 3, 3, 8), x=torch.ones(4, 4, 4, 8, dtype=BF16)[:3, :3, :3]),
            ("rms_norm", "x", "two strides", [128, 32, 8, 1]),
        ),
        (
            lambda: norm_call(BF16, (2, 8), weight_type=torch.float16),
            ("rms_norm", "weight", "bfloat16", "float16"),
        ),
        (lambda: swiglu_call(BF16, (2, 12)), ("swiglu", "gate_up", 16, 24)),
        (lambda: quantized(swiglu_call(BF16, (2, 192))), ("swiglu", "gate_up", 128, 192)),
        (
            lambda: quantized(swiglu_call(BF16, (2, 128)), "packed", ue8m0=False),
            ("swiglu", "scales", "ue8m0", "int32"),
        ),
        (lambda: small_gate_up(x=codes(2, 192)), ("fp8_gate_up", "x", "multiple of 128", 192)),
        (lambda: small_gate_up(x_scales=None), ("fp8_gate_up", "x_scales", "", "none")),
        (
            lambda: small_gate_up(coded=False, x_scales=torch.ones(2, 3)),
            ("fp8_gate_up", "x_scales", "none", "a tensor"),
        ),
        (
            lambda: small_gate_up(x_scales=torch.ones(2, 1, dtype=torch.int32)),
            ("fp8_gate_up", "x_scales", "float32", "int32"),
        ),
        (
            lambda: small_gate_up(gate_up_weight=codes(384, 512)),
            ("fp8_gate_up", "gate_up_weight", "384]", [384, 512]),
        ),
        (
            lambda: small_gate_up(gate_up_weight=codes(384, 512).T),
            ("fp8_gate_up", "gate_up_weight", "", 512),
        ),
        (
            lambda: small_gate_up(gate_up_weight=codes(384, 384)),
            ("fp8_gate_up", "gate_up_weight", 256, 384),
        ),
        (
            lambda: small_gate_up(gate_up_scales=torch.ones(3, 4)),
            ("fp8_gate_up", "gate_up_scales", [4, 3], [3, 4]),
        ),
        (
            lambda: small_gate_up(gate_up_scales=torch.ones(512, 1)),
            ("fp8_gate_up", "gate_up_scales", [4, 3], [512, 1]),
        ),
        (
            lambda: small_gate_up(separate=True, up_scales=None),
            ("fp8_gate_up", "up_scales", "", "none"),
        ),
        (
            lambda: small_gate_up(separate=True, up_weight=codes(128, 384)),
            ("fp8_gate_up", "up_weight", [256, 384], [128, 384]),
        ),
        (
            lambda: small_gate_up(scale_layout="packed", ue8m0=False),
            ("fp8_gate_up", "scales", "ue8m0", "int32"),
        ),
        (
            lambda: small_gate_up().replace(dtype=torch.float32),
            ("fp8_gate_up", "dtype", "float16 or bfloat16", "Float"),
        ),
        (
            lambda: altered(
                gate_up_call(BF16, (2, 3, 128, 128)), "x", lambda x: guarded(x, (512, 128, 1))
            ),
            ("fp8_gate_up", "x", "one stride", [512, 128, 1]),
        ),
        (
            lambda: small_ffn(down_weight=codes(256, 384)),
            ("fp8_ffn", "down_weight", [384, 256], [256, 384]),
        ),
        (
            lambda: small_ffn(down_scales=torch.ones(2, 3)),
            ("fp8_ffn", "down_scales", [3, 2], [2, 3]),
        ),
        (
            lambda: altered(small_ffn(coded=False), "out", torch.Tensor.half),
            ("fp8_ffn", "out", "bfloat16", "float16"),
        ),
        (
            lambda: small_ffn().replace(dtype=torch.float16),
            ("fp8_ffn", "dtype", "bfloat16 like out", "float16"),
        ),
        (
            lambda: small_ffn(coded=False).replace(dtype=torch.float16),
            ("fp8_ffn", "dtype", "bfloat16 like x", "float16"),
        ),
        (
            lambda: small_kda(weight=torch.ones(384, 5)),
            ("kda_prepare", "weight", [384, 4], [384, 5]),
        ),
        (lambda: small_mixer(heads=(2, 3)), ("delta_mixer", "v", 2, 3)),
        (
            lambda: small_mixer().replace(checkpoint_tokens=ints([[64], [64]])),
            ("delta_mixer", "checkpoint_slots"),
        ),
        (
            lambda: checkpointed(ints([[2], [-1]])).replace(conv_slots=ints([1, 0])),
            ("delta_mixer", "checkpoint_conv_slots"),
        ),
        (lambda: small_step(heads=(1, 9)), ("delta_step", "v", 8, 9)),
        (lambda: step_call(BF16, [9]), ("delta_step", "slots", 8, 9)),
        (lambda: small_step(spare_rows=1).replace(cu_seqlens=None), ("delta_step", "slots", 5)),
        (lambda: drafts_call(BF16, [9]), ("delta_step", "draft_states", 8, 9)),
        (
            lambda: small_drafts(accepted=ints([1, 1])),
            ("delta_step", "accepted", "none", "a tensor"),
        ),
        (
            lambda: small_drafts().replace(slots=ints([[0, 1], [2, 3]])),
            ("delta_step", "slots", "[*]", [2, 2]),
        ),
        (
            lambda: small_drafts(spare_rows=1).replace(cu_seqlens=None),
            ("delta_step", "slots", "every 2 of the 5"),
        ),
        (
            lambda: small_drafts().replace(states=torch.ones(4, 2, 128, 128).mT),
            ("delta_step", "draft_states", "order"),
        ),
        (
            lambda: small_drafts().replace(states=torch.ones(4, 2, 128, 128, dtype=BF16)),
            ("delta_step", "draft_states", "bfloat16", "float32"),
        ),
        (lambda: small_gqa(head_size=20), ("gqa", "q", "multiple of 8", 20)),
        (lambda: small_gqa(head_size=264), ("gqa", "q", "256, or 512", 264)),
        (lambda: small_gqa(head_size=1024), ("gqa", "q", "256, or 512", 1024)),
        (lambda: small_gqa(heads=(7, 3)), ("gqa", "k_cache", 7, 3)),
        (lambda: small_gqa().replace(v=None), ("gqa", "v", "a tensor", "none")),
        (lambda: small_gqa().replace(k=None), ("gqa", "k", "a tensor", "none")),
        (
            lambda: small_gqa(seq_lens=None, reads_only=True, length_offset=1),
            ("gqa", "length_offset", "0 without seq_lens", 1),
        ),
        (
            lambda: small_gqa().replace(cu_seqlens=ints([0, 1, 2])),
            ("gqa", "q", "[*, *, *]", [2, 1, 4, 64]),
        ),
        (
            lambda: small_gqa(**packed([1, 1])).replace(cu_seqlens=None),
            ("gqa", "q", "[*, *, *, *]", [2, 4, 64]),
        ),
        (
            lambda: small_gqa(**packed([1, 1])).replace(cu_seqlens=ints([])),
            ("gqa", "cu_seqlens", "at least 1", 0),
        ),
        (lambda: small_gqa(pool=1), ("gqa", "k_cache", "[2, ", [1, 2, 8, 64])),
        (
            lambda: small_gqa(pool=3, first_slots=ints([0, 0])),
            ("gqa", "k_cache", "[2, ", [3, 2, 8, 64]),
        ),
        (
            lambda: altered(small_gqa(codes="e4m3"), "v_cache", lambda v: v.view(torch.int8)),
            ("gqa", "v_cache", "e4m3", "int8"),
        ),
        (
            lambda: altered(small_gqa(), "k_cache", lambda k: k.view(torch.float16)),
            ("gqa", "k_cache", "bfloat16", "float16"),
        ),
        (
            lambda: altered(
                small_gqa(codes="int8", head_size=24), "k_cache", torch.Tensor.contiguous
            ),
            ("gqa", "k_cache", "16 bytes", 24),
        ),
        (
            lambda: small_gqa(v_scale=torch.ones(1)),
            ("gqa", "v_scale", "bfloat16 cache", "a tensor"),
        ),
        (
            lambda: small_gqa(codes="int8").replace(k_scale=torch.ones(2)),
            ("gqa", "k_scale", [2, 64], [2]),
        ),
        (
            lambda: small_gqa(codes="int8").replace(k_scale=torch.ones(1, 64)),
            ("gqa", "k_scale", [2, 64], [1, 64]),
        ),
        (lambda: small_gqa(past_capacity=9), ("gqa", "past_k", "8 slots", 9)),
        (lambda: small_gqa(past_capacity=7).replace(past_v=None), ("gqa", "past_v", "", "none")),
        (lambda: small_gqa(past_capacity=7).replace(past_k=None), ("gqa", "past_k", "", "none")),
        (
            lambda: small_gqa(past_capacity=7).replace(page_table=ints([[0], [1]])),
            ("gqa", "page_table", "separate past", "a tensor"),
        ),
        (
            lambda: small_gqa(reads_only=True, k_norm_weight=torch.ones(64)),
            ("gqa", "k_norm_weight", "without k", "a tensor"),
        ),
        (
            lambda: small_gqa(q_norm_weight=torch.ones(66)[2:]),
            ("gqa", "q_norm_weight", "16 bytes"),
        ),
        (lambda: small_gqa(bias=torch.ones(2, 2, 1, 8)), ("gqa", "bias", "2, 4, ", [2, 2, 1, 8])),
        (lambda: small_gqa(seq_lens=None), ("gqa", "seq_lens", "since k is given", "none")),
        (
            lambda: small_gqa(seq_lens=None, reads_only=True, bias=torch.ones(1, 1, 1, 7)),
            ("gqa", "bias", "8 columns, without seq_lens", 7),
        ),
        (
            lambda: small_gqa(bias_axes="", bias_type=torch.float16),
            ("gqa", "bias", "bfloat16", "float16"),
        ),
        (lambda: small_gqa(sin=None), ("gqa", "sin")),
        (lambda: small_gqa(cos=None, sin=None, positions=ints([[0], [0]])), ("gqa", "cos")),
        (lambda: small_gqa(**rotary_tables(8, 24, BF16)), ("gqa", "cos", 8, 12)),
        (lambda: small_gqa(**rotary_tables(8, 80, BF16)), ("gqa", "cos", 32, 40)),
        (lambda: small_masked(head_sizes=(80, 80)), ("masked_attention", "q", 576, 80)),
        (lambda: small_masked(head_sizes=(128, 64)), ("masked_attention", "v", 128, 64)),
        (lambda: small_masked(heads=(7, 3)), ("masked_attention", "k", 7, 3)),
        (
            lambda: small_masked(batch=2).replace(mask=torch.ones(3, 1, 8)),
            ("masked_attention", "mask", 2, 3),
        ),
        (lambda: small_sparse("128"), ("sparse_attention", "q", 576, 128)),
        (
            lambda: altered(small_sparse(), "k", lambda k: k[:, :, 0]),
            ("sparse_attention", "k", "[pages, P, Hkv, Dk]", [4, 2, 512]),
        ),
        (lambda: small_sparse(heads=(7, 3)), ("sparse_attention", "k", 7, 3)),
        (
            lambda: small_sparse("fp8_528", torch.float16),
            ("sparse_attention", "q", "bfloat16", "float16"),
        ),
        (
            lambda: small_sparse("fp8_528").replace(row_format="fp8_656"),
            ("sparse_attention", "q", 576, 512),
        ),
        (
            lambda: small_sparse("fp8_528").replace(row_format="fp8_584"),
            ("sparse_attention", "k", 584, 528),
        ),
        (
            lambda: small_sparse("fp8_528").replace(row_format=None),
            ("sparse_attention", "k", "row_format", "float8"),
        ),
        (lambda: small_sparse("fp8_528", separate_v=True), ("sparse_attention", "v", "FP8")),
        (
            lambda: altered(small_sparse("fp8_584"), "k", lambda k: pitched(k, 8)),
            ("sparse_attention", "k", "contiguous", 592),
        ),
        (lambda: small_sparse("fp8_584", page_gap=8), ("sparse_attention", "k", "16 bytes", 1176)),
        (
            lambda: altered(small_sparse("fp8_584"), "k", lambda k: k[0]),
            ("sparse_attention", "k", "[*, *, 1, 584]", [2, 1, 584]),
        ),
        (
            lambda: altered(small_sparse("576", separate_v=True), "v", torch.Tensor.contiguous),
            ("sparse_attention", "v", "strides of k", 512),
        ),
        (
            lambda: altered(small_sparse(separate_v=True), "v", lambda v: v[..., :256]),
            ("sparse_attention", "v", "head size", "512/256"),
        ),
        (
            lambda: altered(small_sparse(), "indices", torch.Tensor.long),
            ("sparse_attention", "indices", "int32", "int64"),
        ),
        (
            lambda: small_sparse(separate_v=True, extra=small_extra()),
            ("sparse_attention", "extra_v", "a tensor", "none"),
        ),
        (
            lambda: small_sparse(extra=small_extra(separate_v=True)),
            ("sparse_attention", "extra_v", "none", "a tensor"),
        ),
        (
            lambda: small_sparse(extra=small_extra() | {"indices": None}),
            ("sparse_attention", "extra_indices", "a tensor", "none"),
        ),
        (
            lambda: small_sparse(extra=small_extra(kv_heads=2)),
            ("sparse_attention", "extra_k", "1, 512", "2, 512"),
        ),
        (lambda: append_call(BF16, ints([0]), width=12), ("sparse_append", "rows", 8, 12)),
        (lambda: append_call(BF16, ints([0]), width=8200), ("sparse_append", "rows", 8192, 8200)),
        (lambda: append_call(BF16, ints([0]), ue8m0=True), ("sparse_append", "row_format", "FP8")),
        (
            lambda: append_call(BF16, ints([0]), "fp8_528", heads=2),
            ("sparse_append", "rows", "[*, 1, *]", [1, 2, 512]),
        ),
        (
            lambda: top_k_call(torch.ones(1, 8), 1).replace(scores=torch.ones(1, 2**22 + 1)),
            ("top_k", "scores", 2**22, 2**22 + 1),
        ),
        (lambda: top_k_call(torch.ones(1, 8), 2).replace(k=3), ("top_k", "out", 3, [1, 2])),
        (lambda: small_select(heads=0), ("select_keys", "q", "1 to 128 heads", 0)),
        (lambda: small_select(heads=129), ("select_keys", "q", "1 to 128 heads", 129)),
        (
            lambda: altered(small_select(), "q", torch.Tensor.half),
            ("select_keys", "q", "bfloat16", "float16"),
        ),
        (
            lambda: small_select(cache_scales=torch.ones(2, 8)),
            ("select_keys", "cache_scales", "16-bit"),
        ),
        (
            lambda: small_select(page_table=ints([[0] * (2**19 + 1)] * 2)),
            ("select_keys", "page_table", 2**22, 2**22 + 8),
        ),
        (
            lambda: altered(small_append(), "recent", lambda recent: recent[:, :2]),
            ("select_append", "recent", "at least 3", 2),
        ),
        (lambda: small_append(recent=None, slots=None), ("select_append", "recent", "pool_size")),
        (
            lambda: with_norm(append_call(BF16, ints([0]), width=776), 512),
            ("sparse_append", "rows", "at most 768", 776),
        ),
        (
            lambda: with_norm(append_call(BF16, ints([0])), 520),
            ("sparse_append", "norm_weight", 512, 520),
        ),
        (lambda: small_linear((65, 8)), ("linear", "x", "at most 64 tokens", 65)),
        (lambda: small_linear((5, 13, 8)), ("linear", "x", "at most 64 tokens", 65)),
        (
            lambda: linear_call(BF16, (65, 128), Weight(8, torch.float8_e4m3fn), Weight(8)),
            ("linear", "x", "at most 64 tokens with a weight of bfloat16", 65),
        ),
        (lambda: small_linear((2, 12)), ("linear", "x", 8, 12)),
        (
            lambda: linear_call(BF16, (2, 192), Weight(8, torch.float8_e4m3fn)),
            ("linear", "weight_0", 128, 192),
        ),
        (
            lambda: linear_call(BF16, (2, 8), Weight(8), Weight(8, torch.float16)),
            ("linear", "weight_1", "bfloat16", "float16"),
        ),
        (lambda: small_linear(scales_0=torch.ones(1, 1)), ("linear", "scales_0", "none", "tensor")),
        (lambda: small_linear(unit_offset=True), ("linear", "norm_weight", "unit_offset", "none")),
        (
            lambda: altered(small_linear((2, 3, 8), grouped=True), "x", lambda x: x[0, 0]),
            ("linear", "x", "an axis of groups", [8]),
        ),
        (lambda: hyper_call(BF16, (2, 12)), ("hyper_connection", "streams", 8, 12)),
        (lambda: hyper_call(BF16, (1, 8200)), ("hyper_connection", "streams", 8192, 8200)),
        (
            lambda: hyper_call(BF16, (2, 8), write=False, read=None),
            ("hyper_connection", "read", "update"),
        ),
        (
            lambda: altered(hyper_call(BF16, (2, 8)), "weight", lambda weight: weight[:8]),
            ("hyper_connection", "weight", "24 or 4 rows", 8),
        ),
        (
            lambda: altered(hyper_call(BF16, (2, 3, 8)), "update", lambda u: u.view(3, 2, 8)),
            ("hyper_connection", "update", [2, 3], [3, 2, 8]),
        ),
        (
            lambda: altered(hyper_call(BF16, (3, 3, 8)), "update", lambda u: u.transpose(0, 1)),
            ("hyper_connection", "update", "viewed as one", [8, 24, 1]),
        ),
    ],
    ids=lambda value: "-".join(map(str, value[:2])) if isinstance(value, tuple) else "",
)
def test_unsupported_call(build, parts):
    call = build()
    message = call.refusal()
    assert_names(message, *parts)
    assert ask(call) == onepass.Support(message)


@pytest.mark.usefixtures("default_device")
@pytest.mark.parametrize(
    ("build", "kind"),
    [
        (lambda: small_gqa(head_size=264), onepass.UnsupportedError),
        (lambda: small_masked(head_sizes=(80, 80)), onepass.UnsupportedError),
        (lambda: step_call(BF16, [9]), onepass.UnsupportedError),
        (lambda: small_linear((65, 8)), onepass.UnsupportedError),
        (lambda: small_gqa(heads=(7, 3)), ValueError),
        (lambda: small_gqa().replace(window=0), ValueError),
    ],
)
def test_only_a_valid_call_is_an_unsupported_error(build, kind):
    with pytest.raises(ValueError, match="expected") as error:
        build().run()
    assert error.type is kind


def test_sparse_cache_has_fewer_than_2_to_the_31_rows():
    call = altered(small_sparse(), "k", lambda k: k[:1].expand(2**30, -1, -1, -1))
    with pytest.raises(ValueError, match="expected") as error:
        call.run()
    assert_names(str(error.value), "sparse_attention", "k", "2^31", 2**31)
