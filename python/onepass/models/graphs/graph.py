"""CUDA graphs that leave the rest of the process alone.

``torch.cuda.CUDAGraph`` puts the device's random generator in a mode in which other threads cannot
draw from it, and a capture that fails leaves it so. These graphs come from the driver instead. They
know no generator, so a capture of code that draws random numbers fails.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from ctypes import byref, c_uint64, c_void_p
from typing import Any

import torch

from onepass._native import cuda_problem
from onepass.runtime import check_bad_values

_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED: other threads and the garbage collector may go on.
_lock = threading.RLock()
_shared: "weakref.WeakValueDictionary[torch.cuda.Stream, Recorder]" = weakref.WeakValueDictionary()


class Graph:
    """Captured work.

    Attributes:
        recorder: Its pool holds the work's temporary tensors.
    """

    def __init__(self, recorder: "Recorder", graph: c_void_p) -> None:
        self.recorder = recorder
        self._handle = c_void_p()
        _call("cuGraphInstantiateWithFlags", byref(self._handle), graph, c_uint64(0))
        _when_collected(self, _driver().cuGraphExecDestroy, self._handle)

    def replay(self) -> None:
        """Queue the work on its device's current stream."""
        with torch.cuda.device(self.recorder.device):
            _call("cuGraphLaunch", self._handle, c_void_p(torch.cuda.current_stream().cuda_stream))


class Recorder:
    """Captures graphs that share their temporary memory, and so must not run at the same time."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.device = stream.device
        self._stream = stream
        self._pool: _Pool | None = None

    def capture(self, work: Callable[[], object]) -> Graph:
        """Return a graph of work that has run before and writes its results in place.

        Nothing runs on the device. If the work waits for the device, this raises an error. So it
        does if PyTorch's private functions for pools have changed.
        """
        with _lock, torch.cuda.stream(self._stream):
            # PyTorch makes the stream's cuBLAS workspace now, if it has none. `torch.compile` may
            # free that while graphs still use it, so it comes from a pool that keeps its memory.
            with _lasting_pool(self.device).allocating():
                torch.cuda.current_blas_handle()
            self._pool = self._pool or _Pool(self.device)
            with self._pool.allocating():
                return self._record(work)

    def _record(self, work: Callable[[], object]) -> Graph:
        stream, graph = c_void_p(self._stream.cuda_stream), c_void_p()
        _call("cuStreamBeginCapture_v2", stream, _RELAXED)
        try:
            try:
                work()
            finally:
                status = _driver().cuStreamEndCapture(stream, byref(graph))
            _check("cuStreamEndCapture", status)
            return Graph(self, graph)
        finally:
            if graph:
                _driver().cuGraphDestroy(graph)


class _Pool:
    """Like ``torch.cuda.MemPool``, which would end the process if collected during a capture."""

    def __init__(self, device: torch.device) -> None:
        self._key = device.index, torch.cuda.graph_pool_handle()
        self._begin = torch._C._cuda_beginAllocateCurrentThreadToPool  # It adds a reference.
        self._end, self._release = torch._C._cuda_endAllocateToPool, torch._C._cuda_releasePool
        self._begin(*self._key)
        self._end(*self._key)
        _when_collected(self, self._release, *self._key)

    @contextlib.contextmanager
    def allocating(self) -> Iterator[None]:
        """Let this thread's tensors come from the pool."""
        self._begin(*self._key)
        try:
            yield
        finally:
            self._end(*self._key)
            self._release(*self._key)


def can_record(device: torch.device) -> bool:
    """Return whether it is a GPU whose allocator has pools."""
    return device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"


def shared_recorder(device: torch.device) -> Recorder:
    """Return the recorder of all graphs that replay only on the device's current stream."""
    stream = torch.cuda.current_stream(device)
    if (recorder := _shared.get(stream)) is None:
        with _lock:
            recorder = _shared.setdefault(stream, Recorder(_stream_beside(stream)))
    return recorder


def raise_reports(device: torch.device) -> None:
    """Raise what the ops would have, which a replay does not call. The GPU may have no ops."""
    if device.type == "cuda" and cuda_problem(device.index) is None:
        check_bad_values(device)


@functools.cache
def _stream_beside(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """It is always the same one, since PyTorch keeps a cuBLAS workspace for each that it sees."""
    # PyTorch hands out the same few streams in turn. Other threads seldom use the urgent ones.
    return torch.cuda.Stream(stream.device, priority=-1)


@functools.cache
def _lasting_pool(device: torch.device) -> _Pool:
    return _Pool(device)


def _when_collected(owner: object, free: Callable[..., object], *arguments: Any) -> None:
    weakref.finalize(owner, free, *arguments).atexit = False


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    _check(function, getattr(_driver(), function)(*arguments))


def _check(function: str, status: int) -> None:
    if status:
        raise RuntimeError(f"{function}: the CUDA driver returned error {status}")
