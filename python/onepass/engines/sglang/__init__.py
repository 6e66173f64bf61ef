"""The SGLang plugin, which SGLang finds by its entry point.

It hooks one method of the engine. Once a model and its pools exist, and before any graph is
captured, it replaces methods of that model's own objects. No other model is touched.
"""

import logging
from typing import Any

from onepass.engines.sglang.planning import choose_stages, plan_stages, release_problem
from onepass.engines.sglang.stage import Plan, install
from onepass.runtime import set_dependent_launch

BACKENDS_READY = "sglang.srt.model_executor.model_runner.ModelRunner.init_attention_backends"

_log = logging.getLogger("onepass")


def register() -> None:
    """Hook the engine, in each of its processes, unless the plugin is off."""
    if not choose_stages():
        return
    if problem := release_problem():
        _log.warning("onepass leaves SGLang as it is: %s", problem)
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(BACKENDS_READY, _take_stages, HookType.AFTER)


def _take_stages(_result: None, runner: Any) -> None:
    from sglang.srt.runtime_context import get_parallel

    plan = plan_stages(runner)
    for hooks in plan.taken.values():
        for hook in hooks:
            install(hook)
    if plan.taken:
        set_dependent_launch(True)
    runner.onepass_plan = plan  # For the benchmark, and for stages that work for one another.
    if get_parallel().tp_rank == 0:
        _log.info("%s", _table(plan, "draft stages" if runner.is_draft_worker else "stages"))


def _table(plan: Plan, title: str) -> str:
    outcomes = {stage: f"onepass {hooks[0].caveat}".strip() for stage, hooks in plan.taken.items()}
    outcomes |= {stage: f"SGLang: {reason}" for stage, reason in plan.left.items()}
    return "\n".join([f"onepass {title}:", *(f"  {name:9}{who}" for name, who in outcomes.items())])
