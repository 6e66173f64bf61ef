"""The activation of a gated feed-forward layer, plain or quantised to FP8."""

from torch import Tensor

from onepass._checks import row_width
from onepass._native import ops
from onepass.fp8 import ScaleLayout, empty_quantized


def _output_shape(op: str, gate_up: Tensor, up: Tensor | None) -> tuple[int, ...]:
    width = row_width(op, "gate_up", gate_up)
    return (*gate_up.shape[:-1], width // 2 if up is None else width)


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
            expert ``e`` are read or written; the others stay as they are, or uninitialised.
        out: Where to write. With ``up``, it may be ``gate_up`` itself.
    """
    if out is None:
        out = gate_up.new_empty(_output_shape("swiglu", gate_up, up))
    ops.swiglu(gate_up, up, counts, out, None, limit, alpha, up_plus_one, round_activation)
    return out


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
    scale_layout: ScaleLayout = "row_major",
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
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
        scale_layout: See :data:`onepass.fp8.ScaleLayout`. With ``out``, its strides decide instead.
        out: Codes and scales to write.
    """
    if out is None:
        shape = _output_shape("swiglu_quant", gate_up, up)
        out = empty_quantized(shape, gate_up.device, scale_layout)
    codes, scales = out
    activation = (limit, alpha, up_plus_one, round_activation, round_product)
    ops.swiglu(gate_up, up, counts, codes, scales, *activation, ue8m0, amax_floor)
    return codes, scales
