"""Chooses which of a model's modules take a fused class, without changing any."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from onepass._native import cuda_problem
from onepass.models.adapter import Adapter, FusedAttention, FusedModule, stock_class
from onepass.models.children import has_global_hooks, stock_type, with_children
from onepass.models.code import has_foreign_forward
from onepass.models.layout import require_known_arguments, require_known_parts
from onepass.models.report import PatchReport
from onepass.models.route import route_obstacle
from onepass.models.wrappers import is_sharded, placement_obstacle, runs_class_forward

Plan = dict[nn.Module, type[FusedModule]]
Failures = Mapping[type[FusedModule], str]
"""The fused classes that no module may take, with what the report says of them."""


def make_plan(adapter: Adapter, model: nn.Module, failures: Failures) -> tuple[Plan, PatchReport]:
    """Choose each module's class, whatever an earlier patch chose."""
    for stock in (adapter.backbone, *map(stock_class, adapter.fused)):
        require_known_arguments(stock)
    candidates, obstacles = _survey(adapter, model, failures)
    plan, report, absorbed = Plan(), PatchReport(), dict[nn.Module, str]()
    for name, module in model.named_modules():  # Parents come before their children.
        fused = candidates.get(module)
        if module in absorbed:
            report.replaced[name] = absorbed[module]
        elif reason := obstacles.get(module) or adapter.unfused.get(type(module)):
            report.skipped[name] = reason
        elif fused is not None:
            require_known_parts(module, fused)
            plan[module], report.replaced[name] = fused, fused.op_of(module)
            absorbed |= dict.fromkeys(
                with_children(module, fused.absorbed)[1:], fused.op_of(module)
            )
    return plan, report


def plan_singly(
    model: nn.Module, classes: Sequence[type[FusedModule]], failures: Failures, report: PatchReport
) -> Plan:
    """Give the modules the first of these classes that fits, whatever their family, and report it.

    One that its parent has absorbed takes its class too, for the calls in which that gives way.
    """
    embeddings = next((x.weight for x in model.modules() if isinstance(x, nn.Embedding)), None)
    plan = Plan()
    for name, module in model.named_modules():
        if fused := next((x for x in classes if isinstance(module, stock_class(x))), None):
            if not (reason := failures.get(fused) or _obstacle(module, fused, embeddings)):
                plan[module] = fused
                report.replaced.setdefault(name, fused.op_of(module))
                report.skipped.pop(name, None)  # An adapter takes no subclass of its classes.
            elif name not in report.replaced:
                report.skipped[name] = reason
    return plan


def backbones(adapter: Adapter, model: nn.Module) -> list[Any]:
    """Return the model's modules that run this family's layers."""
    return [module for module in model.modules() if isinstance(module, adapter.backbone)]


def foreign_code(adapter: Adapter, model: nn.Module) -> Failures:
    """Return the fused classes that would bypass a ``forward`` that was put in a stock class.

    The self-check cannot clear such code, which may differ only in long prompts or in some layers.
    """
    # A backbone or a layer with other code may also give its attention another mask.
    route = [x for backbone in backbones(adapter, model) for x in (backbone, *backbone.layers)]
    failures = {}
    for fused in adapter.fused:
        modules = [x for x in model.modules() if stock_type(x) is stock_class(fused)]
        bypassed = [x for module in modules for x in with_children(module, fused.absorbed)]
        if issubclass(fused, FusedAttention):
            bypassed += route
        for kind in dict.fromkeys(stock_type(x) for x in bypassed if isinstance(x, nn.Module)):
            # A class that is not transformers' own is an obstacle to its instances alone.
            if kind.__module__ == adapter.backbone.__module__ and has_foreign_forward(kind):
                failures[fused] = f"another library has replaced {kind.__name__}.forward"
    return failures


def _survey(
    adapter: Adapter, model: nn.Module, failures: Failures
) -> tuple[Plan, dict[nn.Module, str]]:
    """Return the fused class for each module that has one, and why some cannot take it."""
    routes = {backbone: route_obstacle(adapter, backbone) for backbone in backbones(adapter, model)}
    owners = {module: backbone for backbone in routes for module in backbone.modules()}
    candidates, obstacles = Plan(), {}
    for module in model.modules():
        for fused in adapter.fused:
            if isinstance(module, stock_class(fused)):
                candidates[module], backbone = fused, owners.get(module)
                # The embeddings have the type of the activations. Other weights may be in float32.
                embeddings = None if backbone is None else backbone.embed_tokens.weight
                obstacle = _obstacle(module, fused, embeddings) or failures.get(fused)
                if not obstacle and issubclass(fused, FusedAttention):
                    obstacle = routes.get(backbone, "it can be patched only with its model")
                if obstacle:
                    obstacles[module] = obstacle
    # A stock attention layer needs the mask and the index lists that fused ones do not make.
    attention = [x for x, fused in candidates.items() if issubclass(fused, FusedAttention)]
    blocked = {owners.get(module) for module in attention if module in obstacles}
    for module in attention:
        if owners.get(module) in blocked:
            obstacles.setdefault(module, "another layer of its kind was left alone")
    return candidates, obstacles


def _obstacle(module: nn.Module, fused: type[FusedModule], embeddings: Tensor | None) -> str | None:
    stock = stock_class(fused)
    if stock_type(module) is not stock:
        return f"{type(module).__name__} may not compute what {stock.__name__} does"
    for name, value in vars(module).items():
        is_harmless = name == "forward" and runs_class_forward(module)
        if callable(value) and callable(getattr(stock, name, None)) and not is_harmless:
            return f"another library has replaced its {name}"
    if has_global_hooks():
        return "a hook is registered for all modules"
    # AWQ's and GPTQ's layers hold their codes in buffers.
    if (weight := next(chain(module.parameters(), module.buffers()), None)) is None:
        return "it has no weights"
    dtype = weight.dtype if embeddings is None else embeddings.dtype
    if dtype not in (torch.bfloat16, torch.float16) and dtype.itemsize > 1:  # Codes say nothing.
        return f"its weights are {dtype}, not bfloat16 or float16"
    if obstacle := placement_obstacle(module):
        return obstacle
    if any(map(is_sharded, module.parameters(recurse=False))):
        return "its weights are sharded"
    if weight.device.type not in ("cpu", "cuda"):
        return f"its weights are on {weight.device}, not on the CPU or CUDA"
    if weight.is_cuda and (problem := cuda_problem(weight.device.index)):
        return problem
    return fused.difference(module) or fused.obstacle(module)
