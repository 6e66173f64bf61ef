"""The hook on a backbone, which starts each step and keeps dense masks from being built."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onepass.models.adapter import Adapter, FusedAttention
from onepass.models.code import Code
from onepass.models.padding import (
    MASK_KEY,
    Padding,
    has_read_mask,
    is_bidirectional,
    is_padding_mask,
    may_hold_image,
    new_columns,
    read_padding,
    require_all,
)
from onepass.models.route import LINEAR, SLIDING, is_linear, mask_types, mixer_of, route_obstacle
from onepass.models.samples import find_samples, isolate, leaves_jumps_to_mask
from onepass.models.step import STEP_KEY, Step, cache_of


class StepHook:
    """A backbone's last forward pre-hook.

    If anything has come between the backbone and its fused attention since patching, the hook
    leaves the call alone. The layers then get no step, and attention runs transformers' code.

    Attributes:
        code: The family's functions, as they were when the fused classes were checked.
    """

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._names = tuple(inspect.signature(adapter.backbone.forward).parameters)[1:]
        self.code = Code(adapter.backbone.__module__)

    def __call__(
        self, backbone: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if name := self.code.replaced():
            raise RuntimeError(f"{name} has been replaced since patching; call onepass.patch again")
        named = {**dict(zip(self._names, args, strict=False)), **kwargs}
        cache, attention = cache_of(named), _fused_attention(backbone)
        first = next((x for x in attention.values() if isinstance(x, FusedAttention)), None)
        obstacle = self._obstacle(backbone, attention)
        if named.get("position_bias") is not None:  # transformers' SDPA adds it to the scores.
            obstacle = "it was given a position_bias"
        if obstacle:
            if first is not None:
                first.give_way(cache, obstacle)
            return None
        if cache is not None and not hasattr(cache, "layers"):
            return None  # It is no `Cache`, so only transformers' attention knows its `update`.
        inputs = named.get("input_ids")
        if inputs is None and (inputs := named.get("inputs_embeds")) is None:
            return None  # The backbone has the error for this.

        layers = list(backbone.layers)
        indices = [mixer_of(layer).layer_idx for layer in layers]
        step = Step(successors=dict(zip(indices, layers[1:], strict=False)))
        config = backbone.config
        if first is not None:
            step.padding = _find_padding(config, attention, inputs, cache, named)
        elif samples := find_samples(config, inputs, named):
            step.padding = Padding(samples=samples)
        if step.padding is None:
            _skip_gaps(step, layers, inputs, named, has_rope=first is not None)
        elif step.padding.samples is not None:
            isolate(step.padding.samples, inputs, named)
        if first is not None:
            types = mask_types(self._adapter, config)
            sliding = [
                index for index, kind in zip(indices, types, strict=False) if kind == SLIDING
            ]
            step.windows = dict.fromkeys(sliding, config.sliding_window) if sliding else {}
            first.admit(inputs, cache, step.padding, named)
            if step.padding is not None and _serve(attention, cache):
                named["attention_mask"] = self._stand_in(types, inputs, step.padding)
        return (), {**named, STEP_KEY: step}

    def takes_padding(self, backbone: Any, cache: Any) -> bool:
        """Return whether all of the backbone's attention can do without a mask, with this cache."""
        attention = _fused_attention(backbone)
        is_causal = not is_bidirectional(backbone.config, {})
        is_fused = bool(attention) and not self._obstacle(backbone, attention)
        return is_causal and is_fused and _serve(attention, cache)

    def _obstacle(self, backbone: Any, attention: Mapping[int, Any]) -> str | None:
        if list(backbone._forward_pre_hooks.values())[-1] is not self:
            return "a pre-hook was added to its model after patching"
        if obstacle := route_obstacle(self._adapter, backbone):
            return obstacle
        for place, module in attention.items():
            if not isinstance(module, FusedAttention):
                return f"that of layer {place} is not patched"
            if difference := module.difference(module):
                return f"in layer {place}, {difference}"
        return None

    def _stand_in(self, types: Sequence[str], inputs: Tensor, padding: Padding) -> Any:
        """Return a mask that the backbone takes as finished, and hands to its layers."""
        if self._adapter.mask_type:
            return inputs.new_empty((0, 0, 0, 0))
        return {kind: padding.visible if kind == LINEAR else None for kind in types}


def step_hooks(module: nn.Module) -> dict[int, StepHook]:
    """Return a module's :class:`StepHook`, if it has one, by its key among the pre-hooks."""
    hooks = module._forward_pre_hooks
    return {key: hook for key, hook in hooks.items() if isinstance(hook, StepHook)}


def reads_padding(backbone: nn.Module, cache: Any) -> bool:
    """Return whether a module takes ``{MASK_KEY: padding}`` as its mask, with this cache."""
    return any(hook.takes_padding(backbone, cache) for hook in step_hooks(backbone).values())


def masks_for_generate(backbone: Any, stock: Callable[..., Any], **kwargs: Any) -> Any:
    """Stand in for the function with which ``generate`` makes masks for a static cache."""
    is_given = kwargs["attention_mask"] is not None
    return (is_given and padding_mask(backbone, kwargs["inputs_embeds"], kwargs)) or stock(**kwargs)


def padding_mask(backbone: Any, inputs: Tensor, kwargs: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return what a backbone takes in place of the causal masks for this call, if anything."""
    if not reads_padding(backbone, cache := cache_of(kwargs)) or may_hold_image(inputs, kwargs):
        return None
    padding = _find_padding(backbone.config, _fused_attention(backbone), inputs, cache, kwargs)
    return None if padding is None else {MASK_KEY: padding}


def _fused_attention(backbone: Any) -> dict[int, Any]:
    """Return the attention modules that the backbone runs, by place, if any of them is fused."""
    layers = list(backbone.layers)[: backbone.config.num_hidden_layers]
    modules = {place: mixer_of(layer) for place, layer in enumerate(layers) if not is_linear(layer)}
    return modules if any(isinstance(x, FusedAttention) for x in modules.values()) else {}


def _serve(attention: Mapping[int, FusedAttention], cache: Any) -> bool:
    return all(module.serves(cache) for module in attention.values())


def _find_padding(
    config: Any,
    attention: Mapping[int, FusedAttention],
    inputs: Tensor,
    cache: Any,
    kwargs: Mapping[str, Any],
) -> Padding | None:
    mask = kwargs.get("attention_mask")
    if is_bidirectional(config, kwargs):
        return None
    if isinstance(mask, dict):
        return mask.get(MASK_KEY)
    if mask is not None and not is_padding_mask(mask):
        return None
    if samples := find_samples(config, inputs, kwargs):
        return Padding(samples=samples)
    past = _common_length(attention, cache, has_waited=has_read_mask(kwargs))
    if past is None:
        return None
    required = next(iter(attention.values())).needs_padding
    if mask is None:
        is_left = cache is None and leaves_jumps_to_mask(config, kwargs, takes_mask=not required)
        return None if is_left else Padding()
    past = past.to(inputs.device) if isinstance(past, Tensor) else past
    return read_padding(mask.to(inputs.device), inputs.shape[1], past, required=required)


def _common_length(
    attention: Mapping[int, FusedAttention], cache: Any, *, has_waited: bool
) -> int | Tensor | None:
    """Return how many tokens each layer has cached, or None if the layers differ in that."""
    if cache is None:
        return 0
    # transformers sizes its mask by the first place in the cache, whichever layer has it.
    indices = [next(iter(attention)), *(module.layer_idx for module in attention.values())]
    lengths = [cache.get_seq_length(index) for index in indices]
    on_device = [length for length in lengths if isinstance(length, Tensor)]
    on_host = [length for length in lengths if not isinstance(length, Tensor)]
    past: int | Tensor = (on_host or on_device)[0]
    if any(length != past for length in on_host):
        return None
    if on_device:
        message = "past_key_values: expected all layers of a static cache to have one length"
        require_all(
            torch.stack([x.to(on_device[0].device) for x in on_device]) == past,
            message,
            has_waited=has_waited,
        )
    return past


def _skip_gaps(
    step: Step, layers: Sequence[Any], inputs: Tensor, kwargs: dict[str, Any], *, has_rope: bool
) -> None:
    """Let a hybrid whose attention takes transformers' mask pass over each row's padding."""
    mask, cache, tokens = kwargs.get("attention_mask"), cache_of(kwargs), inputs.shape[1]
    others = [mixer_of(layer).layer_idx for layer in layers if not is_linear(layer)]
    if not is_padding_mask(mask) or len(others) in (0, len(layers)):
        return
    past = 0 if cache is None else cache.get_seq_length(others[0])
    if not isinstance(past, Tensor) and past + tokens > mask.shape[1]:
        return
    mask = mask.to(inputs.device)
    if tokens == 1:
        step.visible = new_columns(mask, tokens, past)
    if has_rope and kwargs.get("position_ids") is None:
        # Padding on the left counts, as it does by default and did in any earlier step.
        counted = mask.bool() | (mask.cumsum(1) == 0)
        kwargs["position_ids"] = new_columns(counted.cumsum(1) - 1, tokens, past)
