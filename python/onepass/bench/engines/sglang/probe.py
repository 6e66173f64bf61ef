"""Hooks the probe into SGLang's scheduler process."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

from onepass.bench.engines.both_ways import Comparison, NoComparison, ProductComparison
from onepass.bench.engines.probe import Probe, Setup, Status
from onepass.bench.engines.sglang.batches import admit_by_tokens, new_tokens
from onepass.bench.engines.sglang.layers import RouterComparison, SparseLayerComparison
from onepass.bench.engines.sglang.pace import Tick, is_paced, tick
from onepass.engines.sglang import BACKENDS_READY
from onepass.engines.sglang.planning import PLUGIN

STATUS_KEY = "onepass_status"

# The scheduler profiles the steps of requests whose ids start with one of these.
PREFILLS, DECODES = "profile-prefill", "profile-decode"


class PacedStatus(Status):
    """A status with the decode steps of the requests that asked to be timed."""

    ticks: list[Tick]


def run_scheduler(probe: "SchedulerProbe", *args: Any, **kwargs: Any) -> None:
    """Be the scheduler process."""
    from sglang.srt.managers.scheduler import run_scheduler_process

    probe.register()
    run_scheduler_process(*args, **kwargs)


class SchedulerProbe(Probe):
    """Adds its status to the server's state."""

    plugin = PLUGIN
    comparisons: ClassVar[Mapping[str, type[Comparison]]] = {
        "linear": ProductComparison,
        "mla": SparseLayerComparison,
        "router": RouterComparison,
        "tables": NoComparison,
    }

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._ticks: list[Tick] = []

    def register(self) -> None:
        """Hook the engine. It applies these hooks together with those of its plugins."""
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        def hook(target: str, function: Any, kind: Any) -> None:
            HookRegistry.register(f"sglang.srt.{target}", function, kind)

        hook("model_loader.weight_utils.initialize_dummy_weights", self._draw, HookType.REPLACE)
        hook("managers.scheduler.Scheduler.get_internal_state", self._add_status, HookType.AFTER)
        hook("managers.scheduler.Scheduler.run_batch", self._watch, HookType.AROUND)
        hook(
            "model_executor.model_runner.ModelRunner.load_model", self._note_runner, HookType.AFTER
        )
        if self.setup.states_per_request:
            hook(
                "mem_cache.kv_cache_configurator.KVCacheConfigurator._calculate_mamba_ratio",
                lambda _configurator: self.setup.states_per_request,
                HookType.REPLACE,
            )
        if self.setup.exact_batches:
            admission = "managers.scheduler.Scheduler.get_new_batch_prefill"
            hook(admission, admit_by_tokens, HookType.AROUND)
        if self.setup.both_ways:
            HookRegistry.register(BACKENDS_READY, self._compare, HookType.AFTER)
            hook("model_executor.model_runner.ModelRunner.forward", self._count, HookType.BEFORE)

    def _draw(self, module: Any, *_: object, **__: object) -> None:
        self.draw_weights(module)

    def _watch(self, run_batch: Any, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(run_batch, scheduler, batch, *args, **kwargs)
        if self.setup.exact_batches:
            self.batches.append(new_tokens(batch))
        prefix = DECODES if batch.forward_mode.is_decode() else PREFILLS
        if any(request.rid.startswith(prefix) for request in batch.reqs):
            return self.profile(len(batch.reqs), run)
        result = run()
        if is_paced(batch):
            self._ticks.append(tick(batch, result))
        return result

    def _note_runner(self, _result: object, runner: Any) -> None:
        self.add_runner(runner, is_draft=runner.is_draft_worker)

    def _compare(self, _result: None, runner: Any) -> None:
        self.compare_stages(runner)

    def _count(self, runner: Any, forward_batch: Any, *_: object, **__: object) -> None:
        if not runner.is_draft_worker:
            self.count(len(forward_batch.input_ids), len(forward_batch.seq_lens))

    def _add_status(self, reply: Any, _scheduler: object, _request: object) -> None:
        reply.internal_state[STATUS_KEY] = PacedStatus(**self.status(), ticks=self._ticks)
        self._ticks = []
