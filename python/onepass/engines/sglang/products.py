"""The products of the engine's linear layers with the few tokens of a step."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.engines import products
from onepass.engines.stage import Hook, UnservedError, require_stock
from onepass.projection import linear

# Each of these quantises a token in groups of 128, and leaves the weights as they were loaded.
_BLOCK_PRODUCTS = (
    "deepgemm_w8a8_block_fp8_linear_with_fallback",
    "flashinfer_deepgemm_w8a8_block_fp8_linear_with_fallback",
    "triton_w8a8_block_fp8_linear",
)
_PROCESSOR = "LogitsProcessor"


def hooks(runner: Any) -> list[Hook]:
    """Replace the product of each linear layer, and of the LM head."""
    from sglang.srt.layers.linear import LinearBase

    def hook(layer: Any) -> Hook:
        is_linear = isinstance(layer, LinearBase)
        return LAYERS.hook(layer, runner.dtype) if is_linear else _head_hook(layer)

    modules = runner.model.modules()
    layers = (x for x in modules if isinstance(x, LinearBase) or type(x).__name__ == _PROCESSOR)
    return products.hook_each(layers, hook)


def _head_hook(processor: Any) -> Hook:
    require_stock(processor, _PROCESSOR, "_compute_lm_head")
    return Hook(processor, "_compute_lm_head", partial(_logits, processor), _serves_head)


def _serves_head(x: Tensor, head: Any, bias: Tensor | None = None, **_: object) -> bool:
    return products.takes_head(x, head, bias)


def _logits(
    processor: Any, x: Tensor, head: Any, _bias: None = None, *, out: Tensor | None = None
) -> Tensor:
    is_wide = processor.use_fp32_lm_head or processor.use_fp32_lm_head_output
    shape, dtype = (len(x), len(head.weight)), torch.float32 if is_wide else x.dtype
    # The engine offers a buffer, but goes on with whatever tensor it gets back.
    if out is None or (out.shape, out.dtype, out.stride(-1)) != (shape, dtype, 1):
        out = x.new_empty(shape, dtype=dtype)
    return linear(x, head.weight, out=out)[0]


def _require_known_method(layer: Any) -> None:
    method = layer.quant_method
    if not products.is_fp8(layer):
        require_stock(method, "UnquantizedLinearMethod", "apply")
        return
    require_block_scales(layer)
    product = getattr(method.w8a8_block_fp8_linear, "func", method.w8a8_block_fp8_linear)
    if (name := getattr(product, "__name__", None)) not in _BLOCK_PRODUCTS:
        raise UnservedError(f"untried with FP8 weights that are laid out for {name}")


def require_block_scales(layer: Any) -> None:
    """Leave the stage unless the layer has FP8 weights with a scale for each 128 x 128 block."""
    method = layer.quant_method
    require_stock(method, "Fp8LinearMethod", "apply")
    is_repacked = method.use_marlin or method.use_mxfp8 or method.block_fp8_as_mxfp8
    if method.weight_block_size != [128, 128] or is_repacked:
        raise UnservedError("expected plain FP8 weights, with a scale for each 128 x 128 block")


def _rounding(layer: Any, _tokens: int) -> products.Rounding:
    """The engine binds this choice to those of its products that honour the checkpoint's wish."""
    product = layer.quant_method.w8a8_block_fp8_linear
    ue8m0 = isinstance(product, partial) and bool(product.keywords.get("act_scale_ue8m0"))
    return {"ue8m0": ue8m0, "multiply_by_inverse": True}


LAYERS = products.LinearLayers(_require_known_method, _rounding)
bind, require_plain = LAYERS.bind, LAYERS.require_plain
