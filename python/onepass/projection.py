"""Linear layers: any for the few tokens of a decode step, and FP8 ones for a prompt too."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import Tensor

from onepass._checks import block_scales, row_width, values_and_scales
from onepass._operators import operation, ops, run_op
from onepass.fp8 import Quantized

MAX_LINEAR_TOKENS = 64
"""The most tokens that :func:`linear` takes with a weight that is not FP8."""

_MOST_WEIGHTS = 4
_T = TypeVar("_T")


def _one_each(
    name: str, given: Tensor | Sequence[_T] | None, count: int
) -> Sequence[Tensor | _T | None]:
    if given is None:
        return (None,) * count
    each = (given,) if isinstance(given, Tensor) else given
    if not isinstance(each, list | tuple):
        raise TypeError(f"linear: {name}: expected a tensor, a list or a tuple, got {given!r}")
    if len(each) != count:
        raise ValueError(f"linear: {name}: expected {count}, one for each weight, got {len(each)}")
    return each


def _new_result(x: Tensor, weight: Tensor, index: int) -> Tensor:
    row_width("linear", "x", x)
    if weight.dim() not in (2, 3):
        raise ValueError(
            f"linear: weights[{index}]: expected 2 or 3 axes, got shape {list(weight.shape)}"
        )
    dtype = torch.float32 if weight.dtype == torch.float32 else x.dtype
    return x.new_empty((*x.shape[:-1], weight.shape[-2]), dtype=dtype)


@operation
def linear(
    x: Tensor,
    *weights: Tensor | Quantized,
    bias: Tensor | Sequence[Tensor | None] | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    unit_offset: bool = False,
    multiply_by_inverse: bool = False,
    ue8m0: bool = False,
    amax_floor: float | None = None,
    out: Tensor | Sequence[Tensor | None] | None = None,
) -> tuple[Tensor, ...]:
    """Multiply tokens by up to four weights at once, and return each product.

    Up to 64 tokens, a token's bits depend neither on its batch nor on the call's other weights.
    With more, every weight must be FP8, and the products have :func:`fp8_ffn`'s accuracy.

    Args:
        x: float16 or bfloat16 ``[..., K]``. ``K`` is a multiple of 8, and the rows of ``x`` and of
            the weights start at multiples of 16 bytes.
        *weights: Each is ``[N, K]``, with an ``N`` of its own, and gives ``[..., N]``. It has the
            type of ``x``; or is float32, and gives float32; or is a pair of e4m3 codes and the
            float32, bfloat16 or e8m0 scales of its 128 x 128 blocks, for which ``x`` is quantised
            in groups of 128. With a leading axis ``G`` on them all, as for a weight per head, ``x``
            is ``[..., G, K]``.
        bias: ``[N]`` or ``[G, N]``, in ``x``'s type or float32. For several weights, a sequence.
        norm_weight: ``[K]``, in ``x``'s type or float32: first apply :func:`rms_norm` to ``x``.
        norm_eps: That norm's ``eps``.
        unit_offset: As in :func:`rms_norm`.
        multiply_by_inverse: As in :func:`swiglu`.
        ue8m0: Round the scales of ``x`` up to powers of two.
        amax_floor: The least that a group's largest magnitude counts as; by default 1e-10.
        out: Where to write, in ``x``'s type or float32. For several weights, a sequence.
    """
    count = len(weights)
    if not 1 <= count <= _MOST_WEIGHTS:
        raise ValueError(f"linear: weights: expected 1 to {_MOST_WEIGHTS}, got {count}")
    biases, outs = _one_each("bias", bias, count), _one_each("out", out, count)
    results: list[Tensor] = []
    projections: list[Tensor | None] = []
    for index, weight in enumerate(weights):
        values, scales = values_and_scales("linear", f"weights[{index}]", weight)
        given = outs[index]
        results.append(_new_result(x, values, index) if given is None else given)
        scales = block_scales(scales)
        projections += (values, scales, biases[index], results[index])
    norm = (norm_weight, norm_eps, unit_offset)
    run_op(ops.linear, x, *norm, multiply_by_inverse, ue8m0, amax_floor, *projections)
    return tuple(results)
