"""What the delta-rule stages share in every engine: views of a layer's packed projections."""

import torch
from torch import Tensor

from onepass.delta import HEAD_SIZE, Projected
from onepass.engines.stage import UnservedError
from onepass.norm import GateActivation

# `delta_mixer` stores a checkpoint only after a multiple of so many of a sequence's tokens.
CHECKPOINT_GRID = 64

# The engines' names for an activation, and ours.
ACTIVATIONS: dict[str, GateActivation] = {"silu": "silu", "swish": "silu", "sigmoid": "sigmoid"}


def require_head_size(*sizes: int) -> None:
    """Leave the stage unless a layer's keys and values are as wide as the operations'."""
    for size in sizes:
        if size != HEAD_SIZE:
            raise UnservedError(f"expected heads of {HEAD_SIZE} channels, got {size}")


def require_activations(convolution: str, gate: str) -> None:
    """Leave the stage unless the operations have a layer's two activations."""
    if ACTIVATIONS.get(convolution) != "silu":
        raise UnservedError(f"expected a convolution with silu, got {convolution}")
    if gate not in ACTIVATIONS:
        raise UnservedError(f"expected a gate of silu or sigmoid, got {gate}")


def by_head(x: Tensor) -> Tensor:
    """View ``[T, H * 128]`` as ``[T, H, 128]``."""
    return torch.unflatten(x, 1, (-1, HEAD_SIZE))


def split_qkv(qkv: Tensor, value_heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """View a projection that has all of q, then k, then v."""
    heads = by_head(qkv)
    key_heads = (heads.shape[1] - value_heads) // 2
    q, k, v = heads.split_with_sizes((key_heads, key_heads, value_heads), 1)
    return q, k, v


def split_qkvz(qkvz: Tensor, beta: Tensor, gate: Tensor) -> Projected:
    """View Gated DeltaNet's projection, which has z after those three."""
    heads, value_heads = by_head(qkvz), beta.shape[1]
    key_heads = heads.shape[1] // 2 - value_heads
    q, k, v, z = heads.split_with_sizes((key_heads, key_heads, value_heads, value_heads), 1)
    return Projected(q, k, v, gate, beta, z)
