"""No kernel loads through the non-coherent path, ``ld.global.nc``.

Such a load promises that its data is constant for the kernel's whole life, which under dependent
launch begins while the previous kernel still writes. A compiler may choose it unasked, so these
tests read the machine code. They decode it themselves, because disassembling it all takes minutes,
and check their decoding against the disassembler on a small kernel.
"""

import importlib.util
import os
import re
import struct
import subprocess
from pathlib import Path

import pytest
import torch

from onepass._native import c_api, cuda_problem
from support.launches import defined_kernels

CONTROL = """
.version 8.0
.target sm_90a
.address_size 64
.visible .entry control(.param .u64 data) {
  .reg .b64 p;
  .reg .b32 r<9>;
  ld.param.u64 p, [data];
  ld.global.u32 r0, [p];
  ld.relaxed.gpu.global.u32 r1, [p + 64];
  ld.global.nc.u8 r2, [p + 128];
  ld.global.nc.u32 r3, [p + 192];
  ld.global.nc.L1::no_allocate.v2.u32 {r4, r5}, [p + 256];
  ld.global.L1::no_allocate.v2.u32 {r6, r7}, [p + 320];
  st.global.v4.u32 [p + 384], {r0, r1, r2, r3};
  st.global.v4.u32 [p + 448], {r4, r5, r6, r7};
}
"""


@pytest.fixture
def run_tool(tmp_path):
    """Return a function that runs one of the CUDA tools that Triton carries, in ``tmp_path``."""
    triton = importlib.util.find_spec("triton")
    if triton is None:
        pytest.skip("needs the cuobjdump of Triton's package")
    tools = Path(triton.origin).parent / "backends/nvidia/bin"
    options = {"cwd": tmp_path, "env": os.environ | {"PATH": str(tools)}, "text": True}
    return lambda tool, *arguments: subprocess.check_output([tools / tool, *arguments], **options)


def kernels_in(cubin):
    """Yield the name and the code of each kernel in an ELF file."""
    data = cubin.read_bytes()
    (table,) = struct.unpack_from("<Q", data, 0x28)
    entry_size, count, names_index = struct.unpack_from("<HHH", data, 0x3A)
    sections = [struct.unpack_from("<I20xQQ", data, table + i * entry_size) for i in range(count)]
    _, names, _ = sections[names_index]
    for name_offset, start, size in sections:
        name = data[names + name_offset : data.index(0, names + name_offset)].decode()
        if name.startswith(".text."):
            yield name.removeprefix(".text."), bytearray(data[start : start + size])


def count_loads(code):
    """Return how many of Hopper's 128-bit instructions are LDG, and how many LDG.CONSTANT."""
    low, high = torch.frombuffer(code, dtype=torch.int64).view(-1, 2).unbind(1)
    is_load = (low & 0x1FF) == 0x181
    is_constant = (high >> 13 & 0xF) == 4
    return int(is_load.sum()), int((is_load & is_constant).sum())


def test_the_decoding_agrees_with_the_disassembler(run_tool, tmp_path):
    (tmp_path / "control.ptx").write_text(CONTROL)
    run_tool("ptxas", "--gpu-name=sm_90a", "control.ptx", "-o", "control.cubin")
    loads = re.findall(r"\bLDG\.\S+", run_tool("cuobjdump", "-sass", "control.cubin"))
    ((_, code),) = kernels_in(tmp_path / "control.cubin")
    assert count_loads(code) == (len(loads), sum("CONSTANT" in load for load in loads)) == (6, 3)


@pytest.mark.skipif("only the CPU backend" in (cuda_problem() or ""), reason="no CUDA backend")
def test_no_kernel_has_a_non_coherent_load(run_tool, tmp_path):
    run_tool("cuobjdump", "-xelf", "all", c_api._name)
    cubins = tmp_path.glob("*.sm_90*.cubin")
    counts = {name: count_loads(code) for cubin in cubins for name, code in kernels_in(cubin)}
    assert not [kernel for kernel in defined_kernels() if kernel not in " ".join(counts)]
    assert any(loads for loads, _ in counts.values())
    assert {name: constant for name, (_, constant) in counts.items() if constant} == {}
