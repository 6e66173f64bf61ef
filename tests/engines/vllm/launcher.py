"""Imports vLLM on the pretend GPU, and then calls each job's function in the job's folder."""

import importlib

from engines import harness, pretend_gpu
from engines.vllm import stand_ins
from onepass.engines import plugin

_PRELOADED = (
    "compilation.backends",
    "entrypoints.common.cli_args",
    "entrypoints.llm",
    "model_executor.layers.quantization.fp8",
    "model_executor.layers.quantization.modelopt",
    "model_executor.layers.quantization.quark.quark",
    "models.glm5next",
    "models.qwen3_5",
    "v1.attention.backends.flash_attn",
    "v1.attention.backends.flashinfer",
    "v1.attention.backends.flex_attention",
    "v1.engine.core",
    "v1.worker.gpu.model_states.mamba_hybrid",
    "v1.worker.gpu.spec_decode.mtp.speculator",
    "v1.worker.gpu_worker",
)


def import_engine():
    pretend_gpu.install()
    stand_ins.install()
    plugin.cuda_problem = pretend_gpu.returning(None)
    plugin.compute_capability = pretend_gpu.returning(90)
    for name in _PRELOADED:
        importlib.import_module(f"vllm.{name}")


if __name__ == "__main__":
    import_engine()
    harness.serve_jobs(harness.call_in)
