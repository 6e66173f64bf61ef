"""Products with ``kv_b_proj``, which holds each head's maps from the latent to keys and to values.

No op reads FP8 blocks down their columns, or across the borders of heads. So each call of the
attention dequantises it anew: a copy that was kept would cost memory, and could go stale.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Linear

from onepass.models.children import is_plain_linear
from onepass.models.fused.projections import batched_product, multiply_heads
from onepass.models.quantized.linear import FusedFP8Linear
from onepass.models.wrappers import local, splits_columns
from onepass.projection import linear

EXPANSION = (nn.Linear, FP8Linear)
"""What ``kv_b_proj`` may be."""


def expansion_difference(layer: Any) -> str | None:
    """Return why :class:`Expansion` would not compute what a layer of those kinds does."""
    if layer.bias is not None:
        return "its kv_b_proj is not a plain matrix"
    if isinstance(layer, FP8Linear):
        weights = local(layer.weight), local(layer.weight_scale_inv)
        difference = FusedFP8Linear.product_difference(layer, *weights)
        return difference and f"no op reads its kv_b_proj: {difference}"
    is_matrix = is_plain_linear(layer) or splits_columns(layer)
    return None if is_matrix else "its kv_b_proj is not a plain matrix"


class Expansion:
    """The layer's matrix in 16 bits, for one call of its attention."""

    def __init__(self, layer: Any, key_size: int, value_size: int, dtype: torch.dtype) -> None:
        self._is_copy = isinstance(layer, FP8Linear)
        matrix = _dequantized(layer, dtype) if self._is_copy else local(layer.weight)
        by_head = matrix.unflatten(0, (-1, key_size + value_size))
        self._keys, self._values = by_head.split_with_sizes((key_size, value_size), 1)

    def absorb(self, q: Tensor) -> Tensor:
        """Take each head's query ``[T, H, D]`` to the latent's space."""
        # This product sums down the weight's columns, which `linear` cannot do without a copy.
        return batched_product(q, self._keys.mT)

    def expand(self, latents: Tensor) -> Tensor:
        """Take each head's latent ``[T, H, L]`` to its value."""
        # `linear` may read a weight early, so it gets none that has just been made.
        return (batched_product if self._is_copy else multiply_heads)(latents, self._values)


def _dequantized(layer: Any, dtype: torch.dtype) -> Tensor:
    """Multiply the identity by it: that is one pass, and far faster than a cast and a product."""
    if not isinstance(layer, FusedFP8Linear):  # The self-check has not vouched for its scales.
        raise RuntimeError("sparse_attention: its FP8 kv_b_proj is not patched; call patch again")
    codes, scales = local(layer.weight), local(layer.weight_scale_inv)
    identity = torch.eye(codes.shape[1], dtype=dtype, device=codes.device)
    # With a power of two as its scale, a one passes through FP8 exactly.
    return linear(identity, (codes, scales), ue8m0=True)[0].mT
