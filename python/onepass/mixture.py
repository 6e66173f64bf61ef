"""A routed mixture of experts."""

from torch import Tensor

from onepass._operators import operation, ops, run_op
from onepass.fp8 import Quantized


def _codes_and_scales(name: str, weights: Tensor | Quantized) -> tuple[Tensor, Tensor | None]:
    if isinstance(weights, Tensor):
        return weights, None
    if not isinstance(weights, tuple | list) or len(weights) != 2:
        kind = type(weights).__name__
        raise ValueError(f"moe: {name}: expected a tensor or (codes, scales), got a {kind}")
    return weights


@operation
def moe(
    x: Tensor,
    weights: Tensor,
    ids: Tensor,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    *,
    limit: float | None = None,
    expert_map: Tensor | None = None,
    shared: Tensor | None = None,
    scale: float = 1.0,
    alpha: float = 1.0,
    up_plus_one: bool = False,
    round_activation: bool = True,
    ue8m0: bool = False,
    amax_floor: float = 1e-10,
    multiply_by_inverse: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Run each token through its experts, and return the weighted sum of their results.

    A route whose id is no expert, before or after ``expert_map``, is absent: it adds nothing,
    whatever its weight. The sum is in the order of the routes, and its bits are reproducible.

    Args:
        x: float16 or bfloat16 ``[T, H]``. ``H`` and the width ``I`` are multiples of 128, and the
            rows of every matrix start at multiples of 16 bytes.
        weights: ``[T, k]``, in float32 or ``x``'s type, with ``k`` up to 32.
        ids: Integers ``[T, k]``: each route's expert.
        gate_up: ``[E, 2 I, H]``, gate first, with ``E`` up to 1024. It has ``x``'s type, or is a
            pair of e4m3 codes and a float32 scale for each block of 128 x 128. Then ``x`` and the
            SwiGLU are quantised, as in :func:`onepass.fp8_ffn`.
        down: ``[E, H, I]``, in the same form.
        limit: As in :func:`onepass.swiglu`.
        expert_map: Integers, from each id to one of the ``E`` experts, as under expert parallelism.
        shared: Like ``x``: a shared expert's result, which is added before the last rounding.
        scale: Multiplies the routes' sum.
        alpha: As in :func:`onepass.swiglu`.
        up_plus_one: As in :func:`onepass.swiglu`.
        round_activation: As in :func:`onepass.swiglu`.
        ue8m0: As in :func:`onepass.swiglu_quant`. Like the next two, it needs FP8 weights to
            matter.
        amax_floor: As in :func:`onepass.swiglu_quant`.
        multiply_by_inverse: As in :func:`onepass.swiglu_quant`.
        out: Where to write. It may be ``x`` or ``shared`` itself, but not both.
    """
    gate_up_weight, gate_up_scales = _codes_and_scales("gate_up", gate_up)
    down_weight, down_scales = _codes_and_scales("down", down)
    if out is None:
        out = x.new_empty(x.shape)
    experts = (expert_map, gate_up_weight, gate_up_scales, down_weight, down_scales)
    activation = (limit, alpha, up_plus_one, round_activation)
    fp8 = (multiply_by_inverse, ue8m0, amax_floor)
    run_op(ops.moe, x, weights, ids, *experts, shared, out, scale, *activation, *fp8)
    return out
