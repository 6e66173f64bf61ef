"""A decode step whose inputs, cache and logits keep their addresses, so that a graph can run it."""

import logging
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import Cache

from onepass.models.graphs.graph import Graph, Recorder, raise_reports, shared_recorder
from onepass.models.graphs.mirror import Layout, Mirror, cached_tokens, layout_for
from onepass.models.padding import MASK_KEY, Padding
from onepass.runtime import dependent_launch, gpu_limits

# A capture takes about as long as two eager steps, so a call that ends soon should not make one.
_EAGER_STEPS = 16
_STEPS_TO_REPAY = 4
_STEPS_AFTER_FAILURE = 4096  # The cause may have passed, as another thread's wait does.

logger = logging.getLogger("onepass")


class Form(NamedTuple):
    """All that the steps on one stage have in common, besides their model.

    Attributes:
        layout: That of the cache.
        arguments: Each other argument's value, or its shape and type, but for the mask.
        is_padded: Whether the mask hides anything.
        recorder: That of the stream on which the steps run.
        modes: The switches of PyTorch and onepass that decide which kernels run.
    """

    layout: Layout
    arguments: Hashable
    is_padded: bool
    recorder: Recorder
    modes: Hashable


def can_repay(steps: int) -> bool:
    """Return whether so many replays save the time of a capture."""
    return steps >= _STEPS_TO_REPAY


def form_of(
    cache: Cache, mask: Any, arguments: Mapping[str, Any], *, takes_padding: bool
) -> Form | None:
    """Return the form of a step, or None if no stage can run it.

    Args:
        cache: The caller's.
        mask: The step's ``attention_mask``.
        arguments: Its others.
        takes_padding: Whether all attention can do without a mask that only pads on the left.
    """
    length, traits = cached_tokens(cache), _traits(arguments)
    if length is None or traits is None or not _covers(mask, arguments, length):
        return None
    ids = arguments["input_ids"]
    # A dispatch mode, such as a counter of operations, would see none of a replay's.
    if torch.is_autocast_enabled(ids.device.type) or torch._C._len_torch_dispatch_stack():
        return None
    is_padded = mask is not None and not mask.all()
    has_gaps = is_padded and bool((mask[:, 1:].bool() < mask[:, :-1].bool()).any())
    layout = layout_for(cache, len(ids), length, is_masked=has_gaps or not takes_padding)
    return layout and Form(layout, traits, is_padded, shared_recorder(ids.device), _modes())


class Stage:
    """Runs its first steps eagerly and the rest as a graph, with the same kernels either way.

    Attributes:
        form: Which steps it can run.
        mirror: Its cache.
    """

    def __init__(self, form: Form, *, has_waited: bool) -> None:
        self.form = form
        self.mirror = Mirror(form.layout)
        self._eager_steps = 1 if has_waited else _EAGER_STEPS  # The first loads the kernels.
        self._inputs: dict[str, Tensor] = {}
        self._padding: Tensor | None = None  # The mask, or the slots that it hides on the left.
        self._graph: tuple[Graph, Tensor] | None = None
        self._logits: Tensor | None = None

    @property
    def replays(self) -> bool:
        """Whether the next step runs none of the model's code."""
        return self._graph is not None

    def serve(self, cache: Cache, mask: Tensor | None) -> None:
        """Continue from a cache of its form. The tokens after the mask's will all be visible."""
        if not self.mirror.serve(cache):
            self._graph, self._eager_steps = None, max(self._eager_steps, 1)
        if self.form.is_padded:
            assert mask is not None
            capacity = self.form.layout.capacity
            visible = F.pad(mask.bool(), (0, capacity - mask.shape[1]), value=True)
            padding = visible if self.form.layout.is_masked else (~visible).sum(1)
            self._padding = padding if self._padding is None else self._padding.copy_(padding)

    def takes(self, arguments: Mapping[str, Any]) -> bool:
        """Return whether these are of its form."""
        return _traits(arguments) == self.form.arguments

    def continues(self, cache: Cache, mask: Any, arguments: Mapping[str, Any]) -> bool:
        """Return whether this step simply follows its last, and there is room for it."""
        return _covers(mask, arguments, self.mirror.length) and self.mirror.can_extend(cache)

    def step(
        self, model: nn.Module, arguments: Mapping[str, Any], cache_name: str, steps_left: int
    ) -> Tensor:
        """Return the logits, which the next step may overwrite."""
        for name, value in arguments.items():
            if name in self._inputs:
                self._inputs[name].copy_(value)
            elif isinstance(value, Tensor):
                self._inputs[name] = value.clone()

        def forward() -> Tensor:
            own = {cache_name: self.mirror.cache, "attention_mask": self._mask(), **self._inputs}
            logits: Tensor = model(**{**arguments, **own}).logits
            self.mirror.count_step()
            return logits

        if self._graph is None and self._eager_steps <= 0 and can_repay(steps_left):
            assert self._logits is not None
            logits = torch.empty_like(self._logits)
            try:
                self._graph = self.form.recorder.capture(lambda: logits.copy_(forward())), logits
            except Exception as error:  # If the error is the model's own, the eager step raises it.
                logger.info("generate decodes eagerly, since a capture failed: %s", error)
                self._eager_steps = _STEPS_AFTER_FAILURE
        if self._graph is None:
            self._logits = forward()
            self._eager_steps -= 1
            return self._logits
        graph, logits = self._graph
        graph.replay()
        raise_reports(logits.device)
        return logits

    def _mask(self) -> Any:
        return self._padding if self.form.layout.is_masked else {MASK_KEY: Padding(self._padding)}


def _traits(arguments: Mapping[str, Any]) -> Hashable | None:
    """Return ``Form.arguments``, or None unless each row has one token, with its position."""
    ids = arguments.get("input_ids")
    if ids is None or ids.shape[1:] != (1,) or arguments.get("position_ids") is None:
        return None
    traits: list[Hashable] = []
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.device == ids.device:
            traits.append((name, (value.shape, value.dtype)))
        elif isinstance(value, int | float | str | None):
            traits.append((name, value))
        else:
            return None
    return tuple(traits)


def _covers(mask: Any, arguments: Mapping[str, Any], length: int) -> bool:
    """Return whether the mask, if any, is that of the cached tokens and a new one."""
    ids = arguments["input_ids"]
    is_beside = isinstance(mask, Tensor) and mask.device == ids.device
    return mask is None or (is_beside and mask.shape == (len(ids), length + 1))


def _modes() -> Hashable:
    """Return ``Form.modes``. A tensor from inference mode cannot be written outside it."""
    cuda = torch.backends.cuda
    attention = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()
    ours = gpu_limits(), dependent_launch()
    return torch.is_inference_mode_enabled(), cuda.matmul.fp32_precision, attention, ours
