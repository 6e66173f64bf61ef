"""Python copies an activation whose layout the library refuses, and nothing else."""

import re

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import onepass
from support import cuda_only
from support.asking import ask_with_copies
from support.compare import assert_same_bits
from support.samples import SMALL, op_of, sample
from support.tensors import BF16, guarded, pitched

LASTING = re.compile(
    r"\w*(weight|cache|states)(_\d)?|(past|extra)_[kv]|position_bias|norm_bias|cos|sin"
    r"|(gate_up|up|down)_scales|(scales|bias)_\d"
)
"""The caches, pools, weights and tables."""

READ_FROM_A_CACHE = {"masked_attention": ("k", "v"), "sparse_attention": ("k", "v")}


def strided(tensor):
    return guarded(tensor, [2 * stride for stride in tensor.contiguous().stride()])


def reversed_axes(tensor):
    """Reverse the order of the leading axes in memory, so that no two of them merge."""
    order = [*reversed(range(tensor.dim() - 1)), tensor.dim() - 1]
    return guarded(tensor.permute(order).contiguous().permute(order))


LAYOUTS = {
    "strided": strided,
    "gaps": lambda tensor: pitched(tensor, 1),
    "offset": lambda tensor: pitched(tensor, 0, 1),
    "reversed": reversed_axes,
}


class Copies(TorchDispatchMode):
    """Notes the address of each tensor that is cloned."""

    def __init__(self):
        super().__init__()
        self.addresses = []

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if op is torch.ops.aten.clone.default:
            self.addresses.append(args[0].data_ptr())
        return op(*args, **(kwargs or {}))


def activations(name, call):
    others = (*call.outputs, *call.updates, *READ_FROM_A_CACHE.get(op_of(name), ()))
    return [
        argument
        for argument, tensor in call.tensors.items()
        if tensor.dim() > 1 and argument not in others and not LASTING.fullmatch(argument)
        if tensor.is_floating_point() or argument.endswith(("indices", "ids"))
    ]


def transposed_rows():
    return torch.randn(128, 6, dtype=BF16).T


def normed(x):
    return onepass.rms_norm(x, torch.ones(128), 1e-6)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_activations_in_any_layout_give_the_same_bits(device, name, layout):
    call = sample(name, device)
    odd = call.clone().replace(**{each: layout(call[each]) for each in activations(name, call)})
    with Copies() as copies:
        assert ask_with_copies(odd)
    assert not copies.addresses
    odd.run_guarded()
    odd.assert_same_bits(call.run())


@pytest.mark.parametrize("name", SMALL)
def test_nothing_else_is_copied(name):
    call = sample(name, "cpu")
    for argument in call.tensors.keys() - activations(name, call):
        odd = call.replace(**{argument: strided(call[argument])})
        if support := ask_with_copies(odd):
            with Copies() as copies:
                odd.run()
            assert odd[argument].data_ptr() not in copies.addresses, argument
        else:
            with pytest.raises(ValueError, match=re.escape(support.reason)):
                odd.run()


def test_only_the_refused_activation_is_copied():
    x, gate = pitched(transposed_rows(), 1), transposed_rows()
    with Copies() as copies:
        onepass.rms_norm(x, torch.ones(128), 1e-6, gate=gate)
    assert copies.addresses == [gate.data_ptr()]


def test_another_mistake_costs_no_copy_and_is_not_hidden_by_one():
    with Copies() as copies, pytest.raises(ValueError, match="x: expected float16 or bfloat16"):
        normed(transposed_rows().float())
    assert not copies.addresses
    with pytest.raises(ValueError, match=r"weight: expected shape \[128\]"):
        onepass.rms_norm(transposed_rows(), torch.ones(64), 1e-6)


@pytest.mark.usefixtures("default_device", "fresh_compiler")
@pytest.mark.parametrize("backend", ["eager", "inductor"])
def test_compiled_code_copies_too(backend):
    x, weight = transposed_rows(), torch.randn(128)
    compiled = torch.compile(onepass.rms_norm, backend=backend, fullgraph=True)
    assert_same_bits(compiled(x, weight, 1e-6), onepass.rms_norm(x.contiguous(), weight, 1e-6))


def test_a_copy_does_not_hide_its_source_from_autograd():
    out = normed(transposed_rows().requires_grad_())
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


@cuda_only
@pytest.mark.usefixtures("default_device")
def test_a_graph_replays_the_copy():
    x = transposed_rows()
    normed(x)  # Loads the kernels.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = normed(x)
    x.copy_(transposed_rows())
    graph.replay()
    assert_same_bits(out, normed(x.contiguous()))
