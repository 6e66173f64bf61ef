"""A sparse layer's whole step for a few tokens, from its input to its output projection.

The engine computes a layer's first projection only when the layer asks for it, so that never runs
here. The caches keep the engine's layouts, and any other batch stays with the engine's layer.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.attention import sparse_append
from onepass.engines.mla import absorb_and_select, absorb_only
from onepass.engines.products import MOST_FUSED_TOKENS, takes
from onepass.engines.sglang import products
from onepass.engines.sglang.glm import sparse
from onepass.engines.sglang.glm.indexer import Indexer, is_whole_step, require_fused_lists
from onepass.engines.stage import (
    PADDING_SLOT,
    Hook,
    UnservedError,
    require_stock,
    require_support,
)

_BACKEND_METHODS = ("forward_decode", "forward_extend", "get_indexer_metadata")
_METHODS = (
    *("forward", "forward_prepare", "forward_core", "forward_absorb_prepare"),
    *("forward_absorb_core", "prepare_qkv_latent", "run_mla_indexer", "project_mla_values"),
)


def hooks(runner: Any) -> list[Hook]:
    """Replace the forward pass of each sparse layer."""
    modules, backend = sparse.attention_layers(runner, *_BACKEND_METHODS)
    require_fused_lists(backend)
    return _hooks([SparseLayer(module) for module in modules], backend, runner.dtype)


def draft_hooks(runner: Any) -> list[Hook]:
    """Do so for the draft model's one layer. Its pass over the accepted tokens stays stock."""
    backend = runner.attn_backend
    require_stock(backend, "DeepseekSparseAttnBackend", *_BACKEND_METHODS)
    require_fused_lists(backend, "DSATokenToKVPool")
    layer = SparseLayer(runner.model.model.decoder.self_attn, is_draft=True)
    return _hooks([layer], backend, runner.dtype)


def _hooks(layers: list["SparseLayer"], backend: Any, dtype: torch.dtype) -> list[Hook]:
    for layer in layers:
        layer.require_support(backend, dtype)
    return [
        Hook(each.module, "forward", each, each.serves, each.pools, meaning=each.meaning)
        for each in layers
    ]


@dataclass
class SparseLayer:
    """Takes the place of an attention module's forward pass, which the engine calls by keywords.

    A draft step's lengths count only the accepted tokens. Its own token lies beyond them, so the
    engine stores no index key for it, and `select_append` would overwrite the last accepted one's.
    """

    module: Any
    is_draft: bool = False

    def serves(self, *, hidden_states: Tensor, forward_batch: Any, **others: object) -> bool:
        """Return whether this is a decode or a verification of a few tokens."""
        is_few = takes(hidden_states, MOST_FUSED_TOKENS)
        if not is_few or others.get("llama_4_scaling") is not None:
            return False
        backend = present_backend(forward_batch)
        if self.is_draft and backend.draft_decode_len:
            return False  # A checkpoint can ask for lengths that count the drafts too.
        tokens, lists = len(hidden_states), others.get("prev_topk_indices")
        has_lists = isinstance(lists, Tensor) and len(lists) == tokens
        return (
            is_whole_step(backend, forward_batch, tokens)
            and len(forward_batch.out_cache_loc) == tokens
            and (has_lists or self.module.should_run_indexer(lists))
        )

    def __call__(
        self,
        *,
        hidden_states: Tensor,
        forward_batch: Any,
        prev_topk_indices: Tensor | None = None,
        **_: object,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the layer's result, and its lists if the next layer uses them too."""
        heads, lists = self.attend(hidden_states, forward_batch, prev_topk_indices)
        return self.module.o_proj(heads)[0], lists if self.module.next_skip_topk else None

    def attend(self, x: Tensor, batch: Any, lists: Any) -> tuple[Tensor, Tensor]:
        """Return the input of the output projection, and the rows that each token attended to."""
        module, backend = self.module, present_backend(batch)
        cache = self._cache(backend)
        if module.should_run_indexer(lists):
            q, lists = self._select(x, batch, Indexer(module.indexer, backend), cache)
        else:
            q = self._prepare(x, batch, cache)
        # FA3 reads so many entries of a list. TileLang reads them all, and skips those of -1.
        has_lengths = backend.dsa_decode_impl != "tilelang"
        lengths = backend.forward_metadata.dsa_cache_seqlens_int32[: len(x)]
        attention = sparse.bind(q, cache, lists, module.attn_mqa.scaling)
        (heads,) = self._expand(attention(lengths=lengths if has_lengths else None))()
        return heads.flatten(1), lists

    def compress(self, x: Tensor, indexer: Any) -> partial[tuple[Tensor, ...]]:
        """Return the call that gives the latent, and then any indexer's keys, gates and weights."""
        parts = [self.module.fused_qkv_a_proj_with_mqa]
        if indexer is not None:
            parts += [indexer.wk, indexer.index_kpool_compress_gate, indexer.weights_proj]
        return products.bind(x, *parts)

    def pools(self, *, forward_batch: Any, **_: object) -> list[Tensor]:
        """Return the latent cache, and then any pools of the indexer."""
        backend, indexer = present_backend(forward_batch), self.module.indexer
        keys = [] if indexer is None else Indexer(indexer, backend).pools()
        return [self._cache(backend), *keys]

    def meaning(self, pools: list[Tensor], **_: object) -> list[Tensor]:
        """Return the pools with the indexer's keys as values."""
        return [pools[0], *Indexer.keys_and_tails(pools[1:])] if pools[1:] else pools

    def require_support(self, backend: Any, dtype: torch.dtype) -> None:
        """Leave the stage unless every call can run."""
        module, indexer = self.module, self.module.indexer
        require_stock(module, "DeepseekV2AttentionMLA", *_METHODS)
        if not module.has_fused_proj or module.use_deep_gemm_bmm:
            raise UnservedError("expected low-rank queries, and absorbed weights in 16 bits")
        for norm in (module.q_a_layernorm, module.kv_a_layernorm):
            require_stock(norm, "RMSNorm", "forward", "forward_cuda")
        sparse.require_attention(module.attn_mqa, backend, dtype)
        layers = [module.fused_qkv_a_proj_with_mqa, module.q_b_proj]
        if indexer is not None:
            Indexer(indexer, backend).require_support(dtype)
            layers += [indexer.wk, indexer.wq_b, indexer.weights_proj]
        products.require_plain(*layers)

        def tokens(*shape: int) -> Tensor:
            return self._cache(backend).new_empty((MOST_FUSED_TOKENS, *shape), dtype=dtype)

        latent = tokens(module.q_lora_rank + module.kv_lora_rank)
        rows = latent.new_empty(len(latent), dtype=torch.int64)
        require_support(self.compress(tokens(module.hidden_size), indexer))
        require_support(self._append(latent, self._cache(backend), rows))
        require_support(self._queries(latent, indexer))
        require_support(self._absorb(tokens(module.num_local_heads * module.qk_head_dim)))
        require_support(self._expand(tokens(module.num_local_heads, module.kv_lora_rank)))

    def _select(
        self, x: Tensor, batch: Any, indexer: Indexer, cache: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the absorbed queries and the lists."""
        requests = indexer.requests(batch)
        latent, keys, gates, weights = self.compress(x, indexer.module)()
        return absorb_and_select(
            self.module.alt_stream,
            queries=self._queries(latent, indexer.module),
            append_keys=None if self.is_draft else indexer.append(requests, keys, gates),
            append_latents=self._append(latent, cache, batch.out_cache_loc),
            absorb=lambda q: self._absorb(q)()[0],
            select=lambda q: indexer.select(requests, q, weights)().flatten(0, -2),
        )

    def _prepare(self, x: Tensor, batch: Any, cache: Tensor) -> Tensor:
        """Return the absorbed queries of a layer that has been given its lists."""
        (latent,) = self.compress(x, None)()
        return absorb_only(
            self.module.alt_stream,
            queries=self._queries(latent, None),
            append_latents=self._append(latent, cache, batch.out_cache_loc),
            absorb=lambda q: self._absorb(q)()[0],
        )

    def _cache(self, backend: Any) -> Tensor:
        cache: Tensor = backend.kv_layers.read(self.module.attn_mqa.layer_id).key()
        return cache

    def _append(self, latent: Tensor, cache: Tensor, rows: Tensor) -> partial[None]:
        norm = self.module.kv_a_layernorm
        return partial(
            sparse_append,
            latent[:, self.module.q_lora_rank :],
            cache,
            rows,
            row_format=sparse.row_format(cache),
            norm_weight=norm.weight,
            norm_eps=norm.variance_epsilon,
            padding_slot=PADDING_SLOT,
        )

    def _queries(self, latent: Tensor, indexer: Any) -> partial[tuple[Tensor, ...]]:
        module, norm = self.module, self.module.q_a_layernorm
        parts = [module.q_b_proj] if indexer is None else [module.q_b_proj, indexer.wq_b]
        low_rank = latent[:, : module.q_lora_rank]
        return products.bind(
            low_rank, *parts, norm_weight=norm.weight, norm_eps=norm.variance_epsilon
        )

    def _absorb(self, q: Tensor) -> partial[tuple[Tensor, ...]]:
        # The engine stores both absorbed weights with the summed axis contiguous.
        return products.bind(q.unflatten(1, (-1, self.module.qk_head_dim)), self.module.w_kc.mT)

    def _expand(self, attended: Tensor) -> partial[tuple[Tensor, ...]]:
        return products.bind(attended, self.module.w_vc.mT)


def present_backend(batch: Any) -> Any:
    """Return the batch's attention backend. A draft model has one for each of its steps."""
    from sglang.srt.model_executor.forward_context import get_attn_backend

    return get_attn_backend().resolve(batch.forward_mode)
