"""Fused classes for the modules of families that have no adapter.

transformers copies its building blocks from one family to the next. A *twin* is a class whose
methods compile to the same code as those of a class that we have fused, and so compute the same.
"""

import functools
import importlib
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from onepass.models.adapter import Adapter, FusedModule, stock_class
from onepass.models.code import has_foreign_forward
from onepass.models.fused.layers import FusedRMSNorm
from onepass.models.layout import unknown_parts

# For each family, the ends of the names of those classes that others copy.
_ORIGINALS = {"llama": ("RMSNorm", "MLP"), "qwen3_next": ("NextRMSNorm", "NextExperts")}
# No call runs these. The last is asked when a hub's kernels are put in, which replaces `forward`.
_INERT_METHODS = ("__init__", "extra_repr", "reset_parameters", "kernel_condition")
_CLAMPS = {"limit", "swiglu_limit"}
_OP_TYPES = (torch.bfloat16, torch.float16)


class Twin(FusedModule):
    """The first base of a twin's fused class. The next are those of the original's.

    Nothing is known of the model around it, which may be in training or in another type. So a call
    that the op would refuse, or that needs a gradient, runs the stock code.

    Attributes:
        original: The fused class whose self-check stands for this one's.
        compared_forward: The twin's ``forward`` when it was found to be the original's.
    """

    original: ClassVar[type[FusedModule]]
    compared_forward: ClassVar[Any]

    @classmethod
    def difference(cls, module: Any) -> str | None:
        if stock_class(cls).forward is not cls.compared_forward:
            return "another library has replaced its class's forward"
        return super().difference(module)

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        if unknown := unknown_parts(module, cls):
            return f"it has {unknown}"
        if clamps := _CLAMPS & vars(module).keys():  # The op would apply one, and stock does not.
            return f"it has a {min(clamps)}"
        weight = next(module.parameters(), None)
        if weight is not None and weight.dtype in (torch.float32, torch.float64):
            return f"its weights are {weight.dtype}, not bfloat16 or float16"
        try:
            return super().obstacle(module)
        except AttributeError as error:
            return f"it has no {error.name}"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if args and self.suits_op(args[0]) and not self._is_learning(*args, *kwargs.values()):
            return super().forward(*args, **kwargs)
        return stock_class(type(self)).forward(self, *args, **kwargs)

    def suits_op(self, x: Any) -> bool:
        """Return whether the op gives what stock would for this input."""
        return type(x) is Tensor and x.dtype in _OP_TYPES

    def _is_learning(self, *inputs: Tensor) -> bool:
        if self.training or not torch.is_grad_enabled():
            return self.training
        return any(x.requires_grad for x in (*inputs, *self.parameters()))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle finds a class by its name, and no module has this one."""
        return _new, (self.original, stock_class(type(self))), self.__getstate__()  # type: ignore[no-untyped-call]


class TwinNorm(Twin):
    """Stock promotes mixed types and keeps its input's strides, which its caller may count on."""

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        weight = module.weight
        if weight.dim() != 1 or weight.dtype not in _OP_TYPES:
            return f"its weight is {weight.dtype} {list(weight.shape)}, not a 16-bit vector"
        return super().obstacle(module)

    def suits_op(self, x: Any) -> bool:
        is_alike = super().suits_op(x) and x.is_contiguous() and x.dtype == self.weight.dtype
        return is_alike and not self.difference(self)


def find_twins(kinds: Iterable[type]) -> Iterator[tuple[Adapter, list[type[Twin]]]]:
    """Yield each adapter whose classes have twins among these, with fused classes for those."""
    candidates = {kind: _methods(kind) for kind in kinds}
    for family, endings in _ORIGINALS.items():
        adapter = importlib.import_module(f"onepass.models.families.{family}").ADAPTER
        twins = [
            _fuse(fused, kind, methods["forward"])
            for fused in adapter.fused
            if (stock := stock_class(fused)).__name__.endswith(endings)
            if not has_foreign_forward(stock)
            for kind, methods in candidates.items()
            if _are_alike(methods, _methods(stock))
        ]
        if twins:
            yield adapter, twins


@functools.cache
def _fuse(original: Any, stock: Any, forward: Any) -> type[Twin]:
    settings = {name: x for name, x in vars(original).items() if not name.startswith("__")}
    settings |= {"original": original, "compared_forward": forward, "__module__": __name__}
    base = TwinNorm if issubclass(original, FusedRMSNorm) else Twin
    return type(f"Fused{stock.__name__}", (base, *original.__bases__[:-1], stock), settings)


def _new(original: Any, stock: Any) -> Twin:
    return object.__new__(_fuse(original, stock, stock.forward))


def _methods(kind: type) -> dict[str, Any]:
    """Return what a call can run, beyond ``nn.Module``'s own code."""
    bases = [base for base in reversed(kind.__mro__) if base not in nn.Module.__mro__]
    members = {name: x for base in bases for name, x in vars(base).items()}
    return {k: x for k, x in members.items() if hasattr(x, "__get__") and k not in _INERT_METHODS}


def _are_alike(methods: dict[str, Any], others: dict[str, Any]) -> bool:
    has_same_names = methods.keys() == others.keys()
    return has_same_names and all(_is_alike(x, others[name]) for name, x in methods.items())


def _is_alike(own: Any, other: Any) -> bool:
    """A closure may hold its own function, so it is opened only where the code is the same."""
    if not (inspect.isfunction(own) and inspect.isfunction(other)):
        return bool(own == other)
    cells = zip(own.__closure__ or (), other.__closure__ or (), strict=True)
    is_same_code = _describe(own) == _describe(other)
    return is_same_code and all(_is_alike(x.cell_contents, y.cell_contents) for x, y in cells)


def _describe(function: FunctionType) -> Any:
    """Return what decides its result, but for its closure: its code, defaults and globals."""
    code = function.__code__
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    names = [function.__globals__.get(name) for name in code.co_names]
    defaults = function.__defaults__, function.__kwdefaults__
    return _instructions(code), arguments, code.co_freevars, names, defaults


def _instructions(code: CodeType) -> Any:
    constants = [_instructions(x) if isinstance(x, CodeType) else repr(x) for x in code.co_consts]
    return code.co_code, code.co_names, constants
