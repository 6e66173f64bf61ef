"""The delta rule in float64, for tensors ``[tokens, heads, width]``."""

import math

import torch
import torch.nn.functional as F

_LONG = 512


def by_tokens(q, k, v, decay, beta, state):
    """Return the outputs and the last state. ``decay`` and ``beta`` may have a width of 1."""
    outputs = []
    as_rows = (x.unsqueeze(2) for x in (q, beta * k, beta * v))
    as_columns = (x.unsqueeze(3) for x in (k, decay))
    for query, beta_k, beta_v, key, factor in zip(*as_rows, *as_columns, strict=True):
        state = state * factor
        state.baddbmm_(key, beta_v.baddbmm(beta_k, state, alpha=-1))
        outputs.append(query.bmm(state))
    return torch.stack(outputs).squeeze(2), state


def by_segments(q, k, v, decay, beta, state):
    """Return the same in about 2 sqrt(T) serial steps, exactly and for any decay.

    A segment's outputs and last state are affine in its first state. Running all segments side by
    side from the state [0 | I], on the values [v | 0], gives each one's offset and matrix.
    """
    tokens, heads, width = v.shape
    length = math.isqrt(tokens)
    segments = math.ceil(tokens / length)

    def side_by_side(x, filler=0):
        x = F.pad(x, (0, 0, 0, 0, 0, segments * length - tokens), value=filler)
        return x.unflatten(0, (segments, length)).transpose(0, 1).flatten(1, 2)

    identity = F.pad(torch.eye(width, dtype=v.dtype), (width, 0)).expand(segments * heads, -1, -1)
    qkv = map(side_by_side, (q, k, F.pad(v, (0, width))))
    outputs, maps = by_tokens(*qkv, side_by_side(decay, 1), side_by_side(beta), identity)
    first_states = []
    for offset, matrix in (segment.chunk(2, -1) for segment in maps.split(heads)):
        first_states.append(state)
        state = offset.baddbmm(matrix, state)
    offset, matrix = outputs.transpose(0, 1).chunk(2, -1)
    outputs = offset.baddbmm(matrix, torch.cat(first_states))
    return outputs.unflatten(0, (segments, heads)).transpose(1, 2).flatten(0, 1)[:tokens], state


def delta_rule(q, *others):
    """Take whichever way is quicker."""
    return (by_segments if q.is_cuda and len(q) > _LONG else by_tokens)(q, *others)
