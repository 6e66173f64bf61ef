"""Time every operation on fixed cases, beside the peers that are installed.

To tune a kernel, build a case's input sets once and time them as often as needed::

    calls = CASES["mtp-norm/t64"].calls()
    microseconds = time_calls(calls)
"""

from onepass.bench.cases import CASES
from onepass.bench.command import add_arguments, run
from onepass.bench.timing import time_calls

__all__ = ["CASES", "add_arguments", "run", "time_calls"]
