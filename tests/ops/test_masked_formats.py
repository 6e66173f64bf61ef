"""masked_attention on llama.cpp's formats: float32 queries and results, and q8_0 caches."""

import math

import pytest
import torch

from support import cuda_only_cases
from support.attention import additive, assert_masked, masked_call, random_mask, to_q8_0
from support.compare import assert_equal, assert_same_bits
from support.tensors import poisoned

pytestmark = pytest.mark.usefixtures("default_device")

HEAD_SIZES = [(64, 64), (96, 96), (128, 96), (128, 128), (256, 256), (512, 512), (576, 512)]


def widened(call):
    """Return the call with float32 queries that round to its own."""
    q = call["q"].float()
    nudged = q * (1 + torch.finfo(call["q"].dtype).eps / 8 * torch.rand_like(q))
    q = torch.where(nudged.to(call["q"].dtype) == call["q"], nudged, q)
    return call.replace(q=q, out=poisoned(*call["out"].shape, dtype=torch.float32))


def check_wide(call):
    """The float32 result must round to the 16-bit one, and must not be rounded already."""
    wide = widened(call)
    wide.run_guarded()
    out = wide["out"]
    assert_masked(call.run())
    assert_same_bits(out.to(call["out"].dtype), call["out"])
    assert (out != call["out"]).any()


@pytest.mark.parametrize("head_sizes", HEAD_SIZES, ids=str)
@pytest.mark.parametrize("heads", [(6, 2), (20, 1)], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 90), (1, 1, 9000)], ids=["block", "clusters"])
def test_float32_queries(dtype, shape, heads, head_sizes):
    mask = random_mask(*shape, density=0.2)
    sinks = torch.randn(heads[0])
    check_wide(masked_call(dtype, mask, heads=heads, head_sizes=head_sizes, sinks=sinks))


@pytest.mark.parametrize(
    ("heads", "head_sizes"),
    [((24, 2), (256, 256)), ((8, 1), (512, 512)), ((16, 1), (576, 512)), ((96, 1), (576, 512))],
    ids=str,
)
@pytest.mark.parametrize("is_split", [False, True], ids=["whole", "split"])
def test_float32_queries_of_a_batch(device, dtype, heads, head_sizes, is_split):
    on_gpu = (35, 3000) if is_split else (601, 200)
    visible = torch.rand(1, *(on_gpu if device == "cuda" else (3, 40))) < 0.9
    visible[:, 1] = False
    call = masked_call(dtype, additive(visible), heads=heads, head_sizes=head_sizes)
    check_wide(call if head_sizes[1] == 256 else call.replace(v=call["k"][..., :512]))


@cuda_only_cases("queries", [3], [300])
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_a_float32_query_beyond_the_caches_range_gives_nan(queries, softcap):
    """As an infinity it would make every score -inf, or the cap."""
    mask = random_mask(1, queries, 200, density=0.9)
    call = masked_call(torch.float16, mask, heads=(64, 1), head_sizes=(512, 512), softcap=softcap)
    call["k"][..., 7] = -1
    call = widened(call.replace(v=call["k"]))
    expected = call.run_allocating()["out"]
    call["q"][0, 1, 2, 7], expected[0, 1, 2] = 1e5, math.nan
    assert_equal(call.run()["out"], expected)


def coded(call, *, v_in_k=False):
    """Return the call on q8_0 blocks, and the one on their values."""
    (k, k_values), (v, v_values) = to_q8_0(call["k"]), to_q8_0(call["v"])
    if v_in_k:
        v, v_values = k[..., : v.shape[-1]], k_values[..., : v_values.shape[-1]]
    blocks = call.clone().replace(k=k, v=v, row_format="q8_0")
    return blocks, call.replace(k=k_values, v=v_values)


@pytest.mark.parametrize("v_in_k", [False, True])
@pytest.mark.parametrize("head_sizes", HEAD_SIZES, ids=str)
@pytest.mark.parametrize("heads", [(6, 3), (20, 1)], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 401), (1, 1, 5000)], ids=["block", "clusters"])
def test_q8_0_gives_the_bits_of_its_values(shape, heads, head_sizes, v_in_k):
    mask = random_mask(*shape, density=0.3)
    call = masked_call(torch.float16, mask, heads=heads, head_sizes=head_sizes, softcap=3.0)
    blocks, values = coded(call, v_in_k=v_in_k)
    assert_masked(values.run())
    blocks.run_guarded()
    assert_same_bits(blocks["out"], values["out"])
    assert_same_bits(widened(blocks).run_allocating()["out"].half(), values["out"])


def test_q8_0_for_many_queries(device):
    mask = random_mask(1, 300 if device == "cuda" else 5, 700, density=1)
    blocks, values = coded(masked_call(torch.float16, mask, heads=(8, 1), head_sizes=(256, 256)))
    assert_masked(values.replace(out=blocks.run()["out"]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda call: {"q": call["q"].bfloat16()}, "q: .*float16"),
        (lambda call: {"k": call["k"].half()}, "k: .*uint8"),
        (lambda call: {"k": call["k"][..., :34]}, "k: .*68"),
        (lambda call: {"v": call["v"][..., :66]}, "v: .*whole q8_0 blocks"),
        (lambda call: {"v": call["v"].repeat(1, 1, 1, 2)[..., 1:69]}, "v: .*multiples of 2"),
        (lambda call: {"out": call["out"].float()}, "out: .*float16"),
        (lambda _: {"row_format": None}, "k: "),
        (lambda _: {"row_format": "fp8_528"}, "row_format: .*q8_0"),
    ],
)
def test_q8_0_refusals(change, message):
    blocks, _ = coded(masked_call(torch.float16, random_mask(1, 2, 9, density=1)))
    with pytest.raises(ValueError, match=f"masked_attention: {message}"):
        blocks.replace(**change(blocks)).run()
