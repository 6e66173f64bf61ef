"""What a stage is made of: replacements for methods of the engine's objects."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from torch import Tensor

from onepass.support import supports

# SGLang and vLLM give this slot of each pool to no real request, but to all padding, and to every
# request of a warm-up batch.
PADDING_SLOT = 0

_ENGINES = ("lightllm", "sglang", "vllm")

# Some options of the engine, each with the values that are known to be safe.
Values = Mapping[str, tuple[object, ...]]


class UnservedError(Exception):
    """A stage stays the engine's. The message says why."""


class Hook(NamedTuple):
    """A replacement for one method of one object.

    Attributes:
        owner: The object.
        method: The method's name.
        replacement: Takes the method's arguments, and returns what it would.
        serves: Takes them too, and is false for a call that stays the engine's. A graph keeps the
            answer of its capture, so it must not depend on a tensor's values.
        pools: Takes them too, and returns what later steps rely on such a call to have updated in
            place or left alone. Each tensor has a slot or a row on its first axis.
        reference: The engine's own way to the same results, for a method that may decline a call.
        meaning: Takes the pools' contents and then the method's arguments, and returns the values
            that later steps read from them, if those are not simply the contents.
        caveat: For the start-up table, if the server's options leave much of the work stock.
    """

    owner: Any
    method: str
    replacement: Callable[..., Any]
    serves: Callable[..., bool] | None = None
    pools: Callable[..., Sequence[Tensor]] | None = None
    reference: Callable[..., Any] | None = None
    meaning: Callable[..., Sequence[Tensor]] | None = None
    caveat: str = ""


class Family(NamedTuple):
    """Models that the engine runs with the same layers.

    Attributes:
        title: What users call them.
        classes: The engine's classes for them.
        stages: For each stage, a function from the engine's runner to its hooks. It changes
            nothing, and may raise :class:`UnservedError`. Every stage keeps the engine's layouts,
            so it works without the others.
        backends: The engine's choices of kernels that leave these stages valid, if its lists of
            safe options do not have them for every model.
    """

    title: str
    classes: tuple[str, ...]
    stages: Mapping[str, Callable[[Any], list[Hook]]]
    backends: Values = MappingProxyType({})


@dataclass(frozen=True)
class Plan:
    """The hooks of each stage that onepass takes, and why it leaves each other one."""

    taken: dict[str, list[Hook]] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)


def install(hook: Hook) -> None:
    """Put the replacement in the method's place."""
    stock, replacement, serves = getattr(hook.owner, hook.method), hook.replacement, hook.serves
    if serves is None:
        setattr(hook.owner, hook.method, replacement)
        return

    def dispatch(*args: Any, **kwargs: Any) -> Any:
        return (replacement if serves(*args, **kwargs) else stock)(*args, **kwargs)

    setattr(hook.owner, hook.method, dispatch)


def require_support(call: partial[Any]) -> None:
    """Leave the stage unless this call of an operation can run."""
    if not (support := supports(call.func, *call.args, **call.keywords)):
        raise UnservedError(support.reason)


def require_stock(owner: object, class_name: str, *methods: str) -> None:
    """Leave the stage unless these methods, whose work it takes over, are the engine's own."""
    kind = type(owner)
    if kind.__name__ != class_name or kind.__module__.partition(".")[0] not in _ENGINES:
        raise UnservedError(f"expected the engine's {class_name}, got {kind.__qualname__}")
    for method in methods:
        if method in vars(owner) or _is_hooked(getattr(kind, method)):
            raise UnservedError(f"something else has replaced {class_name}.{method}")


def _is_hooked(function: Any) -> bool:
    """SGLang's registry and functools.wraps leave a mark, but so do vLLM's own decorators."""
    if not hasattr(function, "__wrapped__"):
        return False
    is_vllms = getattr(function, "__globals__", {}).get("__name__", "").startswith("vllm.")
    return not is_vllms or _is_hooked(function.__wrapped__)
