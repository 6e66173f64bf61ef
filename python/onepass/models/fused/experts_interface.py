"""Our entry in transformers' ``ExpertsInterface``, for the experts of any family.

The user has asked for ``moe`` by name, so where a patched module would run the stock code, this
raises an error.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from onepass._native import UnsupportedError
from onepass.models.fused.biased_experts import FusedBiasedExperts
from onepass.models.fused.experts import NAME, FusedExperts
from onepass.models.fused.gates import gate_options
from onepass.models.fused.projections import align
from onepass.models.layout import unknown_parts
from onepass.models.quantized.experts import FusedQuantizedExperts


def register() -> None:
    """Add the entry to the interface for 16-bit experts, and to that for quantised ones."""
    FusedExperts.registry.register(NAME, _plain_forward)
    FusedQuantizedExperts.registry.register(NAME, _quantized_forward)


def _plain_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    fused = FusedBiasedExperts if getattr(module, "has_bias", False) else FusedExperts
    return _forward(fused, module, hidden_states, top_k_index, top_k_weights)


def _quantized_forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    return _forward(FusedQuantizedExperts, module, hidden_states, top_k_index, top_k_weights)


def _forward(
    fused: type[FusedExperts], module: Any, x: Tensor, ids: Tensor, weights: Tensor
) -> Tensor:
    gate = _obstacle(fused, module, x, ids) or gate_options(module, fused.sizes(module)[2])
    if isinstance(gate, str):
        raise UnsupportedError(
            f"moe: experts_implementation={NAME!r} cannot run {type(module).__name__}: {gate}"
        )
    if not torch.compiler.is_compiling():
        align(module)
    return fused.compute(module, x, ids, weights, **gate)


def _obstacle(fused: type[FusedExperts], module: Any, x: Tensor, ids: Tensor) -> str | None:
    if obstacle := fused.layout_difference(module) or fused.size_obstacle(module, ids.shape[-1]):
        return obstacle
    # Some families hold SiLU as a function, and not as a module.
    if module.__dict__.get("act_fn") is not F.silu and (change := fused.changed_child(module)):
        return change
    if unknown := unknown_parts(module, fused):
        return f"it has {unknown}, which moe would pass over"
    if not fused.takes(module, x.dtype):
        return f"its input is {x.dtype}, and its weights are {module.gate_up_proj.dtype}"
    # Any class's own gate may do, quantised or not, since `gate_options` runs it.
    return FusedExperts.gate_difference(module)
