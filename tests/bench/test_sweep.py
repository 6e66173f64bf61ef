"""The sweep's series, its rule for cliffs, and its command, with a stand-in for the GPU."""

import argparse
import itertools
import json
import re
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from onepass import bench
from onepass.bench import command
from onepass.bench.case import Case, Sampler
from onepass.bench.cases import SERIES
from onepass.bench.sweep import run
from onepass.bench.sweep.cliffs import Point, find_cliffs
from onepass.bench.worker import WorkerError

HEADERS = Path(__file__).parents[2] / "include/onepass"


class ShapeSampler(Sampler):
    def __init__(self):
        self.device, self._generator = torch.device("meta"), None


class CalledOps(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if op.namespace == "onepass":
            self.names.add(op.__name__.partition(".")[0].removesuffix("_write_back"))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize(
    ("points", "cliffs"),
    [
        ([(1, 5), (64, 6), (128, 12), (1024, 120)], []),
        ([(64, 10), (65, 14), (128, 20)], [("rise", 65, 64)]),
        ([(8, 20), (9, 19), (10, 17), (20, 30)], [("drop", 8, 10)]),
        ([(8, 10), (9, 20), (10, 12)], [("rise", 9, 8), ("drop", 9, 10)]),
        ([(8, 2.0), (9, 3.1), (10, 2.2)], []),
        ([(1, 10, 100), (2, 40, 400), (4, 250, 1600)], [("rise", 4, 2)]),
        ([], []),
    ],
    ids=["smooth", "rise", "drop to a later size", "spike", "noise", "quadratic", "no points"],
)
def test_the_rule(points, cliffs):
    found = find_cliffs([Point(*point) for point in points])
    assert [(cliff.kind, cliff.slow.size, cliff.other.size) for cliff in found] == cliffs


@pytest.mark.parametrize("series", SERIES.values(), ids=SERIES)
def test_a_series_grows_and_fits_in_memory(series, monkeypatch):
    monkeypatch.setattr("onepass.sparse_append", lambda *_, **__: None)  # It needs real data.
    cases = [series.case_at(size) for size in series.sizes]
    assert all(a < b for a, b in itertools.pairwise(series.sizes))
    assert all(a.bytes_moved < b.bytes_moved for a, b in itertools.pairwise(cases))
    for case in (cases[0], cases[-1]):
        tensors = filter(torch.is_tensor, tree_leaves(case.inputs(ShapeSampler())))
        storages = {tensor.untyped_storage() for tensor in tensors}
        assert run.sets_for(case) * sum(storage.nbytes() for storage in storages) < 32e9


def test_every_operation_of_the_c_api_is_swept():
    declared = "".join(header.read_text() for header in HEADERS.glob("*.h"))
    smallest = {}
    for series in SERIES.values():
        case = series.case_at(series.sizes[0])
        smallest[type(case)] = min(
            smallest.get(type(case), case), case, key=lambda c: c.bytes_moved
        )
    with CalledOps() as called:
        for case in smallest.values():
            case.ours(case.inputs(ShapeSampler()))()
    assert called.names == set(re.findall(r"onepass_([a-z0-9_]+)_query\(", declared))


def test_a_point_that_leaves_a_report_fails(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(run, "_timer", lambda: SimpleNamespace(time=lambda _: 1.0))
    monkeypatch.setattr("onepass.check_bad_values", mock.Mock(side_effect=ValueError("bad slot")))
    assert run._time_point(bench.CASES["mtp-norm/t1"]) == "ValueError: bad slot"


def test_the_command_lists_cliffs_and_outlives_failures(monkeypatch, tmp_path, capsys):
    times = {1: 2.0, 132: 3.0, 133: 6.0, 1057: ValueError("too wide"), 81_920: 900.0}

    def time(set_up):
        result = times.get(set_up().tokens, WorkerError("its process ended"))
        if isinstance(result, ValueError):
            raise result
        return result

    def call(job, *arguments, **_):
        if isinstance(result := job(*arguments), WorkerError):
            raise result
        return result

    monkeypatch.setattr(command, "cuda_problem", lambda: None)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(name="H100"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(Case, "calls", lambda case, **_: case)
    monkeypatch.setattr(run, "_timer", lambda: SimpleNamespace(time=time))
    monkeypatch.setattr(run, "Worker", lambda: SimpleNamespace(call=call, close=lambda: None))
    parser, path = argparse.ArgumentParser(), tmp_path / "sweep.json"
    bench.add_arguments(parser)

    assert bench.run(parser.parse_args(["--sweep", "rms*/tokens", "--json", str(path)])) == 1
    output = capsys.readouterr().out
    assert "rms-norm/tokens  1:2.0 132:3.0 133:6.0! 1057:failed 8192:failed 81920:900\n" in output
    assert " 1.98 rise rms-norm/tokens  133:6.0 against 132:3.0\n" in output
    assert json.loads(path.read_text())["series"] == {
        "rms-norm/tokens": {
            "us": {"1": 2.0, "132": 3.0, "133": 6.0, "81920": 900.0},
            "cliffs": [{"kind": "rise", "size": 133, "against": 132, "factor": 1.98}],
            "failures": {"1057": "ValueError: too wide", "8192": "its process ended"},
        }
    }
