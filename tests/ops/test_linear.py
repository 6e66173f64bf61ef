"""linear against float64 and against separate steps, and what a token's bits may depend on.

On CUDA, up to 8 parts take 128 bytes of each row in turn, each through a ring of up to 6 stages.
For up to 8 tokens, or without room for a cluster, the parts are the warps of a block that has 16
rows. Otherwise they are the blocks of a cluster that has 128 or 256 rows, and 16, 32 or 64 tokens.
On other GPUs than Hopper, a first kernel may prepare the tokens for blocks of 32 rows.
"""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import onepass
from specs.linear import INSTANCES, MOST_SINGLE_TILE_ROWS, every_type
from support import cuda_only, cuda_only_cases
from support.compare import assert_equal, assert_same_bits
from support.fp8 import quantize
from support.fp8_ffn import E4M3, dequantize
from support.graphs import capture
from support.launches import kernel_of, launches
from support.linear import (
    Weight,
    check_linear,
    exact_input,
    linear_call,
    matrix_of,
    on_tokens,
    product,
    with_weights,
)
from support.tensors import BF16, FP16, guarded, pitched, poisoned

pytestmark = pytest.mark.usefixtures("default_device")

FP32 = torch.float32
TWO_TILES = MOST_SINGLE_TILE_ROWS + 5

with_and_without_norm = pytest.mark.parametrize("norm", [None, FP32], ids=["plain", "norm"])
each_weight_type = pytest.mark.parametrize(
    "weight_type", [None, E4M3, FP32], ids=["16-bit", "fp8", "fp32"]
)

# Shapes


@pytest.mark.parametrize("name", INSTANCES)
def test_each_instance(name):
    check_linear(INSTANCES[name]())


@cuda_only
@pytest.mark.hopper
def test_a_call_is_one_launch_and_the_instances_differ():
    enqueued = [launches(build().run) for build in INSTANCES.values()]
    assert {len(kernels) for kernels in enqueued} == {1}
    assert len({kernels[0] for kernels in enqueued}) == len(INSTANCES)
    assert {kernel_of(kernels[0]) for kernels in enqueued} == {
        "linear_few_tokens",
        "linear_split_k",
    }


@cuda_only
@pytest.mark.portable
@pytest.mark.parametrize(
    ("tokens", "rows", "kernels"),
    [
        (1, 1000, ["linear_few_tokens"]),
        (9, 37, ["linear_few_tokens"]),
        (33, 1000, ["linear_prepare_tokens", "linear_prepared"]),
    ],
)
def test_without_clusters_only_large_products_prepare_their_tokens(
    gpu_limits, tokens, rows, kernels
):
    gpu_limits(multiprocessors=8, cluster_size=1)
    call = linear_call(BF16, (tokens, 1152), Weight(rows))
    assert sorted(map(kernel_of, launches(call.run))) == kernels


@with_and_without_norm
@cuda_only_cases("rows", [37], [TWO_TILES])
@pytest.mark.parametrize("tokens", [1, 3, 8, 9, 16, 17, 32, 33, 64])
def test_token_counts(tokens, rows, norm):
    check_linear(every_type(BF16, (tokens, 1152), rows, norm=norm))


@with_and_without_norm
@pytest.mark.parametrize("width", [8, 24, 40, 72, 264, 520, 3096])
def test_widths_that_end_within_a_stage(width, norm):
    for tokens in (3, 19):
        check_linear(linear_call(FP16, (tokens, width), Weight(17), Weight(15, FP32), norm=norm))


@with_and_without_norm
@pytest.mark.parametrize("parts", [1, 2, 3, 5])
def test_a_short_k_has_fewer_parts(parts, norm):
    """A cluster of 4 or 8 then has blocks without columns, which still norm and store tokens."""
    for tokens in (7, 9, 64):
        check_linear(linear_call(BF16, (tokens, 128 * parts), Weight(131, E4M3), norm=norm))


@each_weight_type
@pytest.mark.parametrize("rows", [1, 16, 129])
def test_one_weight_alone(rows, weight_type):
    check_linear(linear_call(BF16, (2, 256), Weight(rows, weight_type)))


@with_and_without_norm
@cuda_only_cases("tokens", [1], [2, 3, 7, 12, 17, 64])
def test_rings_that_wrap(tokens, norm):
    """Even in FP8, each warp has more blocks of K than its ring or its buffer of tokens holds."""
    check_linear(every_type(BF16, (tokens, 8320), norm=norm))


@with_and_without_norm
@cuda_only_cases("shape", [(1, 2, 128), (2, 5, 3, 256)], [(64, 16, 512)])
def test_groups(dtype, shape, norm):
    check_linear(every_type(dtype, shape, grouped=True, norm=norm))


@cuda_only
@with_and_without_norm
@pytest.mark.parametrize("tokens", [3, 11, 41])
def test_groups_and_repeated_types_on_one_multiprocessor(gpu_limits, dtype, tokens, norm):
    """Any product is large there, so other GPUs than Hopper prepare its tokens once for a type."""
    gpu_limits(1, 1)
    check_linear(every_type(dtype, (tokens, 3, 1152), grouped=True, norm=norm))
    check_linear(
        linear_call(dtype, (tokens, 520), Weight(0), Weight(40), Weight(9, FP32), norm=norm)
    )


@pytest.mark.parametrize("leading", [(), (2, 5), (3, 1), (2, 1, 2), (2, 0)], ids=str)
def test_leading_axes_are_viewed_as_one(leading):
    call = linear_call(BF16, (*leading, 40), Weight(9), Weight(4, FP32))
    check_linear(call)
    call.run_allocating().assert_same_bits(call)


def test_a_weight_without_rows_may_be_anywhere():
    check_linear(linear_call(BF16, (3, 128), Weight(0), Weight(20), Weight(0, E4M3), Weight(5)))
    check_linear(linear_call(BF16, (3, 128), Weight(20, E4M3), Weight(0, FP32)))


# Options and layouts


@pytest.mark.parametrize(
    "options",
    [
        {"ue8m0": True},
        {"amax_floor": 3.0},
        {"multiply_by_inverse": True},
        {"multiply_by_inverse": True, "ue8m0": True},
        {"norm": BF16, "unit_offset": True},
        {"norm": BF16, "norm_eps": 0.5, "multiply_by_inverse": True},
    ],
    ids="-".join,
)
def test_options(options):
    check_linear(every_type(BF16, (16, 512), **options))


def test_a_single_weight_needs_no_sequences():
    call = linear_call(BF16, (3, 64), Weight(10, bias=BF16)).run()
    out = poisoned(3, 10, dtype=BF16)
    (result,) = onepass.linear(call["x"], call["weight_0"], bias=call["bias_0"], out=out)
    assert result is out
    assert_same_bits(out, call["out_0"])


def test_only_some_results_may_be_given():
    call = linear_call(BF16, (3, 64), Weight(10, out=FP32), Weight(6)).run()
    out = poisoned(3, 10, dtype=FP32)
    results = onepass.linear(call["x"], call["weight_0"], call["weight_1"], out=(out, None))
    assert results[0] is out
    for result, expected in zip(results, call.out, strict=True):
        assert_same_bits(result, expected)


def test_tensors_may_be_slices_of_wider_ones():
    """The results' rows start at odd addresses, and lie between each other's."""
    call = linear_call(BF16, (9, 256), Weight(21), Weight(130, E4M3), norm=BF16)
    packed = poisoned(9, 153, dtype=BF16)
    sliced = call.replace(
        x=pitched(call["x"], 64, 8),
        weight_0=pitched(call["weight_0"], 8, 8),
        scales_1=guarded(call["scales_1"], (1, 3)),
        out_0=packed[:, 1:22],
        out_1=packed[:, 22:152],
    )
    sliced.run().assert_same_bits(call.run())
    assert_equal(packed[:, ::152], math.nan, "the columns around the results")


def test_groups_may_come_before_tokens_in_memory_and_share_a_tensor():
    call = linear_call(BF16, (5, 3, 72), Weight(20, bias=BF16), grouped=True)
    shared = {name: call[name][:1].expand_as(call[name]) for name in ("weight_0", "bias_0")}
    apart = {
        "x": guarded(call["x"], (72, 5 * 72, 1)),
        "out_0": guarded(call["out_0"], (20, 5 * 20, 1)),
    }
    call = call.replace(**{name: tensor.contiguous() for name, tensor in shared.items()})
    call.replace(**shared, **apart).run().assert_same_bits(call.run())


# Accuracy


@with_and_without_norm
@each_weight_type
def test_the_error_is_that_of_separate_steps(dtype, weight_type, norm):
    call = linear_call(dtype, (16, 1024), Weight(256, weight_type, dtype, dtype), norm=norm).run()
    y, matrix, bias = call["x"], matrix_of(call, 0), call["bias_0"]
    if norm:
        y = F.rms_norm(y.float(), y.shape[-1:], call["norm_weight"], call["norm_eps"]).to(dtype)
    if weight_type == E4M3:
        y = dequantize(*quantize(y))
    steps = F.linear(y.float(), matrix.float(), bias.float()).to(dtype)
    exact = product(exact_input(call), matrix) + bias
    ours, theirs = ((result - exact).norm(dim=-1) for result in (call["out_0"], steps))
    assert (ours <= 1.1 * theirs).all()


def test_float32_weights_keep_their_range_beside_float16_tokens():
    call = linear_call(FP16, (3, 64), Weight(16, FP32))
    call["weight_0"].mul_(10 ** torch.linspace(-20, 20, 16)[:, None])
    check_linear(call)


@with_and_without_norm
def test_a_token_of_zeros_gives_the_bias(norm):
    call = every_type(BF16, (3, 256), norm=norm)
    call["x"][1] = 0
    call.run()
    for index, name in enumerate(call.outputs):
        bias = call.get(f"bias_{index}", torch.zeros(()))
        assert_equal(call[name][1], bias.to(call[name].dtype), name)


def test_a_flag_in_place_of_a_bias_is_named():
    x = torch.zeros(1, 8, dtype=BF16)
    with pytest.raises(TypeError, match=r"linear: bias: expected a tensor, .* got False"):
        onepass.linear(x, x, bias=False)


# What the bits depend on


@with_and_without_norm
@cuda_only_cases("shape", [(640, 37)], [(4224, 1301)])
def test_a_tokens_bits_do_not_depend_on_its_batch(shape, norm):
    width, rows = shape
    whole = every_type(BF16, (64, width), rows, norm=norm)
    blank = whole.clone()
    whole.run()
    for edges in ((0, 1, 9, 18, 34, 64), (0, 33, 50, 52, 55, 64)):
        parts = blank.clone()
        for start, end in itertools.pairwise(edges):
            on_tokens(parts, slice(start, end)).run()
        parts.assert_same_bits(whole)


@with_and_without_norm
@cuda_only_cases("shape", [(256, 37)], [(256, TWO_TILES), (4224, TWO_TILES)])
def test_a_products_bits_do_not_depend_on_the_other_weights(shape, norm):
    """Those decide the number of parts, and a warp's tiles and stages."""
    width, rows = shape
    whole = every_type(BF16, (19, width), rows, norm=norm)
    alone, backwards = whole.clone(), whole.clone()
    whole.run()
    for index in range(4):
        with_weights(alone, index).run()
    with_weights(backwards, 3, 2, 1, 0).run()
    alone.assert_same_bits(whole)
    backwards.assert_same_bits(whole)


def test_a_group_has_the_bits_of_a_call_of_its_own():
    whole = every_type(BF16, (5, 3, 256), grouped=True, norm=BF16)
    parts = whole.clone()
    own = [name for name in parts.tensors if name.startswith(("weight", "scales", "bias"))]
    for group in range(3):
        weights = {name: parts[name][group] for name in own}
        on_tokens(parts, (slice(None), group)).replace(**weights).run()
    parts.assert_same_bits(whole.run())


@pytest.mark.parametrize("tokens", [1, 33])
def test_the_bits_do_not_depend_on_the_gpus_size(gpu_limits, tokens):
    blank = every_type(BF16, (tokens, 1152), norm=BF16)
    expected = blank.clone().run()
    for limits in ((1, 1), (24, 4), (8, 8)):  # The last has clusters, with two tiles of rows.
        gpu_limits(*limits)
        blank.clone().run().assert_same_bits(expected)


@with_and_without_norm
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("tokens", [6, 34])
def test_a_bad_token_spoils_no_other(tokens, value, norm):
    """The last token is bad, and spare lanes of a tile repeat it."""
    clean = every_type(BF16, (tokens, 256), norm=norm)
    spoilt = clean.clone()
    spoilt["x"][1::2, 200] = value
    good = slice(0, None, 2)
    on_tokens(spoilt.run(), good).assert_same_bits(on_tokens(clean.run(), good))
    for name in spoilt.outputs:
        assert not spoilt[name][1::2].isfinite().any(), name


@each_weight_type
def test_a_bad_row_of_weights_spoils_no_other(weight_type):
    clean = linear_call(BF16, (3, 256), Weight(20, weight_type))
    spoilt = clean.clone()
    spoilt["weight_0"][1::2] = torch.full((10, 256), math.nan).to(clean["weight_0"].dtype)
    assert_same_bits(spoilt.run()["out_0"][:, ::2], clean.run()["out_0"][:, ::2])
    assert_equal(spoilt["out_0"][:, 1::2], math.nan)


# In a model


def stack(x, layers):
    """Each call's x, bias and norm's weight are results of the call before."""
    bias = norm_weight = None
    for weights in layers:
        options = {"bias": (bias, None, None), "norm_weight": norm_weight}
        x, biases, norm_weights = onepass.linear(x, *weights, **options)
        bias, norm_weight = biases[0], norm_weights[0]
    return x


def stack_inputs(tokens, width):
    weights = (Weight(width, E4M3), Weight(width), Weight(width, FP32))
    calls = [linear_call(BF16, (tokens, width), *weights) for _ in range(4)]
    layers = [((c["weight_0"], c["scales_0"]), c["weight_1"], c["weight_2"]) for c in calls]
    return torch.randn(tokens, width, dtype=BF16), layers


@pytest.mark.usefixtures("fresh_compiler")
def test_a_stack_traces_whole_for_any_number_of_tokens():
    """Tracing is what could fail, so this skips Inductor's slow code generation."""
    x, layers = stack_inputs(9, 128)
    traced = torch.compile(stack, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (9, 3):
        with torch.compiler.set_stance("default" if tokens == 9 else "fail_on_recompile"):
            assert_same_bits(traced(x[:tokens].clone(), layers[:2]), stack(x[:tokens], layers[:2]))


@cuda_only
@pytest.mark.parametrize("tokens", [1, 33])
def test_a_stack_replays_in_a_graph_with_dependent_launch(tokens):
    x, layers = stack_inputs(tokens, 1024)
    results, was_on = [], onepass.dependent_launch()
    try:
        onepass.set_dependent_launch(True)
        graph = capture(lambda: results.append(stack(x, layers)))
        onepass.set_dependent_launch(False)
        for _ in range(3):
            expected = stack(x.normal_(), layers)
            graph.replay()
            assert expected.isfinite().all()
            assert_same_bits(results[0], expected)
    finally:
        onepass.set_dependent_launch(was_on)
