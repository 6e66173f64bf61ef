"""Runs ``onepass bench`` on the pretend GPU, with the config.json that the first argument names."""

import json
import multiprocessing
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from engines.pretend_gpu import returning
from engines.sglang import launcher
from engines.sglang.runs import VOCABULARY
from onepass import cli
from onepass.bench import command
from onepass.bench.engines import engine, probe, record, worker
from onepass.bench.engines.sglang import cases, sweep
from onepass.bench.engines.sglang.engine import _OPTIONS, SGLang
from onepass.bench.engines.sglang.probe import SchedulerProbe

CHUNK = 512


def read_config(_layers, ranks=8):
    config = json.loads(Path(sys.argv[1]).read_text())
    for key in ("linear_num_heads", "num_attention_heads", "num_key_value_heads"):
        config["text_config"][key] *= 8 // ranks
    return config


def pretend_profile(run):
    return run(), {"kernel": 1.0}, {"kernel": 1}


def shrink_prefills():
    """Give the server's prefills a short chunk, narrow layers and a single run."""
    _OPTIONS.update(chunked_prefill_size=CHUNK, cuda_graph_bs_prefill=[CHUNK])
    SGLang.groups = [
        group._replace(
            cases=tuple(case._replace(runs=1) for case in group.cases),
            rank=replace(group.rank, config=partial(read_config, ranks=ranks)),
        )
        for group, ranks in zip(cases._prefill_groups(CHUNK), (8, 4), strict=True)
    ]


def register_at_once(probe, register=SchedulerProbe.register):
    """A forked scheduler has its plugins already, so it would not apply the probe's hooks."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    register(probe)
    HookRegistry.apply_hooks()


def main():
    launcher.main()  # With no job on standard input, this only prepares the process.
    command.cuda_problem = returning(None)
    # Forked workers keep the pretend GPU.
    worker.multiprocessing = SimpleNamespace(
        get_context=returning(multiprocessing.get_context("fork")), util=multiprocessing.util
    )
    SchedulerProbe.register = register_at_once
    engine._TOKEN_IDS = range(2, VOCABULARY)
    sweep._LEAD_STEPS, sweep.TIMED_STEPS, sweep._TOKENS = 1, 4, 7  # A step takes a second here.
    sweep.MODEL = replace(sweep.MODEL, config=read_config)
    shrink_prefills()
    probe.profile = pretend_profile
    record.measure_read_rate = returning(1e6)
    return cli.main(["bench", *sys.argv[2:]])


if __name__ == "__main__":
    sys.exit(main())
