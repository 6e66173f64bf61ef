"""Plans the product stages of a running engine again, with one thing changed each time."""

import json
import pkgutil
from functools import reduce
from unittest import mock

import torch

from engines.vllm import serving
from onepass.engines.vllm.planning import PLUGIN

MARK = "reasons:"


def log_reasons(changes):
    """A change is a stage, a class of module, a path from the last such module, and a value.

    A value such as "module:Class" stands for a bare instance of that class.
    """

    def plan_and_compare(compare, probe, runner):
        if not runner.is_draft:
            print(MARK, json.dumps([_reason(runner, *change) for change in changes]), flush=True)
        compare(probe, runner)

    serving.wrap(serving._Probe, "compare_stages", plan_and_compare)


def _reason(runner, stage, kind, path, value):
    *parents, name = path.split(".")
    owner = reduce(getattr, parents, runner.modules(kind)[-1])
    if isinstance(value, str) and ":" in value:
        value = object.__new__(pkgutil.resolve_name(value))
    elif isinstance(value, torch.dtype):
        value = getattr(owner, name).to(value)
    # An instance's own entry hides a parameter, a child or a method of that name.
    with mock.patch.dict(vars(owner), {name: value}):
        return PLUGIN.plan(runner, [stage]).left.get(stage)
