"""The contract between :func:`onepass.patch` and a model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

_T = TypeVar("_T")
_STEP = "onepass_step"


class FusedModule(nn.Module):
    """The base of a class that takes the place of a stock class, from which it also derives.

    Patching changes only an instance's ``__class__``. Its parameters, hooks and state dict stay as
    they are, it still copies and pickles, and other instances are unaffected.
    """

    op: ClassVar[str]
    absorbed: ClassVar[tuple[str, ...]] = ()  # Children whose whole work the op does.

    if TYPE_CHECKING:  # The other attributes are the stock class's.

        def __getattr__(self, name: str) -> Any: ...

    @staticmethod
    def obstacle(module: Any) -> str | None:
        """Return why the op cannot serve this stock module, or None if it can."""
        raise NotImplementedError

    def require_unchanged(self) -> None:
        """Raise if an obstacle has appeared since patching, such as a LoRA adapter."""
        if obstacle := self.obstacle(self):
            raise RuntimeError(f"{self.op}: the module has changed since patching: {obstacle}")

    def require_inference(self, *inputs: Tensor) -> None:
        """Raise in training. The ops have no backward pass, so gradients would stop here unseen."""
        if self.training:
            raise RuntimeError(f"{self.op}: a patched model cannot train; call model.eval()")
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            raise RuntimeError(
                f"{self.op}: a patched model has no gradients; "
                "run it under torch.no_grad() or torch.inference_mode()"
            )


@dataclass(frozen=True)
class Adapter:
    """How to patch one family.

    Attributes:
        backbone: The class whose ``forward`` runs the layers and hands them its keyword arguments.
        replacements: The fused class for each stock class.
        unfused: Classes that do real work and have no op, with what the report says of them.
    """

    backbone: type[nn.Module]
    replacements: Mapping[type[nn.Module], type[FusedModule]]
    unfused: Mapping[type[nn.Module], str] = field(default_factory=dict)


def begin_step(
    _backbone: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Give the layers of one forward pass a place to share results. A forward pre-hook."""
    return args, {**kwargs, _STEP: {}}


def once_per_step(kwargs: Mapping[str, Any], key: str, build: Callable[..., _T], *args: Any) -> _T:
    """Return ``build(*args)``, computed by the first layer of this forward pass that asks."""
    results: dict[str, _T] = kwargs.get(_STEP, {})  # A layer called by itself shares nothing.
    if key not in results:
        results[key] = build(*args)
    return results[key]


def refuse_attention_weights(op: str, config: Any, kwargs: Mapping[str, Any]) -> None:
    """Raise if the caller asked for the attention weights, which a fused op never stores."""
    if kwargs.get("output_attentions", config.output_attentions):
        raise ValueError(f"{op}: a patched model cannot return output_attentions")
