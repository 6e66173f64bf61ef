"""The revisions, models and GPUs on which onepass takes stages of LightLLM."""

from collections.abc import Collection
from typing import Any

import torch
from typing_extensions import override

from onepass._native import HOPPER
from onepass.engines.lightllm import qwen
from onepass.engines.lightllm.options import unknown_options
from onepass.engines.lightllm.revisions import REVISIONS, find_revision
from onepass.engines.plugin import Plugin
from onepass.engines.stage import Family


class _LightLLM(Plugin):
    """Its runner is the model itself, which holds its weights, pools and attention backends."""

    title = "LightLLM"
    releases = tuple(REVISIONS.values())
    families = (qwen.FAMILY, qwen.DRAFT_FAMILY)

    @override
    def release(self) -> str | None:
        return find_revision()

    @override
    def default_stages(self, capability: int) -> Collection[str]:
        return self.stages if capability == HOPPER else ()

    @override
    def model_of(self, runner: Any) -> Any:
        return runner

    @override
    def device_of(self, runner: Any) -> tuple[str, int]:
        return runner.args.hardware_platform, torch.cuda.current_device()

    @override
    def unknown_options(self, runner: Any, family: Family) -> list[str]:
        from lightllm.server.api_cli import make_argument_parser
        from lightllm.server.core.objs import StartArgs

        # The command line's defaults differ from the record's, which has a few more fields.
        defaults = StartArgs(**vars(make_argument_parser().parse_args([])))
        return unknown_options(runner.args, vars(defaults), family.backends)


PLUGIN = _LightLLM()
