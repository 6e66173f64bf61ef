"""Compares each fused class with the stock class that this process has, before patching.

The comparison runs on the CPU, on a miniature of the model. So it costs as little for a huge
checkpoint as for a small one, and its verdict depends on neither the weights nor the GPU.
"""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from onepass.models.adapter import Adapter, FusedAttention, FusedModule
from onepass.models.backbone import StepHook
from onepass.models.miniature import miniature
from onepass.models.planning import Failures, make_plan
from onepass.models.step import cache_keyword

_ROWS = 3
_STEPS = (23, 1)  # A prompt, and then a token that completes a pool of keys.
_TOLERANCE = 0.01  # Rounding to float16 makes a module differ by about a tenth of this.
_SMALLEST_NORM = 1e-3  # A query that sees no key gives zeros.
_LOCK = threading.Lock()  # The check changes settings of the whole process while it runs.

_T = TypeVar("_T")
_Hook = Callable[[nn.Module, Any, Any], Any]


def self_check(adapter: Adapter, config: Any) -> Failures:
    """Return the fused classes that disagree with their stock classes under this config."""
    with _LOCK:
        try:
            return without_modes(_check, adapter, config)
        except Exception as error:  # The stock code may be anyone's, so the error may be anything.
            return dict.fromkeys(adapter.fused, f"the self-check could not run: {error!r}")


def check_apart(classes: Iterable[type[FusedModule]]) -> Failures:
    """Judge classes that only a quantised model has, and that a miniature therefore lacks."""
    with _LOCK:
        return without_modes(_check_apart, classes)


def without_modes(function: Callable[..., _T], *args: Any) -> _T:
    """Call it in a new thread, which has none of the caller's modes, such as a default device."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


@torch.no_grad()
def _check(adapter: Adapter, config: Any) -> Failures:
    with torch.random.fork_rng(devices=[]), _plain_pytorch():
        torch.default_generator.manual_seed(0)
        model = miniature(adapter, config)
        inputs = torch.randint(1, model.config.vocab_size, (_ROWS, sum(_STEPS)))
        expected = defaultdict[nn.Module, list[Any]](list)
        _run(model, inputs, model.modules(), lambda x, _, y: expected[x].append(y))
        model.register_forward_pre_hook(StepHook(adapter), with_kwargs=True)
        failures = dict[type[FusedModule], str]()
        # When a class fails, the children that it absorbed get fused classes of their own.
        while errors := _errors(adapter, model, inputs, expected, failures):
            for fused, error in errors.items():
                failures[fused] = _verdict(fused, error)
        return failures


@torch.no_grad()
def _check_apart(classes: Iterable[type[FusedModule]]) -> Failures:
    failures = {}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        for fused in classes:
            try:
                if not (error := _error(*fused.sample_results(_ROWS * sum(_STEPS)))) <= _TOLERANCE:
                    failures[fused] = _verdict(fused, error)
            except Exception as problem:  # It is no reason to leave the other classes alone.
                failures[fused] = f"the self-check could not run: {problem!r}"
    return failures


def _verdict(fused: type[FusedModule], error: float) -> str:
    return f"the self-check found {fused.op} {error:.1%} from its own code"


def _errors(
    adapter: Adapter,
    model: nn.Module,
    inputs: Tensor,
    expected: dict[nn.Module, list[Any]],
    failures: Failures,
) -> dict[type[FusedModule], float]:
    """Run the model patched, and return the errors of the classes that exceed the tolerance."""
    plan, _ = make_plan(adapter, model, failures)
    # Sparse attention calls its norms on other rows than stock does. It answers for them.
    attention = [module for module, fused in plan.items() if issubclass(fused, FusedAttention)]
    inner = {x for module in attention for child in module.children() for x in child.modules()}
    remaining = {module: iter(expected[module]) for module in plan if module not in inner}
    errors = {}

    def compare(module: nn.Module, _args: Any, output: Any) -> None:
        fused, stock = plan[module], next(remaining[module])
        for pair in zip(fused.compared(output), fused.compared(stock), strict=True):
            if not (error := _error(*pair)) <= _TOLERANCE:
                errors[module] = error
        # The error goes no further, and so is not blamed on another module.
        for actual, right in zip(fused.results(output), fused.results(stock), strict=True):
            actual.copy_(right)

    classes = {module: type(module) for module in plan}
    for module, fused in plan.items():
        module.__class__ = fused
    _run(model, inputs, remaining, compare)
    for module, stock in classes.items():
        module.__class__ = stock
    # A layer that is wrong may have given its children the wrong input, so they are judged again.
    suspects = {x for module in errors for x in module.modules() if x is not module}
    return {plan[module]: error for module, error in errors.items() if module not in suspects}


def _run(model: nn.Module, inputs: Tensor, modules: Iterable[nn.Module], hook: _Hook) -> None:
    name, cache = cache_keyword(model), None
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_hook(hook))
        for ids in inputs.split(_STEPS, dim=1):
            cache = model(ids, use_cache=True, return_dict=True, **{name: cache})[name]


def _error(actual: Tensor, stock: Tensor) -> float:
    """Return the relative error at the worst position, in the row where that is least.

    Rounding may flip one row's choice of keys or experts, but other arithmetic shows in every row.
    """
    actual, stock = (x.float().reshape(_ROWS, -1, x.shape[-1]) for x in (actual, stock))
    errors = (actual - stock).norm(dim=2) / stock.norm(dim=2).clamp(min=_SMALLEST_NORM)
    return float(errors.amin(0).amax())


@contextlib.contextmanager
def _plain_pytorch() -> Iterator[None]:
    """Keep transformers from calling FLA's kernels, which need a GPU, or advising to install them.

    It does neither while a model is being exported.
    """
    flags: Any = dict.fromkeys(
        ("is_torchdynamo_exporting", "is_torchdynamo_compiling"), lambda: True
    )
    exporting = mock.patch.multiple("transformers.integrations.hub_kernels", create=True, **flags)
    with exporting, sdpa_kernel(SDPBackend.MATH):
        yield
