"""Decides at start-up which stages onepass takes."""

import os
from importlib import metadata
from typing import Any

import torch

from onepass._native import HOPPER, compute_capability, cuda_problem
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

# The stages were timed in the engine on Hopper alone. Elsewhere the default is those whose prefill
# is far ahead of the engine's Triton kernels. A data-centre Blackwell has tuned ones for them too.
_PORTABLE_STAGES = ("kda", "gdn")
_DATA_CENTRE_BLACKWELL = (100, 103)
_DEFAULTS = ("", "1", "on")


def choose_stages() -> list[str]:
    """Return the stages that the environment asks for."""
    value = _setting()
    if value in {*_DEFAULTS, "all"}:
        return list(STAGES)
    if value in {"0", "off"}:
        return []
    names = [name.strip() for name in value.split(",")]
    if not set(names) <= set(STAGES):
        raise ValueError(
            f"{SWITCH}: expected off, all or some of {','.join(STAGES)}, got {value!r}"
        )
    return names


def gpu_problem(stage: str, index: int) -> str | None:
    """Return why a usable GPU leaves a stage to the engine, or None."""
    capability = compute_capability(index)
    is_far_ahead = stage in _PORTABLE_STAGES and capability not in _DATA_CENTRE_BLACKWELL
    if capability == HOPPER or is_far_ahead or _setting() not in _DEFAULTS:
        return None
    return f"not known to be faster on sm_{capability}; {SWITCH} can ask for it"


def _setting() -> str:
    return os.environ.get(SWITCH, "").strip().lower()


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
            _require_known(runner, family, name)
            with torch.no_grad():
                plan.taken[name] = hooks(runner)
        except UnservedError as reason:
            plan.left[name] = str(reason)
        except (AttributeError, TypeError) as error:  # The engine's objects are of an unknown kind.
            plan.left[name] = f"unexpected model: {error}"
    return plan


def _require_known(runner: Any, family: Family, stage: str) -> None:
    require_stock(runner.model, type(runner.model).__name__)
    if runner.device != "cuda":
        raise UnservedError(f"expected the device cuda, got {runner.device}")
    if problem := cuda_problem(runner.gpu_id) or gpu_problem(stage, runner.gpu_id):
        raise UnservedError(problem)
    if options := unknown_options(runner.server_args, family.backends):
        raise UnservedError(f"untried with {', '.join(options)}")
