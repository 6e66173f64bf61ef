"""The hook on a multimodal model that makes its backbone's masks, which spares it those of text."""

import inspect
from typing import Any

from torch import nn

from onepass.models.adapter import Adapter
from onepass.models.backbone import padding_mask
from onepass.models.children import is_plain
from onepass.models.code import has_foreign_forward
from onepass.models.padding import MASK_KEY


class MaskHook:
    """A mask maker's last forward pre-hook. The maker hands on a mask that is a dictionary."""

    def __init__(self, kind: type[nn.Module]) -> None:
        self._kind = kind
        self._names = tuple(inspect.signature(kind.forward).parameters)[1:]

    def __call__(
        self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        named = {**dict(zip(self._names, args, strict=False)), **kwargs}
        inputs = named.get("input_ids")
        if inputs is None and (inputs := named.get("inputs_embeds")) is None:
            return None
        if isinstance(named.get("attention_mask"), dict) or not self._is_alone(model):
            return None
        # The masks are made before the backbone starts a cache of its own.
        mask = padding_mask(model.language_model, inputs, {**named, "use_cache": False})
        if mask is None or (mask[MASK_KEY].samples is not None and named.get("use_cache")):
            return None  # Our packed samples would leave the caller without a cache.
        return (), {**named, "attention_mask": mask}

    def _is_alone(self, model: nn.Module) -> bool:
        """Return whether no one else's code will see the arguments that this hook returns."""
        is_last = list(model._forward_pre_hooks.values())[-1] is self
        is_stock = is_plain(model, (self._kind,)) and not has_foreign_forward(self._kind)
        return is_last and is_stock and not model._forward_hooks_with_kwargs


def install_mask_hooks(adapter: Adapter, model: nn.Module) -> None:
    """Give each of the model's mask makers a :class:`MaskHook`, as its last."""
    for module in model.modules():
        if type(module) is adapter.mask_maker:
            remove_mask_hook(module)
            module.register_forward_pre_hook(MaskHook(type(module)), with_kwargs=True)


def remove_mask_hook(module: nn.Module) -> None:
    """Remove the module's :class:`MaskHook`, if it has one."""
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, MaskHook):
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
