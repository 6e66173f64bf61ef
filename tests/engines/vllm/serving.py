"""One run of the engine, in a fork of the launcher's process."""

import json
import os
from pathlib import Path

from engines import harness, pretend_gpu
from engines.vllm.runs import Step
from onepass.bench.engines.probe import Setup
from onepass.bench.engines.vllm.models import MODELS
from onepass.bench.engines.vllm.probe import WorkerProbe


def wrap(owner, method, wrapper):
    """Make a class's method call ``wrapper(original, self, ...)``."""
    original = getattr(owner, method)
    setattr(owner, method, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


class Diary:
    """Writes down a rank's steps. Those of its start-up are dropped."""

    def __init__(self):
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner
        from vllm.v1.worker.gpu_worker import Worker

        self._steps = None
        wrap(Worker, "compile_or_warm_up_model", self._start_up)
        wrap(GPUModelRunner, "prepare_inputs", self._prepare)
        wrap(GPUModelRunner, "sample_tokens", self._sample)

    def _start_up(self, start_up, worker):
        result = start_up(worker)
        self._steps = []
        return result

    def _prepare(self, prepare, runner, schedule, requests, graph, *args):
        batch = prepare(runner, schedule, requests, graph, *args)
        if self._steps is not None:
            step = Step(_mode(batch, schedule), _positions(batch), graph=graph.cg_mode.name)
            self._steps.append(step)
            pretend_gpu.observers.append(step.observe)
        return batch

    def _sample(self, sample, *args):
        if not self._steps:
            return sample(*args)
        step = self._steps[-1]
        step.after = harness.Step("AFTER", {})
        pretend_gpu.observers[pretend_gpu.observers.index(step.observe)] = step.after.observe
        result = sample(*args)
        pretend_gpu.observers.remove(step.after.observe)
        harness.save_steps(self._steps, Path.cwd())
        return result


def _mode(batch, schedule):
    drafting = schedule.scheduled_spec_decode_tokens
    modes = {
        "PREFILL" if is_prefilling else "VERIFY" if request in drafting else "DECODE"
        for request, is_prefilling in zip(batch.req_ids, batch.is_prefilling_np, strict=True)
    }
    return modes.pop() if len(modes) == 1 else "MIXED"


def _positions(batch):
    """The engine adds a random suffix to a request's id."""
    ends, counts = batch.seq_lens.tolist(), batch.num_scheduled_tokens.tolist()
    return {
        request.partition("-")[0]: range(end - count, end)
        for request, end, count in zip(batch.req_ids, ends, counts, strict=False)
    }


class _Probe(WorkerProbe):
    def draw_weights(self, module):
        super().draw_weights(module)
        for name, weight in module.state_dict().items():
            if "lm_head" in name or "shared_head.head" in name:
                weight.zero_()  # The model then says nothing but token 0, so a test knows its text.


def _list_pools(initialize, runner, *args, **kwargs):
    """The engine copies blocks only within the pools on its device, and ours are on the CPU."""
    initialize(runner, *args, **kwargs)
    runner.kv_caches = list(getattr(runner, "kv_caches_by_layer", {}).values())


def serve(model, batches, tokens, compare, setup, environment, options):
    from vllm import LLM, SamplingParams
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.gpu_worker import Worker

    os.environ.update(environment)
    Path("config.json").write_text(json.dumps(model.config))
    side, shape = "both" if compare else "onepass", MODELS[model.name]
    probe = _Probe(Setup(side, shape, 0, for_comparing=True, free_routing=True, both_ways=compare))
    probe.register()
    Worker.distances = lambda _: probe.status()["distances"]  # A rank may have its own process.
    wrap(GPUModelRunner, "initialize_kv_cache", _list_pools)
    Diary()
    for job in setup:
        harness.call(job)
    engine = LLM(str(Path.cwd()), **options)
    sampling = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    try:
        replies = [
            {"id": x.request_id, "cached": x.num_cached_tokens, "tokens": x.outputs[0].token_ids}
            for batch in batches
            for x in engine.generate(batch, sampling, use_tqdm=False)
        ]
        return replies, engine.collective_rpc("distances")[-1]
    finally:
        engine.llm_engine.engine_core.shutdown()
