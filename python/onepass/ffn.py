"""A gated feed-forward layer: its activation alone, or fused with its FP8 matrix products."""

import torch
from torch import Tensor

from onepass._checks import block_scales, codes_and_scales, require_rank, row_width
from onepass._operators import operation, ops, run_op
from onepass.fp8 import Quantized, ScaleLayout, new_quantized

_ACTIVATION_TYPES = (torch.float16, torch.bfloat16)


def _output_shape(op: str, gate_up: Tensor, up: Tensor | None) -> tuple[int, ...]:
    width = row_width(op, "gate_up", gate_up)
    return (*gate_up.shape[:-1], width // 2 if up is None else width)


@operation
def swiglu(
    gate_up: Tensor,
    *,
    up: Tensor | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_plus_one: bool = False,
    round_activation: bool = True,
    counts: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return ``gate * sigmoid(alpha * gate) * up``, of shape ``[..., I]``.

    Args:
        gate_up: float16 or bfloat16 ``[..., 2 I]``, gate first, with ``I`` a multiple of 8. Rows
            may be strided.
        up: ``[..., I]``, if it is a separate tensor. ``gate_up`` is then the gate alone.
        limit: Clamp ``gate`` from above and ``up`` from both sides. NaN passes through.
        alpha: The slope inside the sigmoid; 1.702 in gpt-oss.
        up_plus_one: Add 1 to ``up`` after the clamp, in float32, as gpt-oss does.
        round_activation: Round the activated gate to the input type, as separate kernels would.
        counts: Integers ``[E]``, for an input ``[E, M, 2 I]``. Only the first ``counts[e]`` rows of
            expert ``e``, from 0 to ``M``, are read or written. The others are zeros, or stay as
            they are in ``out``.
        out: Where to write. With ``up``, it may be ``gate_up`` itself.
    """
    if out is None:
        allocate = gate_up.new_empty if counts is None else gate_up.new_zeros
        out = allocate(_output_shape("swiglu", gate_up, up))
    run_op(ops.swiglu, gate_up, up, counts, out, None, limit, alpha, up_plus_one, round_activation)
    return out


@operation
def swiglu_quant(
    gate_up: Tensor,
    *,
    up: Tensor | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_plus_one: bool = False,
    round_activation: bool = True,
    round_product: bool = True,
    counts: Tensor | None = None,
    ue8m0: bool = False,
    amax_floor: float = 1e-10,
    multiply_by_inverse: bool = False,
    scale_layout: ScaleLayout = "row_major",
    out: Quantized | None = None,
) -> Quantized:
    """Return :func:`swiglu`'s result as e4m3 codes ``[..., I]`` and scales ``[..., I / 128]``.

    Each group of 128 values has ``scale = max(max|y|, amax_floor) / 448`` and codes ``y / scale``.
    A group that holds NaN or an infinity gets a NaN scale and NaN codes.

    Args:
        gate_up: As in :func:`swiglu`, with ``I`` a multiple of 128.
        up: As in :func:`swiglu`.
        limit: As in :func:`swiglu`.
        alpha: As in :func:`swiglu`.
        up_plus_one: As in :func:`swiglu`.
        round_activation: As in :func:`swiglu`.
        round_product: Round the product to the input type before quantising it.
        counts: As in :func:`swiglu`.
        ue8m0: Round each scale up to a power of two. The ``packed`` layout requires it.
        amax_floor: Keeps the scale of an all-zero group positive. At least 1e-20.
        multiply_by_inverse: Make the codes ``y * (448 / amax)``, as SGLang and LightLLM do. That is
            as accurate, but ties fall differently. With ``ue8m0`` it changes nothing.
        scale_layout: See :data:`onepass.fp8.ScaleLayout`. With ``out``, its strides decide instead.
        out: Codes and scales to write.
    """
    if out is None:
        shape = _output_shape("swiglu_quant", gate_up, up)
        out = new_quantized(shape, gate_up.device, scale_layout, zeroed=counts is not None)
    codes, scales = out
    activation = (limit, alpha, up_plus_one, round_activation, round_product)
    fp8 = (ue8m0, amax_floor, multiply_by_inverse)
    run_op(ops.swiglu, gate_up, up, counts, codes, scales, *activation, *fp8)
    return codes, scales


@operation
def fp8_gate_up(
    x: Tensor | Quantized,
    gate_up: Quantized,
    *,
    up: Quantized | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_plus_one: bool = False,
    round_activation: bool = True,
    round_product: bool = True,
    ue8m0: bool = False,
    amax_floor: float = 1e-10,
    multiply_by_inverse: bool = False,
    scale_layout: ScaleLayout = "row_major",
    dtype: torch.dtype | None = None,
    out: Quantized | None = None,
) -> Quantized:
    """Return :func:`swiglu_quant` of the block-scaled FP8 product ``x @ gate_up.T``.

    The product is rounded to ``dtype`` as if it had been stored, but it never reaches memory. The
    hidden size ``K`` and the width ``I`` are multiples of 128. Rows of ``x``, the weights and the
    codes of ``out`` are aligned to 16 bytes; scales may have any strides along their last two axes.

    Args:
        x: e4m3 codes ``[..., K]`` and float32 scales ``[..., K / 128]``; or float16 or bfloat16
            ``[..., K]``, which is first quantised with ``ue8m0`` and ``amax_floor``.
        gate_up: e4m3 weights ``[2 I, K]``, gate first, and a float32, bfloat16 or e8m0 scale for
            each block of 128 x 128: a checkpoint's ``weight`` and ``weight_scale_inv``.
        up: Weights ``[I, K]`` and their scales, if separate. ``gate_up`` is then the gate alone.
        limit: As in :func:`swiglu`.
        alpha: As in :func:`swiglu`.
        up_plus_one: As in :func:`swiglu`.
        round_activation: As in :func:`swiglu`.
        round_product: As in :func:`swiglu_quant`.
        ue8m0: As in :func:`swiglu_quant`.
        amax_floor: As in :func:`swiglu_quant`.
        multiply_by_inverse: As in :func:`swiglu_quant`.
        scale_layout: As in :func:`swiglu_quant`.
        dtype: The type of every rounding: by default that of ``x``, or bfloat16 for codes.
        out: Codes ``[..., I]`` and scales to write.
    """
    op = "fp8_gate_up"
    values, x_scales = (x, None) if isinstance(x, Tensor) else codes_and_scales(op, "x", x)
    gate_up_weight, gate_up_scales = _weights(op, "gate_up", gate_up)
    up_weight, up_scales = (None, None) if up is None else _weights(op, "up", up)
    if out is None:
        require_rank(op, "gate_up[0]", gate_up_weight, 2)
        width = gate_up_weight.shape[0] // 2 if up is None else gate_up_weight.shape[0]
        out = new_quantized((*values.shape[:-1], width), values.device, scale_layout)
    codes, scales = codes_and_scales(op, "out", out)
    weights = (gate_up_weight, gate_up_scales, up_weight, up_scales)
    activation = (limit, alpha, up_plus_one, round_activation, round_product)
    fp8 = (ue8m0, amax_floor, multiply_by_inverse)
    run_op(ops.fp8_gate_up, values, x_scales, *weights, codes, scales, dtype, *activation, *fp8)
    return codes, scales


@operation
def fp8_ffn(
    x: Tensor | Quantized,
    gate_up: Quantized,
    down: Quantized,
    *,
    up: Quantized | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_plus_one: bool = False,
    round_activation: bool = True,
    round_product: bool = True,
    ue8m0: bool = False,
    amax_floor: float = 1e-10,
    multiply_by_inverse: bool = False,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return a whole block-scaled FP8 feed-forward layer: :func:`fp8_gate_up`, times ``down.T``.

    Args:
        x: As in :func:`fp8_gate_up`.
        gate_up: As in :func:`fp8_gate_up`.
        down: e4m3 weights ``[K, I]`` and their scales ``[K / 128, I / 128]``.
        up: As in :func:`fp8_gate_up`.
        limit: As in :func:`swiglu`.
        alpha: As in :func:`swiglu`.
        up_plus_one: As in :func:`swiglu`.
        round_activation: As in :func:`swiglu`.
        round_product: As in :func:`swiglu_quant`.
        ue8m0: As in :func:`swiglu_quant`.
        amax_floor: As in :func:`swiglu_quant`.
        multiply_by_inverse: As in :func:`swiglu_quant`.
        dtype: The type of every rounding and of the result, which a 16-bit ``x`` must share. By
            default it is that of ``out``, or else of ``x``, or bfloat16 for codes.
        out: Where to write ``[..., K]``. It may be a 16-bit ``x`` itself.
    """
    op = "fp8_ffn"
    values, x_scales = (x, None) if isinstance(x, Tensor) else codes_and_scales(op, "x", x)
    up_weight, up_scales = (None, None) if up is None else _weights(op, "up", up)
    gate_up_weight, gate_up_scales = _weights(op, "gate_up", gate_up)
    down_weight, down_scales = _weights(op, "down", down)
    weights = (gate_up_weight, gate_up_scales, up_weight, up_scales, down_weight, down_scales)
    dtype = _result_type(values, dtype, out)
    if out is None:
        out = values.new_empty(values.shape, dtype=dtype)
    activation = (limit, alpha, up_plus_one, round_activation, round_product)
    fp8 = (ue8m0, amax_floor, multiply_by_inverse)
    run_op(ops.fp8_ffn, values, x_scales, *weights, out, *activation, *fp8)
    return out


def _weights(op: str, name: str, value: Quantized) -> tuple[Tensor, Tensor | None]:
    codes, scales = codes_and_scales(op, name, value)
    return codes, block_scales(scales)


def _result_type(x: Tensor, dtype: torch.dtype | None, out: Tensor | None) -> torch.dtype:
    """Choose and check :func:`fp8_ffn`'s ``dtype``, which the C library knows only as ``out``'s."""
    if dtype is None:
        return x.dtype if x.dtype in _ACTIVATION_TYPES else torch.bfloat16
    if dtype not in _ACTIVATION_TYPES:
        raise ValueError(f"fp8_ffn: dtype: expected float16 or bfloat16, got {dtype}")
    for name, tensor in (("x", x), ("out", out)):
        if tensor is not None and tensor.dtype in _ACTIVATION_TYPES and tensor.dtype != dtype:
            raise ValueError(f"fp8_ffn: dtype: expected {tensor.dtype} like {name}, got {dtype}")
    return dtype
