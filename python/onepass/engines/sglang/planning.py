"""The releases, models and GPUs on which the plugin takes stages of SGLang."""

from collections.abc import Collection
from typing import Any

from typing_extensions import override

from onepass._native import HOPPER
from onepass.engines.plugin import Plugin
from onepass.engines.sglang import deepseek_v4, dense, glm, qwen
from onepass.engines.sglang.options import unknown_options
from onepass.engines.stage import Family

# The stages were timed in the engine on Hopper alone. Elsewhere the default is those whose prefill
# is far ahead of the engine's Triton kernels. A data-centre Blackwell has tuned ones for them too.
_PORTABLE_STAGES = ("kda", "gdn")
_DATA_CENTRE_BLACKWELL = (100, 103)


class _SGLang(Plugin):
    """Its runner is a ModelRunner that has its attention backends."""

    title = "SGLang"
    releases = ("1.0.1",)
    families = (
        *(x for each in (glm, qwen, deepseek_v4) for x in (each.FAMILY, each.DRAFT_FAMILY)),
        dense.FAMILY,
    )

    @override
    def default_stages(self, capability: int) -> Collection[str]:
        if capability == HOPPER:
            return self.stages
        return () if capability in _DATA_CENTRE_BLACKWELL else _PORTABLE_STAGES

    @override
    def model_of(self, runner: Any) -> Any:
        return runner.model

    @override
    def device_of(self, runner: Any) -> tuple[str, int]:
        return runner.device, runner.gpu_id

    @override
    def unknown_options(self, runner: Any, family: Family) -> list[str]:
        return unknown_options(runner.server_args, family.backends)


PLUGIN = _SGLang()
