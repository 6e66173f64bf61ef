"""The step that the engine is running or capturing."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def step_metadata() -> dict[str, Any] | None:
    """Return each layer's metadata for the present batch. A dummy run may have none."""
    from vllm.forward_context import get_forward_context

    metadata = get_forward_context().attn_metadata
    return metadata if isinstance(metadata, dict) else None


def between_graphs(function: Callable[..., None], *tensors: Tensor) -> None:
    """Call a function that works in place, and do so again for each batch of a breakable graph.

    Such a graph serves any batch of its size, so it must leave out whatever reads the metadata.
    Only a full graph captures the function's kernels.
    """
    from vllm.compilation.breakable_cudagraph import eager_break_during_capture

    eager_break_during_capture(function)(*tensors)
