"""The engine's options that, by a reading of its source, leave the plugin's stages valid.

The lists say what is safe rather than what is not, so an option that nobody has thought about
leaves the engine stock. Types and layouts are not judged here: each stage asks its operations.
"""

from fnmatch import fnmatchcase
from typing import Any

from onepass.engines.stage import Values

# No option in these groups changes how a layer runs on the tensors that it is given.
_NEUTRAL_GROUPS = {"device", "mm", "observability", "schedule", "serving"}
# These are among them, but watch submodules that a fused stage never calls.
_WATCHERS = ("debug_tensor_dump_", "forward_hooks", "msprobe_")

_ANY_VALUE = (
    # Loading.
    "context_length",
    "download_dir",
    "dtype",
    "json_model_override_args",
    "load_format",
    "model_checksum",
    "model_loader_extra_config",
    "model_path",
    "quantization",
    "revision",
    "trust_remote_code",
    "weight_loader_*",
    # Graphs.
    "cuda_graph_bs_*",
    "cuda_graph_max_bs_*",
    "disable_*cuda_graph*",
    # Caches.
    "disable_radix_cache",
    "kv_cache_dtype",
    "mamba_radix_cache_strategy",
    "mamba_ssm_dtype",
    "mamba_track_interval",
    "radix_eviction_policy*",
    # Ranks. Each of them still sees every token of its batch.
    "disable_custom_all_reduce",
    "dist_*",
    "dp_size",
    "enable_nccl_nvls",
    "enable_p2p_check",
    "enforce_disable_flashinfer_allreduce_fusion",
    "ep_size",
    "flashinfer_allreduce_fusion_backend",
    "load_balance_method",
    "nccl_port",
    "nnodes",
    "node_rank",
    "pre_warm_nccl",
    "tp_size",
    # Drafts.
    "speculative_accept_threshold_*",
    "speculative_draft_attention_backend",
    "speculative_draft_kv_cache_dtype",
    "speculative_draft_load_format",
    "speculative_draft_model_*",
    "speculative_moe_runner_backend",
    "speculative_num_draft_tokens",
    "speculative_num_steps",
    # Stages that stay the engine's, or that check its choice themselves.
    "*_shared_experts_fusion",
    "disable_flashinfer_autotune",
    "enable_custom_logit_processor",
    "enable_fp32_lm_head",
    "enable_return_routed_experts",
    "grammar_backend",
    "moe_runner_backend",
    "sampling_backend",
)

_SOME_VALUES: Values = {
    "cuda_graph_backend_decode": ("full", "disabled"),
    "cuda_graph_backend_prefill": ("breakable", "disabled"),
    "speculative_algorithm": ("EAGLE", "NEXTN"),
    "speculative_eagle_topk": (1,),
}


def unknown_options(server_args: Any, own_values: Values) -> list[str]:
    """Return the flags that the operator has set, and that neither a list nor the family knows."""
    # This record holds what was typed. The engine keeps the values that it derives elsewhere.
    defaults = type(server_args)(model_path=server_args.model_path)
    known = {**_SOME_VALUES, **own_values}
    return [
        f"--{name.replace('_', '-')}"
        for name, group in server_args._NS_BY_FIELD.items()
        if (group not in _NEUTRAL_GROUPS or name.startswith(_WATCHERS))
        and not name.startswith("_")
        and (value := getattr(server_args, name)) != getattr(defaults, name)
        and value not in known.get(name, ())
        and not any(fnmatchcase(name, pattern) for pattern in _ANY_VALUE)
    ]
