"""Lets transformers' own ``generate`` run its decode steps on stages.

Its loop for greedy search and sampling calls three methods of the model, which attributes of the
instance take over: ``_prefill`` begins a call, ``_has_unfinished_sequences`` ends it, and the steps
between them go through ``model.__call__``. A plain ``model(...)`` does not look at that attribute.
Two more hooks free the stages when the model moves, and check the cache before the loop for drafts.
"""

import sys
import threading
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from onepass.models.backbone import step_hooks
from onepass.models.graphs.capturable import is_stock_loop

_METHODS = {
    "_prefill": "prefill",
    "__call__": "step",
    "_has_unfinished_sequences": "goes_on",
    "_apply": "move",
    "_get_candidate_generator": "begin_drafts",
}


class _Running(threading.local):
    """The call that a thread is in, by its cache. One that has failed goes with that cache."""

    def __init__(self) -> None:
        self.calls: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class Hooks:
    """What takes the place of a model's methods.

    It refers to the model weakly, so that ``del model`` still frees the weights at once. A copy
    starts without stages.

    Attributes:
        store: The model's stages.
    """

    def __init__(self, model: nn.Module) -> None:
        from onepass.models.graphs.call import Store  # It needs transformers.

        self.store = Store()
        # The store's snapshot holds the model's attributes, and through them this object.
        self._model = weakref.ref(model, self.store.clear)
        self._running = _Running()

    def __reduce__(self) -> tuple[Any, ...]:
        return Hooks, (self._owner(),)

    def prefill(
        self,
        input_ids: Tensor,
        generation_config: Any,
        model_kwargs: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Run the prompt, and begin the call."""
        from onepass.models.caches.turns import new_turn  # It needs transformers.

        model = self._owner()
        self._end()
        with new_turn(model.config, input_ids, model_kwargs):
            stock = type(model)._prefill
            output = stock(model, input_ids, generation_config, model_kwargs, *args, **kwargs)
        if is_stock_loop(model, sys._getframe(1)):
            calls = self.store.begin(model, output, generation_config, input_ids.shape[1])
            self._running.calls.update(calls)
        return output

    def step(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model, on a stage if this is a step of the running call."""
        model = self._owner()
        if not torch.compiler.is_compiling():
            for cache, call in list(self._running.calls.items()):
                if kwargs.get(call.cache_name) is cache:
                    if not args and (output := call.step(model, kwargs)) is not None:
                        return output
                    self._end()
        return model(*args, **kwargs)

    def goes_on(self, *args: Any, **kwargs: Any) -> bool:
        """Return whether the loop takes another step, and otherwise end the call."""
        model = self._owner()
        goes_on: bool = type(model)._has_unfinished_sequences(model, *args, **kwargs)
        if not goes_on:
            self._end()
        return goes_on

    def begin_drafts(self, **kwargs: Any) -> Any:
        """Return what makes the drafts."""
        from onepass.models.caches.turns import refuse_repeated_past  # It needs transformers.

        model = self._owner()
        refuse_repeated_past(kwargs["input_ids"], kwargs["model_kwargs"])
        return type(model)._get_candidate_generator(model, **kwargs)

    def move(self, *args: Any, **kwargs: Any) -> Any:
        """Convert the model's tensors, as ``to`` does, and leave nothing in their old place."""
        model = self._owner()
        self._end()  # A call that has failed still holds the weights.
        moved = type(model)._apply(model, *args, **kwargs)
        self.store.clear_if_stale()
        return moved

    def _owner(self) -> Any:
        if (model := self._model()) is None:
            raise RuntimeError("this is a shallow copy of a patched model that no longer exists")
        return model

    def _end(self) -> None:
        while self._running.calls:
            cache, call = self._running.calls.popitem()
            call.end(cache)


def install(model: nn.Module) -> None:
    """Hook each module that generates with a patched backbone, unless another library has."""
    for owner in model.modules():
        # A wrapper, such as PEFT's, only forwards these names to the model that it holds.
        is_free = all(hasattr(type(owner), x) and x not in vars(owner) for x in _METHODS)
        if is_free and any(map(step_hooks, owner.modules())):
            hooks = Hooks(owner)
            vars(owner).update({name: getattr(hooks, own) for name, own in _METHODS.items()})


def remove(model: nn.Module) -> None:
    """Undo :func:`install`, and free the graphs."""
    for owner in model.modules():
        for name in _METHODS:
            if isinstance(hooks := getattr(vars(owner).get(name), "__self__", None), Hooks):
                hooks.store.clear()
                del vars(owner)[name]
