"""No kernel loads through the non-coherent path, ``ld.global.nc``.

Such a load promises that its data is constant for the kernel's whole life, which under dependent
launch begins while the previous kernel still writes. A compiler may choose it unasked, so these
tests read the machine code. They decode it themselves, because disassembling it all takes minutes,
and check their decoding against the disassembler on a small kernel.
"""

import re

import pytest

from support.machine_code import TARGETS, assemble, library_code

CONTROL = """
.version 8.0
.target sm_80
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


def count_loads(code):
    """Return how many of the 128-bit instructions are LDG, and how many LDG.CONSTANT."""
    low, high = code
    is_load = (low & 0x1FF) == 0x181
    is_constant = (high >> 13 & 0xF) == 4
    return int(is_load.sum()), int((is_load & is_constant).sum())


@pytest.mark.parametrize("target", TARGETS)
def test_the_decoding_agrees_with_the_disassembler(target, tmp_path):
    code, listing = assemble(CONTROL, target, tmp_path)
    loads = re.findall(r"\bLDG\.\S+", listing)
    assert count_loads(code) == (len(loads), sum("CONSTANT" in load for load in loads)) == (6, 3)


def test_no_kernel_has_a_non_coherent_load(tmp_path):
    counts = {name: count_loads(code) for name, code in library_code(tmp_path).items()}
    assert any(loads for loads, _ in counts.values())
    assert {name: constant for name, (_, constant) in counts.items() if constant} == {}
