"""Hooks the method through which ``generate_batch`` and its context manager start."""

import weakref
from typing import Any

from torch import nn

from onepass.models.backbone import step_hooks

_START = "init_continuous_batching"


class Starter:
    """Takes the place of a model's ``init_continuous_batching``.

    It refers to the model weakly, so that ``del model`` still frees the weights at once.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return Starter, (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from onepass.models.batching.manager import start_manager

        return start_manager(self._model(), *args, **kwargs)


def install(model: nn.Module) -> None:
    """Give a :class:`Starter` to each module that generates with a patched backbone."""
    for owner in model.modules():
        if hasattr(type(owner), _START) and any(map(step_hooks, owner.modules())):
            vars(owner).setdefault(_START, Starter(owner))
            drop_kept_manager(owner)  # Its graphs read the weights where they used to lie.


def remove(model: nn.Module) -> None:
    """Undo :func:`install`."""
    for owner in model.modules():
        if isinstance(vars(owner).get(_START), Starter):
            delattr(owner, _START)
            drop_kept_manager(owner)


def kept_manager(model: nn.Module) -> Any:
    """Return the manager that ``persistent_manager=True`` left for the next call, or None."""
    return getattr(model, "_cached_continuous_batching_manager", None)


def drop_kept_manager(model: Any) -> None:
    """Free that manager, if there is one."""
    if kept_manager(model) is not None:
        model.destroy_cached_continuous_batching_manager()
