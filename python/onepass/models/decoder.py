"""Decoding as one CUDA graph a token."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn

from onepass._native import cuda_problem
from onepass.models.backbone import StepHook, reads_padding
from onepass.models.children import has_global_hooks
from onepass.models.padding import MASK_KEY, Padding, read_padding
from onepass.models.snapshot import Placement, Settings
from onepass.models.step import cache_keyword
from onepass.runtime import check_bad_values

_IDLE_HOOKS = ("onepass.models.autocast", "transformers.utils.output_capturing")
_CHANGED = "step: the model has changed since {}; call prefill again"


class GraphDecoder:
    """Runs a prompt, and then replays a CUDA graph for each further token.

    It owns a static cache. On the CPU it runs the same steps eagerly, as it does while the model
    has a hook, which a graph would not call. None of the model's layers may wait for the device. It
    need not be patched, unless it is DeepSeek V4.

    A graph repeats what the model did when it was captured, with the weights' current values. After
    any other change to the model, or a step that failed, :meth:`step` needs a new prefill.

    Args:
        model: A transformers model, with or without its language-model head.
        max_length: The most tokens that a row will have, its prompt and padding included.
        capture: Use a graph, if the model is on a GPU.
    """

    def __init__(self, model: Any, max_length: int, *, capture: bool = True) -> None:
        self._model = model
        self._max_length = max_length
        self._capture = capture
        self._cache_name = cache_keyword(model)
        names = inspect.signature(model.forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in names else {}
        self._inputs: dict[str, Any] = {}
        self._padding = Padding()
        self._placement: Placement | None = None
        self._length = 0
        self._stream: torch.cuda.Stream | None = None
        self._graph: tuple[torch.cuda.CUDAGraph, Tensor, Settings] | None = None

    @torch.no_grad()
    def prefill(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Start afresh from prompts ``[B, S]``, which a mask may pad on the left.

        Returns:
            ``[B, N]``: the last token's logits, or its hidden state if the model has no head.
        """
        batch, tokens = input_ids.shape
        self._inputs, self._stream, self._graph, self._length = {}, None, None, 0
        self._placement = None
        self._count(tokens)
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask.long()
        padding = read_padding(mask, tokens, 0, required=True)
        if padding is None or padding.mask is not None or mask.shape != input_ids.shape:
            raise ValueError("attention_mask: expected input_ids' shape, and padding on the left")
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        cache = _static_cache(self._model.config, self._max_length)
        shared = {self._cache_name: cache, "use_cache": True, **self._options}
        output = self._model(input_ids, attention_mask=mask, position_ids=positions, **shared)

        self._padding = Padding(padding.first_slots)
        self._inputs = {
            "input_ids": input_ids.new_zeros(batch, 1),
            "position_ids": positions[:, -1:].clone(),
            "attention_mask": torch.cat([mask, mask.new_ones(batch, self._max_length - tokens)], 1),
            **shared,
        }
        self._placement = Placement(self._model)
        last: Tensor = output[0][:, -1]
        return last

    @torch.no_grad()
    def step(self, tokens: Tensor) -> Tensor:
        """Append one token ``[B]`` to each row, and return what :meth:`prefill` does."""
        if (placement := self._placement) is None:
            raise RuntimeError("step: call prefill first, and again after a step has failed")
        if not placement.is_current():
            raise RuntimeError(_CHANGED.format("prefill"))
        ids = self._inputs["input_ids"]
        if tokens.shape != ids.shape[:1]:
            raise ValueError(f"tokens: expected shape [{len(ids)}], got {list(tokens.shape)}")
        _raise_reports(ids.device)
        self._count(1)
        ids.copy_(tokens[:, None])
        self._placement = None  # A step that fails leaves some layers a token ahead.
        if self._graph is None and not (self._capture and ids.is_cuda and self._can_capture()):
            result = self._forward()
        else:
            with torch.cuda.device(ids.device):
                result = self._warm_up() if self._stream is None else self._replay(self._stream)
        _raise_reports(ids.device)
        self._placement = placement
        return result

    def _count(self, tokens: int) -> None:
        if (length := self._length + tokens) > self._max_length:
            raise ValueError(f"max_length: is {self._max_length}, but a row would have {length}")
        self._length = length

    def _can_capture(self) -> bool:
        if is_hooked := has_global_hooks() or any(map(_has_foreign_hook, self._model.modules())):
            warnings.warn("GraphDecoder: the model has a hook, so steps run eagerly", stacklevel=1)
        return not is_hooked

    def _forward(self) -> Tensor:
        self._inputs["position_ids"] += 1
        inputs, cache = dict(self._inputs), self._inputs[self._cache_name]
        if any(reads_padding(module, cache) for module in self._model.modules()):
            inputs["attention_mask"] = {MASK_KEY: self._padding}
        last: Tensor = self._model(**inputs)[0][:, -1]
        return last

    def _replay(self, stream: torch.cuda.Stream) -> Tensor:
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream):
                result = self._forward()
            self._graph = graph, result, Settings(self._model)
        graph, result, settings = self._graph
        graph.replay()
        # This comparison is the long one, so the host makes it while the device works.
        if not settings.is_current():
            raise RuntimeError(_CHANGED.format("its graph was captured"))
        return result.clone()

    def _warm_up(self) -> Tensor:
        """Run the first step eagerly on the capture's stream, for libraries to set that up."""
        self._stream = stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            result = self._forward()
        torch.cuda.current_stream().wait_stream(stream)
        result.record_stream(torch.cuda.current_stream())
        return result


def _raise_reports(device: torch.device) -> None:
    """A replay calls no op that would raise them. A stock model may be on a GPU that has no ops."""
    if device.type == "cuda" and cuda_problem(device.index) is None:
        check_bad_values(device)


def _has_foreign_hook(module: nn.Module) -> bool:
    """Ignore our own hook, and the idle ones that ``output_hidden_states`` leaves behind."""
    return any(
        not isinstance(hook, StepHook) and getattr(hook, "__module__", None) not in _IDLE_HOOKS
        for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    )


def _static_cache(config: Any, capacity: int) -> Any:
    from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, StaticCache, StaticLayer

    dynamic = DynamicCache(config=config)
    if not any(dynamic.is_sliding):
        return StaticCache(config, capacity)
    # StaticCache keeps a window in a ring, which the host turns. These layers keep every token.
    layers = dynamic.layers
    return Cache([StaticLayer(capacity) if isinstance(x, DynamicLayer) else x for x in layers])
