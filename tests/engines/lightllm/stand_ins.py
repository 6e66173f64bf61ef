"""What LightLLM needs in place of a GPU's libraries, and which of its Triton kernels compute."""

import ctypes
import os
import threading
import uuid
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton.language as tl

from engines import absent, pretend_gpu, pretend_triton
from engines.pretend_gpu import returning
from onepass.bench.engines.lightllm.models import MODELS
from onepass.bench.engines.lightllm.weights import Weights
from onepass.engines import plugin

_PACKAGES = ("deep_gemm", "interegular", "librosa", "redis", "sgl_kernel", "soxr")

# The modules whose kernels compute. Attention, the experts and FP8 products give zeros.
_KERNELS = ("gather_token_id", "gen_*prefill_params", "mtp_utils", "multimodal_emb")
_DELTA_KERNELS = ("linear_att.*", "linear_att_copy", "norm.gated_rmsnorm")


def install():
    """Prepare this process, and those that it forks, to run the engine on the pretend GPU."""
    pretend_gpu.install()
    pretend_triton.install()
    pretend_triton.interpret_modules(*(f"*.triton_kernel.{x}" for x in _KERNELS + _DELTA_KERNELS))
    plugin.cuda_problem, plugin.compute_capability = returning(None), returning(90)
    _pretend_on_threads()
    _stay_on_loopback()
    absent.install(_PACKAGES, {"sgl_kernel.causal_conv1d_fwd": _convolve})

    from lightllm.common.basemodel.layer_weights.meta_weights import EmbeddingWeight, RMSNormWeight
    from lightllm.common.basemodel.triton_kernel.fused_moe import grouped_fused_moe
    from lightllm.server.router.model_infer import model_rpc
    from lightllm.utils import tensor_utils

    # The interpreter would be far slower than the engine's own PyTorch.
    RMSNormWeight._cuda_forward = RMSNormWeight._native_forward
    EmbeddingWeight._cuda_forward = lambda table, input_ids, **_: table._native_forward(input_ids)
    torch.Generator = partial(_on_cpu, torch.Generator)  # The warm-up makes one for its tokens.
    # This operator has no implementation for the CPU, so its Python runs by itself.
    torch.ops.lightllm.inplace_fused_experts_impl = grouped_fused_moe.inplace_fused_experts_impl
    _adapt_delta_kernels()
    tensor_utils.ptr_to_tensor = _bytes_at
    model_rpc._generate_unix_socket_path = lambda: _servers_file(uuid.uuid4().hex)
    _keep_what_graphs_are_given()


def _keep_what_graphs_are_given():
    """A prefill graph begins by allocating what is filled outside it. A replay would zero that."""
    from lightllm.common.basemodel.infer_struct import InferStateInfo
    from lightllm.common.basemodel.prefill_cuda_graph import PrefillCudaGraph

    def forgetting_allocations(function):
        def call(*args, **kwargs):
            pretend_gpu.Graph.capturing.launches.clear()
            return function(*args, **kwargs)

        return call

    capture = PrefillCudaGraph._capture_prefill
    add_break = InferStateInfo.prefill_cuda_graph_add_cpu_runnning_func
    InferStateInfo.prefill_cuda_graph_add_cpu_runnning_func = forgetting_allocations(add_break)
    PrefillCudaGraph._capture_prefill = lambda graphs, prefill_func, **inputs: capture(
        graphs, forgetting_allocations(prefill_func), **inputs
    )


def _stay_on_loopback():
    """The engine's metrics, its profiler and its ranks' store would listen on every interface."""
    from rpyc.utils.server import Server

    listen, join = Server.__init__, dist.init_process_group

    def listen_on_loopback(server, service, **options):
        address = {} if "socket_path" in options else {"hostname": "127.0.0.1"}
        listen(server, service, **options | address)

    def join_through_a_file(_backend, **options):
        store = {"init_method": f"file://{_servers_file('store')}"}
        join(**options | (store if "init_method" in options else {}))

    Server.__init__, dist.init_process_group = listen_on_loopback, join_through_a_file


def _pretend_on_threads():
    """A worker builds its model on one thread, and runs it on two others."""
    run = threading.Thread.run

    def enter_modes_and_run(thread):
        pretend_gpu.enter_modes()
        run(thread)

    threading.Thread.run = enter_modes_and_run


def _on_cpu(make, **_):
    return make()


def _adapt_delta_kernels():
    from lightllm.common.basemodel.triton_kernel.linear_att import mtp_fused_recurrent
    from lightllm.common.basemodel.triton_kernel.linear_att.fla import ops

    # They bind some of Triton's functions as they are imported, before it can interpret those.
    ops.solve_tril.is_tma_supported = False
    for module in (ops.chunk_delta_h, ops.chunk_o, ops.fused_recurrent, ops.op):
        module.exp = lambda x: tl.exp(x)  # noqa: PLW0108
    # The interpreter's time goes by blocks. These use `min` only to cut a head into up to 16.
    ops.fused_recurrent.min = mtp_fused_recurrent.min = max


def use_random_weights(name):
    """Draw the weights of this one of the benchmark's models, in place of loading a checkpoint."""
    from lightllm.common.basemodel import TpPartBaseModel

    def draw(model, _weights):
        MODELS[name].draw_weights(Weights(model), for_comparing=True, free_routing=True)

    TpPartBaseModel.load_weights = draw


def _servers_file(name):
    """Return a path with the server's unique name, by which its leftovers are found."""
    return f"/tmp/{os.environ['LIGHTLLM_UNIQUE_SERVICE_NAME_ID']}_{name}"


def _bytes_at(address, size):
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=torch.uint8)


def _convolve(x, weight, bias, histories, offsets, slots, has_history, _silu, _padding):
    """Do sglang-kernel's causal convolution, in place on ``[channels, tokens]``."""
    sequences = x.split(offsets.diff().tolist(), dim=1)
    for tokens, slot, continues in zip(sequences, slots.tolist(), has_history, strict=True):
        inputs = torch.cat([histories[slot].where(continues, 0), tokens], dim=1)
        histories[slot] = inputs[:, -3:]
        sums = F.conv1d(inputs.float(), weight.float()[:, None], bias, groups=len(x))
        tokens.copy_(F.silu(sums))
