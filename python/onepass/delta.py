"""Linear attention by the delta rule: Kimi Delta Attention and Gated DeltaNet."""

from torch import Tensor

from onepass._checks import require_rank
from onepass._native import ops

HEAD_SIZE = 128


def _empty_qkv(x: Tensor, qk_heads: int | None) -> tuple[Tensor, Tensor, Tensor]:
    require_rank("kda_prepare", "x", x, 2)
    tokens, channels = x.shape
    heads = channels // HEAD_SIZE
    if qk_heads is None:
        if channels % (3 * HEAD_SIZE):
            raise ValueError(
                f"kda_prepare: x: expected a multiple of {3 * HEAD_SIZE} channels, or qk_heads, "
                f"got {channels}"
            )
        qk_heads = heads // 3
    elif not 0 < 2 * qk_heads < heads:
        raise ValueError(
            f"kda_prepare: qk_heads: expected 1 to {(heads - 1) // 2} for {channels} channels, "
            f"got {qk_heads}"
        )
    return (
        x.new_empty((tokens, qk_heads, HEAD_SIZE)),
        x.new_empty((tokens, qk_heads, HEAD_SIZE)),
        x.new_empty((tokens, heads - 2 * qk_heads, HEAD_SIZE)),
    )


def kda_prepare(
    x: Tensor,
    weight: Tensor,
    conv_states: Tensor,
    cu_seqlens: Tensor,
    slots: Tensor,
    has_history: Tensor,
    *,
    bias: Tensor | None = None,
    dst_slots: Tensor | None = None,
    qk_heads: int | None = None,
    activation: bool = True,
    normalize: bool = True,
    out: tuple[Tensor, Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the causal convolution, SiLU and Q/K L2 norm, and return q, k and v as ``[T, H, 128]``.

    The convolution's result is rounded before the norm, so the bits are those of two passes.
    Padding (slot -1, or rows in no sequence) gives zeros and touches no state. An empty sequence
    keeps its history.

    Args:
        x: float16 or bfloat16 ``[T, C]``: all Q heads, then K, then V. Rows may be strided.
        weight: ``[C, 4]``, in ``x``'s type or float32.
        conv_states: ``[slots, C, 3]`` with any strides, oldest input first. Updated in place. Pass
            a ``[slots, 3, C]`` pool as ``pool.transpose(1, 2)``. Further columns are left alone.
        cu_seqlens: Integers ``[N + 1]``: where each sequence starts in ``x``.
        slots: Integers ``[N]``: each sequence's place in ``conv_states``.
        has_history: Booleans or integers ``[N]``. Where it is not above 0, the history is zeros.
        bias: ``[C]``, in ``x``'s type or float32.
        dst_slots: Integers ``[N]``: store the new histories here instead; -1 stores nothing.
        qk_heads: The number of Q heads, and of K heads, if there are more V heads.
        activation: Apply SiLU.
        normalize: Apply the L2 norm to q and k.
        out: q, k and v to write. Their shapes then give the head counts.
    """
    q, k, v = _empty_qkv(x, qk_heads) if out is None else out
    sequences = (cu_seqlens, slots, has_history, dst_slots)
    ops.kda_prepare(x, weight, bias, conv_states, *sequences, q, k, v, activation, normalize)
    return q, k, v
