"""An operation with its arguments, which tests can copy, alter, run and compare."""

import dataclasses
import pickle
from collections.abc import Callable
from unittest import mock

import pytest
import torch

from onepass._layouts import ACTIVATIONS
from support.compare import assert_same_bits
from support.tensors import assert_guards_intact, guarded


def without_copies():
    """Keep Python from copying activations, to show the checks of layouts that C callers meet."""
    return mock.patch.dict(ACTIVATIONS, clear=True)


@dataclasses.dataclass(frozen=True)
class Call:
    """``call["name"]`` is an argument. Outputs are arguments too, under their C names."""

    op: Callable
    args: dict
    outputs: tuple[str, ...] = ("out",)
    updates: tuple[str, ...] = ()  # The inputs that the operation changes in place.

    def __getitem__(self, name):
        return self.args[name]

    def get(self, name, default=None):
        return self.args.get(name, default)

    @property
    def tensors(self):
        return {name: arg for name, arg in self.args.items() if isinstance(arg, torch.Tensor)}

    @property
    def inputs(self):
        return {name: arg for name, arg in self.args.items() if name not in self.outputs}

    @property
    def out(self):
        """The ``out=`` argument."""
        out = tuple(self[name] for name in self.outputs)
        return out if len(out) > 1 else out[0]

    def replace(self, **changes):
        """Return a call with some arguments changed, sharing the others."""
        return dataclasses.replace(self, args=self.args | changes)

    def map(self, function):
        return self.replace(**{name: function(tensor) for name, tensor in self.tensors.items()})

    def clone(self):
        return self.map(guarded)

    def copy_(self, other):
        """Overwrite every tensor with the contents of ``other``'s."""
        for name, tensor in self.tensors.items():
            tensor.copy_(other[name])

    def run(self):
        if self.outputs:
            self.op(**self.inputs, out=self.out)
        else:
            self.op(**self.inputs)
        return self

    def run_allocating(self):
        """Run without ``out=``, and return a call that holds the operation's own outputs."""
        results = self.op(**self.inputs)
        results = results if isinstance(results, tuple) else (results,)
        return self.replace(**dict(zip(self.outputs, results, strict=True)))

    def run_guarded(self):
        """Run, require that only outputs and updates changed, and return the call as it was."""
        before = self.clone()
        self.run()
        for name, tensor in self.tensors.items():
            if name in self.outputs + self.updates:
                assert_guards_intact(tensor, name)
            else:
                assert_same_bits(tensor, before[name], name)
        return before

    def peak_bytes(self):
        """Run, and return the most GPU memory that the operation allocated."""
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
        self.run()
        return torch.cuda.max_memory_allocated() - held

    def refusal(self):
        """Require that the library refuses the call and changes nothing, and return why."""
        before = self.map(torch.clone)
        with without_copies(), pytest.raises(ValueError, match="expected") as error:
            self.run()
        self.assert_same_bits(before)
        return str(error.value)

    def assert_same_bits(self, other):
        """Require every tensor to hold the same bits as ``other``'s."""
        for name, tensor in self.tensors.items():
            assert_same_bits(tensor, other[name], name)


def refusal_on(device, pickled_call):
    """Return a call's refusal. This is the entry point for another process."""
    return pickle.loads(pickled_call).map(lambda tensor: tensor.to(device)).refusal()
