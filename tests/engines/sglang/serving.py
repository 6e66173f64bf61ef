"""One run of the engine, in a fork of the launcher's process."""

import json
import os
from functools import partial
from pathlib import Path

from engines import pretend_gpu
from engines.harness import TOKENS, save_steps
from engines.sglang import computing, stand_ins
from engines.sglang.runs import Step
from onepass.bench.engines.model import FEWEST_LAYERS
from onepass.bench.engines.models import MODELS
from onepass.bench.engines.probe import Setup
from onepass.bench.engines.sglang.engine import generate, status
from onepass.bench.engines.sglang.probe import SchedulerProbe


class Diary:
    """Writes down the forward passes of a rank's target model. Its start-up makes none."""

    def __init__(self):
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
        save_steps(self.steps, Path.cwd())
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


def _run_both_ways(model, stages, fault):
    if "router" in stages:
        stand_ins.run_routers()
    else:
        computing.run_layers()
    if fault:
        name, *arguments = fault
        getattr(computing, name)(*arguments)
    freely = {"for_comparing": True, "free_routing": True}
    SchedulerProbe(Setup("both", model, FEWEST_LAYERS, both_ways=stages, **freely)).register()


def serve(model, batches, environment, compare, fault, options):
    """Be the engine's front process, which loads the plugins and then forks the schedulers."""
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    os.environ.update(environment)
    Path("config.json").write_text(json.dumps(model.config))
    HookRegistry.register(
        "sglang.srt.model_executor.model_runner.ModelRunner.forward",
        Diary().forward,
        HookType.AROUND,
    )
    if compare:
        _run_both_ways(MODELS[model.name], compare, fault)
    else:
        HookRegistry.register(
            "sglang.srt.model_loader.weight_utils.initialize_dummy_weights",
            partial(_draw_weights, MODELS[model.name]),
            HookType.REPLACE,
        )
    engine = Engine(model_path=str(Path.cwd()), **options)
    try:
        facts = [x["meta_info"] for batch in batches for x in generate(engine, batch, TOKENS)]
        distances = status(engine)["distances"] if compare else {}
    finally:
        engine.shutdown()
    return [{"id": each["id"], "cached": each["cached_tokens"]} for each in facts], distances
