"""What the benchmark needs of an engine. Each engine's folder has a subclass."""

import random
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from onepass.bench.engines.cases import Case, Group
from onepass.bench.engines.model import Model
from onepass.bench.engines.probe import Setup, Status
from onepass.engines.plugin import Plugin

_TOKEN_IDS = range(2, 16384)  # Every model has these, and none of them is special.


class EngineError(Exception):
    """An engine failed, or does not run what was asked."""


class Reply(NamedTuple):
    """What an engine made of one prompt.

    Attributes:
        tokens: Those that it generated.
        cached: How many of the prompt's tokens it found in its prefix cache.
        steps: The forward passes that gave those tokens. An accepted draft saves one.
        log_probabilities: By step, those of the ids that were to be shown.
    """

    tokens: list[int]
    cached: int
    steps: int
    log_probabilities: Sequence[Sequence[float]] = ()


class Engine(ABC):
    """A running engine, with random weights. It is made in a worker's process.

    Attributes:
        plugin: onepass's plugin for it.
        models: Those that it runs, by name. The first is the default.
        label: Stands for any model in the ids of its cases. Without one, they have its name.
        groups: Its cases.
        kernels: For some stages, a pattern of its own kernels' names. They are tried first.
        comparing: Its options when results are compared.
        drafting: The same for a run with the model's MTP layer, if it has one.
    """

    plugin: ClassVar[Plugin]
    models: ClassVar[Mapping[str, Model]]
    label: ClassVar[str] = ""
    groups: ClassVar[Sequence[Group]]
    kernels: ClassVar[Mapping[str, str]] = {}
    comparing: ClassVar[Mapping[str, Any]]
    drafting: ClassVar[Mapping[str, Any] | None] = None

    @abstractmethod
    def __init__(self, setup: Setup, folder: Path) -> None:
        """Start on the model whose ``config.json`` is in ``folder``."""

    @abstractmethod
    def generate(
        self, prompts: list[list[int]], tokens: int | Sequence[int], shown_ids: Sequence[int] = ()
    ) -> list[Reply]:
        """Continue the prompts greedily by exactly so many tokens, or each by its own number."""

    @abstractmethod
    def profile(self, case: Case, prompts: list[list[int]], tokens: int | Sequence[int]) -> None:
        """Generate, and have the probe profile the case's decode steps, or else its prefills."""

    @abstractmethod
    def flush_cache(self) -> None:
        """Empty the prefix cache."""

    @abstractmethod
    def status(self) -> Status:
        """Return the first rank's status, and start its measurements anew."""

    @abstractmethod
    def close(self) -> None:
        """End the engine's own processes."""

    @classmethod
    def case_id(cls, model: Model, case: Case) -> str:
        """Return the case's name in a record, which patterns are matched with."""
        return f"{cls.plugin.package}/{cls.label or model.name}/{case.name}"

    @classmethod
    def cases_of(cls, model: Model) -> dict[str, Case]:
        """Return the model's cases by id, in the order in which they are timed."""
        groups = (each for each in cls.groups if not each.rank or each.rank.name == model.name)
        return {cls.case_id(model, case): case for group in groups for case in group.cases}

    @classmethod
    def left_stages(cls, status: Status) -> list[str]:
        """Return a line for each stage that onepass did not take."""
        title = cls.plugin.title
        return [
            f"The {stage} stage stayed {title}'s: {why}" for stage, why in status["left"].items()
        ]


def merge_options(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Let later options replace earlier ones. One that is a section adds to the earlier section."""
    merged: dict[str, Any] = {}
    for name, value in (each for layer in layers for each in layer.items()):
        are_sections = isinstance(value, dict) and isinstance(merged.get(name), dict)
        merged[name] = merged[name] | value if are_sections else value
    return merged


def random_prompts(lengths: Sequence[int], seed: int = 0) -> list[list[int]]:
    """Return token ids."""
    draw = random.Random(seed)
    return [draw.choices(_TOKEN_IDS, k=length) for length in lengths]
