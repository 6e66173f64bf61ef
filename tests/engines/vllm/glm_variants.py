"""Logs why GLM's stages would stay stock with one thing changed, and when its own layers run."""

import json
from unittest.mock import patch

import torch

from engines.vllm.serving import wrap
from onepass.engines.vllm import when_pools_are_bound
from onepass.engines.vllm.planning import PLUGIN
from onepass.engines.vllm.runner import runners

STAGES = ("hyper", "sparse", "indexer", "mla")


def watch_stock_layers():
    """Log each call of a kernel that only the engine's own sparse layer has."""
    from vllm.model_executor.layers import mla

    def log_and_call(kernel, q, *args):
        kind = "captured" if torch.cuda.is_current_stream_capturing() else "eager"
        print(f"stock layer: {kind} {len(q)}", flush=True)
        return kernel(q, *args)

    wrap(mla, "fused_q_kv_rmsnorm", log_and_call)


def plan_each():
    """This comes before the plugin's own plan, so it sees the engine's methods."""
    when_pools_are_bound(_plan_each)


def _plan_each(worker):
    runner, *_ = runners(worker.model_runner)
    (layer,) = runner.modules("MultiHeadLatentAttentionWrapper")
    attention, first = layer.mla_attn, runner.modules("Glm5NextDecoderLayer")[0]
    as_bytes = attention.kv_cache.view(layer.indexer.k_cache.dtype)
    graphs = runner.config.compilation_config
    variants = {
        "two streams": patch.object(first, "n", 2),
        "hooked read": patch.object(first, "hc_pre", first.hc_pre),
        "rotary": patch.object(layer, "qk_rope_head_dim", 64),
        "gated heads": patch.object(layer, "g_proj", object()),
        "other backend": patch.object(attention, "impl", object()),
        "fp4 rows": patch.object(attention, "kv_cache_dtype", "nvfp4_ds_mla"),
        "fp8 rows": patch.multiple(attention, kv_cache_dtype="fp8", kv_cache=as_bytes),
        "scaled rows": patch.multiple(attention, kv_cache_dtype="fp8", _k_scale_float=2.0),
        "deepseek rows": patch.multiple(attention, kv_cache_dtype="fp8_ds_mla", kv_cache=as_bytes),
        "packed scales": patch("vllm.utils.deep_gemm.mqa_logits_use_mx_scales", lambda: True),
        "no full graphs": patch.object(graphs, "cudagraph_mode", graphs.cudagraph_mode.PIECEWISE),
    }
    left = {}
    for name, variant in variants.items():
        with variant:
            reasons = PLUGIN.plan(runner, STAGES).left
        left[name] = {stage: reasons[stage] for stage in STAGES if stage in reasons}
    print("variants:", json.dumps(left), flush=True)
