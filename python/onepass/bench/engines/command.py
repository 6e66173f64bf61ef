"""The three things that ``onepass bench --engine`` prints. Each returns the exit status."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onepass.bench.engines import agreement, timing
from onepass.bench.engines.cases import Case
from onepass.bench.engines.chart import stage_chart
from onepass.bench.engines.engine import Engine
from onepass.bench.engines.model import Model
from onepass.bench.engines.record import Origin, cases_in, describe_origin, open_record
from onepass.bench.engines.sglang import sweep
from onepass.bench.record import save


def print_times(
    kind: type[Engine],
    model: Model,
    cases: Sequence[Case],
    layers: int,
    options: Mapping[str, Any],
    path: Path | None,
    *,
    resume: bool = False,
) -> int:
    """Time the cases. ``path`` gets the record as it grows, and has the engine's chart beside it.

    With ``resume``, the cases that ``path`` holds are kept, whichever engine's they are.
    """
    name, origin = kind.plugin.package, describe_origin(layers, options)
    record, title = (
        open_record(name, model.name, origin, path if resume else None),
        _title(model, origin),
    )
    for _ in _printing(title, timing.measure(kind, model, cases, record)):
        if path and (timed := cases_in(record, name)):
            save(record, path)
            chart = stage_chart(title, kind.plugin.title, timed)
            path.with_name(f"{path.stem}-{name}.svg").write_text(chart, encoding="utf-8")
    print(*timing.summary(kind.plugin.title, cases_in(record, name)), sep="\n")
    return 0


def print_sweep(
    points: Sequence[sweep.Point], layers: int, options: Mapping[str, Any], path: Path | None
) -> int:
    """Time the points, and return 1 if any has no time. ``path`` gets the record as it grows."""
    record = sweep.new_record(describe_origin(layers, options))
    for _ in _printing(_title(sweep.MODEL, record), sweep.measure(points, record)):
        if path and record["points"]:
            save(record, path)
    print(*sweep.summary(record), sep="\n")
    return int(bool(record["failures"]))


def print_distances(kind: type[Engine], model: Model, options: Mapping[str, Any]) -> int:
    """Compare the stages, and return 1 if any fails."""
    print("Starting small engines; the first start compiles for minutes", flush=True)
    holds = True
    for finding in agreement.compare(kind, model, options):
        print(finding, flush=True)
        holds &= isinstance(finding, str) or finding.holds
    return int(not holds)


def _title(model: Model, origin: Origin) -> str:
    return f"{model.title}, {origin['layers']} layers with random weights, on {origin['gpu']}"


def _printing(title: str, progress: Iterable[str]) -> Iterator[None]:
    """Print the title and then each line with its time, and yield after each line."""
    start = time.monotonic()
    print(title, flush=True)
    for line in progress:
        print(f"{time.monotonic() - start:3.0f} s {line}", flush=True)
        yield
