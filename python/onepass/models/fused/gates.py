"""Finds the options with which ``moe`` computes the gate of experts that have no adapter.

A class's ``_apply_gate`` is arbitrary code, and its settings' names do not say what it does with
them. So it is run on sample values, and compared with each formula that those settings suggest.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar

from onepass.models.self_check import without_modes

_OPTIONS = ("limit", "alpha", "up_plus_one", "interleaved")
_LIMITS = ("limit", "swiglu_limit")
_ALPHAS = ("alpha", "swiglu_alpha")
_SETTINGS = (*_LIMITS, *_ALPHAS, "gate_softcap", "up_softcap", "limit_after_act")
# The samples reach past float16's range, so that they meet a clamp that is written into the code.
_SAMPLE_EXPONENTS = (-3, 6)
_SAMPLE_ROWS = 16
_TOLERANCE = 1e-5  # A gate may compute in float32.

_Settings = tuple[tuple[str, Any], ...]


def gate_options(module: Any, width: int) -> dict[str, Any] | str:
    """Return the options of ``moe`` for the gate of a module's class, or why there are none."""
    values = {name: getattr(module, name) for name in _SETTINGS if hasattr(module, name)}
    if not all(x is None or isinstance(x, int | float) for x in values.values()):
        return "its gate has a setting that is not a number"
    # The compiler may hold a number as a symbol, and the formula depends on its value.
    settings = tuple((name, x if x is None else guard_scalar(x)) for name, x in values.items())
    found = _constant_formula(type(module)._apply_gate, settings, 2 * width)
    return found if isinstance(found, str) else dict(zip(_OPTIONS, found, strict=True))


class _StandIn:
    """Takes the module's place, so that a gate depends on nothing that the cached answer omits."""

    def __init__(self, settings: _Settings) -> None:
        vars(self).update(settings, act_fn=F.silu)

    def __getattr__(self, name: str) -> Any:
        # The module lacks a setting that is missing here. For any other name, a gate must not get
        # the default of its `getattr`.
        raise (AttributeError if name in _SETTINGS else LookupError)(f"it reads self.{name}")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_formula(gate: Callable[..., Tensor], settings: _Settings, columns: int) -> Any:
    """The compiler calls this while it traces, and would look past a cache's own wrapper."""
    return _formula(gate, settings, columns)


@functools.cache
def _formula(gate: Callable[..., Tensor], settings: _Settings, columns: int) -> Any:
    """Return the values of ``_OPTIONS`` that give the gate's results, or why none do."""
    try:
        found = without_modes(_match, gate, settings, columns)
    except Exception as error:  # The gate may be anyone's code, so the error may be anything.
        return f"its _apply_gate could not be checked: {error}"
    return found or "its _apply_gate is not a SwiGLU that moe computes"


def _match(gate: Callable[..., Tensor], settings: _Settings, columns: int) -> Any:
    generator = torch.Generator().manual_seed(0)
    exponents = torch.empty(_SAMPLE_ROWS, columns).uniform_(*_SAMPLE_EXPONENTS, generator=generator)
    samples = (10**exponents * torch.randn(exponents.shape, generator=generator).sign()).double()
    actual = gate(_StandIn(settings), samples.clone()).double()
    limits = [float(x) for name, x in settings if name in _LIMITS and x is not None and x > 0]
    alphas = [float(x) for name, x in settings if name in _ALPHAS and x is not None]
    for formula in itertools.product((None, *limits), (1.0, *alphas), (False, True), (False, True)):
        expected = _swiglu(samples, *formula)
        if actual.shape == expected.shape and actual.allclose(expected, rtol=_TOLERANCE):
            return formula
    return None


def _swiglu(
    samples: Tensor, limit: float | None, alpha: float, up_plus_one: bool, interleaved: bool
) -> Tensor:
    gate, up = (samples[:, ::2], samples[:, 1::2]) if interleaved else samples.chunk(2, 1)
    if limit is not None:
        gate, up = gate.clamp_max(limit), up.clamp(-limit, limit)
    return F.silu(alpha * gate) / alpha * (up + up_plus_one)
