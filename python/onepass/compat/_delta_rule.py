"""Runs FLA's calls of the delta rule. The gate's rank tells KDA from Gated DeltaNet."""

# ruff: noqa: N803, N806 (A_log is FLA's name.)

from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from onepass._checks import require_rank
from onepass.compat._arguments import (
    equal_offsets,
    pack,
    refuse_options,
    require_shape,
    usable_with,
)
from onepass.compat._heads import Heads
from onepass.delta import HEAD_SIZE, Checkpoints, DeltaLayer, delta_mixer, delta_step

Result = tuple[Tensor, Tensor | None] | tuple[Tensor, Tensor | None, Tensor]

_Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]  # q, k, v, g and beta.
_Arguments = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, DeltaLayer]  # Both ops begin with these.
_Length = TypeVar("_Length", int, Tensor)

# These change only how FLA reaches its result.
_HINTS = (
    "chunk_indices",
    "chunk_size",
    "cu_seqlens_cpu",
    "disable_recompute",
    "max_num_seqs",
    "safe_gate",
    "use_graph",
)
_MAX_STEP_TOKENS = 8
_CHUNK_SIZE = 64  # Checkpoints lie at its multiples.


def run_on_copy(
    op: str,
    inputs: _Inputs,
    *,
    recurrent: bool,
    initial_state: Tensor | None,
    output_final_state: bool,
    state_v_first: bool,
    cu_seqlens: Tensor | None,
    transpose_state_layout: bool = False,  # FLA's former name for state_v_first.
    return_intermediate_states: bool = False,
    use_graph: bool = False,
    chunk_size: int = _CHUNK_SIZE,
    **options: Any,
) -> Result:
    """Serve a function that leaves its initial state alone."""
    if return_intermediate_states and (recurrent or chunk_size != _CHUNK_SIZE):
        raise NotImplementedError(
            f"{op}: return_intermediate_states: onepass has them only for chunks of {_CHUNK_SIZE}"
        )
    heads, arguments = _translate(op, inputs, cu_seqlens, **options)
    v, v_first = inputs[2], state_v_first or transpose_state_layout
    batch, tokens = v.shape[:2]  # With cu_seqlens, the only bound on a length that the host knows.
    sequences = batch if cu_seqlens is None else len(cu_seqlens) - 1
    if initial_state is not None:
        require_shape(op, "initial_state", initial_state, sequences, *heads.state_shape(v_first))
    pool = heads.new_pool(sequences, initial_state, v_first, v.device)
    slots = torch.arange(sequences, device=v.device)

    checkpoints = None
    if recurrent and tokens == 1 and cu_seqlens is None:
        out = delta_step(*arguments, pool, slots)
    else:
        offsets = equal_offsets(v) if cu_seqlens is None else cu_seqlens
        if return_intermediate_states:
            chunks = _chunk_count(tokens, cu_seqlens, use_graph)
            pool, checkpoints = _with_chunk_states(pool, offsets, tokens, batch * chunks)
        if recurrent and 0 < tokens <= _MAX_STEP_TOKENS:
            # Only its last token has a slot, so a sequence resumes from there and stores there.
            lengths = offsets.diff().clamp(min=1)
            is_last = torch.arange(1, tokens + 1, device=v.device) == lengths[:, None]
            slots = slots[:, None].where(is_last, -1)
            out = delta_step(*arguments, pool, slots, cu_seqlens=offsets, accepted=lengths)
        else:
            warm = torch.ones_like(slots)
            out = delta_mixer(*arguments, pool, offsets, slots, warm, checkpoints=checkpoints)

    out = heads.narrow_values(out).view(v.shape)
    final = heads.narrow_states(pool[:sequences], v_first) if output_final_state else None
    if checkpoints is None:
        return out, final
    intermediate = heads.narrow_states(pool[sequences:], v_first).to(v.dtype)
    return out, final, torch.unflatten(intermediate, 0, (batch, chunks))


def run_in_pool(
    op: str,
    inputs: _Inputs,
    pool: Tensor,
    slots: Tensor,
    *,
    accepted: Tensor | None,
    cu_seqlens: Tensor | None,
    **options: Any,
) -> Tensor:
    """Serve a step that updates the caller's pool."""
    heads, arguments = _translate(op, inputs, cu_seqlens, **options)
    if not heads.fit:
        raise NotImplementedError(
            f"{op}: k and v: expected head sizes of {HEAD_SIZE}, since a pool is never copied, "
            f"got {heads.key_size} and {heads.value_size}"
        )
    v = inputs[2]
    if cu_seqlens is None and slots.dim() == 2:  # There may be more slots than tokens.
        cu_seqlens = equal_offsets(v)
    out = delta_step(*arguments, pool, slots, cu_seqlens=cu_seqlens, accepted=accepted)
    return out.view(v.shape)


def _translate(
    op: str,
    inputs: _Inputs,
    cu_seqlens: Tensor | None,
    *,
    scale: float | None,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    **others: object,
) -> tuple[Heads, _Arguments]:
    """Check the inputs, and return them packed and in the kernels' heads, with their layer."""
    refuse_options(op, **{name: others[name] for name in others if name not in _HINTS})
    _check_inputs(op, inputs, cu_seqlens)
    q, k, v, g, beta = inputs
    heads = Heads(v.shape[2], k.shape[3], v.shape[3])
    if allow_neg_eigval:
        if not use_beta_sigmoid_in_kernel:
            raise ValueError(f"{op}: allow_neg_eigval: expected use_beta_sigmoid_in_kernel with it")
        beta = 2 * beta.float().sigmoid()
    if use_gate_in_kernel:
        A_log, dt_bias = _gate_weights(op, q, g, heads, A_log, dt_bias)
    else:
        A_log = dt_bias = lower_bound = None
    layer = DeltaLayer(
        normalize_qk=use_qk_l2norm_in_kernel,
        a_log=A_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        activate_beta=use_beta_sigmoid_in_kernel and not allow_neg_eigval,
        scale=heads.key_size**-0.5 if scale is None else scale,
    )
    q, k, v = heads.widen_keys(pack(q)), heads.widen_keys(pack(k)), heads.widen_values(pack(v))
    g, beta = (heads.widen_gate(pack(usable_with(q, gate))) for gate in (g, beta))
    return heads, (q, k, v, g, beta, layer)


def _check_inputs(op: str, inputs: _Inputs, cu_seqlens: Tensor | None) -> None:
    """Check the axes that packing merges and that padding hides. The ops check all the rest."""
    q, k, v, g, beta = inputs
    for name, tensor in (("v", v), ("k", k)):
        require_rank(op, name, tensor, 4)
    batch = (v.shape[0] if cu_seqlens is None else 1, v.shape[1])
    key_size = k.shape[3]
    require_shape(op, "q", q, *batch, *k.shape[2:])
    require_shape(op, "k", k, *q.shape)
    require_shape(op, "v", v, *batch, *v.shape[2:])
    require_shape(op, "g", g, *v.shape[:3], *([key_size] if g.dim() == 4 else []))
    require_shape(op, "beta", beta, *v.shape[:3])
    if not k.shape[2] or v.shape[2] % k.shape[2]:
        raise ValueError(f"{op}: v: expected a multiple of {k.shape[2]} heads, got {v.shape[2]}")
    if not 0 < key_size <= HEAD_SIZE:
        # Each write depends on a sum over all of a key's channels, so a key cannot be split.
        raise NotImplementedError(
            f"{op}: k: expected a head size of 1 to {HEAD_SIZE}, got {key_size}"
        )


def _gate_weights(
    op: str, q: Tensor, g: Tensor, heads: Heads, A_log: Tensor | None, dt_bias: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """Return ``a_log`` and ``dt_bias`` for the kernels' heads. FLA takes them in any shape."""
    if A_log is None:
        if g.dim() == 3:  # FLA has a default only for KDA.
            raise ValueError(f"{op}: A_log: expected a tensor with use_gate_in_kernel, got None")
        A_log = g.new_zeros(heads.number, dtype=torch.float32)

    def widen(name: str, weight: Tensor, shape: torch.Size) -> Tensor:
        require_shape(op, name, weight.flatten(), shape.numel())
        return heads.widen_gate(usable_with(q, weight).reshape(1, *shape)).flatten().contiguous()

    a_log = widen("A_log", A_log, g.shape[2:3])
    return a_log, None if dt_bias is None else widen("dt_bias", dt_bias, g.shape[2:])


def _chunks(tokens: _Length) -> _Length:
    return (tokens + _CHUNK_SIZE - 1) // _CHUNK_SIZE


def _chunk_count(tokens: int, cu_seqlens: Tensor | None, use_graph: bool) -> int:
    """Return how many intermediate states FLA gives for each row of the batch."""
    if cu_seqlens is None:
        return _chunks(tokens)
    if use_graph:  # Each sequence but the first may begin one more chunk.
        return _chunks(tokens) + max(len(cu_seqlens) - 2, 0)
    return int(_chunks(cu_seqlens.diff().clamp(0, tokens)).sum())


def _with_chunk_states(
    pool: Tensor, offsets: Tensor, tokens: int, chunks: int
) -> tuple[Tensor, Checkpoints]:
    """Add a slot for the state before each chunk, and return the checkpoints that fill those.

    Every such slot starts as its sequence's initial state, which is right for a first chunk.
    """
    sequences, lengths = len(pool), offsets.diff()
    ends = _chunks(lengths).cumsum(0)
    owners = torch.searchsorted(ends, torch.arange(chunks, device=pool.device), right=True)
    initial = pool[owners.clamp(max=sequences - 1)]
    columns = torch.arange(max(_chunks(tokens), 1), device=pool.device)
    starts = _CHUNK_SIZE * columns
    slots = sequences + F.pad(ends, (1, -1))[:, None] + columns
    is_used = (starts > 0) & (starts < lengths[:, None])
    checkpoints = Checkpoints(starts.where(is_used, -1), slots.where(is_used, -1))
    return torch.cat([pool, initial]), checkpoints
