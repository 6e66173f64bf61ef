"""gpt-oss's experts, whose weights move to transposed memory."""

import pytest
import torch
from torch import nn

import onepass
from models.families import tiny
from models.harness import OpCalls, assert_as_accurate, narrowed, patched, random_ids
from onepass.models import register_experts
from support import cuda_only

NAME = "model.layers.0.mlp.experts"
EXPERTS, WIDTH = 6, 192


def _build(**config):
    return tiny("gpt_oss", num_local_experts=EXPERTS, intermediate_size=WIDTH, **config)


def _selected(model):
    register_experts()
    model = narrowed(model)
    model.set_experts_implementation("onepass")
    return model


def _inputs(device="cpu", dtype=torch.bfloat16):
    """The tokens are large enough to reach the clamp."""
    weights, ids = torch.rand(37, EXPERTS).topk(2)
    return 6 * torch.randn(37, 128).to(device, dtype), ids.to(device), weights.to(device, dtype)


def _run_fused(experts, *inputs):
    with OpCalls() as calls:
        result = experts(*inputs)
    assert calls.counts == {"moe": 1}
    return result


def test_they_agree_with_stock(device, dtype):
    model = _build(experts_implementation="eager").to(device)
    exact, (x, ids, weights) = model.get_submodule(NAME), _inputs(device, dtype)
    for bias in (exact.gate_up_proj_bias, exact.down_proj_bias):
        bias.normal_(std=2)
    fused, stock = (make(model, dtype).get_submodule(NAME) for make in (patched, narrowed))
    actual = _run_fused(fused, x, ids, weights)
    assert_as_accurate(actual, stock(x, ids, weights), exact(x.float(), ids, weights.float()))
    assert torch.equal(fused(x, routing_weights=weights, router_indices=ids), actual)


def test_values_files_and_the_layout_after_unpatch_are_stocks(tmp_path):
    model = narrowed(_build())
    model.save_pretrained(tmp_path / "stock")
    held = model.state_dict()
    values = {name: weight.clone() for name, weight in held.items()}
    assert onepass.patch(model).replaced[NAME] == "moe"
    assert not model.get_submodule(NAME).down_proj.is_contiguous()
    model.save_pretrained(tmp_path / "patched")
    files = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("stock", "patched")]
    assert files[0] == files[1]
    for state in (held, model.state_dict()):
        assert all(torch.equal(state[name], weight) for name, weight in values.items())
    onepass.unpatch(model)
    for name, weight in model.state_dict().items():
        assert weight.is_contiguous()
        assert torch.equal(weight, values[name])


@pytest.mark.parametrize("assign", [False, True])
def test_weights_that_are_loaded_later_count(assign):
    model, other, inputs = patched(_build()), _build(), _inputs()
    other.get_submodule(NAME).down_proj.neg_()
    model.load_state_dict(narrowed(other).state_dict(), assign=assign)
    expected = patched(other).get_submodule(NAME)(*inputs)
    assert torch.equal(_run_fused(model.get_submodule(NAME), *inputs), expected)


@pytest.mark.parametrize("implementation", ["eager", "batched_mm", "grouped_mm"])
def test_the_stock_code_takes_the_moved_weights(implementation, device):
    model = _build(experts_implementation=implementation).to(device)
    x, ids, weights = _inputs(device)
    fused, stock = (make(model).get_submodule(NAME) for make in (patched, narrowed))
    fused._apply_gate = stock._apply_gate
    with OpCalls() as calls:
        actual = fused(x, ids, weights)
    assert not calls.counts
    exact = model.get_submodule(NAME)
    exact.config._experts_implementation = "eager"
    assert_as_accurate(actual, stock(x, ids, weights), exact(x.float(), ids, weights.float()))


@pytest.mark.parametrize(
    ("bias", "reason"),
    [(None, "not a plain parameter"), (nn.Parameter(torch.zeros(6, 128).half()), "torch.float16")],
)
def test_another_bias_is_reported(bias, reason):
    model = narrowed(_build())
    model.get_submodule(NAME).down_proj_bias = bias
    assert f"its down_proj_bias is {reason}" in onepass.patch(model).skipped[NAME]
    assert model.get_submodule(NAME).down_proj.is_contiguous()


def test_the_interface_runs_them_as_patch_does(device):
    model, inputs = _build().to(device), _inputs(device)
    expected, selected = patched(model).get_submodule(NAME)(*inputs), _selected(model)
    with torch.inference_mode():
        assert torch.equal(_run_fused(selected.get_submodule(NAME), *inputs), expected)
    assert not any(weight.is_inference() for weight in selected.parameters())
    assert selected(random_ids(1, 8, device)).logits.isfinite().all()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("make", [patched, _selected])
def test_they_compile_as_one_graph_once_the_weights_have_moved(make):
    experts, inputs = make(_build()).get_submodule(NAME), _inputs()
    expected = experts(*inputs)
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(*inputs), expected)


@cuda_only
def test_no_capture_moves_the_weights(device):
    experts, inputs = _selected(_build().to(device)).get_submodule(NAME), _inputs(device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        inputs[0].neg_()  # An empty capture gives a warning.
        with pytest.raises(onepass.UnsupportedError, match="a call outside any graph"):
            experts(*inputs)
    assert experts.down_proj.is_contiguous()


@cuda_only
def test_patching_holds_only_one_stack_twice(device):
    model = narrowed(tiny("gpt_oss", num_local_experts=64, intermediate_size=1024)).to(device)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    assert onepass.patch(model).replaced[NAME] == "moe"
    largest = model.get_submodule(NAME).gate_up_proj.nbytes
    assert torch.cuda.max_memory_allocated() - held < 1.25 * largest
