"""No kernel calls into the driver, which would reserve a stack for every thread of the GPU.

For sm_120, ptxas makes such a call of a bulk copy whose destination is in ``shared::cluster``.
"""

import pytest

from support.machine_code import assemble, library_cubins

DRIVER_CALL = b"__cuda_syscall"
CONTROL = """
.version 8.7
.target sm_90
.address_size 64
.extern .shared .align 128 .b8 memory[];
.visible .entry control(.param .u64 data, .param .u32 place) {{
  .reg .b64 p;
  .reg .b32 to;
  ld.param.u64 p, [data];
  ld.param.u32 to, [place];
  cp.async.bulk.shared::{space}.global.mbarrier::complete_tx::bytes [to], [p], 64, [to + 64];
}}
"""


@pytest.mark.parametrize(("space", "calls"), [("cluster", True), ("cta", False)])
def test_a_call_shows_in_the_machine_code(space, calls, tmp_path):
    assemble(CONTROL.format(space=space), "sm_120", tmp_path)
    assert (DRIVER_CALL in (tmp_path / "control.cubin").read_bytes()) == calls


def test_no_kernel_calls_the_driver(tmp_path):
    cubins = library_cubins(tmp_path)
    assert cubins
    assert [cubin.name for cubin in cubins if DRIVER_CALL in cubin.read_bytes()] == []
