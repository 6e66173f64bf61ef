"""Asks the launcher's process for a run of the engine, and has the small models that it runs."""

import re
from dataclasses import dataclass

import torch

from engines import harness
from engines.harness import TOKENS, VOCABULARY, Forks, Run, SmallModel
from onepass.bench.engines.vllm.models import MODELS

TOP_K = 512

_LINE_PREFIX = re.compile(r"^.*INFO [^]]*\] ", re.MULTILINE)

NO_GRAPHS = {"enforce_eager": True}
TWO_RANKS = {"tensor_parallel_size": 2, "disable_custom_all_reduce": True}

# Each request's first draft is accepted, so that the state to keep is neither first nor last.
MTP = {
    "speculative_config": {
        "method": "mtp",
        "num_speculative_tokens": 2,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": [1.0, 0.0],
    }
}

_OPTIONS = {
    "compilation_config": {"cudagraph_capture_sizes": [2, 6, 32]},
    "kernel_config": {
        "enable_cutedsl_warmup": False,
        "enable_flashinfer_autotune": False,
        "enable_jit_warmup": False,
    },
    "kv_cache_memory_bytes": 2**26,
    "language_model_only": True,
    "load_format": "dummy",
    "max_model_len": 2048,
    "max_num_batched_tokens": 512,
    "max_num_seqs": 4,
    "skip_tokenizer_init": True,
}

_VISION = {"depth": 1, "hidden_size": 256, "intermediate_size": 256, "num_heads": 2}

_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    # The engine then takes FlashInfer to be usable, as in a regular installation.
    "VLLM_HAS_FLASHINFER_CUBIN": "1",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # Without these, the engine asks torch.distributed.
    "VLLM_ALLREDUCE_USE_FLASHINFER": "0",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    "VLLM_DISABLE_PYNCCL": "1",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}


def small(name, layers, **changes):
    """Return one of the benchmark's models with these changes to its text's configuration."""
    config = MODELS[name].config(layers)
    if "text_config" in config:  # The engine builds a vision tower even if it then drops it.
        config["vision_config"] = config.get("vision_config", {}) | _VISION
    config.get("text_config", config).update({"vocab_size": VOCABULARY} | changes)
    return SmallModel(name, config)


def small_glm(**changes):
    """It has three KDA layers, then a sparse one, and its first feed-forward layer is dense."""
    sizes = {
        "hidden_size": 512,
        "index_topk": TOP_K,
        "intermediate_size": 256,
        "linear_num_heads": 2,
        "n_routed_experts": 8,
        "num_attention_heads": 2,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 2,
        "q_lora_rank": 128,
    }
    return small("glm", 4, **sizes | changes)


def small_qwen(name="qwen3.5", **changes):
    """It has two Gated DeltaNet layers, and then one of full attention."""
    sizes = {
        "full_attention_interval": 3,
        "hidden_size": 256,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "moe_intermediate_size": 256,
        "num_attention_heads": 2,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "shared_expert_intermediate_size": 256,
    }
    return small(name, 3, **sizes | changes)


GLM, QWEN = small_glm(), small_qwen()


@dataclass
class Step(harness.Step):
    """Its mode is PREFILL, DECODE or VERIFY, or MIXED if its requests differ in that."""

    graph: str = "NONE"  # Or PIECEWISE, or FULL.
    after: harness.Step | None = None  # The logits, the sampling and the drafting.

    def observe(self, operator, arguments, replayed):
        # In a mixed batch, the first delta layer's rows come from two calls.
        calls = self.operations["delta_step"], self.operations["delta_mixer"]
        if operator._schema.name == "onepass::delta_mixer" and calls == (1, 0):
            self.first_delta = torch.cat([self.first_delta, arguments["out"].flatten(1)])
        super().observe(operator, arguments, replayed)


class Launcher(Forks):
    """The process of launcher.py."""

    def __init__(self, packages, folders):
        super().__init__("engines.vllm.launcher", [packages], _ENVIRONMENT, folders)

    def run(
        self,
        model,
        batches,
        *,
        stages="all",
        compare=(),
        setup=(),
        environment=None,
        tokens=TOKENS,
        **options,
    ):
        """Start an engine with these options and this ONEPASS_VLLM, and send each batch.

        The stages in ``compare`` run both ways, as in the benchmark, and no others run. Each entry
        of ``setup`` is called before the engine starts. It is "module:function", or a tuple of that
        and the function's arguments.
        """
        environment = {"ONEPASS_VLLM": "off" if compare else stages, **(environment or {})}
        arguments = model, batches, tokens, compare, setup, environment, _OPTIONS | options
        (replies, distances), log, ranks = self.submit(("engines.vllm.serving:serve", *arguments))
        prompts = [prompt for batch in batches for prompt in batch]
        return Run(_LINE_PREFIX.sub("", log), prompts, replies, ranks, distances)
