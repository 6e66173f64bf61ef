"""Sparse attention over the latent cache. The engine still appends the rows and lists them."""

from functools import partial
from typing import Any

from torch import Tensor

from onepass.attention import RowFormat, sparse_attention
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.engines.vllm.runner import Runner

_HOPPER_BACKENDS = ("FlashInferMLASparseSM90Impl", "FlashAttnMLASparseImpl", "FlashMLASparseImpl")

# For each type of cache, our format and the bytes that it reads of a row. DeepSeek's rows end with
# rotary channels, which are zeros in this model.
_FP8_ROWS: dict[str, tuple[RowFormat, int]] = {
    "fp8": ("fp8_512", 512),
    "fp8_e4m3": ("fp8_512", 512),
    "fp8_ds_mla": ("fp8_528", 528),
}
_PLAIN_ROWS = ("auto", "bfloat16")


def hooks(runner: Runner) -> list[Hook]:
    """Replace each backend's attention over listed rows. Short prompts may not reach it."""
    layers = [module.mla_attn for module in sparse_layers(runner)]
    for layer in layers:
        require_attention(layer)
    return [Hook(layer.impl, "forward_mqa", _forward_mqa) for layer in layers]


def sparse_layers(runner: Runner) -> list[Any]:
    """Return the modules that hold a sparse layer's projections, indexer and attention."""
    modules = runner.modules("MultiHeadLatentAttentionWrapper")
    if not modules or not all(module.is_sparse for module in modules):
        raise UnservedError("the model has no sparse attention")
    if any(module.qk_rope_head_dim for module in modules):
        raise UnservedError("expected no rotary channels")
    return modules


def require_attention(layer: Any) -> None:
    """Leave the stage unless the operation can attend over this layer's cache."""
    require_stock(layer, "MLAAttention", "forward", "forward_impl")
    if (backend := type(layer.impl).__name__) not in _HOPPER_BACKENDS:
        raise UnservedError(f"untried with {backend}")
    require_stock(layer.impl, backend, "forward_mqa")
    if layer.kv_cache_dtype not in {*_PLAIN_ROWS, *_FP8_ROWS}:
        raise UnservedError(f"untried with a cache of {layer.kv_cache_dtype}")
    if row_format(layer) == "fp8_512" and layer._k_scale_float != 1:
        raise UnservedError(f"expected an FP8 cache with a scale of 1, got {layer._k_scale_float}")
    # In a long prefill, the engine may give each rank all heads of some tokens instead.
    ranks = layer._vllm_config.parallel_config.tensor_parallel_size if layer.use_shardq else 1
    for heads in {layer.num_heads, ranks * layer.num_heads}:
        q = layer.W_UV.new_empty((2, heads, layer.head_size))
        require_support(bind(layer, q, layer.impl.topk_indices_buffer[:2]))


def bind(layer: Any, q: Tensor, rows: Tensor) -> partial[Tensor]:
    """Return the call of the operation."""
    options = {"scale": layer.scale, "row_format": row_format(layer)}
    return partial(sparse_attention, q, latent_cache(layer), rows, **options)


def latent_cache(layer: Any) -> Tensor:
    """Return the layer's pages. Those of other layers lie between them, but are not counted."""
    _, width = _FP8_ROWS.get(layer.kv_cache_dtype, (None, layer.head_size))
    cache: Tensor = layer.kv_cache[:, :, None, :width]
    return cache


def row_format(layer: Any) -> RowFormat | None:
    """Return the latent cache's format."""
    return _FP8_ROWS.get(layer.kv_cache_dtype, (None,))[0]


def listed_rows(layer: Any, metadata: Any, tokens: int) -> tuple[Tensor, Tensor]:
    """Return the cache's rows for the positions that the indexer has listed, and their counts."""
    from vllm.v1.attention.backends.mla.sparse_utils import triton_convert_req_index_to_global_index

    positions = layer.impl.topk_indices_buffer[metadata.topk_start :][:tokens]
    rows, counts = triton_convert_req_index_to_global_index(
        metadata.req_id_per_token[:tokens],
        metadata.block_table,
        positions,
        BLOCK_SIZE=metadata.block_size,
        NUM_TOPK_TOKENS=positions.shape[1],
        return_valid_counts=True,
    )
    return rows, counts


def _forward_mqa(
    q: Tensor | tuple[Tensor, Tensor], _cache: Tensor, metadata: Any, layer: Any
) -> tuple[Tensor, None]:
    absorbed = q if isinstance(q, Tensor) else q[0]  # Its rotary part has no channels.
    rows, counts = listed_rows(layer, metadata, len(absorbed))
    return bind(layer, absorbed, rows)(lengths=counts), None
