"""The scenarios of ``test_shared_gpu.py``, each of which gets a process of its own.

A mistake in one could hang the GPU or spoil the process's contexts. To run one by itself, pass its
name and its integer arguments to ``python -m support.shared_gpu``.
"""

import ctypes
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain

import pytest
import torch
from cuda.bindings import driver

import onepass
from onepass._native import CUDA_BACKEND, HOPPER, Device, c_api, compute_capability
from support.attention import masked_call, random_mask
from support.compare import assert_same_bits
from support.gqa import gqa_call
from support.green_contexts import SCATTERED, checked, current, green_contexts, green_stream
from support.hyper import hyper_call
from support.samples import SAMPLES, spec_of
from support.select_keys import select_call
from support.tensors import BF16, poison_
from support.top_k import top_k_call

KEYS = 2**17

# On a whole H100, each of these launches clusters of 16 blocks.
WIDEST = {
    "top_k-widest": lambda: top_k_call(torch.randn(2, KEYS), 512),
    "select_keys-widest": lambda: select_call(
        "fp8", [KEYS], heads=65, k=512, page_size=64, exact=False
    ),
    "hyper_connection-widest": lambda: hyper_call(BF16, (300, 8192)),
}

# On Hopper, its 2^22 candidates need a cluster of 8 blocks, whatever the limits.
LONGEST_ROW = "select_keys-chunks-long"
ALL_BUT_THE_LONGEST = {
    name: build for name, build in (SAMPLES | WIDEST).items() if name != LONGEST_ROW
}

HOLD = """
extern "C" __global__ void hold(volatile int* started, volatile int* released) {
  started[blockIdx.x] = 1;
  __threadfence_system();
  for (const long long start = clock64(); *released == 0 && clock64() - start < 60000000000;) {}
}
"""


def on_stream(call, stream):
    """Return a call that runs on ``stream``, while its reference keeps the whole GPU."""

    class OnStream(type(call)):
        def run(self):
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                super().run()
            stream.synchronize()
            return self

    return OnStream(**vars(call))


def check_all(builders, stream):
    """Check each call against its reference, and go on after a failure to show them all."""
    failed = []
    for name, build in builders.items():
        torch.manual_seed(0)
        try:
            spec_of(name).check(on_stream(build(), stream))
            onepass.check_bad_values()
        except (AssertionError, RuntimeError, ValueError):
            failed.append(name)
            traceback.print_exc(limit=-2)
    assert not failed, failed


def samples_on_a_green_stream(multiprocessors):
    check_all(SAMPLES | WIDEST, green_stream(multiprocessors))


def samples_on_scattered_multiprocessors():
    """With only two pairs of multiprocessors, there is no room for a cluster of 8."""
    stream = green_stream(4, flags=SCATTERED)
    if compute_capability() != HOPPER:  # No call needs one there.
        check_all(SAMPLES | WIDEST, stream)
        return
    check_all(ALL_BUT_THE_LONGEST, stream)
    with pytest.raises(ValueError, match="stream: expected room for a cluster of 8"):
        on_stream(SAMPLES[LONGEST_ROW](), stream).run()


def samples_within_limits(multiprocessors, cluster_size):
    onepass.set_gpu_limits(multiprocessors, cluster_size)
    longest_run = {"top_k-longest-run": lambda: top_k_call(torch.randn(2, 2**19), 512)}
    check_all(SAMPLES | WIDEST | longest_run, torch.cuda.current_stream())


def graphs_on_green_streams():
    """A context's first call is captured, so the library also describes it during the capture."""
    calls = [build() for build in WIDEST.values()]
    expected = [call.clone().run() for call in calls]
    for multiprocessors in range(8, 105, 16):
        stream, graph = green_stream(multiprocessors), torch.cuda.CUDAGraph()
        copies = [call.clone() for call in calls]
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            graph.capture_begin()
            for copy in copies:
                copy.run()
            graph.capture_end()
            graph.replay()
        stream.synchronize()
        # No sum of these operations is split by the size of the GPU.
        for copy, whole in zip(copies, expected, strict=True):
            copy.assert_same_bits(whole)


def prefills_on_two_default_streams():
    """These prefills deal out their work through counters.

    They need no workspace, which PyTorch's allocator would share between the two streams.
    """
    repeats = 10
    work = []
    for green in green_contexts(48, count=2):
        call = gqa_call(BF16, [960] * 8, tokens=960, heads=(16, 4), head_size=128)
        outs = [poison_(torch.empty_like(call["out"])) for _ in range(repeats)]
        torch.cuda.synchronize()
        with current(green):
            assert call.peak_bytes() == 0
            torch.cuda.synchronize()
        work.append((green, call, outs))

    for green, call, outs in work:
        with current(green):
            torch.cuda._sleep(10**7)  # Holds both streams back until all their work is queued.
            for out in outs:
                call.replace(out=out).run()
    for green, _, _ in work:
        with current(green):
            torch.cuda.synchronize()

    for _, call, outs in work:
        assert call["out"].isfinite().all()
        for out in outs:
            assert_same_bits(out, call["out"])


def counters_of(stream):
    counters = ctypes.c_void_p()
    status = c_api.onepass_stream_counters(
        Device(CUDA_BACKEND, 0), ctypes.c_void_p(int(stream)), ctypes.byref(counters)
    )
    assert status == 0, c_api.onepass_last_error()
    return counters.value


def counters_of_streams_with_one_handle():
    default, per_thread = 0, 2
    greens = green_contexts(8, count=2)
    lent = [counters_of(default), counters_of(per_thread)]
    assert lent == [counters_of(default), counters_of(per_thread)]
    for green in greens:
        with current(green):
            lent.append(counters_of(default))
    for _ in range(8):
        stream = checked(driver.cuStreamCreate(0))
        lent.append(counters_of(stream))
        checked(driver.cuStreamDestroy(stream))

    def in_a_new_thread():
        counters = counters_of(per_thread)
        assert int(checked(driver.cuCtxGetCurrent())) == 0, "the thread was left with a context"
        return counters

    for _ in range(2):
        with ThreadPoolExecutor(1) as thread:
            lent.append(thread.submit(in_a_new_thread).result())
    assert len(set(lent)) == len(lent)


def wait_until(condition, what):
    deadline = time.monotonic() + 5
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.001)


@contextmanager
def held_by_another_stream(multiprocessors):
    """Each block of that stream takes all of a multiprocessor's shared memory."""
    shared_bytes = torch.cuda.get_device_properties().shared_memory_per_block_optin
    hold = torch.cuda._compile_kernel(HOLD, "hold")
    hold.set_shared_memory_config(shared_bytes)
    started, released = (
        torch.zeros(size, dtype=torch.int32, device="cpu").pin_memory()
        for size in (multiprocessors, 1)
    )
    theirs = torch.cuda.Stream()
    hold((multiprocessors, 1, 1), args=[started, released], shared_mem=shared_bytes, stream=theirs)
    try:
        wait_until(started.all, "the other stream's blocks")
        yield
        assert not theirs.query()
    finally:
        released.fill_(1)
        torch.cuda.synchronize()


def samples_beside_a_busy_stream(held):
    gpu = torch.cuda.get_device_properties()
    onepass.set_gpu_limits(gpu.multi_processor_count - held, cluster_size=2)
    calls = {name: build() for name, build in ALL_BUT_THE_LONGEST.items()}
    ours = torch.cuda.Stream()
    for call in calls.values():
        on_stream(call, ours).run()  # Loading a kernel may wait for the whole GPU.

    with held_by_another_stream(held), torch.cuda.stream(ours):
        for name, call in calls.items():
            call.run()
            wait_until(ours.query, name)


def finishers_without_room_for_all():
    """The plans count on the whole GPU, so finishers wait for blocks that need their places."""
    streams = torch.randn(16, 4, 4096, dtype=torch.bfloat16)
    read = onepass.HyperRead(
        weight=torch.randn(24, 4 * 4096) / 128, bias=torch.randn(24), scale=torch.ones(3)
    )
    tokens, router = streams.flatten(0, 1), torch.randn(288, 4096, dtype=torch.bfloat16) / 64

    def run():
        _, x, mix = onepass.hyper_connection(streams, read=read)
        return x, *mix, *onepass.route(tokens, router, 8)

    ours = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(ours):
        # A result that is not written would otherwise find the right bits from an earlier call.
        expected, spare = run(), [run() for _ in range(2)]
        for result in chain(*spare):
            result.zero_()
        del spare, result
        ours.synchronize()
        with held_by_another_stream(torch.cuda.get_device_properties().multi_processor_count - 1):
            crowded = [run() for _ in range(2)]  # The second needs the counters at zero.
            wait_until(ours.query, "the finishers")
    for results in crowded:
        for result, alone in zip(results, expected, strict=True):
            assert_same_bits(result, alone)


def select_keys_without_room_for_all():
    """The one block that can run takes every share of both phases."""
    check_on_one_multiprocessor(select_call("fp8", [3000], 1100, k=100))


def gqa_without_room_for_all():
    """The one block that can run appends every token before it attends."""
    check_on_one_multiprocessor(
        gqa_call(BF16, [112] * 40, tokens=112, heads=(32, 8), head_size=128)
    )


def kv_splits_without_room_for_all():
    """Without clusters, the finishers of a query's KV splits leave their parts to the last."""
    onepass.set_gpu_limits(cluster_size=1)
    mask = random_mask(1, 1, 8192, density=0.3)
    check_on_one_multiprocessor(masked_call(BF16, mask, heads=(8, 1), head_sizes=(512, 512)))


def check_on_one_multiprocessor(alone):
    crowded = [alone.clone() for _ in range(2)]  # The second needs the counters at zero.
    ours = torch.cuda.Stream()
    on_stream(alone, ours).run()
    held = torch.cuda.get_device_properties().multi_processor_count - 1
    with held_by_another_stream(held), torch.cuda.stream(ours):
        for call in crowded:
            call.run()
        wait_until(ours.query, "the one block")
    for call in crowded:
        call.assert_same_bits(alone)


if __name__ == "__main__":
    scenario, *arguments = sys.argv[1:]
    with torch.device("cuda"):
        globals()[scenario](*map(int, arguments))
