"""Decoding as one CUDA graph a token."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor

from onepass.models.backbone import reads_padding
from onepass.models.graphs.capturable import capture_obstacle
from onepass.models.graphs.graph import Graph, can_record, raise_reports, shared_recorder
from onepass.models.graphs.snapshot import Placement, Settings
from onepass.models.padding import MASK_KEY, Padding, read_padding
from onepass.models.step import cache_keyword

_CHANGED = "step: the model has changed since {}; call prefill again"


class GraphDecoder:
    """Runs a prompt, and then replays a CUDA graph for each further token.

    It owns a static cache. On the CPU it runs the same steps eagerly. So it does, with a warning,
    where a graph would be wrong, as with a hook or a layer that waits for the device. The model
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
        self._logits: Tensor | None = None  # Those of the last eager step.
        self._graph: tuple[Graph, Tensor, Settings] | None = None
        self._has_failed = False

    @torch.no_grad()
    def prefill(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Start afresh from prompts ``[B, S]``, which a mask may pad on the left.

        Returns:
            ``[B, N]``: the last token's logits, or its hidden state if the model has no head.
        """
        batch, tokens = input_ids.shape
        self._inputs, self._logits, self._graph, self._length = {}, None, None, 0
        self._placement, self._has_failed = None, False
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
        raise_reports(ids.device)
        self._count(1)
        ids.copy_(tokens[:, None])
        self._placement = None  # A step that fails leaves some layers a token ahead.
        may_replay = self._capture and can_record(ids.device)
        may_replay = may_replay and not torch.is_autocast_enabled(ids.device.type)
        if (
            may_replay
            and self._graph
            and self._graph[0].recorder is not shared_recorder(ids.device)
        ):
            self._graph = None  # On this stream, it could overlap others that share its memory.
        if may_replay and self._graph is None and not self._has_failed:
            self._try_capture()
        if may_replay and self._graph is not None:
            result = self._replay(*self._graph)
        else:
            result = self._logits = self._forward()
        raise_reports(ids.device)
        self._placement = placement
        return result

    def _count(self, tokens: int) -> None:
        if (length := self._length + tokens) > self._max_length:
            raise ValueError(f"max_length: is {self._max_length}, but a row would have {length}")
        self._length = length

    def _try_capture(self) -> None:
        reason = capture_obstacle(self._model)
        # The first step is eager, since it loads the kernels.
        if reason is None and self._logits is not None:
            logits = torch.empty_like(self._logits)
            try:
                graph = shared_recorder(logits.device).capture(
                    lambda: logits.copy_(self._forward())
                )
                self._graph = graph, logits, Settings(self._model)
            except Exception as error:  # If the error is the model's own, the eager step raises it.
                self._has_failed, reason = True, f"the capture failed ({error})"
        if reason:
            warnings.warn(f"GraphDecoder: {reason}, so steps run eagerly", stacklevel=1)

    def _forward(self) -> Tensor:
        self._inputs["position_ids"] += 1
        inputs, cache = dict(self._inputs), self._inputs[self._cache_name]
        if any(reads_padding(module, cache) for module in self._model.modules()):
            inputs["attention_mask"] = {MASK_KEY: self._padding}
        last: Tensor = self._model(**inputs)[0][:, -1]
        return last

    def _replay(self, graph: Graph, logits: Tensor, settings: Settings) -> Tensor:
        graph.replay()
        # This comparison is the long one, so the host makes it while the device works.
        if not settings.is_current():
            raise RuntimeError(_CHANGED.format("its graph was captured"))
        return logits.clone()


def _static_cache(config: Any, capacity: int) -> Any:
    from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, StaticCache, StaticLayer

    dynamic = DynamicCache(config=config)
    if not any(dynamic.is_sliding):
        return StaticCache(config, capacity)
    # StaticCache keeps a window in a ring, which the host turns. These layers keep every token.
    layers = dynamic.layers
    return Cache([StaticLayer(capacity) if isinstance(x, DynamicLayer) else x for x in layers])
