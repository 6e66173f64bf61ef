"""The products of the engine's linear layers with the few tokens of a step.

`linear` may load a weight before the previous kernel has ended. So it gets only parameters, and
views of them, and never a tensor that a kernel of the step has made.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.fp8 import Quantized
from onepass.models.fused.projections import has_readable_rows
from onepass.projection import linear

# With more tokens, the engine's products are as fast as `linear` or faster.
MOST_TOKENS = 8

# GLM's layers gain for longer, since each of their calls also saves several small kernels.
MOST_FUSED_TOKENS = 32

# Each of these quantises a token in groups of 128, and leaves the weights as they were loaded.
_BLOCK_PRODUCTS = (
    "deepgemm_w8a8_block_fp8_linear_with_fallback",
    "flashinfer_deepgemm_w8a8_block_fp8_linear_with_fallback",
    "triton_w8a8_block_fp8_linear",
)
_PLAIN_HEADS = ("NoneType", "UnquantizedEmbeddingMethod", "UnquantizedLinearMethod")


def hooks(runner: Any) -> list[Hook]:
    """Replace each layer's product, so that the layer still allocates and sums as it likes."""
    from sglang.srt.layers.linear import LinearBase

    result, reason = [], "the model has no linear layer"
    for layer in runner.model.modules():
        try:
            if isinstance(layer, LinearBase):
                result.append(_layer_hook(layer, runner.dtype))
            elif type(layer).__name__ == "LogitsProcessor":
                result.append(_head_hook(layer))
        except UnservedError as error:
            reason = str(error)
    if not result:
        raise UnservedError(reason)
    return result


def takes(x: object, most_tokens: int = MOST_TOKENS) -> bool:
    """Return whether these are few tokens, in 16 bits and in rows that `linear` can read."""
    # The engine compiles some helpers, in which a branch on the size would split their graphs.
    if torch.compiler.is_compiling() or not isinstance(x, Tensor):
        return False
    return x.dim() == 2 and 0 < len(x) <= most_tokens and has_readable_rows(x)


def bind(x: Tensor, *parts: Any, **options: Any) -> partial[tuple[Tensor, ...]]:
    """Return one call for these layers or bare weights. It adds no layer's bias by itself."""
    ue8m0 = any(map(_rounds_scales, parts))
    weights = map(_weight, parts)
    return partial(linear, x, *weights, multiply_by_inverse=True, ue8m0=ue8m0, **options)


def require_plain(*layers: Any) -> None:
    """Leave the stage unless one call does all that these layers' forward passes would."""
    for layer in layers:
        _require_known_weight(layer)
        require_stock(layer, type(layer).__name__, "forward")
        if getattr(layer, "bias", None) is not None or getattr(layer, "gather_output", False):
            raise UnservedError("expected projections with neither a bias nor a collective")
    if len({_rounds_scales(layer) for layer in layers if _is_fp8(layer)}) > 1:
        raise UnservedError("expected projections that quantise their input alike")


def _layer_hook(layer: Any, dtype: torch.dtype) -> Hook:
    _require_known_weight(layer)
    weight = layer.weight
    if weight.dtype not in {dtype, torch.float8_e4m3fn}:
        raise UnservedError(f"expected weights of {dtype} or FP8, got {weight.dtype}")
    x = weight.new_empty((MOST_TOKENS, weight.shape[1]), dtype=dtype)
    require_support(bind(x, layer, bias=getattr(layer, "bias", None)))
    return Hook(layer.quant_method, "apply", _apply, partial(_serves_layer, layer, dtype))


def _serves_layer(
    known: Any, dtype: torch.dtype, layer: Any, x: Any, *_: object, **__: object
) -> bool:
    """Layers may share one method, and a fused norm may hand over tokens that it has quantised."""
    return takes(x) and layer is known and x.dtype == dtype


def _apply(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return bind(x, layer, bias=bias)()[0]


def _head_hook(processor: Any) -> Hook:
    require_stock(processor, "LogitsProcessor", "_compute_lm_head")
    return Hook(processor, "_compute_lm_head", partial(_logits, processor), _serves_head)


def _serves_head(x: Tensor, head: Any, bias: Tensor | None = None, **_: object) -> bool:
    """A draft model may get its head from the target after start-up, so each call is judged."""
    if not takes(x) or bias is not None:
        return False
    weight = getattr(head, "weight", None)
    is_plain = type(getattr(head, "quant_method", None)).__name__ in _PLAIN_HEADS
    return (
        is_plain
        and isinstance(weight, nn.Parameter)
        and (weight.dtype, weight.device) == (x.dtype, x.device)
        and has_readable_rows(weight)
    )


def _logits(
    processor: Any, x: Tensor, head: Any, _bias: None = None, *, out: Tensor | None = None
) -> Tensor:
    is_wide = processor.use_fp32_lm_head or processor.use_fp32_lm_head_output
    shape, dtype = (len(x), len(head.weight)), torch.float32 if is_wide else x.dtype
    # The engine offers a buffer, but goes on with whatever tensor it gets back.
    if out is None or (out.shape, out.dtype, out.stride(-1)) != (shape, dtype, 1):
        out = x.new_empty(shape, dtype=dtype)
    return linear(x, head.weight, out=out)[0]


def _require_known_weight(layer: Any) -> None:
    weight, method = getattr(layer, "weight", None), layer.quant_method
    # Anything but a parameter in the GPU's memory would have to be made or fetched for each call.
    if not isinstance(weight, nn.Parameter) or not weight.is_cuda or weight.dim() != 2:
        raise UnservedError("expected a matrix that stays on the GPU")
    if not _is_fp8(layer):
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


def _is_fp8(part: Any) -> bool:
    return not isinstance(part, Tensor) and part.weight.dtype == torch.float8_e4m3fn


def _weight(part: Any) -> Tensor | Quantized:
    """An update may rebind a layer's weights, so they are looked up for each call."""
    if _is_fp8(part):
        return part.weight, part.weight_scale_inv
    weight: Tensor = part if isinstance(part, Tensor) else part.weight
    return weight


def _rounds_scales(part: Any) -> bool:
    """The engine binds this choice to those of its products that honour the checkpoint's wish."""
    if not _is_fp8(part):
        return False
    product = part.quant_method.w8a8_block_fp8_linear
    return isinstance(product, partial) and bool(product.keywords.get("act_scale_ue8m0"))
