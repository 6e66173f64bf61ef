"""The process's switches, and what kernels report to it."""

import ctypes
import operator
from typing import NamedTuple

import torch

from onepass._native import CUDA_BACKEND, Device, c_api, check


def set_dependent_launch(enabled: bool) -> None:
    """Turn programmatic dependent launch on or off, for the whole process.

    While it is on, a CUDA call may start before the stream's previous kernel has ended. It waits
    for that kernel before it touches any tensor, except that a matrix product, also that of
    :func:`hyper_connection`, starts to load its weights and their scales. So the kernel just before
    it must not write them, nor any earlier one that may still be running. A CUDA graph keeps the
    setting of its capture.
    """
    c_api.onepass_set_dependent_launch(ctypes.c_bool(enabled))


def dependent_launch() -> bool:
    """Return whether dependent launch is on. ``ONEPASS_DEPENDENT_LAUNCH=1`` starts it on."""
    return bool(c_api.onepass_dependent_launch())


class GpuLimits(NamedTuple):
    """The arguments of :func:`set_gpu_limits`. None is no limit."""

    multiprocessors: int | None
    cluster_size: int | None


def set_gpu_limits(multiprocessors: int | None = None, cluster_size: int | None = None) -> None:
    """Cap what CUDA calls count on, for the whole process. Each call sets both limits.

    Use it when other streams hold a part of the GPU, as an engine's communication does. A green
    context's stream needs no limits. They change the order of sums, and so the last bits of a
    result. A CUDA graph keeps those of its capture.

    Args:
        multiprocessors: How many to size persistent grids and splits for. This does not confine a
            call's blocks.
        cluster_size: The most thread blocks in a cluster, rounded down to a power of two. A cluster
            starts only when that many multiprocessors of one group are free, so a large one can
            wait for the other stream to end. A call that needs more takes the least that it can.
    """
    status = c_api.onepass_set_gpu_limits(
        _c_limit("multiprocessors", multiprocessors), _c_limit("cluster_size", cluster_size)
    )
    check(status)


def _c_limit(name: str, limit: int | None) -> ctypes.c_int32:
    # ctypes would wrap a larger number around, and to the C API 0 means no limit.
    if limit is not None and not 1 <= operator.index(limit) < 2**31:
        raise ValueError(f"set_gpu_limits: {name}: expected None or 1 to 2^31 - 1, got {limit}")
    return ctypes.c_int32(limit or 0)


def gpu_limits() -> GpuLimits:
    """Return the present limits, which ``set_gpu_limits(*limits)`` restores."""
    multiprocessors, cluster_size = ctypes.c_int32(), ctypes.c_int32()
    c_api.onepass_gpu_limits(ctypes.byref(multiprocessors), ctypes.byref(cluster_size))
    return GpuLimits(multiprocessors.value or None, cluster_size.value or None)


def check_bad_values(device: torch.device | str | int | None = None) -> None:
    """Raise ValueError if a kernel has met a bad length, slot or index that is not yet reported.

    Every operation on a GPU makes this check first, so it is needed only after the last one, or
    after replaying a graph. It does not wait: synchronise first to cover all work. A call on the
    CPU refuses a bad value itself, and leaves nothing to find.

    Args:
        device: The current CUDA device by default.
    """
    device = torch.device("cuda" if device is None else device)
    if device.type != "cuda" or not torch.cuda.is_initialized():
        return
    index = torch.cuda.current_device() if device.index is None else device.index
    check(c_api.onepass_check_bad_values(Device(CUDA_BACKEND, index)))
