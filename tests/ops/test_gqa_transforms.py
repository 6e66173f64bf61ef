"""What gqa does to new queries and keys: RMSNorm and RoPE."""

import pytest
import torch

from support import cuda_only
from support.compare import assert_same_bits
from support.gqa import NO_ROPE, check_gqa, extremes, gqa_call, rotary_tables
from support.gqa_layout import unused_positions
from support.gqa_paths import each_kernel, each_path, shaped_call
from support.tensors import guarded

pytestmark = pytest.mark.usefixtures("default_device")

FP16, BF16 = torch.float16, torch.bfloat16
both_kernels = pytest.mark.parametrize("tokens", [3, 20], ids=["decode", "prefill"])
own_or_float32 = pytest.mark.parametrize("float32", [False, True], ids=["own", "fp32"])
both_pairings = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


@both_kernels
@own_or_float32
@both_pairings
@pytest.mark.parametrize(
    ("head_size", "width"),
    [
        *[(24, 16), (64, 16), (64, 64), (72, 48), (96, 48), (128, 96), (128, 128)],
        *[(248, 240), (256, 64), (256, 256), (512, 144), (512, 512)],
    ],
)
def test_rope(dtype, tokens, head_size, width, interleaved, float32):
    tables = rotary_tables(40, width, torch.float32 if float32 else dtype)
    options = {"head_size": head_size, "interleaved": interleaved, **tables}
    check_gqa(gqa_call(dtype, [40, 3], tokens=tokens, **options))


@each_path
def test_without_rope(dtype, shape):
    check_gqa(shaped_call(dtype, shape, **NO_ROPE))


@cuda_only
@both_pairings
@pytest.mark.parametrize(("batch", "tokens"), [(128, 16), (4, 512)], ids=["decode", "prefill"])
@pytest.mark.parametrize("codes", [None, "e4m3", "int8"])
def test_both_backends_cache_the_same_bits(dtype, batch, tokens, interleaved, codes):
    options = {"heads": (1, 1), "head_size": 128, "interleaved": interleaved, "window": 1}
    options |= {"codes": codes, "scales": "channel", **rotary_tables(512, 128, torch.float32)}
    call = gqa_call(dtype, [tokens] * batch, tokens=tokens, **options)
    on_cpu = call.map(torch.Tensor.cpu).run()
    assert_same_bits(call.run()["k_cache"].cpu(), on_cpu["k_cache"])


@each_kernel
@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=["i32", "i64"])
@pytest.mark.parametrize("reads_only", [False, True], ids=["append", "read"])
def test_positions_choose_table_rows(shape, index_type, reads_only):
    tables = rotary_tables(10, 64, FP16)  # Shorter than the requests, which positions allow.
    call = shaped_call(FP16, shape, reads_only=reads_only).replace(**tables)
    positions = torch.randint(10, call["q"].shape[:-2], dtype=index_type)
    check_gqa(call.replace(positions=positions))


@each_kernel
@pytest.mark.parametrize("lookahead", [0, 2, None])
@pytest.mark.parametrize("garbage", extremes(torch.int64))
def test_token_that_sees_no_key_may_have_any_position(shape, lookahead, garbage):
    first_slots = (torch.tensor(shape["lengths"]) - torch.arange(len(shape["lengths"]))).clamp(0)
    call = shaped_call(FP16, shape, first_slots=first_slots, lookahead=lookahead)
    is_unused = unused_positions(call)
    assert is_unused.any()
    positions = torch.randint(len(call["cos"]), is_unused.shape).masked_fill(is_unused, garbage)
    check_gqa(call.replace(positions=positions))


@both_kernels
def test_positions_may_be_strided(tokens):
    positions = guarded(torch.randint(40, (3, tokens)), strides=(1, 5))
    check_gqa(gqa_call(FP16, [40, 3, 25], tokens=tokens, positions=positions))


@both_kernels
@own_or_float32
@pytest.mark.parametrize("head_size", [8, 40, 64, 96, 128, 136, 256, 512])
def test_norms(dtype, tokens, head_size, float32):
    options = {"head_size": head_size, "norm_type": torch.float32 if float32 else dtype}
    check_gqa(gqa_call(dtype, [40, 3], tokens=tokens, **options))


@each_path
@pytest.mark.parametrize(
    "options",
    [
        {"q_norm_weight": None},
        {"k_norm_weight": None},
        NO_ROPE,
        {"interleaved": True, "norm_eps": 0.5},
        {"reads_only": True},
        {"codes": "e4m3", "scales": "channel"},
    ],
    ids=["k", "q", "bare", "norm_eps", "read", "e4m3"],
)
def test_norms_with_other_options(shape, options):
    check_gqa(shaped_call(BF16, shape, norm_type=BF16, **options))


@both_kernels
def test_norms_of_zero_tiny_and_huge_heads(dtype, tokens):
    call = gqa_call(dtype, [40, 30, 25], tokens=tokens, norm_type=dtype)
    for name in "qk":
        call[name].mul_(torch.tensor([0, 1e-3, 1e4]).view(3, 1, 1, 1))
    check_gqa(call)


@both_kernels
def test_norms_without_eps_leave_padding_zero(tokens):
    check_gqa(gqa_call(FP16, [40, 1, 0], tokens=tokens, head_size=40, norm_type=FP16, norm_eps=0.0))
