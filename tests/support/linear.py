"""Calls of linear under their C names, and its reference."""

import math
from typing import NamedTuple

import torch

import onepass
from onepass.fp8 import GROUP_SIZE
from onepass.projection import MAX_LINEAR_TOKENS
from support.call import Call
from support.compare import FLOAT32_ERROR, assert_rounded
from support.ffn import swiglu_call
from support.fp8 import quantize, quantized
from support.fp8_ffn import E4M3, dequantize
from support.norm import EPS, activations, exact_norm
from support.tensors import guarded, poisoned

MOST_WEIGHTS = 4
PARTS = ("weight", "scales", "bias", "out")

GEMM_ERROR = 2**-10
"""Beyond 64 tokens, of the sum of the products' sizes. FP8 tensor cores cut each to 14 bits."""


class Weight(NamedTuple):
    """One projection of a call."""

    rows: int
    dtype: torch.dtype | None = None  # By default that of x.
    bias: torch.dtype | None = None
    out: torch.dtype | None = None  # By default what the operation would allocate.


def _linear(x, out=None, **args):
    weights, biases = [], []
    for index in range(MOST_WEIGHTS):
        weight, scales, bias = (args.pop(f"{part}_{index}", None) for part in PARTS[:-1])
        if weight is not None:
            weights.append(weight if scales is None else (weight, scales))
            biases.append(bias)
    return onepass.linear(x, *weights, bias=biases, out=out, **args)


def _projection(x, groups, weight):
    """Return its tensors by part. A unit input's product is about 1."""
    rows, width, dtype = weight.rows, x.shape[-1], weight.dtype or x.dtype
    values, parts = torch.randn(*groups, rows, width), {}
    if dtype == E4M3:
        blocks = (*groups, math.ceil(rows / GROUP_SIZE), width // GROUP_SIZE)
        parts["weight"] = (100 * values).clamp(-448, 448).to(E4M3)
        parts["scales"] = 4 ** (2 * torch.rand(blocks) - 1) / (100 * width**0.5)
    else:
        parts["weight"] = (values / width**0.5).to(dtype)
    if weight.bias:
        parts["bias"] = torch.randn(*groups, rows).to(weight.bias)
    out_type = weight.out or (dtype if dtype == torch.float32 else x.dtype)
    parts = {part: guarded(tensor) for part, tensor in parts.items()}
    return parts | {"out": poisoned(*x.shape[:-1], rows, dtype=out_type)}


def linear_call(dtype, shape, *weights, grouped=False, norm=None, **options):
    """Return a call whose x has ``shape``. ``norm`` is the type of the norm's weight."""
    x = activations(shape, dtype)
    args = {"x": x}
    for index, weight in enumerate(weights):
        parts = _projection(x, shape[-2:-1] if grouped else (), weight)
        args |= {f"{part}_{index}": tensor for part, tensor in parts.items()}
    if norm:
        args |= {"norm_weight": guarded(torch.randn(shape[-1]).to(norm)), "norm_eps": EPS}
    return Call(_linear, args | options, tuple(f"out_{index}" for index in range(len(weights))))


def with_weights(call, *indices):
    """Return a call of some of the projections, in any order, which shares their tensors."""
    args = {name: arg for name, arg in call.args.items() if not name[-1].isdigit()}
    for new, old in enumerate(indices):
        args |= {f"{part}_{new}": call.get(f"{part}_{old}") for part in PARTS}
    return Call(_linear, args, tuple(f"out_{new}" for new in range(len(indices))))


def on_tokens(call, index):
    return call.replace(**{name: call[name][index] for name in ("x", *call.outputs)})


def matrix_of(call, index):
    """Return a weight's values in float64."""
    weight, scales = call[f"weight_{index}"], call.get(f"scales_{index}")
    if scales is None:
        return weight.double()
    return dequantize(weight, scales.repeat_interleave(GROUP_SIZE, -2)[..., : weight.shape[-2], :])


def product(y, matrix):
    return y @ matrix.T if matrix.dim() == 2 else torch.einsum("...gk,gnk->...gn", y, matrix)


def exact_input(call):
    """Return x after any norm, in float64 and without a rounding."""
    if call.get("norm_weight") is None:
        return call["x"].double()
    weight = call["norm_weight"].double() + call.get("unit_offset", False)
    return exact_norm(call["x"], weight, call["norm_eps"])


def _tokens_of(call):
    """Return x with one axis of tokens."""
    return call["x"][None].flatten(0, -call["weight_0"].dim())


def _normed(call, run):
    """Return what the products take. Rows of an identity matrix show the roundings that may tip."""
    x = call["x"]
    if call.get("norm_weight") is None:
        return x

    exact = exact_input(call)
    y, high = ((exact * (1 + sign * FLOAT32_ERROR)).to(x.dtype) for sign in (-1, 1))
    (columns,) = (y != high).reshape(-1, x.shape[-1]).any(0).nonzero(as_tuple=True)
    selector = (columns[:, None] == torch.arange(x.shape[-1])).to(x.dtype)
    groups = call["weight_0"].shape[:-2]
    probe = with_weights(call, 0).replace(
        weight_0=selector.expand(*groups, -1, -1), scales_0=None, bias_0=None
    )
    shown = [
        run(probe.replace(x=part, out_0=poisoned(*part.shape[:-1], len(columns), dtype=x.dtype)))
        for part in _tokens_of(call).split(MAX_LINEAR_TOKENS)
    ]
    y[..., columns] = torch.cat([each["out_0"] for each in shown]).view(*x.shape[:-1], len(columns))
    assert_rounded(y, exact, name="the norm")
    return y


def _coded(call, y, run):
    """Return the values of y's codes. Only a backend knows its own approximate inverse."""
    options = {name: call[name] for name in ("ue8m0", "amax_floor") if name in call.args}
    if not call.get("multiply_by_inverse"):
        return dequantize(*quantize(y, **options))
    rows = y.reshape(-1, y.shape[-1])
    passing = swiglu_call(y.dtype, rows.shape, gate_up=torch.ones_like(rows), up=rows, alpha=100.0)
    return dequantize(*run(quantized(passing, multiply_by_inverse=True, **options)).out).view_as(y)


def judge_linear(call, run=Call.run, error=None):
    """Require the promised accuracy and one rounding of a call that ``run``'s backend has run."""
    if error is None:
        error = GEMM_ERROR if len(_tokens_of(call)) > MAX_LINEAR_TOKENS else FLOAT32_ERROR
    y = _normed(call, run)
    for index, name in enumerate(call.outputs):
        is_fp8 = call.get(f"scales_{index}") is not None
        own, matrix = _coded(call, y, run) if is_fp8 else y.double(), matrix_of(call, index)
        exact, size = product(own, matrix), product(own.abs(), matrix.abs())
        if (bias := call.get(f"bias_{index}")) is not None:
            exact, size = exact + bias, size + bias.abs()
        assert_rounded(call[name], exact, error * size, name)


def check_linear(call):
    call.run_guarded()
    judge_linear(call)
