"""What a CUDA graph of a model takes for granted."""

import itertools
import operator
from typing import Any

from torch import Tensor, nn

from onepass.models.code import Code


class Placement:
    """The modules' classes and their tensors' addresses, without which a replay is not safe.

    Comparing them reads nothing from the device, and does not walk the model again.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._tables = [module._parameters for module in self._modules if module._parameters]
        # A graph may still read a buffer after the model has let go of it.
        self._buffers = list(model.buffers())
        self._state = self._read()

    def is_current(self) -> bool:
        """Return False if the model has been patched, unpatched or moved, or a weight replaced."""
        return self._read() == self._state

    def _read(self) -> tuple[list[type], list[int]]:
        weights = [x for table in self._tables for x in table.values() if x is not None]
        return list(map(type, self._modules)), list(map(Tensor.data_ptr, weights + self._buffers))


class Settings:
    """All else that a pass reads on the host: attributes, children, hooks, configs and code.

    It holds on to every value, and compares by identity.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        configs = {id(x.config): x.config for x in modules if "config" in vars(x)}
        tables = [vars(owner) for owner in (*modules, *configs.values(), nn.modules.module)]
        # A module keeps its children, tensors and hooks in tables of their own, as torch does the
        # hooks for all modules.
        inner = [x for table in tables for name, x in table.items() if _is_table(name, x)]
        self._filled = [table for table in tables[:-1] + inner if table]
        self._empty = [table for table in inner if not table]
        self._classes = {type(module) for module in modules}
        families = {base.__module__ for kind in self._classes for base in kind.__mro__}
        self._code = [Code(name) for name in families if name.startswith("transformers.models.")]
        self._values = self._read()

    def is_current(self) -> bool:
        """Return False if anything has been added, removed or replaced."""
        values = self._read()
        is_same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return is_same and not any(self._empty) and not any(map(Code.replaced, self._code))

    def _read(self) -> list[Any]:
        values = itertools.chain.from_iterable(table.values() for table in self._filled)
        return [*values, *(kind.forward for kind in self._classes)]


def _is_table(name: str, value: object) -> bool:
    return isinstance(value, dict) and not name.startswith("__")
