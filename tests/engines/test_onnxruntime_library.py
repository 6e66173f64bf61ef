"""How the custom-op library is found, and what it takes from a provider."""

import ctypes
import gc
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import onepass
from onepass._native import cuda_problem
from support.compare import assert_rows_close, assert_same_bits
from support.onnx_node import CAPACITY, HEADS, INPUTS, KV_HEADS, OUTPUTS, SIZE, make_node
from support.onnx_sessions import (
    RELEASE,
    bind,
    library,
    make_model,
    make_session,
    onnx,
    onnxruntime,
    routes,
    run,
    stand_in,
)

ROOT = Path(__file__).parents[2]
DELEGATED = "own kernel got query on the device, total_sequence_length on the host and its stream"


def test_a_build_without_the_library_says_how_to_get_it(monkeypatch, tmp_path):
    monkeypatch.setattr(onepass.engines.onnxruntime, "_library_folder", lambda: tmp_path)
    with pytest.raises(FileNotFoundError, match=r"onnxruntime-cpp.*ONNXRUNTIME_ROOT"):
        onepass.onnxruntime_library()


def test_the_library_knows_the_whole_schema():
    """It cannot list a node's attributes, so it would ignore one whose name it lacks."""
    schemas = onnxruntime.capi.onnxruntime_pybind11_state.get_all_operator_schema()
    (schema,) = (each for each in schemas if each.name == "GroupQueryAttention")
    assert tuple(each.name for each in schema.inputs) == INPUTS[: len(schema.inputs)]
    assert tuple(each.name for each in schema.outputs) == OUTPUTS
    header = (ROOT / "integrations/onnxruntime/schema.h").read_text(encoding="utf-8")
    known = re.findall(r'\{"(\w+)", ORT_OP_ATTR_(\w+)(?:, (\d+))?\}', header)
    assert {name: kind for name, kind, since in known if int(since or 0) <= RELEASE} == {
        name: attribute.type.name for name, attribute in schema.attributes.items()
    }


@pytest.mark.parametrize("version", [b"1.33.0", b"1.100.0", b"2.0.0"])
def test_a_newer_release_keeps_its_own_kernels(version, capfd):
    """Without the runtime's table of functions, the library cannot have registered anything."""
    requests, text = [], ctypes.create_string_buffer(version)
    callbacks = [
        ctypes.CFUNCTYPE(None, ctypes.c_uint32)(requests.append),
        ctypes.CFUNCTYPE(ctypes.c_void_p)(lambda: ctypes.addressof(text)),
    ]
    api_base = (ctypes.c_void_p * 2)(*(ctypes.cast(each, ctypes.c_void_p) for each in callbacks))
    register = ctypes.CDLL(library()).RegisterCustomOps
    register.restype = ctypes.c_void_p
    assert register(None, api_base) is None
    assert not requests
    assert f"leaves all nodes to {version.decode()}'s own kernels" in capfd.readouterr().err


@pytest.mark.skipif(RELEASE < 30, reason="this release of ONNX Runtime lacks the option")
@pytest.mark.parametrize("capacity", [SIZE, CAPACITY], ids=["square", "oblong"])
def test_transposed_value_caches_are_honoured_or_refused(capacity, capfd):
    node = make_node([capacity], 1, past=capacity)

    def outputs_of(with_onepass):
        options = onnxruntime.SessionOptions()
        options.add_session_config_entry("session.gqa_value_layout", "BNHS")
        session = make_session(node.model(), with_onepass=with_onepass, options=options)
        inputs, outputs = node.tensors_on("cpu")
        inputs["past_value"] = inputs["past_value"].mT.contiguous()
        outputs["present_value"] = outputs["present_value"].mT.contiguous()
        run(session, inputs, outputs)
        return outputs

    expected = outputs_of(with_onepass=False)
    if RELEASE < 32:
        with pytest.raises(Exception, match="gqa_value_layout=BNHS needs ONNX Runtime"):
            outputs_of(with_onepass=True)
        return
    actual = outputs_of(with_onepass=True)
    assert routes(capfd) == ["onepass on the CPU"]
    assert_rows_close(actual["output"], expected["output"], steps=2)
    assert_same_bits(actual["present_value"], expected["present_value"])


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_output_keeps_its_inferred_shape(is_packed):
    node = make_node([9], 1).packed() if is_packed else make_node([9], 1)
    model = onnx.load_from_string(node.model())
    model.graph.output[0].type.tensor_type.ClearField("shape")
    batch, tokens, _ = model.graph.input[0].type.tensor_type.shape.dim
    batch.dim_param, tokens.dim_value = "batch", 1
    session = make_session(model.SerializeToString(), with_onepass=True)
    assert session.get_outputs()[0].shape == ["batch", 1, HEADS * SIZE]


def guide_examples():
    guide = (ROOT / "docs/onnxruntime.md").read_text(encoding="utf-8")
    return re.findall(r"```python\n(.*?)```", guide, re.DOTALL)


def test_the_guides_remedy_for_a_missing_import_works(monkeypatch, tmp_path):
    """The optimiser fuses these two nodes into an operator of com.microsoft."""
    x, y = torch.randn(4, 8), torch.empty(4, 8)
    nodes = [
        onnx.helper.make_node("Sigmoid", ["x"], ["gate"]),
        onnx.helper.make_node("Mul", ["x", "gate"], ["y"]),
    ]
    model = onnx.load_from_string(make_model(nodes, {"x": x}, {"y": y}))
    del model.opset_import[1]
    monkeypatch.chdir(tmp_path)
    onnx.save(model, "model.onnx")
    make_session("model.onnx", with_onepass=False)
    with pytest.raises(Exception, match=r"com.microsoft:QuickGelu\(-1\) is not a registered"):
        make_session("model.onnx", with_onepass=True)

    exec(guide_examples()[1], {})
    run(make_session("model.onnx", with_onepass=True), {"x": x}, {"y": y})
    torch.testing.assert_close(y, torch.nn.functional.silu(x))


def test_registering_twice_fails_as_the_guide_says():
    options = onnxruntime.SessionOptions()
    for _ in range(2):
        options.register_custom_ops_library(library())
    with pytest.raises(Exception, match="Domain already set in registry"):
        onnxruntime.InferenceSession(make_node([9], 1).model(), options, ["CPUExecutionProvider"])


def test_the_guides_example_runs_onepass(tmp_path, capfd):
    """It gets a process of its own, since this one may have the stand-in for a CUDA provider."""
    library()
    node = make_node([9], 1)
    (tmp_path / "model.onnx").write_bytes(node.model())
    torch.save(node.tensors_on("cpu"), tmp_path / "tensors.pt")
    program = f"""{guide_examples()[0]}
import sys, torch
sys.path.append({str(ROOT / "tests")!r})
from support.onnx_sessions import run
run(session, *torch.load("tensors.pt"))
"""
    subprocess.run([sys.executable, "-"], input=program.encode(), cwd=tmp_path, check=True)
    assert routes(capfd)[0].startswith("onepass on")


def test_it_needs_no_torch_and_outlives_its_sessions(tmp_path):
    node = make_node([1], 1, past=None)
    (tmp_path / "model.onnx").write_bytes(node.model())
    feeds = {name: (t.tolist(), str(t.numpy().dtype)) for name, t in node.inputs.items()}
    program = f"""
import numpy, onnxruntime
for _ in range(2):
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library({library()!r})
    session = onnxruntime.InferenceSession("model.onnx", options)
    feeds = {{name: numpy.array(*array) for name, array in {feeds}.items()}}
    assert (session.run(None, feeds)[0][..., :64] == feeds["value"][..., :64]).all()
    del session, options
"""
    subprocess.run([sys.executable, "-"], input=program.encode(), cwd=tmp_path, check=True)


def test_float32_still_moves_from_cuda_to_the_cpu(capfd):
    node = make_node([9], 1, torch.float32)
    expected = node.run("cuda", with_onepass=False, device="cpu")
    actual = node.run("cuda", with_onepass=True, device="cpu")
    log = capfd.readouterr().err
    assert re.search("goes to the built-in kernel: .*float32", log)
    assert "[E:" not in log  # A plugin provider only logs what its search for a kernel throws.
    assert_same_bits(actual["output"], expected["output"])


@pytest.mark.skipif(RELEASE < 32, reason="there the schema has version 0")
def test_cuda_still_fuses_the_projections_and_rope_into_the_node(tmp_path):
    node, make = make_node([9], 1).rotary(), onnx.helper.make_node
    widths = {"q": HEADS * SIZE, "k": KV_HEADS * SIZE, "v": KV_HEADS * SIZE}
    constants = {f"w{name}": torch.randn(8, width).half() for name, width in widths.items()}
    constants |= {name: node.inputs[name] for name in INPUTS[7:9]}
    inputs = {"x": torch.randn(1, 1, 8).half(), "positions": torch.tensor([[8]])}
    inputs |= {name: node.inputs[name] for name in INPUTS[3:7]}
    microsoft = partial(make, domain="com.microsoft")
    heads = {"num_heads": HEADS, "kv_num_heads": KV_HEADS}
    nodes = [
        *(make("MatMul", ["x", f"w{name}"], [name]) for name in "qkv"),
        *(microsoft("RotaryEmbedding", [n, "positions", *INPUTS[7:9]], [f"r{n}"]) for n in "qk"),
        microsoft("GroupQueryAttention", ["rq", "rk", "v", *INPUTS[3:7]], OUTPUTS[:3], **heads),
    ]
    model = make_model(nodes, inputs, node.outputs, constants)

    def operators(with_onepass):
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        make_session(model, "cuda", with_onepass=with_onepass, options=options)
        return sorted(each.op_type for each in onnx.load(tmp_path / "optimised.onnx").graph.node)

    assert "RotaryEmbedding" not in operators(with_onepass=False)
    assert operators(with_onepass=True) == operators(with_onepass=False)


def test_cuda_passes_the_rest_to_its_own_kernel_and_warns_once(capfd):
    node = make_node([9], 1).add({"local_window_size": 0})
    session = make_session(node.model(), "cuda", with_onepass=True)
    for expected in (["the built-in kernel: local_window_size is 0"], []):
        with pytest.raises(RuntimeError, match=DELEGATED):
            session.run_with_iobinding(bind(session, *node.tensors_on("cpu")))
        assert routes(capfd) == expected


@pytest.mark.skipif(RELEASE < 25, reason="this release of ONNX Runtime lacks quantised caches")
def test_cuda_keeps_a_quantised_first_prompt_for_its_own_kernel(capfd):
    node = make_node([9], 9).quantised(torch.int8, "PER_TENSOR")
    with pytest.raises(RuntimeError):  # The stand-in has no kernel that computes.
        node.run("cuda", with_onepass=True, device="cpu")
    assert routes(capfd)[0].endswith("attends to a first prompt before it is quantised")


@pytest.mark.skipif(cuda_problem() is None, reason="onepass can use this GPU")
def test_a_gpu_that_onepass_cannot_use_keeps_its_own_kernel(capfd):
    with pytest.raises(RuntimeError, match=DELEGATED):
        make_node([9], 1).run("cuda", with_onepass=True, device="cpu")
    assert routes(capfd)[0].startswith("the built-in kernel: gqa: ")


def long_decode():
    """So long that its keys are split, which takes workspace and counters."""
    node = make_node([20000], 1, past=20000)
    inputs, outputs = node.tensors_on("cuda")
    outputs |= {"present_key": inputs["past_key"], "present_value": inputs["past_value"]}
    return make_session(node.model(), "cuda", with_onepass=True), inputs, outputs


@pytest.mark.cuda
def test_workspace_goes_back_to_the_provider():
    session, inputs, outputs = long_decode()
    gc.collect()
    before = stand_in().stand_in_blocks_in_use()
    allocations = stand_in().stand_in_allocations()
    run(session, inputs, outputs)
    assert stand_in().stand_in_allocations() > allocations
    assert stand_in().stand_in_blocks_in_use() == before
    assert outputs["output"].isfinite().all()


@pytest.mark.cuda
def test_a_graph_captured_on_the_providers_stream_follows_the_lengths():
    session, inputs, outputs = long_decode()
    run(session, inputs, outputs)
    binding, graph = bind(session, inputs, outputs), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.ExternalStream(stand_in().stand_in_stream())):
        session.run_with_iobinding(binding)

    for length in (5, 12345):
        inputs["seqlens_k"].fill_(length - 1)
        graph.replay()
        replayed = outputs["output"].clone()
        outputs["output"].zero_()
        run(session, inputs, outputs)
        assert_same_bits(replayed, outputs["output"])
