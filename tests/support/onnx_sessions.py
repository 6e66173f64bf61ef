"""ONNX Runtime sessions that take torch tensors, with or without onepass's custom-op library.

A session's ``provider`` is "cpu", or "cuda" for the stand-in of tests/engines/stand_in.
"""

import ctypes
import functools
import os
from pathlib import Path

import pytest
import torch

import onepass

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

RELEASE = int(onnxruntime.__version__.split(".")[1])
ONNX_TYPES = {
    torch.float32: onnx.TensorProto.FLOAT,
    torch.float16: onnx.TensorProto.FLOAT16,
    torch.bfloat16: onnx.TensorProto.BFLOAT16,
    torch.float8_e4m3fn: onnx.TensorProto.FLOAT8E4M3FN,
    torch.int8: onnx.TensorProto.INT8,
    torch.uint8: onnx.TensorProto.UINT8,
    torch.int32: onnx.TensorProto.INT32,
    torch.int64: onnx.TensorProto.INT64,
}
_VERBOSE = 0

os.environ["ONEPASS_ORT"] = "all"  # The tests are of what onepass can run, on any GPU.


def library():
    try:
        return onepass.onnxruntime_library()
    except FileNotFoundError as error:
        pytest.skip(str(error))


@functools.cache
def stand_in():
    """Register the stand-in provider, and return its library for the functions that it exports.

    From then on, any session of this process that names the CUDA provider gets the stand-in.
    """
    path = Path(library()).with_name("libonepass_stand_in.so")
    if not path.exists():
        pytest.skip("`make test` builds the stand-in provider, if it finds the CUDA toolkit")
    onnxruntime.register_execution_provider_library("stand_in", str(path))
    exports = ctypes.CDLL(str(path))
    exports.stand_in_stream.restype = ctypes.c_void_p
    exports.stand_in_blocks_in_use.restype = ctypes.c_size_t
    return exports


def make_model(nodes, inputs, outputs, constants=()):
    """``inputs`` and ``outputs`` map names to tensors. Only a row's width is a fixed size."""
    helper = onnx.helper

    def shape_of(tensor):
        shape = [None] * tensor.dim()
        return [*shape[1:], tensor.shape[-1]] if tensor.dim() > 2 else shape

    def declare(tensors):
        return [
            helper.make_tensor_value_info(name, ONNX_TYPES[tensor.dtype], shape_of(tensor))
            for name, tensor in tensors.items()
        ]

    initialisers = [
        onnx.numpy_helper.from_array(tensor.numpy(), name)
        for name, tensor in dict(constants).items()
    ]
    graph = helper.make_graph(nodes, "test", declare(inputs), declare(outputs), initialisers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def make_session(model, provider="cpu", *, with_onepass, options=None):
    options = options or onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    if with_onepass:
        options.register_custom_ops_library(library())
    if provider == "cpu":
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    stand_in()
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_vendor == "onepass"]
    options.add_provider_for_devices(devices, {})
    return onnxruntime.InferenceSession(model, options, enable_fallback=False)


def bind(session, inputs, outputs):
    """Bind contiguous tensors where they are, so that an output can be an input's buffer."""
    binding = session.io_binding()
    for attach, tensors in ((binding.bind_input, inputs), (binding.bind_output, outputs)):
        for name, tensor in tensors.items():
            assert tensor.is_contiguous(), name
            # An empty tensor has no address, and ONNX Runtime wants one.
            address = tensor.data_ptr() or 256
            attach(name, tensor.device.type, 0, ONNX_TYPES[tensor.dtype], tensor.shape, address)
    return binding


def _finish_gpu_work():
    """PyTorch and the provider use different streams."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def run(session, inputs, outputs):
    """Run into ``outputs``, and log to standard error where each node went."""
    options = onnxruntime.RunOptions()
    options.log_severity_level = _VERBOSE
    _finish_gpu_work()
    session.run_with_iobinding(bind(session, inputs, outputs), options)
    _finish_gpu_work()


def routes(capfd):
    """Return the kernels that the library has logged since the last call, in order."""
    lines = capfd.readouterr().err.splitlines()
    lines = [line.removesuffix("\x1b[m") for line in lines if "onepass: node" in line]
    return [line.partition("' goes to ")[2] for line in lines]


def onepass_route(provider):
    return "onepass on CUDA" if provider == "cuda" else "onepass on the CPU"
