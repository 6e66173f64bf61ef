"""Which kernels the sources define, and which of them a call launches."""

import ctypes
import functools
import re
from pathlib import Path

import torch

from onepass._native import HOPPER

_SOURCES = Path(__file__).parents[2] / "src/ops"
_DEFINITION = re.compile(r"__global__\s+void\s+(?:__\w+__\(.*?\)\s+)?(\w+)\(", re.DOTALL)
_INSTANCE = re.compile(r"(?:void )?onepass::(?:\w+::)?(?:\(anonymous namespace\)::)?(\w+)[<(]")
_KERNEL_NODE = 0


def _is_built_for(source, capability):
    suffix = source.stem.rpartition("_")[2]
    rules = {
        "sm8x": capability < 90,
        "sm80": capability != HOPPER,
        "sm90": capability >= 90,
        "sm90a": capability == HOPPER,
    }
    return rules.get(suffix, True)


@functools.cache
def defined_kernels(capability=None):
    """Return the names of all ``__global__`` functions, or of those for a compute capability."""
    sources = _SOURCES.rglob("*.cu*")
    if capability:
        sources = [source for source in sources if _is_built_for(source, capability)]
    text = "".join(source.read_text(encoding="utf-8") for source in sources)
    names = _DEFINITION.findall(text)
    assert len(set(names)) == text.count("__global__"), "a kernel's name is unclear or repeated"
    return frozenset(names)


def kernel_of(launch):
    """Return the kernel of the sources that a launch is an instance of, or None."""
    match = _INSTANCE.match(launch)
    return match[1] if match and match[1] in defined_kernels() else None


class _KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v2. Either ``function`` or ``kernel`` is set."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("sizes", ctypes.c_uint * 7),
        ("arguments", ctypes.c_void_p * 2),
        ("kernel", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
    )


@functools.cache
def _driver():
    return ctypes.CDLL("libcuda.so.1")


def _ask(function, *arguments):
    status = getattr(_driver(), function)(*arguments)
    assert status == 0, f"{function} returned {status}"


def _describe(node):
    kind, params, name = ctypes.c_int(), _KernelNode(), ctypes.c_char_p()
    _ask("cuGraphNodeGetType", node, ctypes.byref(kind))
    if kind.value != _KERNEL_NODE:
        return f"a graph node of type {kind.value}"
    _ask("cuGraphKernelNodeGetParams_v2", node, ctypes.byref(params))
    function = ctypes.c_void_p(params.function)
    if not function or _driver().cuFuncGetName(ctypes.byref(name), function) != 0:
        _ask("cuKernelGetName", ctypes.byref(name), ctypes.c_void_p(params.kernel))
    return torch._C._demangle(name.value.decode())


def _nodes(graph):
    count = ctypes.c_size_t()
    _ask("cuGraphGetNodes", graph, None, ctypes.byref(count))
    nodes = (ctypes.c_void_p * count.value)()
    if count.value:
        _ask("cuGraphGetNodes", graph, nodes, ctypes.byref(count))
    return [_describe(ctypes.c_void_p(node)) for node in nodes]


def launches(run):
    """Return all that ``run()`` would enqueue, with kernels by their full names. Nothing runs.

    This reads a captured graph, since a profiler is slow to start and may drop events.
    """
    graph = torch.cuda.CUDAGraph(keep_graph=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            run()
        finally:
            graph.capture_end()
    return _nodes(ctypes.c_void_p(graph.raw_cuda_graph()))


def assert_only_our_kernels(run):
    enqueued = launches(run)
    assert enqueued, "nothing is launched"
    foreign = [launch for launch in enqueued if kernel_of(launch) is None]
    assert not foreign, f"these are not our kernels: {foreign}"
