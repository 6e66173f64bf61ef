"""A Gated DeltaNet layer's input projections, whose order is all that differs between models."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from onepass.engines.sglang.stage import UnservedError, require_stock

# The engine's kernel can regroup only so many value heads for each key head.
_REGROUPED_RATIOS = (1, 2, 4)


class Projected(NamedTuple):
    """A batch's raw projections, as the delta operations take them."""

    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor
    beta: Tensor
    z: Tensor


Projection = Callable[[Tensor], Projected]


def projection_of(module: Any) -> Projection:
    """Return the function that projects this layer's input."""
    if module.head_k_dim != module.head_v_dim:
        raise UnservedError("its keys and values differ in width")
    if type(module).__name__ != "Qwen3GatedDeltaNet":
        require_stock(module, "Qwen3_5GatedDeltaNet", "forward")
        return partial(_project_in_order, module)
    require_stock(module, "Qwen3GatedDeltaNet", "forward")
    if (ratio := module.num_v_heads / module.num_k_heads) not in _REGROUPED_RATIOS:
        raise UnservedError(f"expected 1, 2 or 4 value heads for each key head, got {ratio:g}")
    return partial(_project_in_groups, module)


def _project_in_order(module: Any, hidden_states: Tensor) -> Projected:
    """Qwen3.5 has all of q, then k, v and z in one projection, and beta before the gate."""
    qkvz, beta_and_gate = module._forward_input_proj(hidden_states)
    keys, values = module.attn.num_k_heads, module.attn.num_v_heads
    q, k, v, z = qkvz.unflatten(1, (-1, module.head_k_dim)).split((keys, keys, values, values), 1)
    beta, gate = beta_and_gate.chunk(2, 1)
    return Projected(q, k, v, gate, beta, z)


def _project_in_groups(module: Any, hidden_states: Tensor) -> Projected:
    """Qwen3-Next has that order within each key head's group.

    No one stride then leads from a value head to the next, so the engine's regrouping stays.
    """
    from sglang.srt.models.qwen3_next import fused_qkvzba_split_reshape_cat as regroup

    keys, values = module.attn.num_k_heads, module.attn.num_v_heads
    grouped = module._forward_input_proj(hidden_states)
    qkv, z, beta, gate = regroup(*grouped, keys, values, module.head_k_dim, module.head_v_dim)
    q, k, v = qkv.unflatten(1, (-1, module.head_k_dim)).split((keys, keys, values), 1)
    return Projected(q, k, v, gate, beta, z)
