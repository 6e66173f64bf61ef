"""Runs ``onepass bench --engine`` in a process that has an engine on the pretend GPU."""

import json
import multiprocessing
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from engines import pretend_gpu
from engines.harness import VOCABULARY
from engines.pretend_gpu import returning
from onepass import cli
from onepass.bench import command
from onepass.bench.engines import engine, probe, record


def with_config(model, config):
    """Return one of the benchmark's models, which has this config whatever its layers."""
    return replace(model, config=_Config(config))


class _Config(dict):
    """A worker gets its model by pickle, which takes no closure."""

    def __call__(self, _layers):
        return json.loads(json.dumps(self))


def _profile(run):
    """The kernels are one named "step", and onepass's operations. Each takes a microsecond."""
    counts = Counter(step=1)

    def observe(operator, *_):
        if operator.namespace == "onepass":
            counts[operator._opname] += 1

    pretend_gpu.observers.append(observe)
    result = run()
    pretend_gpu.observers.remove(observe)
    return result, dict(counts), dict(counts)


def bench(*arguments):
    """Return the command's exit status, and any ``record.json`` that it writes."""
    command.cuda_problem = returning(None)
    # Forked workers keep the pretend GPU.
    multiprocessing.get_context = returning(multiprocessing.get_context("fork"))
    tempfile.tempdir = str(Path.cwd())
    engine._TOKEN_IDS = range(2, VOCABULARY)
    probe.profile = _profile
    record.measure_read_rate = returning(1e6)
    status = cli.main(["bench", *arguments])
    path = Path("record.json")
    return status, json.loads(path.read_text()) if path.exists() else None
