"""Checkpoints and shards that route, moe and grouped_ffn cannot take get an error that says why."""

import pytest
import torch

import onepass
from specs.grouped_ffn import small_grouped
from specs.moe import small_moe
from specs.route import small_route
from support.asking import ask
from support.moe import WEIGHTS
from support.refusals import altered, assert_names, codes
from support.route import hash_table
from support.tensors import BF16, FP16, guarded, ints, pitched

pytestmark = pytest.mark.usefixtures("default_device")


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


def qwen_on_eight_ranks():
    call = small_moe()
    shards = {"gate_up_weight": call["gate_up_weight"][:, :128]}
    return call.replace(**shards, down_weight=call["down_weight"][..., :64])


def narrower(call, hidden):
    return call.replace(**{name: call[name][:, :hidden] for name in ("x", "out")})


def with_scales(call, dtype):
    scales = {name: call[name].to(dtype) for name in WEIGHTS[1::2]}
    return call.replace(**scales)


def mxfp4(**options):
    return small_moe(form="mxfp4", **options)


@pytest.mark.parametrize(
    ("build", "parts"),
    [
        # Sizes
        (lambda: narrower(small_moe(), 192), ("moe", "x", "multiple of 128 in FP8", 192)),
        (lambda: narrower(mxfp4(), 96), ("moe", "x", "multiple of 64", 96)),
        (
            qwen_on_eight_ranks,
            ("moe", "gate_up_weight", "multiple of 128 in FP8", "128 rows for the two"),
        ),
        (
            lambda: altered(mxfp4(), "gate_up_weight", lambda weight: weight[:, :192]),
            ("moe", "gate_up_weight", "multiple of 64", "192 rows for the two"),
        ),
        (
            lambda: altered(small_moe(), "ids", lambda ids: ids.repeat(1, 11)),
            ("moe", "ids", "at most 32 routes", 33),
        ),
        (lambda: small_route(hidden=12), ("route", "x", "multiple of 8", 12)),
        (lambda: small_route(experts=1025), ("route", "weight", "at most 1024", 1025)),
        (lambda: small_route(experts=40, k=33), ("route", "k", "at most 32", 33)),
        (lambda: small_route(experts=66, groups=33), ("route", "groups", "at most 32", 33)),
        (
            lambda: small_route(k=5, groups=4, top_groups=2),
            ("route", "top_groups", "3 to 4, to hold k experts", 2),
        ),
        # FP8
        (lambda: small_moe(down_scales=None), ("moe", "down_scales", "a tensor", "none")),
        (lambda: with_scales(small_moe(), FP16), ("moe", "gate_up_scales", "float32", "float16")),
        (
            lambda: small_moe(gate_up_scales=torch.ones(4, 256, 1)),  # One for each channel.
            ("moe", "gate_up_scales", [4, 2, 3], [4, 256, 1]),
        ),
        (
            lambda: small_moe(form="16-bit").replace(down_scales=torch.ones(4, 3, 1)),
            ("moe", "down_scales", "none for 16-bit weights", "a tensor"),
        ),
        (
            lambda: small_moe(form="16-bit", coded=True),
            ("moe", "x", "16 bits, since the weights are not FP8", "float8"),
        ),
        (lambda: small_moe(x=codes(2, 384)), ("moe", "x_scales", "a tensor", "none")),
        (lambda: small_moe(x_scales=torch.ones(2, 3)), ("moe", "x_scales", "none", "a tensor")),
        # MXFP4
        (lambda: mxfp4(coded=True), ("moe", "x", "16 bits", "float8")),
        (lambda: mxfp4(gate_up_scales=None), ("moe", "gate_up_scales", "a tensor", "none")),
        (
            lambda: with_scales(mxfp4(), torch.float32),
            ("moe", "gate_up_scales", "uint8", "float32"),
        ),
        (
            lambda: mxfp4(gate_up_scales=codes(4, 256, 24)),  # NVFP4.
            ("moe", "gate_up_scales", "uint8", "float8_e4m3"),
        ),
        (
            lambda: mxfp4(gate_up_scales=zeros(4, 256, 24)),
            ("moe", "gate_up_scales", [4, 256, 12], [4, 256, 24]),
        ),
        (
            lambda: mxfp4(gate_up_weight=zeros(4, 256, 384, dtype=torch.uint8)),  # Not packed.
            ("moe", "gate_up_weight", "384 codes in 192 bytes", "a byte for each weight"),
        ),
        (
            lambda: altered(mxfp4(), "down_scales", lambda scales: pitched(scales, 0, 2)),
            ("moe", "down_scales", "4 bytes", "0x"),
        ),
        (
            lambda: mxfp4(down_weight=codes(4, 384, 128)),
            ("moe", "down_weight", "uint8", "float8_e4m3"),
        ),
        # Biases
        (lambda: small_moe(biases=BF16), ("moe", "gate_up_bias", "weights are FP8", "a tensor")),
        (lambda: small_moe(interleaved=True), ("moe", "interleaved", "weights are FP8", "true")),
        (lambda: mxfp4(biases=FP16), ("moe", "gate_up_bias", "bfloat16", "float16")),
        (lambda: mxfp4(down_bias=torch.ones(384)), ("moe", "down_bias", [4, 384], [384])),
        # Layouts
        (
            lambda: altered(small_moe(form="16-bit"), "down_weight", lambda w: w.mT.contiguous()),
            ("moe", "down_weight", [4, 384, 128], [4, 128, 384]),
        ),
        (lambda: small_moe().replace(token_count=ints([1, 1])), ("moe", "token_count", [1], [2])),
        (
            lambda: small_grouped(room=2).replace(ends=ints([1, 1, 3])),
            ("grouped_ffn", "counts", "none, since ends is given", "a tensor"),
        ),
        (
            lambda: small_grouped(room=2, alignment=2),
            ("grouped_ffn", "alignment", "1 with counts", 2),
        ),
        (
            lambda: altered(small_grouped(room=2), "x", lambda x: guarded(x, (384, 128, 1))),
            ("grouped_ffn", "x", "one stride", [384, 128, 1]),
        ),
        (
            lambda: small_grouped().replace(counts=ints([1, 0, 2]), ends=None),
            ("grouped_ffn", "x", "[*, *, *]", [6, 128]),
        ),
        # Hash routing
        (
            lambda: small_route(biases=["bias"], **hash_table(2, 2, 8)),
            ("route", "bias", "none, since table chooses", "a tensor"),
        ),
        (
            lambda: small_route(groups=2, top_groups=1, **hash_table(2, 2, 8)),
            ("route", "top_groups", "all groups, since table chooses", 1),
        ),
    ],
    ids=lambda value: "-".join(value[:2]) if isinstance(value, tuple) else "",
)
def test_refusal(build, parts):
    call = build()
    message = call.refusal()
    assert_names(message, *parts)
    assert ask(call) == onepass.Support(message)


def test_a_narrow_shard_is_unsupported_and_not_invalid():
    with pytest.raises(onepass.UnsupportedError):
        qwen_on_eight_ranks().run()
