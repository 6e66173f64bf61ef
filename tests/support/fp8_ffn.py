"""Calls of fp8_gate_up and fp8_ffn under their C names, and the unfused chain that judges them.

In an exact call, no sum depends on its order or on the tensor cores' precision. Codes are integers
up to 7, so a group's dot product fits 13 bits, and scales are powers of two within a few octaves.
"""

import math

import torch
import torch.nn.functional as F

import onepass
from onepass.fp8 import GROUP_SIZE, empty_quantized
from support.call import Call
from support.compare import assert_rounded, assert_same_bits
from support.fp8 import quantize
from support.tensors import guarded, poison_, poisoned

E4M3 = torch.float8_e4m3fn
LARGEST_EXACT_CODE = 7

_QUANTIZER_OPTIONS = ("ue8m0", "amax_floor")
_SWIGLU_OPTIONS = ("limit", "alpha", "up_plus_one", "round_activation", "round_product")


def _paired(x, x_scales, gate_up_weight, gate_up_scales, up_weight, up_scales, **others):
    return {
        "x": x if x_scales is None else (x, x_scales),
        "gate_up": (gate_up_weight, gate_up_scales),
        "up": None if up_weight is None else (up_weight, up_scales),
    } | others


def _gate_up(**args):
    return onepass.fp8_gate_up(**_paired(**args))


def _ffn(*, down_weight, down_scales, **args):
    return onepass.fp8_ffn(**_paired(**args), down=(down_weight, down_scales))


def _small_integers(*shape):
    return torch.randint(-LARGEST_EXACT_CODE, LARGEST_EXACT_CODE + 1, shape, dtype=torch.float16)


def _codes(shape, exact):
    """Return e4m3 codes and their deviation."""
    if not exact:
        return (100 * torch.randn(shape, dtype=torch.float16)).clamp(-448, 448).to(E4M3), 100
    codes = _small_integers(*shape)
    # With this amax, the quantiser's scale is a power of two in either mode.
    codes[..., 5::GROUP_SIZE] = LARGEST_EXACT_CODE
    return codes.to(E4M3), 4


def _scales(shape, typical, exact):
    octaves = torch.randint(4, shape)
    scales = (1 << octaves) * 2.0 ** round(math.log2(typical) - 2)
    return scales if exact else scales * (0.75 + torch.rand(shape) / 2)


def fp8_weights(name, rows, columns, exact):
    """Return weights that make a unit input's product about 4."""
    codes, deviation = _codes((rows, columns), exact)
    blocks = (rows // GROUP_SIZE, columns // GROUP_SIZE)
    scales = _scales(blocks, 4 / deviation / math.sqrt(columns), exact)
    return {f"{name}_weight": guarded(codes), f"{name}_scales": guarded(scales)}


def fp8_down_weights(rows, columns, exact):
    """The activation's codes span all of e4m3, so an exact group has a single nonzero weight."""
    weights = fp8_weights("down", rows, columns, exact)
    weights["down_scales"] /= 16
    if exact:
        groups = (rows, columns // GROUP_SIZE, 1)
        is_kept = torch.arange(GROUP_SIZE) == torch.randint(GROUP_SIZE, groups)
        weights["down_weight"].copy_((is_kept * _small_integers(*groups)).flatten(1))
    return weights


def layer_inputs(dtype, shape, exact, coded, separate):
    *leading, hidden, width = shape
    codes, deviation = _codes((*leading, hidden), exact)
    scales = _scales((*leading, hidden // GROUP_SIZE), 1 / deviation, exact)
    if coded:
        args = {"x": guarded(codes), "x_scales": guarded(scales), "dtype": dtype}
    else:
        args = {"x": guarded(dequantize(codes, scales).to(dtype)), "x_scales": None}
    args |= fp8_weights("gate_up", width if separate else 2 * width, hidden, exact)
    absent = {"up_weight": None, "up_scales": None}
    return args | (fp8_weights("up", width, hidden, exact) if separate else absent)


def gate_up_call(
    dtype, shape, *, exact=True, coded=True, separate=False, scale_layout="row_major", **options
):
    """Return a call for ``shape = (*tokens, K, I)``. Unless ``coded``, its ``x`` has 16 bits."""
    args = layer_inputs(dtype, shape, exact, coded, separate)
    outputs = empty_quantized((*shape[:-2], shape[-1]), args["x"].device, scale_layout=scale_layout)
    args["out"], args["scales"] = (guarded(poison_(output)) for output in outputs)
    args |= {"scale_layout": scale_layout, "ue8m0": scale_layout == "packed"}
    return Call(_gate_up, args | options, outputs=("out", "scales"))


def ffn_call(dtype, shape, *, exact=True, coded=True, separate=False, **options):
    """Return a call for ``shape = (*tokens, K, I)``. Unless ``coded``, its ``x`` has 16 bits."""
    args = layer_inputs(dtype, shape, exact, coded, separate) | fp8_down_weights(*shape[-2:], exact)
    args["out"] = poisoned(*shape[:-1], dtype=dtype)
    return Call(_ffn, args | options)


def first_half(call):
    """Return the call of fp8_gate_up that a call of fp8_ffn begins with."""
    args = {name: arg for name, arg in call.args.items() if not name.startswith("down_")}
    shape = (*call["x"].shape[:-1], call["down_weight"].shape[1])
    outputs = empty_quantized(shape, call["x"].device, scale_layout="row_major")
    args["out"], args["scales"] = (guarded(poison_(output)) for output in outputs)
    return Call(_gate_up, args, outputs=("out", "scales"))


def dequantize(codes, scales):
    """Return the float64 values of rows with a scale for each group."""
    groups = codes.float().unflatten(-1, (-1, GROUP_SIZE))
    return (groups * scales.double()[..., None]).flatten(-2)


def _matrix(call, name):
    scales = call[f"{name}_scales"].repeat_interleave(GROUP_SIZE, 0)
    return dequantize(call[f"{name}_weight"], scales)


def _options(call, names):
    return {name: call[name] for name in names if name in call.args}


def _gate_up_product(call):
    x = (call["x"], call["x_scales"])
    if call["x_scales"] is None:
        x = quantize(call["x"], **_options(call, _QUANTIZER_OPTIONS))
    x = dequantize(*x)
    names = ["gate_up"] if call["up_weight"] is None else ["gate_up", "up"]
    return torch.cat([x @ _matrix(call, name).T for name in names], -1)


def _unfused_gate_up(call, product):
    rounded = product.to(call.get("dtype") or call["x"].dtype)
    options = _options(call, (*_SWIGLU_OPTIONS, *_QUANTIZER_OPTIONS, "scale_layout"))
    return onepass.swiglu_quant(rounded, **options)


def check_exact(call):
    """Run an exact call, and require the unfused chain's result."""
    call.run_guarded()
    codes, scales = _unfused_gate_up(call, _gate_up_product(call))
    if call.op is _gate_up:
        assert_same_bits(call["scales"], scales, "scales", any_nan=True)
        assert_same_bits(call["out"], codes, "codes", any_nan=True)
        return
    # The down product's terms span too many octaves for float32 to add them exactly.
    y, down = dequantize(codes, scales), _matrix(call, "down")
    roundings = scales.shape[-1] + 2
    assert_rounded(call["out"], y @ down.T, roundings * 2**-24 * (y.abs() @ down.abs().T))


def row_errors(call):
    """Run a call, and return each row's relative error against float64: its own and the chain's."""
    call.run_guarded()
    product = _gate_up_product(call)
    gate, up = product.chunk(2, -1)
    limit = call.get("limit", math.inf)
    exact = F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
    chain = dequantize(*_unfused_gate_up(call, product))
    if call.op is _gate_up:
        fused = dequantize(*call.out)
    else:
        down = _matrix(call, "down")
        fused, exact, chain = call["out"], exact @ down.T, (chain @ down.T).to(call["out"].dtype)
    return [(result - exact).norm(dim=-1) / exact.norm(dim=-1) for result in (fused, chain)]
