"""The functions of causal-conv1d, forward only, with the keywords that serving engines add.

x is float16 or bfloat16, and is never modified. The result has its shape, with the channels
contiguous. A sequence whose slot is ``pad_slot_id`` or -1 gives zeros and touches no state.
"""

from types import EllipsisType

import torch
import torch.nn.functional as F
from torch import Tensor

from onepass._checks import require_rank
from onepass.compat._arguments import equal_offsets, refuse_options, require_shape, usable_with
from onepass.compat._convolution import MAX_WIDTH, Filter, Sequences, gather, scatter

__all__ = ["causal_conv1d_fn", "causal_conv1d_update", "causal_conv1d_varlen_states"]

_BAD_SLOT = -2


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
        seq_idx: Integers ``[B, T]``, with one run of equal values for each sequence in a row. The
            first continues ``initial_states``. A negative value is padding, and gives zeros.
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
    if seq_idx is not None:
        refuse_options(
            f"{op} with seq_idx",
            return_final_states=return_final_states,
            query_start_loc=query_start_loc,
            conv_states=conv_states,
        )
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
        served = Sequences(offsets, slots, has_initial_state)
        return taps.run_in_place(batch, conv_states, served).view_as(x)

    refuse_options(
        f"{op} without conv_states",
        cache_indices=cache_indices,
        has_initial_state=has_initial_state,
    )
    states = x.new_zeros(sequences, channels, columns)
    if initial_states is not None:
        require_shape(op, "initial_states", initial_states, *states.shape)
        states.copy_(initial_states)
    if seq_idx is not None:
        require_shape(op, "seq_idx", seq_idx, *batch.shape[:2])
        return taps.run(batch, taps.widen(states), _runs(seq_idx, columns))
    out = taps.run_in_place(batch, states, Sequences(offsets)).view_as(x)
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
        cache_seqlens: Integers ``[B]``, which make each state a ring buffer: the first new token
            goes to this column, modulo the number of columns.
        conv_state_indices: Integers ``[B]``: each sequence's slot, if not its number.
        pad_slot_id: A slot that marks padding, as every negative one does.
    """
    op = "causal_conv1d_update"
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

    sequences = Sequences(equal_offsets(new.mT), slots)
    if cache_seqlens is not None:
        require_shape(op, "cache_seqlens", cache_seqlens, len(x))
        return _update_ring(new, conv_state, taps, sequences, cache_seqlens).view_as(x)

    older = None  # What the columns before the history will hold.
    if columns > history:
        older = torch.cat([gather(conv_state, slots), new], -1)[..., -columns:-history]
    out = taps.run_in_place(new.mT, conv_state[..., -history:], sequences)
    if older is not None:
        scatter(conv_state[..., :-history], slots, older)
    return out.view_as(x)


def causal_conv1d_varlen_states(x: Tensor, cu_seqlens: Tensor, state_len: int) -> Tensor:
    """Return ``[N, C, state_len]``: the last inputs of each sequence, after zeros if it is short.

    Args:
        x: ``[T, C]``.
        cu_seqlens: Integers ``[N + 1]``: where each sequence starts in ``x``. A sequence that does
            not lie within ``x`` gives NaN.
        state_len: How many inputs to take.
    """
    op = "causal_conv1d_varlen_states"
    require_rank(op, "x", x, 2)
    require_rank(op, "cu_seqlens", cu_seqlens, 1)
    starts, ends = cu_seqlens[:-1, None], cu_seqlens[1:, None]
    rows = ends + torch.arange(-state_len, 0, device=x.device)
    source = x if len(x) else x.new_zeros(1, x.shape[1])
    states = source[rows.clamp(0, len(source) - 1)].where((rows >= starts)[..., None], 0)
    is_inside = (starts >= 0) & (starts <= ends) & (ends <= len(x))
    return states.where(is_inside[..., None], torch.nan).mT


def _filter(
    op: str, batch: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None
) -> Filter:
    """Check a filter for ``[B, T, C]``."""
    require_rank(op, "weight", weight, 2)
    channels, width = batch.shape[2], weight.shape[1]
    require_shape(op, "weight", weight, channels, width)
    if bias is not None:
        require_shape(op, "bias", bias, channels)
        bias = usable_with(batch, bias)
    if not 2 <= width <= MAX_WIDTH:
        raise NotImplementedError(f"{op}: weight: expected a width of 2 to 4, got {width}")
    if activation not in (None, "silu", "swish"):
        raise NotImplementedError(
            f"{op}: activation: expected None, 'silu' or 'swish', got {activation!r}"
        )
    return Filter(usable_with(batch, weight), bias, bool(activation))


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


def _runs(seq_idx: Tensor, history: int) -> Sequences:
    """Return a sequence for each token, which is empty unless a run of ``seq_idx`` starts there.

    The host does not learn how many runs there are. All those of a row read that row's state.
    """
    batch, tokens = seq_idx.shape
    ids = seq_idx.clamp(min=-1)
    earlier = F.pad(ids, (history, 0), value=-2).unfold(1, history, 1)[:, :tokens]
    is_same = earlier == ids[..., None]
    is_start = ~is_same[..., -1]
    runs = is_start.flatten().cumsum(0)
    offsets = torch.searchsorted(runs, F.pad(runs, (1, 0)), right=True)

    # If a value returns within the filter's reach, causal-conv1d's taps skip the tokens between.
    # The kernel cannot, so it is made to report that run.
    rows = torch.arange(batch, device=ids.device)[:, None]
    slots = rows.where(~is_same.any(-1), _BAD_SLOT).where(is_start & (ids >= 0), -1).flatten()
    is_first = (torch.arange(tokens, device=ids.device) == 0).repeat(batch)
    return Sequences(offsets, slots, is_first, destinations=torch.full_like(slots, -1))


def _update_ring(
    new: Tensor, pool: Tensor, taps: Filter, sequences: Sequences, lengths: Tensor
) -> Tensor:
    """Convolve ``[B, C, T]`` after the inputs in each ring, and write it over the oldest."""
    size, tokens = pool.shape[2], new.shape[2]
    rings = gather(pool, sequences.slots)
    first = lengths[:, None, None].long()  # Where the first new token goes.
    history = (first + torch.arange(1 - taps.width, 0, device=new.device)) % size
    out, _ = taps.run_on_copy(new.mT, rings.take_along_dim(history, 2), len(pool), sequences)

    # More tokens than columns go round the ring, so each column takes the last that reaches it.
    columns = torch.arange(size, device=new.device)
    last = tokens - 1 - (first + tokens - 1 - columns) % size
    sources = (size + last).where(last >= 0, columns)
    scatter(pool, sequences.slots, torch.cat([rings, new], 2).take_along_dim(sources, 2))
    return out
