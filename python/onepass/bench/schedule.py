"""When and where each peer runs: compiled on every core, and then timed on an idle GPU.

All of it happens in other processes, so whatever is wrong with one peer, the others still run.
"""

import contextlib
import functools
import os
import queue
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from onepass.bench.case import Case
from onepass.bench.cases import lightllm
from onepass.bench.cases.delta_layer import VLLM, VLLM_RECURRENCE
from onepass.bench.cases.model import STOCK, WITH_FLA, Prefill, import_models
from onepass.bench.peers import measure_peer, warm_peer
from onepass.bench.tuning import compile_unclaimed, pin_toolchain, tune_afresh
from onepass.bench.worker import Worker, WorkerError, WorkerTimeoutError

_MAX_COMPILERS = 16  # Each holds a CUDA context and an input set.
_COMPILE_SECONDS = 180
_PEER_SECONDS = 60  # For one case, once it is compiled.
_MODEL_SECONDS = 150  # A kernel that is specialised to the prompt's length may yet be compiled.
_WITHOUT_FLA = (STOCK, VLLM, VLLM_RECURRENCE, lightllm.NAME, lightllm.RECURRENCE)


class Job(NamedTuple):
    """One peer in one case."""

    case: Case[Any]
    peer: str

    @property
    def is_model(self) -> bool:
        """Whether the case is a whole model."""
        return isinstance(self.case, Prefill)

    @property
    def is_generated(self) -> bool:
        """Whether Inductor writes the peer's kernels."""
        return self.peer.startswith("torch.compile")

    @property
    def fla_peer(self) -> str | None:
        """The case's peer that runs all of this one's FLA kernels, if it has any."""
        if self.is_generated or self.peer in _WITHOUT_FLA:
            return None
        return next((peer for peer in self.case.peers() if peer in ("FLA", WITH_FLA)), None)


_Results = Iterator[tuple[Job, float | str]]


def time_peers(jobs: Sequence[Job]) -> _Results:
    """Yield each job's microseconds, or why it has none.

    A run may be cut short, so the models come first, then hand-written kernels, then Inductor's.
    """
    # The work is already spread over processes; each would otherwise start a pool of its own.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # SGLang would compile DeepGEMM for every batch size at its first call.
    os.environ.setdefault("SGLANG_JIT_DEEPGEMM_PRECOMPILE", "0")
    with contextlib.suppress(ModuleNotFoundError):  # Some peers need no Triton.
        pin_toolchain()
    jobs = sorted(jobs, key=lambda job: (not job.is_model, job.is_generated))
    if first := [job for job in jobs if job.is_model or job.fla_peer]:
        yield from _time_models_and_fla(first)
    if rest := [job for job in jobs if job not in first]:
        yield from _time_where_warmed(rest)


def _time_models_and_fla(jobs: Sequence[Job]) -> _Results:
    with (
        contextlib.closing(Worker(functools.partial(import_models, with_fla=False))) as without_fla,
        contextlib.closing(Worker(_import_models_with_fla)) as with_fla,
    ):
        _compile_fla(jobs)
        # Without FLA a model takes most of the GPU's memory, so nothing may hold any before it.
        yield from _time({job: without_fla for job in jobs if not job.fla_peer})
        without_fla.close()
        yield from _time({job: with_fla for job in jobs if job.fla_peer})


def _import_models_with_fla() -> None:
    tune_afresh()  # FLA reads its settings when it is imported.
    import_models(with_fla=True)


def _compile_fla(jobs: Sequence[Job]) -> None:
    """Fill Triton's disk cache. The copies of a job divide its kernels between them."""
    distinct = {Job(job.case.compiled_as(), peer): None for job in jobs if (peer := job.fla_peer)}
    copies = [job for job in distinct for _ in range(_cores())]
    with tempfile.TemporaryDirectory() as claims, _pool(len(copies)) as workers:
        _spread(functools.partial(_compile_share, Path(claims)), copies, workers)


def _compile_share(claims: Path, case: Case[Any], peer: str) -> None:
    compile_unclaimed(claims)
    warm_peer(case, peer)


def _time_where_warmed(jobs: Sequence[Job]) -> _Results:
    """Time each peer in the process that has already imported, traced and compiled it."""
    with _pool(len(jobs)) as workers:
        longest_first = sorted(jobs, key=lambda job: not job.is_generated)
        owners = _spread(warm_peer, longest_first, workers)
        yield from _time({job: owners[job] for job in jobs})


def _cores() -> int:
    return min(len(os.sched_getaffinity(0)), _MAX_COMPILERS)


@contextlib.contextmanager
def _pool(job_count: int) -> Iterator[list[Worker]]:
    with contextlib.ExitStack() as stack:
        size = min(job_count, _cores())
        yield [stack.enter_context(contextlib.closing(Worker())) for _ in range(size)]


def _spread(
    function: Callable[[Case[Any], str], None], jobs: Sequence[Job], workers: Sequence[Worker]
) -> dict[Job, Worker]:
    """Call ``function`` on each job in whichever worker is free, and return which that was."""
    owners = {}
    waiting: queue.SimpleQueue[Job] = queue.SimpleQueue()
    for job in jobs:
        waiting.put(job)

    def work_through(worker: Worker) -> None:
        with contextlib.suppress(queue.Empty):
            while job := waiting.get_nowait():
                owners[job] = worker
                with contextlib.suppress(WorkerError):  # It recurs when the peer is checked.
                    worker.call(function, *job, seconds=_COMPILE_SECONDS)

    with ThreadPoolExecutor(_MAX_COMPILERS) as threads:
        list(threads.map(work_through, workers))
    return owners


def _time(workers: dict[Job, Worker]) -> _Results:
    hung: dict[tuple[str, str], str] = {}
    for job, worker in workers.items():
        kind, seconds = (
            (job.case.family, job.peer),
            _MODEL_SECONDS if job.is_model else _PEER_SECONDS,
        )
        try:
            result = hung.get(kind) or worker.call(measure_peer, *job, seconds=seconds)
        except WorkerError as error:
            result = str(error)
            if isinstance(error, WorkerTimeoutError):
                hung[kind] = f"skipped after it hung in {job.case.variant}"
        yield job, result
