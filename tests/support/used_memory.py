"""Shows what a result keeps of the memory in which it was allocated."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode


def storage_bytes(tensor):
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


class UsedMemory(TorchDispatchMode):
    """Makes uninitialised memory hold one byte throughout."""

    def __init__(self, byte):
        super().__init__()
        self.byte = byte

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if "empty" in op.__name__:
            storage_bytes(result).fill_(self.byte)
        return result
