"""GLM-5.3 Flash: KDA layers, sparse attention over a shared latent, and hyper-connections."""

from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.glm5_next import modeling_glm5_next as stock

from onepass.attention import sparse_append, sparse_attention
from onepass.models.adapter import Adapter
from onepass.models.children import is_plain_linear
from onepass.models.delta import FusedKda
from onepass.models.experts import FusedExperts
from onepass.models.hyper import FusedHyperLayer
from onepass.models.layers import FusedGatedRMSNorm, FusedMLP, FusedRMSNorm, project_normalized
from onepass.models.projections import has_few_tokens, multiply, multiply_heads, project_one
from onepass.models.quantized_experts import FusedQuantizedExperts
from onepass.models.routers import FusedSigmoidRouter
from onepass.models.sparse import FusedSparseAttention, indexer_obstacle, page_starts, row_obstacle
from onepass.models.sparse_cache import Extent, SparseLayer
from onepass.models.step import Step
from onepass.select import KEY_SIZE, select_append, select_keys

# A token's absorbed query and result take 128 KiB, so long prompts attend in runs of this many.
_QUERY_RUN = 16384


class FusedGlmRMSNorm(FusedRMSNorm, stock.Glm5NextTextRMSNorm): ...


class FusedGlmGatedRMSNorm(FusedGatedRMSNorm, stock.Glm5NextTextRMSNormGated): ...


class FusedGlmMLP(FusedMLP, stock.Glm5NextTextMLP): ...


class FusedGlmRouter(FusedSigmoidRouter, stock.Glm5NextTextTopkRouter): ...


class FusedGlmExperts(FusedExperts, stock.Glm5NextTextExperts): ...


class FusedGlmLinearAttention(FusedKda, stock.Glm5NextTextLinearAttention): ...


class FusedGlmDecoderLayer(FusedHyperLayer, stock.Glm5NextTextDecoderLayer):
    def run(self, hidden_states: Tensor, carry: Any, step: Step, kwargs: dict[str, Any]) -> Any:
        streams, others = self.run_sublayers(hidden_states, carry, step, self.mlp, kwargs)
        return streams, others[-1] if others else None


class Selection(NamedTuple):
    """Each token's rows of the latent cache ``[B, S, W]``, and how many they are ``[B, S]``."""

    rows: Tensor
    counts: Tensor


class FusedGlmAttention(FusedSparseAttention, stock.Glm5NextTextAttention):
    """Sparse attention in the absorbed form.

    A head's keys and values are linear in the latent. Moving those two maps onto the query and the
    output lets all heads attend to the latent itself, so it alone is cached, and read once.
    """

    parts = (
        "q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa kv_a_layernorm kv_b_proj o_proj weight "
        "indexer wq_b wk k_norm bias weights_proj "
        "index_kpool_compress_ape index_kpool_compress_gate"
    )
    absorbed: ClassVar = {
        "kv_b_proj": (nn.Linear,),
        "indexer": "Indexer",
        "indexer.k_norm": (nn.LayerNorm,),
    }
    merged = ("q_a_proj", "kv_a_proj_with_mqa", "indexer.wk", "indexer.weights_proj")

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        config = module.config
        return row_obstacle(module.kv_lora_rank) or indexer_obstacle(
            config.index_head_dim, config.index_n_heads, config.index_kpool
        )

    @classmethod
    def difference(cls, module: Any) -> str | None:
        if difference := super().difference(module):
            return difference
        is_matrix = is_plain_linear(module.kv_b_proj) and module.kv_b_proj.bias is None
        return None if is_matrix else "its kv_b_proj is not a plain matrix"

    def run(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,  # noqa: ARG002
        past_key_values: Any = None,
        prev_topk_indices: Selection | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Selection | None]:
        x = hidden_states
        step, layer, extent = self.begin(x, past_key_values, kwargs)
        q_latent, latent, *for_indexer = self.project(x)
        latent = self.kv_a_layernorm(latent)
        self.require_inference(latent, self.kv_b_proj.weight)

        # A hook or a wrapper on either projection must see all tokens at once, as it does in stock.
        run = tokens = x.shape[1]
        if len(x) * tokens > _QUERY_RUN and all(map(is_plain_linear, (self.q_b_proj, self.o_proj))):
            run = max(_QUERY_RUN // len(x), 1)
        queries, index_queries = self._queries(q_latent, run)

        latents = layer.rows("latents", x, self.kv_lora_rank, step)
        new_rows, first_rows = step.once("rows", _rows, latents, extent)
        pages = latents[:, :, None]
        sparse_append(latent.flatten(0, 1), pages, new_rows)
        if self.indexer is not None:
            selection = self._select(
                x, index_queries.pop(), for_indexer, layer, step, extent, first_rows
            )
        elif prev_topk_indices is not None:
            selection = prev_topk_indices
        else:
            raise ValueError("prev_topk_indices: a layer with no indexer needs an earlier layer's")

        runs = (tensor.split(run, dim=1) for tensor in selection)
        results = [self._attend(pages, *run) for run in zip(queries, *runs, strict=True)]
        output = results[0] if len(results) == 1 else torch.cat(results, dim=1)
        return output, None, selection if self.next_skip_topk else None

    def _queries(self, q_latent: Tensor, run: int) -> tuple[Iterable[Tensor], list[Tensor]]:
        """Return the absorbed queries of each run of tokens, and the indexer's if there is one."""
        norm, others = self.q_a_layernorm, [] if self.indexer is None else [self.indexer.wq_b]
        if has_few_tokens(q_latent):
            q, *for_indexer = project_normalized(norm, [self.q_b_proj, *others], q_latent)
            return [self._absorb(q)], for_indexer
        q_latent = norm(q_latent)
        self.require_inference(q_latent)
        # A run's queries are made only when it attends, so that a long prompt never holds them all.
        queries = (self._absorb(self.q_b_proj(part)) for part in q_latent.split(run, dim=1))
        return queries, [layer(q_latent) for layer in others]

    def _select(
        self,
        x: Tensor,
        q: Tensor,
        projected: list[Tensor],
        layer: SparseLayer,
        step: Step,
        extent: Extent,
        first_rows: Tensor,
    ) -> Selection:
        """Store the indexer's new keys, and choose each token's rows."""
        indexer, (keys, weights) = self.indexer, projected
        pool_size = indexer.index_kpool
        pools = layer.rows("pools", x, KEY_SIZE, step, every=pool_size)
        select_append(
            *(keys, pools, extent.lengths),
            norm_weight=indexer.k_norm.weight,
            norm_bias=indexer.k_norm.bias,
            norm_eps=indexer.k_norm.eps,
            pool_size=pool_size,
            gates=multiply(x, indexer.index_kpool_compress_gate),
            position_bias=indexer.index_kpool_compress_ape,
            recent=layer.fixed("recent", x, pool_size - 1, 2, KEY_SIZE) if pool_size > 1 else None,
        )
        q = q.unflatten(-1, (-1, KEY_SIZE))
        counts = x.new_empty(x.shape[:2], dtype=torch.int32)
        rows = select_keys(
            *(q, weights, pools, extent.lengths, indexer.index_topk // pool_size),
            pool_size=pool_size,
            listing="tokens_and_tail" if indexer.index_kpool_always_select_tail else "tokens",
            row_offsets=first_rows,
            counts=counts,
        )
        return Selection(rows, counts)

    def _expansions(self) -> tuple[Tensor, ...]:
        """Return each head's weights from the latent to its keys, and to its values."""
        expansion: Tensor = self.kv_b_proj.weight.unflatten(0, (self.num_heads, -1))
        return expansion.split_with_sizes((self.qk_nope_head_dim, self.v_head_dim), 1)

    def _absorb(self, q: Tensor) -> Tensor:
        # This product sums down the weight's columns, which `linear` cannot do without a copy.
        q = multiply_heads(
            q.flatten(0, 1).unflatten(1, (self.num_heads, -1)), self._expansions()[0].mT
        )
        self.require_inference(q)
        return q

    def _attend(self, pages: Tensor, q: Tensor, rows: Tensor, counts: Tensor) -> Tensor:
        out = sparse_attention(
            q, pages, rows.flatten(0, 1), lengths=counts.flatten(), scale=self.scaling
        )
        values = multiply_heads(out, self._expansions()[1])
        return project_one(self.o_proj, values.flatten(1).unflatten(0, counts.shape))


def _rows(latents: Tensor, extent: Extent) -> tuple[Tensor, Tensor]:
    """Return the cache's row for each new token, and that of each request's position 0."""
    starts = page_starts(latents)
    return (starts[:, None] + extent.slots).flatten(), starts + extent.first_slots


ADAPTER = Adapter(
    backbone=stock.Glm5NextTextModel,
    fused=(
        *(FusedGlmRMSNorm, FusedGlmGatedRMSNorm, FusedGlmMLP),
        *(FusedGlmRouter, FusedGlmExperts, FusedQuantizedExperts),
        *(FusedGlmLinearAttention, FusedGlmAttention, FusedGlmDecoderLayer),
    ),
    unfused={
        stock.Glm5NextVisionModel: "only the language model is patched",
    },
)
