"""GLM-5.3 Flash: KDA layers, sparse attention over a shared latent, and hyper-connections."""

from typing import Any

from torch import Tensor
from transformers.models.glm5_next import modeling_glm5_next as stock

from onepass.models.adapter import Adapter
from onepass.models.caches.sparse import Extent, SparseLayer
from onepass.models.fused.delta import FusedKda
from onepass.models.fused.experts import FusedExperts
from onepass.models.fused.hyper import FusedHyperLayer
from onepass.models.fused.latent import FusedLatentAttention
from onepass.models.fused.layers import FusedGatedRMSNorm, FusedMLP, FusedRMSNorm
from onepass.models.fused.projections import multiply
from onepass.models.fused.routers import FusedSigmoidRouter
from onepass.models.fused.sparse import (
    Selection,
    indexer_obstacle,
    row_obstacle,
    select_rows,
    store_keys,
)
from onepass.models.step import Step
from onepass.select import KEY_SIZE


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


class FusedGlmAttention(FusedLatentAttention, stock.Glm5NextTextAttention):
    """Latent attention with no RoPE, whose indexer has a key for each pool of tokens."""

    parts = f"{FusedLatentAttention.parts} index_kpool_compress_ape index_kpool_compress_gate"
    merged = ("q_a_proj", "kv_a_proj_with_mqa", "indexer.wk", "indexer.weights_proj")

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        config = module.config
        return row_obstacle(module.kv_lora_rank) or indexer_obstacle(
            config.index_head_dim, config.index_n_heads, config.index_kpool
        )

    def run(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,  # noqa: ARG002
        past_key_values: Any = None,
        prev_topk_indices: Selection | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None, Selection | None]:
        output, selection = self.attend(hidden_states, past_key_values, prev_topk_indices, kwargs)
        return output, None, selection if self.next_skip_topk else None

    def select(
        self,
        x: Tensor,
        q: Tensor,
        projected: list[Tensor],
        layer: SparseLayer,
        step: Step,
        extent: Extent,
        latents: Tensor,
        _rotation: Any,
        /,
    ) -> Selection:
        indexer, (keys, weights) = self.indexer, projected
        pool_size = indexer.index_kpool
        pools = layer.rows("pools", x, KEY_SIZE, step, every=pool_size)
        kept = pool_size - 1
        store_keys(
            *(extent, keys, pools),
            norm_weight=indexer.k_norm.weight,
            norm_bias=indexer.k_norm.bias,
            norm_eps=indexer.k_norm.eps,
            pool_size=pool_size,
            gates=multiply(x, indexer.index_kpool_compress_gate),
            position_bias=indexer.index_kpool_compress_ape,
            recent=layer.ring("recent", x, extent, kept, 2, KEY_SIZE) if kept else None,
        )
        q = q.unflatten(-1, (-1, KEY_SIZE))
        return select_rows(
            *(extent, q, weights, pools, indexer.index_topk // pool_size, latents),
            pool_size=pool_size,
            listing="tokens_and_tail" if indexer.index_kpool_always_select_tail else "tokens",
        )


ADAPTER = Adapter(
    backbone=stock.Glm5NextTextModel,
    fused=(
        *(FusedGlmRMSNorm, FusedGlmGatedRMSNorm, FusedGlmMLP),
        *(FusedGlmRouter, FusedGlmExperts),
        *(FusedGlmLinearAttention, FusedGlmAttention, FusedGlmDecoderLayer),
    ),
    unfused={
        stock.Glm5NextVisionModel: "only the language model is patched",
    },
)
