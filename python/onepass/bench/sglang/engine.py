"""An SGLang engine in a process of its own, since the engine's settings are global."""

import multiprocessing.util
import os
import random
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from onepass.bench.sglang.model import Model
from onepass.bench.sglang.probe import STATUS_KEY, Probe, Side, Status, run_scheduler
from onepass.engines.sglang.planning import PLUGIN

_T = TypeVar("_T")

CHUNK = 8192
DRAFT_TOKENS = 4
MTP = {
    "speculative_algorithm": "EAGLE",
    "speculative_eagle_topk": 1,
    "speculative_num_steps": DRAFT_TOKENS - 1,
    "speculative_num_draft_tokens": DRAFT_TOKENS,
}

# The pools are capped, so that several engines can share a GPU.
_OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "enable_multimodal": False,
    "grammar_backend": "none",
    "log_level": "info",
    "watchdog_timeout": 1200,
    "kv_cache_dtype": "bfloat16",
    "context_length": 40960,
    "chunked_prefill_size": CHUNK,
    "mem_fraction_static": 0.9,
    "max_total_tokens": 300_000,
    "max_running_requests": 32,
    "max_mamba_cache_size": 192,
}
_LOG_LINES = 30
_TOKEN_IDS = range(2, 16384)  # Every model has these, and none of them is special.

_engine: Any = None  # Each worker process has one.


class EngineError(Exception):
    """An engine failed, or does not run what was asked."""


@dataclass(frozen=True)
class Setup:
    """What an engine runs. ``options`` are arguments of ``sglang.Engine``.

    ``states_per_request`` replaces the engine's own estimate, by which it limits its batch.
    With ``exact_batches``, prompts that fit a chunk are one batch, and the status lists each batch.
    """

    side: Side
    model: Model
    layers: int
    options: Mapping[str, Any]
    for_comparing: bool = False
    free_routing: bool = False
    states_per_request: int | None = None
    exact_batches: bool = False


class Worker:
    """Runs functions of an engine, in that engine's process."""

    def __init__(self, setup: Setup, folder: Path) -> None:
        self._log = folder / "log"
        self._log.touch()
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._started = self._process.submit(_start, setup, folder, self._log)

    def submit(self, function: Callable[[Any], _T]) -> Callable[[], _T]:
        """Start ``function(engine)``, and return a function that waits for its result."""
        future = self._process.submit(_apply, function)
        return partial(self._wait, future)

    def close(self) -> None:
        """Stop the engine, and free its memory."""
        self._process.shutdown(cancel_futures=True)

    def _wait(self, future: Future[_T]) -> _T:
        try:
            self._started.result()
            return future.result()
        except Exception as error:
            ending = "\n".join(self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:])
            raise EngineError(f"{error}\nIts log is {self._log}, and ends:\n{ending}") from error


@contextmanager
def start_engines(setups: Sequence[Setup]) -> Iterator[list[Worker]]:
    """Start the engines all at once. Their logs are left in the temporary folder."""
    with ExitStack() as stack:
        workers = []
        for setup in setups:
            workers.append(Worker(setup, Path(tempfile.mkdtemp(prefix="onepass-sglang-"))))
            stack.callback(workers[-1].close)
        yield workers


def random_prompts(lengths: Sequence[int], seed: int = 0) -> list[list[int]]:
    """Return token ids."""
    draw = random.Random(seed)
    return [draw.choices(_TOKEN_IDS, k=length) for length in lengths]


def generate(
    engine: Any, prompts: list[list[int]], tokens: int | Sequence[int], **options: Any
) -> list[Any]:
    """Continue the prompts greedily by exactly so many tokens, or each by its own number."""

    def greedy(count: int) -> dict[str, Any]:
        return {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}

    sampling = greedy(tokens) if isinstance(tokens, int) else list(map(greedy, tokens))
    return list(engine.generate(input_ids=prompts, sampling_params=sampling, **options))


def status(engine: Any) -> Status:
    """Return the first rank's status, and start its measurements anew."""
    result: Status = engine.get_server_info()["internal_states"][0][STATUS_KEY]
    return result


def left_stages(stages: Status) -> list[str]:
    """Return a line for each stage that onepass did not take."""
    return [f"The {stage} stage stayed SGLang's: {why}" for stage, why in stages["left"].items()]


def _start(setup: Setup, folder: Path, log: Path) -> None:
    global _engine  # noqa: PLW0603
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    both_ways = PLUGIN.choose_stages() if setup.side == "both" else []
    if setup.side != "onepass":
        os.environ[PLUGIN.switch] = "off"
    setup.model.write_config(folder, setup.layers, for_comparing=setup.for_comparing)

    from sglang.srt.entrypoints.engine import Engine

    probe = Probe(
        setup.model,
        for_comparing=setup.for_comparing,
        free_routing=setup.free_routing,
        both_ways=both_ways,
        states_per_request=setup.states_per_request,
        exact_batches=setup.exact_batches,
    )
    Engine.run_scheduler_process_func = staticmethod(partial(run_scheduler, probe))
    _engine = Engine(model_path=str(folder), **{**_OPTIONS, **setup.model.options, **setup.options})
    # A worker process skips atexit, and would wait for the engine's own processes forever.
    multiprocessing.util.Finalize(None, _engine.shutdown, exitpriority=0)

    # SGLang only logs a plugin's failure, and goes on without it.
    stages = status(_engine)
    if setup.side != "stock" and not stages["taken"]:
        raise EngineError(f"onepass took no stage: {stages['left'] or 'the plugin did not load'}")


def _apply(function: Callable[[Any], _T]) -> _T:
    return function(_engine)
