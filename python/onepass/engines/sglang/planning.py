"""Decides at start-up which stages onepass takes."""

import os
from importlib import metadata
from typing import Any

import torch

from onepass._native import cuda_problem
from onepass.engines.sglang import deepseek_v4, dense, glm, qwen
from onepass.engines.sglang.options import unknown_options
from onepass.engines.sglang.stage import Family, Plan, UnservedError, require_stock

SWITCH = "ONEPASS_SGLANG"

# The hooks rest on the engine's internals, which any release may change without an error.
RELEASES = ("1.0.1",)

FAMILIES = (
    *(family for each in (glm, qwen, deepseek_v4) for family in (each.FAMILY, each.DRAFT_FAMILY)),
    dense.FAMILY,
)
STAGES = tuple(dict.fromkeys(stage for family in FAMILIES for stage in family.stages))


def choose_stages() -> list[str]:
    """Return the stages that the environment asks for."""
    value = os.environ.get(SWITCH, "").strip().lower()
    if value in {"", "1", "on", "all"}:
        return list(STAGES)
    if value in {"0", "off"}:
        return []
    names = [name.strip() for name in value.split(",")]
    if not set(names) <= set(STAGES):
        raise ValueError(
            f"{SWITCH}: expected off, all or some of {','.join(STAGES)}, got {value!r}"
        )
    return names


def release_problem() -> str | None:
    """Return why the installed SGLang cannot be hooked, or None."""
    try:
        release = metadata.version("sglang")
    except metadata.PackageNotFoundError:
        return "not installed"
    if release.partition("+")[0] not in RELEASES:
        return f"expected release {' or '.join(RELEASES)}, got {release}"
    return None


def plan_stages(runner: Any, chosen: list[str] | None = None) -> Plan:
    """Plan the chosen stages, by default the environment's, for a ModelRunner with its backends."""
    chosen = choose_stages() if chosen is None else chosen
    model, plan = type(runner.model).__name__, Plan()
    family = next((each for each in FAMILIES if model in each.classes), None)
    if family is None:
        return Plan(left={"all": f"onepass has no stage for {model}"})
    for name, hooks in family.stages.items():
        try:
            if name not in chosen:
                raise UnservedError(f"not asked for by {SWITCH}")
            _require_known(runner, family)
            with torch.no_grad():
                plan.taken[name] = hooks(runner)
        except UnservedError as reason:
            plan.left[name] = str(reason)
        except (AttributeError, TypeError) as error:  # The engine's objects are of an unknown kind.
            plan.left[name] = f"unexpected model: {error}"
    return plan


def _require_known(runner: Any, family: Family) -> None:
    require_stock(runner.model, type(runner.model).__name__)
    if runner.device != "cuda":
        raise UnservedError(f"expected the device cuda, got {runner.device}")
    if problem := cuda_problem(runner.gpu_id):
        raise UnservedError(problem)
    if options := unknown_options(runner.server_args, family.backends):
        raise UnservedError(f"untried with {', '.join(options)}")
