"""Runs several linear layers that share an input as one matrix product.

Merging moves their weights end to end in one buffer, of which each parameter is then a view. That
is the only record of it, so whatever moves, replaces or wraps a weight just ends the merge.
"""

from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onepass.models.children import is_plain_linear

_WIDTH_MULTIPLE = 8  # Keeps each layer's part of a row at a multiple of 16 bytes.


def merge(layers: Sequence[Any]) -> None:
    """Lay the weights end to end, and the biases, if one product can then serve all the layers."""
    if len(layers) < 2 or not all(map(is_plain_linear, layers)):
        return
    weights = [layer.weight for layer in layers]
    biases = [layer.bias for layer in layers if layer.bias is not None]
    alike = len({(weight.dtype, weight.device, weight.shape[1]) for weight in weights}) == 1
    aligned = all(len(weight) % _WIDTH_MULTIPLE == 0 for weight in weights)
    if not (alike and aligned and len(biases) in (0, len(layers))):
        return
    for group in (weights, biases):
        if group and _joined(group) is None:
            with torch.inference_mode(group[0].is_inference()):
                buffer = torch.cat([parameter.data for parameter in group])
                for parameter, view in zip(group, buffer.split([*map(len, group)]), strict=True):
                    parameter.data = view


def separate(layers: Iterable[nn.Module]) -> None:
    """Undo :func:`merge`."""
    for layer in layers:
        for parameter in filter(_is_part_of_a_buffer, layer.parameters()):
            reallocate(parameter)


def reallocate(parameter: Tensor) -> None:
    """Move a parameter's values to memory of their own."""
    with torch.inference_mode(parameter.is_inference()):
        parameter.data = parameter.data.clone()


def project(layers: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
    """Return each layer's result: slices of one product, if they are still merged."""
    # The compiler cannot trace addresses, and autograd must see which weights need a gradient.
    opaque = torch.compiler.is_compiling() or torch.is_grad_enabled()
    if not opaque and all(map(is_plain_linear, layers)):
        # Reading them as attributes would take longer than the rest of this function.
        weights = [layer._parameters["weight"] for layer in layers]
        biases = [bias for layer in layers if (bias := layer._parameters["bias"]) is not None]
        weight = _joined(weights)
        bias = _joined(biases) if len(biases) == len(layers) else None
        if weight is not None and (bias is not None or not biases):
            return F.linear(x, weight, bias).split_with_sizes([w.shape[0] for w in weights], -1)
    return [layer(x) for layer in layers]


def export_apart(state: MutableMapping[str, Tensor], layer_names: Iterable[str]) -> None:
    """Make merged entries of a state dict look like separate tensors, without copying them.

    ``save_pretrained`` would otherwise clone all that share a buffer before it writes any.
    """
    for key in (f"{name}.{kind}" for name in layer_names for kind in ("weight", "bias")):
        if type(state.get(key)) is Tensor and _is_part_of_a_buffer(state[key]):
            state[key] = torch.from_dlpack(state[key])  # type: ignore[attr-defined]


def _is_part_of_a_buffer(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta
    return is_dense and tensor.untyped_storage().nbytes() > tensor.nbytes


def _joined(tensors: Sequence[Tensor]) -> Tensor | None:
    """View the tensors as their concatenation, if that is how they lie in one buffer."""
    first = tensors[0]
    end, rows = first.data_ptr(), 0
    for tensor in tensors:
        if tensor.data_ptr() != end or tensor.dtype != first.dtype or not tensor.is_contiguous():
            return None
        end += tensor.nbytes
        rows += tensor.shape[0]
    storage = first.untyped_storage()
    if end > storage.data_ptr() + storage.nbytes():  # Separate allocations can be neighbours too.
        return None
    return first.as_strided((rows, *first.shape[1:]), first.stride())
