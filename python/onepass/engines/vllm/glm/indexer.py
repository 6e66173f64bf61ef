"""The lightning indexer, from its projections to each token's list of positions.

The engine's own kernels still store the keys. Its view of the keys' cache spans every pool, the
tails included, and `select_append` refuses two such tensors.
"""

import sys
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.engines.vllm.glm.sparse import sparse_layers
from onepass.engines.vllm.runner import Runner
from onepass.engines.vllm.step import between_graphs, step_metadata
from onepass.select import KEY_SIZE, select_keys, split_select_cache

_AMAX_FLOOR = 1e-4  # The engine's.

_SHARDED = "except in prefills that the ranks divide by token"


def hooks(runner: Runner) -> list[Hook]:
    """Replace the forward pass of each indexer."""
    indexers = [Indexer(layer) for layer in sparse_layers(runner)]
    for indexer in indexers:
        indexer.require_support()
    caveat = _SHARDED if any(each.attention.use_shardq for each in indexers) else ""
    return [Hook(each.module, "forward", each, each.serves, caveat=caveat) for each in indexers]


class Indexer:
    """Takes the place of the forward pass of a sparse layer's indexer."""

    def __init__(self, layer: Any) -> None:
        self.module, self.attention = layer.indexer, layer.mla_attn
        self._width = self.module.topk_tokens + self.module.index_kpool - 1  # That of a list.
        # Where every key is selected, the engine's operator scores none. With no columns to list
        # them in either, all that it does is store the new ones.
        self._appender = copy(self.module.indexer_op)
        self._appender.topk_tokens = sys.maxsize
        self._appender.topk_indices_buffer = self.module.topk_indices_buffer[:, :0]

    def serves(self, x: Tensor, *_: object) -> bool:
        """Return whether this rank lists the keys of all tokens, in any replay of this call too."""
        from vllm.forward_context import in_piecewise_cudagraph

        if (metadata := step_metadata()) is None:
            return False
        if self.attention.use_shardq and in_piecewise_cudagraph():
            options = self.module.vllm_config.attention_config
            return bool(len(x) < options.sparse_mla_shard_q_min_tokens)
        return getattr(metadata[self.attention.layer_name], "shardq", None) is None

    def __call__(self, x: Tensor, low_rank: Tensor, positions: Tensor, _rotary: object) -> Tensor:
        """Return the engine's buffer, with each token's list at its start."""
        for_keys, for_gates, for_weights = self.projections()
        q = self.module.wq_b(low_rank)[0]
        # The engine widens both factors first, which gives the same products.
        weights = torch.mm(x, for_weights.T, out_dtype=torch.float32)
        keys, gates = linear(x, for_keys), linear(x, for_gates)
        between_graphs(self._append_and_list, q, weights, keys, gates, positions)
        lists: Tensor = self.module.topk_indices_buffer
        return lists

    def projections(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the matrices that make a token's key, its gates, and its heads' weights."""
        fused = self.module.wk_weights_proj.weight
        return fused[:KEY_SIZE], self.module.index_kpool_compress_gate, fused[KEY_SIZE:]

    def append(self, keys: Tensor, gates: Tensor, positions: Tensor) -> None:
        """Store the keys of the pools that these tokens complete, and keep the other tokens."""
        module = self.module
        # Of the hidden states, the queries and the weights, it needs only the number of tokens.
        self._appender.forward_cuda(
            hidden_states=keys,
            q_quant=keys,
            k=module.k_norm(keys),
            weights=keys,
            gate_score=gates,
            compress_ape=module.index_kpool_compress_ape,
            index_kpool=module.index_kpool,
            positions=positions,
        )

    def select(self, metadata: dict[str, Any], q: Tensor, weights: Tensor) -> partial[Tensor]:
        """Return the call that lists each token's positions."""
        batch = metadata[self.attention.layer_name]
        pages = metadata[self.module.k_cache.prefix].block_table[: batch.num_reqs]
        offsets = batch.query_start_loc[: batch.num_reqs + 1]
        return self._bind(q, weights, batch.seq_lens, offsets, pages)

    def list_in_buffer(self, metadata: dict[str, Any], q: Tensor, weights: Tensor) -> None:
        """List each token's positions in the engine's buffer, whose rows are read in full."""
        lists = self.module.topk_indices_buffer[: len(q)]
        lists[:, self._width :].fill_(-1)
        self.select(metadata, q, weights)(out=lists[:, : self._width])

    def require_support(self) -> None:
        """Leave the stage unless every call can run."""
        from vllm.utils.deep_gemm import mqa_logits_use_mx_scales

        module, operator = self.module, self.module.indexer_op
        require_stock(module, "Indexer", "forward")
        require_stock(module.wk_weights_proj, "Glm5NextIndexerWkWeightsLinear", "forward")
        require_stock(operator, "SparseAttnIndexerKpool", "forward", "forward_cuda")
        if operator.use_fp4_cache or mqa_logits_use_mx_scales():
            raise UnservedError("expected FP8 keys with float32 scales")
        tokens = module.index_kpool_compress_gate.new_empty
        table = partial(tokens, dtype=torch.int32)
        columns = -(-operator.max_pool_len // module.k_cache.kv_cache.shape[1])
        q = tokens((2, module.n_head * KEY_SIZE))
        weights = tokens((2, module.n_head), dtype=torch.float32)
        select = self._bind(q, weights, table(2), table(3), table((2, columns)))
        require_support(partial(select, out=module.topk_indices_buffer[:2, : self._width]))

    def _append_and_list(
        self, q: Tensor, weights: Tensor, keys: Tensor, gates: Tensor, positions: Tensor
    ) -> None:
        if (metadata := step_metadata()) is not None:
            self.append(keys, gates, positions)
            self.list_in_buffer(metadata, q, weights)

    def _bind(
        self, q: Tensor, weights: Tensor, seq_lens: Tensor, cu_seqlens: Tensor, pages: Tensor
    ) -> partial[Tensor]:
        module = self.module
        cache, scales = split_select_cache(module.k_cache.kv_cache)
        # Only their ratios matter, so the weights need none of the engine's factors.
        return partial(
            select_keys,
            q.unflatten(1, (-1, KEY_SIZE)),
            weights,
            cache,
            seq_lens,
            k=module.topk_tokens // module.index_kpool,
            cache_scales=scales,
            page_table=pages,
            cu_seqlens=cu_seqlens,
            pool_size=module.index_kpool,
            listing="tokens_and_tail",
            hadamard=True,
            ue8m0=True,
            amax_floor=_AMAX_FLOOR,
        )
