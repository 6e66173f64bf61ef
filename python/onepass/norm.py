"""RMSNorm and the input stage of a multi-token-prediction layer.

Activations are float16 or bfloat16 ``[..., D]``, with ``D`` a multiple of 8 up to 16,384. Rows may
be strided. Weights are ``[D]``, in the activation type or float32.
"""

import math
from typing import Literal

import torch
from torch import Tensor

from onepass._checks import require_rank, row_width
from onepass._operators import operation, ops, run_op
from onepass.fp8 import Quantized, ScaleLayout, new_quantized

GateActivation = Literal["silu", "sigmoid"]

MAX_FUSED_TOKENS = 64  # ONEPASS_MTP_PROJECT_MAX_TOKENS


@operation
def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    gate_activation: GateActivation = "silu",
    unit_offset: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return ``x / sqrt(mean(x²) + eps) * weight``, computed in float32 and rounded once.

    Args:
        x: The rows to normalise.
        weight: The gain of each channel.
        eps: Added to the mean square.
        residual: Updated in place to ``x + residual``, which is then normalised in place of ``x``.
        gate: The result is multiplied by ``gate_activation(gate)`` before it is rounded.
        gate_activation: SiLU as in Qwen, or the sigmoid as in GLM.
        unit_offset: Multiply by ``1 + weight``, as Gemma and Qwen3.5 do.
        out: Where to write. It may be ``x`` itself.
    """
    if out is None:
        out = x.new_empty(x.shape)
    run_op(ops.rms_norm, x, weight, residual, gate, out, None, eps, gate_activation, unit_offset)
    return out


@operation
def rms_norm_quant(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    gate_activation: GateActivation = "silu",
    unit_offset: bool = False,
    ue8m0: bool = False,
    amax_floor: float = 1e-10,
    scale_layout: ScaleLayout = "row_major",
    out: Quantized | None = None,
) -> Quantized:
    """Return :func:`rms_norm`'s result as e4m3 codes and one scale per 128 values.

    The quantisation and its options are those of :func:`onepass.swiglu_quant`.
    """
    if out is None:
        row_width("rms_norm_quant", "x", x)
        out = new_quantized(x.shape, x.device, scale_layout)
    codes, scales = out
    options = (eps, gate_activation, unit_offset, ue8m0, amax_floor)
    run_op(ops.rms_norm, x, weight, residual, gate, codes, scales, *options)
    return codes, scales


@operation
def mtp_norm(
    embeddings: Tensor,
    hidden: Tensor,
    embedding_weight: Tensor,
    hidden_weight: Tensor,
    eps: float,
    *,
    final_weight: Tensor | None = None,
    write_back: bool = False,
    positions: Tensor | None = None,
    unit_offset: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return ``[norm(embeddings) | norm(hidden)]``, of shape ``[T, 2 D]``.

    The bits are those of separate :func:`rms_norm` calls.

    Args:
        embeddings: ``[T, D]``, the embeddings of the next tokens.
        hidden: ``[T, D]``, the target model's hidden states.
        embedding_weight: The gain for ``embeddings``.
        hidden_weight: The gain for ``hidden``.
        eps: Shared by all the norms.
        final_weight: Apply the target model's final norm to ``hidden`` first, and round.
        write_back: Also overwrite each input with its half of the result.
        positions: Integers ``[T]``. The embedding of a token at position 0 counts as zero.
        unit_offset: Multiply by ``1 + weight`` in every norm.
        out: Where to write.
    """
    if out is None:
        width = row_width("mtp_norm", "embeddings", embeddings)
        out = embeddings.new_empty((*embeddings.shape[:-1], 2 * width))
    # Two schemas, so that the compiler knows when the inputs stay as they are.
    op = ops.mtp_norm_write_back if write_back else ops.mtp_norm
    weights = (embedding_weight, hidden_weight, final_weight)
    run_op(op, embeddings, hidden, *weights, positions, out, eps, unit_offset)
    return out


@operation
def mtp_project(
    embeddings: Tensor,
    hidden: Tensor,
    embedding_weight: Tensor,
    hidden_weight: Tensor,
    weight: Tensor,
    eps: float,
    *,
    final_weight: Tensor | None = None,
    write_back: bool = False,
    positions: Tensor | None = None,
    unit_offset: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Return :func:`mtp_norm`'s result times ``weight.T``, of shape ``[T, N]``.

    Up to 64 tokens, the product starts to stream ``weight`` while the norms run. More tokens take
    :func:`mtp_norm` and PyTorch's matrix product, after the same checks.

    Args:
        embeddings: As in :func:`mtp_norm`.
        hidden: As in :func:`mtp_norm`.
        embedding_weight: As in :func:`mtp_norm`.
        hidden_weight: As in :func:`mtp_norm`.
        weight: ``eh_proj``'s ``[N, 2 D]``, in the activation type, with ``N`` a multiple of 8 and
            rows aligned to 16 bytes.
        eps: As in :func:`mtp_norm`.
        final_weight: As in :func:`mtp_norm`.
        write_back: Also overwrite each input with its norm.
        positions: As in :func:`mtp_norm`.
        unit_offset: As in :func:`mtp_norm`.
        out: Where to write, in rows aligned to 16 bytes.
    """
    leading = embeddings.shape[:-1]
    if out is None:
        require_rank("mtp_project", "weight", weight, 2)
        out = embeddings.new_empty((*leading, weight.shape[0]))
    normed = None
    if math.prod(leading) > MAX_FUSED_TOKENS:
        normed = embeddings.new_empty((*leading, 2 * embeddings.shape[-1]))
    op = ops.mtp_project_write_back if write_back else ops.mtp_project
    gains = (embedding_weight, hidden_weight, final_weight)
    run_op(op, embeddings, hidden, *gains, positions, weight, out, normed, eps, unit_offset)
    if normed is not None:
        _multiply_into(out, normed, weight)
    return out


def _multiply_into(out: Tensor, x: Tensor, weight: Tensor) -> None:
    rows, out_rows = x.flatten(0, -2), out.view(-1, out.shape[-1])
    if torch.compiler.is_compiling():  # The compiler cannot trace a strided `out=`.
        out_rows.copy_(rows @ weight.T)
    else:  # Autograd refuses `out=`, and already counts `out` as the operation's result.
        torch.mm(rows.detach(), weight.detach().T, out=out_rows.detach())
