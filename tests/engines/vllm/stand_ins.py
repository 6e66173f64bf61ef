"""Stands in for the packages and the kernels that vLLM would have beside a GPU.

Its kernels do nothing, except those that keep its books, and those that PyTorch replaces here.
"""

import pkgutil
from functools import partial
from types import SimpleNamespace

import torch

from engines import absent, pretend_gpu, pretend_triton
from engines.pretend_gpu import returning

_PACKAGES = {
    # These hold kernels.
    "cutlass",
    "flashinfer",
    "quack",
    "tilelang",
    "vllm._C_stable_libtorch",
    "vllm._deepselect_C",
    "vllm._flashkda_C",
    "vllm._flashmla_C",
    "vllm._flashmla_extension_C",
    "vllm._moe_C_stable_libtorch",
    "vllm.cumem_allocator",
    "vllm.third_party.deep_gemm",
    "vllm.vllm_flash_attn._vllm_fa2_C",
    "vllm.vllm_flash_attn._vllm_fa3_C",
    # These are imported for features that no test uses.
    "aiohttp",
    "compressed_tensors",
    "cpuinfo",
    "cv2",
    "llguidance",
    "openai_harmony",
    "partial_json_parser",
    "requests",
    "urllib3",
    "uvloop",
    "vllm.compilation.passes",
    "xgrammar",
}

# The namespaces of torch.ops that the engine's compiled libraries would fill.
_LIBRARIES = ("_C", "_C_cache_ops", "_flashkda_C", "_flashmla_C", "_moe_C", "_vllm_fa3_C")

# Triton's interpreter runs every kernel of these modules.
_BOOKKEEPING = (
    "vllm.v1.attention.backends.mla.compressor_utils",
    "vllm.v1.attention.backends.mla.indexer",
    "vllm.v1.worker.*",
)


class _Library(SimpleNamespace):
    """Its operators do nothing, unless they are set."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return absent.anything(name)


def _register_as_function(op_name, op_func, *_, **__):
    """The engine would register its operators for CUDA's tensors only."""
    setattr(torch.ops.vllm, op_name, op_func)


def _normalize(x, weight, eps, offset=0):
    scale = None if weight is None else weight.float() + offset
    return torch.rms_norm(x.float(), x.shape[-1:], scale, eps).to(x.dtype)


def _add_and_normalize(x, residual, weight, eps, offset=0):
    x.copy_(_normalize(residual.add_(x), weight, eps, offset))


def _choose_first_experts(scores, _groups, _chosen_groups, k, *_):
    ids = torch.arange(k, dtype=torch.int32).repeat(len(scores), 1)
    return torch.zeros(ids.shape), ids


class _SparseAttention:
    """FlashInfer's wrapper. Its plan, of which the engine reads the offsets, has no work."""

    _plan_info = (0,) * 18
    plan = returning(None)

    def __init__(self, *_, **__):
        self._planned_backend = SimpleNamespace(_int_workspace_buffer=torch.zeros(4))

    def run(self, q, *_, ckv_scale_arr=None, **__):  # noqa: ARG002 (The engine looks for it.)
        return torch.zeros_like(q)


_DEEP_GEMM = "vllm.third_party.deep_gemm"

# The engine looks at what these return, or later values depend on them. Its other kernels write
# into their arguments.
_KERNELS = {
    "flashinfer.gdn_prefill.chunk_gated_delta_rule": (
        lambda v, initial_state, **_: (torch.zeros_like(v), initial_state)
    ),
    "flashinfer.gemm.fp8_blockscale_gemm_sm90": (
        lambda weight, **others: others["input"].new_zeros(len(others["input"]), len(weight))
    ),
    "flashinfer.mla.BatchMLAPagedAttentionWrapper": _SparseAttention,
    "flashinfer.norm.gemma_fused_add_rmsnorm": partial(_add_and_normalize, offset=1),
    "flashinfer.norm.gemma_rmsnorm": partial(_normalize, offset=1),
    "torch.ops._C.fused_add_rms_norm": _add_and_normalize,
    "torch.ops._C.get_cuda_view_from_cpu_tensor": lambda tensor: tensor,
    "torch.ops._C.rms_norm": lambda out, *args: out.copy_(_normalize(*args)),
    "torch.ops._C.weak_ref_tensor": lambda tensor: tensor,
    "torch.ops._flashkda_C.get_workspace_size": returning(16),
    "torch.ops._moe_C.grouped_topk": _choose_first_experts,
    "torch.ops._vllm_fa3_C.fwd": lambda *args: (args[6], None, None, None),
    "torch.ops._vllm_fa3_C.get_scheduler_metadata": returning(None),
    f"{_DEEP_GEMM}.fp8_fp4_mqa_logits": (
        lambda q, keys, *_, **__: torch.zeros(len(q[0]), len(keys[0]))
    ),
    f"{_DEEP_GEMM}.fp8_fp4_paged_mqa_logits": (
        lambda _q, _cache, weights, *args, **_: torch.zeros(len(weights), args[3])
    ),
    f"{_DEEP_GEMM}.get_mk_alignment_for_contiguous_layout": returning(128),
    f"{_DEEP_GEMM}.get_num_sms": returning(pretend_gpu.H100.multi_processor_count),
    f"{_DEEP_GEMM}.get_paged_mqa_logits_metadata": (
        lambda _lengths, _block, sms, **_: torch.zeros(sms + 1, 2, dtype=torch.int32)
    ),
    f"{_DEEP_GEMM}.transform_sf_into_required_layout": lambda sf, **_: sf,
}

# These are replaced in order, since importing the later ones' modules binds the earlier ones.
_REPLACED = {
    "openai_harmony.Message": dict,  # Pydantic wants a type that it knows.
    "torch.Event": pretend_gpu.Stream,
    "torch.Stream": pretend_gpu.Stream,
    "torch.accelerator.empty_host_cache": returning(None),  # It is newer than our PyTorch.
    "torch.library.register_fake": returning(lambda function: function),
    "vllm.platforms.builtin_platform_plugins": {"cuda": lambda: "vllm.platforms.cuda.CudaPlatform"},
    "vllm.platforms.cuda.CudaPlatformBase.set_device": returning(None),
    "vllm.platforms.cuda._cuda_device_count_stateless": returning(2),
    "vllm.utils.torch_utils.direct_register_custom_op": _register_as_function,
    "vllm.utils.deep_gemm._deep_gemm_nvcc_path": returning("nvcc"),
    "vllm.utils.deep_gemm._nvcc_version": returning((13, 0)),
    "vllm.distributed.device_communicators.flashinfer_all_reduce.get_fi_ar_workspace": (
        returning(None)
    ),
    "vllm.v1.attention.ops.shardq.direct_cp_enabled": returning(False),
    "vllm.v1.sample.ops.topk_topp_triton.apply_top_k_top_p_triton": lambda logits, *_: logits,
    "vllm.model_executor.models.registry._run_in_subprocess": lambda function: function(),
    "vllm.model_executor.kernels.linear.cute_dsl.ll_bf16.LLBf16Gemm.__call__": (
        lambda _kernel, x, weight, *_, **__: x.float() @ weight.float().T
    ),
    # These would only take time.
    "gc.collect": returning(0),
    "vllm.renderers.base.BaseRenderer.warmup": returning(None),
    "vllm.v1.worker.gpu.model_runner.GPUModelRunner._dummy_sampler_run": returning(None),
    "vllm.v1.worker.gpu_worker.kernel_warmup": returning(None),
    "vllm.v1.worker.mamba_utils._TEMPORAL_TILES": 1,
}


def replace(replacements):
    """Set each attribute, which is named by its whole path."""
    for path, value in replacements.items():
        owner, _, name = path.rpartition(".")
        setattr(pkgutil.resolve_name(owner), name, value)


def install():
    """Do this before vLLM's modules are imported, since they bind the names at once."""
    absent.install(_PACKAGES, {})
    pretend_triton.install()
    pretend_triton.interpret_modules(*_BOOKKEEPING)
    for name in _LIBRARIES:
        setattr(torch.ops, name, _Library())
    replace(_KERNELS | _REPLACED)
