"""The wrappers that spread a model over devices: Accelerate's, and those of a ``tp_plan``.

Each puts a ``forward`` in a module's own dictionary, and keeps the class's as a bound method. So a
module runs its new class's code inside the wrapper only once that method has been bound anew.
"""

import contextlib
import inspect
from collections.abc import Iterator
from types import CellType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

_ACCELERATE = "accelerate.hooks"
_PARALLEL = "transformers.distributed."


def has_own_forward(module: object) -> bool:
    """Return whether a call does more than move its inputs and run the class's ``forward``."""
    if (forward := module.__dict__.get("forward")) is None:
        return False
    if _placement(module) is not None:
        forward = module.__dict__["_old_forward"]
    return not _is_class_forward(module, forward)


def runs_class_forward(module: nn.Module) -> bool:
    """Return whether its class's ``forward`` runs, alone or in a wrapper that we can rebind."""
    if not has_own_forward(module):
        return True
    kept = [getattr(*place) for place in _kept_by_parallel_style(module)]
    return bool(kept) and all(_is_class_forward(module, method) for method in kept)


def only_sums_gradients(hook: object) -> bool:
    """Return whether it is the pre-hook that a plan puts on a replicated norm, for training."""
    is_theirs = getattr(hook, "__module__", "").startswith(_PARALLEL)
    return is_theirs and getattr(hook, "__qualname__", "").startswith(
        "ReplicatedWithGradAllReduce."
    )


def execution_device(module: nn.Module) -> Any:
    """Return the device to which Accelerate moves the module's inputs, or None."""
    return getattr(module.__dict__.get("_hf_hook"), "execution_device", None)


def placement_obstacle(module: nn.Module) -> str | None:
    """Return why the module's inputs and all its weights may not be on one device."""
    if any(weight.is_meta for weight in module.parameters()):
        is_dispatched = any("_hf_hook" in x.__dict__ for x in module.modules())
        return "its weights are offloaded" if is_dispatched else "its weights are on meta"
    if set(map(execution_device, module.modules())) - {None, execution_device(module)}:
        return "its children have their own places in the device_map"
    return None


def set_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Give the module another class, whose ``forward`` its wrappers then call."""
    own = [(module, name) for name in ("forward", "_old_forward") if name in module.__dict__]
    places = own + _kept_by_parallel_style(module)
    places = [place for place in places if _is_class_forward(module, getattr(*place))]
    module.__class__ = kind
    for holder, name in places:
        setattr(holder, name, MethodType(kind.forward, module))


def is_sharded(tensor: Tensor) -> bool:
    """Return whether it is a ``DTensor``, whose module is slow to import."""
    return hasattr(tensor, "device_mesh")


def splits_columns(layer: nn.Module) -> bool:
    """Return whether a call is the class's ``forward`` on this rank's shard, with no collective."""
    style = _parallel_style(layer)
    if type(style).__name__ != "ColwiseParallel" or not runs_class_forward(layer):
        return False
    return bool(style.use_local_output and style.output_layouts.is_shard())


def summing_mesh(module: nn.Module) -> Any:
    """Return the ranks over which the module's result is summed, if that is all its style does."""
    is_summed = type(_parallel_style(module)).__name__ == "AllReduceParallel"
    return (
        _cells(module)["mesh"].cell_contents if is_summed and runs_class_forward(module) else None
    )


def is_by_head(module: nn.Module) -> bool:
    """Return whether a style has only given each rank its heads of the module."""
    return splits_columns(module) or summing_mesh(module) is not None


def with_all_heads(x: Tensor, mesh: Any) -> Tensor:
    """Join the ranks' shares of the last axis of ``x``. Without a mesh, there is one share."""
    if mesh is None:
        return x
    from torch.distributed.tensor import DTensor, Shard

    return DTensor.from_local(x, mesh, [Shard(x.dim() - 1)]).full_tensor()


def local(tensor: Any) -> Tensor:
    """Return this rank's shard of a weight, or the whole of one that is not sharded."""
    shard: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return shard


@contextlib.contextmanager
def as_when_called(model: nn.Module) -> Iterator[None]:
    """Give each module the shards that its parallel style hands it during a call."""
    with contextlib.ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            style = _parallel_style(module)
            if style is not None and style.should_use_local_tensors(module):
                table: dict[str, Any] = module._parameters
                stack.callback(table.update, dict(table))
                table.update({name: local(weight) for name, weight in table.items()})
        yield


def _is_class_forward(module: Any, method: Any) -> bool:
    is_bound = isinstance(method, MethodType) and method.__self__ is module
    return is_bound and method.__func__ is type(module).forward


def _placement(module: Any) -> Any:
    """Return Accelerate's hook if it is the module's wrapper, and all it does is move tensors."""
    function = getattr(module.__dict__["forward"], "func", None)
    hook = module.__dict__.get("_hf_hook")
    is_theirs = getattr(function, "__module__", None) == type(hook).__module__ == _ACCELERATE
    is_plain = is_theirs and type(hook).__name__ == "AlignDevicesHook" and not hook.offload
    return hook if is_plain else None


def _cells(module: nn.Module) -> dict[str, CellType]:
    """Return the variables that transformers' parallel wrapper has closed over."""
    forward = module.__dict__.get("forward")
    if not (inspect.isfunction(forward) and forward.__globals__["__name__"].startswith(_PARALLEL)):
        return {}
    return dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))


def _parallel_style(module: nn.Module) -> Any:
    """Return the style that wrapped the module, if it is one of transformers' own."""
    cell = _cells(module).get("self")
    return cell.cell_contents if cell is not None and _is_parallel(cell.cell_contents) else None


def _kept_by_parallel_style(module: nn.Module) -> list[tuple[Any, str]]:
    """Find the module's methods in its wrapper, and in the expert dispatchers which that holds."""
    if _parallel_style(module) is None:
        return []
    places: list[tuple[Any, str]] = [(cell, "cell_contents") for cell in _cells(module).values()]
    for place in places:
        if _is_parallel(value := getattr(*place)):
            places += [(value, name) for name in vars(value)]
    return [place for place in places if getattr(getattr(*place), "__self__", None) is module]


def _is_parallel(value: object) -> bool:
    return type(value).__module__.startswith(_PARALLEL)
