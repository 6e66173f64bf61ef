"""Loads the compiled library and registers its operations as ``torch.ops.onepass``."""

import ctypes
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

CUDA_BACKEND = 1
_REFUSAL = re.compile(r"\w+: [^:]+: expected ")
_NO_WORKSPACE = re.compile(r"onepass: could not allocate a workspace of (\d+) bytes on (\S+)")


class Device(ctypes.Structure):
    """The C API's ``onepass_device``."""

    _fields_ = (("backend", ctypes.c_int32), ("index", ctypes.c_int32))


def _library_folder() -> Path:
    # An editable install spreads the package over two folders.
    folders = [Path(folder, "lib") for folder in sys.modules["onepass"].__path__]
    for folder in folders:
        if (folder / "libonepass_torch.so").exists():
            return folder
    searched = ", ".join(map(str, folders))
    raise ImportError(f"onepass is not built: no library in {searched}. Run `make build`.")


_folder = _library_folder()
torch.ops.load_library(str(_folder / "libonepass_torch.so"))
c_api = ctypes.CDLL(str(_folder / "libonepass.so"))
for _function in (c_api.onepass_version, c_api.onepass_source_hash, c_api.onepass_last_error):
    _function.restype = ctypes.c_char_p
c_api.onepass_dependent_launch.restype = ctypes.c_bool

__version__: str = c_api.onepass_version().decode()


def call_kernel(kernel: Callable[..., None], arguments: Sequence[object]) -> None:
    """Call an operator of the binding, and give its errors the types that torch's ABI loses."""
    try:
        kernel(*arguments)
    except RuntimeError as error:
        message = str(error)
        if _REFUSAL.match(message):
            raise ValueError(message) from None
        if request := _NO_WORKSPACE.match(message):
            # Asking again raises the allocator's own error, which knows the cause.
            torch.empty(int(request[1]), dtype=torch.uint8, device=request[2])
        if request or message.endswith("out of memory"):
            raise torch.OutOfMemoryError(message) from None
        raise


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
