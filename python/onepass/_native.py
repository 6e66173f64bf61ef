"""Loads the compiled library and registers its operations as ``torch.ops.onepass``."""

import ctypes
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

CUDA_BACKEND = 1
HOPPER = 90
"""The compute capability of the GPUs that the kernels were tuned and timed on."""

SIMULATED = os.environ.get("ONEPASS_SIMULATE", "")
"""The compute capability that a Hopper GPU passes for, if any."""


class UnsupportedError(ValueError):
    """The call is valid, but this build or GPU has no kernel for it."""

    __module__ = "onepass"  # Tracebacks then show the public name.

    def __init__(self, message: str) -> None:
        super().__init__(message)


_ERROR_TYPES: dict[int, type[Exception]] = {
    1: ValueError,  # ONEPASS_INVALID_ARGUMENT
    2: UnsupportedError,  # ONEPASS_UNSUPPORTED
    5: ValueError,  # ONEPASS_EARLIER_BAD_VALUE
}


class Device(ctypes.Structure):
    """The C API's ``onepass_device``."""

    _fields_ = (("backend", ctypes.c_int32), ("index", ctypes.c_int32))


def _library_folder() -> Path:
    name, target = "lib", "build"
    if SIMULATED:
        name, target = "lib/simulated", "simulated"
    # An editable install spreads the package over two folders.
    folders = [Path(folder, name) for folder in sys.modules["onepass"].__path__]
    for folder in folders:
        if (folder / "libonepass_torch.so").exists():
            return folder
    searched = ", ".join(map(str, folders))
    raise ImportError(f"onepass is not built: no library in {searched}. Run `make {target}`.")


_folder = _library_folder()
torch.ops.load_library(str(_folder / "libonepass_torch.so"))
c_api = ctypes.CDLL(str(_folder / "libonepass.so"))
for _function in (c_api.onepass_version, c_api.onepass_source_hash, c_api.onepass_last_error):
    _function.restype = ctypes.c_char_p
c_api.onepass_dependent_launch.restype = ctypes.c_bool

__version__: str = c_api.onepass_version().decode()


def _take_failure() -> tuple[int, int, int]:
    """Return the status of this thread's error, which is 0 unless the binding raised it.

    The GPU and the size of a workspace that did not fit follow it, or else zeros.
    """
    with torch._C._DisableTorchDispatch():  # A tracer must not take this for a part of its graph.
        failure: tuple[int, int, int] = torch.ops.onepass.take_failure()
    return failure


def call_kernel(kernel: Callable[..., None], arguments: Sequence[object]) -> None:
    """Call an operator of the binding, and give its errors the types that torch's ABI loses."""
    try:
        kernel(*arguments)
    except RuntimeError as error:
        status, device_index, workspace_bytes = _take_failure()
        if workspace_bytes:
            # Asking again raises the allocator's own error, which knows the cause.
            device = torch.device("cuda", device_index)
            torch.empty(workspace_bytes, dtype=torch.uint8, device=device)
            raise torch.OutOfMemoryError(str(error)) from None
        if status in _ERROR_TYPES:
            raise _ERROR_TYPES[status](str(error)) from None
        raise


def check(status: int) -> None:
    """Raise the C API's last error, unless ``status`` is ONEPASS_OK."""
    if status != 0:
        raise _ERROR_TYPES.get(status, RuntimeError)(c_api.onepass_last_error().decode())


def source_hash() -> str:
    """Return the SHA-256 of the sources that the loaded library was built from."""
    return str(c_api.onepass_source_hash().decode())


def cuda_problem(index: int = 0) -> str | None:
    """Return why onepass cannot run on CUDA device ``index``, or None if it can."""
    if c_api.onepass_check_device(Device(CUDA_BACKEND, index)) != 0:
        return str(c_api.onepass_last_error().decode())
    if not torch.cuda.is_available():
        return f"PyTorch {torch.__version__} cannot use CUDA"
    return None


def compute_capability(index: int = 0) -> int:
    """Return that of a usable GPU, or of the one that it simulates, as 10 * major + minor."""
    capability = ctypes.c_int32()
    check(c_api.onepass_compute_capability(Device(CUDA_BACKEND, index), ctypes.byref(capability)))
    return capability.value
