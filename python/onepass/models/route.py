"""The way from a backbone's arguments to its layers' mixers.

Fused layers take shortcuts along it: no mask is built, the first layer's angles serve all, and a
layer overwrites its input. Those are exact only if no one else's code lies on the way.
"""

from typing import Any

from torch import nn

from onepass.models.adapter import Adapter
from onepass.models.children import has_global_hooks, has_hooks, is_plain
from onepass.models.wrappers import has_own_forward

LINEAR = "linear_attention"
SLIDING = "sliding_attention"


def mixer_of(layer: nn.Module) -> Any:
    """Return a decoder layer's sublayer that mixes tokens, or None if it has no such child."""
    return layer._modules.get("linear_attn", layer._modules.get("self_attn"))


def is_linear(layer: nn.Module) -> bool:
    """Return whether a decoder layer's mixer is a delta rule."""
    return layer.__dict__.get("block_type") == LINEAR


def mask_types(adapter: Adapter, config: Any) -> list[str]:
    """Return the type of mask that the backbone gives to each place in its list of layers."""
    count: int = config.num_hidden_layers
    return [adapter.mask_type] * count if adapter.mask_type else list(config.layer_types)[:count]


def route_obstacle(adapter: Adapter, backbone: Any) -> str | None:
    """Return why this backbone's layers, patched or not, can take no shortcuts."""
    family = adapter.backbone.__module__
    if type(backbone).forward is not adapter.backbone.forward or has_own_forward(backbone):
        return f"its model does not run {adapter.backbone.__name__}.forward"
    if has_global_hooks():
        return "a hook is registered for all modules"
    if backbone._forward_hooks_with_kwargs:
        return "a hook on its model can read the mask"
    if has_foreign_attention(backbone.config):
        return "another library has replaced transformers' attention function"
    rotary = backbone._modules.get("rotary_emb")
    if rotary is not None and (
        not is_plain(rotary, "RotaryEmbedding", family) or has_hooks(rotary)
    ):
        return "its model's rotary_emb has been replaced or has a hook"

    layers = list(backbone.layers)
    mixers = [mixer_of(layer) for layer in layers]
    for place, (layer, mixer) in enumerate(zip(layers, mixers, strict=True)):
        if not (is_plain(layer, "DecoderLayer", family) and is_plain(mixer, "", family)):
            return f"layer {place} or its attention is not a plain transformers module"
        if _hook_sees_mask(layer) or _hook_sees_mask(mixer):
            return f"a hook on layer {place} or its attention can read or replace the mask"
    if len({mixer.layer_idx for mixer in mixers}) < len(mixers):
        return "two of its model's layers have one layer_idx"
    types = mask_types(adapter, backbone.config)
    if any(
        is_linear(layer) != (kind == LINEAR) for layer, kind in zip(layers, types, strict=False)
    ):
        return "its model's layers are not in the order of config.layer_types"
    return None


def has_foreign_attention(config: Any) -> bool:
    """Return whether other code is registered under the name ``sdpa`` or ``eager``, and in use."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if (name := config._attn_implementation) not in ("sdpa", "eager"):
        return False
    # Each family has its own eager function, which it passes as the default.
    default = sdpa_attention_forward
    return ALL_ATTENTION_FUNCTIONS.get_interface(name, default) is not default


def _hook_sees_mask(module: nn.Module) -> bool:
    """The mask and the angles are passed by keyword, which other hooks are not shown."""
    return bool(module._forward_pre_hooks_with_kwargs or module._forward_hooks_with_kwargs)
