"""Tensors that expose stray reads and writes.

Poison is NaN in a floating-point type and a huge value in an integer type.
"""

import torch

from support.compare import assert_same_bits, bits

BF16, FP16 = torch.bfloat16, torch.float16
INT32_MAX = 2**31 - 1
_GUARD_ELEMENTS = 256


def ints(values, dtype=torch.int32):
    return torch.as_tensor(values, dtype=dtype)


def coarse(*shape):
    """Return normal values of 7 bits. float32 adds 1024 of their products exactly."""
    return (16 * torch.randn(shape)).round().clamp(-64, 64) / 16


def poison_(tensor):
    """Fill a tensor with poison."""
    integers = bits(tensor)
    integers.fill_(-1 if tensor.is_floating_point() else torch.iinfo(integers.dtype).max)
    return tensor


def _span(shape, strides):
    """Return the number of elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))


def guarded(tensor, strides=None, offset=0, guard=_GUARD_ELEMENTS):
    """Copy a tensor into the middle of a poisoned buffer, by default keeping its strides."""
    strides = strides or tensor.stride()
    start = guard + offset
    buffer = poison_(tensor.new_empty(start + _span(tensor.shape, strides) + guard))
    return buffer.as_strided(tensor.shape, strides, start).copy_(tensor)


def poisoned(*shape, dtype):
    """Return a guarded tensor that is itself poison, for use as an output."""
    return guarded(poison_(torch.empty(shape, dtype=dtype)))


def pitched(tensor, gap, offset=0):
    """Return a guarded copy with ``gap`` elements of poison after each row."""
    *leading, width = tensor.shape
    return guarded(tensor, torch.empty(*leading, width + gap, device="meta").stride(), offset)


def spread(tensor, axis, stride):
    """Copy a tensor with a huge stride on one axis. The gaps are never touched, so cost little."""
    strides = list(tensor.stride())
    strides[axis] = stride
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def moved(tensor, device):
    """Copy a tensor with its strides, and with no guards, by a transfer that runs no kernel."""
    span = tensor.as_strided((_span(tensor.shape, tensor.stride()),), (1,))
    return span.to(device, copy=True).as_strided(tensor.shape, tensor.stride())


def assert_guards_intact(tensor, name="result"):
    """Require that all of a guarded tensor's buffer but its own elements is still poison."""
    buffer = tensor.new_empty(0).set_(tensor.untyped_storage()).clone()
    poison_(buffer.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()))
    assert_same_bits(buffer, poison_(torch.empty_like(buffer)), f"the guards of {name}")
