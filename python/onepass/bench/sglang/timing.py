"""Times whole steps of the engine, stock and with the plugin."""

import datetime
import itertools
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import torch

from onepass._native import source_hash
from onepass.bench.record import ResumeError, installed_versions, load_to_resume
from onepass.bench.sglang.batches import Batch
from onepass.bench.sglang.cases import GROUPS, PAGE, Case, Group, case_id, cases_of
from onepass.bench.sglang.engine import (
    CHUNK,
    EngineError,
    Setup,
    generate,
    left_stages,
    random_prompts,
    start_engines,
    status,
)
from onepass.bench.sglang.model import Model
from onepass.bench.sglang.probe import Side, Status
from onepass.bench.sglang.profile import (
    DECODES,
    PREFILLS,
    Profile,
    by_kernel,
    by_stage,
    launches_by_stage,
)
from onepass.bench.timing import measure_read_rate, release_unused_memory

PEER = "SGLang"

_SIDES: tuple[Side, ...] = ("stock", "onepass")
_LEAD_TOKENS = 8
_POOLS_GIBIBYTES = 12  # What an engine needs however few its layers.


class Figures(TypedDict):
    """A case's wall time, its GPU time by stage, and the most memory that its engine allocated.

    Launches are those of the profiled step, or of all a prefill's chunks, with copies and memsets.
    A prefill also has its longest kernels, and a case with fewer layers than its run says how many.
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
    if others := record["cases"].keys() - cases_of(model).keys():
        raise ResumeError(f"cannot resume {path}: {min(others)} is not a case of {model.name}")
    return record


def sides_that_fit(model: Model, layers: int, more_gibibytes: int = 0) -> list[tuple[Side, ...]]:
    """Group the sides. Engines start together where they fit, since starting takes longest."""
    weights = (model.gibibytes - _POOLS_GIBIBYTES) * layers / model.layers
    needed = len(_SIDES) * (weights + _POOLS_GIBIBYTES + more_gibibytes) * 2**30
    return [_SIDES] if torch.cuda.mem_get_info()[0] >= needed else [(side,) for side in _SIDES]


def measure(model: Model, cases: Collection[Case], record: Record) -> Iterator[str]:
    """Add those of the cases that the record lacks, and yield a line of progress at each step."""
    wanted = [case for case in cases if case_id(model, case) not in record["cases"]]
    plans = []
    for group in GROUPS:
        if own := tuple(case for case in group.cases if case in wanted):
            rank = group.rank or model
            layers = min(record["layers"], group.most_layers or rank.layers)
            # This comes before any engine starts, since one that has just ended still has memory.
            plans.append((group._replace(cases=own), rank, layers, sides_that_fit(rank, layers)))
    for plan in plans:
        yield from _measure_group(*plan, record)
        yield f"Timed {len(record['cases'])} of {len(cases_of(model))} cases"


def _measure_group(
    group: Group, model: Model, layers: int, turns: Sequence[Sequence[Side]], record: Record
) -> Iterator[str]:
    cases = group.cases
    options = {"cuda_graph_bs_prefill": [CHUNK], **group.options, **record["options"]}
    is_exact = any(case.batches for case in cases)
    times: dict[Case, dict[Side, float]] = {case: {} for case in cases}
    profiles: dict[Case, dict[Side, list[Profile]]] = {case: {} for case in cases}
    statuses: dict[Side, Status] = {}
    for sides in turns:
        yield f"Starting {' and '.join(sides)}; the first start compiles for minutes"
        setups = [Setup(side, model, layers, options, exact_batches=is_exact) for side in sides]
        with start_engines(setups) as workers:
            for wait in [worker.submit(partial(_warm_up, cases)) for worker in workers]:
                wait()
            for side, worker in zip(sides, workers, strict=True):
                for case in cases:
                    us = times[case][side] = worker.submit(partial(_time, case))()
                    yield f"{case.name:16}{side:8}{us / 1000:9.2f} ms"
                statuses[side] = worker.submit(status)()
                for case in cases:  # The profiler goes last, as it slows later launches.
                    profiles[case][side] = worker.submit(partial(_profile, case))()
    for case in cases:
        figures = _figures(case, times[case], statuses, profiles[case])
        if floors := _floors(model, case, options, record):
            figures["floor_stage_us"] = floors
        if layers != record["layers"]:
            figures["layers"] = layers
        record["cases"][case_id(model, case)] = figures
    yield from left_stages(statuses["onepass"])


def _figures(
    case: Case,
    times: Mapping[Side, float],
    statuses: Mapping[Side, Status],
    profiles: Mapping[Side, list[Profile]],
) -> Figures:
    stock, ours = ([step for step, _ in profiles[side]] for side in _SIDES)
    stock_launches, launches = (launches_by_stage(profiles[side]) for side in _SIDES)
    figures = Figures(
        us=times["onepass"],
        peers={PEER: times["stock"]},
        peak_bytes=statuses["onepass"]["peak_bytes"],
        peers_peak_bytes={PEER: statuses["stock"]["peak_bytes"]},
        stages=statuses["onepass"]["taken"],
        stage_us=by_stage(ours),
        peers_stage_us={PEER: by_stage(stock)},
        launches=sum(launches.values()),
        peers_launches={PEER: sum(stock_launches.values())},
        stage_launches=launches,
        peers_stage_launches={PEER: stock_launches},
    )
    if not case.steps:
        figures["kernel_us"] = by_kernel(ours)
        figures["peers_kernel_us"] = {PEER: by_kernel(stock)}
    return figures


def summary(record: Record) -> Iterator[str]:
    """Yield the lines of a table of the record."""
    times = f"{'SGLang, ms':>12}{'onepass, ms':>13}{'speed-up':>10}"
    yield f"{'':34}{times}{'peak GiB':>18}{'launches':>15}"
    for name, case in record["cases"].items():
        stock, ours = case["peers"][PEER] / 1000, case["us"] / 1000
        peaks = f"{case['peers_peak_bytes'][PEER] / 2**30:.2f} to {case['peak_bytes'] / 2**30:.2f}"
        launches = f"{case['peers_launches'][PEER]} to {case['launches']}"
        yield f"{name:34}{stock:12.2f}{ours:13.2f}{stock / ours:10.2f}{peaks:>18}{launches:>15}"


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
    def best(each: Case, tokens: int) -> tuple[float, float]:
        return min(_run(engine, each, tokens) for _ in range(case.runs))

    if case.steps:
        # The prefill cancels out.
        long, long_steps = best(case, _LEAD_TOKENS + case.steps)
        short, short_steps = best(case, _LEAD_TOKENS)
        return round((long - short) / (long_steps - short_steps) * 1e6, 1)
    seconds, _ = best(case, 1)
    if case.decoding:
        # So does that of the requests which decode.
        seconds -= best(case._replace(requests=0, batches=case.batches[:1]), 1)[0]
    return round(seconds * 1e6, 1)


def _profile(case: Case, engine: Any) -> list[Profile]:
    """Return a prefill's chunks, or the median of some steps that have every request."""
    ids = [f"beside-{case.name}-{i}" for i in range(case.decoding)]
    ids += [f"{DECODES if case.steps else PREFILLS}-{case.name}-{i}" for i in range(case.requests)]
    engine.flush_cache()
    generate(engine, *_requests(case, _LEAD_TOKENS if case.steps else 1), rid=ids)
    measured = status(engine)
    _check_batches(case, measured["batches"])
    if not case.steps:
        return measured["profiles"]
    whole = [(step, counts) for step, counts in measured["profiles"] if step[0] == case.requests]
    return [sorted(whole, key=lambda each: sum(each[0][1].values()))[len(whole) // 2]]


def _run(engine: Any, case: Case, tokens: int) -> tuple[float, float]:
    """Return the seconds and the steps that so many tokens take, from an empty prefix cache."""
    requests = _requests(case, tokens)
    engine.flush_cache()
    start = time.perf_counter()
    replies = generate(engine, *requests)
    seconds = time.perf_counter() - start
    if any(reply["meta_info"]["cached_tokens"] for reply in replies):
        raise EngineError("the engine did not empty its prefix cache")
    if case.batches:
        _check_batches(case, status(engine)["batches"])
    # An accepted draft saves a step.
    return seconds, max(reply["meta_info"].get("spec_verify_ct", tokens) for reply in replies)


def _requests(case: Case, tokens: int) -> tuple[list[list[int]], int | list[int]]:
    """Return the prompts, and the tokens to generate. A request that decodes is in every batch."""
    prompts = random_prompts([PAGE] * case.decoding + [case.length] * case.requests)
    if not case.decoding:
        return prompts, tokens
    return prompts, [len(case.batches)] * case.decoding + [tokens] * case.requests


def _check_batches(case: Case, batches: Sequence[Batch]) -> None:
    if (found := tuple(map(tuple, batches))) != case.batches:
        expected = _describe(case.batches)
        raise EngineError(f"{case.name}: expected batches of {expected}, got {_describe(found)}")


def _describe(batches: Sequence[Batch]) -> str:
    """Give the requests and their new tokens, as in "[32 x 256], [1 x 7936, 32 x 1]"."""
    runs = (
        ", ".join(f"{len(list(same))} x {tokens}" for tokens, same in itertools.groupby(batch))
        for batch in batches
    )
    return ", ".join(f"[{each}]" for each in runs)
