"""With dependent launch on, no kernel touches a tensor before its predecessor has ended.

The predecessor here allows the next launch at once, and only much later puts the call's tensors in
place. A read before the wait then finds poison, and a write is overwritten.
"""

import functools
import math
import os
import subprocess
import sys

import pytest
import torch

import onepass
from onepass import _native
from support.compare import assert_same_bits
from support.graphs import capture
from support.samples import SAMPLES, SMALL, sample, spec_of
from support.tensors import BF16, poison_

ROW_BYTES = 1024
LATE_COPY = """
extern "C" __global__ void late_copy(const uint4* source, uint4* destination, int count) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (const long long start = clock64(); clock64() - start < 400000;) {}
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x)
    destination[i] = source[i];
}
"""


@pytest.fixture(autouse=True)
def _restore_the_switch():
    was_on = onepass.dependent_launch()
    yield
    onepass.set_dependent_launch(was_on)


def rows_spanned(tensor):
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return math.ceil((last + 1) * tensor.element_size() / ROW_BYTES)


@functools.cache
def late_copy_kernel():
    return torch.cuda._compile_kernel(LATE_COPY, "late_copy")


def copy_late(source, destination):
    if not source.is_cuda:
        destination.copy_(source)
        return
    arguments = [source, destination, source.nbytes // 16]
    late_copy_kernel()(grid=(8, 1, 1), block=(256, 1, 1), args=arguments)


class Race:
    """A call whose tensors lie in one arena of rows, which is filled just before it runs."""

    def __init__(self, call, product_weights):
        tensors = {n: t for n, t in call.tensors.items() if n not in product_weights}
        rows = [rows_spanned(tensor) for tensor in tensors.values()]
        self.arena = poison_(torch.empty(sum(rows), ROW_BYTES // BF16.itemsize, dtype=BF16))
        self.all_slots = torch.arange(sum(rows))
        views = {
            name: part.view(tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(tensor)
            for (name, tensor), part in zip(tensors.items(), self.arena.split(rows), strict=True)
        }
        self.call = call.replace(**views)
        self.start = self.arena.clone()
        self.snapshot = torch.empty_like(self.arena)

    def enqueue(self):
        copy_late(self.start, self.arena)
        self.call.run()
        # The call as a predecessor, of a kernel that moves bits whatever they stand for.
        onepass.sparse_append(self.arena, self.snapshot[None, :, None], self.all_slots)
        for _ in range(2):  # Each gets the previous one's workspace and counters.
            self.call.run()

    def outcome(self, enqueue):
        """Return the arena as it is after the first call and after the last."""
        poison_(self.arena)
        poison_(self.snapshot)
        if self.arena.is_cuda:
            torch.cuda._sleep(4 * 10**6)  # Holds the stream back until all its work is queued.
        enqueue()
        return torch.stack((self.snapshot, self.arena))


@pytest.mark.usefixtures("default_device")
@pytest.mark.parametrize(
    ("device", "name"),
    [("cpu", name) for name in SMALL]
    + [pytest.param("cuda", name, marks=pytest.mark.cuda) for name in SAMPLES],
)
def test_results_do_not_depend_on_the_switch(device, name):
    call = sample(name, device)
    race = Race(call, spec_of(name).product_weights)
    onepass.set_dependent_launch(False)
    expected = race.outcome(race.enqueue)
    race.call.assert_same_bits(call.clone().run().run().run())

    onepass.set_dependent_launch(True)
    assert_same_bits(race.outcome(race.enqueue), expected, "eager")
    if device == "cuda":
        graph = capture(race.enqueue)
        assert_same_bits(race.outcome(graph.replay), expected, "graph")


def test_the_switch_reads_back():
    for enabled in (True, False):
        onepass.set_dependent_launch(enabled)
        assert onepass.dependent_launch() is enabled


@pytest.mark.parametrize(("value", "is_on"), [(None, False), ("0", False), ("1", True)])
def test_the_environment_sets_the_switch_at_first(value, is_on):
    """The process loads the C library alone, which spares it PyTorch's import."""
    program = (
        f"import ctypes; is_on = ctypes.CDLL({_native.c_api._name!r}).onepass_dependent_launch;"
        f"is_on.restype = ctypes.c_bool; assert is_on() is {is_on}"
    )
    environment = os.environ | {"ONEPASS_DEPENDENT_LAUNCH": value}
    environment = {name: value for name, value in environment.items() if value is not None}
    subprocess.run([sys.executable, "-S", "-c", program], env=environment, check=True)
