"""What the benchmark adds to the process in which an engine runs its model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypedDict, TypeVar

import torch

from onepass.bench.engines.both_ways import Comparison, Distance
from onepass.bench.engines.cases import Batch
from onepass.bench.engines.model import Model
from onepass.bench.engines.profile import Profile, profile
from onepass.engines.plugin import Plugin
from onepass.engines.stage import Plan
from onepass.runtime import check_bad_values, set_dependent_launch

_T = TypeVar("_T")

Side = Literal["stock", "onepass", "both"]


@dataclass(frozen=True)
class Setup:
    """What an engine runs.

    Attributes:
        side: Whose stages it runs.
        model: The shape of its model.
        layers: How many that has.
        options: The engine's own arguments.
        for_comparing: Whether the weights are those for comparing results.
        free_routing: Whether tokens then still choose their own experts.
        both_ways: The stages that the side "both" compares.
        states_per_request: Replaces the engine's own estimate, by which it limits its batch.
        exact_batches: Whether prompts that fit a chunk are one batch, and the status lists each.
    """

    side: Side
    model: Model
    layers: int
    options: Mapping[str, Any] = field(default_factory=dict)
    for_comparing: bool = False
    free_routing: bool = False
    both_ways: Sequence[str] = ()
    states_per_request: int | None = None
    exact_batches: bool = False


class Status(TypedDict):
    """The stages that run on onepass, why the others do not, and what has been measured."""

    taken: list[str]
    left: dict[str, str]
    distances: dict[str, Distance]
    profiles: list[Profile]
    batches: list[Batch]
    peak_bytes: int


class Probe:
    """Draws the weights, compares and profiles. A subclass hooks these methods into its engine.

    Attributes:
        plugin: Plans the stages that are compared.
        comparisons: For the stages that a plain :class:`Comparison` cannot judge.
    """

    plugin: ClassVar[Plugin]
    comparisons: ClassVar[Mapping[str, type[Comparison]]] = {}

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.batches: list[Batch] = []
        self._runners: list[tuple[Any, str]] = []  # Each with the prefix of its stages' names.
        self._comparisons: dict[str, Comparison] = {}
        self._rows: dict[str, torch.Tensor] = {}  # The present batch's real rows, by prefix.
        self._profiles: list[Profile] = []

    def draw_weights(self, module: torch.nn.Module) -> None:
        """Fill a model's parameters, before the engine converts them for its kernels."""
        setup = self.setup
        setup.model.draw_weights(
            module, for_comparing=setup.for_comparing, free_routing=setup.free_routing
        )

    def add_runner(self, runner: Any, *, is_draft: bool = False) -> None:
        """Include a runner's stages in the status. A draft may have one that the target has too."""
        self._runners.append((runner, "draft " if is_draft else ""))

    def compare_stages(self, runner: Any) -> None:
        """Make an added runner's stages run both ways, where the plugin would take them."""
        set_dependent_launch(True)
        prefix = next(prefix for each, prefix in self._runners if each is runner)
        device, _ = self.plugin.device_of(runner)
        rows = self._rows[prefix] = torch.zeros((), dtype=torch.int64, device=device)
        runner.onepass_plan = plan = self.plugin.plan(runner, self.setup.both_ways)
        for stage, hooks in plan.taken.items():
            comparison = self.comparisons.get(stage, Comparison)(rows)
            self._comparisons[prefix + stage] = comparison
            for hook in hooks:
                comparison.install(hook)

    def count(self, tokens: int, requests: int) -> None:
        """Note the target's next batch. A draft's calls have a row for each request."""
        for prefix, rows in self._rows.items():
            rows.fill_(requests if prefix else tokens)

    def profile(self, requests: int, run: Callable[[], _T]) -> _T:
        """Run a step of so many requests, and keep its profile."""
        result, kernels, counts = profile(run)
        self._profiles.append(((requests, kernels), counts))
        return result

    def status(self) -> Status:
        """Return the status, and start the measurements anew."""
        torch.cuda.synchronize()
        check_bad_values()
        plans = [(prefix, getattr(each, "onepass_plan", Plan())) for each, prefix in self._runners]
        status = Status(
            taken=[prefix + stage for prefix, plan in plans for stage in plan.taken],
            left={prefix + each: why for prefix, plan in plans for each, why in plan.left.items()},
            distances={
                f"{stage} {subject}": distance
                for stage, comparison in self._comparisons.items()
                for subject, distance in comparison.take().items()
            },
            profiles=self._profiles,
            batches=self.batches,
            peak_bytes=torch.cuda.max_memory_allocated(),
        )
        self._profiles, self.batches = [], []
        return status
