"""Notices a function of transformers that another library has replaced for the whole process."""

import importlib
import inspect
from typing import Any

# transformers decorates its own methods with functions of the other two.
_STOCK_PACKAGES = ("transformers", "torch", "kernels")


class Code:
    """The functions of a family's Python module, and the methods of its classes, as they are now.

    The models that generate are left out, since nothing that we do takes their place.
    """

    def __init__(self, family: str) -> None:
        self._family = family
        module = importlib.import_module(family)
        classes = [
            x for x in vars(module).values() if inspect.isclass(x) and x.__module__ == family
        ]
        owners: list[Any] = [module, *(x for x in classes if not hasattr(x, "generate"))]
        self._functions = [
            (owner, name, value)
            for owner in owners
            for name, value in vars(owner).items()
            if callable(value) and not isinstance(value, type | staticmethod) and name[:2] != "__"
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return Code, (self._family,)  # Not all of the functions can be pickled.

    def replaced(self) -> str | None:
        """Return the name of a function that is no longer the same, or None."""
        for owner, name, function in self._functions:
            if getattr(owner, name) is not function:
                return f"{owner.__name__}.{name}"
        return None


def has_foreign_forward(kind: Any) -> bool:
    """Return whether a class's ``forward``, or its wrapper, is another library's.

    A function's globals tell where it was written, since a wrapper copies its ``__module__``.
    """
    functions = (kind.forward, inspect.unwrap(kind.forward))
    homes = (getattr(function, "__globals__", {}).get("__name__", "") for function in functions)
    return any(home.partition(".")[0] not in _STOCK_PACKAGES for home in homes)
