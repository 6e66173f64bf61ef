"""What the layers of one forward pass share."""

import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from onepass.models.padding import Padding

STEP_KEY = "onepass_step"
"""The keyword under which a backbone hands the step to its layers."""

_T = TypeVar("_T")


@dataclass
class Step:
    """One forward pass. A layer is known by its mixer's ``layer_idx``.

    Attributes:
        padding: None if only transformers' own mask can say what each token sees.
        visible: Booleans ``[B, 1]`` for the delta layers in a decode step without ``padding``,
            since transformers then gives them no mask.
        windows: How many keys a token sees under each layer's mask, if that is limited.
        successors: The decoder layer that gets each layer's output.
        carry: What the last decoder layer prepared for the next.
    """

    padding: Padding | None = None
    visible: Tensor | None = None
    windows: dict[int, int] = field(default_factory=dict)
    successors: dict[int, nn.Module] = field(default_factory=dict)
    carry: Any = None
    _results: dict[Hashable, Any] = field(default_factory=dict)
    _by_device: dict[Hashable, "Step"] = field(default_factory=dict, repr=False, compare=False)

    def to(self, device: Any, **_: object) -> "Step":
        """Return the step of the layers on a device. Accelerate asks, as it would of a tensor."""
        if device not in self._by_device:
            shared = {"padding": self.padding, "visible": self.visible}
            moved = tree_map_only(Tensor, lambda x: x.to(device), shared)
            self._by_device[device] = replace(self, **moved, carry=None, _results={})
        return self._by_device[device]

    def once(self, key: Hashable, build: Callable[..., _T], *args: Any) -> _T:
        """Return ``build(*args)``, computed by the first layer that asks for this key."""
        if key not in self._results:
            self._results[key] = build(*args)
        result: _T = self._results[key]
        return result


def step_of(kwargs: Mapping[str, Any]) -> Step:
    """Return the step among a layer's arguments. A layer that is given none shares nothing."""
    step: Step | None = kwargs.get(STEP_KEY)
    return Step() if step is None else step


def cache_of(kwargs: Mapping[str, Any], default: Any = None) -> Any:
    """Return the cache among a call's arguments, under the name of any release."""
    return kwargs.get("cache", kwargs.get("past_key_values", default))


def cache_keyword(model: nn.Module) -> str:
    """Return the name under which this release's ``forward`` takes the cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
