"""Makes differentiating an operation an error, where autograd would take it for a constant."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_library = torch.library.Library("onepass", "FRAGMENT")


def is_recording(arguments: Sequence[object]) -> bool:
    """Return whether autograd may be following any of these, in either direction."""
    if forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments)


@contextmanager
def without_derivative(
    op: str, arguments: Sequence[object], written: Sequence[Tensor]
) -> Iterator[None]:
    """Record that the body computes ``written`` from ``arguments``, with no way back."""
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    if any(forward_ad.unpack_dual(tensor).tangent is not None for tensor in tensors):
        raise NotImplementedError(f"{op}: onepass has no derivatives, and an input has a tangent")
    sources = [tensor for tensor in tensors if torch.is_grad_enabled() and tensor.requires_grad]
    results = [tensor for tensor in written if sources and tensor.is_floating_point()]
    for result in results:
        _require_recordable(op, result)
    yield
    if results:
        for tensor in tensors:
            _allow_new_history(tensor)
    for result in results:
        _NoBackward.apply(op, result, *sources)  # type: ignore[no-untyped-call]


def _require_recordable(op: str, result: Tensor) -> None:
    """Apply torch's rules for a write in place, before anything is written."""
    base = result if result._base is None else result._base
    if base.is_leaf and base.requires_grad:
        kind = "a leaf that requires grad"
    elif result.is_inference():
        kind = "an inference tensor"
    else:
        return
    raise RuntimeError(
        f"{op}: cannot write to {kind} while autograd is recording; "
        "call it under torch.no_grad() or torch.inference_mode()"
    )


def _allow_new_history(tensor: Tensor) -> None:
    """Let a view such as those of ``k, v = kv`` be written, which torch would refuse."""
    if tensor._base is not None:
        torch._C._autograd._set_creation_meta(tensor, torch._C._autograd.CreationMeta.DEFAULT)


class _NoBackward(torch.autograd.Function):
    """Takes one result at a time, since a function that writes to a view may return no more."""

    @staticmethod
    def forward(ctx: Any, op: str, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.op = op
        ctx.layouts = [(tensor.shape, tensor.dtype) for tensor in (result, *sources)]
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        never = torch.ops.onepass.refuse_backward(gradients[0], ctx.op)
        return None, *(never.to(dtype).expand(shape) for shape, dtype in ctx.layouts)


def _refuse_backward(_gradient: Tensor, op: str) -> Tensor:
    raise RuntimeError(f"{op}: onepass has no backward pass")


# The compiler traces the backward pass along with the forward one, which must not fail. So the
# error comes from an operator, when it runs.
_library.define("refuse_backward(Tensor gradient, str op) -> Tensor")
_library.impl("refuse_backward", _refuse_backward, "CompositeExplicitAutograd")
_library.impl("refuse_backward", lambda gradient, _: gradient.new_empty(()), "Meta")
