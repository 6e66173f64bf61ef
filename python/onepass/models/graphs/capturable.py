"""Whether a replay would do all that a call of the model does.

A layer that waits for the device needs no rule here, since it makes the capture fail.
"""

import itertools
from types import FrameType

from torch import Tensor, nn

from onepass.models.children import has_global_hooks, stock_type
from onepass.models.code import has_foreign_forward
from onepass.models.route import has_foreign_attention
from onepass.models.wrappers import has_own_forward, is_sharded

_KNOWN_PACKAGES = ("onepass", "torch", "transformers")
_MAKE_INPUTS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")


def capture_obstacle(model: nn.Module) -> str | None:
    """Return why a graph would be wrong."""
    modules = list(model.modules())
    if has_global_hooks() or any(map(_has_foreign_hook, modules)):
        return "the model has a hook"
    if any(map(_rescales_angles, modules)):
        return "the model's RoPE depends on the length"
    tensors = list(itertools.chain(model.parameters(), model.buffers()))
    if len({tensor.device for tensor in tensors}) > 1:
        return "the model is on several devices"
    if any(map(is_sharded, tensors)):
        return "the model's weights are sharded"
    return None


def unknown_code(model: nn.Module) -> str | None:
    """Return what may count steps or keep tensors on the host, which a replay would not do."""
    for name, module in model.named_modules():
        kind, attributes = stock_type(module), vars(module)
        is_known = _is_known(kind) and not has_own_forward(module)
        if name:  # The model itself also holds functions that only `generate` calls.
            is_known = is_known and all(map(_is_known, filter(callable, attributes.values())))
        if not is_known or has_foreign_forward(kind) or module._compiled_call_impl is not None:
            return f"{name or 'the model'} runs code that is not transformers'"
        if any(type(x) not in (nn.Parameter, Tensor) for x in module.parameters(recurse=False)):
            return f"{name or 'the model'} has a weight that is no plain tensor"
        if "config" in attributes and "layers" in module._modules:
            is_masked = module.config._attn_implementation in ("sdpa", "eager")
            if not is_masked or has_foreign_attention(module.config):
                return "the model's attention is not transformers' sdpa or eager"
    return None


def is_stock_loop(model: nn.Module, loop: FrameType) -> bool:
    """Return whether this is transformers' loop for greedy search and sampling, with its inputs.

    A stage reads the mask only once, and overwrites its logits. That loop only appends visible
    tokens, and copies the logits, but another need not.
    """
    methods = (getattr(model, name, None) for name in _MAKE_INPUTS)
    scopes = [loop.f_globals, *(getattr(method, "__globals__", {}) for method in methods)]
    packages = {scope.get("__name__", "").partition(".")[0] for scope in scopes}
    return loop.f_code.co_name == "_sample" and packages.issubset(_KNOWN_PACKAGES)


def _is_known(code: object) -> bool:
    home = getattr(getattr(code, "func", code), "__module__", None) or ""
    return home.partition(".")[0] in _KNOWN_PACKAGES


def _has_foreign_hook(module: nn.Module) -> bool:
    """Ignore our own hooks, and the idle ones that ``output_hidden_states`` leaves behind."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    homes = (getattr(hook, "__module__", None) or "" for hook in hooks)
    return not all(x.startswith(("onepass.", "transformers.utils.output_capturing")) for x in homes)


def _rescales_angles(module: nn.Module) -> bool:
    kinds = vars(module).get("rope_type", "")
    kinds = kinds.values() if isinstance(kinds, dict) else [kinds]  # One for each type of layer.
    return any("dynamic" in kind or kind == "longrope" for kind in kinds)
