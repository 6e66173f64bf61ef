"""Device time of a call, measured by replaying a CUDA graph."""

import contextlib
import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

import onepass
from onepass.bench.case import MAX_SETS, Case

TIMED_REPLAYS = 11
WALL_RUNS = 4
REST_SECONDS = 0.4
RESTED_FLOPS_PER_BYTE = 300  # About where an H100's tensor cores begin to set the floor.
_WARM_UP_REPLAYS = 3
_HEAD_START_CYCLES = 20_000_000  # About 10 ms.
_RELEASED_BYTES_PER_SECOND = 1e11  # With a wide margin.
_QUICK_REPLAYS = 5
_QUICK_HEAD_START_CYCLES = 2_000_000
_RESERVED_SHARE = 0.6  # Of the free memory. Workspaces and the odd larger input take the rest.
_READ_SHAPE = (2**18, 4096)  # These 2 GiB leave L2 and the launch no share of the time.


@functools.cache
def _stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


@contextlib.contextmanager
def refusing_bad_values() -> Iterator[None]:
    """Raise ValueError if a kernel in the block met a bad value, and so may have skipped work."""
    try:
        yield
    finally:  # After any other error too, or the report would fail the next case.
        torch.cuda.synchronize()
        onepass.check_bad_values()


def rest_before(case: Case[Any]) -> None:
    """Idle before a case near the power limit, or the previous case would set its clock."""
    if (case.flops or 0) >= RESTED_FLOPS_PER_BYTE * case.bytes_moved:
        time.sleep(REST_SECONDS)


def time_calls(calls: Sequence[Callable[[], object]]) -> float:
    """Return the median microseconds per call of a graph that makes each call in turn."""
    torch.cuda.synchronize()  # The inputs were drawn on another stream.
    release_unused_memory()
    with torch.cuda.stream(_stream()):
        # Compilation and per-stream buffers must come before the capture, on its stream.
        for call in calls:
            call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=_stream()):
            # Held, or a peer that allocates would write every result to one buffer, hot in L2.
            _results = [call() for call in calls]
        times = _time_replays(graph, _HEAD_START_CYCLES, _WARM_UP_REPLAYS, TIMED_REPLAYS)
        return statistics.median(times) / len(calls)


class QuickTimer:
    """Times hundreds of shapes as :func:`time_calls` would, with fewer replays and no waiting.

    Returning memory to the driver is what takes long, so it keeps most of the GPU's for good.
    """

    def __init__(self) -> None:
        free_bytes, _ = torch.cuda.mem_get_info()
        with torch.cuda.stream(_stream()):
            # Dropped at once, this is the block from which the allocator cuts the stream's inputs.
            torch.empty(int(_RESERVED_SHARE * free_bytes), dtype=torch.uint8, device="cuda")
            self._element = torch.zeros(1, device="cuda")
            # A pool of workspaces lasts only as long as some graph that was captured in it.
            self._first_graph = _capture([self._element.zero_], pool=None)

    def time(self, set_up: Callable[[], Sequence[Callable[[], object]]]) -> float:
        """Return the median microseconds of the calls, all of one shape, that ``set_up`` gives."""
        with torch.cuda.stream(_stream()):
            calls = set_up()
            calls[0]()  # Loads the kernels and makes the per-stream buffers.
            graph = _capture(calls, self._first_graph.pool())
            times = _time_replays(graph, _QUICK_HEAD_START_CYCLES, 1, _QUICK_REPLAYS)
        return statistics.median(times) / len(calls)


def _capture(calls: Sequence[Callable[[], object]], pool: Any) -> torch.cuda.CUDAGraph:
    """Capture on the current stream. ``torch.cuda.graph`` would empty the allocator's cache."""
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    graph.capture_begin(pool=pool)
    try:
        for call in calls:
            call()
    finally:
        graph.capture_end()
    return graph


def time_on_the_wall(set_up: Callable[[], Callable[[], object]]) -> tuple[float, int]:
    """Return an eager call's best microseconds, and its peak bytes with what its set-up holds."""
    gc.collect()
    release_unused_memory()
    others = torch.cuda.memory_allocated()
    call = set_up()
    call()
    torch.cuda.reset_peak_memory_stats()
    seconds = []
    for _ in range(WALL_RUNS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return 1e6 * min(seconds), torch.cuda.max_memory_allocated() - others


def time_smallest_kernel() -> float:
    """Return the microseconds of a kernel that writes one element, timed as a small case is."""
    element = torch.empty(1, device="cuda")
    return time_calls([lambda: element.fill_(1)] * MAX_SETS)


def measure_read_rate() -> float:
    """Return the bytes per microsecond of the faster of two kernels that only read."""
    matrix = torch.randn(_READ_SHAPE, dtype=torch.bfloat16, device="cuda")
    reads = (matrix.view(torch.float32).sum, functools.partial(torch.mm, matrix[:1], matrix.T))
    return matrix.nbytes / min(time_calls([read]) for read in reads)


def release_unused_memory() -> None:
    """Do now what a capture would, since for a while after it the GPU's memory is slower."""
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep((reserved - torch.cuda.memory_reserved()) / _RELEASED_BYTES_PER_SECOND)


def _time_replays(
    graph: torch.cuda.CUDAGraph, head_start_cycles: int, warm_ups: int, timed: int
) -> list[float]:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(timed + 1)]
    graph.replay()  # The first launch also uploads the graph.
    # While the GPU spins, the host queues all that follows, so no interval waits for a launch.
    torch.cuda._sleep(head_start_cycles)
    for _ in range(warm_ups):
        graph.replay()
    marks[0].record()
    for mark in marks[1:]:
        graph.replay()
        mark.record()
    marks[-1].synchronize()
    return [1000 * start.elapsed_time(end) for start, end in itertools.pairwise(marks)]
