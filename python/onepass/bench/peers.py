"""Running other people's implementations: compile them, check them against ours, time them."""

import contextlib
import functools
import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onepass.bench.case import Call, Case, Sampler

_MAX_COMPILERS = 16  # Each holds a CUDA context and an input set.


class MismatchError(Exception):
    """A peer's results are not ours, so its time would be that of other work."""


@functools.cache
def _compile(function: Callable[..., Sequence[Tensor]]) -> Callable[..., Sequence[Tensor]]:
    return torch.compile(function, fullgraph=True, dynamic=False)


def compiled(function: Callable[..., Sequence[Tensor]], *arguments: object) -> Call:
    """Return a call of ``function`` under ``torch.compile``, specialised to these shapes."""
    return functools.partial(_compile(function), *arguments)


def check_peer(case: Case[Any], peer: str, device: str) -> None:
    """Raise :class:`MismatchError` unless the peer's results agree with ours in every row."""
    # Calls update their inputs, so each side draws its own copy.
    theirs, ours = (
        case.decode(set_up(case.inputs(Sampler(device)))())
        for set_up in (case.peers()[peer], case.ours)
    )
    for index, (actual, expected) in enumerate(zip(theirs, ours, strict=True)):
        if actual.shape != expected.shape:
            raise MismatchError(
                f"result {index} has shape {list(actual.shape)}, ours {list(expected.shape)}"
            )
        if not expected.is_floating_point():
            if not torch.equal(actual, expected):
                raise MismatchError(f"result {index} is not equal to ours")
        elif not (error := _worst_row_error(actual, expected)) <= case.tolerance:
            raise MismatchError(f"a row of result {index} is {error:.1%} from ours")


def _worst_row_error(actual: Tensor, expected: Tensor) -> float:
    error = (actual.float() - expected.float()).square().sum(-1)
    size = expected.float().square().sum(-1).clamp(min=torch.finfo(torch.float32).tiny)
    return float((error / size).max().sqrt())


def precompile_peers(cases: Sequence[Case[Any]]) -> None:
    """Fill Inductor's and Triton's disk caches on all cores. One by one, that takes minutes."""
    # The work is already spread over processes; each would otherwise start a pool of its own.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # Unless this is set, Inductor moves Triton's cache on first use, and other peers then miss it.
    os.environ.setdefault("TRITON_CACHE_DIR", str(Path.home() / ".triton" / "cache"))
    workers = min(len(os.sched_getaffinity(0)), _MAX_COMPILERS)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    # Failures are left unread: they recur, and are reported, when each peer is checked.
    with contextlib.suppress(BrokenExecutor), pool:
        for case in cases:
            for peer in case.peers():
                pool.submit(_call_once, case, peer)


def _call_once(case: Case[Any], peer: str) -> None:
    case.peers()[peer](case.inputs(Sampler("cuda")))()
    torch.cuda.empty_cache()
