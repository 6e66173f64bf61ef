"""Times decode steps over batches and contexts, stock and with the plugin.

A point's requests share their context through the prefix cache, so an engine prefills each context
once. Each request then has a few tokens of its own, which send it to its own experts and keys.
"""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypedDict

from onepass._native import source_hash
from onepass.bench.engines.engine import random_prompts
from onepass.bench.engines.models import glm
from onepass.bench.engines.probe import Setup
from onepass.bench.engines.record import Origin
from onepass.bench.engines.sglang.engine import SGLang
from onepass.bench.engines.sglang.pace import PACED, Tick
from onepass.bench.engines.timing import sides_that_fit
from onepass.bench.engines.worker import start_engines, status

PEER = SGLang.plugin.title
MODEL = glm.MODEL  # The others have states too large for so many requests, or a shorter context.
OWN_TOKENS = 8
TIMED_STEPS = 32
_LEAD_STEPS = 8
_TOKENS = 2 + _LEAD_STEPS + TIMED_STEPS  # The prefill gives one, and a last step ends the timing.

# A prefill's indexer scores each new token against the keys of all its requests. With this many,
# it also has as many tokens as some decode step, so the engine has little more to compile.
_PREFILL_REQUESTS = 16
_TOKENS_PER_REQUEST = 512  # Its own pages, with what the engine reserves.
# A request holds its state and up to two for checkpoints. The engine would also set one aside for
# its prefix, which leaves two engines no room on a GPU. These requests share that one.
STATES_PER_REQUEST = 3
_SPARE_STATES = 32
_MORE_GIBIBYTES = 6  # Beyond what the model's other cases are allowed.


class Point(NamedTuple):
    """A batch, and the tokens that its requests share. The prefix cache needs multiples of 256."""

    context: int
    batch: int

    @property
    def id(self) -> str:
        """The point's name on the command line and in the record."""
        return f"l{self.context // 1024}k-b{self.batch}"


POINTS = {
    point.id: point
    for point in (Point(context, 2**n) for context in (1024, 8192, 131_072) for n in range(9))
}


class Figures(TypedDict):
    """A point, and the wall time of its median step."""

    context: int
    batch: int
    us: float
    peers: dict[str, float]


class Record(Origin):
    """A whole sweep: the stages that ran on onepass, the points, and why any has no time."""

    source_hash: str
    stages: list[str]
    points: dict[str, Figures]
    failures: dict[str, str]


def new_record(origin: Origin) -> Record:
    """Return a record with no point timed yet."""
    return Record(**origin, source_hash=source_hash(), stages=[], points={}, failures={})


def engine_options(points: Sequence[Point]) -> dict[str, Any]:
    """Return the arguments with which an engine has room for each point, and a graph for it."""
    batches = sorted({point.batch for point in points})
    longest = max(point.context for point in points)
    return {
        "context_length": longest + _TOKENS_PER_REQUEST,
        "cuda_graph_bs_decode": batches,
        "max_mamba_cache_size": STATES_PER_REQUEST * batches[-1] + _SPARE_STATES,
        "max_running_requests": batches[-1],
        "max_total_tokens": longest + _TOKENS_PER_REQUEST * (batches[-1] + 2),
        "mem_fraction_static": 0.98,  # The engine takes the other's memory for its own.
        "prefill_max_requests": _PREFILL_REQUESTS,
    }


def measure(points: Sequence[Point], record: Record) -> Iterator[str]:
    """Add the points to the record, and yield a line of progress after each change to it."""
    options = engine_options(points) | record["options"]
    times: dict[tuple[str, Point], float] = {}
    for sides in sides_that_fit(MODEL, record["layers"], _MORE_GIBIBYTES):
        yield f"Starting {' and '.join(sides)}; the first start compiles for minutes"
        setups = [
            Setup(side, MODEL, record["layers"], options, states_per_request=STATES_PER_REQUEST)
            for side in sides
        ]
        with start_engines(SGLang, setups) as workers:
            for worker in workers:
                stages = worker.submit(status)()
                record["stages"] += stages["taken"]
                yield from SGLang.left_stages(stages)
            yield "Started"
            for context in dict.fromkeys(point.context for point in points):
                group = [point for point in points if point.context == context]
                for wait in [worker.submit(partial(_prefill, context)) for worker in workers]:
                    wait()
                # A point can be over in 0.1 s, too soon for the GPU and the host to settle.
                for worker in workers:
                    worker.submit(partial(_time, group[0]))()
                yield f"Prefilled {context} tokens"
                # The sides take turns, so that a drift in the GPU's clock falls on both.
                for point, (side, worker) in itertools.product(
                    group, zip(sides, workers, strict=True)
                ):
                    result = worker.submit(partial(_time, point))()
                    if isinstance(result, str):
                        record["failures"][f"{point.id}, {side}"] = result
                        yield f"{point.id:12}{side:8} failed: {result}"
                        continue
                    times[side, point] = result
                    if ("stock", point) in times and ("onepass", point) in times:
                        record["points"][point.id] = Figures(
                            context=point.context,
                            batch=point.batch,
                            us=times["onepass", point],
                            peers={PEER: times["stock", point]},
                        )
                    yield f"{point.id:12}{side:8}{result / 1000:9.2f} ms"


def summary(record: Record) -> Iterator[str]:
    """Yield the lines of a table of the record."""
    yield f"{'':12}{'SGLang, ms':>12}{'onepass, ms':>13}{'speed-up':>10}"
    for name, point in record["points"].items():
        stock, ours = point["peers"][PEER] / 1000, point["us"] / 1000
        yield f"{name:12}{stock:12.2f}{ours:13.2f}{stock / ours:10.2f}"
    for name, reason in record["failures"].items():
        yield f"{name} failed: {reason}"


def _prompts(context: int, batch: int) -> list[list[int]]:
    (shared,) = random_prompts([context])
    return [shared + own for own in random_prompts([OWN_TOKENS] * batch, seed=1)]


def _prefill(context: int, engine: SGLang) -> None:
    engine.flush_cache()
    engine.generate(_prompts(context, 1), 1)


def _time(point: Point, engine: SGLang) -> float | str:
    """Return the microseconds of the point's median step, or why the engine did other work."""
    ids = [f"{PACED}-{point.id}-{index}" for index in range(point.batch)]
    replies = engine.generate(_prompts(*point), _TOKENS, request_ids=ids)
    ticks = engine.status()["ticks"]
    cached = {reply.cached for reply in replies}
    if cached != {point.context}:
        return f"the requests found {sorted(cached)} tokens in the prefix cache"
    return _median_step(point, ticks)


def _median_step(point: Point, ticks: Sequence[Tick]) -> float | str:
    steps = [
        (before, after)
        for before, after in itertools.pairwise(ticks)
        if before["requests"] == after["requests"] == point.batch
    ][_LEAD_STEPS:]
    if len(steps) < TIMED_STEPS // 2:
        return f"the steps' batches were {[each['requests'] for each in ticks]}"
    shortest, longest = steps[0][0]["shortest"], steps[-1][1]["longest"]
    if not point.context < shortest <= longest <= point.context + OWN_TOKENS + _TOKENS:
        return f"the requests had {shortest} to {longest} tokens"
    if not all(step["in_graph"] for step, _ in steps):
        return "some steps ran outside a CUDA graph"
    seconds = statistics.median(after["seconds"] - before["seconds"] for before, after in steps)
    return round(1e6 * seconds, 1)
