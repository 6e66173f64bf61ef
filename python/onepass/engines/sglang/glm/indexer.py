"""The lightning indexer, from its projections to each token's list of rows in the latent cache.

Its cache and its tails keep the engine's layouts and rotation, so any batch can stay the engine's.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.nn.functional import linear

from onepass.engines.sglang.glm.sparse import attention_layers
from onepass.engines.stage import (
    PADDING_SLOT,
    Hook,
    UnservedError,
    require_stock,
    require_support,
)
from onepass.select import KEY_SIZE, select_append, select_keys, split_select_cache

_AMAX_FLOOR = 1e-4  # The engine's, for keys and queries alike.

# Before each replay, these backend methods renew tables that only the engine's indexer reads.
_REFRESHES = (
    "_refresh_paged_mqa_schedule_metadata",
    "_refresh_topk_v2_plan",
    "_update_kpool_metadata_replay",
)


def hooks(runner: Any) -> list[Hook]:
    """Replace the method that every kind of batch reaches, in each layer that has an indexer."""
    layers, backend = attention_layers(runner, "get_indexer_metadata", *_REFRESHES)
    modules = [layer.indexer for layer in layers if layer.indexer is not None]
    if not modules:
        raise UnservedError("the model has no indexer")
    require_fused_lists(backend)
    indexers = [Indexer(module, backend) for module in modules]
    for indexer in indexers:
        indexer.require_support(runner.dtype)
    replacements = [
        Hook(
            each.module,
            "_forward_cuda_impl",
            each.forward,
            each.serves,
            each.pools,
            meaning=_keys_and_tails,
        )
        for each in indexers
    ]
    return [*replacements, *UnreadTables(backend).hooks()]


class UnreadTables:
    """Spares a graph the refreshes of the engine's indexer, unless that indexer runs in it.

    Each graph keeps one metadata object, which the engine's indexer asks the backend for whenever
    it runs. So the capture shows whether a replay will read those tables. An eager batch builds its
    own metadata by other methods.
    """

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._hand_out = backend.get_indexer_metadata
        self._read: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def hooks(self) -> list[Hook]:
        """Return a hook that watches the engine's indexer, and one for each refresh."""
        skips = [Hook(self._backend, name, _skip, self._is_unread) for name in _REFRESHES]
        return [Hook(self._backend, "get_indexer_metadata", self._note_reader), *skips]

    def _note_reader(self, *args: Any, **kwargs: Any) -> Any:
        metadata = self._backend.forward_metadata
        self._read[id(metadata)] = metadata
        return self._hand_out(*args, **kwargs)

    def _is_unread(self, metadata: Any, *_: object, **__: object) -> bool:
        return id(metadata) not in self._read


def _skip(*_: object, **__: object) -> None:
    pass


def require_fused_lists(backend: Any, pool: str = "HybridLinearKVPool") -> None:
    """Leave the stage unless the engine's lists name rows of the latent cache, as ours do."""
    require_stock(backend.token_to_kv_pool, pool)
    if not backend.use_fused_topk:
        raise UnservedError("the engine's top-k is not fused, as with SGLANG_DSA_FUSE_TOPK=0")


def is_whole_step(backend: Any, batch: Any, tokens: int) -> bool:
    """Return whether a batch decodes or verifies, with as many tokens for every request."""
    if batch.forward_mode.name == "TARGET_VERIFY":
        drafts = batch.batch_size * backend.speculative_num_draft_tokens
        return batch.ragged_verify_layout is None and tokens == drafts
    return bool(batch.forward_mode.name == "DECODE" and tokens == batch.batch_size)


class _Call(NamedTuple):
    """The method's arguments, which the engine passes by position or by name."""

    x: Tensor
    q_lora: Tensor
    positions: Tensor
    forward_batch: Any
    layer_id: int
    return_indices: bool = True


def _keys_and_tails(pools: Sequence[Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    keys, *tails = Indexer.keys_and_tails(pools)
    # After a prefill, the engine keeps fewer of the tokens that no later pool needs.
    is_prefill = _Call(*args, **kwargs).forward_batch.forward_mode.is_extend_without_speculative()
    return [keys, *([] if is_prefill else tails)]


class Requests(NamedTuple):
    """A batch's tables. Without `cu_seqlens`, every request has as many tokens."""

    seq_lens: Tensor
    pages: Tensor  # The latent cache's, which also place the keys.
    slots: Tensor
    cu_seqlens: Tensor | None = None

    def split(self, tokens: Tensor) -> Tensor:
        """View the tokens as the operations take them with these tables."""
        return tokens.unflatten(0, (len(self.slots), -1)) if self.cu_seqlens is None else tokens


@dataclass
class Indexer:
    """One of the engine's indexers, on the pools and tables of a backend."""

    module: Any
    backend: Any

    def serves(self, *args: Any, **kwargs: Any) -> bool:
        """Return whether a batch is of a kind that runs on onepass."""
        call = _Call(*args, **kwargs)
        batch, mode = call.forward_batch, call.forward_batch.forward_mode
        if not call.return_indices or self.backend.get_topk_transform_method(mode).name != "PAGED":
            return False
        if mode.name in {"EXTEND", "MIXED"}:
            # In short prompts every key is selected, and the engine then skips the queries.
            return bool(batch.seq_lens_cpu.max() > self.module.index_topk)
        return is_whole_step(self.backend, batch, len(call.x))

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        """Do what the module's own method does."""
        call, module = _Call(*args, **kwargs), self.module
        x, requests = call.x, self.requests(call.forward_batch)
        main = torch.cuda.current_stream()
        key_stream, gate_stream = self._side_streams(requests) or (main, main)
        key_stream.wait_stream(main)
        gate_stream.wait_stream(main)
        with torch.cuda.stream(key_stream):
            keys = module.wk(x)[0]
        with torch.cuda.stream(gate_stream):
            gates = linear(x, module.index_kpool_compress_gate)
            key_stream.wait_stream(gate_stream)
            # Only their ratios matter, so the weights need none of the engine's factors.
            weights = module.weights_proj(x.float())[0]
        with torch.cuda.stream(key_stream):
            self.append(requests, keys, gates)()
        q = module.wq_b(call.q_lora)[0]
        main.wait_stream(key_stream)
        main.wait_stream(gate_stream)
        return self.select(requests, q, weights)().flatten(0, -2)

    def pools(self, *_: object, **__: object) -> list[Tensor]:
        """Return the keys' codes and scales, and the tails."""
        return [*self._cache(), *self._tails()]

    @staticmethod
    def keys_and_tails(pools: Sequence[Tensor]) -> list[Tensor]:
        """Return the values that those pools hold."""
        codes, scales, *tails = pools
        return [codes.float() * scales[..., None], *tails]

    def require_support(self, dtype: torch.dtype) -> None:
        """Leave the stage unless every kind of call can run."""
        module = self.module
        require_stock(module, "IndexerKPool", "_forward_cuda_impl")
        require_stock(module.k_norm, "LayerNorm")
        if module.rope_head_dim and not module.skip_rope:
            raise UnservedError("expected no rotary channels")
        tokens = partial(module.k_norm.weight.new_empty, dtype=dtype)
        table = partial(tokens, dtype=torch.int32)
        pages = table((2, -(-self.backend.max_kv_len // self.backend.physical_page_size)))
        keys, weights = tokens((2, module.head_dim)), tokens((2, module.n_heads))
        q = tokens((2, module.n_heads * KEY_SIZE))
        for cu_seqlens in (None, table(3)):
            requests = Requests(table(2), pages, table(2), cu_seqlens)
            require_support(self.append(requests, keys, keys))
            require_support(self.select(requests, q, weights))

    def requests(self, batch: Any) -> Requests:
        """Return the tables of the present batch."""
        metadata = self.backend.forward_metadata
        lengths, pages = metadata.cache_seqlens_int32, metadata.real_page_table
        if batch.forward_mode.is_extend_without_speculative():
            return Requests(lengths, pages, batch.req_pool_indices, metadata.cu_seqlens_q)
        # The engine repeats a request's row of the table for each of its drafts.
        return Requests(lengths, pages[:: len(pages) // len(lengths)], batch.req_pool_indices)

    def _side_streams(self, requests: Requests) -> tuple[Any, Any] | None:
        """A step's projections are so small that a graph gains by running them side by side."""
        module = self.module
        in_graph = requests.cu_seqlens is None and torch.cuda.is_current_stream_capturing()
        if not in_graph or module.alt_stream is None:
            return None
        return module.alt_stream, module.compress_gate_stream

    def _cache(self) -> tuple[Tensor, Tensor]:
        pool = self.backend.token_to_kv_pool
        packed = pool.get_index_k_with_scale_buffer(layer_id=self.module.layer_id)
        return split_select_cache(packed.unflatten(1, (pool.index_page_size, -1)))

    def _tails(self) -> tuple[Tensor, Tensor]:
        keys, gates = self.backend.token_to_kv_pool.get_compress_tail_buffers(self.module.layer_id)
        return keys, gates

    def _shared_arguments(self, requests: Requests) -> dict[str, Any]:
        (cache, scales), pool_size = self._cache(), self.module.index_kpool
        return {
            "cache": cache,
            "cache_scales": scales,
            "seq_lens": requests.seq_lens,
            "cu_seqlens": requests.cu_seqlens,
            "page_table": requests.pages,
            "table_page_size": self.backend.physical_page_size // pool_size,
            "pool_size": pool_size,
            "hadamard": True,
            "ue8m0": self.module.scale_fmt is not None,
            "amax_floor": _AMAX_FLOOR,
        }

    def append(self, requests: Requests, keys: Tensor, gates: Tensor) -> partial[None]:
        """Return the call that stores the new tokens' keys."""
        norm = self.module.k_norm
        return partial(
            select_append,
            requests.split(keys),
            gates=requests.split(gates),
            position_bias=self.module.index_kpool_compress_ape,
            norm_weight=norm.weight,
            norm_bias=norm.bias,
            norm_eps=norm.variance_epsilon,
            recent=self._tails(),
            slots=requests.slots,
            padding_slot=PADDING_SLOT,
            **self._shared_arguments(requests),
        )

    def select(self, requests: Requests, q: Tensor, weights: Tensor) -> partial[Tensor]:
        """Return the call that lists each token's rows."""
        return partial(
            select_keys,
            requests.split(q.unflatten(1, (-1, KEY_SIZE))),
            requests.split(weights),
            k=self.module.index_topk // self.module.index_kpool,
            listing="tokens_and_tail",
            row_table=requests.pages,
            row_page_size=self.backend.physical_page_size,
            **self._shared_arguments(requests),
        )
