"""Asking whether a call can run, without running it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onepass._operators import ops, public_functions

_P = ParamSpec("_P")

_QUERIES = {op.kernel: op.query for op in vars(ops).values()}
_UNFILLED: dict[object, Callable[..., Tensor]] = {
    torch.zeros: torch.empty,
    Tensor.new_zeros: Tensor.new_empty,
    Tensor.clone: torch.empty_like,
}


@dataclass(frozen=True)
class Support:
    """The answer of :func:`supports`, which is true if the call can run.

    Attributes:
        reason: The message of the error that the call would raise, or None.
    """

    reason: str | None = None

    def __bool__(self) -> bool:
        """Return whether the call can run."""
        return self.reason is None


def supports(op: Callable[_P, object], /, *args: _P.args, **kwargs: _P.kwargs) -> Support:
    """Return whether this build and GPU can run ``op(*args, **kwargs)``, and if not, why.

    This makes the call's own checks and plan, for the current stream, and launches and writes
    nothing. The answer is no for a call that breaks the operation's contract, as well as for one
    that has no kernel here. No values are read, so it does not cover bad lengths or indices.

    Args:
        op: An operation, such as :func:`onepass.gqa`.
        args: Its arguments. Tensors may be uninitialised, but have the shapes, strides, types,
            alignment and device of the real ones.
        kwargs: Its keyword arguments. Without ``out``, the result is allocated and freed, as
            is room for the copy of an activation that the kernel cannot read in place.
    """
    if op not in public_functions:
        raise TypeError(f"supports: op: expected an operation, such as onepass.gqa, got {op!r}")
    try:
        with torch.no_grad(), _QueryMode():
            op(*args, **kwargs)
    except _Accepted:
        return Support()
    except ValueError as refusal:
        return Support(str(refusal))
    raise RuntimeError(f"supports: {op.__name__} returned without reaching its operator")


class _Accepted(BaseException):
    """Ends an operation's function where it would have launched its kernel."""


class _QueryMode(TorchFunctionMode):
    """Replaces an operator by its query, and allocates tensors without the kernel that fills them.

    So an operation's Python function serves both purposes, and a real call pays nothing for that.
    """

    def __torch_function__(
        self,
        function: Callable[..., object],
        _types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if query := _QUERIES.get(function):
            query(*args)
            raise _Accepted
        return _UNFILLED.get(function, function)(*args, **(kwargs or {}))
