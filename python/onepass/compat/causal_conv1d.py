"""The functions of causal-conv1d, forward only, with the keywords that serving engines add.

x is float16 or bfloat16 with a multiple of 128 channels, and is never modified. The result has its
shape, with the channels contiguous. A sequence whose slot is ``pad_slot_id`` or -1 gives zeros and
touches no state.
"""

from types import EllipsisType
from typing import NamedTuple

import torch
from torch import Tensor

from onepass._checks import require_rank
from onepass.compat._arguments import (
    equal_offsets,
    pack,
    refuse_gradients,
    refuse_options,
    require_shape,
)
from onepass.delta import HEAD_SIZE, kda_prepare

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]

_HISTORY = 3  # The columns of state that kda_prepare's four taps need.


class _Filter(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    silu: bool


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | EllipsisType | None = ...,
    *,
    query_start_loc: Tensor | None = None,
    cache_indices: Tensor | None = None,
    has_initial_state: Tensor | None = None,
    conv_states: Tensor | None = None,
    pad_slot_id: int = -1,
) -> Tensor | tuple[Tensor, Tensor]:
    """Convolve whole sequences. The keyword-only arguments make up the engines' serving form.

    Args:
        x: ``[B, C, T]``, or ``[C, T]`` with ``query_start_loc``.
        weight: ``[C, width]``, with a width of 2 to 4.
        bias: ``[C]``.
        seq_idx: Not supported; pass ``query_start_loc``.
        initial_states: ``[B, C, width - 1]``: the inputs before ``x``. Not modified.
        return_final_states: Also return the last ``width - 1`` inputs.
        final_states_out: Where to write those.
        activation: None, "silu" or "swish". Each form keeps its own default: "silu" with
            ``query_start_loc`` or ``conv_states``, and None otherwise.
        query_start_loc: Integers ``[N + 1]``: where each sequence starts in ``x``.
        cache_indices: Integers ``[N]``: each sequence's slot in ``conv_states``, if not its number.
        has_initial_state: Booleans ``[N]``: whether to read each slot. By default none is read.
        conv_states: ``[slots, C, width - 1]``, updated in place.
        pad_slot_id: The slot that marks padding.
    """
    op = "causal_conv1d_fn"
    refuse_options(op, seq_idx=seq_idx)
    refuse_gradients(op, x, weight, bias, initial_states, conv_states)
    require_rank(op, "x", x, 3 if query_start_loc is None else 2)
    if isinstance(activation, EllipsisType):
        activation = None if query_start_loc is None and conv_states is None else "silu"
    batch = (x if query_start_loc is None else x[None]).mT
    taps = _filter(op, batch, weight, bias, activation)
    offsets = equal_offsets(batch) if query_start_loc is None else query_start_loc
    sequences, channels, columns = len(offsets) - 1, len(weight), weight.shape[1] - 1

    if conv_states is not None:
        refuse_options(
            f"{op} with conv_states",
            initial_states=initial_states,
            return_final_states=return_final_states,
        )
        # Packages disagree on which end of a wider pool holds the history.
        require_shape(op, "conv_states", conv_states, len(conv_states), channels, columns)
        slots = _slots(op, conv_states, sequences, "cache_indices", cache_indices, pad_slot_id)
        if has_initial_state is None:
            has_initial_state = x.new_zeros(sequences, dtype=torch.bool)
        return _convolve(batch, taps, conv_states, offsets, slots, has_initial_state).view_as(x)

    refuse_options(
        f"{op} without conv_states",
        cache_indices=cache_indices,
        has_initial_state=has_initial_state,
    )
    states = x.new_zeros(sequences, channels, columns)
    if initial_states is not None:
        require_shape(op, "initial_states", initial_states, *states.shape)
        states.copy_(initial_states)
    out = _convolve(batch, taps, states, offsets).view_as(x)
    if not return_final_states:
        return out
    if final_states_out is None:
        return out, states
    require_shape(op, "final_states_out", final_states_out, *states.shape)
    return out, final_states_out.copy_(states)


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    pad_slot_id: int = -1,
) -> Tensor:
    """Convolve the next tokens of each sequence, and shift them into its state.

    Args:
        x: ``[B, C]`` or ``[B, C, T]``.
        conv_state: ``[slots, C, width - 1 or more]``, newest input last. Updated in place.
        weight: ``[C, width]``, with a width of 2 to 4.
        bias: ``[C]``.
        activation: None, "silu" or "swish".
        cache_seqlens: Not supported: it would make the state a ring buffer.
        conv_state_indices: Integers ``[B]``: each sequence's slot, if not its number.
        pad_slot_id: A slot that marks padding, as every negative one does.
    """
    op = "causal_conv1d_update"
    refuse_options(op, cache_seqlens=cache_seqlens)
    refuse_gradients(op, x, conv_state, weight, bias)
    new = x[..., None] if x.dim() == 2 else x
    require_rank(op, "x", new, 3)
    require_rank(op, "conv_state", conv_state, 3)
    taps = _filter(op, new.mT, weight, bias, activation)
    history = weight.shape[1] - 1
    columns = max(conv_state.shape[2], history)
    require_shape(op, "conv_state", conv_state, len(conv_state), len(weight), columns)
    slots = _slots(op, conv_state, len(x), "conv_state_indices", conv_state_indices, pad_slot_id)
    if slots is not None:
        slots = slots.clamp(min=-1)

    older = None  # What the columns before the history will hold.
    if columns > history:
        older = torch.cat([_gather(conv_state, slots), new], -1)[..., -columns:-history]
    out = _convolve(new.mT, taps, conv_state[..., -history:], equal_offsets(new.mT), slots)
    if older is not None:
        _scatter(conv_state[..., :-history], slots, older)
    return out.view_as(x)


def _filter(
    op: str, batch: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> _Filter:
    """Check a filter for ``[B, T, C]``."""
    require_rank(op, "weight", weight, 2)
    channels, width = batch.shape[2], weight.shape[1]
    require_shape(op, "weight", weight, channels, width)
    if channels % HEAD_SIZE:
        raise NotImplementedError(
            f"{op}: x: expected a multiple of {HEAD_SIZE} channels, got {channels}"
        )
    if not 2 <= width <= _HISTORY + 1:
        raise NotImplementedError(f"{op}: weight: expected a width of 2 to 4, got {width}")
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(
            f"{op}: activation: expected None, 'silu' or 'swish', got {activation!r}"
        )
    return _Filter(
        weight.contiguous(), None if bias is None else bias.contiguous(), bool(activation)
    )


def _slots(
    op: str, pool: Tensor, count: int, name: str, indices: Tensor | None, pad: int
) -> Tensor | None:
    """Return each sequence's slot, with -1 for padding; or None if its slot is its number."""
    if indices is not None:
        require_shape(op, name, indices, count)
        return indices if pad == -1 else indices.where(indices != pad, -1)
    if len(pool) != count:
        raise ValueError(f"{op}: expected {count} states, or {name}, got {len(pool)}")
    return None


def _convolve(
    batch: Tensor,
    taps: _Filter,
    pool: Tensor,
    offsets: Tensor,
    slots: Tensor | None = None,
    has_history: Tensor | None = None,
) -> Tensor:
    """Convolve ``[B, T, C]`` into ``[B, C, T]``, and update a pool of ``width - 1`` columns."""
    run = _run_four_taps if pool.shape[2] == _HISTORY else _run_fewer_taps
    return run(pack(batch), taps, pool, offsets, slots, has_history).view(batch.shape).mT


def _run_four_taps(
    x: Tensor,
    taps: _Filter,
    pool: Tensor,
    offsets: Tensor,
    slots: Tensor | None,
    has_history: Tensor | None,
) -> Tensor:
    if slots is None:
        slots = torch.arange(len(pool), device=pool.device)
    out = x.new_empty((len(x), x.shape[1] // HEAD_SIZE, HEAD_SIZE))
    no_heads = x.new_empty((len(x), 0, HEAD_SIZE))  # Every channel is a V channel.
    kda_prepare(
        x,
        taps.weight,
        pool,
        offsets,
        slots,
        torch.ones_like(slots) if has_history is None else has_history,
        bias=taps.bias,
        activate=taps.silu,
        normalize_qk=False,
        out=(no_heads, no_heads, out),
    )
    return out.flatten(1)


def _run_fewer_taps(
    x: Tensor,
    taps: _Filter,
    pool: Tensor,
    offsets: Tensor,
    slots: Tensor | None,
    has_history: Tensor | None,
) -> Tensor:
    """Run four taps over every input twice, so that they span only the filter's own inputs.

    Padding the filter with zeros would not do: zero times an older NaN or infinity is NaN. Of the
    inputs ``a b c``, the taps see ``a b b c`` at the first ``c``, and ``b b c c`` at the second.
    """
    columns = pool.shape[2]
    weight = taps.weight.float()
    shared = weight.repeat_interleave(2, 1) / 2  # Two taps on one input share its weight.
    if columns == 2:
        shared = torch.cat([weight[:, :1], shared[:, 2:4], weight[:, 2:]], 1)

    # The copy has all of the pool's slots, so that kda_prepare checks the caller's own. Only those
    # in use are filled.
    copy = pool.new_empty((*pool.shape[:2], _HISTORY))
    repeated = _gather(pool, slots).repeat_interleave(_HISTORY + 1 - columns, 2)
    _scatter(copy, slots, repeated[..., -_HISTORY:])
    twice = x.repeat_interleave(2, 0)
    taps = _Filter(shared, taps.bias, taps.silu)
    out = _run_four_taps(twice, taps, copy, 2 * offsets.long(), slots, has_history)
    _scatter(pool, slots, _gather(copy, slots)[..., ::2][..., -columns:])
    return out[2 - columns :: 2].contiguous()


def _gather(pool: Tensor, slots: Tensor | None) -> Tensor:
    """Return each sequence's state. That of padding is arbitrary."""
    return pool if slots is None else pool[slots.clamp(0, len(pool) - 1)]


def _scatter(pool: Tensor, slots: Tensor | None, states: Tensor) -> None:
    """Store each sequence's state, but for padding, without the host learning which that is."""
    if slots is None:
        pool.copy_(states)
    elif len(slots):
        # Padding repeats a real sequence's store. If there is none, one slot gets its own contents.
        real = (slots >= 0) & (slots < len(pool))
        source = torch.arange(len(slots), device=pool.device).where(real, real.int().argmax())
        states = states.where(real[:, None, None], _gather(pool, slots))
        pool[slots.clamp(0, len(pool) - 1)[source]] = states[source]
