"""How the demo times, compares and prints."""

import textwrap
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from onepass.models import PatchReport
from onepass.runtime import check_bad_values

_T = TypeVar("_T")


class Timed(NamedTuple, Generic[_T]):
    """A result, and the wall time that it took."""

    result: _T
    seconds: float


@dataclass(frozen=True)
class Comparison:
    """One job done by stock code and by onepass."""

    name: str
    stock_seconds: float
    onepass_seconds: float
    difference: float
    tolerance: float

    @property
    def agrees(self) -> bool:
        """Whether the results are close enough. NaN is not."""
        return self.difference <= self.tolerance


class SelfCheckError(Exception):
    """``patch`` left a module alone because an op disagreed with it."""


def show_report(report: PatchReport) -> None:
    """Print what was patched. Without this check, a broken op would only look slow."""
    say(report)
    for reason in report.skipped.values():
        if reason.startswith("the self-check"):
            raise SelfCheckError(reason)


def timed(work: Callable[[], _T], device: torch.device) -> Timed[_T]:
    """Run ``work`` once, and wait for the device to finish it without a report."""
    synchronize = torch.cuda.synchronize if device.type == "cuda" else torch.cpu.synchronize
    synchronize()
    start = time.perf_counter()
    result = work()
    synchronize()
    seconds = time.perf_counter() - start
    check_bad_values(device)
    return Timed(result, seconds)


def difference(actual: Tensor, expected: Tensor) -> float:
    """Return the L2 norm of the difference, as a fraction of the norm of ``expected``."""
    actual, expected = actual.float(), expected.float()
    return float((actual - expected).norm() / expected.norm())


def say(message: object) -> None:
    """Print under the current heading at once, so that it shows progress."""
    print(textwrap.indent(str(message), "  "), flush=True)


def show(comparisons: Sequence[Comparison]) -> None:
    """Print a table."""
    say(f"{'':30}{'stock':>11}{'onepass':>11}{'speed-up':>10}{'difference':>12}")
    for row in comparisons:
        times = f"{_duration(row.stock_seconds):>11}{_duration(row.onepass_seconds):>11}"
        speedup = row.stock_seconds / row.onepass_seconds
        verdict = f"{'agrees' if row.agrees else 'DISAGREES'} (limit {row.tolerance:.1%})"
        say(f"{row.name:30}{times}{speedup:9.2f}x{row.difference:12.2%}  {verdict}")


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.1f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
