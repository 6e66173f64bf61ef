"""The engine's options that, by a reading of its source, leave the plugin's stages valid.

The lists say what is safe rather than what is not, so an option that nobody has thought about
leaves the engine stock. Types and layouts are not judged here: each stage asks its operations.

A worker has only the resolved ``VllmConfig``, so an option is a path in it, and the lists also have
the fields that the engine derives.
"""

from collections.abc import Iterator
from dataclasses import MISSING, field, fields, is_dataclass
from fnmatch import fnmatchcase
from typing import Any

from onepass.engines.stage import Values

_ANY_VALUE = (
    # Nothing here changes how a layer runs on the tensors that it is given.
    "device_config",
    "instance_id",
    "kv_events_config",
    "load_config",
    "logging_config",
    "optimization_level",
    "performance_mode",
    "profiler_config",
    "reasoning_config",
    "scheduler_config",
    "shutdown_timeout",
    "structured_outputs_config",
    "watchdog_config",
    "observability_config.*metrics*",
    "observability_config.*traces*",
    "observability_config.custom_histogram_buckets",
    "observability_config.enable_logging_iteration_details",
    "observability_config.enable_mm_processor_stats",
    # Its mode is not free: what a stage leaves to the engine may first compile while serving.
    "observability_config.jit_monitor_verbose",
    # Loading, tokens and sampling.
    "model_config.*generation_config",
    "model_config.*logprobs*",
    "model_config.*revision",
    "model_config.*tokenizer*",
    "model_config.allowed_*",
    "model_config.config_format",
    "model_config.dtype",
    "model_config.hf_*",
    "model_config.logits_processors",
    "model_config.masked_token_ids",
    "model_config.max_model_len",
    "model_config.model",
    "model_config.model_weights",
    "model_config.multimodal_config",
    "model_config.quantization*",
    "model_config.renderer_num_workers",
    "model_config.seed",
    "model_config.served_model_name",
    "model_config.trust_remote_code",
    "quant_config",
    # Sleep keeps each tensor's address, and no stage has a copy of a weight.
    "model_config.enable_cumem_allocator",
    "model_config.enable_sleep_mode",
    "model_config.sleep_preserve_parameter_names",
    # Graphs and compilation. The plan asks a model itself whether it is compiled.
    "compilation_config",
    "model_config.enforce_eager",
    # Caches.
    "cache_config.block_size",
    "cache_config.cache_dtype",
    "cache_config.enable_extensible_kv_cache",
    "cache_config.enable_mamba_shared_prefix_checkpoint",
    "cache_config.enable_prefix_caching",
    "cache_config.gpu_memory_utilization",
    "cache_config.kv_cache_memory_bytes",
    "cache_config.mamba_*",
    "cache_config.num_gpu_blocks_override",
    "cache_config.prefix_*",
    # Ranks. Each of them still sees every token of its batch.
    "parallel_config.*timeout_seconds",
    "parallel_config.assigned_physical_gpu_ids",
    "parallel_config.data_parallel_master_*",
    "parallel_config.data_parallel_rank_local",
    "parallel_config.disable_custom_all_reduce",
    "parallel_config.disable_nccl_for_dp_synchronization",
    "parallel_config.distributed_executor_backend",
    "parallel_config.enable_expert_parallel",
    "parallel_config.is_moe_model",
    "parallel_config.master_*",
    "parallel_config.max_parallel_loading_workers",
    "parallel_config.nnodes",
    "parallel_config.node_rank",
    "parallel_config.numa_bind*",
    "parallel_config.placement_group",
    "parallel_config.rank",
    "parallel_config.ray_*",
    "parallel_config.tensor_parallel_size",
    "parallel_config.worker_*",
    # The engine fills these in, for kinds of parallelism whose own switches are not listed.
    "parallel_config.data_parallel_size_local",
    "parallel_config.dbo_schedule",
    "parallel_config.dcp_comm_backend",
    "parallel_config.dcp_q_replicate",
    "parallel_config.elastic_ep_max_dp_size",
    "parallel_config.eplb_config",
    # Drafts.
    "speculative_config.*_load_config",
    "speculative_config.*_model_config",
    "speculative_config.*_parallel_config",
    "speculative_config.draft_sample_method",
    "speculative_config.draft_tensor_parallel_size",
    "speculative_config.enforce_eager",
    "speculative_config.index_share_for_mtp_iteration",
    "speculative_config.max_model_len",
    "speculative_config.model",
    "speculative_config.num_speculative_tokens",
    "speculative_config.prompt_lookup_*",
    "speculative_config.quantization",
    "speculative_config.rejection_sample_method",
    "speculative_config.synthetic_acceptance_*",
    # Kernels that stay the engine's, or whose stages check its choice themselves.
    "additional_config.gdn_prefill_backend",
    "additional_config.kda_*",
    "attention_config.backend",
    "attention_config.flash_attn_*",
    "attention_config.mla_prefill_backend",
    "attention_config.sparse_mla_force_mqa",
    "attention_config.sparse_mla_prefill_workspace_factor",
    "attention_config.sparse_mla_shard_q",
    "attention_config.sparse_mla_shard_q_min_tokens",
    "kernel_config.enable_*_autotune",
    "kernel_config.enable_*_warmup",
    "kernel_config.ir_op_priority",
    "kernel_config.linear_backend*",
    "kernel_config.moe_backend",
    "kernel_config.monokernel",
    "kernel_config.sparse_indexer_topk_backend",
    "speculative_config.attention_backend",
    "speculative_config.kv_cache_dtype",
    "speculative_config.moe_backend",
)

_SOME_VALUES: Values = {
    "additional_config.decode_backend": ("auto", "latency_specialized", "stock"),
    "parallel_config.all2all_backend": ("allgather_reducescatter",),
    "parallel_config.enable_batch_sharded_sampling": (False,),
    "speculative_config.draft_decode_context_parallel_size": (1,),
    "speculative_config.method": ("mtp",),
}

# These are None unless the operator sets them. Unlike the others, they may then be safe.
_OPTIONAL_SECTIONS = ("model_config", "speculative_config")


def unknown_options(config: Any) -> list[str]:
    """Return the options that differ from their defaults, and that no list knows."""
    from vllm import envs
    from vllm.config import CompilationMode

    unknown = [path for path, value in _changes(config) if value not in _SOME_VALUES.get(path, ())]
    # Unlike the engine's own modes, this one would compile the model again, with our hooks.
    if config.compilation_config.mode == CompilationMode.STOCK_TORCH_COMPILE:
        unknown.append("compilation_config.mode")
    # Our kernels are chosen by the batch's size, so a row's last bits may depend on the others.
    if envs.VLLM_BATCH_INVARIANT:
        unknown.append("VLLM_BATCH_INVARIANT")
    return unknown


def _changes(section: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the path and the value of each option that is neither at its default nor free.

    No default section is made, since that would log options which the server does not have.
    """
    for name, value, option in _options(section):
        path, make_default = prefix + name, option.default_factory
        if name.startswith("_") or any(fnmatchcase(path, pattern) for pattern in _ANY_VALUE):
            continue
        is_section = is_dataclass(value) or path == "additional_config"
        if is_section and (option.default is not None or path in _OPTIONAL_SECTIONS):
            yield from _changes(value, f"{path}.")
        elif value != (option.default if make_default is MISSING else make_default()):
            yield path, value


def _options(section: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, the value and the dataclass field of each option that can be passed."""
    from vllm.config.utils import get_field

    if isinstance(section, dict):
        yield from ((name, value, field(default=None)) for name, value in section.items())
        return
    for name in (each.name for each in fields(section) if each.init):
        if (option := get_field(type(section), name)).init:
            yield name, getattr(section, name), option
