"""hyper_connection against float64.

On CUDA, a warp takes 32 columns of 8 tokens. One launch serves a token for each 8 multiprocessors,
two serve up to 640 tokens and 2^15 such strips, and persistent clusters serve more. On other GPUs
than Hopper, three kernels take the place of those.
"""

import itertools
import math

import pytest
import torch

import onepass
from onepass._native import HOPPER, compute_capability
from support import cuda_only, cuda_only_cases
from support.compare import assert_rounded, assert_same_bits
from support.fp8_ffn import ffn_call
from support.graphs import capture
from support.hyper import READ_ROWS, check_fp8, check_hyper, hyper_call, mixing_weights, with_fp8
from support.launches import kernel_of, launches
from support.moe import moe_call, uniform_ids
from support.tensors import guarded, pitched

pytestmark = pytest.mark.usefixtures("default_device")

BF16 = torch.bfloat16
PER_TOKEN = ("streams", "update", "post", "comb", "new_streams", "out", "next_post", "next_comb")
HALVES = [(True, None), *((write, read) for write in (True, False) for read in READ_ROWS)]
every_form = pytest.mark.parametrize(("write", "read"), HALVES)
every_fp8_kernel = cuda_only_cases("shape", [(9, 384)], [(41, 4096), (1101, 1152), (601, 4096)])


def tokens_of(call, index):
    return call.replace(**{name: call[name][index] for name in PER_TOKEN if name in call.args})


@pytest.mark.parametrize("width", [8, 40, 256, 1000, 4096, 7168, 8192])
@cuda_only_cases("tokens", [1, 9], [7, 64, 1100])
def test_sizes(dtype, tokens, width):
    check_hyper(hyper_call(dtype, (tokens, width)))


@every_form
@pytest.mark.parametrize("norm", [False, True], ids=["plain", "norm"])
@cuda_only_cases("shape", [(11, 264)], [(1, 4096), (523, 7168), (5003, 520), (33_001, 8)])
def test_each_half_and_each_collapse(dtype, shape, write, read, norm):
    check_hyper(hyper_call(dtype, shape, write=write, read=read, norm=norm))


@pytest.mark.parametrize("read", ["layer", "learned"])
@cuda_only_cases("shape", [(9, 264)], [(9, 4096), (600, 4096)])
def test_16_bit_parameters(dtype, shape, read):
    call = hyper_call(dtype, shape, read=read, weight_type=dtype)
    check_hyper(call)
    for name in ("weight", "bias", "scale", "norm_weight"):
        check_hyper(call.replace(**{name: call[name].float()}))


@pytest.mark.parametrize("eps", [0.0, 1e-6])
@pytest.mark.parametrize("rounds", [1, 2, 20, 100])
def test_sinkhorn_rounds(rounds, eps):
    call = hyper_call(BF16, (9, 64), sinkhorn_rounds=rounds, mix_eps=eps)
    call["bias"].mul_(3)  # Far from doubly stochastic, so that each round shows.
    check_hyper(call)


def check_comb(call):
    """Judge each entry by its own size, since a large eps leaves them all small."""
    exact = mixing_weights(call, call.run()["streams"])[2]
    assert_rounded(call["next_comb"], exact, 2e-3 * exact + 1e-30, "next_comb")


@pytest.mark.parametrize("eps", [0.0, 1e-6, 0.5, 1.5, 1e3])
@pytest.mark.parametrize("rounds", [2, 25, 26, 1000])
def test_sinkhorn_with_any_eps_and_logits_far_apart(rounds, eps):
    """Its factors are folded into the matrix after every 24 rounds but the first."""
    call = hyper_call(BF16, (2, 64), write=False, sinkhorn_rounds=rounds, mix_eps=eps)
    call["bias"].uniform_(-20, 20)
    check_comb(call)


@pytest.mark.parametrize("eps", [0.0, 1e-6])
@pytest.mark.parametrize("rounds", [25, 1000])
@pytest.mark.parametrize(
    "pattern",
    [
        [[1, 0, 0, 0]] * 3 + [[0, 1, 1, 1]],
        [[1] * count + [0] * (4 - count) for count in (1, 2, 3, 4)],
    ],
    ids=["unbalanced", "triangle"],
)
def test_sinkhorn_with_zeros_that_keep_it_from_converging(pattern, rounds, eps):
    """The factors of the rows and columns then grow without end."""
    call = hyper_call(BF16, (2, 64), write=False, sinkhorn_rounds=rounds, mix_eps=eps)
    call["bias"][8:] = 1e4 * (torch.tensor(pattern).flatten() - 1)
    check_comb(call)


@cuda_only_cases("width", [512], [4096])
def test_mixing_weights_are_within_a_thousandth_with_outliers(dtype, width):
    """Trained streams have a few huge channels, which a 16-bit copy of the weight would blur."""
    call = hyper_call(dtype, (16, width), mix_eps=1e-6, streams_eps=1e-6, norm_eps=1e-6)
    call["streams"][..., ::97] *= 300
    call["scale"].fill_(5)
    check_hyper(call, mix_error=1e-3)


def test_saturated_logits_do_not_overflow():
    call = hyper_call(BF16, (9, 64), mix_eps=1e-6)
    call["bias"].copy_(torch.randint(-1, 2, (24,)) * 200)
    check_hyper(call)


@pytest.mark.parametrize("size", [0.0, 1e-12, 1e12])
def test_streams_of_any_size(size):
    call = hyper_call(BF16, (9, 256), write=False, streams_eps=1e-30, norm_eps=1e-30)
    call["streams"].mul_(size)
    check_hyper(call)


@every_form
@cuda_only_cases("shape", [(9, 264)], [(1100, 4096)])
def test_in_place_gives_the_same_bits(shape, write, read):
    call = hyper_call(BF16, shape, write=write, read=read)
    shared = call.in_place()
    shared.run_guarded()
    for name in call.run().outputs:
        assert_same_bits(shared[name], call[name], name)


@pytest.mark.parametrize("read", READ_ROWS)
@cuda_only_cases("shape", [(9, 264)], [(200, 4096), (600, 4096)])
def test_the_halves_give_the_same_bits_apart(dtype, shape, read):
    call = hyper_call(dtype, shape, read=read).run()
    mix = onepass.HyperMix(call["post"], call["comb"])
    streams, no_input, no_mix = onepass.hyper_connection(call["streams"], call["update"], mix)
    assert (no_input, no_mix) == (None, None)
    assert_same_bits(streams, call["new_streams"])
    alone = call.replace(streams=streams, update=None, post=None, comb=None).run_allocating()
    assert alone["new_streams"] is streams
    for name in call.outputs:
        assert_same_bits(alone[name], call[name], name)


@cuda_only_cases("shape", [(20, 264)], [(1100, 4096), (2100, 1000), (300, 8192)])
def test_a_tokens_bits_do_not_depend_on_its_batch(shape):
    whole = hyper_call(BF16, shape)
    parts = whole.clone()
    whole.run()
    for part in (slice(1), slice(1, 4), slice(4, 13), slice(13, 77), slice(77, None)):
        tokens_of(parts, part).run()
    parts.assert_same_bits(whole)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("write", "read"), [(True, "layer"), (False, "layer"), (True, "learned")])
@cuda_only_cases("shape", [(40, 264)], [(641, 520), (130, 8192)])
def test_every_kernel_gives_the_same_bits(dtype, shape, write, read, in_place):
    whole = hyper_call(dtype, shape, write=write, read=read)
    copy = whole.in_place() if in_place else whole.clone()
    edges = (0, 1, 9, 26, shape[0])
    parts = [tokens_of(copy, slice(*ends)).run() for ends in itertools.pairwise(edges)]
    for name in whole.run().outputs:
        assert_same_bits(copy[name], whole[name], name)
    if shape[0] > 100:  # These shapes, which only a GPU gets, need every kernel.
        few, split, large = (launches(call.run) for call in (parts[1], parts[3], whole))
        kernels = 1 if compute_capability() == HOPPER else 3
        assert [len(few), len(split), len(large)] == [1, 2, kernels]
        assert len(set(map(kernel_of, few + split + large))) == 3 + kernels


@cuda_only
@pytest.mark.portable
@pytest.mark.heavy
@pytest.mark.parametrize("in_place", [False, True])
def test_a_call_in_chunks_has_the_bits_of_its_parts(in_place):
    """The last chunk is a tile shorter than the first, and ends within a tile."""
    whole = hyper_call(BF16, (5237, 8192))
    parts = whole.clone()
    if in_place:
        whole = whole.in_place()
    assert len(launches(whole.run)) == 6
    for part in (slice(2000), slice(2000, None)):
        tokens_of(parts, part).run()
    whole.run()
    for name in parts.outputs:
        assert_same_bits(whole[name], parts[name], name)


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("name", ["streams", "update", "post", "comb"])
@cuda_only_cases("shape", [(8, 264), (17, 264)], [(601, 4096)])
def test_a_bad_token_spoils_no_other(shape, name, value):
    clean = hyper_call(BF16, shape)
    spoilt = clean.clone()
    spoilt[name][1::2] = value
    tokens_of(spoilt.run(), slice(0, None, 2)).assert_same_bits(
        tokens_of(clean.run(), slice(0, None, 2))
    )
    assert not spoilt["out"][1::2].isfinite().any()


@every_form
@cuda_only_cases("shape", [(9, 264)], [(601, 4104)])
def test_strided_rows(shape, write, read):
    call = hyper_call(BF16, shape, write=write, read=read)
    rows = {name: tensor for name, tensor in call.tensors.items() if tensor.dim() > 1}
    strided = {name: pitched(rows[name], 8 * (1 + gap)) for gap, name in enumerate(rows)}
    check_hyper(call.replace(**strided))


@cuda_only_cases("shape", [(9, 264)], [(1100, 1024)])
def test_the_first_streams_may_be_one_embedding_expanded(shape):
    call = hyper_call(BF16, shape)
    expanded = call["streams"][:, :1].expand(-1, 4, -1)
    copied = call.clone().replace(streams=expanded.contiguous())
    call.replace(streams=expanded).run().assert_same_bits(copied.run())


@cuda_only_cases("shape", [(9, 264)], [(1100, 1024)])
def test_streams_may_come_before_tokens_in_memory(shape):
    tokens, width = shape
    call = hyper_call(BF16, shape)
    strides = (width, tokens * width, 1)
    apart = {name: guarded(call[name], strides) for name in ("streams", "new_streams")}
    check_hyper(call.replace(**apart))


@pytest.mark.parametrize("layout", ["row_major", "column_major", "tma_aligned", "packed"])
@every_fp8_kernel
def test_fp8_output_is_the_input_quantised(dtype, shape, layout):
    plain = hyper_call(dtype, shape)
    call = with_fp8(plain.clone(), layout)
    check_hyper(call)
    plain.run().assert_same_bits(call)


@pytest.mark.parametrize("norm", [False, True], ids=["plain", "norm"])
@pytest.mark.parametrize(("write", "read"), HALVES[1:])
@cuda_only_cases("shape", [(2, 3, 128)], [(1100, 1152)])
def test_every_read_has_an_fp8_output(shape, write, read, norm):
    call = hyper_call(BF16, shape, write=write, read=read, norm=norm)
    check_hyper(with_fp8(call, ue8m0=True, amax_floor=3.0))


@every_fp8_kernel
def test_fp8_by_the_inverse_has_the_bits_of_the_other_operations(shape):
    call = with_fp8(hyper_call(BF16, shape), multiply_by_inverse=True).run()
    x = call["out"]
    gate = torch.full_like(x, 64)  # Its SiLU is 64, and a product with that is exact.
    codes, scales = onepass.swiglu_quant(gate, up=x / 64, multiply_by_inverse=True)
    assert_same_bits(call["out_codes"], codes)
    assert_same_bits(call["out_scales"], scales)


@pytest.mark.parametrize("layout", ["row_major", "column_major"])
@pytest.mark.parametrize("layer", ["dense", "experts"])
@cuda_only_cases("shape", [(9, 384)], [(1101, 4096)])
def test_a_feed_forward_layer_gets_the_same_bits_from_the_codes(shape, layer, layout):
    """The last tokens stand for the padding of an engine's graph, which may hold anything."""
    tokens, width = shape
    call = with_fp8(hyper_call(BF16, shape), layout, multiply_by_inverse=True)
    call["streams"][-3:] = math.nan
    options = {"exact": False, "coded": False, "multiply_by_inverse": True}
    if layer == "dense":
        ffn = ffn_call(BF16, (tokens, width, 256), **options)
    else:
        ffn = moe_call(BF16, uniform_ids(tokens, 2, 3), (3, width, 128), **options)
    expected = ffn.replace(x=call.run()["out"]).run()["out"][:-3].clone()
    coded = ffn.replace(x=call["out_codes"], x_scales=call["out_scales"]).run()
    assert expected.isfinite().all()
    assert_same_bits(coded["out"][:-3], expected)


@every_fp8_kernel
def test_a_group_that_is_not_finite_gets_nan_in_fp8(shape):
    call = with_fp8(hyper_call(BF16, shape))
    call["norm_weight"][130] = math.inf
    check_fp8(call.run())
    assert call["out_scales"].isnan().any(0).tolist() == [g == 1 for g in range(shape[1] // 128)]


def test_fp8_output_needs_a_read_and_whole_groups():
    assert "multiple of 128" in with_fp8(hyper_call(BF16, (2, 264))).refusal()
    pair = with_fp8(hyper_call(BF16, (2, 128)))
    call = hyper_call(BF16, (2, 128), read=None)
    call = call.replace(out_codes=pair["out_codes"], out_scales=pair["out_scales"])
    assert "none without out" in call.refusal()


@pytest.mark.parametrize("leading", [(), (2, 5), (1, 3), (3, 1), (2, 1, 2), (2, 0), (0, 2)])
def test_leading_axes_are_viewed_as_one(leading):
    call = hyper_call(BF16, (*leading, 40))
    check_hyper(call)
    call.run_allocating().assert_same_bits(call)


def test_one_set_of_places_serves_a_whole_stack():
    streams, reads, final = stack_inputs()
    expected = stack(streams, reads, final, in_place=False)[1]
    _, x, spare_mix = onepass.hyper_connection(streams, read=reads[0])
    places = (torch.empty_like(streams), x, spare_mix)
    update = mix = None
    for read in (*reads, final):
        streams, x, mix = onepass.hyper_connection(streams, update, mix, read=read, out=places)
        update = x.flip(-1)
    assert x is places[1]
    assert mix is None
    assert_same_bits(x, expected)


def test_the_last_token_of_each_request_needs_no_copy():
    call = hyper_call(BF16, (3, 5, 40))
    last = tokens_of(call.clone(), (slice(None), slice(4, None))).run()
    last.assert_same_bits(tokens_of(call.run(), (slice(None), slice(4, None))))


def stack(streams, reads, final_read, *, in_place):
    update = mix = None
    for read in reads:
        streams, x, mix = onepass.hyper_connection(
            streams, update, mix, read=read, in_place=in_place
        )
        update = x.flip(-1)
    return onepass.hyper_connection(streams, update, mix, read=final_read, in_place=in_place)[:2]


def stack_inputs():
    calls = [hyper_call(BF16, (2, 5, 64), read=read) for read in ("layer", "layer", "learned")]
    names = ("weight", "bias", "scale", "norm_weight")
    *reads, final = (onepass.HyperRead(**{name: call[name] for name in names}) for call in calls)
    return calls[0]["streams"].clone(), reads, final


@pytest.mark.parametrize("in_place", [False, True])
def test_a_stack_traces_whole(in_place):
    """Tracing is what could fail, so this skips Inductor's slow code generation."""
    streams, *reads = stack_inputs()
    before = streams.clone()
    expected = stack(streams, *reads, in_place=False)
    traced = torch.compile(stack, fullgraph=True, backend="aot_eager")
    for actual, eager in zip(traced(streams, *reads, in_place=in_place), expected, strict=True):
        assert_same_bits(actual, eager)
    assert_same_bits(streams, expected[0] if in_place else before)


@cuda_only
def test_a_stack_replays_in_a_graph():
    streams, *reads = stack_inputs()
    results = []
    graph = capture(lambda: results.extend(stack(streams, *reads, in_place=True)))
    expected = stack(streams.normal_(), *reads, in_place=False)
    graph.replay()
    assert results[0] is streams
    for actual, eager in zip(results, expected, strict=True):
        assert_same_bits(actual, eager)


@cuda_only
@pytest.mark.parametrize("tokens", [9, 1100])
def test_a_weight_beyond_the_range_of_float16_streams_gives_nan(tokens):
    """As an infinity it would only saturate a sigmoid."""
    call = hyper_call(torch.float16, (tokens, 264))
    weight = call["weight"].float()
    weight[0, 5] = 1e5
    call = call.replace(weight=weight, out=torch.zeros_like(call["out"]))
    assert call.run()["out"].isnan().all()
