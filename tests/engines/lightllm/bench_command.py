"""Runs ``onepass bench --engine lightllm`` on the pretend GPU, with small models and cases."""

import multiprocessing
import os
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

from engines import pretend_triton
from engines.harness import VOCABULARY
from engines.lightllm import computing, launcher, runs
from engines.pretend_gpu import returning
from onepass import cli
from onepass.bench import command
from onepass.bench.engines import agreement, engine, probe, record, timing
from onepass.bench.engines.agreement import Scenario
from onepass.bench.engines.cases import PLAIN, Group
from onepass.bench.engines.lightllm import probe as lightllm_probe
from onepass.bench.engines.lightllm.engine import LightLLM


def config(_layers):
    return runs.small("qwen3.5", num_hidden_layers=2, num_experts=4).config


def pretend_profile(run):
    return run(), {"kernel": 1.0}, {"kernel": 1}


def shrink():
    """Keep the names of the cases and of two scenarios, with a few tokens each."""
    cases = (case._replace(length=40, runs=1, steps=min(case.steps, 4)) for case in PLAIN)
    LightLLM.groups = [Group(tuple(cases), {})]
    LightLLM.models = {"qwen3.5": replace(LightLLM.models["qwen3.5"], config=config)}
    engine._TOKEN_IDS = range(2, VOCABULARY)
    timing._LEAD_TOKENS = agreement._TOKENS = 2
    agreement._SCENARIOS = (
        Scenario("padded batch", [34, 3], seed=0),
        Scenario("prefix-cache hit", [36], seed=0, hits_cache=True),
    )


def fork_http_server(arguments):
    """Stand in for the front's ``Popen``, whose process would import the engine again."""
    from hypercorn.__main__ import main

    arguments[arguments.index("--workers") + 1] = "0"  # It then spawns none.
    process = multiprocessing.Process(target=main, args=[arguments[1:]])
    process.start()
    return SimpleNamespace(pid=process.pid, poll=lambda: process.exitcode)


def main():
    launcher.main()  # With no job on standard input, this only prepares the process.
    from lightllm.common.basemodel import TpPartBaseModel
    from lightllm.server import api_start
    from lightllm.server.router.model_infer import model_rpc

    # Forks keep the pretend GPU.
    multiprocessing.get_context = returning(multiprocessing.get_context("fork"))
    # A spawned worker would find the engine's own target again.
    os.register_at_fork(
        after_in_child=partial(setattr, model_rpc, "_init_env", model_rpc._init_env)
    )
    api_start.subprocess = SimpleNamespace(Popen=fork_http_server)
    command.cuda_problem = returning(None)
    TpPartBaseModel._autotune_warmup = returning(None)  # It would take longer than all else.
    probe.profile = pretend_profile
    record.measure_read_rate = returning(1e6)
    # The stages' own tests compare these kernels, which would take most of the time here.
    pretend_triton._MODULES.discard("*.triton_kernel.linear_att.*")
    lightllm_probe._IDLE_SECONDS = 0.02
    computing.pass_queries()
    shrink()
    return cli.main(["bench", "--engine", "lightllm", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
