"""Products with ``kv_b_proj``, which holds each head's maps from the latent to keys and to values.

No op reads FP8 blocks down their columns, or across the borders of heads. So each product
dequantises its half anew: a copy that was kept would cost memory, and could go stale.
"""

from typing import Any

from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Linear

from onepass.fp8 import GROUP_SIZE
from onepass.models.block_scaled import BlockScaledLinear
from onepass.models.children import is_plain_linear
from onepass.models.projections import batched_product, multiply_heads
from onepass.models.quantized_linear import FusedFP8Linear
from onepass.models.wrappers import local, splits_columns

EXPANSION = (nn.Linear, FP8Linear)
"""What ``kv_b_proj`` may be."""


def expansion_difference(layer: Any) -> str | None:
    """Return why these functions would not compute what a layer of those kinds does."""
    if layer.bias is not None:
        return "its kv_b_proj is not a plain matrix"
    if isinstance(layer, FP8Linear):
        weights = local(layer.weight), local(layer.weight_scale_inv)
        difference = FusedFP8Linear.product_difference(layer, *weights)
        return difference and f"no op reads its kv_b_proj: {difference}"
    is_matrix = is_plain_linear(layer) or splits_columns(layer)
    return None if is_matrix else "its kv_b_proj is not a plain matrix"


def absorb(layer: Any, q: Tensor) -> Tensor:
    """Take queries ``[T, H, D]`` to the latent's space, through each head's first ``D`` rows."""
    # This product sums down the weight's columns, which `linear` cannot do without a copy.
    return batched_product(q, _head_rows(layer, q, slice(q.shape[2])).mT)


def expand(layer: Any, latents: Tensor, size: int) -> Tensor:
    """Take each head's latent ``[T, H, L]`` to its value, through its last ``size`` rows."""
    # `linear` may read a weight early, so it gets none that has just been made.
    product = batched_product if isinstance(layer, FP8Linear) else multiply_heads
    return product(latents, _head_rows(layer, latents, slice(-size, None)))


def _head_rows(layer: Any, x: Tensor, rows: slice) -> Tensor:
    """Return these rows of each head's weight, for a product of ``x`` ``[T, H, ...]``."""

    def select(matrix: Tensor) -> Tensor:
        return matrix.view(x.shape[1], -1, matrix.shape[1])[:, rows]

    weight = local(layer.weight)
    if not isinstance(layer, FP8Linear):
        return select(weight)
    if not isinstance(layer, BlockScaledLinear):  # The self-check has not vouched for its scales.
        raise RuntimeError("sparse_attention: its FP8 kv_b_proj is not patched; call patch again")
    scales = local(layer.weight_scale_inv).float().repeat_interleave(GROUP_SIZE, 0)[: len(weight)]
    blocks = select(weight).to(x.dtype).unflatten(2, (-1, GROUP_SIZE))
    result: Tensor = blocks.mul_(select(scales)[..., None]).flatten(2)
    return result
