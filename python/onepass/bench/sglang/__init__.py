"""``onepass bench --engine sglang``: the plugin against stock, in the installed SGLang."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onepass.bench.record import save
from onepass.bench.sglang import agreement, sweep, timing
from onepass.bench.sglang.cases import Case, cases_of
from onepass.bench.sglang.chart import stage_chart
from onepass.bench.sglang.engine import EngineError
from onepass.bench.sglang.model import FEWEST_LAYERS, Model
from onepass.bench.sglang.models import MODELS
from onepass.bench.sglang.sweep import MODEL as SWEPT_MODEL
from onepass.bench.sglang.sweep import POINTS
from onepass.bench.sglang.tables import sections

__all__ = [
    "FEWEST_LAYERS",
    "MODELS",
    "POINTS",
    "SWEPT_MODEL",
    "EngineError",
    "cases_of",
    "print_distances",
    "print_sweep",
    "print_times",
    "sections",
]


def print_times(
    model: Model,
    cases: Sequence[Case],
    layers: int,
    options: Mapping[str, Any],
    path: Path | None,
    *,
    resume: bool = False,
) -> int:
    """Time the cases, and return the exit status. ``path`` gets the record, and a chart.

    With ``resume``, the cases that ``path`` holds are kept.
    """
    record = (
        timing.resumed(path, model, layers, options)
        if path and resume
        else timing.new_record(layers, options)
    )
    title = _title(model, record)
    for _ in _printing(title, timing.measure(model, cases, record)):
        if path and record["cases"]:
            save(record, path)
            path.with_suffix(".svg").write_text(stage_chart(title, record), encoding="utf-8")
    print(*timing.summary(record), sep="\n")
    return 0


def print_sweep(
    points: Sequence[sweep.Point], layers: int, options: Mapping[str, Any], path: Path | None
) -> int:
    """Time the points, and return 1 if any has no time. ``path`` gets the record as it grows."""
    record = sweep.new_record(layers, options)
    for _ in _printing(_title(SWEPT_MODEL, record), sweep.measure(points, record)):
        if path and record["points"]:
            save(record, path)
    print(*sweep.summary(record), sep="\n")
    return int(bool(record["failures"]))


def print_distances(model: Model, options: Mapping[str, Any]) -> int:
    """Compare the stages, and return the exit status, which is 1 if any fails."""
    print("Starting three small engines; the first start compiles for minutes", flush=True)
    holds = True
    for finding in agreement.compare(model, options):
        print(finding, flush=True)
        holds &= isinstance(finding, str) or finding.holds
    return int(not holds)


def _title(model: Model, run: timing.Run) -> str:
    return f"{model.title}, {run['layers']} layers with random weights, on {run['gpu']}"


def _printing(title: str, progress: Iterable[str]) -> Iterator[None]:
    """Print the title and then each line with its time, and yield after each line."""
    start = time.monotonic()
    print(title, flush=True)
    for line in progress:
        print(f"{time.monotonic() - start:3.0f} s {line}", flush=True)
        yield
