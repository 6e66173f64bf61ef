"""Runs a copy of a call on either backend, and brings its results back to the CPU.

All of its memory travels as one buffer. That keeps strides, aliases and guards as they are, and
spares the workers that share a GPU all but two copies and the operation itself.
"""

import torch

from support.compare import bits

_ALIGNMENT = 256


def _packed(call):
    """Return a copy of a call's storages with poison between them, and where each starts."""
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in call.tensors.values()}
    poison = torch.full((2 * _ALIGNMENT,), 0xFF, dtype=torch.uint8)
    parts, starts, size = [poison], {}, len(poison)
    for address, storage in storages.items():
        gap = poison[storage.nbytes() % _ALIGNMENT :]
        parts += [poison.new_empty(0).set_(storage), gap]
        starts[address] = size
        size += storage.nbytes() + len(gap)
    return torch.cat(parts), starts


def run_on(device, call, fault=None):
    """Return a copy of a call that has run, having required that it wrote only what it may.

    ``fault`` is applied to the copy just after it has run, to test the comparisons.
    """
    memory, starts = _packed(call)

    def placed(memory):
        def view(tensor):
            start = starts[tensor.untyped_storage().data_ptr()] // tensor.element_size()
            layout = (tensor.shape, tensor.stride(), start + tensor.storage_offset())
            return memory.view(tensor.dtype).as_strided(*layout)

        return call.map(view)

    after = memory.to(device, copy=True)
    ran = placed(after).run()
    if fault:
        fault(ran)
    after = after.cpu()

    result, allowed = placed(after), placed(memory)
    for name in call.tensors.keys() & {*call.outputs, *call.updates}:
        bits(allowed[name]).copy_(bits(result[name]))
    if not torch.equal(after.view(torch.int64), memory.view(torch.int64)):
        byte = int((after != memory).nonzero()[0])
        offsets = {n: byte - (t.data_ptr() - after.data_ptr()) for n, t in result.tensors.items()}
        offset, name = min(((o, n) for n, o in offsets.items() if o >= 0), default=(byte, "all"))
        raise AssertionError(f"a stray write, {offset} bytes from the start of {name}")
    return result


def on_cpu(call):
    return run_on("cpu", call)
