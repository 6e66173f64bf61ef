"""The engine's HTTP server, which only this machine can reach."""

import json
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from http import HTTPStatus
from http.client import HTTPConnection
from typing import Any

from torch import distributed

from onepass.bench.engines.engine import EngineError
from onepass.engines.lightllm.launcher import serve

_HOST = "127.0.0.1"
_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "NCCL_SOCKET_IFNAME": "lo"}
_POLL_SECONDS = 0.2


class Server:
    """The front process, which starts all the others."""

    def __init__(self, options: Mapping[str, Any], prepare: Callable[[], None]) -> None:
        """Return once it answers. The model's worker first calls ``prepare``."""
        with socket.create_server((_HOST, 0)) as unused:
            self._port: int = unused.getsockname()[1]
        arguments = list(command_line({**options, "host": _HOST, "port": self._port}))
        self._front = multiprocessing.get_context("spawn").Process(
            target=_run_front, args=(arguments, prepare)
        )
        self._front.start()
        while self._front.is_alive():
            with suppress(ConnectionError):
                self.post("/readiness", {})
                return
            time.sleep(_POLL_SECONDS)
        raise EngineError("the server did not start")

    @property
    def sentinel(self) -> int:
        """Becomes ready when the server has ended."""
        return self._front.sentinel

    def post(self, path: str, request: Mapping[str, Any]) -> Any:
        """Return the answer to one request."""
        with closing(HTTPConnection(_HOST, self._port)) as connection:
            connection.request("POST", path, json.dumps(request))
            response = connection.getresponse()
            answer = response.read().decode()
        if response.status != HTTPStatus.OK:
            raise EngineError(f"{path}: the server answered {response.status}, {answer}")
        return json.loads(answer)

    def close(self) -> None:
        """End every process. On this signal the front waits for no request."""
        if self._front.pid and self._front.is_alive():
            os.kill(self._front.pid, signal.SIGINT)
        self._front.join()


def command_line(options: Mapping[str, Any]) -> Iterator[str]:
    """Yield flags by their names. True sets a switch, and None or False leaves a flag out."""
    for name, value in options.items():
        if value is None or value is False:
            continue
        yield f"--{name}"
        if value is not True:
            yield from map(str, value if isinstance(value, list) else [value])


def _run_front(arguments: Sequence[str], prepare: Callable[[], None]) -> None:
    os.environ.update(_ENVIRONMENT)
    from lightllm.utils.start_utils import kill_recursive, process_manager

    start = process_manager.start_submodule_processes

    def start_confined(start_funcs: Sequence[Any], start_args: Sequence[tuple[Any, ...]]) -> None:
        calls = [(target, *args) for target, args in zip(start_funcs, start_args, strict=True)]
        start([_run_confined] * len(calls), calls)

    process_manager.start_submodule_processes = start_confined
    worker_id = multiprocessing.get_context("spawn").RawValue("i")
    threading.Thread(target=_end_after, args=(worker_id,), daemon=True).start()
    try:
        serve(arguments, partial(_prepare_worker, worker_id, prepare))
    except (EOFError, KeyboardInterrupt):  # Their tracebacks would bury the cause in the log.
        sys.exit("The server's start was cut short")
    finally:  # After a failed start, the front would wait for the processes that did start.
        for child in multiprocessing.active_children():
            kill_recursive(child)


def _end_after(worker_id: Any) -> None:
    """The server would outlive its model's worker, and leave every request waiting."""
    from lightllm.utils.process_check import is_process_active

    while not worker_id.value or is_process_active(worker_id.value):
        time.sleep(_POLL_SECONDS)
    os.kill(os.getpid(), signal.SIGINT)


def _run_confined(target: Callable[..., None], *args: Any) -> None:
    """The services for metrics and profiles would listen on every address, and accept pickles."""
    from rpyc.utils.server import ThreadedServer

    listen = ThreadedServer.__init__

    def listen_locally(server: Any, *args: Any, **options: Any) -> None:
        listen(server, *args, **options, hostname=_HOST if "port" in options else None)

    ThreadedServer.__init__ = listen_locally
    target(*args)


def _prepare_worker(worker_id: Any, prepare: Callable[[], None]) -> None:
    join = distributed.init_process_group

    def join_alone(backend: str, **_: object) -> None:
        """PyTorch's own store would listen on every address too, and one rank needs none."""
        store = distributed.HashStore()  # type: ignore[attr-defined]
        join(backend, store=store, rank=0, world_size=1)

    def end_worker(failure: threading.ExceptHookArgs) -> None:
        """The engine's loop runs in threads, whose failure the worker would outlive."""
        threading.__excepthook__(failure)
        os._exit(1)

    worker_id.value = os.getpid()
    distributed.init_process_group = join_alone  # type: ignore[assignment]
    threading.excepthook = end_worker
    prepare()
