"""Ways to damage a call, and the form of a refusal: "<op>: <argument>: expected <a>, got <b>"."""

import re

from support.fp8_ffn import E4M3
from support.tensors import pitched, poisoned


def assert_names(message, op, argument, expected="", got=""):
    """Require the standard form, with ``expected`` and ``got`` in their respective parts."""
    op, argument, expected, got = (
        re.escape(str(part)) for part in (op.partition("-")[0], argument, expected, got)
    )
    assert re.fullmatch(f"{op}: {argument}: expected .*{expected}.*, got .*{got}.*", message)


def altered(call, argument, change):
    return call.replace(**{argument: change(call[argument])})


def unaligned(call, argument):
    return call.replace(**{argument: pitched(call[argument], 1)})


def codes(*shape):
    return poisoned(*shape, dtype=E4M3)
