"""The FP8 form of a call, and the quantiser written in torch."""

import dataclasses
import math

import torch
import torch.nn.functional as F

import onepass
from onepass.fp8 import GROUP_SIZE, empty_quantized
from support.compare import assert_same_bits, bits
from support.tensors import guarded, poison_, poisoned

E4M3_MAX = 448
_MANTISSA_BITS = 23
_FP8_ARGUMENTS = ("scales", "scale_layout", "ue8m0")
_FP8_FORMS = {onepass.rms_norm: onepass.rms_norm_quant, onepass.swiglu: onepass.swiglu_quant}


def quantize(y, ue8m0=False, amax_floor=1e-10, group_size=GROUP_SIZE):
    """Return e4m3 codes and float32 scales."""
    groups = y.float().unflatten(-1, (-1, group_size))
    amax = groups.abs().amax(-1).clamp(min=amax_floor)
    # On CUDA, torch would turn division by a number into multiplication by its reciprocal.
    scales = amax / torch.full_like(amax, E4M3_MAX)
    if ue8m0:
        mantissa = (1 << _MANTISSA_BITS) - 1
        scales = ((bits(scales) + mantissa) & ~mantissa).view(torch.float32)
    scales = scales.where(groups.isfinite().all(-1), math.nan)
    codes = (groups / scales[..., None]).clamp(-E4M3_MAX, E4M3_MAX)
    return codes.flatten(-2).to(torch.float8_e4m3fn), scales


def pack_exponents(scales):
    exponents = (bits(scales) >> _MANTISSA_BITS & 0xFF).to(torch.uint8)
    return F.pad(exponents, (0, -scales.shape[-1] % 4)).contiguous().view(torch.int32)


def quantized(call, scale_layout="row_major", **options):
    """Return the FP8 form of a call to rms_norm or swiglu, on a copy of its inputs."""
    codes, scales = empty_quantized(
        call["out"].shape, call["out"].device, scale_layout=scale_layout
    )
    options = {"scale_layout": scale_layout, "ue8m0": scale_layout == "packed"} | options
    call = call.clone().replace(out=guarded(poison_(codes)), scales=guarded(poison_(scales)))
    call = dataclasses.replace(call, op=_FP8_FORMS[call.op], outputs=("out", "scales"))
    return call.replace(**options)


def check_quantized(call, y):
    """Run an FP8 call, and require the bits that quantising ``y`` gives."""
    call.run_guarded()
    codes, scales = quantize(y, call["ue8m0"], call.get("amax_floor", 1e-10))
    if call["scales"].dtype == torch.int32:
        scales = pack_exponents(scales)
    assert_same_bits(call["scales"], scales, "scales", any_nan=True)
    assert_same_bits(call["out"], codes, "codes", any_nan=True)


def check_either_output(call, op, check, dtype):
    """Judge an FP8 call by way of its 16-bit form, which is ``op``."""
    if "scales" not in call.args:
        check(call)
        return
    args = {name: arg for name, arg in call.clone().args.items() if name not in _FP8_ARGUMENTS}
    args["out"] = poisoned(*call["out"].shape, dtype=dtype)
    plain = dataclasses.replace(call, op=op, args=args, outputs=("out",))
    check(plain)
    check_quantized(call, plain["out"])
