"""The products of the engine's linear layers with the few tokens of a step."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.engines import products
from onepass.engines.stage import Hook, UnservedError, require_stock
from onepass.engines.vllm.runner import Runner
from onepass.projection import linear

# This method has widened a checkpoint's FP8 weight to 16 bits, and leaves the product to another.
_WIDENING_METHOD = "DequantLinearMethod"

# This kernel gives fewer than 32 tokens to FlashInfer, which quantises them itself, and more to
# DeepGEMM.
_SWITCHING_KERNEL = "FlashInferFp8DeepGemmDynamicBlockLinearKernel"
_DEEP_GEMM_TOKENS = 32

# Each of these quantises a token in groups of 128, and keeps a checkpoint's layout. DeepGEMM's may
# requantise the weights to scales that are powers of two. On Blackwell it packs those into int32,
# which our operations refuse.
_BLOCK_KERNELS = (
    _SWITCHING_KERNEL,
    "DeepGemmFp8BlockLinearKernel",
    "CutlassFp8BlockLinearKernel",
    "TritonFp8BlockLinearKernel",
)


def hooks(runner: Runner) -> list[Hook]:
    """Replace the product of each linear layer, and of the LM head."""
    hook = partial(LAYERS.hook, dtype=runner.config.model_config.dtype)
    heads = [_head_hook(processor) for processor in runner.modules("LogitsProcessor")]
    return products.hook_each(runner.modules("LinearBase"), hook) + heads


def _head_hook(processor: Any) -> Hook:
    require_stock(processor, "LogitsProcessor", "_apply_head")
    return Hook(processor, "_apply_head", partial(_logits, processor), partial(_serves, processor))


def _serves(processor: Any, head: Any, x: Tensor, bias: Tensor | None) -> bool:
    dtypes = (None, x.dtype, torch.float32)
    return products.takes_head(x, head, bias) and processor.head_dtype in dtypes


def _logits(processor: Any, head: Any, x: Tensor, _bias: None) -> Tensor:
    out = x.new_empty((len(x), len(head.weight)), dtype=processor.head_dtype or x.dtype)
    return linear(x, head.weight, out=out)[0]


def _require_known_method(layer: Any) -> None:
    method = layer.quant_method
    if not products.is_fp8(layer):
        if type(method).__name__ == _WIDENING_METHOD:
            require_stock(method, _WIDENING_METHOD, "apply")
            method = method.bf16_method
        require_stock(method, "UnquantizedLinearMethod", "apply")
        return
    require_stock(method, "Fp8LinearMethod", "apply")
    if list(method.weight_block_size or ()) != [128, 128]:
        raise UnservedError("expected FP8 weights with a scale for each 128 x 128 block")
    if (name := type(method.fp8_linear).__name__) not in _BLOCK_KERNELS:
        raise UnservedError(f"untried with FP8 weights that are laid out for {name}")
    require_stock(method.fp8_linear, name, "apply_weights")


def _rounding(layer: Any, tokens: int) -> products.Rounding:
    kernel = layer.quant_method.fp8_linear
    if type(kernel).__name__ == _SWITCHING_KERNEL:
        if tokens < _DEEP_GEMM_TOKENS:
            return {"multiply_by_inverse": True}
        kernel = kernel.fallback
    return {"ue8m0": kernel.quant_fp8.use_ue8m0}


LAYERS = products.LinearLayers(_require_known_method, _rounding)
bind, require_plain = LAYERS.bind, LAYERS.require_plain
