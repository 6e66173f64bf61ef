"""Finds a model's adapters and applies them."""

import importlib
import warnings

import torch
from torch import nn

from onepass._native import cuda_problem
from onepass.models.adapter import Adapter, FusedModule, begin_step
from onepass.models.report import PatchReport

# Each name is a package in transformers.models, and a module here that defines ADAPTER.
FAMILIES = ("glm5_next", "llama")


def patch(model: nn.Module) -> PatchReport:
    """Make a transformers model run on onepass, in place, for inference.

    Call it once the model has its final device and type. Weights and other models are untouched,
    and a second call is harmless. It warns if it could replace nothing.

    Returns:
        What was replaced, and what was left alone and why. Print it.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"patch: model: expected a torch.nn.Module, got {type(model).__name__}")
    report = PatchReport()
    adapters = _find_adapters(model)
    for adapter in adapters:
        _apply(adapter, model, report)
    if not adapters:
        report.skipped[""] = f"no adapter for {type(model).__name__}, only {', '.join(FAMILIES)}"
    if not report.replaced:
        reason = next(iter(report.skipped.values()), "it has no module with a fused op")
        warnings.warn(f"onepass.patch replaced nothing: {reason}", stacklevel=2)
    return report


def _find_adapters(model: nn.Module) -> list[Adapter]:
    sources = {base.__module__ for module in model.modules() for base in type(module).__mro__}
    return [
        importlib.import_module(f"onepass.models.{family}").ADAPTER
        for family in FAMILIES
        if f"transformers.models.{family}.modeling_{family}" in sources
    ]


def _apply(adapter: Adapter, model: nn.Module, report: PatchReport) -> None:
    absorbed: dict[nn.Module, str] = {}
    for name, module in model.named_modules():  # Parents come before their children.
        if module in absorbed:
            report.replaced[name] = absorbed[module]
            continue
        for stock, fused in adapter.replacements.items():
            if not isinstance(module, stock):
                continue
            if not isinstance(module, fused) and (obstacle := _obstacle(module, stock, fused)):
                report.skipped[name] = obstacle
            else:
                module.__class__ = fused
                report.replaced[name] = fused.op
                absorbed |= {module.get_submodule(child): fused.op for child in fused.absorbed}
        if reason := adapter.unfused.get(type(module)):
            report.skipped[name] = reason

    for module in model.modules():
        if isinstance(module, adapter.backbone) and _needs_step_hook(module):
            module.register_forward_pre_hook(begin_step, with_kwargs=True)


def _needs_step_hook(backbone: nn.Module) -> bool:
    patched = any(isinstance(module, FusedModule) for module in backbone.modules())
    return patched and begin_step not in backbone._forward_pre_hooks.values()


def _obstacle(module: nn.Module, stock: type[nn.Module], fused: type[FusedModule]) -> str | None:
    if type(module) is not stock:
        return f"{type(module).__name__} may not compute what {stock.__name__} does"
    if "forward" in vars(module):
        return "another library has replaced its forward"
    # The first weight has the type of the activations. Later ones may be kept in float32.
    weight = next(module.parameters())
    if weight.dtype not in (torch.bfloat16, torch.float16):
        return f"its weights are {weight.dtype}, not bfloat16 or float16"
    if weight.device.type not in ("cpu", "cuda"):
        return f"its weights are on {weight.device}, not on the CPU or CUDA"
    if weight.is_cuda and (problem := cuda_problem(weight.device.index)):
        return problem
    return fused.obstacle(module)
