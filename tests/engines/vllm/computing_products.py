"""Makes the engine's linear layers, routers and experts compute, so that they can be compared.

Its own PyTorch code stands in for its top-k, its activations and its quantisation. The matrix
products, and FlashInfer's quantisation, are written here.
"""

import os
from types import SimpleNamespace

import torch

from engines import pretend_gpu, pretend_triton
from engines.vllm import serving, stand_ins

_FUSED_MOE = "vllm.model_executor.layers.fused_moe"


def run_products():
    """Replace the kernels that those layers call."""
    from vllm.utils import deep_gemm

    os.environ["VLLM_USE_FUSED_MOE_GROUPED_TOPK"] = "0"
    deep_gemm._lazy_init()  # It binds the package's functions only while none is bound.
    deep_gemm._fp8_gemm_nt_impl = _multiply_as_deep_gemm
    stand_ins.replace(_REPLACED)
    pretend_triton.interpret("_fused_eh_norm_kernel")


def draw_inputs():
    """Give each of those layers a random input, since the kernels before it may do nothing."""
    serving.wrap(serving._Probe, "draw_weights", _draw_weights_and_inputs)


def _draw_weights_and_inputs(draw, probe, model):
    from vllm.model_executor.layers.linear import LinearBase

    draw(probe, model)
    for name, module in model.named_modules():
        is_alone = isinstance(module, LinearBase) and ".mlp." not in name
        if is_alone or name.endswith((".mlp", "logits_processor")) or hasattr(module, "eh_proj"):
            module.register_forward_pre_hook(_draw_input)
        elif type(module).__name__ == "ParallelLMHead":
            module.weight.normal_(0, 0.02)


def _draw_input(_module, args):
    """The values are so large that a SwiGLU's limit matters."""
    for x in args:
        if torch.is_tensor(x) and x.is_floating_point():
            x.normal_(0, 16)


def _quantize(x, codes, scales, group_size, _floor, _least, _most, ue8m0, *_):
    from vllm.model_executor.layers.quantization.input_quant_fp8 import QuantFP8

    options = SimpleNamespace(group_size=group_size, use_ue8m0=ue8m0, column_major_scales=False)
    new_codes, new_scales = QuantFP8._quantize_group_native(options, x)
    codes.copy_(new_codes)
    scales.copy_(new_scales)


def _activate(out, gate_up, limit=torch.inf, *_):
    """The engine's kernels round the SiLU to the input's type once, as its plain module does."""
    from vllm.model_executor.layers.activation import SiluAndMul

    gate, up = gate_up.chunk(2, -1)
    clamped = torch.cat([gate.clamp(max=limit), up.clamp(-limit, limit)], -1)
    out.copy_(SiluAndMul.forward_native(clamped))


def _activate_and_quantize(*args, **kwargs):
    codes, gate_up, scales, group_size, *_ = *args, *kwargs.values()
    activations = torch.empty(codes.shape)
    _activate(activations, gate_up.float())
    _quantize(activations, codes, scales, group_size, None, None, None, False)


def _softmax_top_k(weights, ids, _rows, logits, normalize, _bias, is_padding):
    from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk

    k = ids.shape[1]
    routes = grouped_topk(logits, logits.float(), k, normalize, 1, 1, is_padding=is_padding)
    for out, result in zip((weights, ids), routes, strict=True):
        out.copy_(result)


def _widen(values, scales, rows_per_scale):
    if scales is None:
        return values.float()
    blocks = scales.repeat_interleave(rows_per_scale, 0)[: len(values)]
    return values.float() * blocks.repeat_interleave(128, 1)


def _multiply(x, x_scales, weight, weight_scales):
    return _widen(x, x_scales, 1) @ _widen(weight, weight_scales, 128).T


def _multiply_as_deep_gemm(x, weight, out, **_):
    out.copy_(_multiply(*x, *weight))


def _multiply_as_cutlass(out, x, weight, x_scales, weight_scales, _bias):
    out.copy_(_multiply(x, x_scales, weight.T, weight_scales.T))


def _multiply_as_flashinfer(*, weight, weight_scale, out_dtype, **others):
    """It is compiled with fast arithmetic, which divides by multiplying with a reciprocal."""
    groups = others["input"].float().unflatten(1, (-1, 128))
    largest = groups.abs().amax(2, keepdim=True).clamp(min=1e-10)
    codes = (groups * (448 * largest.reciprocal())).to(weight.dtype).flatten(1)
    return _multiply(codes, largest[..., 0] / 448, weight, weight_scale).to(out_dtype)


def _assign(ids, _config, _tokens, _k, _experts, expert_map, **_):
    """Give each route a block of its own, as the engine does for few tokens."""
    return None, _local_ids(ids, expert_map).flatten(), None


def _local_ids(ids, expert_map):
    return ids if expert_map is None else expert_map[ids].where(ids >= 0, -1)


def _multiply_by_expert(x, matrices, out, x_scales, scales, weights, _order, ids, *args, **_):
    _count, is_weighted, k, _config = args

    def kernel():
        results = out.view(len(ids), -1).zero_()
        for expert in ids[ids >= 0].unique():
            (routes,) = torch.where(ids == expert)
            tokens = x[routes // k], None if scales is None else x_scales[routes // k]
            y = _multiply(*tokens, matrices[expert], None if scales is None else scales[expert])
            results[routes] = (y * weights.view(-1, 1)[routes] if is_weighted else y).to(out.dtype)

    pretend_gpu.launch(kernel)


_REPLACED = {
    "flashinfer.gemm.fp8_blockscale_gemm_sm90": _multiply_as_flashinfer,
    "torch.ops._C.cutlass_scaled_mm": _multiply_as_cutlass,
    "torch.ops._C.per_token_group_fp8_quant": _quantize,
    "torch.ops._C.silu_and_mul": _activate,
    "torch.ops._C.silu_and_mul_per_block_quant": _activate_and_quantize,
    "torch.ops._C.silu_and_mul_with_clamp": _activate,
    "torch.ops._moe_C.moe_sum": lambda routes, out, *_: torch.sum(routes, 1, out=out),
    "torch.ops._moe_C.topk_softmax": _softmax_top_k,
    f"{_FUSED_MOE}.experts.triton_moe._prepare_expert_assignment": _assign,
    f"{_FUSED_MOE}.experts.triton_moe.invoke_fused_moe_triton_kernel": _multiply_by_expert,
}
