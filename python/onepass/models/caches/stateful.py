"""Lifts transformers 5.17's refusal of drafts, for models whose states can now take them back."""

from torch import nn

from onepass.models.adapter import Adapter, FusedModule
from onepass.models.route import mixer_of

_IS_STATEFUL = "_is_stateful"


def allow_drafts(adapter: Adapter, model: nn.Module) -> None:
    """Let ``generate`` use drafts where it would refuse, if all recurrent states are ours."""
    for owner in model.modules():
        if not getattr(type(owner), _IS_STATEFUL, False):
            continue
        backbones = [module for module in owner.modules() if isinstance(module, adapter.backbone)]
        mixers = [mixer_of(layer) for backbone in backbones for layer in backbone.layers]
        if mixers and all(isinstance(x, FusedModule) or type(x) in adapter.unfused for x in mixers):
            setattr(owner, _IS_STATEFUL, False)


def restore_refusal(module: nn.Module) -> None:
    """Undo :func:`allow_drafts` for one module."""
    if getattr(type(module), _IS_STATEFUL, False):
        vars(module).pop(_IS_STATEFUL, None)
