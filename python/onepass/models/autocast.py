"""Runs a patched backbone in its weights' type, under an autocast to the other 16-bit type.

Stock would mix the two and promote their sums to float32, which the ops refuse. Autocast stays on,
since modules that are left alone may have float32 weights and count on it.
"""

import threading
from typing import Any

import torch
from torch import nn

_DEVICES = ("cpu", "cuda")


class _Callers(threading.local):
    """The autocast types that each running backbone of this thread was called under."""

    def __init__(self) -> None:
        self.types: list[dict[str, torch.dtype]] = []


_callers = _Callers()


def follow_weights(backbone: nn.Module) -> None:
    """Put :func:`enter` and :func:`leave` around the backbone's calls."""
    backbone.register_forward_pre_hook(enter)
    backbone.register_forward_hook(leave, always_call=True)


def release(module: nn.Module) -> None:
    """Undo :func:`follow_weights`."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in (enter, leave)]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)


def enter(backbone: Any, _args: object) -> None:
    """Switch to the type of the embeddings, which is that of the activations."""
    if devices := _active():
        _callers.types.append({device: torch.get_autocast_dtype(device) for device in devices})
        for device in devices:
            if torch.get_autocast_dtype(device) != (dtype := backbone.embed_tokens.weight.dtype):
                torch.set_autocast_dtype(device, dtype)


def leave(_backbone: nn.Module, _args: object, _output: object) -> None:
    """Switch back. This also runs after an error, which may have come before :func:`enter`."""
    if _active() and _callers.types:
        for device, dtype in _callers.types.pop().items():
            if torch.get_autocast_dtype(device) != dtype:
                torch.set_autocast_dtype(device, dtype)


def _active() -> list[str]:
    return [device for device in _DEVICES if torch.is_autocast_enabled(device)]
