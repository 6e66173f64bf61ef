"""Decides at start-up which stages onepass takes."""

import os
from collections.abc import Callable
from importlib import metadata
from typing import Any

import torch

from onepass._native import cuda_problem
from onepass.engines.sglang import ffn, hyper, kda, sparse
from onepass.engines.sglang.options import unknown_options
from onepass.engines.sglang.stage import Hook, Plan, UnservedError, require_stock

SWITCH = "ONEPASS_SGLANG"

# The hooks rest on the engine's internals, which any release may change without an error.
RELEASES = ("1.0.1",)

# Each takes the engine's ModelRunner, and changes nothing. All keep the engine's layouts, so any
# stage works without any other.
STAGES: dict[str, Callable[[Any], list[Hook]]] = {
    "kda": kda.hooks,
    "hyper": hyper.hooks,
    "sparse": sparse.hooks,
    "ffn": ffn.hooks,
}

# fp8_ffn is as accurate as the engine's layer, but breaks FP8 ties differently, so that their
# results are further apart than the comparison allows. It gains too little to be worth that.
_ON_REQUEST = ("ffn",)


def choose_stages() -> list[str]:
    """Return the stages that the environment asks for."""
    value = os.environ.get(SWITCH, "").strip().lower()
    if value in {"", "1", "on"}:
        return [name for name in STAGES if name not in _ON_REQUEST]
    if value == "all":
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
    plan = Plan()
    for name, hooks in STAGES.items():
        try:
            if name not in chosen:
                raise UnservedError(f"not asked for by {SWITCH}")
            _require_known(runner)
            with torch.no_grad():
                plan.taken[name] = hooks(runner)
        except UnservedError as reason:
            plan.left[name] = str(reason)
        except (AttributeError, TypeError) as error:  # The engine's objects are of an unknown kind.
            plan.left[name] = f"unexpected model: {error}"
    return plan


def _require_known(runner: Any) -> None:
    require_stock(runner.model, "Glm5NextForConditionalGeneration")
    if runner.device != "cuda":
        raise UnservedError(f"expected the device cuda, got {runner.device}")
    if problem := cuda_problem(runner.gpu_id):
        raise UnservedError(problem)
    if options := unknown_options(runner.server_args):
        raise UnservedError(f"untried with {', '.join(options)}")
