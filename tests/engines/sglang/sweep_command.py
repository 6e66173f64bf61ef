"""Runs ``onepass bench`` on the pretend GPU, with the config.json that the first argument names."""

import json
import multiprocessing
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

from engines.sglang import launcher
from engines.sglang.pretend_gpu import returning
from engines.sglang.runs import VOCABULARY
from onepass import cli
from onepass.bench import command
from onepass.bench.sglang import engine, sweep
from onepass.bench.sglang.probe import Probe


def read_config(_layers):
    return json.loads(Path(sys.argv[1]).read_text())


def register_at_once(probe, register=Probe.register):
    """A forked scheduler has its plugins already, so it would not apply the probe's hooks."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    register(probe)
    HookRegistry.apply_hooks()


def main():
    launcher.main()  # With no job on standard input, this only prepares the process.
    command.cuda_problem = returning(None)
    # Forked workers keep the pretend GPU.
    engine.multiprocessing = SimpleNamespace(
        get_context=returning(multiprocessing.get_context("fork")), util=multiprocessing.util
    )
    Probe.register = register_at_once
    engine._TOKEN_IDS = range(2, VOCABULARY)
    sweep._LEAD_STEPS, sweep.TIMED_STEPS, sweep._TOKENS = 1, 4, 7  # A step takes a second here.
    sweep.MODEL = replace(sweep.MODEL, config=read_config)
    return cli.main(["bench", *sys.argv[2:]])


if __name__ == "__main__":
    sys.exit(main())
