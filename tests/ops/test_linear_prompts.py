"""linear with more than 64 tokens, where a kernel quantises them and each FP8 weight is a GEMM.

A result is regular if its rows are whole, aligned vectors of 16-bit values with one stride. On
Hopper, only those reach the persistent kernel. All other results are stored element by element, as
are those with a bias in every other kernel.
"""

import math

import pytest
import torch

import onepass
from onepass.fp8 import GROUP_SIZE
from specs.linear import prompt
from support import cuda_only, cuda_only_cases
from support.compare import FLOAT32_ERROR, assert_equal, assert_same_bits
from support.fp8_ffn import E4M3, LARGEST_EXACT_CODE
from support.graphs import capture
from support.launches import kernel_of, launches
from support.linear import Weight, check_linear, judge_linear, linear_call, on_tokens
from support.tensors import BF16, FP16, guarded, pitched, poisoned

pytestmark = pytest.mark.usefixtures("default_device")

FP32 = torch.float32


def exact(call):
    """Fill in small integers and powers of two, whose group sums any tensor core gets right."""
    for name, tensor in call.tensors.items():
        if name.startswith(("x", "weight")):
            codes = torch.randint(-LARGEST_EXACT_CODE, LARGEST_EXACT_CODE + 1, tensor.shape)
            codes[..., 5::GROUP_SIZE] = LARGEST_EXACT_CODE
            tensor.copy_(codes.half())
        elif name.startswith("scales"):
            tensor.copy_(2.0 ** -torch.randint(6, 10, tensor.shape))
    return call


def check_exact(call):
    exact(call).run_guarded()
    judge_linear(call, error=FLOAT32_ERROR)


# Shapes


@cuda_only_cases("shape", [(65, 128), (2, 70, 384)], [(129, 4224), (1000, 1152), (8500, 256)])
def test_each_kind_of_result(dtype, shape):
    check_exact(prompt(dtype, shape))


@cuda_only
@pytest.mark.parametrize("bias", [None, BF16, FP32], ids=str)
@pytest.mark.parametrize(
    ("tokens", "width", "rows"),
    [(2049, 256, 576), (17000, 128, 8), (380, 2176, 3080), (1100, 384, 4104), (1100, 128, 2049)],
)
def test_many_tiles(tokens, width, rows, bias):
    check_exact(linear_call(BF16, (tokens, width), Weight(rows, E4M3, bias)))


@cuda_only
@pytest.mark.parametrize("multiprocessors", [1, 3])
def test_a_small_gpu_takes_its_kernel_for_many_tiles(gpu_limits, dtype, multiprocessors):
    gpu_limits(multiprocessors)
    check_exact(prompt(dtype, (700, 640)))


@cuda_only_cases("shape", [(66, 2, 128)], [(300, 8, 512)])
def test_groups(shape):
    check_exact(prompt(BF16, shape, grouped=True))


def test_a_weight_may_have_one_row_or_none():
    check_exact(linear_call(BF16, (65, 128), Weight(0, E4M3), Weight(1, E4M3), Weight(0, E4M3)))


@cuda_only
@pytest.mark.parametrize("out_type", [BF16, FP32], ids=str)
def test_a_long_call_takes_turns_in_a_bounded_workspace(out_type):
    """Its 140 MiB of codes make three chunks, of which the last repeats a token."""
    short = exact(linear_call(BF16, (73, 2048), Weight(8, E4M3, BF16, out_type))).run()
    call = short.replace(
        x=short["x"].expand(982, -1, -1), out_0=poisoned(982, 73, 8, dtype=out_type)
    )
    torch.cuda.reset_peak_memory_stats()
    call.run()
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 80 << 20
    assert_same_bits(call["out_0"], short["out_0"].expand(982, -1, -1))


@cuda_only
def test_the_tokens_are_quantised_once_for_all_weights():
    kernels = [kernel_of(launch) for launch in launches(prompt(BF16, (65, 128)).run)]
    assert len(kernels) == 5
    assert kernels.count("linear_quantize") == 1


# Options and layouts


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"ue8m0": True, "amax_floor": 3.0},
        {"norm": FP32, "multiply_by_inverse": True},
        {"norm": FP16, "norm_eps": 0.5, "unit_offset": True},
    ],
    ids="-".join,
)
@cuda_only_cases("width", [256], [2176])
def test_tokens_get_the_codes_of_a_short_call(width, options):
    """An identity matrix shows each code times its scale. The kernel takes 16 groups at once."""
    call = linear_call(FP16, (66, width), Weight(width, E4M3, out=FP32), **options)
    call["weight_0"].copy_(torch.eye(width))
    call["scales_0"].fill_(1)
    halves = call.clone()
    for half in (slice(0, 33), slice(33, 66)):
        on_tokens(halves, half).run()
    assert_equal(call.run()["out_0"], halves["out_0"])


@pytest.mark.parametrize("first", [8, 3], ids=["aligned", "odd"])
@cuda_only_cases("tokens", [70], [8500])
def test_tensors_may_be_slices_of_wider_ones(tokens, first):
    call = exact(linear_call(BF16, (tokens, 256), Weight(200, E4M3), Weight(24, E4M3, BF16)))
    packed = poisoned(tokens, 240, dtype=BF16)
    sliced = call.replace(
        x=pitched(call["x"], 64, 8),
        weight_0=pitched(call["weight_0"], 16, 16),
        scales_0=guarded(call["scales_0"], (1, 3)),
        out_0=packed[:, first : first + 200],
        out_1=packed[:, first + 200 : first + 224],
    )
    sliced.run().assert_same_bits(call.run())
    for around in (packed[:, :first], packed[:, first + 224 :]):
        assert_equal(around, math.nan, "the columns around the results")


def test_leading_axes_may_have_two_strides():
    call = exact(linear_call(BF16, (2, 40, 128), Weight(16, E4M3)))
    apart = {"x": guarded(call["x"], (128, 256, 1)), "out_0": guarded(call["out_0"], (16, 32, 1))}
    call.replace(**apart).run().assert_same_bits(call.run())


# Accuracy


@cuda_only_cases("shape", [(70, 512)], [(4300, 1024)])
def test_random_values(dtype, shape):
    check_linear(prompt(dtype, shape, norm=dtype))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@cuda_only_cases("tokens", [70], [8500])
def test_a_bad_token_spoils_no_other(tokens, value):
    clean = prompt(BF16, (tokens, 256))
    spoilt = clean.clone()
    spoilt["x"][1::2, 200] = value
    good = slice(0, None, 2)
    on_tokens(spoilt.run(), good).assert_same_bits(on_tokens(clean.run(), good))
    for name in spoilt.outputs:
        assert_equal(spoilt[name][1::2], math.nan, name)


@cuda_only
def test_groups_replay_in_a_graph_with_dependent_launch():
    """Each group overwrites the codes that the last one's GEMMs have read."""
    call = prompt(BF16, (600, 4, 1024), grouped=True)
    was_on = onepass.dependent_launch()
    try:
        onepass.set_dependent_launch(True)
        graph = capture(call.run)
    finally:
        onepass.set_dependent_launch(was_on)
    for _ in range(3):
        call["x"].normal_()
        expected = call.clone().run()
        graph.replay()
        call.assert_same_bits(expected)
