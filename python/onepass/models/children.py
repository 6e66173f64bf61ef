"""Whether a module may be bypassed: other libraries wrap, replace and hook them."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from onepass.models.code import has_foreign_forward
from onepass.models.wrappers import has_own_forward, only_sums_gradients

_LINEAR_FORWARD = None if has_foreign_forward(nn.Linear) else nn.Linear.forward

Kind = str | tuple[type[nn.Module], ...]
"""What a module must be: one of these classes, or one of its family whose name ends so."""


def child_at(module: nn.Module, path: str) -> Any:
    """Return what has this dotted name, or None. A user may have put a function there."""
    child: Any = module
    for name in path.split("."):
        if not isinstance(child, nn.Module):
            return None
        child = child.__dict__.get(name, child._modules.get(name))
    return child


def with_children(module: nn.Module, paths: Iterable[str]) -> list[nn.Module]:
    """Return the module, and those of these descendants that it has."""
    children = [child_at(module, path) for path in paths]
    return [module, *(child for child in children if child is not None)]


def stock_type(module: object) -> type:
    """Return the class that a module has when it is not patched."""
    own = type(module)
    return own.__bases__[-1] if own.__module__.startswith("onepass.models.") else own


def is_plain(module: object, kind: Kind, family: str = "") -> bool:
    """Return whether it is of this kind, and has its class's ``forward``."""
    return is_of_kind(module, kind, family) and not has_own_forward(module)


def is_of_kind(module: object, kind: Kind, family: str) -> bool:
    """Return whether it has this class when it is not patched.

    Args:
        module: What a model calls, patched or not.
        kind: A subclass does not count.
        family: The name of transformers' Python module that defines the family's classes.
    """
    own = stock_type(module)
    if isinstance(kind, str):
        return own.__module__ == family and own.__name__.endswith(kind)
    return own in kind


def has_global_hooks() -> bool:
    """Return whether a hook is registered for every module of the process."""
    return bool(_global_forward_hooks or _global_forward_pre_hooks)


def has_hooks(module: nn.Module) -> bool:
    """Return whether a hook may read or change what goes into it or comes out."""
    if (before := module._forward_pre_hooks) and not all(map(only_sums_gradients, before.values())):
        return True
    return bool(module._forward_hooks) or has_global_hooks()


def is_plain_linear(layer: Any) -> bool:
    """Return whether a call of it is one product with its weight, which nothing else sees."""
    if type(layer) is not nn.Linear or nn.Linear.forward is not _LINEAR_FORWARD:
        return False
    if has_own_forward(layer) or has_hooks(layer):
        return False
    return type(layer._parameters.get("weight")) is nn.Parameter and "bias" in layer._parameters


def epsilon(norm: Any) -> float:
    """Return a norm's epsilon, whose name varies between families and releases."""
    eps: float = norm.variance_epsilon if "variance_epsilon" in norm.__dict__ else norm.eps
    return eps
