"""The vLLM plugin, which vLLM finds by its entry point.

It wraps one method of the engine. Once a worker's models and their pools exist, and before any
lasting graph is captured, it replaces methods of those models' own objects. The engine has by then
profiled and compiled them, so its compile cache never holds anything of ours.
"""

import logging
import os
from collections.abc import Callable
from functools import wraps
from typing import Any

from onepass.engines.vllm.planning import PLUGIN
from onepass.engines.vllm.runner import runners

# The engine gives a handler only to the loggers under its own name.
_log = logging.getLogger("vllm.onepass")


def register() -> None:
    """Hook the engine, in each of its processes, if the plugin's switch is set."""
    if os.environ.get(PLUGIN.switch) and PLUGIN.is_wanted():
        when_pools_are_bound(_take_stages)


def when_pools_are_bound(callback: Callable[[Any], None]) -> None:
    """Call a function with each worker of this process, just before that warms up."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    bind_pools = WorkerWrapperBase.initialize_from_config

    @wraps(bind_pools)
    def bind_pools_and_call(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        bind_pools(wrapper, *args, **kwargs)
        callback(wrapper.worker)

    WorkerWrapperBase.initialize_from_config = bind_pools_and_call


def _take_stages(worker: Any) -> None:
    for runner in runners(worker.model_runner):
        plan = PLUGIN.take_stages(runner)
        if worker.rank == 0:
            _log.info("%s", PLUGIN.table(plan, is_draft=runner.is_draft))
