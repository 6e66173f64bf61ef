"""The process's switches, and what kernels report to it."""

import ctypes

import torch

from onepass._native import CUDA_BACKEND, Device, c_api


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
    if c_api.onepass_check_bad_values(Device(CUDA_BACKEND, index)) != 0:
        raise ValueError(c_api.onepass_last_error().decode())
