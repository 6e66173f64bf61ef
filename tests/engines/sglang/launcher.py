"""Imports SGLang on the pretend GPU, and then serves the tests' jobs."""

import importlib
import multiprocessing
import os
import pkgutil
from fnmatch import fnmatchcase

from engines import harness, pretend_gpu
from engines.sglang import stand_ins
from onepass.engines import plugin

_MODEL_FILES = ("deepseek_v4*", "glm5_next*", "llama", "qwen2", "qwen3", "qwen3_5*", "qwen3_next*")
_PRELOADED = (
    "entrypoints.engine",
    "function_call.function_call_parser",
    "layers.attention.deepseek_v4_backend",
    "layers.attention.dsa_backend",
    "layers.attention.linear.gdn_backend",
    "layers.attention.linear.kda_backend",
    "layers.attention.linear.lightning_backend",
    "models.registry",
    "speculative.eagle_worker_v2",
)


def _is_needed(name):
    return any(fnmatchcase(name, pattern) for pattern in _MODEL_FILES)


def main():
    pretend_gpu.install()
    stand_ins.install()
    plugin.cuda_problem = pretend_gpu.returning(None)
    plugin.compute_capability = pretend_gpu.returning(90)

    # SGLang would import hundreds of other models.
    models = pkgutil.iter_modules(importlib.import_module("sglang.srt.models").__path__)
    others = [model.name for model in models if not _is_needed(model.name)]
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(others)
    for name in _PRELOADED:
        importlib.import_module(f"sglang.srt.{name}")
    for name in ("engines.sglang.serving", "triton.experimental.gluon"):
        importlib.import_module(name)

    # A spawned scheduler would have neither the pretend GPU nor the stand-ins.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = pretend_gpu.returning(None)
    harness.serve_jobs(harness.call_in)


if __name__ == "__main__":
    main()
