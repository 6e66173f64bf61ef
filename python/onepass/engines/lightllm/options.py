"""The engine's options that, by a reading of its source, leave the stages valid.

An option that is in neither list must have its default. Types and layouts are not judged here:
each stage asks its operations.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from onepass.engines.stage import Values

_ANY_VALUE = (
    # Serving, and what is logged or measured.
    "*_parser",
    "chat_template",
    "detail_log",
    "disable_shm_warning",
    "enable_monitor_auth",
    "enable_mps",
    "enable_profiling",
    "eos_id",
    "grouping_key",
    "health_monitor",
    "host",
    "httpserver_workers",
    "hypercorn_config",
    "job_name",
    "metric_gateway",
    "pd_node_id",  # The server draws one in every mode.
    "port",
    "push_interval",
    "tokenizer_mode",
    "use_tgi_api",
    "weight_version",
    "zmq_mode",
    # Loading.
    "data_type",
    "expert_dtype",
    "model_*",
    "quant_*",
    "trust_remote_code",
    # Scheduling.
    "*chunked_prefill*",
    "batch_max_tokens",
    "disable_aggressive_schedule",
    "enable_prefill_decode_mixed",
    "max_req_total_len",
    "performance_mode",
    "router_*",
    "running_max_req_size",
    "schedule_time_interval",
    # Graphs.
    "*cudagraph*",
    "graph_*",
    # Caches. Saved states are copied from and to the pools between passes.
    "*_dynamic_prompt_cache",
    "*cpu_cache*",
    "*disk_cache*",
    "cpu_kv_cache_shm_id",
    "kv_quant_calibration_config_path",
    "linear_att_*",
    "llm_kv_*",
    "max_total_token_num",
    "mem_fraction",
    # Ranks. Each of them still sees every token of its batch.
    "child_ips",  # The first of several nodes adds the others' addresses.
    "config_server_*",
    "disable_*_allreduce",
    "dp",
    "dp_balancer",
    "multinode_*",
    "nccl_*",
    "nnodes",
    "node_rank",
    "tp",
    "use_config_server_to_init_nccl",
    # Drafts.
    "mtp_draft_model_dir",
    "mtp_step",
    # Images and sound, which other processes encode.
    "*_image_*",
    "afs_embed_capacity",
    "audio_*",
    "cache_capacity",
    "disable_audio",
    "disable_vision",
    "embed_cache_storage_size",
    "enable_multimodal*",
    "multi_modal_cache_shm_id",
    "visual_*",
    "vit_*",
    # Stages that stay the engine's, or that check its choice themselves.
    "enable_fused_shared_experts",
    "enable_prompt_logprobs",
    "first_token_constraint_mode",
    "llm_*_att_backend",
    "output_constraint_mode",
    "penalty_counter_mode",
    "sampling_backend",
)

_SOME_VALUES: Values = {"mtp_mode": ("eagle_with_att", "vanilla_with_att")}


def unknown_options(
    options: Mapping[str, object], defaults: Mapping[str, object], own_values: Values
) -> list[str]:
    """Return the flags that differ from their defaults, and that no list knows."""
    known = {**_SOME_VALUES, **own_values}
    return [
        f"--{name}"
        for name, value in options.items()
        if value != defaults.get(name)
        and value not in known.get(name, ())
        and not any(fnmatchcase(name, pattern) for pattern in _ANY_VALUE)
    ]
