"""Makes PyTorch report two H100s, whose tensors are all on the CPU.

A graph records the operators of its capture, and replays them on the same tensors without the
Python that called them. So, as on a GPU, whatever a hook decides during the capture stays decided.
"""

import itertools
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

H100 = SimpleNamespace(
    name="NVIDIA H100",
    major=9,
    minor=0,
    warp_size=32,
    max_threads_per_block=1024,
    is_integrated=False,
    total_memory=80 * 2**30,
    multi_processor_count=132,
    shared_memory_per_block_optin=232448,
)

# Each is called with an operator, its arguments by name, and whether a graph replays it.
observers = []

# A kernel that does nothing leaves its result as it was allocated, so that must be harmless.
_ZEROED = {
    torch.empty: torch.zeros,
    torch.empty_like: torch.zeros_like,
    torch.Tensor.new_empty: torch.Tensor.new_zeros,
}

# The functions of torch.accelerator, with their names in torch.cuda where those differ.
_ACCELERATOR = {
    "current_device_index": "current_device",
    "current_stream": None,
    "device_count": None,
    "empty_cache": None,
    "get_memory_info": "mem_get_info",
    "max_memory_allocated": None,
    "memory_allocated": None,
    "memory_reserved": None,
    "memory_stats": None,
    "reset_peak_memory_stats": None,
    "set_device_index": "set_device",
    "set_stream": None,
    "synchronize": None,
}


def returning(value):
    """Return a function that ignores its arguments."""
    return lambda *_, **__: value


class Stream(nullcontext):
    """A stream or an event. All work is done when its call returns, so nothing has to wait."""

    _handles = itertools.count()
    device = torch.device("cpu")
    record = synchronize = wait = wait_event = wait_stream = returning(None)
    query = returning(True)
    elapsed_time = returning(1.0)

    def __init__(self, *_, **__):
        super().__init__(self)
        self.cuda_stream = self.stream_id = next(self._handles)

    def record_event(self, event=None):
        return event or Stream()


class Graph:
    """A list of launches."""

    capturing = None

    def __init__(self, **_):
        self.launches = []

    def capture_begin(self, **_):
        Graph.capturing = self

    def capture_end(self):
        Graph.capturing = None

    def replay(self):
        with torch.inference_mode(), _without_modes():
            for replay in self.launches:
                replay()


def launch(kernel):
    """Run a function that works in place, and add it to the graph that is being captured."""
    with _without_modes():
        kernel()
    if Graph.capturing:
        Graph.capturing.launches.append(kernel)


def install():
    """Change PyTorch for the rest of this process, and for the processes that it forks."""
    answers = {
        "is_available": True,
        "device_count": 2,
        "current_device": 0,
        "get_device_properties": H100,
        "mem_get_info": (H100.total_memory, H100.total_memory),
        "current_stream": Stream(),
        "graph_pool_handle": (0, 0),
        "memory_stats": {},
        "_lazy_init": None,
        "empty_cache": None,
        "manual_seed_all": None,
        "max_memory_allocated": 0,
        "reset_peak_memory_stats": None,
        "set_device": None,
        "set_stream": None,
        "synchronize": None,
    }
    for name, answer in answers.items():
        setattr(torch.cuda, name, returning(answer))
    for name, cuda_name in _ACCELERATOR.items():
        setattr(torch.accelerator, name, getattr(torch.cuda, cuda_name or name))
    for name in ("Event", "Stream", "StreamContext", "device", "stream"):
        setattr(torch.cuda, name, Stream)
    torch.accelerator.device_index = Stream
    torch.cuda.CUDAGraph, torch.cuda.graph = Graph, _capture
    torch.cuda.is_current_stream_capturing = lambda: Graph.capturing is not None
    torch.get_device_module = returning(torch.cuda)
    torch.Tensor.is_cuda = True
    torch.Tensor.record_stream = returning(None)
    torch.Tensor.cuda = torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor
    dist.init_process_group = partial(_over_gloo, dist.init_process_group)
    dist.new_group = partial(_over_gloo, dist.new_group)
    enter_modes()


def enter_modes():
    """Put this thread on the pretend GPU. PyTorch keeps its modes for each thread."""
    _OnCpu().__enter__()
    _Recorder().__enter__()


def _over_gloo(make_group, *args, **kwargs):
    return make_group(*args, **kwargs | {"backend": "gloo", "device_id": None, "pg_options": None})


@contextmanager
def _capture(cuda_graph, *_, **__):
    cuda_graph.capture_begin()
    yield
    cuda_graph.capture_end()


@contextmanager
def _without_modes():
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        kwargs.pop("pin_memory", None)
        if kwargs.get("device") not in {None, "meta", torch.device("meta")}:
            kwargs["device"] = "cpu"
        if function is torch.Tensor.to:
            args = ["cpu" if isinstance(each, str | torch.device) else each for each in args]
        if dtype := kwargs.pop("out_dtype", None):  # Only CUDA's products have this argument.
            return function(*(each.to(dtype) for each in args), **kwargs)
        return _ZEROED.get(function, function)(*args, **kwargs)


class _Recorder(TorchDispatchMode):
    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        call = partial(_run, operator, args, kwargs or {})
        result = call(replayed=False)
        if Graph.capturing:
            Graph.capturing.launches.append(partial(_replay, call, result))
        return result


def _run(operator, args, kwargs, *, replayed):
    result = operator(*args, **kwargs)
    if operator.namespace != "aten" or _is_kernel(operator):
        names = [argument.name for argument in operator._schema.arguments]
        for observe in observers:
            observe(operator, dict(zip(names, args, strict=False)) | kwargs, replayed)
    return result


def _is_kernel(operator):
    """On a GPU, views and allocations launch nothing. Here, every allocation is zeroed."""
    name = operator._schema.name
    return not (operator.is_view or any(part in name for part in ("empty", "zeros", "view")))


def _replay(call, captured):
    for old, new in zip(tree_leaves(captured), tree_leaves(call(replayed=True)), strict=True):
        if isinstance(new, torch.ScriptObject) and hasattr(new, "wait"):  # A collective's work.
            new.wait()
        elif torch.is_tensor(new) and new.data_ptr() != old.data_ptr():
            old.copy_(new)
