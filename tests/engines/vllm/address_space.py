"""Stands in for CUDA's virtual memory, on which vLLM's pools rest by default.

As on a GPU, touching a block that the engine has not committed ends the process.
"""

import ctypes
import mmap

import torch

from engines.pretend_gpu import returning
from engines.vllm import stand_ins

_MEMORY = 2**30 + 2**25  # The engine leaves a gibibyte free.
_NO_ACCESS = 0


class _Driver:
    create = ensure_context = free_reserved = map = release = returning(None)
    granularity = returning(mmap.PAGESIZE)
    memory = returning((_MEMORY, _MEMORY))

    def __init__(self):
        self._protect = ctypes.CDLL(None).mprotect
        self._protect.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int

    def reserve(self, size):
        self._memory = torch.frombuffer(mmap.mmap(-1, size), dtype=torch.uint8)
        self.unmap(self._memory.data_ptr(), size)
        return self._memory.data_ptr()

    def set_access(self, address, size, _device):
        assert self._protect(address, size, mmap.PROT_READ | mmap.PROT_WRITE) == 0

    def unmap(self, address, size):
        assert self._protect(address, size, _NO_ACCESS) == 0

    def uint8_tensor(self, address, size, _device):
        return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)


def install():
    driver = _Driver()
    stand_ins.replace(
        {
            "torch.accelerator.get_memory_info": driver.memory,
            "torch.cuda.mem_get_info": driver.memory,
            "torch.cuda.set_per_process_memory_fraction": returning(None),
            "vllm.utils.extensible_tensor._MIN_GRANULARITY": mmap.PAGESIZE,
            "vllm.utils.extensible_tensor.get_vmm_driver": returning(driver),
            "vllm.v1.worker.gpu_worker.vmm_unavailable_reason": returning(None),
        }
    )
