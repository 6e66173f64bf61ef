"""Makes the engine's linear and sparse layers compute, by PyTorch, so that they can be compared."""

from functools import partial

import torch

from engines import pretend_triton
from onepass.engines import products
from onepass.engines.sglang.glm import mla
from onepass.engines.sglang.glm.indexer import Indexer


def run_layers():
    """Replace the kernels that those layers call, and give each attention a random input."""
    from sglang.srt.layers import layernorm
    from sglang.srt.layers.attention import dsa_backend
    from sglang.srt.layers.attention.dsa.dsa_indexer_kpool import IndexerKPool
    from sglang.srt.layers.quantization import fp8_utils
    from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
    from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA

    layernorm.RMSNorm.forward_cuda = _norm(layernorm.RMSNorm.forward_native)
    for name in ("deepgemm_w8a8_block_fp8_linear_with_fallback", "triton_w8a8_block_fp8_linear"):
        setattr(fp8_utils, name, _block_product(name))
    MLATokenToKVPool._scatter_mla_rows = _store_rows
    dsa_backend.DeepseekSparseAttnBackend._forward_fa3 = _attend_as_fa3
    dsa_backend.DeepseekSparseAttnBackend._forward_tilelang = _attend_as_tilelang
    IndexerKPool.forward_cuda = _select
    pretend_triton.interpret("_kpool_decode_update_and_maybe_write_cache_kernel")
    initialize = DeepseekV2AttentionMLA.__init__

    def initialize_and_watch(module, *args, **kwargs):
        initialize(module, *args, **kwargs)
        module.register_forward_pre_hook(_draw_input, with_kwargs=True)

    DeepseekV2AttentionMLA.__init__ = initialize_and_watch


def negate(projection):
    """Make onepass, but not the engine, misread the scales of this projection of each layer."""
    read, make_hooks, spoiled = products.weight_of, mla._hooks, set()

    def note_layers(layers, *args):
        spoiled.update(getattr(layer.module, projection) for layer in layers)
        return make_hooks(layers, *args)

    def misread(part):
        if part not in spoiled:
            return read(part)
        codes, scales = read(part)
        return codes, -scales

    products.weight_of, mla._hooks = misread, note_layers


def bypass_latents():
    """Make the engine's layers get their latents in a way that the comparison does not know."""
    from sglang.srt.models.deepseek_common.attention_forward_methods import forward_mla

    other = type(forward_mla.get_attn_tp_context())()
    forward_mla.get_attn_tp_context = lambda: other


def _draw_input(_module, _args, kwargs):
    kwargs["hidden_states"].normal_()  # The kernels before it may have done nothing.


def _norm(native):
    return lambda norm, x, residual=None, *_, **__: native(norm, x, residual)


def _block_product(name):
    def product(weight, weight_scale, bias=None, act_scale_ue8m0=False, **others):
        x = others["input"]
        groups = x.float().unflatten(-1, (-1, 128))
        largest = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10)
        scales, inverses = largest / 448, largest.reciprocal() * 448
        if act_scale_ue8m0:
            scales = scales.log2().ceil().exp2()
            inverses = scales.reciprocal()
        codes = (groups * inverses).clamp(-448, 448).to(weight.dtype)
        blocks = weight_scale.repeat_interleave(128, 0).repeat_interleave(128, 1)
        result = (codes.float() * scales).flatten(-2) @ (weight.float() * blocks[: len(weight)]).T
        return (result if bias is None else result + bias).to(x.dtype)

    product.__name__ = name
    return product


def _store_rows(_pool, cache, rows, latent, *_, **__):
    padding = cache[0].clone()
    cache[rows] = latent.reshape(len(rows), 1, -1)
    cache[0] = padding  # The engine's kernel skips it.


def _attend(q, cache, lists, scale, rounded=lambda probabilities: probabilities):
    rows = cache[:, 0].float()[lists.long().clamp(min=0)]
    scores = (q.float() @ rows.mT * scale).masked_fill(lists[:, None] < 0, -torch.inf)
    powers = (scores - scores.amax(2, keepdim=True)).exp()
    return (rounded(powers) @ rows / powers.sum(2, keepdim=True)).nan_to_num().to(q.dtype)


def _attend_as_fa3(_backend, *, q_nope, kv_cache, page_table, cache_seqlens, sm_scale, **_):
    counts = torch.arange(page_table.shape[1]) < cache_seqlens[: len(q_nope), None]
    return _attend(q_nope, kv_cache, page_table.where(counts, -1), sm_scale)


def _attend_as_tilelang(_backend, *, q_all, kv_cache, page_table_1, sm_scale, **_):
    """On an FP8 cache, that kernel rounds the queries and the probabilities to e4m3 too."""
    if kv_cache.dtype != torch.float8_e4m3fn:
        return _attend(q_all, kv_cache, page_table_1, sm_scale)
    q = _to_e4m3(q_all)
    return _attend(q, kv_cache, page_table_1, sm_scale, lambda each: _to_e4m3(448 * each) / 448)


def _to_e4m3(values):
    return values.to(torch.float8_e4m3fn).to(values.dtype)


def _select(module, **arguments):
    """The engine's indexer has a dozen kernels, so the stage that replaces them stands in.

    Only the engine can say what a draft step stores, so there its own kernel appends the keys.
    """
    from sglang.srt.model_executor.forward_context import get_attn_backend

    batch = arguments["forward_batch"]
    backend = get_attn_backend().resolve(batch.forward_mode)
    indexer = Indexer(module, backend)

    def append_as_the_engine(_requests, keys, gates):
        metadata = backend.get_indexer_metadata(module.layer_id, batch)
        normalized = module.k_norm.forward_native(keys)
        places = batch.positions, batch, module.layer_id, metadata
        return partial(module._compress_write_decode, normalized, gates, *places)

    if batch.forward_mode.is_decode() and backend.speculative_num_steps:
        indexer.append = append_as_the_engine
    return indexer.forward(**arguments)
