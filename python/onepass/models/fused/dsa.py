"""DeepSeek sparse attention, as DeepSeek V3.2 and GLM-5 have it."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from onepass.models.caches.sparse import Extent, SparseLayer
from onepass.models.fused.latent import FusedLatentAttention
from onepass.models.fused.projections import project_one
from onepass.models.fused.rotation import Rotation
from onepass.models.fused.sparse import Selection, indexer_obstacle, select_rows, store_keys
from onepass.models.step import Step, step_of
from onepass.select import KEY_SIZE

_LATENT_SIZE, _ROTATED_SIZE = 512, 64  # No other rows of `sparse_attention` outgrow their values.


class FusedDsa(FusedLatentAttention):
    """Latent attention with RoPE, whose indexer has a rotated key for each token.

    Attributes:
        indexer_interleaves: The indexer pairs its channels as the attention does, not by halves.
    """

    # `from_pretrained` may keep the indexer's `weights_proj` in float32, so that one stays apart.
    merged = ("q_a_proj", "kv_a_proj_with_mqa", "indexer.wk")
    indexer_interleaves: ClassVar[bool]

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        latent, rotated, config = module.kv_lora_rank, module.qk_rope_head_dim, module.config
        if (latent, rotated) != (_LATENT_SIZE, _ROTATED_SIZE):
            return (
                f"it has {latent} latent and {rotated} rotated channels, "
                f"not {_LATENT_SIZE} and {_ROTATED_SIZE}"
            )
        return indexer_obstacle(config.index_head_dim, config.index_n_heads, pool_size=1)

    def run(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,  # noqa: ARG002
        past_key_values: Any = None,
        position_ids: Tensor | None = None,  # noqa: ARG002
        prev_topk_indices: Selection | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        rotation = step_of(kwargs).once("rotation", Rotation.interleaved, *position_embeddings)
        output, selection = self.attend(
            hidden_states, past_key_values, prev_topk_indices, kwargs, rotation
        )
        return output, None, selection

    def select(
        self,
        x: Tensor,
        q: Tensor,
        projected: list[Tensor],
        layer: SparseLayer,
        step: Step,
        extent: Extent,
        latents: Tensor,
        rotation: Any,
        /,
    ) -> Selection:
        indexer = self.indexer
        if not self.indexer_interleaves:
            rotation = rotation.half_split()
        # RoPE comes between the norm and the cache, so `select_append` cannot apply that norm.
        keys = indexer.k_norm(*projected).to(x.dtype)  # CUDA's autocast gives float32.
        keys = _rotate_first(keys[:, :, None], rotation)[:, :, 0]
        q = _rotate_first(q.unflatten(2, (-1, KEY_SIZE)), rotation)
        weights = project_one(indexer.weights_proj, x.to(indexer.weights_proj.weight.dtype))

        cache = layer.rows("keys", x, KEY_SIZE, step)
        store_keys(extent, keys, cache)
        return select_rows(extent, q, weights, cache, indexer.index_topk, latents)


def _rotate_first(x: Tensor, rotation: Rotation) -> Tensor:
    """Return ``[B, S, H, 128]`` with its first channels rotated."""
    return torch.cat([rotation.rotate(x[..., :_ROTATED_SIZE]), x[..., _ROTATED_SIZE:]], 3)
