"""A routed mixture of experts."""

from typing import Literal

import torch
from torch import Tensor

from onepass._checks import block_scales, require_rank, values_and_scales
from onepass._operators import operation, ops, run_op
from onepass.fp8 import Quantized

Score = Literal["sigmoid", "softmax", "sqrt_softplus"]
"""What a router makes of its logits. The softmax is over all experts."""

_PACKED_TYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_MXFP4_GROUP_BYTES = 16
_MOST_ROUTES = 32  # The operator refuses a larger k, for which nothing should be allocated first.


def _matrices(op: str, name: str, value: Tensor | Quantized) -> tuple[Tensor, Tensor | None]:
    """Checkpoints spell MXFP4 in several ways, and the operator takes it as rows of bytes."""
    codes, scales = values_and_scales(op, name, value)
    if scales is None or codes.dtype not in _PACKED_TYPES:
        return codes, block_scales(scales)
    if codes.dtype == torch.float4_e2m1fn_x2:
        codes = codes.view(torch.uint8)
    if codes.dim() == 4 and codes.stride()[2:] == (_MXFP4_GROUP_BYTES, 1):
        codes = codes.flatten(2)
    return codes, block_scales(scales)


def _result_type(x: Tensor) -> torch.dtype:
    return torch.bfloat16 if x.dtype == torch.float8_e4m3fn else x.dtype


@operation
def route(
    x: Tensor,
    weight: Tensor,
    k: int,
    *,
    score: Score = "sigmoid",
    bias: Tensor | None = None,
    normalize: bool = True,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int | None = None,
    logit_bias: Tensor | None = None,
    round_logits: bool = False,
    table: Tensor | None = None,
    token_ids: Tensor | None = None,
    token_count: Tensor | None = None,
    shared_weight: float | None = None,
    logits: Tensor | None = None,
    out: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Choose ``k`` experts for each token, and return float32 weights and int32 ids ``[T, k]``.

    The ids are distinct and in falling rank. Of equals the lower id comes first, and NaN comes
    last. An absent route has the id -1 and the weight 0.

    Args:
        x: float16 or bfloat16 ``[T, H]``. ``H`` is a multiple of 8, and the rows of both matrices
            start at multiples of 16 bytes.
        weight: ``[E, H]``, in ``x``'s type or float32, with ``E`` up to 1024.
        k: At most 32.
        score: Turns the logits ``x @ weight.T`` into the scores that rank and weight the experts.
        bias: ``[E]``, in float32 or ``x``'s type. It is added to the scores for ranking only.
        normalize: Divide a token's weights by their sum.
        scale: Multiplies the weights.
        groups: Into how many equal runs the experts fall, at most 32.
        top_groups: Choose from only this many groups: those whose two best experts have the
            largest sum. By default, from all.
        logit_bias: Like ``bias``, but added to the logits.
        round_logits: Round the logits to ``x``'s type, and both steps of ``"sqrt_softplus"``.
        table: Integers ``[V, k]``, for hash routing: the ids are ``table[token_ids]``. A token id
            or an entry that is out of range gives an absent route.
        token_ids: Integers ``[T]``, with ``table``.
        token_count: One integer on ``x``'s device. Tokens from that number on are padding, and all
            their routes are absent.
        shared_weight: Add a last route with this weight, to a shared expert that is stored as
            expert ``E``. The results are then ``[T, k + 1]``.
        logits: Where to write the logits too, as float32 ``[T, E]``.
        out: Weights and ids to write.
    """
    if out is None:
        require_rank("route", "x", x, 2)
        shape = (x.shape[0], min(max(k, 0), _MOST_ROUTES) + (shared_weight is not None))
        out = x.new_empty(shape, dtype=torch.float32), x.new_empty(shape, dtype=torch.int32)
    elif not isinstance(out, tuple | list) or len(out) != 2:
        raise ValueError(f"route: out: expected (weights, ids), got a {type(out).__name__}")
    weights, ids = out
    tables = (bias, logit_bias, table, token_ids, token_count)
    choice = (k, score, groups, top_groups, scale, shared_weight, normalize, round_logits)
    run_op(ops.route, x, weight, *tables, weights, ids, logits, *choice)
    return weights, ids


@operation
def moe(
    x: Tensor | Quantized,
    weights: Tensor,
    ids: Tensor,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    limit: float | None = None,
    expert_map: Tensor | None = None,
    token_count: Tensor | None = None,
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
        x: float16 or bfloat16 ``[T, H]``. With FP8 weights it may also be e4m3 codes and float32
            scales ``[T, H / 128]``; the result is then bfloat16, or has ``out``'s type. ``H`` and
            the width ``I`` are multiples of 64, or of 128 with FP8 weights. The rows of every
            matrix start at multiples of 16 bytes.
        weights: ``[T, k]``, in float32 or the result's type, with ``k`` up to 32.
        ids: Integers ``[T, k]``: each route's expert.
        gate_up: ``[E, 2 I, H]``, gate first, with ``E`` up to 1024. It has the result's type, or is
            a pair of codes and scales. FP8 is e4m3 with a float32, bfloat16 or e8m0 scale for each
            block of 128 x 128; then ``x`` and the SwiGLU are quantised, as in
            :func:`onepass.fp8_ffn`. MXFP4 is bytes with two codes each, and an e8m0 scale for each
            32 codes of a row.
        down: ``[E, H, I]``, in the same form.
        gate_up_bias: ``[E, 2 I]``, in float32 or the result's type. It is added before the product
            is rounded. Like the next two, it is not for FP8 weights.
        down_bias: ``[E, H]``, likewise.
        interleaved: The even rows of ``gate_up`` and its bias are the gate, and the odd ones the
            up, as in gpt-oss.
        limit: As in :func:`onepass.swiglu`.
        expert_map: Integers, from each id to one of the ``E`` experts, as under expert parallelism.
        token_count: As in :func:`route`.
        shared: Like the result: a shared expert's, which is added before the last rounding.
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
    x, x_scales = values_and_scales("moe", "x", x)
    gate_up_weight, gate_up_scales = _matrices("moe", "gate_up", gate_up)
    down_weight, down_scales = _matrices("moe", "down", down)
    if out is None:
        out = x.new_empty(x.shape, dtype=_result_type(x))
    routes = (weights, ids, expert_map, token_count)
    experts = (gate_up_weight, gate_up_scales, down_weight, down_scales)
    biases = (gate_up_bias, down_bias)
    activation = (interleaved, limit, alpha, up_plus_one, round_activation)
    fp8 = (multiply_by_inverse, ue8m0, amax_floor)
    run_op(ops.moe, x, x_scales, *routes, shared, out, scale, *experts, *biases, *activation, *fp8)
    return out


@operation
def grouped_ffn(
    x: Tensor | Quantized,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    *,
    counts: Tensor | None = None,
    ends: Tensor | None = None,
    alignment: int = 1,
    weights: Tensor | None = None,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    interleaved: bool = False,
    limit: float | None = None,
    alpha: float = 1.0,
    up_plus_one: bool = False,
    round_activation: bool = True,
    ue8m0: bool = False,
    amax_floor: float = 1e-10,
    multiply_by_inverse: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Run the experts on rows that are already grouped by expert, as DeepEP delivers them.

    The result has ``x``'s shape. Rows of no expert are left as they are in ``out``, and are zeros
    without it.

    Args:
        x: ``[E, M, H]`` with ``counts``, or ``[R, H]`` with ``ends``; otherwise as in :func:`moe`.
        gate_up: As in :func:`moe`.
        down: As in :func:`moe`.
        counts: Integers ``[E]``: how many of its ``M`` rows each expert has.
        ends: Integers ``[E]``: where each expert's rows end. They start at the end before,
            rounded up to ``alignment``.
        alignment: See ``ends``.
        weights: A factor for each row of the result, in float32 or the result's type.
        gate_up_bias: As in :func:`moe`.
        down_bias: As in :func:`moe`.
        interleaved: As in :func:`moe`.
        limit: As in :func:`moe`.
        alpha: As in :func:`moe`.
        up_plus_one: As in :func:`moe`.
        round_activation: As in :func:`moe`.
        ue8m0: As in :func:`moe`.
        amax_floor: As in :func:`moe`.
        multiply_by_inverse: As in :func:`moe`.
        out: Where to write. It may be ``x`` itself.
    """
    x, x_scales = values_and_scales("grouped_ffn", "x", x)
    gate_up_weight, gate_up_scales = _matrices("grouped_ffn", "gate_up", gate_up)
    down_weight, down_scales = _matrices("grouped_ffn", "down", down)
    if out is None:
        out = x.new_zeros(x.shape, dtype=_result_type(x))
    rows = (counts, ends, weights, out, alignment)
    experts = (gate_up_weight, gate_up_scales, down_weight, down_scales)
    biases = (gate_up_bias, down_bias)
    activation = (interleaved, limit, alpha, up_plus_one, round_activation)
    fp8 = (multiply_by_inverse, ue8m0, amax_floor)
    run_op(ops.grouped_ffn, x, x_scales, *rows, *experts, *biases, *activation, *fp8)
    return out
