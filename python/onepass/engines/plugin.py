"""What every engine's plugin decides at start-up: which stages it takes, and why not the others."""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from importlib import metadata
from typing import Any, ClassVar

import torch

from onepass._native import compute_capability, cuda_problem
from onepass.engines.stage import Family, Plan, UnservedError, install, require_stock
from onepass.runtime import set_dependent_launch

_DEFAULTS = ("", "1", "on")

_log = logging.getLogger("onepass")


class Plugin(ABC):
    """onepass in one engine. A runner is the engine's object that holds one model and its pools.

    Attributes:
        title: What users call the engine.
        releases: Those that it hooks. The hooks rest on internals, which any release may change
            without an error.
        families: The models that it has stages for.
    """

    title: ClassVar[str]
    releases: ClassVar[tuple[str, ...]]
    families: ClassVar[tuple[Family, ...]]

    @abstractmethod
    def default_stages(self, capability: int) -> Collection[str]:
        """Return the stages that are known to be faster than the engine's on such a GPU."""

    @abstractmethod
    def model_of(self, runner: Any) -> Any:
        """Return the runner's model, whose class chooses the family."""

    @abstractmethod
    def device_of(self, runner: Any) -> tuple[str, int]:
        """Return the type and the index of the runner's device."""

    @abstractmethod
    def unknown_options(self, runner: Any, family: Family) -> Sequence[str]:
        """Return the flags that the operator has set, and that are not known to be safe."""

    @property
    def package(self) -> str:
        """The engine's name in an import."""
        return self.title.lower()

    @property
    def switch(self) -> str:
        """The environment variable that chooses stages."""
        return f"ONEPASS_{self.title.upper()}"

    @property
    def stages(self) -> list[str]:
        """Those of all families."""
        return list(dict.fromkeys(stage for family in self.families for stage in family.stages))

    def choose_stages(self) -> list[str]:
        """Return the stages that the environment asks for."""
        value = self._setting()
        if value in {*_DEFAULTS, "all"}:
            return self.stages
        if value in {"0", "off"}:
            return []
        names = [name.strip() for name in value.split(",")]
        if not set(names) <= set(self.stages):
            known = ",".join(self.stages)
            raise ValueError(f"{self.switch}: expected off, all or some of {known}, got {value!r}")
        return names

    def gpu_problem(self, stage: str, index: int) -> str | None:
        """Return why a usable GPU leaves a stage to the engine, or None."""
        capability = compute_capability(index)
        if stage in self.default_stages(capability) or self._setting() not in _DEFAULTS:
            return None
        return f"not known to be faster on sm_{capability}; {self.switch}=all asks for it"

    def release(self) -> str | None:
        """Return the engine's release, or None if it is not installed."""
        try:
            return metadata.version(self.package)
        except metadata.PackageNotFoundError:
            return None

    def release_problem(self) -> str | None:
        """Return why the installed engine cannot be hooked, or None."""
        if (release := self.release()) is None:
            return "not installed"
        if release.partition("+")[0] not in self.releases:
            return f"expected release {' or '.join(self.releases)}, got {release}"
        return None

    def is_wanted(self) -> bool:
        """Return whether to hook the engine at all. An unknown release gets a warning."""
        if not self.choose_stages():
            return False
        if problem := self.release_problem():
            _log.warning("onepass leaves %s as it is: %s", self.title, problem)
        return problem is None

    def plan(self, runner: Any, chosen: Collection[str] | None = None) -> Plan:
        """Plan the chosen stages, by default the environment's. This changes nothing."""
        chosen = self.choose_stages() if chosen is None else chosen
        model, plan = type(self.model_of(runner)).__name__, Plan()
        family = next((each for each in self.families if model in each.classes), None)
        if family is None:
            return Plan(left={"all": f"onepass has no stage for {model}"})
        for name, hooks in family.stages.items():
            try:
                if name not in chosen:
                    raise UnservedError(f"not asked for by {self.switch}")
                self._require_known(runner, family, name)
                with torch.no_grad():
                    if not (found := hooks(runner)):
                        raise UnservedError("the model has no such layer")
                plan.taken[name] = found
            except UnservedError as reason:
                plan.left[name] = str(reason)
            except (AttributeError, TypeError) as error:  # The engine's objects are of a new kind.
                plan.left[name] = f"unexpected model: {error}"
        return plan

    def take_stages(self, runner: Any) -> Plan:
        """Plan the environment's stages, and put their hooks in place."""
        plan = self.plan(runner)
        for hooks in plan.taken.values():
            for hook in hooks:
                install(hook)
        if plan.taken:
            set_dependent_launch(True)
        runner.onepass_plan = plan  # For the benchmark, and for stages that work for one another.
        return plan

    def table(self, plan: Plan, *, is_draft: bool = False) -> str:
        """Return the start-up table, which says who runs each stage."""
        rows = {stage: f"onepass {hooks[0].caveat}".strip() for stage, hooks in plan.taken.items()}
        rows |= {stage: f"{self.title}: {reason}" for stage, reason in plan.left.items()}
        heading = "onepass draft stages:" if is_draft else "onepass stages:"
        return "\n".join([heading, *(f"  {stage:9}{who}" for stage, who in rows.items())])

    def _setting(self) -> str:
        return os.environ.get(self.switch, "").strip().lower()

    def _require_known(self, runner: Any, family: Family, stage: str) -> None:
        model, (kind, index) = self.model_of(runner), self.device_of(runner)
        require_stock(model, type(model).__name__)
        if kind != "cuda":
            raise UnservedError(f"expected the device cuda, got {kind}")
        if problem := cuda_problem(index) or self.gpu_problem(stage, index):
            raise UnservedError(problem)
        if options := self.unknown_options(runner, family):
            raise UnservedError(f"untried with {', '.join(options)}")
