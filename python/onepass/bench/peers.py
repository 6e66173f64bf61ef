"""Running one of other people's implementations: compile it, check it against ours, time it."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onepass.bench.case import Call, Case, Implementation, Sampler
from onepass.bench.timing import release_unused_memory, rest_before, time_calls
from onepass.bench.tuning import tune_afresh
from onepass.bench.worker import reason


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
    theirs, ours = (_outcome(case, set_up, device) for set_up in (case.peers()[peer], case.ours))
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


def _outcome(case: Case[Any], set_up: Implementation[Any], device: str) -> Sequence[Tensor]:
    inputs = case.inputs(Sampler(device))  # Calls update their inputs, so each draws its own copy.
    return case.compared(inputs, set_up(inputs)())


def _worst_row_error(actual: Tensor, expected: Tensor) -> float:
    error = (actual.float() - expected.float()).square().sum(-1)
    size = expected.float().square().sum(-1).clamp(min=torch.finfo(torch.float32).tiny)
    return float((error / size).max().sqrt())


def warm_peer(case: Case[Any], peer: str) -> None:
    """Call a peer once, for it to load and compile what it needs."""
    try:
        case.peers()[peer](case.inputs(Sampler("cuda")))()
    except Exception:  # It recurs, and is reported, when the peer is checked.
        _require_usable_gpu()
    torch.cuda.empty_cache()


def measure_peer(case: Case[Any], peer: str) -> float | str:
    """Return a peer's microseconds per call, or why it has none."""
    _tune_for(case)
    result = _check_and_time(case, peer)
    release_unused_memory()  # The next peer may run in another process.
    return result


def _check_and_time(case: Case[Any], peer: str) -> float | str:
    try:
        check_peer(case, peer, "cuda")
    except MismatchError as error:
        return f"{reason(error)}, in {_time_peer(case, peer):.1f} µs"
    except Exception as error:
        _require_usable_gpu()
        return reason(error)
    return round(_time_peer(case, peer), 3)


def _require_usable_gpu() -> None:
    """Raise if a kernel has faulted. Other errors of an eager call are not worth a new process."""
    torch.cuda.synchronize()


def _time_peer(case: Case[Any], peer: str) -> float:
    if wall := case.wall_time(peer):
        return wall.us
    rest_before(case)
    return time_calls(case.calls(peer))


@functools.lru_cache(maxsize=1)
def _tune_for(_case: Case[Any]) -> None:
    """Let the peers of one case, and no others, share the choices for their common kernels."""
    with contextlib.suppress(ModuleNotFoundError):  # Some peers need no Triton.
        tune_afresh()
