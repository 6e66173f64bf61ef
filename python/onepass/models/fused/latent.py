"""Sparse attention over one latent that all heads share, with an indexer that chooses its rows."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from onepass.attention import sparse_append, sparse_attention
from onepass.models.caches.sparse import Extent, SparseLayer
from onepass.models.fused.layers import project_normalized
from onepass.models.fused.projections import is_unobserved, project_one
from onepass.models.fused.rotation import Rotation
from onepass.models.fused.sparse import FusedSparseAttention, Selection, new_rows
from onepass.models.quantized.expansion import EXPANSION, Expansion, expansion_difference
from onepass.models.step import Step

# A token's absorbed query and result take 128 KiB, so long prompts attend in runs of this many.
_QUERY_RUN = 16384


class FusedLatentAttention(FusedSparseAttention):
    """Sparse attention in the absorbed form.

    A head's keys and values are linear in the latent. Moving those two maps onto the query and the
    output lets all heads attend to the latent itself, so it alone is cached, and read once. If the
    family has RoPE, the rotated channels follow the latent in each query and each cached row.
    """

    parts = (
        "q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa kv_a_layernorm kv_b_proj o_proj weight "
        "weight_scale_inv indexer wq_b wk k_norm bias weights_proj"
    )
    absorbed: ClassVar = {
        "kv_b_proj": EXPANSION,
        "indexer": "Indexer",
        "indexer.k_norm": (nn.LayerNorm,),
    }
    sharded = ("kv_b_proj",)

    @classmethod
    def difference(cls, module: Any) -> str | None:
        return super().difference(module) or expansion_difference(module.kv_b_proj)

    def attend(
        self,
        x: Tensor,
        cache: Any,
        selection: Selection | None,
        kwargs: Mapping[str, Any],
        rotation: Rotation | None = None,
    ) -> tuple[Tensor, Selection]:
        """Return the layer's result and its rows, which without an indexer are ``selection``."""
        step, layer, extent = self.begin(x, cache, kwargs)
        q_latent, latent, *for_indexer = self.project(x)
        latent = self._cached(latent, rotation)

        # A hook or a wrapper on either projection must see all tokens at once, as it does in stock.
        run = tokens = x.shape[1]
        if len(x) * tokens > _QUERY_RUN and all(map(is_unobserved, (self.q_b_proj, self.o_proj))):
            run = max(_QUERY_RUN // len(x), 1)
        expansion = Expansion(self.kv_b_proj, self.qk_nope_head_dim, self.v_head_dim, latent.dtype)
        queries, index_queries = self._queries(q_latent, run, expansion, rotation)

        latents = layer.rows("latents", x, latent.shape[2], step)
        pages = latents[:, :, None]
        sparse_append(latent.flatten(0, 1), pages, step.once("rows", new_rows, latents, extent))
        if self.indexer is not None:
            selection = self.select(
                x, index_queries.pop(), for_indexer, layer, step, extent, latents, rotation
            )
        elif selection is None:
            raise ValueError("prev_topk_indices: a layer with no indexer needs an earlier layer's")

        runs = (tensor.split(run, dim=1) for tensor in selection)
        results = [
            self._attend_run(pages, expansion, *run) for run in zip(queries, *runs, strict=True)
        ]
        return results[0] if len(results) == 1 else torch.cat(results, dim=1), selection

    def _cached(self, projected: Tensor, rotation: Rotation | None) -> Tensor:
        """Return the new rows of the cache."""
        if rotation is None:
            latent: Tensor = self.kv_a_layernorm(projected)
            return latent
        latent, key = projected.split_with_sizes((self.kv_lora_rank, self.qk_rope_head_dim), 2)
        return torch.cat(
            [self.kv_a_layernorm(latent), rotation.rotate(key[:, :, None])[:, :, 0]], 2
        )

    def _queries(
        self, q_latent: Tensor, run: int, expansion: Expansion, rotation: Rotation | None
    ) -> tuple[Iterable[Tensor], list[Tensor]]:
        """Return the absorbed queries of each run of tokens, and the indexer's if there is one."""
        norm, others = self.q_a_layernorm, [] if self.indexer is None else [self.indexer.wq_b]
        if run >= q_latent.shape[1]:
            products = list(project_normalized(norm, [self.q_b_proj, *others], q_latent))
            return [self._absorb(products.pop(0), expansion, rotation)], products
        q_latent = norm(q_latent)
        # A run's queries are made only when it attends, so that a long prompt never holds them all.
        queries = (
            self._absorb(
                self.q_b_proj(part), expansion, rotation and rotation.run(index * run, run)
            )
            for index, part in enumerate(q_latent.split(run, dim=1))
        )
        return queries, [layer(q_latent) for layer in others]

    def select(
        self,
        x: Tensor,
        q: Tensor,
        projected: list[Tensor],
        layer: SparseLayer,
        step: Step,
        extent: Extent,
        latents: Tensor,
        rotation: Rotation | None,
        /,
    ) -> Selection:
        """Store the indexer's new keys, and choose each token's rows of ``latents``."""
        raise NotImplementedError

    def _absorb(self, q: Tensor, expansion: Expansion, rotation: Rotation | None) -> Tensor:
        q, size = q.unflatten(2, (-1, self.qk_head_dim)), self.qk_nope_head_dim
        absorbed = expansion.absorb(q[..., :size].flatten(0, 1))
        if rotation is None:
            return absorbed
        return torch.cat([absorbed, rotation.rotate(q[..., size:]).flatten(0, 1)], 2)

    def _attend_run(
        self, pages: Tensor, expansion: Expansion, q: Tensor, rows: Tensor, counts: Tensor
    ) -> Tensor:
        out = sparse_attention(
            q, pages, rows.flatten(0, 1), lengths=counts.flatten(), scale=self.scaling
        )
        values = expansion.expand(out)
        return project_one(self.o_proj, values.flatten(1).unflatten(0, counts.shape))
