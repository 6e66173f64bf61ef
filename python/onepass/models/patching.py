"""Finds a model's adapters, and applies or undoes them."""

import functools
import warnings
from typing import Any

import torch
from torch import nn

from onepass.models import autocast, batching
from onepass.models.adapter import Adapter, FusedModule
from onepass.models.backbone import StepHook, masks_for_generate, step_hooks
from onepass.models.caches.stateful import allow_drafts, restore_refusal
from onepass.models.children import stock_type
from onepass.models.code import Code
from onepass.models.families import FAMILIES, find_adapters
from onepass.models.graphs import generation
from onepass.models.layout import layout_error
from onepass.models.mask_maker import install_mask_hooks, remove_mask_hook
from onepass.models.planning import Failures, Plan, backbones, foreign_code, make_plan, plan_singly
from onepass.models.report import PatchReport, name_the_rest
from onepass.models.self_check import check_apart, self_check
from onepass.models.wrappers import as_when_called, set_class

_QUANTIZED = "transformers.integrations.finegrained_fp8"
_MAKE_MASKS = "create_masks_for_generate"


def patch(model: nn.Module) -> PatchReport:
    """Make a transformers model run on onepass, in place, for inference.

    Call it once the model has its final device and type. The weights' values and other models are
    untouched. A module that has been changed or hooked in a way that an op would miss is left
    alone, as is each kind that disagrees with its op in a short self-check. A second call judges
    the model anew. It warns if it could replace nothing.

    Returns:
        What was replaced, and what was left alone and why. Print it.

    Raises:
        RuntimeError: The model's classes have a layout that onepass does not know.
    """
    _require_module("patch", model)
    try:
        adapters = find_adapters(model)
        with as_when_called(model):
            plan, report = _plan(adapters, model)
    except (AttributeError, ImportError) as error:
        raise layout_error(error) from error

    for module in model.modules():
        restore_refusal(module)
        if module not in plan:
            _restore(module)
    for module, fused in plan.items():
        set_class(module, fused)
        if isinstance(module, FusedModule):
            module.arrange_weights()
    for adapter in adapters:
        _install_hooks(adapter, model)
        install_mask_hooks(adapter, model)
        allow_drafts(adapter, model)
    generation.install(model)
    batching.install(model)
    _release_moved_weights()

    if not report.replaced:
        reason = next(iter(report.skipped.values()), "it has no module with a fused op")
        warnings.warn(f"onepass.patch replaced nothing: {reason}", stacklevel=2)
    return report


def unpatch(model: nn.Module) -> None:
    """Undo :func:`patch`, in place. A model that is not patched stays as it is."""
    _require_module("unpatch", model)
    batching.remove(model)
    for module in model.modules():
        _restore(module)
        autocast.release(module)
        remove_mask_hook(module)
        restore_refusal(module)
        for key in step_hooks(module):
            del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]
        if getattr(vars(module).get(_MAKE_MASKS), "func", None) is masks_for_generate:
            delattr(module, _MAKE_MASKS)
    generation.remove(model)
    _release_moved_weights()


def register_experts() -> None:
    """Let transformers models take ``experts_implementation="onepass"``, which runs :func:`moe`.

    It changes no model by itself, and a second call is harmless. Experts that select it and that
    :func:`moe` cannot compute raise :class:`UnsupportedError` when they are called.
    """
    from onepass.models.fused.experts_interface import register

    register()


def keep_mxfp4() -> Any:
    """Return a ``quantization_config`` with which ``from_pretrained`` keeps gpt-oss in MXFP4.

    Its experts then run on :func:`moe`, with or without :func:`patch`, and need no hub's kernels.
    """
    from onepass.models.quantized.mxfp4 import Mxfp4Config

    return Mxfp4Config()


def _require_module(function: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{function}: model: expected a torch.nn.Module, got {type(model).__name__}"
        )


def _plan(adapters: list[Adapter], model: nn.Module) -> tuple[Plan, PatchReport]:
    plan, report = Plan(), PatchReport()
    for adapter in adapters:
        family_plan, family_report = _checked_plan(adapter, model)
        plan |= family_plan
        report.replaced.update(family_report.replaced)
        report.skipped.update(family_report.skipped)
    families = {adapter.backbone.__module__ for adapter in adapters}
    kinds = {stock_type(module) for module in model.modules()}
    if others := [x for x in kinds if _is_from_transformers(x) and x.__module__ not in families]:
        plan |= _twins_plan(others, model, report)
    plan |= _quantized_plan(kinds, model, report)
    name_the_rest(model, families, report)
    if not adapters:
        report.skipped[""] = f"no adapter for {type(model).__name__}, only {', '.join(FAMILIES)}"
    return plan, report


def _is_from_transformers(kind: type) -> bool:
    """A checkpoint's own code counts too: it is loaded as ``transformers_modules``."""
    return kind.__module__.startswith(("transformers.models.", "transformers_modules."))


def _twins_plan(kinds: list[type], model: nn.Module, report: PatchReport) -> Plan:
    from onepass.models.twins import find_twins

    plan = Plan()
    for adapter, twins in find_twins(kinds):
        verdicts = self_check(adapter, adapter.backbone.config_class())
        failures: Failures = {
            twin: verdicts[twin.original] for twin in twins if twin.original in verdicts
        }
        plan |= plan_singly(model, twins, failures, report)
    return plan


def _quantized_plan(kinds: set[type], model: nn.Module, report: PatchReport) -> Plan:
    if not any(base.__module__ == _QUANTIZED for kind in kinds for base in kind.__mro__):
        return Plan()
    from onepass.models.quantized.experts import FusedQuantizedExperts
    from onepass.models.quantized.linear import FusedFP8GroupedLinear, FusedFP8Linear

    classes = (FusedFP8GroupedLinear, FusedFP8Linear, FusedQuantizedExperts)
    return plan_singly(model, classes, check_apart(classes), report)


def _checked_plan(adapter: Adapter, model: nn.Module) -> tuple[Plan, PatchReport]:
    plan, report = make_plan(adapter, model, {})
    if not plan:
        return plan, report
    configs = [backbone.config for backbone in backbones(adapter, model)]
    failures = dict(foreign_code(adapter, model))
    # A part of a model may hold no config, so it is checked under the family's defaults.
    for config in configs or [adapter.backbone.config_class()]:
        failures |= self_check(adapter, config)
    return make_plan(adapter, model, failures) if failures else (plan, report)


def _restore(module: nn.Module) -> None:
    if isinstance(module, FusedModule):
        module.restore_weights()
        set_class(module, stock_type(module))


def _release_moved_weights() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _install_hooks(adapter: Adapter, model: nn.Module) -> None:
    from transformers.masking_utils import create_masks_for_generate

    for backbone in backbones(adapter, model):
        is_patched = any(isinstance(module, FusedModule) for module in backbone.modules())
        if is_patched and not step_hooks(backbone):
            autocast.follow_weights(backbone)
            backbone.register_forward_pre_hook(StepHook(adapter), with_kwargs=True)
        for key, hook in step_hooks(backbone).items():
            # The compiler would not see the order that `move_to_end` gives.
            backbone._forward_pre_hooks[key] = backbone._forward_pre_hooks.pop(key)
            hook.code = Code(adapter.backbone.__module__)
        for owner in model.modules() if is_patched else ():
            generates = hasattr(type(owner), "generate") and _MAKE_MASKS not in vars(owner)
            if generates and backbone in owner.modules():
                stock = getattr(owner, _MAKE_MASKS, create_masks_for_generate)
                setattr(owner, _MAKE_MASKS, functools.partial(masks_for_generate, backbone, stock))
