"""The SGLang plugin, which SGLang finds by its entry point.

It hooks one method of the engine. Once a model and its pools exist, and before any graph is
captured, it replaces methods of that model's own objects. No other model is touched.
"""

import logging
from typing import Any

from onepass.engines.sglang.planning import PLUGIN

BACKENDS_READY = "sglang.srt.model_executor.model_runner.ModelRunner.init_attention_backends"

_log = logging.getLogger("onepass")


def register() -> None:
    """Hook the engine, in each of its processes, unless the plugin is off."""
    if not PLUGIN.is_wanted():
        return
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(BACKENDS_READY, _take_stages, HookType.AFTER)


def _take_stages(_result: None, runner: Any) -> None:
    from sglang.srt.runtime_context import get_parallel

    plan = PLUGIN.take_stages(runner)
    if get_parallel().tp_rank == 0:
        _log.info("%s", PLUGIN.table(plan, is_draft=runner.is_draft_worker))
