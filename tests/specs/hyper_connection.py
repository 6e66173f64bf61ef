"""What the shared tests know of hyper_connection."""

import dataclasses
import math

import torch

import onepass
from support.agreement import assert_rounded_alike, assert_within, differs
from support.backends import on_cpu
from support.draw import MULTIPROCESSORS, Case
from support.hyper import MIX_ERROR, check_hyper, hyper_call, with_fp8
from support.spec import Incomplete, Spec
from support.tensors import BF16, FP16

_STRIP = 32
_MOST_FEW_TOKENS = math.ceil(MULTIPROCESSORS / 8)  # Up to these, a call is one launch.
_MOST_SPLIT_STRIPS = 2**15  # A call with more takes the persistent kernel.
_WRITE_BACK = ("update", "post", "comb", "new_streams")


# Random calls


def _read_of(call, streams):
    """Return the read alone, which has the same bits as in a call with both halves."""
    args = {name: arg for name, arg in call.args.items() if name not in _WRITE_BACK}
    outputs = tuple(name for name in call.outputs if name != "new_streams")
    return dataclasses.replace(call, args=args | {"streams": streams}, outputs=outputs, updates=())


def _compare(call, run):
    actual, expected = run(call), on_cpu(call)
    if "new_streams" in call.outputs:
        streams = actual["new_streams"]
        assert_rounded_alike(streams, expected["new_streams"], "new_streams")
        if "out" in call.outputs and differs(streams, expected["new_streams"]).any():
            expected = on_cpu(_read_of(call, streams))
    for name in {"next_post", "next_comb"} & {*call.outputs}:
        assert_within(actual[name], expected[name], MIX_ERROR, name)
    if "out" in call.outputs:
        # The error of pre, times the streams and the norm's weight, beside an element that cancels.
        typical = expected["out"].float().square().mean(-1, keepdim=True).sqrt()
        steps = 1 if call["norm_weight"] is None else 4
        assert_within(actual["out"], expected["out"], 10 * MIX_ERROR * typical, "out", steps)


def _draw_case(draw):
    dtype, read = draw.dtype(), draw.pick("layer", "layer", "layer", "learned", "mean", None)

    def shape():
        tokens, width = (
            draw.size(3000, _MOST_FEW_TOKENS, least=0),
            draw.size(8192, 512, 8192, step=8),
        )
        return tokens * (0.5 * width + 10) + 2 * width, (tokens, width)

    tokens, width = draw.affordable(shape)
    if read in {"layer", "learned"} and draw.chance(0.15):
        width = draw.pick(8, 40, draw.size(8192, step=8), *(2**n - 8 for n in range(10, 14)))
        tokens = _MOST_SPLIT_STRIPS // math.ceil(width / _STRIP) + draw.size(9, least=0)
    options = {"write": read is None or draw.chance(0.7), "read": read, "norm": draw.chance(0.7)}
    if read:
        options["sinkhorn_rounds"] = draw.pick(1, 2, 3 if tokens > 3000 else 20)
        if draw.chance():
            options |= {"mix_eps": 1e-6, "streams_eps": 1e-5, "norm_eps": 1e-6}
    call = hyper_call(dtype, (*draw.axes(tokens), width), weight_type=draw.real(dtype), **options)
    call = draw.spaced(
        call, ("update", "out", "weight", "post", "next_post"), alignment=16, axes=()
    )
    by_stream = ("streams", "new_streams", "comb", "next_comb")
    call = draw.spaced(call, by_stream, alignment=16, axes=(-3,))
    if read and width % 128 == 0 and draw.chance():
        call = with_fp8(call, ue8m0=draw.chance())
    return Case(call.in_place() if draw.chance(0.3) else call, check_hyper, _compare)


SPEC = Spec(
    samples={
        "hyper_connection": lambda: hyper_call(BF16, (9, 264)),
        "hyper_connection-split": lambda: hyper_call(BF16, (_MOST_FEW_TOKENS + 1, 264)),
        "hyper_connection-write_back": lambda: hyper_call(BF16, (9, 264), read=None),
        "hyper_connection-collapse": lambda: hyper_call(
            BF16, (9, 264), write=False, read="learned"
        ),
        "hyper_connection-fp8": lambda: with_fp8(hyper_call(BF16, (9, 384)), "column_major"),
        "hyper_connection-fp8-long": lambda: with_fp8(hyper_call(BF16, (1100, 1152))),
        "hyper_connection-long": lambda: hyper_call(BF16, (1100, 1024)),
    },
    check=check_hyper,
    empty={"hyper_connection": lambda: hyper_call(BF16, (0, 64))},
    generator=_draw_case,
    share=2,
    other_kernels={"hyper_connection-tiles": lambda: hyper_call(BF16, (257, 4096))},
    other_instances={
        "hyper_connection-fp16": lambda: hyper_call(FP16, (3, 4096), weight_type=FP16),
        "hyper_connection-split-fp16": lambda: hyper_call(FP16, (19, 520), weight_type=FP16),
    },
    own_inputs=("streams", "update", "post", "comb"),
    bad_options=[
        ("hyper_connection", "mix_eps", -1),
        ("hyper_connection", "streams_eps", math.nan),
        ("hyper_connection", "norm_eps", math.inf),
        ("hyper_connection-fp8", "amax_floor", -1),
        ("hyper_connection", "sinkhorn_rounds", 0),
        ("hyper_connection", "sinkhorn_rounds", 1001),
    ],
    incomplete=[
        Incomplete("hyper_connection", ("update",), "post", "update"),
        Incomplete("hyper_connection", ("comb",), "comb", "update"),
        Incomplete("hyper_connection", ("weight",), "bias", "weight"),
        Incomplete("hyper_connection", ("scale",), "scale", "weight"),
        Incomplete("hyper_connection", ("next_comb",), "next_comb", "24 rows"),
    ],
    unallocatable=[
        (
            lambda: onepass.hyper_connection(
                torch.ones(4, 8), in_place=True, out=(torch.ones(4, 8), None, None)
            ),
            ("hyper_connection", "out[0]", "in_place"),
        ),
    ],
    product_weights=("weight",),
    any_last_stride=("out_scales",),
    aligned={
        "hyper_connection": (
            "streams",
            "update",
            "post",
            "comb",
            "weight",
            "new_streams",
            "out",
            "next_comb",
        ),
        "hyper_connection-fp8": ("out_codes",),
    },
    misalignment=2,
    overlaps=[
        ("hyper_connection", "new_streams", "streams"),
        ("hyper_connection", "out", "update"),
        ("hyper_connection", "out", "streams"),
        ("hyper_connection", "next_post", "comb"),
        ("hyper_connection-fp8", "out", "out_codes"),
        ("hyper_connection", "next_comb", "weight"),
    ],
)
