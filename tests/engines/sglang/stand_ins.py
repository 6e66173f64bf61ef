"""Stands in for the packages and the kernels that SGLang would have beside a GPU.

Its kernels do nothing, except those that keep its books: they allocate rows, and copy states.
"""

import gc
import os
import time
from types import SimpleNamespace

import torch

from engines import absent, pretend_gpu, pretend_triton
from engines.pretend_gpu import returning

_PACKAGES = {
    # These hold kernels.
    "deep_gemm",
    "flash_mla",
    "sgl_kernel",
    "tilelang",
    "tvm_ffi",
    # These are imported for features that no test uses.
    "aiohttp",
    "blake3",
    "compressed_tensors",
    "dill",
    "gguf",
    "jsonschema",
    "partial_json_parser",
    "referencing",
    "requests",
    "sentencepiece",
    "urllib3",
    "uvicorn",
    "xgrammar",
}

# Triton's interpreter runs these.
_BOOKKEEPING = {
    "_fused_conv_window_scatter_multi_kernel",
    "_fused_conv_window_scatter_with_mask_kernel",
    "_fused_dsa_decode_metadata_kernel",
    "_fused_dsa_decode_metadata_kpool_kernel",
    "_fused_dsa_target_verify_metadata_kernel",
    "_fused_dsa_target_verify_metadata_kpool_kernel",
    "_fused_mamba_state_scatter_with_mask_kernel",
    "_fused_replay_state_indices_kernel",
    "_fused_slot_clear_kernel",
    "_fused_slot_copy_kernel",
    "_verify_commit_outputs_kernel",
    "alloc_decode_kernel",
    "alloc_extend_kernel",
    "assign_draft_cache_locs_contiguous",
    "assign_extend_cache_locs",
    "assign_extend_cache_locs_uniform",
    "assign_req_to_token_pool",
    "compute_position_kernel",
    "get_and_clear_swa_pages_kernel",
    "get_last_loc_kernel",
    "track_mamba_state_if_needed_kernel",
    "write_req_to_token_pool_triton",
}


def _accept_one_draft(predicts, accept_index, accept_token_num, target_predict, **_):
    """Reject each request's other drafts, so that the state to keep is neither first nor last."""
    predicts.copy_(target_predict.flatten())
    accept_index[:, :2] = torch.arange(len(predicts)).view_as(target_predict)[:, :2]
    accept_token_num.fill_(1)


def _register_as_function(op_name, op_func, **_):
    """The engine would register its operators for CUDA's tensors only."""
    setattr(torch.ops.sglang, op_name, op_func)


def _select_row_zero(score, topk, **_):
    return torch.zeros(len(score), topk, dtype=torch.int32)


def _be_absent(*_, **__):
    """The engine then copies a draft graph's lengths and pages by PyTorch."""
    raise ImportError


def _plan_no_compression():
    def plan(width):
        return torch.zeros(1, width, dtype=torch.uint8)

    return SimpleNamespace(
        plan_decode=lambda *_: plan(16), plan_prefill=lambda *_: (plan(16), plan(8))
    )


def _regroup(qkvz, beta_and_gate, key_heads, value_heads, key_size, value_size):
    """Put Qwen3-Next's projections in order, which Triton's interpreter would do slowly."""
    values = value_heads // key_heads * value_size
    *qkv, z = qkvz.unflatten(1, (key_heads, -1)).split((key_size, key_size, values, values), 2)
    beta, gate = beta_and_gate.unflatten(1, (key_heads, -1)).chunk(2, 2)
    in_order = torch.cat([each.flatten(1) for each in qkv], 1)
    return in_order, z.reshape(-1, value_heads, value_size), beta.flatten(1), gate.flatten(1)


# The engine looks at what these return. Its other kernels write into their arguments.
_IN_PACKAGES = {
    "deep_gemm.fp8_mqa_logits": lambda q, keys, *_, **__: torch.zeros(len(q), len(keys[0])),
    "deep_gemm.fp8_paged_mqa_logits": lambda q, *args, **_: torch.zeros(len(q), args[5]),
    "deep_gemm.get_num_sms": returning(pretend_gpu.H100.multi_processor_count),
    "deep_gemm.get_paged_mqa_logits_metadata": lambda *_, **__: torch.zeros(1, dtype=torch.int32),
    "flash_mla.flash_mla_sparse_fwd": lambda q, *_, **__: (torch.zeros_like(q), None, None),
    "flash_mla.flash_mla_with_kvcache": lambda q, **_: (torch.zeros_like(q), None),
    "flash_mla.flash_mla_interface.FlashMLASchedMeta": SimpleNamespace,
    "flash_mla.get_mla_metadata": lambda: (SimpleNamespace(), None),
    "sgl_kernel.fast_topk_transform_fused": _select_row_zero,
    "sgl_kernel.gemma_rmsnorm": lambda x, *_, **__: torch.rms_norm(x, x.shape[-1:]),
    "sgl_kernel.rmsnorm": lambda x, weight, eps, **_: torch.rms_norm(x, x.shape[-1:], weight, eps),
    "xgrammar.StructuralTag": dict,  # Pydantic wants a type that it knows.
}

# These are replaced in order, since importing the later ones' modules calls the first.
_IN_ENGINE = {
    "srt.utils.custom_op.direct_register_custom_op": _register_as_function,
    "kernels.jit.utils.compile.loader.load_jit": returning(absent.anything("kernels")),
    "kernels.jit.utils.occupancy.get_max_active_clusters": returning(16),
    "kernels.ops.attention.dsa.fused_metadata_copy.fused_metadata_copy_cuda": _be_absent,
    "kernels.ops.attention.dsa.tilelang_kernel.tilelang_sparse_fwd": (
        lambda q, **_: torch.zeros_like(q)[None]
    ),
    "kernels.ops.attention.dsv4.compress._jit_compress_plan_module": _plan_no_compression,
    "kernels.ops.attention.flash_attention.flash_attn_with_kvcache": (
        lambda qv, **_: torch.zeros_like(qv)
    ),
    "kernels.ops.attention.triton_gdn_fused_proj.fused_qkvzba_split_reshape_cat": _regroup,
    "kernels.ops.speculative.tree.verify_tree_greedy": _accept_one_draft,
    "srt.layers.attention.dsa.dsa_indexer_kpool._mqa_logits_row_chunks": (
        lambda num_rows, **_: (slice(0, num_rows),)
    ),
    "srt.layers.dual_gemm.DualGemm._select_mode": returning(None),
    "srt.managers.scheduler.Scheduler.maybe_sleep_on_idle": lambda _: time.sleep(0.02),
    "srt.mem_cache.pool_host.common._cuda_host_register": returning(None),
    "srt.model_executor.runner_backend.full_cuda_graph_backend._upload_cuda_graph": returning(None),
}


def install():
    """Do this before SGLang's modules are imported, since they bind the names at once."""
    absent.install(_PACKAGES, _IN_PACKAGES)
    # Each capture of graphs would walk all that is imported.
    gc.collect = gc.get_freeze_count = returning(0)
    pretend_triton.install()
    pretend_triton.interpret(*_BOOKKEEPING)

    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for path, function in _IN_ENGINE.items():
        HookRegistry.register(f"sglang.{path}", function, HookType.REPLACE)
        HookRegistry.apply_hooks()


def run_routers():
    """Make the engine's routers compute, by its Triton kernel and by PyTorch, on random input."""
    from sglang.kernels.ops.moe import moe_fused_gate
    from sglang.srt.models import deepseek_v2

    def draw_input(module, args):
        if hasattr(module, "topk") and hasattr(module, "experts"):
            args[0].normal_()  # The norm before it has done nothing.

    torch.nn.modules.module.register_module_forward_pre_hook(draw_input)
    deepseek_v2.tiny_router_gemm_max_tokens = returning(-1)
    pretend_triton.interpret("_router_triton_kernel")
    moe_fused_gate.is_arch_support_pdl = returning(False)
    os.environ["SGLANG_OPT_USE_FUSED_HASH_TOPK"] = "0"
