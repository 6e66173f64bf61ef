"""The block-scaled FP8 feed-forward layer, and its first half alone.

Shapes are (tokens, K, I). On Hopper, a split-K kernel takes tiles of 8 to 64 tokens and splits a
product's sum over up to 8 blocks. A persistent kernel takes over once tiles of 128 tokens by
256 weight rows fill most of the GPU. Shapes that reach it are too slow for the CPU. Other GPUs have
a stream-K kernel and a tiled one in those roles.
"""

import math

import pytest
import torch

import onepass
from onepass.fp8 import empty_quantized
from support import cuda_only, cuda_only_cases
from support.compare import assert_equal, assert_same_bits, bits
from support.fp8_ffn import E4M3, check_exact, ffn_call, gate_up_call, row_errors
from support.tensors import assert_guards_intact, guarded, pitched

pytestmark = pytest.mark.usefixtures("default_device")

BF16 = torch.bfloat16
GLM_HIDDEN = 4096

ops = pytest.mark.parametrize("build", [gate_up_call, ffn_call], ids=["gate_up", "ffn"])
inputs = pytest.mark.parametrize("coded", [True, False], ids=["codes", "16-bit"])

# The split-K kernel with one split and with several, and the persistent kernel in both GEMMs.
paths = cuda_only_cases("shape", [(70, 128, 128), (11, 640, 384)], [(4100, 1152, 640)])


@ops
@cuda_only_cases(
    "shape",
    [
        (1, 128, 128),
        (1, 4096, 128),
        (3, 384, 384),
        (8, 256, 640),
        (9, 896, 256),
        (16, 1024, 128),
        (17, 1152, 384),
        (32, 128, 1152),
        (33, 640, 384),
        (63, 384, 256),
        (64, 768, 128),
        (65, 384, 384),
        (200, 256, 128),
    ],
    [(5, 384, 17152), (63, 4096, 384), (65, 4096, 4096), (700, 1152, 640)],
)
def test_split_k_shapes(dtype, build, shape):
    check_exact(build(dtype, shape))


@ops
@cuda_only_cases(
    "shape",
    [],
    [
        (8191, 384, 384),  # Odd numbers of column blocks.
        (8191, 128, 256),
        (17100, 128, 128),  # 134 tiles of one group each.
        (2049, 4096, 1024),  # An odd number of token tiles, the last with one token.
        (4000, 1024, 512),
        (897, 4096, 4096),
        (130, 384, 12288),
        (129, 128, 17152),
        (100, 384, 12288),  # Unpaired blocks, with one tile each and with several.
        (513, 512, 12288),
        (300, 12288, 256),
        (256, 4096, 12288),  # A wave of whole tiles, and then split ones.
        (380, 2176, 1536),  # Only split tiles, of unequal lengths. One in four has no tokens.
        (500, 3328, 2176),  # Split tiles in the down product too.
    ],
)
def test_persistent_shapes(dtype, build, shape):
    check_exact(build(dtype, shape))


@cuda_only
@ops
@pytest.mark.parametrize("multiprocessors", [1, 3, 7])
@pytest.mark.parametrize("tokens", [5, 40, 100, 1100])
def test_a_block_may_take_many_weight_blocks(gpu_limits, build, tokens, multiprocessors):
    """Its share of them may also begin and end within one."""
    gpu_limits(multiprocessors)
    check_exact(build(BF16, (tokens, 1408, 640)))


def each_code_alone(rows, columns):
    """Return rows that are zero but for one finite code, which all take their turn."""
    row = torch.arange(rows)
    codes = torch.zeros(rows, columns, dtype=torch.uint8)
    codes[row, row * 5 % columns] = (row % 127 + row // 127 % 2 * 128).byte()
    return codes.view(E4M3)


def test_every_code_of_a_token_is_multiplied_exactly():
    call = gate_up_call(BF16, (254, 256, 128))
    call["x"].copy_(each_code_alone(254, 256))
    check_exact(call)


@pytest.mark.parametrize("tokens", [3, 70])
def test_every_code_of_a_weight_is_multiplied_exactly(tokens):
    call = constant_call(ffn_call, (tokens, 256, 256), gate=20.0, up=20.0, limit=10.0)
    call["down_weight"].copy_(each_code_alone(256, 256))
    check_exact(call)


@cuda_only_cases("shape", [(8191, 128, 128)], [(8191, GLM_HIDDEN, 256)])
def test_long_prompt(shape):
    check_exact(ffn_call(BF16, shape, coded=False, limit=10.0))


@ops
@pytest.mark.heavy
@cuda_only_cases(
    "shape",
    [(1, GLM_HIDDEN, 256)],
    [
        (tokens, GLM_HIDDEN, width // ranks)
        for width, token_counts in ((12288, (1, 63, 1100)), (2048, (3, 65)))
        for ranks in (1, 2, 4, 8)
        for tokens in token_counts
    ],
)
def test_tensor_parallel_widths(build, shape):
    check_exact(build(BF16, shape, coded=False, limit=10.0, ue8m0=True))


@ops
@inputs
@pytest.mark.parametrize("leading", [(), (2, 3), (2, 1, 5)], ids=str)
def test_ranks(build, coded, leading):
    check_exact(build(BF16, (*leading, 256, 128), coded=coded))


@ops
@paths
@pytest.mark.parametrize(
    "options",
    [
        {"limit": 2.5},
        {"limit": 1.2345},  # Neither activation type holds it.
        {"alpha": 1.702},
        {"limit": 7.0, "alpha": 1.702, "up_plus_one": True},
        {"round_activation": False},
        {"round_product": False},
        {"round_activation": False, "round_product": False, "ue8m0": True},
        {"amax_floor": 112.0, "coded": False},
        {"ue8m0": True, "coded": False},
        {"separate": True},
    ],
    ids="-".join,
)
def test_options(dtype, build, shape, options):
    check_exact(build(dtype, shape, **options))


@ops
@pytest.mark.parametrize("flags", [(), ("ue8m0",), ("multiply_by_inverse",)], ids="".join)
@paths
def test_16_bit_input_is_quantised_like_any_other_rows(dtype, build, shape, flags):
    options = {"amax_floor": 2.0, **dict.fromkeys(flags, True)}
    call = build(dtype, shape, exact=False, coded=False, **options)
    x = call["x"]
    # silu(32) is 32, and up / 32 must not be a denormal.
    x[x.abs() < 2**-9] = 0
    codes, scales = onepass.swiglu_quant(torch.full_like(x, 32), up=x / 32, **options)
    coded = call.clone().replace(x=codes, x_scales=scales, dtype=dtype).run()
    call.run_guarded()
    for name in call.outputs:
        assert_same_bits(call[name], coded[name], name)


@ops
def test_codes_round_to_bfloat16_by_default(build):
    call = build(BF16, (3, 256, 128))
    call.replace(dtype=None).run_allocating().assert_same_bits(call.run())


def test_the_result_of_codes_may_take_its_type_from_out():
    call = ffn_call(torch.float16, (3, 256, 128))
    call.clone().replace(dtype=None).run().assert_same_bits(call.run())


@paths
@pytest.mark.parametrize(
    ("layout", "ue8m0"),
    [("column_major", False), ("tma_aligned", False), ("tma_aligned", True), ("packed", True)],
)
def test_layouts_of_written_scales(dtype, shape, layout, ue8m0):
    check_exact(gate_up_call(dtype, shape, scale_layout=layout, ue8m0=ue8m0))


@ops
@paths
@pytest.mark.parametrize("layout", ["column_major", "tma_aligned", "sparse"])
def test_layouts_of_read_scales(device, build, shape, layout):
    """The weights' scales get them too. For those, column-major is transposed."""

    def laid_out(scales):
        rows, groups = scales.shape
        if layout == "sparse":
            return guarded(scales, (3 * groups + 1, 3), offset=1)
        return guarded(
            scales, empty_quantized((rows, 128 * groups), device, scale_layout=layout)[1].stride()
        )

    call = build(BF16, shape, separate=True)
    names = [name for name in call.tensors if name.endswith("_scales")]
    check_exact(call.replace(**{name: laid_out(call[name]) for name in names}))


@ops
@paths
@inputs
@pytest.mark.parametrize("separate", [False, True], ids=["merged", "separate"])
def test_padded_rows(build, shape, coded, separate):
    call = build(BF16, shape, coded=coded, separate=separate)
    names = [name for name in call.tensors if not name.endswith("scales")]
    padded = {name: pitched(call[name], 16 * gap, 16) for gap, name in enumerate(names, 1)}
    check_exact(call.replace(**padded))


@ops
@paths
def test_up_may_lie_before_the_gate(build, shape):
    call = build(BF16, shape)
    (up, gate), (up_scales, gate_scales) = (
        call[name].chunk(2) for name in ("gate_up_weight", "gate_up_scales")
    )
    halves = {"gate_up_weight": gate, "gate_up_scales": gate_scales}
    check_exact(call.replace(**halves, up_weight=up, up_scales=up_scales))


@paths
def test_output_may_be_the_input(dtype, shape):
    call = ffn_call(dtype, shape, exact=False, coded=False)
    expected = call.clone().run()["out"]
    assert_same_bits(call.replace(out=call["x"]).run()["x"], expected)
    assert_guards_intact(call["x"])


@ops
@pytest.mark.parametrize("ue8m0", [False, True], ids=["plain", "ue8m0"])
@cuda_only_cases("shape", [(63, 384, 640)], [(63, GLM_HIDDEN, 2048), (2049, GLM_HIDDEN, 1024)])
def test_error_is_that_of_the_unfused_chain(dtype, build, shape, ue8m0):
    fused, chain = row_errors(build(dtype, shape, exact=False, limit=10.0, ue8m0=ue8m0))
    assert chain.max() < 0.06  # e4m3 rounds by up to 1/16.
    assert fused.norm() <= 1.1 * chain.norm()
    assert fused.max() <= 1.1 * chain.max()


@ops
@paths
@pytest.mark.parametrize(
    ("name", "coded", "value"),
    [
        ("x", True, math.nan),
        ("x_scales", True, math.nan),
        ("x", False, math.nan),
        ("x", False, math.inf),
    ],
    ids=["code", "scale", "16-bit", "16-bit-infinity"],
)
def test_nan_spoils_its_own_token_only(build, shape, name, coded, value):
    call = build(BF16, shape, exact=False, coded=coded, limit=10.0)
    clean = call.clone().run()
    is_spoilt = torch.arange(shape[0]) % 9 == 1
    is_spoilt[-1] = True
    spoilt = call[name].float()
    spoilt[is_spoilt, -1] = value
    call[name].copy_(spoilt)
    call.run_guarded()
    for output in call.outputs:
        assert_equal(call[output].float()[is_spoilt], math.nan, output)
        assert_same_bits(bits(call[output])[~is_spoilt], bits(clean[output])[~is_spoilt], output)


@paths
@pytest.mark.parametrize("code", [0x7F, 0xFF])
def test_a_nan_weight_spoils_its_own_column_only(shape, code):
    call = ffn_call(BF16, shape, exact=False)
    clean = call.clone().run()["out"]
    is_spoilt = torch.arange(shape[1]) % 7 == 1
    rows = is_spoilt.nonzero()[:, 0]
    call["down_weight"].view(torch.uint8)[rows, rows * 3 % shape[2]] = code
    out = call.run()["out"]
    assert_equal(out[:, is_spoilt], math.nan)
    assert_same_bits(out[:, ~is_spoilt], clean[:, ~is_spoilt])


@cuda_only
@ops
@pytest.mark.parametrize("separate", [False, True], ids=["merged", "separate"])
def test_weights_are_not_copied(build, separate):
    call = build(BF16, (3, GLM_HIDDEN, 2048), coded=False, separate=separate)
    assert call.run().peak_bytes() < GLM_HIDDEN * 2048 / 2


# Faults reported in other kernels.


def constant_call(build, shape, gate, up, **options):
    """Return a call whose products are ``gate`` and ``up``, which may vary by block of columns."""
    call = build(BF16, shape, separate=True, ue8m0=True, **options)
    for name, tensor in call.tensors.items():
        if name not in call.outputs:
            tensor.copy_(torch.ones(()))
    call["gate_up_scales"].mul_(gate / shape[1])
    call["up_scales"].mul_(torch.as_tensor(up).view(-1, 1) / shape[1])
    return call


# https://github.com/vllm-project/vllm/issues/41935
@paths
@inputs
def test_clamp_applies_on_every_path(shape, coded):
    options = {"gate": 20.0, "up": 20.0, "limit": 10.0, "coded": coded}
    codes, scales = constant_call(gate_up_call, shape, **options).run().out
    assert_equal(scales, 0.25)
    assert_equal(bits(codes), 0x7C)  # 384
    assert_equal(constant_call(ffn_call, shape, **options).run().out, 384 * 0.25 * shape[2])


# https://github.com/huggingface/kernels-community/issues/681
# https://github.com/vllm-project/vllm/issues/53339
# https://github.com/vllm-project/vllm/pull/58032
@cuda_only_cases("shape", [(70, 128, 256), (11, 640, 256)], [(8191, 1152, 256)])
@pytest.mark.parametrize("gap", [0, 16])
@pytest.mark.parametrize(("floor", "scales"), [(1e-10, [2**-42, 2**-38]), (1e-4, [2**-22] * 2)])
def test_zero_and_tiny_groups_get_positive_powers_of_two(shape, floor, scales, gap):
    options = {"gate": 32.0, "up": [0, 1e-9 / 32], "amax_floor": floor}  # silu(32) is 32.
    call = constant_call(gate_up_call, shape, **options)
    call = call.replace(x=pitched(call["x"], gap), out=pitched(call["out"], gap))
    check_exact(call)
    assert_equal(call["scales"], scales)
    assert_equal(bits(call["out"][:, :128]), 0)
    check_exact(constant_call(ffn_call, shape, **options))


@paths
@pytest.mark.parametrize("ue8m0", [False, True], ids=["plain", "ue8m0"])
def test_zero_input_gives_zeros(dtype, shape, ue8m0):
    call = ffn_call(dtype, shape, coded=False, ue8m0=ue8m0)
    call["x"].zero_()
    assert_equal(call.run()["out"], 0)
