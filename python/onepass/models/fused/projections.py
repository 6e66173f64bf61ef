"""Runs linear layers: those that share an input together, and a decode step's on ``linear``.

Merging moves 16-bit weights end to end in one buffer, of which each parameter is then a view. That
is the only record of it, so whatever moves, replaces or wraps a weight just ends the merge. FP8
weights stay where they are, since ``linear`` takes several of them at any number of tokens.

``linear`` may read its weights while the previous kernel still runs, so it is given only parameters
and views of them. One that would need a cast or a copy stays with torch.
"""

import math
from collections.abc import Iterable, MutableMapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from onepass.fp8 import Quantized
from onepass.models.children import is_plain_linear
from onepass.models.quantized.block_scaled import block_scaled_operands, packed
from onepass.models.wrappers import is_sharded
from onepass.projection import linear

FEW_TOKENS = 8
"""The most tokens in a call whose products run on our ops."""

DENSE_TYPES = (nn.Parameter, Tensor)
"""The types of a tensor whose memory holds its values. A quantised or sharded one has another."""

_TUNED_DEVICES = ("cuda",)  # The CPU backend is a plain definition, which torch's product beats.
_ACTIVATION_TYPES = (torch.bfloat16, torch.float16)
_WEIGHTS_PER_CALL = 4
_ALIGNMENT = 16
_WIDTH_MULTIPLE = 8  # Keeps each layer's part of a row at a multiple of 16 bytes.
_MAX_MEMORY_GROWTH = 0.04

_Product = tuple[Tensor | Quantized, Tensor | None]
"""A layer's weight and bias, as ``linear`` takes them."""

_Operands = tuple[list[Tensor], list[Tensor | None]]
"""The weight and the bias of each of some layers."""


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
                _concatenate(group)


def separate(layers: Iterable[nn.Module]) -> None:
    """Undo :func:`merge`."""
    for layer in layers:
        for parameter in filter(_is_part_of_a_buffer, layer.parameters()):
            reallocate(parameter)


def reallocate(parameter: Tensor) -> None:
    """Move a parameter's values to memory of their own."""
    with torch.inference_mode(parameter.is_inference()):
        parameter.data = parameter.data.clone()


def align(module: nn.Module) -> None:
    """Move the module's own weights that a memory-mapped checkpoint has left at odd addresses."""
    for weight in module._parameters.values():
        if weight is not None and not is_sharded(weight) and weight.data_ptr() % _ALIGNMENT:
            reallocate(weight)


def has_few_tokens(x: Tensor, *, heads: int = 1) -> bool:
    """Return whether products of ``x`` belong on our ops, given weights that those can read."""
    if _is_traced() or type(x) is not Tensor or (device := x.device.type) not in _TUNED_DEVICES:
        return False
    # Autocast chooses the type of torch's product, and would not choose that of ours.
    if torch.is_autocast_enabled(device) or not 1 < x.dim() <= 3:
        return False
    return 0 < x.numel() <= FEW_TOKENS * heads * x.shape[-1] and has_readable_rows(x)


def has_readable_rows(tensor: Tensor) -> bool:
    """Return whether these rows are in 16 bits, and as wide and as aligned as ``linear`` needs."""
    is_fit = tensor.dtype in _ACTIVATION_TYPES and tensor.shape[-1] % _WIDTH_MULTIPLE == 0
    return is_fit and _has_aligned_rows(tensor)


def can_multiply(x: Tensor, weight: Tensor) -> bool:
    """Return whether our ops can read this weight as it lies, for a product of ``x``."""
    return type(weight) in DENSE_TYPES and weight.dtype == x.dtype and _has_aligned_rows(weight)


def can_broadcast(x: Tensor, vector: Tensor) -> bool:
    """Return whether our ops can read this bias or norm's weight as it lies, beside ``x``."""
    is_plain = type(vector) in DENSE_TYPES and vector.dim() == 1
    return is_plain and vector.dtype in (x.dtype, torch.float32) and _has_aligned_rows(vector)


def project(layers: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
    """Return each layer's result, from as few products as the layers and ``x`` allow."""
    if (results := project_few(layers, x)) is not None:
        return results
    is_open = len(layers) > 1 and not _is_traced()
    if is_open and (operands := _operands(layers)) and (merged := _merged(*operands)):
        return _split(F.linear(x, *merged), operands[0])
    products = [quantized_product(layer, x) for layer in layers]
    shared = [product for product in products if product is not None]
    results = _multiply_all(packed(x), shared) if shared else []
    return [
        results.pop(0) if product else layer(x)
        for layer, product in zip(layers, products, strict=True)
    ]


def project_one(layer: Any, x: Tensor) -> Tensor:
    """Return one layer's result, in less host time than :func:`project` would take."""
    if has_few_tokens(x) and (product := _plain_product(layer, x)):
        return linear(x, product[0], bias=product[1])[0]
    result: Tensor = layer(x)
    return result


def project_few(layers: Sequence[Any], x: Tensor, **norm: Any) -> Sequence[Tensor] | None:
    """Return each layer's result from ``linear``, with its options for a norm, or else None."""
    if not has_few_tokens(x):
        return None
    # Merged layers count as one weight, so any number of them take one launch and one allocation.
    if (operands := _operands(layers)) and (merged := _merged(*operands)):
        if not _can_project(x, *merged):
            return None
        return _split(linear(x, merged[0], bias=merged[1], **norm)[0], operands[0])
    found = (_plain_product(layer, x) or quantized_product(layer, x) for layer in layers)
    products = [product for product in found if product is not None]
    return _multiply_all(x, products, **norm) if len(products) == len(layers) else None


def quantized_product(layer: Any, x: Tensor) -> tuple[Quantized, Tensor | None] | None:
    """Return an FP8 layer's weight and bias, if an op can make its product of ``x`` from them."""
    if (product := block_scaled_operands(layer)) is None or x.dtype not in _ACTIVATION_TYPES:
        return None
    return product if product[1] is None or product[1].dtype in (x.dtype, torch.float32) else None


def is_unobserved(layer: Any) -> bool:
    """Return whether a call of it is one product, in 16 bits or FP8, which nothing else sees."""
    return is_plain_linear(layer) or block_scaled_operands(layer) is not None


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """Return the product of ``x`` and a weight that is no layer's."""
    is_ours = has_few_tokens(x) and can_multiply(x, weight)
    return linear(x, weight)[0] if is_ours else F.linear(x, weight)


def multiply_heads(x: Tensor, weights: Tensor) -> Tensor:
    """Multiply each head of ``x`` ``[T, H, K]`` by its weight of ``[H, N, K]``."""
    if has_few_tokens(x, heads=x.shape[1]) and can_multiply(x, weights):
        return linear(x, weights)[0]
    return batched_product(x, weights)


def batched_product(x: Tensor, weights: Tensor) -> Tensor:
    """Return :func:`multiply_heads` from torch's product."""
    if _is_traced():  # Neither the compiler nor autograd can take a strided `out=`.
        return torch.bmm(x.transpose(0, 1), weights.mT).transpose(0, 1).contiguous()
    out = x.new_empty((*x.shape[:2], weights.shape[1]))
    torch.bmm(x.transpose(0, 1), weights.mT, out=out.transpose(0, 1))
    return out


def export_apart(state: MutableMapping[str, Tensor], layer_names: Iterable[str]) -> None:
    """Make merged entries of a state dict look like separate tensors, without copying them.

    ``save_pretrained`` would otherwise clone all that share a buffer before it writes any.
    """
    for key in (f"{name}.{kind}" for name in layer_names for kind in ("weight", "bias")):
        if type(state.get(key)) is Tensor and _is_part_of_a_buffer(state[key]):
            state[key] = torch.from_dlpack(state[key])  # type: ignore[attr-defined]


def _concatenate(group: Sequence[Tensor]) -> None:
    """Make the parameters views of one new buffer, within a bounded peak of a GPU's memory."""
    device, size = group[0].device, sum(parameter.nbytes for parameter in group)
    if device.type == "cuda":
        if size > _MAX_MEMORY_GROWTH * torch.cuda.memory_allocated(device):
            for parameter in group:  # They wait on the host, and so leave room for the buffer.
                parameter.data = parameter.data.cpu()
        # The allocator would keep what earlier merges have freed, which is too small to reuse.
        torch.cuda.empty_cache()
    buffer = torch.cat([parameter.data for parameter in group]).to(device)
    for parameter, view in zip(group, buffer.split([*map(len, group)]), strict=True):
        parameter.data = view


def _is_traced() -> bool:
    """The compiler cannot trace addresses, and autograd must see which weights need a gradient."""
    return torch.compiler.is_compiling() or torch.is_grad_enabled()


def _has_aligned_rows(tensor: Tensor) -> bool:
    """Strides count as those of a 16-bit type, which is enough for a wider one."""
    if tensor.layout is not torch.strided:
        return False
    *leading, last = tensor.stride()
    if last != 1 or tensor.data_ptr() % _ALIGNMENT:
        return False
    return math.gcd(*leading) % _WIDTH_MULTIPLE == 0


def _can_project(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return can_multiply(x, weight) and (bias is None or can_broadcast(x, bias))


def _plain_product(layer: Any, x: Tensor) -> _Product | None:
    if not is_plain_linear(layer):
        return None
    weight, bias = layer._parameters["weight"], layer._parameters["bias"]
    return (weight, bias) if _can_project(x, weight, bias) else None


def _multiply_all(x: Tensor, products: Sequence[_Product], **norm: Any) -> list[Tensor]:
    results: list[Tensor] = []
    for first in range(0, len(products), _WEIGHTS_PER_CALL):
        weights, biases = zip(*products[first : first + _WEIGHTS_PER_CALL], strict=True)
        results += linear(x, *weights, bias=list(biases), **norm)
    return results


def _operands(layers: Sequence[Any]) -> _Operands | None:
    """Return the layers' parameters, if those can stand in for calls of them."""
    if not all(map(is_plain_linear, layers)):
        return None
    # Reading them as attributes would take longer than the checks do.
    tables = [layer._parameters for layer in layers]
    return [table["weight"] for table in tables], [table["bias"] for table in tables]


def _merged(
    weights: Sequence[Tensor], biases: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor | None] | None:
    """Return one weight and bias for several layers, if they are still merged."""
    if len(weights) < 2 or (weight := _joined(weights)) is None:
        return None
    if not (present := [bias for bias in biases if bias is not None]):
        return weight, None
    bias = _joined(present) if len(present) == len(weights) else None
    return None if bias is None else (weight, bias)


def _split(product: Tensor, weights: Sequence[Tensor]) -> Sequence[Tensor]:
    return product.split_with_sizes([weight.shape[0] for weight in weights], -1)


def _is_part_of_a_buffer(tensor: Tensor) -> bool:
    is_dense = type(tensor) in DENSE_TYPES and not tensor.is_meta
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
