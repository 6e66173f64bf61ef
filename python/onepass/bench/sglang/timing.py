"""Times whole steps of the engine, stock and with the plugin."""

import datetime
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import torch

from onepass._native import source_hash
from onepass.bench.record import ResumeError, installed_versions, load_to_resume
from onepass.bench.sglang.engine import (
    DRAFT_TOKENS,
    MTP,
    EngineError,
    Setup,
    generate,
    left_stages,
    random_prompts,
    start_engines,
    status,
)
from onepass.bench.sglang.model import Model
from onepass.bench.sglang.probe import Side
from onepass.bench.sglang.profile import DECODES, PREFILLS, Profile, by_stage, launches_by_stage
from onepass.bench.timing import measure_read_rate, release_unused_memory

PEER = "SGLang"

_SIDES: tuple[Side, ...] = ("stock", "onepass")
_LEAD_TOKENS = 8
_POOLS_GIBIBYTES = 12  # What an engine needs however few its layers.


class Case(NamedTuple):
    """A batch of prompts. Its time is that of the prefill or, with ``steps``, of a later step."""

    name: str
    requests: int
    length: int
    runs: int
    steps: int = 0


_PLAIN = (
    Case("prefill-8k", requests=1, length=8192, runs=5),
    Case("prefill-32k", requests=1, length=32768, runs=3),
    Case("decode-b1", requests=1, length=8192, runs=2, steps=256),
    Case("decode-b32", requests=32, length=2560, runs=2, steps=256),
)
_SPECULATIVE = (Case(f"verify-b8-n{DRAFT_TOKENS}", requests=8, length=2560, runs=2, steps=128),)
_GROUPS: tuple[tuple[tuple[Case, ...], dict[str, Any]], ...] = (
    (_PLAIN, {"cuda_graph_bs_decode": [1, 32]}),
    (_SPECULATIVE, {"cuda_graph_bs_decode": [8], "max_running_requests": 8, **MTP}),
)
CASES = {case.name: case for cases, _ in _GROUPS for case in cases}


class Figures(TypedDict):
    """A case's wall time, its GPU time by stage, and the most memory that its engine allocated.

    Launches are those of the profiled step, or of all a prefill's chunks, with copies and memsets.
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


class Run(TypedDict):
    """Where a record was made, and with what."""

    gpu: str
    source_hash: str
    date: str
    versions: dict[str, str]
    layers: int
    options: dict[str, Any]


class Record(Run):
    """A whole run, and the rate at which its GPU reads."""

    read_bytes_per_us: float
    cases: dict[str, Figures]


def describe_run(layers: int, options: Mapping[str, Any]) -> Run:
    """Describe the GPU and software."""
    return Run(
        gpu=torch.cuda.get_device_name(),
        source_hash=source_hash(),
        date=datetime.datetime.now(datetime.UTC).date().isoformat(),
        versions=installed_versions(),
        layers=layers,
        options=dict(options),
    )


def new_record(layers: int, options: Mapping[str, Any]) -> Record:
    """Return a record with no case timed yet."""
    rate = round(measure_read_rate())
    release_unused_memory()
    return Record(**describe_run(layers, options), read_bytes_per_us=rate, cases={})


def resumed(path: Path, model: Model, layers: int, options: Mapping[str, Any]) -> Record:
    """Load a record to which this run may add."""
    expected = {key: value for key, value in describe_run(layers, options).items() if key != "date"}
    record: Record = load_to_resume(path, expected)
    if others := record["cases"].keys() - {_id(model, case) for case in CASES.values()}:
        raise ResumeError(f"cannot resume {path}: {min(others)} is not a case of {model.name}")
    return record


def sides_that_fit(model: Model, layers: int, more_gibibytes: int = 0) -> list[tuple[Side, ...]]:
    """Group the sides. Engines start together where they fit, since starting takes longest."""
    weights = (model.gibibytes - _POOLS_GIBIBYTES) * layers / model.layers
    needed = len(_SIDES) * (weights + _POOLS_GIBIBYTES + more_gibibytes) * 2**30
    return [_SIDES] if torch.cuda.mem_get_info()[0] >= needed else [(side,) for side in _SIDES]


def measure(model: Model, record: Record) -> Iterator[str]:
    """Add the cases that the record lacks, and yield a line of progress around each step."""
    groups_of_sides = sides_that_fit(model, record["layers"])
    for group, own_options in _GROUPS:
        if not (cases := tuple(case for case in group if _id(model, case) not in record["cases"])):
            continue
        options = {"cuda_graph_bs_prefill": [8192], **own_options, **record["options"]}
        times, statuses, profiles = {}, {}, {}
        for sides in groups_of_sides:
            yield f"Starting {' and '.join(sides)}; the first start compiles for minutes"
            with start_engines(
                [Setup(side, model, record["layers"], options) for side in sides]
            ) as workers:
                for wait in [worker.submit(partial(_warm_up, cases)) for worker in workers]:
                    wait()
                for side, worker in zip(sides, workers, strict=True):
                    for case in cases:
                        us = times[side, case] = worker.submit(partial(_time, case))()
                        yield f"{case.name:14}{side:8}{us / 1000:9.2f} ms"
                    statuses[side] = worker.submit(status)()
                    for case in cases:  # The profiler goes last, as it slows later launches.
                        profiles[side, case] = worker.submit(partial(_profile, case))()
        for case in cases:
            ours, stock = profiles["onepass", case], profiles["stock", case]
            launches, stock_launches = launches_by_stage(ours), launches_by_stage(stock)
            figures = record["cases"][_id(model, case)] = Figures(
                us=times["onepass", case],
                peers={PEER: times["stock", case]},
                peak_bytes=statuses["onepass"]["peak_bytes"],
                peers_peak_bytes={PEER: statuses["stock"]["peak_bytes"]},
                stages=statuses["onepass"]["taken"],
                stage_us=by_stage([step for step, _ in ours]),
                peers_stage_us={PEER: by_stage([step for step, _ in stock])},
                launches=sum(launches.values()),
                peers_launches={PEER: sum(stock_launches.values())},
                stage_launches=launches,
                peers_stage_launches={PEER: stock_launches},
            )
            if floors := _floors(model, case, options, record):
                figures["floor_stage_us"] = floors
        yield from left_stages(statuses["onepass"])
        yield f"Timed {len(record['cases'])} of {len(CASES)} cases"


def summary(record: Record) -> Iterator[str]:
    """Yield the lines of a table of the record."""
    times = f"{'SGLang, ms':>12}{'onepass, ms':>13}{'speed-up':>10}"
    yield f"{'':34}{times}{'peak GiB':>18}{'launches':>15}"
    for name, case in record["cases"].items():
        stock, ours = case["peers"][PEER] / 1000, case["us"] / 1000
        peaks = f"{case['peers_peak_bytes'][PEER] / 2**30:.2f} to {case['peak_bytes'] / 2**30:.2f}"
        launches = f"{case['peers_launches'][PEER]} to {case['launches']}"
        yield f"{name:34}{stock:12.2f}{ours:13.2f}{stock / ours:10.2f}{peaks:>18}{launches:>15}"


def _id(model: Model, case: Case) -> str:
    return f"sglang/{model.name}/{case.name}"


def _floors(
    model: Model, case: Case, options: Mapping[str, Any], record: Record
) -> dict[str, float]:
    """Return each stage's least time in a decode step without drafts, on the model's own cache."""
    is_plain = case.steps and not {"speculative_algorithm", "kv_cache_dtype"} & options.keys()
    if not (is_plain and model.decode_bytes):
        return {}
    reads = model.decode_bytes(model.config(record["layers"]), case.requests, case.length)
    return {stage: round(size / record["read_bytes_per_us"], 1) for stage, size in reads.items()}


def _warm_up(cases: tuple[Case, ...], engine: Any) -> None:
    for case in cases:
        _run(engine, case, _LEAD_TOKENS if case.steps else 1)


def _time(case: Case, engine: Any) -> float:
    def best(tokens: int) -> tuple[float, float]:
        return min(_run(engine, case, tokens) for _ in range(case.runs))

    if not case.steps:
        return round(best(1)[0] * 1e6, 1)
    # The prefill cancels out.
    (long, long_steps), (short, short_steps) = best(_LEAD_TOKENS + case.steps), best(_LEAD_TOKENS)
    return round((long - short) / (long_steps - short_steps) * 1e6, 1)


def _profile(case: Case, engine: Any) -> list[Profile]:
    """Return a prefill's chunks, or the median of some steps that have every request."""
    ids = [f"{DECODES if case.steps else PREFILLS}-{case.name}-{i}" for i in range(case.requests)]
    engine.flush_cache()
    prompts = random_prompts([case.length] * case.requests)
    generate(engine, prompts, _LEAD_TOKENS if case.steps else 1, rid=ids)
    profiles = status(engine)["profiles"]
    if not case.steps:
        return profiles
    whole = [(step, counts) for step, counts in profiles if step[0] == case.requests]
    return [sorted(whole, key=lambda each: sum(each[0][1].values()))[len(whole) // 2]]


def _run(engine: Any, case: Case, tokens: int) -> tuple[float, float]:
    """Return the seconds and the steps that so many tokens take, from an empty prefix cache."""
    prompts = random_prompts([case.length] * case.requests)
    engine.flush_cache()
    start = time.perf_counter()
    replies = generate(engine, prompts, tokens)
    seconds = time.perf_counter() - start
    if any(reply["meta_info"]["cached_tokens"] for reply in replies):
        raise EngineError("the engine did not empty its prefix cache")
    # An accepted draft saves a step.
    return seconds, max(reply["meta_info"].get("spec_verify_ct", tokens) for reply in replies)
