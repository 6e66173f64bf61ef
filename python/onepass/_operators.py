"""Calls the binding's operators so that autograd and the compiler know what they did.

torch's stable ABI registers kernels and nothing else. The dispatcher could run the rest from
Python, but that would double the host time of a call, so only traced code goes that way.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch.autograd.graph import increment_version

from onepass import _autograd, _functionalize
from onepass._layouts import call_in_any_layout

_library = torch.library.Library("onepass", "FRAGMENT")
_Function = TypeVar("_Function", bound=Callable[..., object])


class Operator:
    """One of the binding's operators, all of which write to their arguments and return nothing.

    Attributes:
        kernel: The operator itself.
        query: An operator that makes the kernel's checks and plan, and runs nothing.
        traced: An operator that does :meth:`run`, to stand for it in a graph.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.kernel = getattr(torch.ops.onepass, name).default
        self.query = getattr(torch.ops.onepass, f"query_{name}").default
        schema = self.kernel._schema
        self._written = [at for at, argument in enumerate(schema.arguments) if argument.is_write]
        _library.impl(name, self._run_on_meta, "Meta")
        _functionalize.register(self.kernel, self._written)
        traced = _library.define(str(schema).replace("onepass::", "traced_", 1))
        _library.impl(traced, self._run_traced, "CompositeImplicitAutograd")
        self.traced = getattr(torch.ops.onepass, traced).default

    def run(self, arguments: tuple[Any, ...]) -> None:
        """Run the kernel, and tell autograd what it wrote."""
        count = len(arguments)  # The last ones may be left at their defaults.
        written = [
            tensor for at in self._written if at < count and (tensor := arguments[at]) is not None
        ]
        if _autograd.is_recording(arguments):
            with _autograd.without_derivative(self._name, arguments, written):
                call_in_any_layout(self.kernel, arguments)
        else:
            call_in_any_layout(self.kernel, arguments)
        increment_version(written)

    def _run_traced(self, *arguments: object) -> None:
        self.run(arguments)

    def _run_on_meta(self, *arguments: object) -> None:
        """One meta tensor sends a call here, where a real result would stay unwritten."""
        for field, argument in zip(self.kernel._schema.arguments, arguments, strict=False):
            if isinstance(argument, torch.Tensor) and not argument.is_meta:
                raise ValueError(
                    f"{self._name}: {field.name}: expected a meta tensor like another argument, "
                    f"got one on {argument.device}"
                )


_names = [
    name.removeprefix("onepass::")
    for name in torch._C._dispatch_get_all_op_names()
    if name.startswith("onepass::") and torch._C._dispatch_has_kernel_for_dispatch_key(name, "CPU")
]
ops = SimpleNamespace(**{name: Operator(name) for name in _names})
public_functions: set[Callable[..., object]] = set()


def operation(function: _Function) -> _Function:
    """Mark a public function that writes nothing before its one :func:`run_op`.

    :func:`onepass.supports` runs such a function up to that point.
    """
    public_functions.add(function)
    return function


def run_op(op: Operator, *arguments: object) -> None:
    """Call one of ``ops``.

    Keywords would add to each call's host time, so the arguments go by position. Pass variables
    that bear the schema's names: a test compares the two.
    """
    if torch.compiler.is_compiling():
        op.traced(*arguments)
    else:
        op.run(arguments)
