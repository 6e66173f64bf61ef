"""Fused classes for the modules of families that have no adapter.

transformers copies its building blocks from one family to the next. A *twin* is a class whose
methods compile to the same code as those of a class that we have fused, and so compute the same.
"""

import functools
import importlib
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any, ClassVar

import torch
from torch import nn

from onepass.models.adapter import Adapter, FusedModule, stock_class
from onepass.models.code import has_foreign_forward
from onepass.models.fused.layers import FusedRMSNorm
from onepass.models.layout import unknown_parts

# For each family, the ends of the names of those classes that others copy.
_ORIGINALS = {"llama": ("RMSNorm", "MLP"), "qwen3_next": ("NextRMSNorm", "NextExperts")}
# No call runs these. The last is asked when a hub's kernels are put in, which replaces `forward`.
_INERT_METHODS = ("__init__", "extra_repr", "reset_parameters", "kernel_condition")
_CLAMPS = {"limit", "swiglu_limit"}


class Twin(FusedModule):
    """The first base of a twin's fused class. The next are those of the original's.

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
        try:
            return super().obstacle(module)
        except AttributeError as error:
            return f"it has no {error.name}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickle finds a class by its name, and no module has this one."""
        return _new, (self.original, stock_class(type(self))), self.__getstate__()  # type: ignore[no-untyped-call]


class TwinNorm(Twin):
    """Nothing is known of the code around it, which may count on a promoted type or on strides."""

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        weight = module.weight
        if weight.dim() != 1 or weight.dtype not in (torch.bfloat16, torch.float16):
            return f"its weight is {weight.dtype} {list(weight.shape)}, not a 16-bit vector"
        return super().obstacle(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if args else None
        takes = type(x) is torch.Tensor and x.is_contiguous() and x.dtype == self.weight.dtype
        if takes and not self.difference(self):
            return super().forward(x)
        return stock_class(type(self)).forward(self, *args, **kwargs)


def find_twins(kinds: Iterable[type]) -> Iterator[tuple[Adapter, list[type[Twin]]]]:
    """Yield each adapter whose classes have twins among these, with fused classes for those."""
    candidates = {kind: _methods(kind) for kind in kinds}
    for family, endings in _ORIGINALS.items():
        adapter: Adapter = importlib.import_module(f"onepass.models.families.{family}").ADAPTER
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


def _new(original: type[FusedModule], stock: type[nn.Module]) -> Twin:
    return object.__new__(_fuse(original, stock, stock.forward))


def _methods(kind: type) -> dict[str, Any]:
    """Return what a call can run, beyond ``nn.Module``'s own code."""
    bases = [base for base in reversed(kind.__mro__) if base not in nn.Module.__mro__]
    members = {name: x for base in bases for name, x in vars(base).items()}
    return {k: x for k, x in members.items() if hasattr(x, "__get__") and k not in _INERT_METHODS}


def _are_alike(methods: dict[str, Any], others: dict[str, Any]) -> bool:
    has_same_names = methods.keys() == others.keys()
    return has_same_names and all(_describe(x) == _describe(others[k]) for k, x in methods.items())


def _describe(function: Any) -> Any:
    """Return what decides its result: its code, its defaults and globals, and what it wraps."""
    if not inspect.isfunction(function):
        return function
    code = function.__code__
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    names = [function.__globals__.get(name) for name in code.co_names]
    inner = [_describe(cell.cell_contents) for cell in function.__closure__ or ()]
    defaults = function.__defaults__, function.__kwdefaults__
    return _instructions(code), arguments, names, inner, defaults


def _instructions(code: CodeType) -> Any:
    constants = [_instructions(x) if isinstance(x, CodeType) else repr(x) for x in code.co_consts]
    return code.co_code, code.co_names, constants
