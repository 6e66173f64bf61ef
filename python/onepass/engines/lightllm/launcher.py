"""Runs LightLLM's server so that its model workers hook their models.

The front process spawns a router, and the router spawns the workers. A spawned process starts
afresh, and imports only what its target needs. So each of the two parents is given a target from
this module, which prepares the child and then calls the engine's own target.
"""

import logging
import multiprocessing
import runpy
import sys
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.synchronize import Semaphore
from typing import Any

from onepass.engines.lightllm.checkpoint import require_readable
from onepass.engines.lightllm.planning import PLUGIN

_Step = Callable[[], None]

_log = logging.getLogger("onepass")


def serve(arguments: Sequence[str], prepare: Callable[[], None] | None = None) -> None:
    """Do what ``python -m lightllm.server.api_server`` does with these arguments.

    Args:
        arguments: The server's command line.
        prepare: Called in each model worker before it builds a model, even if the plugin is off.
            It must be picklable.
    """
    steps: list[_Step] = [prepare] if prepare else []
    if PLUGIN.is_wanted():
        steps.append(hook_models)
    if steps:
        _prepare_workers(steps)
    sys.argv[1:] = arguments
    runpy.run_module("lightllm.server.api_server", run_name="__main__", alter_sys=True)


def hook_models() -> None:
    """Make each model that this process builds take its stages.

    Its first warm-up is the moment: it has its weights and pools, and has captured no graph.
    """
    from lightllm.common.basemodel import TpPartBaseModel
    from lightllm.utils.dist_utils import get_current_rank_in_node
    from lightllm.utils.log_utils import init_logger

    warm_up = TpPartBaseModel._autotune_warmup

    def take_stages_and_warm_up(model: Any) -> None:
        plan = PLUGIN.take_stages(model)
        if get_current_rank_in_node() == 0:
            is_draft = getattr(model, "is_mtp_draft_model", False)
            init_logger("onepass").info("%s", PLUGIN.table(plan, is_draft=is_draft))
        warm_up(model)

    TpPartBaseModel._autotune_warmup = take_stages_and_warm_up


def _prepare_workers(steps: Sequence[_Step]) -> None:
    from lightllm.server import api_start

    launch = api_start._launch_subprocesses
    prepared = multiprocessing.get_context("spawn").Semaphore(0)  # Each worker adds one.

    def launch_and_count(args: Any) -> Any:
        require_readable(args.model_dir)
        processes = launch(args)  # This returns once every worker has built its models.
        workers = args.tp // args.nnodes
        if missed := workers - prepared.get_value():
            _log.error("onepass did not reach %d of LightLLM's %d model workers", missed, workers)
        return processes

    api_start._launch_subprocesses = launch_and_count
    api_start.start_router_process = partial(_start_router, steps, prepared)
    api_start.start_router_process.__name__ = "start_router_process"  # The engine logs it.


def _start_router(steps: Sequence[_Step], prepared: Semaphore, *args: Any) -> None:
    from lightllm.server.router import manager
    from lightllm.server.router.model_infer import model_rpc

    model_rpc._init_env = partial(_start_worker, steps, prepared)
    manager.start_router_process(*args)


def _start_worker(steps: Sequence[_Step], prepared: Semaphore, *args: Any) -> None:
    from lightllm.server.router.model_infer import model_rpc

    for step in steps:
        step()
    prepared.release()
    model_rpc._init_env(*args)
