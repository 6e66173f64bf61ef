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
    """Captured work. It keeps its recorder, whose pool holds the work's temporary tensors."""

    def __init__(self, recorder: "Recorder", graph: c_void_p) -> None:
        self._recorder = recorder
        self._handle = c_void_p()
        _call("cuGraphInstantiateWithFlags", byref(self._handle), graph, c_uint64(0))
        _when_collected(self, _driver().cuGraphExecDestroy, self._handle)

    def replay(self) -> None:
        """Queue the work on its device's current stream."""
        with torch.cuda.device(self._recorder.device):
            _call("cuGraphLaunch", self._handle, c_void_p(torch.cuda.current_stream().cuda_stream))


class Recorder:
    """Captures graphs that share their temporary memory, and so must not run at the same time."""

    def __init__(self, device: torch.device, stream: torch.cuda.Stream | None = None) -> None:
        self.device = device
        self._stream = stream or _idle_stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, self._pool)
        torch._C._cuda_endAllocateToPool(device.index, self._pool)
        # A torch.cuda.MemPool would end the process if it were collected during a capture.
        _when_collected(self, torch._C._cuda_releasePool, device.index, self._pool)

    def capture(self, work: Callable[[], object]) -> Graph:
        """Return a graph of work that has run before and writes its results in place.

        Nothing runs on the device. If the work waits for the device, this raises an error.
        """
        stream, graph = c_void_p(self._stream.cuda_stream), c_void_p()
        with _lock, torch.cuda.stream(self._stream), self._allocating():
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

    @contextlib.contextmanager
    def _allocating(self) -> Iterator[None]:
        torch._C._cuda_beginAllocateCurrentThreadToPool(self.device.index, self._pool)
        try:
            yield
        finally:
            torch._C._cuda_endAllocateToPool(self.device.index, self._pool)
            torch._C._cuda_releasePool(self.device.index, self._pool)


def can_record(device: torch.device) -> bool:
    """Return whether it is a GPU whose allocator has pools."""
    return device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"


def shared_recorder(device: torch.device) -> Recorder:
    """Return the recorder of all graphs that replay only on the device's current stream."""
    stream = torch.cuda.current_stream(device)
    if (recorder := _shared.get(stream)) is None:
        with _lock:
            recorder = _shared.setdefault(stream, Recorder(device, _stream_beside(stream)))
    return recorder


def raise_reports(device: torch.device) -> None:
    """Raise what the ops would have, which a replay does not call. The GPU may have no ops."""
    if device.type == "cuda" and cuda_problem(device.index) is None:
        check_bad_values(device)


def _idle_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands out the same few streams in turn. Other threads seldom use the urgent ones."""
    return torch.cuda.Stream(device, priority=-1)


@functools.cache
def _stream_beside(stream: torch.cuda.Stream) -> torch.cuda.Stream:
    """It is always the same one, since PyTorch keeps a cuBLAS workspace for each that it sees."""
    return _idle_stream(stream.device)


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
