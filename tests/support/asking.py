"""Asks onepass.supports about a test's call."""

import dataclasses
import functools

import pytest

import onepass
from onepass._operators import public_functions
from support.call import without_copies


class _Answered(BaseException):
    """Carries the answer out of an adapter, which would go on to use the operation's results."""


def _answer(op, /, *args, **kwargs):
    raise _Answered(onepass.supports(op, *args, **kwargs))


def ask(call):
    """Return the library's own answer, to compare with ``call.refusal()``."""
    with without_copies():
        return ask_with_copies(call)


def ask_with_copies(call):
    """Return the answer for the arguments that ``call``, or its adapter, gives its operation."""
    if call.op in public_functions:
        call = dataclasses.replace(call, op=functools.partial(_answer, call.op))
    with pytest.MonkeyPatch.context() as patch:
        for op in public_functions:
            patch.setattr(onepass, op.__name__, functools.partial(_answer, op))
        with pytest.raises(_Answered) as answered:
            call.run()
    return answered.value.args[0]
