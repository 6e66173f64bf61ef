"""Linear attention by the delta rule: Kimi Delta Attention and Gated DeltaNet."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from onepass._checks import require_rank
from onepass._operators import operation, ops, run_op
from onepass.norm import GateActivation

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


@operation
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
    activate: bool = True,
    normalize_qk: bool = True,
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
            It has ``x``'s type, or is float32 and rounded to that type as it is read.
        cu_seqlens: Integers ``[N + 1]``: where each sequence starts in ``x``.
        slots: Integers ``[N]``: each sequence's place in ``conv_states``.
        has_history: Booleans or integers ``[N]``. Where it is not above 0, the history is zeros.
        bias: ``[C]``, in ``x``'s type or float32.
        dst_slots: Integers ``[N]``: store the new histories here instead; -1 stores nothing.
        qk_heads: The number of Q heads, and of K heads, if there are more V heads.
        activate: Apply SiLU.
        normalize_qk: Apply the L2 norm to q and k.
        out: q, k and v to write. Their shapes then give the head counts.
    """
    q, k, v = _empty_qkv(x, qk_heads) if out is None else out
    sequences = (cu_seqlens, slots, has_history, dst_slots)
    run_op(
        ops.kda_prepare, x, weight, bias, conv_states, *sequences, q, k, v, activate, normalize_qk
    )
    return q, k, v


@dataclass(frozen=True, kw_only=True, eq=False)
class DeltaLayer:
    """The weights and options of a layer. A stage whose weights are absent is skipped.

    Weights are contiguous, in the activation type or float32.

    Attributes:
        conv_weight: ``[C, 4]``: the causal convolution, with SiLU, over all of q, then k, then v.
        conv_bias: ``[C]``.
        normalize_qk: Apply the L2 norm to q and k.
        a_log: ``[Hv]``. With ``u = gate + dt_bias`` and ``A = exp(a_log)``, the log decay is
            ``-A * softplus(u)``. Without it, ``gate`` is the log decay, which is at most 0.
        dt_bias: ``[Hv * 128]``, or ``[Hv]`` for a scalar gate.
        lower_bound: Make the log decay ``lower_bound * sigmoid(A * u)`` instead; -5 in GLM.
        activate_beta: Apply the sigmoid to ``beta``.
        scale: Multiplies q.
        norm_weight: ``[128]``: the RMSNorm of each head's output.
        norm_eps: That norm's epsilon.
        gate_activation: Applied to ``z``, which multiplies that norm's result.
    """

    conv_weight: Tensor | None = None
    conv_bias: Tensor | None = None
    normalize_qk: bool = True
    a_log: Tensor | None = None
    dt_bias: Tensor | None = None
    lower_bound: float | None = None
    activate_beta: bool = True
    scale: float = HEAD_SIZE**-0.5
    norm_weight: Tensor | None = None
    norm_eps: float = 1e-5
    gate_activation: GateActivation = "silu"


class Projected(NamedTuple):
    """A layer's raw projections, as the adapters hand them to these operations."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor
    beta: Tensor
    z: Tensor


class Checkpoints(NamedTuple):
    """Where :func:`delta_mixer` also stores the state and history, for prefix caching.

    Attributes:
        tokens: Integers ``[N, M]``: after how many of each sequence's tokens in this call. That is
            a multiple of 64 within the sequence, or -1 or 0 for an unused entry.
        slots: Integers ``[N, M]``: the slot for each entry.
        conv_slots: Integers ``[N, M]``, required if the convolution's pool has its own slots.
    """

    tokens: Tensor
    slots: Tensor
    conv_slots: Tensor | None = None


@dataclass(frozen=True, kw_only=True, eq=False)
class MaskedCheckpoints:
    """Checkpoints in tables whose unused entries may hold anything, as SGLang keeps them.

    :func:`delta_mixer` takes ``tokens`` or ``history_rows``. :func:`delta_step` takes neither, and
    ``M = 1``: its checkpoint follows the request's token.

    Attributes:
        slots: Integers ``[N, M]``: the slot for each entry; -1 stores nothing.
        mask: Booleans or integers ``[N, M]``. An entry is unused where this is not above 0.
        tokens: As in :class:`Checkpoints`.
        history_rows: Integers ``[N, M]``, with ``mask``: the row of ``q`` at which each entry's
            history starts. The checkpoint follows that row and two more.
        conv_slots: As in :class:`Checkpoints`.
    """

    slots: Tensor
    mask: Tensor | None = None
    tokens: Tensor | None = None
    history_rows: Tensor | None = None
    conv_slots: Tensor | None = None


class Drafts(NamedTuple):
    """Where :func:`delta_step` stores the state and history after each token, instead of the pools.

    Attributes:
        states: ``[rows, M, Hv, 128 keys, 128 values]``, with the pool's type and its order of keys
            and values. Pass a tensor that has values before keys as ``tensor.transpose(3, 4)``.
        rows: Integers ``[N]``: each request's row; -1 stores nothing.
        conv_states: ``[rows, M, C, 3]``, with its pool's type and any strides, which may be those
            of a window that slides over ``M + 2`` columns. Required with a convolution.
    """

    states: Tensor
    rows: Tensor
    conv_states: Tensor | None = None


def _layer_arguments(layer: DeltaLayer) -> tuple[object, ...]:
    weights = (layer.conv_weight, layer.conv_bias, layer.a_log, layer.dt_bias, layer.norm_weight)
    numbers = (layer.scale, layer.lower_bound, layer.norm_eps)
    return (*weights, *numbers, layer.gate_activation, layer.normalize_qk, layer.activate_beta)


def _checkpoint_tables(given: Checkpoints | MaskedCheckpoints | None) -> tuple[Tensor | None, ...]:
    tables: tuple[Tensor | None, ...]
    if isinstance(given, MaskedCheckpoints):
        tables = (given.tokens, given.slots, given.conv_slots)
        checkpoint_mask, checkpoint_history_rows = given.mask, given.history_rows
    else:
        tables = given or (None, None, None)
        checkpoint_mask = checkpoint_history_rows = None
    checkpoint_tokens, checkpoint_slots, checkpoint_conv_slots = tables
    return (
        checkpoint_tokens,
        checkpoint_slots,
        checkpoint_conv_slots,
        checkpoint_mask,
        checkpoint_history_rows,
    )


@operation
def delta_mixer(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    layer: DeltaLayer,
    states: Tensor,
    cu_seqlens: Tensor,
    slots: Tensor,
    has_history: Tensor,
    *,
    z: Tensor | None = None,
    conv_states: Tensor | None = None,
    conv_slots: Tensor | None = None,
    checkpoints: Checkpoints | MaskedCheckpoints | None = None,
    padding_slot: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Prefill a delta layer from its raw projections, and return ``[T, Hv, 128]``.

    A sequence's bits depend neither on its batch mates nor, with float32 states, on being cut into
    calls at multiples of 64 tokens. Padding (slot -1, or rows in no sequence) gives zeros and
    touches no state. An empty sequence touches no state.

    Args:
        q: float16 or bfloat16 ``[T, Hqk, 128]``. Any input may be a slice of a projection.
        k: Like ``q``.
        v: ``[T, Hv, 128]``, with ``Hv`` a multiple of ``Hqk``.
        gate: ``[T, Hv, 128]`` for KDA or ``[T, Hv]`` for Gated DeltaNet, in ``q``'s type or
            float32.
        beta: ``[T, Hv]``, in ``q``'s type or float32.
        layer: The weights and options.
        states: ``[slots, Hv, 128 keys, 128 values]``, updated in place. Pass a pool that has values
            before keys as ``pool.transpose(2, 3)``. It is float32, or a 16-bit type into which
            states are rounded stochastically. Beyond float16's range they become infinite.
        cu_seqlens: Integers ``[N + 1]``: where each sequence starts.
        slots: Integers ``[N]``: each sequence's place in ``states``.
        has_history: Booleans or integers ``[N]``. Where it is not above 0, neither pool is read.
        z: ``[T, Hv, 128]``: the output norm's gate.
        conv_states: As in :func:`kda_prepare`. Required with ``layer.conv_weight``.
        conv_slots: Integers ``[N]``: each sequence's place in ``conv_states``, if not ``slots``.
        checkpoints: Further places to store the state and history.
        padding_slot: A slot that counts as -1 wherever it is named, such as SGLang's and vLLM's 0.
        out: Where to write.
    """
    if out is None:
        out = v.new_empty(v.shape)
    tensors = (q, k, v, gate, beta, z, out, states, conv_states, conv_slots)
    sequences = (cu_seqlens, slots, has_history, *_checkpoint_tables(checkpoints), padding_slot)
    run_op(ops.delta_mixer, *tensors, *_layer_arguments(layer), *sequences)
    return out


def _step_checkpoints(checkpoints: MaskedCheckpoints | None) -> tuple[Tensor | None, ...]:
    tokens, checkpoint_slots, checkpoint_conv_slots, checkpoint_mask, rows = _checkpoint_tables(
        checkpoints
    )
    if tokens is not None or rows is not None:
        raise ValueError(
            "delta_step: checkpoints: expected neither tokens nor history_rows, since a step's "
            "checkpoint follows its token, got a tensor"
        )
    return checkpoint_slots, checkpoint_conv_slots, checkpoint_mask


def _for_each_head(low_rank: Tensor, v: Tensor) -> Tensor:
    """View the input that a low-rank gate's heads share as one for each."""
    is_shared = low_rank.dim() == 2 and v.dim() == 3
    return low_rank[:, None].expand(-1, v.shape[1], -1) if is_shared else low_rank


@operation
def delta_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor,
    beta: Tensor,
    layer: DeltaLayer,
    states: Tensor,
    slots: Tensor,
    *,
    z: Tensor | None = None,
    conv_states: Tensor | None = None,
    conv_slots: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    accepted: Tensor | None = None,
    drafts: Drafts | None = None,
    checkpoints: MaskedCheckpoints | None = None,
    padding_slot: int | None = None,
    gate_weight: Tensor | None = None,
    z_weight: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Decode one token a request, or verify up to 8, and return ``[T, Hv, 128]``.

    With float32 states, verifying ``n`` tokens gives the bits of ``n`` single steps. A request
    whose slot is -1 gives zeros and touches no state.

    Args:
        q: As in :func:`delta_mixer`.
        k: As in :func:`delta_mixer`.
        v: As in :func:`delta_mixer`.
        gate: As in :func:`delta_mixer`.
        beta: As in :func:`delta_mixer`.
        layer: The weights and options.
        states: As in :func:`delta_mixer`.
        slots: Integers ``[N]``, or ``[N, M]`` for up to ``M`` tokens a request: the state after
            token ``j`` goes to ``slots[r, j]``.
        z: As in :func:`delta_mixer`.
        conv_states: ``[slots, C, M + 2 or more]``. It keeps the last two inputs before this step,
            and then this step's.
        conv_slots: Integers ``[N]``: each request's place in ``conv_states``, if not its first
            slot.
        cu_seqlens: Integers ``[N + 1]``, if some request has fewer than ``M`` tokens.
        accepted: Integers ``[N]``: how many tokens of the previous step were kept, from 1, which is
            the default and right after a prefill. The step resumes from ``slots[r, accepted - 1]``.
        drafts: Store the state and history after token ``j`` to ``[drafts.rows[r], j]`` of these,
            and only read both pools. ``slots`` is then ``[N]``, the history is columns 0 to 2 of
            ``conv_states``, and ``accepted`` is refused.
        checkpoints: With one token a request, a second place for its new state and history.
        padding_slot: As in :func:`delta_mixer`.
        gate_weight: ``[Hv * 128, 128]`` in the type of ``v``: the second half of a low-rank gate.
            ``gate`` is then what the first half gave, ``[T, 128]``, and stands for its product.
        z_weight: The same for ``z``.
        out: Where to write.
    """
    if out is None:
        out = v.new_empty(v.shape)
    gate = gate if gate_weight is None else _for_each_head(gate, v)
    z = z if z is None or z_weight is None else _for_each_head(z, v)
    tensors = (q, k, v, gate, beta, z, out, states, conv_states, conv_slots)
    draft_states, draft_rows, draft_conv_states = drafts or (None, None, None)
    saves = (draft_states, draft_rows, draft_conv_states)
    op = ops.delta_step if drafts is None else ops.delta_step_drafts
    requests = (slots, cu_seqlens, accepted, *saves, padding_slot)
    options = (*_step_checkpoints(checkpoints), gate_weight, z_weight)
    run_op(op, *tensors, *_layer_arguments(layer), *requests, *options)
    return out
