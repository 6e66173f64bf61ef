"""The decode steps of a call of ``generate``, and the stages that a model keeps between calls."""

import threading
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from onepass.models.backbone import reads_padding, step_hooks
from onepass.models.graphs.capturable import capture_obstacle, unknown_code
from onepass.models.graphs.graph import Recorder, can_record
from onepass.models.graphs.mirror import detach
from onepass.models.graphs.snapshot import Placement, Settings
from onepass.models.graphs.stage import Form, Stage, can_repay, form_of, logger

_KEPT_SHARE = 0.04  # Of the weights' memory.
_LEAST_KEPT_BYTES = 32 << 20
_MOST_KEPT_STAGES = 16
_CACHE_NAMES = ("cache", "past_key_values")
# A stage gives only logits.
_RECORDS = {"hidden_states", "attentions", "router_logits", "aux_loss"}


class Stages:
    """The stages that no call is using, for one state of a model.

    Attributes:
        placement: A part of that state.
        backbones: The model's patched backbones.
    """

    def __init__(self, model: nn.Module) -> None:
        self.placement, self._settings = Placement(model), Settings(model)
        self.backbones = [module for module in model.modules() if step_hooks(module)]
        weights = sum(weight.nbytes for weight in model.parameters())
        self._budget = max(_KEPT_SHARE * weights, _LEAST_KEPT_BYTES)
        self._idle: list[tuple[Stage, int]] = []  # With their bytes, the oldest first.
        self._recorders: set[Recorder] = set()
        self._lock = threading.Lock()

    def is_current(self) -> bool:
        """Return whether the model is still in that state."""
        return self.placement.is_current() and self._settings.is_current()

    def take(self, form: Form) -> Stage | None:
        """Return a stage of this form, if there is one, for the caller's use alone."""
        with self._lock:
            self._recorders.add(form.recorder)  # Or each stage too large to keep would need a pool.
            places = [place for place, (stage, _) in enumerate(self._idle) if stage.form == form]
            return self._idle.pop(places[-1])[0] if places else None

    def keep(self, stage: Stage, cache: Any) -> None:
        """Take a stage in place of the oldest, or leave its tensors to the cache if it is large."""
        if (size := stage.mirror.nbytes) > self._budget:
            return
        with self._lock:
            idle = self._idle
            while len(idle) >= _MOST_KEPT_STAGES or size + sum(n for _, n in idle) > self._budget:
                del idle[0]
            detach(cache)
            idle.append((stage, size))


class Store:
    """A model's stages, for as long as it does not change."""

    def __init__(self) -> None:
        self._stages: Stages | None = None

    def begin(self, model: Any, output: Any, config: Any, tokens: int) -> dict[Any, "Call"]:
        """Return the call by its cache, or nothing if it must run eagerly.

        Args:
            model: The store's owner.
            output: That of the prefill.
            config: The call's ``GenerationConfig``.
            tokens: Those of the prompt.
        """
        name = next((name for name in _CACHE_NAMES if name in output), None)
        is_plain = name and _RECORDS.isdisjoint(output.keys())
        steps = config.max_length - tokens - 1  # A call with few would only pay for the mirror.
        if config.disable_compile or config.is_assistant or not (is_plain and can_repay(steps)):
            return {}
        if not can_record(model.device):
            self.clear()
            return {}
        return {output[name]: Call(self, type(output), str(name), steps)}

    def stages(self, model: nn.Module) -> Stages | None:
        """Return those for the model as it is now, or None if it must run eagerly."""
        if (stages := self._stages) is not None and stages.is_current():
            return stages
        self.clear()
        if reason := capture_obstacle(model) or unknown_code(model):
            logger.info("generate decodes eagerly, since %s", reason)
            return None
        if not any(map(step_hooks, model.modules())):  # A callback has unpatched it.
            return None
        stages = self._stages = Stages(model)
        return stages

    def clear_if_stale(self) -> None:
        """Free the stages if the model has changed."""
        if (stages := self._stages) is not None and not stages.is_current():
            self.clear()

    def clear(self, *_: object) -> None:
        """Free the stages."""
        self._stages = None


class Call:
    """The decode steps of one call. It does not keep the call's cache alive.

    Attributes:
        cache_name: The keyword under which the steps get that cache.
    """

    def __init__(self, store: Store, output_type: type, cache_name: str, steps: int) -> None:
        self.cache_name = cache_name
        self._store = store
        self._output_type = output_type
        self._steps_left = steps
        self._stages: Stages | None = None
        self._stage: Stage | None = None
        self._weights: object = None

    def step(self, model: nn.Module, inputs: Mapping[str, Any]) -> Any:
        """Return the model's output, or None if the model itself must run the remaining steps."""
        # Some releases pass the types of all tokens so far, of which a step reads only its own.
        arguments = {name: _newest(name, value) for name, value in inputs.items()}
        cache, mask = arguments.pop(self.cache_name), arguments.pop("attention_mask", None)
        if self._stages is None and (stages := self._store.stages(model)) is not None:
            self._stages, self._weights = stages, stages.placement.memory()
        if (stages := self._stages) is None:
            return None
        if self._stage is not None and not self._stage.takes(arguments):
            return None  # They would need another stage at every step.
        if self._stage is None or not self._stage.continues(cache, mask, arguments):
            self._change_stage(stages, cache, mask, arguments)
        if (stage := self._stage) is None:
            return None

        # Looking for a change takes long. So where a step can be taken back, the host does that
        # while the device works, and the call holds the old weights for such a step to read.
        checks_later = stage.replays and stage.mirror.only_appends
        if not (checks_later or stages.is_current()):
            return None
        logits = stage.step(model, arguments, self.cache_name, self._steps_left)
        if checks_later and not stages.is_current():
            return None
        stage.mirror.show_step(cache)
        self._steps_left -= 1
        return self._output_type(logits=logits, **{self.cache_name: cache})

    def end(self, cache: Any) -> None:
        """Leave the cache with tensors that no later call writes."""
        stage, self._stage = self._stage, None
        if stage is not None and self._stages is not None:
            stage.mirror.forget()
            self._stages.keep(stage, cache)

    def _change_stage(
        self, stages: Stages, cache: Any, mask: Any, arguments: Mapping[str, Any]
    ) -> None:
        has_waited = self._stage is not None and self._stage.replays
        self.end(cache)
        takes_padding = all(reads_padding(backbone, cache) for backbone in stages.backbones)
        if form := form_of(cache, mask, arguments, takes_padding=takes_padding):
            stage = stages.take(form) or Stage(form, has_waited=has_waited)
            stage.serve(cache, mask)
            self._stage = stage


def _newest(name: str, value: Any) -> Any:
    is_types = name.endswith("token_type_ids") and isinstance(value, Tensor)
    return value[..., -1:] if is_types else value
