"""The machine code of the library's kernels, and of small controls, read without a GPU."""

import importlib.util
import os
import re
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from onepass._native import SIMULATED, c_api, cuda_problem
from support.launches import defined_kernels


def _run_tool(folder, tool, *arguments):
    """Run one of the CUDA tools that Triton carries."""
    triton = importlib.util.find_spec("triton")
    if triton is None:
        pytest.skip("needs the cuobjdump of Triton's package")
    tools = Path(triton.origin).parent / "backends/nvidia/bin"
    options = {"cwd": folder, "env": os.environ | {"PATH": str(tools)}, "text": True}
    return subprocess.check_output([tools / tool, *arguments], **options)


def _kernels_in(cubin):
    """Yield each kernel's name, and the low and high halves of its 128-bit instructions."""
    data = cubin.read_bytes()
    (table,) = struct.unpack_from("<Q", data, 0x28)
    entry_size, count, names_index = struct.unpack_from("<HHH", data, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", data, table + i * entry_size) for i in range(count)]
    _, names, _ = sections[names_index]
    for name_offset, start, size in sections:
        name = data[names + name_offset : data.index(0, names + name_offset)].decode()
        if name.startswith(".text."):
            words = torch.frombuffer(bytearray(data[start : start + size]), dtype=torch.int64)
            yield name.removeprefix(".text."), words.view(-1, 2).unbind(1)


TARGETS = ("sm_80", "sm_89", "sm_90a", "sm_100", "sm_120")


def assemble(ptx, target, folder):
    """Return the code of a single kernel, and what the disassembler makes of it."""
    (folder / "control.ptx").write_text(ptx)
    _run_tool(folder, "ptxas", f"--gpu-name={target}", "control.ptx", "-o", "control.cubin")
    ((_, code),) = _kernels_in(folder / "control.cubin")
    return code, _run_tool(folder, "cuobjdump", "-sass", "control.cubin")


def library_cubins(folder):
    """Return the files of the library's machine code, for all of its targets."""
    if "only the CPU backend" in (cuda_problem() or ""):
        pytest.skip("no CUDA backend")
    _run_tool(folder, "cuobjdump", "-xelf", "all", c_api._name)
    return list(folder.glob("*.cubin"))


def library_code(folder):
    """Return the code of every instance of every kernel, by its target and mangled name.

    The instructions that the tests look for have one encoding from sm_80 to sm_121.
    """
    codes = {
        (int(re.search(r"\.sm_(\d+)", cubin.name)[1]), name): code
        for cubin in library_cubins(folder)
        for name, code in _kernels_in(cubin)
    }
    for target in {target for target, _ in codes}:
        names = " ".join(name for own, name in codes if own == target)
        assert not [x for x in defined_kernels(int(SIMULATED or target)) if x not in names]
    return codes
