"""Attention over the window and the compressed rows. The engine still appends and lists them.

For FlashMLA's sake the engine pads a rank's heads to 64, and in a prefill it first decodes the
rows to bfloat16. This stage turns both off, so every step reads the FP8 pages where they lie.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from onepass.attention import KeyList, sparse_attention
from onepass.engines.sglang.deepseek_v4.layers import decoder_layers
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support

_MOST_HEADS = 16  # With more, FlashMLA wastes little on padding, and is about as fast.
_FLASHMLA_HEADS = 64
_ROW_BYTES = 584


def hooks(runner: Any) -> list[Hook]:
    """Replace the backend's paged kernel, and the two choices that lead around it."""
    attentions = [layer.self_attn for layer in decoder_layers(runner)]
    backend = runner.attn_backend
    require_stock(backend, "DeepseekV4AttnBackend", "_forward_attention", "_use_sparse_prefill")
    stock = backend._flash_mla_with_kvcache
    if not isinstance(stock, partial) or hasattr(stock.func, "__wrapped__"):
        raise UnservedError("something else has replaced flash_mla_with_kvcache")
    for attention in attentions:
        _require_support(attention, backend.token_to_kv_pool, runner.dtype)
    return [
        Hook(backend, "_flash_mla_with_kvcache", _attend, reference=partial(_padded, stock)),
        Hook(backend, "_use_sparse_prefill", _always(answer=False)),
        *(Hook(each, "_kernel_num_heads", _always(each.n_local_heads)) for each in attentions),
    ]


def _require_support(attention: Any, pool: Any, dtype: torch.dtype) -> None:
    require_stock(attention, "MQALayer", "forward", "_kernel_num_heads")
    layer, heads = attention.layer_id, attention.n_local_heads
    if heads > _MOST_HEADS:
        raise UnservedError(f"no faster with more than {_MOST_HEADS} heads a rank, got {heads}")
    window = _key_list(
        pool.get_swa_key_layout(),
        pool.get_swa_key_buffer_radix(layer),
        pool.get_swa_key_page_size(),
    )
    compressed = None
    if attention.compress_ratio:
        compressed = _key_list(
            pool.get_extra_key_layout(layer),
            pool.get_extra_key_buffer(layer),
            pool.get_extra_key_page_size(layer),
        )
    q = window.k.new_empty((len(window.indices), heads, attention.head_dim), dtype=dtype)
    require_support(_call(q, window, compressed, attention.attn_sink[:heads], 1.0))


def _key_list(layout: Any, pages: Tensor, page_size: int) -> KeyList:
    """View a cache as the engine will, with a list for a support query."""
    if layout.value != "v4":
        raise UnservedError(f"expected the cache layout v4, got {layout.value}")
    cache = pages[:, : page_size * _ROW_BYTES].view(-1, page_size, 1, _ROW_BYTES)
    return KeyList(cache, pages.new_empty((2, 128), dtype=torch.int32))


def _always(answer: object) -> Callable[..., object]:
    return lambda *_, **__: answer


def _attend(
    *,
    q: Tensor,
    k_cache: Tensor,
    indices: Tensor,
    topk_length: Tensor,
    extra_k_cache: Tensor | None,
    extra_indices_in_kvcache: Tensor,
    extra_topk_length: Tensor,
    attn_sink: Tensor,
    softmax_scale: float,
    **_: object,
) -> tuple[Tensor]:
    """The engine passes each token as a request of its own, and takes only the first result."""
    window, compressed = KeyList(k_cache, indices[:, 0], lengths=topk_length), None
    if extra_k_cache is not None:
        rows = extra_indices_in_kvcache[:, 0]
        compressed = KeyList(extra_k_cache, rows, lengths=extra_topk_length)
    return (_call(q[:, 0], window, compressed, attn_sink, softmax_scale)()[:, None],)


def _call(
    q: Tensor, window: KeyList, compressed: KeyList | None, sinks: Tensor, scale: float
) -> partial[Tensor]:
    return partial(
        sparse_attention,
        q,
        window.k,
        window.indices,
        scale=scale,
        lengths=window.lengths,
        row_format="fp8_584",
        extra_keys=compressed,
        sinks=sinks,
        skip_outside=True,  # The lists were made for FlashMLA, which does so.
    )


def _padded(
    stock: Callable[..., Any], *, q: Tensor, attn_sink: Tensor, **arguments: object
) -> tuple[Tensor]:
    """Run FlashMLA on the heads that the engine would have given it."""
    heads = q.shape[2]
    spare = _FLASHMLA_HEADS - heads
    results = stock(q=pad(q, (0, 0, 0, spare)), attn_sink=pad(attn_sink, (0, spare)), **arguments)
    return (results[0][:, :, :heads],)
