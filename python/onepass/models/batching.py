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
        from onepass.models.manager import start_manager

        return start_manager(self._model(), *args, **kwargs)


def install(model: nn.Module) -> None:
    """Give a :class:`Starter` to each module that generates with a patched backbone."""
    for owner in model.modules():
        is_free = hasattr(type(owner), _START) and _START not in vars(owner)
        if is_free and any(map(step_hooks, owner.modules())):
            setattr(owner, _START, Starter(owner))


def remove(model: nn.Module) -> None:
    """Undo :func:`install`."""
    for owner in model.modules():
        if isinstance(vars(owner).get(_START), Starter):
            from onepass.models.manager import drop_kept_manager

            delattr(owner, _START)
            drop_kept_manager(owner, is_ours=True)
