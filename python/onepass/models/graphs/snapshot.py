"""What a CUDA graph of a model takes for granted.

Nothing here refers to the model itself, which may therefore own a snapshot and still be freed.
"""

import itertools
import operator
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, UntypedStorage, nn

from onepass.models.code import Code

# A multimodal model sets this anew for each prompt, and reads it only if it is given no positions.
_IGNORED = "rope_deltas"
# Most of a module's tables serve no forward pass. `Placement` compares the weights, without holding
# on to one that the model has replaced.
_UNREAD = re.compile("^__|backward|state_dict|^_parameters$")


class Placement:
    """The modules' classes and their tensors' addresses, without which a replay is not safe.

    Comparing them reads nothing from the device, and does not walk the model again.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        self._descendants = modules[1:]
        self._tables = [module._parameters for module in modules if module._parameters]
        # A graph may still read a buffer after the model has let go of it.
        self._buffers = list(model.buffers())
        self._state = self._read()

    def is_current(self) -> bool:
        """Return False if the model has been patched, unpatched or moved, or a weight replaced."""
        return self._read() == self._state

    def memory(self) -> list[UntypedStorage]:
        """Return what keeps the tensors' present addresses valid, whatever becomes of the model."""
        return list(map(Tensor.untyped_storage, self._tensors()))

    def _tensors(self) -> list[Tensor]:
        weights = [x for table in self._tables for x in table.values() if x is not None]
        return weights + self._buffers

    def _read(self) -> tuple[list[Any], ...]:
        tensors, kinds = self._tensors(), list(map(type, self._descendants))
        return kinds, list(map(id, tensors)), list(map(Tensor.data_ptr, tensors))


class Attributes:
    """Some objects' attributes, and the entries of those that are dictionaries.

    It holds on to every value, and compares by identity.
    """

    def __init__(self, owners: Iterable[object], others: Iterable[dict[Any, Any]] = ()) -> None:
        tables = [vars(owner) for owner in owners]
        tables += [*others, *(inner for table in tables for inner in _tables_in(table))]
        self._whole = [table for table in tables if table and _IGNORED not in table]
        self._partial = [table for table in tables if _IGNORED in table]
        self._empty = [table for table in tables if not table]
        self._values = self._read()

    def is_current(self) -> bool:
        """Return False if anything has been added, removed or replaced."""
        values = self._read()
        is_same = len(values) == len(self._values) and all(map(operator.is_, values, self._values))
        return is_same and not any(self._empty)

    def _read(self) -> list[Any]:
        values = [x for table in self._partial for name, x in [*table.items()] if name != _IGNORED]
        values += itertools.chain.from_iterable(table.values() for table in self._whole)
        return values


class Settings:
    """All else that a pass reads on the host: attributes, children, hooks, configs and code."""

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        configs = {id(x.config): x.config for x in modules if "config" in vars(x)}
        # A module keeps its children, buffers and hooks in tables of their own, as torch does the
        # hooks for all modules.
        global_hooks = _tables_in(vars(nn.modules.module))
        self._attributes = Attributes([*modules, *configs.values()], global_hooks)
        self._forwards = {type(module): type(module).forward for module in modules}
        families = {base.__module__ for kind in self._forwards for base in kind.__mro__}
        self._code = [Code(name) for name in families if name.startswith("transformers.models.")]

    def is_current(self) -> bool:
        """Return False if anything has been added, removed or replaced."""
        return (
            self._attributes.is_current()
            and all(kind.forward is forward for kind, forward in self._forwards.items())
            and not any(map(Code.replaced, self._code))
        )


def _tables_in(table: dict[str, Any]) -> Iterator[dict[Any, Any]]:
    return (x for name, x in table.items() if isinstance(x, dict) and not _UNREAD.search(name))
