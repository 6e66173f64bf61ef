"""Runs SGLang's engine on the pretend GPU, once for each folder that is named on standard input.

The folder holds a model's ``config.json`` and a ``job.json``. It gets the engine's ``log``, and the
steps of each rank, and then the job's exit status is printed. Importing SGLang takes longer than a
job, so each job is a fork of this process.
"""

import importlib
import json
import multiprocessing
import os
import pkgutil
import sys
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch

from engines import pretend_gpu
from engines.sglang import computing, stand_ins
from engines.sglang.runs import TOKENS, Step
from onepass.bench.engines.model import FEWEST_LAYERS
from onepass.bench.engines.models import MODELS
from onepass.bench.engines.probe import Setup
from onepass.bench.engines.sglang.engine import generate, status
from onepass.bench.engines.sglang.probe import SchedulerProbe
from onepass.engines import plugin
from onepass.engines.sglang.planning import PLUGIN

_SECONDS_PER_JOB = 300  # Ranks that disagree on a collective would wait for each other.
_MODEL_FILES = ("deepseek_v4*", "glm5_next*", "llama", "qwen2", "qwen3", "qwen3_5*", "qwen3_next*")
_PRELOADED = (
    "entrypoints.engine",
    "layers.attention.deepseek_v4_backend",
    "layers.attention.dsa_backend",
    "layers.attention.linear.gdn_backend",
    "layers.attention.linear.kda_backend",
    "models.registry",
)


class Diary:
    """Writes down the forward passes of a rank's target model. Its start-up makes none."""

    def __init__(self, folder):
        self.folder = folder
        self.steps = []
        self.between = Step("BETWEEN", {})

    def forward(self, forward, runner, batch, *args, **kwargs):
        if runner.is_draft_worker:
            return forward(runner, batch, *args, **kwargs)
        step = Step(batch.forward_mode.name, dict(zip(batch.rids, _positions(batch), strict=True)))
        step.rows = runner.req_to_token_pool.req_to_token[batch.req_pool_indices]
        step.before = self.between.operations
        pretend_gpu.observers[:] = [step.observe]
        result = forward(runner, batch, *args, **kwargs)
        self.between = Step("BETWEEN", {})
        pretend_gpu.observers[:] = [self.between.observe]
        self.steps.append(step)
        torch.save(self.steps, self.folder / f"rank{torch.distributed.get_rank()}.pt")
        return result


def _positions(batch):
    lengths = batch.seq_lens.tolist()
    if batch.forward_mode.is_decode():
        return [range(length - 1, length) for length in lengths]
    if batch.forward_mode.is_target_verify():
        return [range(length, length + batch.spec_info.draft_token_num) for length in lengths]
    return list(map(range, batch.extend_prefix_lens.tolist(), lengths))


def _draw_weights(model, module, *_, **__):
    """The engine's own dummy weights are so small that a state would hardly affect a result."""
    model.draw_weights(module, for_comparing=True)
    for name, weight in module.state_dict().items():
        if "lm_head" in name:
            weight.zero_()  # The model then says nothing but token 0, so a test knows its text.


def serve(folder):
    """Be the engine's front process, which loads the plugins and then forks the schedulers."""
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    with (folder / "log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    job = json.loads((folder / "job.json").read_text())
    os.environ[PLUGIN.switch] = job["stages"]
    os.environ.update(job["environment"])
    HookRegistry.register(
        "sglang.srt.model_executor.model_runner.ModelRunner.forward",
        Diary(folder).forward,
        HookType.AROUND,
    )
    model = MODELS[job["model"]]
    if job["compare"]:
        if "router" in job["compare"]:
            stand_ins.run_routers()
        else:
            computing.run_layers()
        if job["fault"]:
            name, *arguments = job["fault"]
            getattr(computing, name)(*arguments)
        setup = Setup(
            "both",
            model,
            FEWEST_LAYERS,
            for_comparing=True,
            free_routing=True,
            both_ways=job["compare"],
        )
        SchedulerProbe(setup).register()
    else:
        HookRegistry.register(
            "sglang.srt.model_loader.weight_utils.initialize_dummy_weights",
            partial(_draw_weights, model),
            HookType.REPLACE,
        )
    engine = Engine(model_path=str(folder), **job["options"])
    try:
        replies = [each for batch in job["batches"] for each in generate(engine, batch, TOKENS)]
        distances = status(engine)["distances"] if job["compare"] else {}
    finally:
        engine.shutdown()
    (folder / "replies.json").write_text(json.dumps([replies, distances]))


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

    # A spawned scheduler would have neither the pretend GPU nor the stand-ins.
    multiprocessing.set_start_method("fork")
    multiprocessing.set_start_method = pretend_gpu.returning(None)
    for line in sys.stdin:
        job = multiprocessing.Process(target=serve, args=[Path(line.strip())])
        job.start()
        job.join(_SECONDS_PER_JOB)
        print(job.exitcode, flush=True)


if __name__ == "__main__":
    main()
