"""The releases, models and GPUs on which the plugin takes stages of vLLM."""

from collections.abc import Collection
from typing import Any

from typing_extensions import override

from onepass.engines.plugin import Plugin
from onepass.engines.stage import Family, Plan, UnservedError
from onepass.engines.vllm import glm, qwen, specialized
from onepass.engines.vllm.options import unknown_options
from onepass.engines.vllm.runner import Runner

# Compiled code never calls a module that it has traced, so a hook there would have no effect. It
# reaches these stages' hooks through operators, which look their layer up at each call.
_BEHIND_CUSTOM_OPS = ("gdn", "router", "experts")


class _VLLM(Plugin):
    """Its runner is a :class:`Runner` whose pools are bound."""

    title = "vLLM"
    releases = ("0.36.0",)
    families = tuple(x for each in (glm, qwen) for x in (each.FAMILY, each.DRAFT_FAMILY))

    @override
    def default_stages(self, capability: int) -> Collection[str]:
        return ()  # No stage has been timed in this engine.

    @override
    def model_of(self, runner: Runner) -> Any:
        return runner.model

    @override
    def device_of(self, runner: Runner) -> tuple[str, int]:
        return runner.device.type, runner.device.index

    @override
    def unknown_options(self, runner: Runner, family: Family) -> list[str]:
        return unknown_options(runner.config)

    @override
    def plan(self, runner: Runner, chosen: Collection[str] | None = None) -> Plan:
        from vllm.config import set_current_vllm_config

        with set_current_vllm_config(runner.config):
            plan = super().plan(runner, chosen)
        if specialized.is_on(runner):
            for hooks in plan.taken.values():
                hooks[:] = map(specialized.confine, hooks)
        return plan

    @override
    def _require_known(self, runner: Runner, family: Family, stage: str) -> None:
        from vllm.v1.worker.gpu.cudagraph_utils import has_compiled_submodule

        super()._require_known(runner, family, stage)
        specialized.require_room(runner, stage)
        if has_compiled_submodule(runner.model) and stage not in _BEHIND_CUSTOM_OPS:
            raise UnservedError("compiled; VLLM_USE_BREAKABLE_CUDAGRAPH=1 turns compilation off")


PLUGIN = _VLLM()
