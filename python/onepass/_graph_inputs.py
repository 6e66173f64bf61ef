"""Keeps the compiler from merging a written input with others that share its storage.

Unless it can tell that they are disjoint, as it cannot for ``kv[:, 0]`` and ``kv[:, 1]``, the
compiler passes their whole storage in their place, and fixes their offsets in the code. Nothing
guards those, so a call on the next layer of a pool would write to the first layer again.
"""

from collections import defaultdict
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch._prims_common import clone_preserve_strides
from torch._subclasses.fake_tensor import UnsupportedMutationAliasingException

_Group = list[tuple[Tensor, Tensor]]
"""The real and the fake form of each input that lies in one storage."""

_groups_of_trace: WeakKeyDictionary[object, dict[int, _Group]] = WeakKeyDictionary()


def separate_input(op: str, trace: object, written: Tensor) -> None:
    """If this fake tensor is an input that shares its storage, give it one of its own.

    The code is then that for separate tensors, which is right wherever they lie.
    """
    if trace not in _groups_of_trace:
        _groups_of_trace[trace] = _input_groups()
    group = _groups_of_trace[trace].get(written.untyped_storage()._cdata, [])
    own = next((real for real, fake in group if fake is written), None)
    if own is None or len(group) == 1:
        return
    if not all(are_disjoint(own, real) for real, _ in group if real is not own):
        # Without fullgraph, the compiler answers this exception by running the function eagerly.
        raise UnsupportedMutationAliasingException(
            f"{op}: onepass cannot compile a write to an input that overlaps another input; "
            "pass their common base, and slice it inside the compiled function"
        )
    written.data = clone_preserve_strides(written)


def _input_groups() -> dict[int, _Group]:
    """Return the inputs of the graph that is being compiled, by their fake storage."""
    from torch._dynamo.symbolic_convert import tls  # Too slow to import before it is needed.

    groups = defaultdict(list)
    if tracer := getattr(tls, "current_tx", None):
        converter = tracer.output.fake_mode.fake_tensor_converter
        for real in tracer.output.example_inputs():
            is_strided = isinstance(real, Tensor) and real.layout == torch.strided
            if is_strided and (fake := converter._get_memo(real)) is not None:
                groups[fake.untyped_storage()._cdata].append((real, fake))
    return groups


def are_disjoint(first: Tensor, second: Tensor) -> bool:
    """Return True if two views of a storage certainly share no byte.

    That is so if, modulo some period, they lie in separate stretches. A stride is a likely period,
    and one that is longer than the storage compares the stretches as they are.
    """
    if first.numel() == 0 or second.numel() == 0:
        return True
    periods = {step * view.itemsize for view in (first, second) for step in view.stride() if step}
    distance = second.storage_offset() * second.itemsize - first.storage_offset() * first.itemsize
    return any(
        _stretch(first, period) <= distance % period <= period - _stretch(second, period)
        for period in (*periods, first.untyped_storage().nbytes() + 1)
    )


def _stretch(view: Tensor, period: int) -> int:
    """Return a bound on the bytes from a view's first to its last, modulo ``period``."""
    axes = zip(view.shape, view.stride(), strict=True)
    return view.itemsize + sum((size - 1) * (step * view.itemsize % period) for size, step in axes)
