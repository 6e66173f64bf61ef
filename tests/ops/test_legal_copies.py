"""No kernel has the illegal asynchronous copy that ptxas can make of ``stream_async``.

If a copy has a cache hint, and its destination is a sum with a value that is equal across the warp,
ptxas folds that sum into ``LDGSTS [R+UR0], desc[UR1]``. A descriptor is a pair of registers, and so
cannot start at an odd one. The build succeeds, and the kernel stops with an illegal instruction.
"""

import re

import pytest

from support.machine_code import TARGETS, assemble, library_code

# Only the last copy has both a hint and such a sum.
CONTROL = """
.version 8.0
.target sm_80
.address_size 64
.extern .shared .align 128 .b8 memory[];
.visible .entry control(.param .u64 data, .param .u32 slot) {
  .reg .b64 p, policy;
  .reg .b32 own, other, common, base;
  .reg .pred skip;
  ld.param.u64 p, [data];
  ld.param.u32 common, [slot];
  mov.u32 base, memory;
  mad.lo.u32 common, common, 2048, base;
  mov.u32 own, %tid.x;
  mad.wide.u32 p, own, 16, p;
  setp.gt.u32 skip, own, 20;
  createpolicy.fractional.L2::evict_first.b64 policy;
  shl.b32 own, own, 4;
  xor.b32 own, own, 64;
  xor.b32 other, own, 32;
  add.u32 other, other, common;
  cp.async.cg.shared.global [other], [p], 16, skip;
  cp.async.cg.shared.global.L2::cache_hint [own], [p + 512], 16, skip, policy;
  add.u32 own, own, common;
  cp.async.cg.shared.global.L2::cache_hint [own + 1024], [p + 1024], 16, skip, policy;
  cp.async.wait_all;
}
"""


def count_copies(code):
    """Return how many instructions are LDGSTS, and how many add a uniform register to the place."""
    low, _ = code
    return int(((low & 0x1FF) == 0x1AE).sum()), int(((low & 0xFFF) == 0xDAE).sum())


@pytest.mark.parametrize("target", TARGETS)
def test_the_decoding_agrees_with_the_disassembler(target, tmp_path):
    code, listing = assemble(CONTROL, target, tmp_path)
    copies = re.findall(r"\bLDGSTS\b.*", listing)
    odd = sum(bool(re.search(r"desc\[UR\d*[13579]\]", copy)) for copy in copies)
    assert count_copies(code) == (len(copies), odd) == (3, 0 if target.startswith("sm_8") else 1)


def test_no_kernel_has_an_illegal_copy(tmp_path):
    counts = {name: count_copies(code) for name, code in library_code(tmp_path).items()}
    assert any(copies for copies, _ in counts.values())
    assert {name: illegal for name, (_, illegal) in counts.items() if illegal} == {}
