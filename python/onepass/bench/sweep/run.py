"""Times the series, and prints them and their cliffs."""

import contextlib
import functools
import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from onepass import _native
from onepass.bench.case import COVERED_BYTES, Case, Series
from onepass.bench.sweep.cliffs import RULE, Cliff, Point, find_cliffs
from onepass.bench.timing import QuickTimer, refusing_bad_values
from onepass.bench.worker import Worker, WorkerError, reason

_POINT_SECONDS = 45  # The first also waits for its process to start.
_ONE_SET_BYTES = 5 * COVERED_BYTES  # So large a set evicts itself from L2.


class _Outcome(NamedTuple):
    points: list[Point]
    cliffs: list[Cliff]
    failures: dict[int, str]


def sweep(series: Sequence[Series], path: Path | None) -> int:
    """Time each series, also into a JSON file if one is named. Return 1 if a point failed."""
    gpu, start = torch.cuda.get_device_properties().name, time.monotonic()
    print(f"{gpu}, size:microseconds per call, with ! on a cliff", flush=True)
    outcomes: dict[str, _Outcome] = {}
    # In another process, because a kernel that faults leaves CUDA unusable in its own.
    with contextlib.closing(Worker()) as worker:
        for each in series:
            outcome = outcomes[each.id] = _time_series(worker, each)
            print(f"{time.monotonic() - start:3.0f} s {each.id}  {_line(outcome)}", flush=True)
            if path:
                _save(gpu, outcomes, path)
    cliffs = [(name, cliff) for name, outcome in outcomes.items() for cliff in outcome.cliffs]
    print(f"\nCliffs: {len(cliffs)}. {RULE}")
    for name, (kind, slow, other, factor) in sorted(cliffs, key=lambda each: -each[1].factor):
        print(f"{factor:5.2f} {kind} {name}  {_cell(slow)} against {_cell(other)}")
    for name, outcome in outcomes.items():
        for size, failure in outcome.failures.items():
            print(f"failed {name} at {size}: {failure}")
    return int(any(outcome.failures for outcome in outcomes.values()))


def sets_for(case: Case[Any]) -> int:
    """Return how many input sets a point gets: the benchmark's number, or one if it is huge."""
    return 1 if case.bytes_moved >= _ONE_SET_BYTES else case.set_count


def _time_series(worker: Worker, series: Series) -> _Outcome:
    points, failures = [], {}
    for size in series.sizes:
        case = series.case_at(size)
        try:
            result = worker.call(_time_point, case, seconds=_POINT_SECONDS)
        except WorkerError as error:
            result = str(error)
        if isinstance(result, str):
            failures[size] = result
        else:
            points.append(Point(size, round(result, 3), case.flops))
    return _Outcome(points, list(find_cliffs(points)), failures)


@functools.cache
def _timer() -> QuickTimer:
    return QuickTimer()


def _time_point(case: Case[Any]) -> float | str:
    try:
        with refusing_bad_values():
            return _timer().time(lambda: case.calls(sets=sets_for(case)))
    except (RuntimeError, ValueError) as error:
        torch.cuda.synchronize()  # After a fault this raises too, and the process is replaced.
        return reason(error)


def _cell(point: Point) -> str:
    return f"{point.size}:{point.us:.{1 if point.us < 100 else 0}f}"


def _line(outcome: _Outcome) -> str:
    slow = {cliff.slow for cliff in outcome.cliffs}
    cells = {point.size: _cell(point) + "!" * (point in slow) for point in outcome.points}
    cells |= {size: f"{size}:failed" for size in outcome.failures}
    return " ".join(cells[size] for size in sorted(cells))


def _save(gpu: str, outcomes: dict[str, _Outcome], path: Path) -> None:
    series = {
        name: {
            "us": {point.size: point.us for point in points},
            "cliffs": [
                {"kind": kind, "size": slow.size, "against": other.size, "factor": round(factor, 2)}
                for kind, slow, other, factor in cliffs
            ],
            "failures": failures,
        }
        for name, (points, cliffs, failures) in outcomes.items()
    }
    document = {"gpu": gpu, "source_hash": _native.source_hash(), "series": series}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document, indent=2) + "\n", encoding="utf-8")
