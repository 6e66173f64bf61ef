"""A sparse layer's whole step for a few tokens, from its input to its output projection.

The caches keep the engine's layouts, and any other batch stays with the engine's layer. So does a
piecewise graph, which is replayed with other tables than those of its capture.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.attention import sparse_append
from onepass.engines.mla import absorb_and_select, absorb_only
from onepass.engines.products import MOST_FUSED_TOKENS, takes
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.engines.vllm import products
from onepass.engines.vllm.glm import sparse
from onepass.engines.vllm.glm.indexer import Indexer
from onepass.engines.vllm.runner import Runner
from onepass.engines.vllm.step import step_metadata


def hooks(runner: Runner) -> list[Hook]:
    """Replace the forward pass of each sparse layer."""
    graphs = runner.config.compilation_config.cudagraph_mode
    if graphs.has_piecewise_cudagraphs() and not graphs.has_full_cudagraphs():
        raise UnservedError("the engine's graphs are all piecewise")
    layers = [SparseLayer(each, runner) for each in sparse.sparse_layers(runner)]
    for layer in layers:
        layer.require_support()
    return [Hook(each.module, "forward", each, each.serves) for each in layers]


class SparseLayer:
    """Takes the place of the forward pass of the engine's layer.

    The target's lists go straight from the indexer to the attention, as rows of the cache. A draft
    model's go through the engine's buffer, since its later steps may use them again.
    """

    def __init__(self, module: Any, runner: Runner) -> None:
        from vllm.utils.torch_utils import aux_stream

        self.module, self._attention, self._indexer = module, module.mla_attn, Indexer(module)
        self._is_draft, self._side_stream = runner.is_draft, aux_stream()
        self._compilation = runner.config.compilation_config

    def serves(self, _positions: Tensor, hidden_states: Tensor) -> bool:
        """Return whether these are few tokens, each of which has a slot or is marked as padding."""
        if not takes(hidden_states, MOST_FUSED_TOKENS) or self._may_be_piecewise():
            return False
        if (metadata := step_metadata()) is None:
            return False
        batch = metadata[self._attention.layer_name]
        return bool(len(hidden_states) == batch.num_actual_tokens == len(batch.slot_mapping))

    def __call__(self, positions: Tensor, hidden_states: Tensor) -> Tensor:
        """Return the layer's result."""
        result: Tensor = self.module.o_proj(self.attend(*self.prepare(positions, hidden_states)))[0]
        return result

    def prepare(self, positions: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Bring the caches up to date, and return the absorbed queries and each token's rows."""
        metadata: Any = step_metadata()
        batch = metadata[self._attention.layer_name]
        if self.module.skip_topk:
            (latent,) = products.bind(x, self.module.fused_qkv_a_proj)()
            q = absorb_only(
                self._side_stream,
                queries=self._queries(latent),
                append_latents=self._append(latent, batch.slot_mapping),
                absorb=self._absorb,
            )
            return q, sparse.listed_rows(self._attention, batch, len(x))[0]
        latent, keys, gates, weights = self._compress(x)()
        return absorb_and_select(
            self._side_stream,
            queries=self._queries(latent, self._indexer.module.wq_b),
            append_keys=partial(self._indexer.append, keys, gates, positions),
            append_latents=self._append(latent, batch.slot_mapping),
            absorb=self._absorb,
            select=partial(self._select, metadata, weights=weights),
        )

    def attend(self, q: Tensor, rows: Tensor) -> Tensor:
        """Return the input of the output projection."""
        (heads,) = self._expand(sparse.bind(self._attention, q, rows)())()
        return heads.flatten(1)

    def require_support(self) -> None:
        """Leave the stage unless every call can run."""
        module, attention, indexer = self.module, self._attention, self._indexer
        require_stock(module, "MultiHeadLatentAttentionWrapper", "forward")
        sparse.require_attention(attention)
        indexer.require_support()
        if module.g_proj is not None:
            raise UnservedError("expected no gate on the heads")
        if sparse.row_format(attention) == "fp8_528":
            raise UnservedError("FlashMLA needs zeros after each row, which onepass does not write")
        products.require_plain(module.fused_qkv_a_proj, module.q_b_proj, indexer.module.wq_b)

        def tokens(*shape: int) -> Tensor:
            empty: Tensor = attention.W_UV.new_empty((MOST_FUSED_TOKENS, *shape))
            return empty

        latent = tokens(module.q_lora_rank + module.kv_lora_rank)
        require_support(self._compress(tokens(module.hidden_size)))
        require_support(self._append(latent, latent.new_empty(len(latent), dtype=torch.int64)))
        require_support(self._queries(latent, indexer.module.wq_b))
        require_support(self._expand(tokens(module.num_heads, module.kv_lora_rank)))

    def _may_be_piecewise(self) -> bool:
        """Return whether this is a piecewise graph, or an eager call that may be one's warm-up.

        That warm-up must run the engine's layer, whose `torch.compile` helpers would otherwise be
        compiled during the capture. It also readies the engine's kernels that this stage calls.
        """
        from vllm.config import CUDAGraphMode
        from vllm.forward_context import get_forward_context

        is_full = get_forward_context().cudagraph_runtime_mode == CUDAGraphMode.FULL
        return not is_full and self._compilation.cudagraph_mode.has_piecewise_cudagraphs()

    def _compress(self, x: Tensor) -> partial[tuple[Tensor, ...]]:
        """Return the call that gives the latent, and the indexer's keys, gates and weights."""
        parts = self.module.fused_qkv_a_proj, *self._indexer.projections()
        weights = x.new_empty((len(x), self._indexer.module.n_head), dtype=torch.float32)
        return products.bind(x, *parts, out=(None, None, None, weights))

    def _queries(self, latent: Tensor, *others: Any) -> partial[tuple[Tensor, ...]]:
        module, norm = self.module, self.module.q_a_layernorm
        options = {"norm_weight": norm.weight, "norm_eps": norm.variance_epsilon}
        return products.bind(latent[:, : module.q_lora_rank], module.q_b_proj, *others, **options)

    def _append(self, latent: Tensor, rows: Tensor) -> partial[None]:
        norm = self.module.kv_a_layernorm
        return partial(
            sparse_append,
            latent[:, self.module.q_lora_rank :],
            sparse.latent_cache(self._attention),
            rows,
            row_format=sparse.row_format(self._attention),
            norm_weight=norm.weight,
            norm_eps=norm.variance_epsilon,
        )

    def _select(self, metadata: dict[str, Any], q: Tensor, weights: Tensor) -> Tensor:
        batch = metadata[self._attention.layer_name]
        if self._is_draft:
            self._indexer.list_in_buffer(metadata, q, weights)
            return sparse.listed_rows(self._attention, batch, len(q))[0]
        select = self._indexer.select(metadata, q, weights)
        return select(row_table=batch.block_table[: batch.num_reqs], row_page_size=batch.block_size)

    def _absorb(self, q: Tensor) -> Tensor:
        """This product stays the engine's, since its weight's summed axis is not contiguous."""
        heads = q.unflatten(1, (self.module.num_heads, -1))
        absorbed: Tensor = self._attention._prepare_mqa_query(heads, qrep_decode=False)[0]
        return absorbed

    def _expand(self, attended: Tensor) -> partial[tuple[Tensor, ...]]:
        return products.bind(attended, self._attention.W_UV.mT)
