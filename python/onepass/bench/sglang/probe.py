"""What the benchmark adds to the engine's scheduler process."""

from functools import partial
from typing import Any, Literal, TypedDict

import torch

from onepass.bench.sglang.batches import Batch, admit_by_tokens, new_tokens
from onepass.bench.sglang.both_ways import Comparison, Distance, NoComparison
from onepass.bench.sglang.layers import ProductComparison, SparseLayerComparison
from onepass.bench.sglang.model import Model
from onepass.bench.sglang.pace import Tick, is_paced, tick
from onepass.bench.sglang.profile import Profile, is_wanted, profile
from onepass.bench.sglang.routes import RouteComparison
from onepass.engines.sglang import BACKENDS_READY
from onepass.engines.sglang.planning import PLUGIN
from onepass.engines.stage import Plan
from onepass.runtime import check_bad_values, set_dependent_launch

Side = Literal["stock", "onepass", "both"]

STATUS_KEY = "onepass_status"

_COMPARISONS: dict[str, type[Comparison]] = {
    "linear": ProductComparison,
    "mla": SparseLayerComparison,
    "router": RouteComparison,
    "tables": NoComparison,
}


class Status(TypedDict):
    """The stages that run on onepass, why the others do not, and what has been measured."""

    taken: list[str]
    left: dict[str, str]
    distances: dict[str, Distance]
    profiles: list[Profile]
    ticks: list[Tick]
    batches: list[Batch]
    peak_bytes: int


def run_scheduler(probe: "Probe", *args: Any, **kwargs: Any) -> None:
    """Be the scheduler process."""
    from sglang.srt.managers.scheduler import run_scheduler_process

    probe.register()
    run_scheduler_process(*args, **kwargs)


class Probe:
    """Draws the weights, compares or times if asked, and adds a status to the server's state."""

    def __init__(
        self,
        model: Model,
        *,
        for_comparing: bool,
        free_routing: bool,
        both_ways: list[str],
        states_per_request: int | None = None,
        exact_batches: bool = False,
    ) -> None:
        self._model = model
        self._for_comparing = for_comparing
        self._free_routing = free_routing
        self._both_ways = both_ways
        self._states_per_request = states_per_request
        self._exact_batches = exact_batches
        self._comparisons: dict[str, Comparison] = {}
        self._tokens: dict[Any, torch.Tensor] = {}  # For the target's runner, and any draft's.
        self._runners: list[Any] = []
        self._profiles: list[Profile] = []
        self._ticks: list[Tick] = []
        self._batches: list[Batch] = []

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
        if self._states_per_request:
            hook(
                "mem_cache.kv_cache_configurator.KVCacheConfigurator._calculate_mamba_ratio",
                lambda _configurator: self._states_per_request,
                HookType.REPLACE,
            )
        if self._exact_batches:
            admission = "managers.scheduler.Scheduler.get_new_batch_prefill"
            hook(admission, admit_by_tokens, HookType.AROUND)
        if self._both_ways:
            HookRegistry.register(BACKENDS_READY, self._compare_stages, HookType.AFTER)
            hook("model_executor.model_runner.ModelRunner.forward", self._count, HookType.BEFORE)

    def _draw(self, module: torch.nn.Module, *_: object, **__: object) -> None:
        self._model.draw_weights(
            module, for_comparing=self._for_comparing, free_routing=self._free_routing
        )

    def _watch(self, run_batch: Any, scheduler: Any, batch: Any, *args: Any, **kwargs: Any) -> Any:
        run = partial(run_batch, scheduler, batch, *args, **kwargs)
        if self._exact_batches:
            self._batches.append(new_tokens(batch))
        if is_wanted(batch):
            result, kernels, counts = profile(run)
            self._profiles.append(((len(batch.reqs), kernels), counts))
            return result
        result = run()
        if is_paced(batch):
            self._ticks.append(tick(batch, result))
        return result

    def _note_runner(self, _result: object, runner: Any) -> None:
        self._runners.append(runner)

    def _compare_stages(self, _result: None, runner: Any) -> None:
        set_dependent_launch(True)
        tokens = self._tokens[runner] = torch.zeros((), dtype=torch.int64, device=runner.device)
        runner.onepass_plan = plan = PLUGIN.plan(runner, self._both_ways)
        for stage, hooks in plan.taken.items():
            comparison = _COMPARISONS.get(stage, Comparison)(tokens)
            self._comparisons[_name(stage, runner)] = comparison
            for hook in hooks:
                comparison.install(hook)

    def _count(self, runner: Any, forward_batch: Any, *_: object, **__: object) -> None:
        if runner.is_draft_worker:
            return
        # The draft's graphs do not pass here, but each of its calls has a row for every request.
        for each, tokens in self._tokens.items():
            tokens.fill_(len(forward_batch.input_ids if each is runner else forward_batch.seq_lens))

    def _add_status(self, reply: Any, _scheduler: object, _request: object) -> None:
        torch.cuda.synchronize()
        check_bad_values()
        plans = [(runner, getattr(runner, "onepass_plan", Plan())) for runner in self._runners]
        reply.internal_state[STATUS_KEY] = Status(
            taken=[_name(stage, runner) for runner, plan in plans for stage in plan.taken],
            left={
                _name(stage, runner): why
                for runner, plan in plans
                for stage, why in plan.left.items()
            },
            distances={
                f"{stage} {subject}": distance
                for stage, comparison in self._comparisons.items()
                for subject, distance in comparison.take().items()
            },
            profiles=self._profiles,
            ticks=self._ticks,
            batches=self._batches,
            peak_bytes=torch.cuda.max_memory_allocated(),
        )
        self._profiles, self._ticks, self._batches = [], [], []


def _name(stage: str, runner: Any) -> str:
    """A draft model may have a stage that the target has too."""
    return f"draft {stage}" if runner.is_draft_worker else stage
