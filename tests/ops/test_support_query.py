"""onepass.supports gives the verdict of the call itself, and does nothing else."""

import threading

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import onepass
from onepass._operators import public_functions
from support import cuda_only
from support.asking import ask
from support.norm import project_call
from support.samples import SMALL, every_sample, sample
from support.tensors import BF16

ALLOCATIONS = {"empty", "new_empty"}


class Recorder(TorchDispatchMode):
    """Notes every operator that is neither a view nor an allocation."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        if not op.is_view and op._opname not in ALLOCATIONS:
            self.names.append(op._opname)
        return op(*args, **(kwargs or {}))


@every_sample
def test_a_sample_is_supported_and_left_alone(device, name):
    call = sample(name, device)
    before = call.clone()
    versions = [tensor._version for tensor in call.tensors.values()]
    assert ask(call) == onepass.Support(None)
    call.assert_same_bits(before)
    assert [tensor._version for tensor in call.tensors.values()] == versions


def test_the_samples_ask_about_every_operation(monkeypatch):
    asked = set()
    monkeypatch.setattr(onepass, "supports", lambda op, /, *_, **__: asked.add(op))
    for name in SMALL:
        ask(sample(name, "cpu"))
    assert asked == public_functions


@pytest.mark.usefixtures("default_device")
@pytest.mark.parametrize("op", [onepass.swiglu, onepass.swiglu_quant])
def test_a_result_that_a_call_would_zero_is_only_allocated(op):
    gate_up, counts = torch.empty(2, 3, 256, dtype=BF16), torch.tensor([1, 2])
    with Recorder() as recorder:
        assert onepass.supports(op, gate_up, counts=counts)
    assert recorder.names == ["query_swiglu"]


@pytest.mark.usefixtures("default_device")
def test_mtp_project_is_supported_where_torch_would_multiply():
    call = project_call(BF16, (65, 256, 264), write_back=True)
    before = call.clone()
    assert ask(call)
    call.assert_same_bits(before)


@pytest.mark.usefixtures("default_device")
def test_values_are_not_read():
    scores, ends = torch.zeros(1, 8), torch.tensor([9])
    assert onepass.supports(onepass.top_k, scores, 1, ends=ends)


def test_a_refusal_is_false_and_has_a_reason():
    support = onepass.supports(onepass.top_k, torch.zeros(1, 8), -1)
    assert not support
    assert support.reason == f"top_k: k: expected 0 to {2**30}, got -1"


def test_a_meta_tensor_names_no_gpu_to_answer_for():
    support = onepass.supports(onepass.top_k, torch.zeros(1, 8, device="meta"), 1)
    assert support.reason.startswith("top_k: scores: expected a CPU or CUDA tensor")


def test_parameters_may_require_grad():
    x = torch.ones(2, 8, dtype=BF16, requires_grad=True)
    assert onepass.supports(onepass.rms_norm, x, torch.ones(8, requires_grad=True), 1e-6, out=x)


def test_another_function_is_not_called():
    limits = onepass.gpu_limits()
    with pytest.raises(TypeError, match="supports: op: expected an operation"):
        onepass.supports(onepass.set_gpu_limits, 1)
    assert onepass.gpu_limits() == limits


def test_a_call_on_another_thread_still_runs():
    out = torch.zeros(1, 1, dtype=torch.int32)

    class Scores(torch.Tensor):
        def dim(self):  # top_k calls this while the query is under way.
            scores = torch.tensor([[0.0, 1.0]])
            thread = threading.Thread(target=lambda: onepass.top_k(scores, 1, out=out))
            thread.start()
            thread.join()
            return 2

    assert onepass.supports(onepass.top_k, torch.zeros(1, 8).as_subclass(Scores), 1)
    assert out.item() == 1


@cuda_only
def test_no_workspace_is_allocated(device):
    call = sample("fp8_ffn", device)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    assert ask(call)
    assert torch.cuda.max_memory_allocated() == held
    assert call.peak_bytes() > 0
