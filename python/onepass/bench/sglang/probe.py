"""What the benchmark adds to the engine's scheduler process."""

from typing import Any, Literal, TypedDict

import torch

from onepass.bench.sglang.both_ways import Comparison, Distance
from onepass.bench.sglang.model import Model
from onepass.engines.sglang import BACKENDS_READY
from onepass.engines.sglang.planning import plan_stages
from onepass.engines.sglang.stage import Plan
from onepass.runtime import check_bad_values, set_dependent_launch

Side = Literal["stock", "onepass", "both"]

STATUS_KEY = "onepass_status"


class Status(TypedDict):
    """The stages that run on onepass, why the others do not, and what has been measured."""

    taken: list[str]
    left: dict[str, str]
    distances: dict[str, Distance]
    peak_bytes: int


def run_scheduler(probe: "Probe", *args: Any, **kwargs: Any) -> None:
    """Be the scheduler process."""
    from sglang.srt.managers.scheduler import run_scheduler_process

    probe.register()
    run_scheduler_process(*args, **kwargs)


class Probe:
    """Draws the weights, compares the stages if asked, and adds a status to the server's state."""

    def __init__(self, model: Model, *, for_comparing: bool, both_ways: list[str]) -> None:
        self._model = model
        self._for_comparing = for_comparing
        self._both_ways = both_ways
        self._comparisons: dict[str, Comparison] = {}

    def register(self) -> None:
        """Hook the engine. It applies these hooks together with those of its plugins."""
        from sglang.srt.plugins.hook_registry import HookRegistry, HookType

        def hook(target: str, function: Any, kind: Any) -> None:
            HookRegistry.register(f"sglang.srt.{target}", function, kind)

        hook("model_loader.weight_utils.initialize_dummy_weights", self._draw, HookType.REPLACE)
        hook("managers.scheduler.Scheduler.get_internal_state", self._add_status, HookType.AFTER)
        if self._both_ways:
            HookRegistry.register(BACKENDS_READY, self._compare_stages, HookType.AFTER)
            hook("model_executor.model_runner.ModelRunner.forward", self._count, HookType.BEFORE)

    def _draw(self, module: torch.nn.Module, *_: object, **__: object) -> None:
        self._model.draw_weights(module, for_comparing=self._for_comparing)

    def _compare_stages(self, _result: None, runner: Any) -> None:
        if runner.is_draft_worker:
            return
        set_dependent_launch(True)
        self._tokens = torch.zeros((), dtype=torch.int64, device=runner.device)
        runner.onepass_plan = plan = plan_stages(runner, self._both_ways)
        for stage, hooks in plan.taken.items():
            comparison = self._comparisons[stage] = Comparison(self._tokens)
            for hook in hooks:
                comparison.install(hook)

    def _count(self, runner: Any, forward_batch: Any, *_: object, **__: object) -> None:
        if not runner.is_draft_worker:
            self._tokens.fill_(len(forward_batch.input_ids))

    def _add_status(self, reply: Any, scheduler: Any, _request: object) -> None:
        torch.cuda.synchronize()
        check_bad_values()
        plan = getattr(scheduler.tp_worker.model_runner, "onepass_plan", Plan())
        reply.internal_state[STATUS_KEY] = Status(
            taken=list(plan.taken),
            left=plan.left,
            distances={
                f"{stage} {subject}": distance
                for stage, comparison in self._comparisons.items()
                for subject, distance in comparison.take().items()
            },
            peak_bytes=torch.cuda.max_memory_allocated(),
        )
