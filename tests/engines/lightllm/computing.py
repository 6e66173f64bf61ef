"""Changes that make the engine's own products compute on the pretend GPU."""

import torch

from engines import pretend_triton
from onepass.bench.engines.lightllm.models import MODELS
from onepass.bench.engines.lightllm.weights import Weights

_KERNELS = (
    "_append_fused_shared_experts_kernel",
    "_block_scaled_block_gemm",
    "_moe_sum_reduce_kernel",
    "_per_token_group_quant_fp8",
    "_silu_and_mul_kernel_fast",
    "_tma_align_input_scale_kernel",
    "grouped_matmul_kernel",
    "moe_align2_kernel",
    "moe_align_fused_atomic_kernel",
    "moe_align_fused_small_token_kernel",
    "softmax_topk_kernel",
)

# The interpreter's time follows the number of tiles.
_LARGE_TILES = {
    "BLOCK_SIZE_M": 64,
    "BLOCK_SIZE_N": 256,
    "BLOCK_SIZE_K": 128,
    "GROUP_SIZE_M": 1,
    "num_stages": 1,
    "num_warps": 4,
}


def compute_products():
    """Run the engine's Triton kernels, which it uses throughout if it lacks sglang-kernel."""
    from lightllm.common.basemodel.triton_kernel.fused_moe import grouped_fused_moe, topk_select
    from lightllm.common.basemodel.triton_kernel.quantization import fp8act_quant_kernel
    from lightllm.common.quantization import deepgemm, w8a8
    from lightllm.utils import sgl_utils

    pretend_triton.interpret(*_KERNELS)
    sgl_utils.HAS_SGL_KERNEL = fp8act_quant_kernel.HAS_SGL_KERNEL = False
    topk_select.sgl_ops = None
    fp8act_quant_kernel.ceil_div = lambda count, size: -(-count // size)
    multiply = grouped_fused_moe.grouped_matmul.fn
    tiles = {"run_config": _LARGE_TILES}
    grouped_fused_moe.grouped_matmul = lambda *args, **kwargs: multiply(*args, **kwargs | tiles)
    grouped_fused_moe.triton_support_tensor_descriptor = lambda: False
    deepgemm._deepgemm_fp8_nt = _deep_gemm
    w8a8.cutlass_scaled_mm = _cutlass


def pass_queries():
    """Make full attention return its queries, where it would give zeros."""
    from lightllm.models.llama.layer_infer import transformer_layer_infer

    layer = transformer_layer_infer.LlamaTransformerLayerInfer
    layer._context_attention_kernel = layer._token_attention_kernel = lambda _, q, *__: q.clone()


def use_formats(formats):
    """Give each of these kinds of matrix a format of its own."""
    from lightllm.common.quantization import Quantcfg

    Quantcfg.get_quant_type = lambda _config, _layer, name: formats.get(name, "none")


def use_whole_head():
    """Keep every token's logit, where the launcher would leave two."""
    from lightllm.common.basemodel import TpPartBaseModel

    TpPartBaseModel.load_weights = lambda model, _: MODELS["qwen3.5"].draw_weights(
        Weights(model), for_comparing=True, free_routing=True
    )


def vary_weights():
    """Give each block of a weight a scale of its own, and make the experts' results large."""
    from lightllm.common.basemodel import TpPartBaseModel

    draw = TpPartBaseModel.load_weights

    def draw_and_vary(model, weights):
        draw(model, weights)
        for name, tensor in Weights(model).state_dict().items():
            if name.endswith("scale_inv"):
                tensor.mul_(torch.rand_like(tensor) + 0.5)
            elif ".experts." in name and tensor.element_size() > 1:
                tensor.mul_(4)

    TpPartBaseModel.load_weights = draw_and_vary


def _deep_gemm(tokens, weight, out):
    (x, x_scales), (codes, scales) = tokens, weight
    x = x.float() * x_scales.repeat_interleave(128, 1)
    out.copy_(x @ (codes.float() * torch.kron(scales.contiguous(), torch.ones(128, 128))).T)


def _cutlass(out, x, codes, x_scales, scales, _bias):
    _deep_gemm((x, x_scales), (codes.T, scales.T), out)
