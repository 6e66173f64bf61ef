"""Times whole steps of the engine, stock and with the plugin."""

import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from onepass.bench.engines.cases import PAGE, Batch, Case, Group
from onepass.bench.engines.engine import Engine, EngineError, merge_options, random_prompts
from onepass.bench.engines.model import Model
from onepass.bench.engines.probe import Setup, Side, Status
from onepass.bench.engines.profile import Profile, by_kernel, by_stage, launches_by_stage
from onepass.bench.engines.record import Figures, Record, Run, cases_in
from onepass.bench.engines.worker import start_engines, status

_SIDES: tuple[Side, ...] = ("stock", "onepass")
_LEAD_TOKENS = 8
_POOLS_GIBIBYTES = 12  # What an engine needs however few its layers.
# With one of these options, a decode step reads other bytes than its model's floors count.
_BEYOND_FLOORS = {"speculative_algorithm", "speculative_config", "kv_cache_dtype"}


@dataclass
class _Measured:
    """What one side has given so far."""

    status: Status
    us: dict[Case, float]
    profiles: dict[Case, list[Profile]] = field(default_factory=lambda: defaultdict(list))


def sides_that_fit(model: Model, layers: int, more_gibibytes: int = 0) -> list[tuple[Side, ...]]:
    """Group the sides. Engines start together where they fit, since starting takes longest."""
    weights = (model.gibibytes - _POOLS_GIBIBYTES) * layers / model.layers
    needed = len(_SIDES) * (weights + _POOLS_GIBIBYTES + more_gibibytes) * 2**30
    return [_SIDES] if torch.cuda.mem_get_info()[0] >= needed else [(side,) for side in _SIDES]


def measure(
    kind: type[Engine], model: Model, cases: Collection[Case], record: Record
) -> Iterator[str]:
    """Add those of the cases that the record lacks, and yield a line of progress at each step."""
    engine = kind.plugin.package
    whole = {name for name, figures in cases_in(record, engine).items() if figures["launches"]}
    plans = []
    for group in kind.groups:
        if own := tuple(case for case in group.cases if case in cases and case.name not in whole):
            rank = group.rank or model
            layers = min(record["engines"][engine]["layers"], group.most_layers or rank.layers)
            # This comes before any engine starts, since one that has just ended still has memory.
            plans.append((group._replace(cases=own), rank, layers, sides_that_fit(rank, layers)))
    for plan in plans:
        yield from _measure_group(kind, *plan, record)
        yield f"Timed {len(cases_in(record, engine))} of {len(kind.cases_of(model))} cases"


def _measure_group(
    kind: type[Engine],
    group: Group,
    model: Model,
    layers: int,
    turns: Sequence[Sequence[Side]],
    record: Record,
) -> Iterator[str]:
    cases, run = group.cases, record["engines"][kind.plugin.package]
    options = merge_options(group.options, run["options"])
    is_exact = any(case.batches for case in cases)
    measured: dict[Side, _Measured] = {}

    def enter_figures() -> None:
        for case in cases if len(measured) == len(_SIDES) else ():
            figures = _figures(kind, case, measured["stock"], measured["onepass"])
            if floors := _floors(model, case, options, run):
                figures["floor_stage_us"] = floors
            if layers != run["layers"]:
                figures["layers"] = layers
            record["cases"][kind.case_id(model, case)] = figures

    for sides in turns:
        yield f"Starting {' and '.join(sides)}; the first start compiles for minutes"
        setups = [Setup(side, model, layers, options, exact_batches=is_exact) for side in sides]
        with start_engines(kind, setups) as workers:
            for wait in [worker.submit(partial(_warm_up, cases)) for worker in workers]:
                wait()
            for side, worker in zip(sides, workers, strict=True):
                times = {}
                for case in cases:
                    times[case] = worker.submit(partial(_time, case))()
                    yield f"{case.name:16}{side:8}{times[case] / 1000:9.2f} ms"
                own = measured[side] = _Measured(worker.submit(status)(), times)
                enter_figures()  # The times then outlast a failure of the profiler.
                yield from kind.left_stages(own.status)
                yield f"Profiling {side}"  # The profiler goes last, as it slows later launches.
                own.profiles = {case: worker.submit(partial(_profile, case))() for case in cases}
                enter_figures()
                yield f"Profiled {side}"


def _figures(kind: type[Engine], case: Case, stock: _Measured, ours: _Measured) -> Figures:
    peer, sides = kind.plugin.title, (stock, ours)
    stock_steps, steps = ([step for step, _ in side.profiles[case]] for side in sides)
    stock_launches, launches = (launches_by_stage(x.profiles[case], kind.kernels) for x in sides)
    figures = Figures(
        us=ours.us[case],
        peers={peer: stock.us[case]},
        peak_bytes=ours.status["peak_bytes"],
        peers_peak_bytes={peer: stock.status["peak_bytes"]},
        stages=ours.status["taken"],
        stage_us=by_stage(steps, kind.kernels),
        peers_stage_us={peer: by_stage(stock_steps, kind.kernels)},
        launches=sum(launches.values()),
        peers_launches={peer: sum(stock_launches.values())},
        stage_launches=launches,
        peers_stage_launches={peer: stock_launches},
    )
    if not case.steps:
        figures["kernel_us"] = by_kernel(steps)
        figures["peers_kernel_us"] = {peer: by_kernel(stock_steps)}
    return figures


def summary(peer: str, cases: Mapping[str, Figures]) -> Iterator[str]:
    """Yield the lines of a table of one engine's cases."""
    times = f"{peer + ', ms':>13}{'onepass, ms':>13}{'speed-up':>10}"
    yield f"{'':16}{times}{'peak GiB':>18}{'launches':>15}"
    for name, case in cases.items():
        stock, ours = case["peers"][peer] / 1000, case["us"] / 1000
        peaks = f"{case['peers_peak_bytes'][peer] / 2**30:.2f} to {case['peak_bytes'] / 2**30:.2f}"
        launches = f"{case['peers_launches'][peer]} to {case['launches']}"
        yield f"{name:16}{stock:13.2f}{ours:13.2f}{stock / ours:10.2f}{peaks:>18}{launches:>15}"


def _floors(model: Model, case: Case, options: Mapping[str, Any], run: Run) -> dict[str, float]:
    """Return each stage's least time in a decode step without drafts, on the model's own cache."""
    if not (case.steps and model.decode_bytes) or _BEYOND_FLOORS & options.keys():
        return {}
    reads = model.decode_bytes(model.config(run["layers"]), case.requests, case.length)
    return {stage: round(size / run["read_bytes_per_us"], 1) for stage, size in reads.items()}


def _warm_up(cases: tuple[Case, ...], engine: Engine) -> None:
    for case in cases:
        _run(engine, case, _LEAD_TOKENS if case.steps else 1)


def _time(case: Case, engine: Engine) -> float:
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


def _profile(case: Case, engine: Engine) -> list[Profile]:
    """Return a prefill's chunks, or the median of some steps that have every request."""
    engine.flush_cache()
    engine.profile(case, *_requests(case, _LEAD_TOKENS if case.steps else 1))
    measured = engine.status()
    _check_batches(case, measured["batches"])
    if not case.steps:
        return measured["profiles"]
    whole = [(step, counts) for step, counts in measured["profiles"] if step[0] == case.requests]
    if not whole:
        raise EngineError(f"{case.name}: no profiled step had all {case.requests} requests")
    return [sorted(whole, key=lambda each: sum(each[0][1].values()))[len(whole) // 2]]


def _run(engine: Engine, case: Case, tokens: int) -> tuple[float, float]:
    """Return the seconds and the steps that so many tokens take, from an empty prefix cache."""
    requests = _requests(case, tokens)
    engine.flush_cache()
    start = time.perf_counter()
    replies = engine.generate(*requests)
    seconds = time.perf_counter() - start
    if any(reply.cached for reply in replies):
        raise EngineError("the engine did not empty its prefix cache")
    if case.batches:
        _check_batches(case, engine.status()["batches"])
    return seconds, max(reply.steps for reply in replies)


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
