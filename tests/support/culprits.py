"""Runs a call that has one bad element, which either backend must name."""

import re

from support.reports import reported
from support.tensors import INT32_MAX


def runs_and_names(call, argument, *index):
    """Return whether there are results to judge: the CPU must refuse, and change nothing."""
    tensor = call[argument]
    value = int(tensor[index])
    if not tensor.is_cuda:
        assert re.search(rf": {argument}{re.escape(str(list(index)))}: .* {value}$", call.refusal())
        return False
    element = sum(place * tensor.shape[axis + 1 :].numel() for axis, place in enumerate(index))
    saturated = min(max(value, -INT32_MAX - 1), INT32_MAX)
    with reported(tensor.device, f" {saturated} as element {element} of {argument},"):
        call.run_guarded()
    return True
