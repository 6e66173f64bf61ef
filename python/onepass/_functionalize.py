"""Tells the compiler what an operator writes, in the one form that it always gets right.

The compiler turns a write to a view into a write to the view's base, and makes the view again with
``as_strided``. That forgets the view's type, and fixes in the code an offset from the start of the
storage, which nothing guards and which Inductor may count from the base instead. Where it copies a
base, the same offset goes wrong.

So the compiler is shown no written view. It sees an operator that writes whole *buffers*, and that
operator makes the views when it runs, from wherever the buffers then lie. Each buffer is the result
of ``writable``, a copy that nothing else reads, so the compiler has no reason to make its own.
Inductor drops that copy unless the old values are still needed.

The compiler keeps graphs on disk, and does not notice when this code changes. So an operator here
needs a new name if the meaning of its arguments ever does.
"""

import functools
import importlib
import json
import re
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch._ops import OpOverload
from torch._prims_common import clone_preserve_strides
from torch._subclasses.fake_tensor import UnsupportedMutationAliasingException
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from onepass._graph_inputs import separate_input
from onepass._layouts import call_in_any_layout

_library = torch.library.Library("onepass", "FRAGMENT")
_TAGS = (torch.Tag.needs_exact_strides,)
_noted_bases: WeakKeyDictionary[FunctionalTensorMode, dict[UntypedStorage, Tensor]] = (
    WeakKeyDictionary()
)


def register(kernel: OpOverload, written: Sequence[int]) -> None:
    """Make the compiler call ``kernel``, which writes the arguments at these places, on buffers."""
    name, _, parameters = str(kernel._schema).removeprefix("onepass::").partition("(")
    parameters = re.sub(r"Tensor\S*", "Tensor?", parameters)
    schema = f"{name}_in_buffers(Tensor(a!)[] buffers, str views, SymInt[] layouts, {parameters}"
    name = _library.define(schema, tags=_TAGS)
    _library.impl(name, functools.partial(_run, kernel), "CompositeExplicitAutograd")
    _library.impl(name, lambda *_: None, "Meta")
    rule = functools.partial(_trace, getattr(torch.ops.onepass, name).default, written)
    torch.library.register_torch_dispatch(kernel, FunctionalTensorMode, rule, lib=_library)


def _trace(
    in_buffers: OpOverload,
    written: Sequence[int],
    mode: FunctionalTensorMode,
    kernel: OpOverload,
    _types: object,
    args: Sequence[Any],
    _kwargs: object,
) -> None:
    """Replace each argument that lies in a written buffer by a description of where."""
    bases = [_base(mode, argument) for argument in args]
    given = [at for at in written if at < len(args) and args[at] is not None]
    buffers = list({id(bases[at]): bases[at] for at in given}.values())
    for buffer in buffers:
        if not buffer.is_base_tensor():
            raise UnsupportedMutationAliasingException(
                f"{kernel._opname}: onepass cannot compile a write to a view of an unknown tensor"
            )
        value = buffer.from_functional()
        separate_input(kernel._opname, mode, value)
        buffer.replace_(torch.ops.onepass.writable(value))
        buffer.commit_update()
        buffer.sync()

    owners = {id(buffer): owner for owner, buffer in enumerate(buffers)}
    views: list[tuple[int, int, str | None, int]] = []  # Argument, buffer, type and rank.
    layouts = []
    for at, (argument, base) in enumerate(zip(args, bases, strict=True)):
        if id(base) not in owners:
            continue
        if argument is base:
            views.append((at, owners[id(base)], None, 0))
        else:
            view = argument.from_functional()
            offset = (_first_byte(view) - _first_byte(base.from_functional())) // view.itemsize
            views.append((at, owners[id(base)], str(view.dtype).removeprefix("torch."), view.dim()))
            layouts += [offset, *view.shape, *view.stride()]
    others = [None if id(base) in owners else arg for arg, base in zip(args, bases, strict=True)]
    with mode:
        in_buffers(buffers, json.dumps(views), layouts, *others)


_parse_views = functools.cache(json.loads)


def _run(
    kernel: OpOverload, buffers: list[Tensor], views: str, layouts: list[int], *others: object
) -> None:
    """Put back the arguments that :func:`_trace` took out, and call the kernel."""
    arguments = list(others)
    for at, owner, dtype, rank in _parse_views(views):
        while len(arguments) <= at:  # The dispatcher drops defaults from the end.
            arguments.append(kernel._schema.arguments[len(arguments)].default_value)
        if dtype is None:
            arguments[at] = buffers[owner]
        else:
            (offset, *axes), layouts = layouts[: 1 + 2 * rank], layouts[1 + 2 * rank :]
            shape, strides = axes[:rank], axes[rank:]
            arguments[at] = _view(buffers[owner], getattr(torch, dtype), offset, shape, strides)
    call_in_any_layout(kernel, arguments)


def _view(
    buffer: Tensor, dtype: torch.dtype, offset: int, shape: list[int], strides: list[int]
) -> Tensor:
    """Return the view that starts ``offset`` of its own elements after the buffer's first."""
    start, excess = divmod(_first_byte(buffer), dtype.itemsize)
    if excess:
        raise ValueError(f"onepass: expected a buffer aligned for {dtype}, got one that is not")
    view = buffer.new_empty(0, dtype=dtype)
    return view.set_(buffer.untyped_storage(), start + offset, shape, strides)


def _first_byte(tensor: Tensor) -> Any:
    return tensor.storage_offset() * tensor.itemsize


def _base(mode: FunctionalTensorMode, argument: Any) -> Any:
    """Return the tensor that an argument is a view of, or else the argument."""
    if not isinstance(argument, FunctionalTensor):
        return argument
    noted = _noted_bases.get(mode, {}).get(argument.elem.untyped_storage())
    bases = (noted, argument._inference_mode_base, argument._base, argument)
    return next(base for base in bases if base is not None)


def _note_base(
    mode: FunctionalTensorMode, op: OpOverload, types: Any, args: Any, kwargs: Any
) -> Any:
    """Trace a view as usual, and note its base, which autograd keeps only for other kinds."""
    if isinstance(args[0], FunctionalTensor) and args[0].layout == torch.strided:
        _noted_bases.setdefault(mode, {})[args[0].elem.untyped_storage()] = _base(mode, args[0])
    return mode.__torch_dispatch__(op, types, args, kwargs)


def _trace_writable(tensor: Tensor) -> Tensor:
    importlib.import_module("onepass._inductor")  # This takes seconds, so it waits for a graph.
    copy: Tensor = clone_preserve_strides(tensor)
    return copy


_library.define("writable(Tensor tensor) -> Tensor", tags=_TAGS)
_library.impl("writable", clone_preserve_strides, "CompositeExplicitAutograd")
_library.impl("writable", _trace_writable, "Meta")
for _alias in (torch.ops.aten.view.dtype, torch.ops.aten.detach.default):
    torch.library.register_torch_dispatch(_alias, FunctionalTensorMode, _note_base)
