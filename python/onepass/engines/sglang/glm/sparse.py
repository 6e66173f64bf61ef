"""Sparse attention over the latent cache. The engine still appends the rows and lists them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.attention import sparse_attention
from onepass.engines.sglang.stage import Hook, UnservedError, require_stock, require_support


def hooks(runner: Any) -> list[Hook]:
    """Replace the two kernels that the engine has for this model on Hopper."""
    layers = [layer for layer in runner.model.model.layers if not layer.is_linear_attn]
    if not layers:
        raise UnservedError("the model has no sparse attention")
    require_stock(runner.attn_backend, "HybridLinearAttnBackend")
    backend = runner.attn_backend.full_attn_backend
    require_stock(backend, "DeepseekSparseAttnBackend", "_forward_fa3", "_forward_tilelang")
    if backend.dsa_index_kpool <= 1:
        raise UnservedError("without pooled keys, the engine attends with other kernels")
    for layer in layers:
        _require_support(layer.self_attn.attn_mqa, backend, runner.dtype)
    return [
        Hook(backend, "_forward_fa3", _in_place_of_fa3, _has_every_length),
        Hook(backend, "_forward_tilelang", _in_place_of_tilelang),
    ]


def _require_support(attention: Any, backend: Any, dtype: torch.dtype) -> None:
    if attention.head_dim != attention.v_head_dim or attention.logit_cap:
        raise UnservedError("expected neither rotary channels nor a cap on the scores")
    cache = backend.kv_layers.read(attention.layer_id).key()
    if cache.dtype != dtype:
        raise UnservedError(f"expected a latent cache of {dtype}, got {cache.dtype}")
    q = cache.new_empty(attention.tp_q_head_num, 2, attention.head_dim).transpose(0, 1)
    rows = cache.new_empty((2, backend.dsa_index_topk), dtype=torch.int32)
    require_support(partial(sparse_attention, q, cache, rows, scale=attention.scaling))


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
    lengths = cache_seqlens[: len(q_nope)]
    return sparse_attention(q_nope, kv_cache, page_table, scale=sm_scale, lengths=lengths)


def _in_place_of_tilelang(
    *, q_all: Tensor, kv_cache: Tensor, page_table_1: Tensor, sm_scale: float, **_: object
) -> Tensor:
    return sparse_attention(q_all, kv_cache, page_table_1, scale=sm_scale)
