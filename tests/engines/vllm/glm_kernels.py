"""Makes the engine's hyper-connections and sparse layers compute, so that they can be compared.

PyTorch stands in for its compiled kernels, and gets the arguments that the engine has made for
them. Its Triton kernels run in the interpreter, except where that would take a program for each
token of a prompt.
"""

from functools import partial

import torch

from engines import pretend_gpu, pretend_triton
from engines.vllm.stand_ins import replace

_FP8 = torch.float8_e4m3fn
_LATENT = 512
_KEY = 128
_MOST_INTERPRETED_TOKENS = 3


def run_layers():
    """Replace the kernels that those layers call, and give each attention a random input."""
    from vllm.model_executor.kernels.mhc import mhc_post_torch
    from vllm.models.glm5next.common.attention import Glm5NextMLAAttention
    from vllm.models.glm5next.common.kda import Glm5NextLinearAttention
    from vllm.models.glm5next.nvidia.ops import kpool_compress
    from vllm.v1.attention.backends.mla import sparse_utils

    pretend_triton.interpret("_token_request_mapping_kernel", "sparse_mla_index_remap_kernel")
    pretend_triton.interpret_modules(kpool_compress.__name__)
    indexer = "vllm.models.glm5next.nvidia.sparse_indexer"
    top_k = "vllm.model_executor.layers.indexer_topk.SparseIndexerTopk"
    backends = "vllm.v1.attention.backends.mla"
    flashinfer = f"{backends}.flashinfer_mla_sparse_sm90.FlashInferMLASparseSM90Impl"
    for module, name, stand_in in (
        (kpool_compress, "expand_pools_and_append_tail", _expand),
        (sparse_utils, "_CONVERT_REQ_INDEX_TO_GLOBAL_INDEX_KERNEL", _launched(_find_rows)),
    ):
        setattr(module, name, partial(_by_length, getattr(module, name), stand_in))
    replace(
        {
            "torch.ops.vllm.mhc_pre_tilelang": _read,
            "torch.ops.vllm.mhc_post_tilelang": mhc_post_torch,
            "torch.ops.vllm.mhc_fused_post_pre_tilelang": _update_and_read,
            "vllm.model_executor.layers.mla.fused_q_kv_rmsnorm": _normalize_both,
            "vllm._custom_ops.concat_and_cache_mla": _launched(_store_latents),
            "vllm._custom_ops.cp_gather_indexer_k_quant_cache": _launched(_gather_keys),
            "vllm.models.glm5next.common.attention.fwht128_quant_fp8": _rotate_at_once,
            f"{kpool_compress.__name__}.kpool_compress_and_write_cache": _launched(_store_pools),
            f"{kpool_compress.__name__}.kpool_seed_tail_cache": _launched(_store_tails),
            f"{indexer}.fp8_fp4_mqa_logits": _score_packed,
            f"{indexer}.fp8_fp4_paged_mqa_logits": _score_paged,
            f"{top_k}.forward": _launched(_top_k_in_decode),
            f"{top_k}.forward_prefill": _launched(_top_k),
            f"{flashinfer}._run_mqa_kernel": _attend_as_flashinfer,
            f"{backends}.flashattn_mla_sparse.flash_attn_varlen_func": _attend_as_fa3,
            f"{backends}.flashmla_sparse.flash_mla_sparse_fwd": _attend_as_flash_mla,
            f"{backends}.flashmla_sparse.flash_mla_with_kvcache": _attend_as_fp8_flash_mla,
        }
    )
    forward = Glm5NextMLAAttention.forward

    def forward_on_noise(module, hidden_states, positions):
        # The kernels before it may have done nothing.
        return forward(module, torch.randn_like(hidden_states), positions)

    Glm5NextMLAAttention.forward = forward_on_noise
    # Large results make the four streams differ, so that it matters how they are mixed.
    Glm5NextLinearAttention.forward = lambda _, hidden_states, **__: (
        10 * torch.randn_like(hidden_states)
    )


def _launched(kernel):
    """A graph then calls the function itself, whose control flow may depend on values."""
    return lambda *args, **kwargs: pretend_gpu.launch(partial(kernel, *args, **kwargs))


def _by_length(kernel, stand_in, tokens, *args, **kwargs):
    chosen = kernel if len(tokens) <= _MOST_INTERPRETED_TOKENS else stand_in
    return chosen(tokens, *args, **kwargs)


def _normalize(x, weight, eps):
    return torch.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)


def _normalize_both(q, kv, q_weight, kv_weight, eps):
    return _normalize(q, q_weight, eps), _normalize(kv, kv_weight, eps)


def _read(streams, *arguments):
    """The engine's reference leaves out the sublayer's norm, which its kernel applies."""
    from vllm.model_executor.kernels.mhc import mhc_pre_torch

    post, comb, x = mhc_pre_torch(streams, *arguments[:8])
    return post, comb, _normalize(x, *arguments[-2:])


def _update_and_read(update, streams, post, comb, *arguments):
    streams = torch.ops.vllm.mhc_post_tilelang(update, streams, post, comb)
    return streams, *_read(streams, *arguments)


def _store_latents(latents, _rotary, cache, slots, kv_cache_dtype, **_):
    rows, slots = latents[: len(slots)][slots >= 0], slots[slots >= 0]
    if kv_cache_dtype == "fp8_ds_mla":
        groups = rows.float().unflatten(1, (-1, 128))
        scales = groups.abs().amax(2).clamp(min=1e-10) / 448
        parts = (groups / scales[..., None]).to(_FP8).flatten(1), scales, 0 * rows[:, :64]
        rows = torch.cat([part.view(torch.uint8) for part in parts], 1)
    elif cache.element_size() == 1:
        rows = rows.to(_FP8).view(cache.dtype)
    cache[slots // cache.shape[1], slots % cache.shape[1]] = rows


def _rotate_at_once(rows):
    """The interpreter takes hardly longer for a large block of rows than for a small one."""
    from vllm.models.glm5next.nvidia.ops.kpool_compress import _fwht_quant_kernel

    codes, scales = torch.empty_like(rows, dtype=_FP8), torch.empty(len(rows), 1)
    block = min(2 ** (len(rows) - 1).bit_length(), 1024)
    _fwht_quant_kernel[(-(-len(rows) // block),)](rows, codes, scales, len(rows), BLOCK_R=block)
    return codes, scales


def _store_pools(cache, keys, gates, bias, slots, *, write_mask, **_):
    """Both sides read the same keys, so it does not matter that these are not rotated."""
    pooled = (keys * (gates + bias).softmax(1)).sum(1)[write_mask]
    scales = (pooled.abs().amax(1) / 448).log2().ceil().exp2()
    size, slots = cache.shape[1], slots[write_mask]
    codes, all_scales = cache.flatten(1).split([size * _KEY, size * 4], 1)
    places = slots // size, slots % size
    codes.unflatten(1, (size, _KEY))[places] = (pooled / scales[:, None]).to(_FP8).view(cache.dtype)
    all_scales.view(torch.float32)[places] = scales


def _store_tails(tails, keys, gates, slots, *_):
    for key, gate, slot in zip(keys, gates, slots.tolist(), strict=False):
        if slot >= 0:
            tails[slot // tails.shape[2], :, slot % tails.shape[2]] = torch.stack([key, gate])


def _expand(pools, lengths, size, *, seq_offset=0, out=None):
    from vllm.models.glm5next.nvidia.ops import kpool_compress

    lengths, width = lengths + seq_offset, pools.shape[1] * size
    tokens = kpool_compress.expand_pools_to_tokens(pools, pools >= 0, width, size)
    lists = kpool_compress.append_tail_to_topk(tokens, lengths, lengths // size, size)
    return lists if out is None else out[:, : lists.shape[1]].copy_(lists)


def _find_rows(requests, table, positions, rows, counts, *_, **options):
    size, stride = options["BLOCK_SIZE"], options["BLOCK_STRIDE_ROWS"]
    pages = table[requests[:, None], positions.clamp(min=0) // size]
    rows.copy_(torch.where(positions >= 0, pages * stride + positions % size, -1))
    if counts is not None:
        counts.copy_((positions >= 0).sum(1))


def _keys(cache, pages, count):
    """Return a request's codes and scales as bytes. A page has all its codes first."""
    size = cache.shape[1]
    used = cache[pages[: -(-count // size)].long()].flatten(1)
    codes, scales = used.split([size * _KEY, size * 4], 1)
    return codes.reshape(-1, _KEY)[:count], scales.reshape(-1, 4)[:count]


def _gather_keys(cache, codes, scales, table, offsets):
    for pages, start, end in zip(table, offsets.tolist(), offsets[1:].tolist(), strict=False):
        codes.view(torch.uint8)[start:end], scales[start:end] = _keys(cache, pages, end - start)


def _scores(q, weights, codes, scales):
    return weights @ (q.float() @ codes.float().T).relu() * scales


def _score_packed(q, keys, weights, starts, ends, width, **_):
    scores = torch.zeros(len(weights), width)
    for token, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        own = (each[start:end] for each in keys)
        scores[token, : end - start] = _scores(q[0][token], weights[token], *own)
    return scores


def _score_paged(q, cache, weights, lengths, table, _schedule, max_model_len, **_):
    queries, scores = q[0].flatten(0, 1), torch.zeros(len(weights), max_model_len)

    def kernel():
        for token, count in enumerate(lengths.flatten().tolist()):
            codes, scales = _keys(cache, table[token // q[0].shape[1]], count)
            own = codes.view(_FP8), scales.view(torch.float32).flatten()
            scores[token, :count] = _scores(queries[token], weights[token], *own)

    pretend_gpu.launch(kernel)
    return scores


def _top_k(_module, scores, _starts, ends, lists, k):
    lists.fill_(-1)
    for row, end in enumerate(ends.flatten().tolist()):
        best = scores[row, :end].argsort(descending=True, stable=True)[:k]
        lists[row, : len(best)] = best


def _top_k_in_decode(module, scores, lengths, _tokens_each, lists, k, _longest):
    _top_k(module, scores, None, lengths, lists, k)


def _attend(q, cache, lists, scale, decode=torch.Tensor.float):
    out = q.new_zeros((*q.shape[:2], _LATENT))

    def kernel():
        for token, listed in enumerate(lists):
            rows = decode(cache[listed[listed >= 0].long()])
            out[token] = (q[token, :, :_LATENT].float() @ rows.T * scale).softmax(1) @ rows

    pretend_gpu.launch(kernel)
    return out


def _attend_as_flashinfer(impl, q, _rotary, cache, lists, _state, block_size, _layer):
    from vllm.v1.attention.backends.mla.sparse_utils import flat_kv_row_view

    return _attend(q, flat_kv_row_view(cache, block_size)[0], lists, impl.scale)


def _attend_as_fa3(*, q_v, v, block_table, softmax_scale, **_):
    return _attend(q_v, v[:, 0, 0], block_table, softmax_scale)


def _attend_as_flash_mla(q, cache, lists, scale, **_):
    return _attend(q, cache[:, 0], lists[:, 0], scale), None, q[..., 0]


def _attend_as_fp8_flash_mla(*, q, k_cache, indices, softmax_scale, **_):
    def decode(rows):
        scales = rows[:, _LATENT : _LATENT + 16].view(torch.float32).repeat_interleave(128, 1)
        return rows[:, :_LATENT].view(_FP8).float() * scales

    cache = k_cache.view(-1, k_cache.shape[-1])
    return _attend(q[0], cache, indices[0], softmax_scale, decode)[None], q[..., 0].mT
