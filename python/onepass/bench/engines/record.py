"""The record of whole engines' steps. It has one run of each engine, all of the same sources."""

import datetime
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch

from onepass._native import source_hash
from onepass.bench.record import installed_versions, load_to_resume, require_entries
from onepass.bench.timing import measure_read_rate, release_unused_memory


class Figures(TypedDict):
    """A case's wall time, its GPU time by stage, and the most memory that its engine allocated.

    Launches are those of the profiled step, or of all a prefill's chunks, with copies and memsets.
    A prefill also has its longest kernels, and a case with fewer layers than its run says how many.
    A run that was cut short may leave a case with no launches.
    """

    us: float
    peers: dict[str, float]
    peak_bytes: int
    peers_peak_bytes: dict[str, int]
    stages: list[str]
    stage_us: dict[str, float]
    peers_stage_us: dict[str, dict[str, float]]
    launches: int
    peers_launches: dict[str, int]
    stage_launches: dict[str, int]
    peers_stage_launches: dict[str, dict[str, int]]
    floor_stage_us: NotRequired[dict[str, float]]
    kernel_us: NotRequired[dict[str, float]]
    peers_kernel_us: NotRequired[dict[str, dict[str, float]]]
    layers: NotRequired[int]


class Origin(TypedDict):
    """Where figures were made, and with what."""

    gpu: str
    date: str
    versions: dict[str, str]
    layers: int
    options: dict[str, Any]


class Run(Origin):
    """One engine's run: also its model's name, and the rate at which its GPU reads."""

    model: str
    read_bytes_per_us: float


class Record(TypedDict):
    """Each engine's run, by the name with which its cases' ids begin, and all their cases."""

    source_hash: str
    engines: dict[str, Run]
    cases: dict[str, Figures]


def describe_origin(layers: int, options: Mapping[str, Any]) -> Origin:
    """Describe the GPU and software."""
    return Origin(
        gpu=torch.cuda.get_device_name(),
        date=datetime.datetime.now(datetime.UTC).date().isoformat(),
        versions=installed_versions(),
        layers=layers,
        options=dict(options),
    )


def open_record(engine: str, model: str, origin: Origin, resumed: Path | None) -> Record:
    """Return a new record, or the one at ``resumed``, to which this run of an engine may add."""
    sources = source_hash()
    record: Record = (
        load_to_resume(resumed, {"source_hash": sources})
        if resumed
        else Record(source_hash=sources, engines={}, cases={})
    )
    if resumed and (earlier := record["engines"].get(engine)):
        require_entries(resumed, earlier, {**origin, "date": earlier["date"], "model": model})
        return record
    rate = round(measure_read_rate())
    release_unused_memory()
    record["engines"][engine] = Run(**origin, model=model, read_bytes_per_us=rate)
    return record


def cases_in(record: Record, engine: str) -> dict[str, Figures]:
    """Return one engine's figures, by the last part of each id."""
    ids = (name for name in record["cases"] if name.startswith(f"{engine}/"))
    return {name.rpartition("/")[2]: record["cases"][name] for name in ids}
