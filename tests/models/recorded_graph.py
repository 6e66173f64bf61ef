"""Graphs on the CPU, and a count of the captures and replays on either device."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from onepass.models import padding
from onepass.models.graphs import call, decoder, graph, stage

_WAITS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the same tensors, and none of the host's code."""

    def __init__(self, recorder):
        super().__init__()
        self.recorder = recorder
        self._operations, self._overwritten = [], []

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        if func in _WAITS:
            raise RuntimeError(f"{func} would wait for the device")
        kwargs = kwargs or {}
        named = dict(zip((x.name for x in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if argument.is_write:
                self._overwritten += [(x, x.clone()) for x in _tensors(named.get(argument.name))]
        result = func(*args, **kwargs)
        # A graph has a weight's address, and does not follow an assignment to its `data`.
        args = tree_map_only(torch.nn.Parameter, lambda weight: weight.data, args)
        self._operations.append((func, args, kwargs, _tensors(result)))
        return result

    def undo(self):
        """A capture leaves the memory as it was."""
        for tensor, values in reversed(self._overwritten):
            tensor.copy_(values)
        self._overwritten = []

    def replay(self):
        for func, args, kwargs, results in self._operations:
            for old, new in zip(results, _tensors(func(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class CpuRecorder:
    def capture(self, work):
        recorded = RecordedGraph(self)
        try:
            with recorded:
                work()
        finally:
            recorded.undo()
        return recorded


def count_graphs(monkeypatch, device):
    """Return a count of ``capture`` and ``replay``, which on the CPU are those of the stand-in."""
    recorder, replayed = graph.Recorder, graph.Graph
    if device == "cpu":
        recorder, replayed, shared = CpuRecorder, RecordedGraph, CpuRecorder()
        for module in (call, decoder):
            monkeypatch.setattr(module, "can_record", lambda _: True)
        for module in (stage, decoder):
            monkeypatch.setattr(module, "shared_recorder", lambda _: shared)
        monkeypatch.setattr(padding, "_can_wait", lambda _: not _is_capturing())

    counts = Counter()

    def count(owner, name):
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: counts.update([name]) or method(*args))

    count(recorder, "capture")
    count(replayed, "replay")
    return counts


def _is_capturing():
    return torch._C._len_torch_dispatch_stack() > 0


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]
