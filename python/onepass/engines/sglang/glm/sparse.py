"""Sparse attention over the latent cache. The engine still appends the rows and lists them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.attention import RowFormat, sparse_attention
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support


def attention_layers(runner: Any, *methods: str) -> tuple[list[Any], Any]:
    """Return the sparse layers' attention modules, and their backend, with these methods stock."""
    layers = [layer for layer in runner.model.model.layers if not layer.is_linear_attn]
    if not layers:
        raise UnservedError("the model has no sparse attention")
    require_stock(runner.attn_backend, "HybridLinearAttnBackend")
    backend = runner.attn_backend.full_attn_backend
    require_stock(backend, "DeepseekSparseAttnBackend", *methods)
    return [layer.self_attn for layer in layers], backend


def hooks(runner: Any) -> list[Hook]:
    """Replace the two kernels that the engine has for this model on Hopper."""
    layers, backend = attention_layers(runner, "_forward_fa3", "_forward_tilelang")
    for layer in layers:
        require_attention(layer.attn_mqa, backend, runner.dtype)
    return [
        Hook(backend, "_forward_fa3", _in_place_of_fa3, _has_every_length),
        Hook(
            backend,
            "_forward_tilelang",
            _in_place_of_tilelang,
            reference=partial(in_16_bits, backend),
        ),
    ]


def require_attention(attention: Any, backend: Any, dtype: torch.dtype) -> None:
    """Leave the stage unless the operation can attend over this layer's cache."""
    if backend.dsa_index_kpool <= 1:
        raise UnservedError("without pooled keys, the engine attends with other kernels")
    if attention.head_dim != attention.v_head_dim or attention.logit_cap:
        raise UnservedError("expected neither rotary channels nor a cap on the scores")
    cache = backend.kv_layers.read(attention.layer_id).key()
    q = cache.new_empty((attention.tp_q_head_num, 2, attention.head_dim), dtype=dtype)
    rows = cache.new_empty((2, backend.dsa_index_topk), dtype=torch.int32)
    require_support(bind(q.transpose(0, 1), cache, rows, attention.scaling))


def bind(q: Tensor, cache: Tensor, rows: Tensor, scale: float) -> partial[Tensor]:
    """Return the call of the operation."""
    return partial(sparse_attention, q, cache, rows, scale=scale, row_format=row_format(cache))


def row_format(cache: Tensor) -> RowFormat | None:
    """Return the latent cache's format. In FP8 its rows have no scales."""
    return "fp8_512" if cache.dtype == torch.float8_e4m3fn else None


def _has_every_length(*, q_nope: Tensor, cache_seqlens: Tensor, **_: object) -> bool:
    return len(cache_seqlens) >= len(q_nope)


def _in_place_of_fa3(
    *,
    q_nope: Tensor,
    kv_cache: Tensor,
    page_table: Tensor,
    cache_seqlens: Tensor,
    sm_scale: float,
    **_: object,
) -> Tensor:
    return bind(q_nope, kv_cache, page_table, sm_scale)(lengths=cache_seqlens[: len(q_nope)])


def _in_place_of_tilelang(
    *, q_all: Tensor, kv_cache: Tensor, page_table_1: Tensor, sm_scale: float, **_: object
) -> Tensor:
    return bind(q_all, kv_cache, page_table_1, sm_scale)()


def in_16_bits(backend: Any, *, q_all: Tensor, kv_cache: Tensor, **others: object) -> Any:
    """Run TileLang on widened rows. On FP8 ones it would round queries and probabilities too."""
    widened = kv_cache.to(q_all.dtype)
    return type(backend)._forward_tilelang(backend, q_all=q_all, kv_cache=widened, **others)
