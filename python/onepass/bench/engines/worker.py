"""An engine in a process of its own, since its settings are global."""

import faulthandler
import multiprocessing.util
import os
import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from onepass.bench.engines.engine import Engine, EngineError
from onepass.bench.engines.probe import Setup, Status

_T = TypeVar("_T")

_LOG_LINES = 30

_engine: Engine  # Each worker process has one.


class Worker:
    """Runs functions of an engine, in that engine's process."""

    def __init__(self, kind: type[Engine], setup: Setup) -> None:
        folder = Path(tempfile.mkdtemp(prefix=f"onepass-{kind.plugin.package}-{setup.side}-"))
        self._log = folder / "log"
        self._log.touch()
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._started = self._process.submit(_start, kind, setup, folder, self._log)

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
            with self._log.open("a") as file:  # The cause has the worker's own traceback.
                traceback.print_exception(error.__cause__ or error, file=file, chain=False)
            ending = "\n".join(self._log.read_text(errors="replace").splitlines()[-_LOG_LINES:])
            raise EngineError(f"{error}\nIts log is {self._log}, and ends:\n{ending}") from error


@contextmanager
def start_engines(kind: type[Engine], setups: Sequence[Setup]) -> Iterator[list[Worker]]:
    """Start the engines all at once. Their logs are left in the temporary folder."""
    with ExitStack() as stack:
        workers = []
        for setup in setups:
            workers.append(Worker(kind, setup))
            stack.callback(workers[-1].close)
        yield workers


def status(engine: Engine) -> Status:
    """Be a worker's job that returns its engine's status."""
    return engine.status()


def _start(kind: type[Engine], setup: Setup, folder: Path, log: Path) -> None:
    global _engine  # noqa: PLW0603
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    faulthandler.enable(2)  # A crash then leaves its traceback in the log.
    if setup.side != "onepass":
        os.environ[kind.plugin.switch] = "off"
    setup.model.write_config(folder, setup.layers, for_comparing=setup.for_comparing)
    # A worker process skips atexit, and would wait forever for the engine's own processes, or for
    # those that a failed start has left.
    multiprocessing.util.Finalize(None, _kill_children, exitpriority=0)
    _engine = kind(setup, folder)
    multiprocessing.util.Finalize(None, _engine.close, exitpriority=1)

    # An engine may only log a plugin's failure, and go on without it.
    stages = _engine.status()
    if setup.side != "stock" and not stages["taken"]:
        raise EngineError(f"onepass took no stage: {stages['left'] or 'the plugin did not load'}")


def _kill_children() -> None:
    for child in multiprocessing.active_children():
        child.kill()


def _apply(function: Callable[[Any], _T]) -> _T:
    return function(_engine)
