"""The dense feed-forward layers, where their weights are FP8 with a scale for each block."""

from functools import partial
from typing import Any

from torch import Tensor

from onepass.engines import codes
from onepass.engines.products import STOCK_FFN_TOKENS, fp8_weight
from onepass.engines.sglang import products
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.ffn import fp8_ffn


def hooks(runner: Any) -> list[Hook]:
    """Replace the forward pass of each dense layer. The engine sums the ranks' results later."""
    modules = [layer.mlp for layer in runner.model.model.layers if not layer.is_layer_sparse]
    if not modules:
        raise UnservedError("the model has no dense feed-forward layer")
    for module in modules:
        require_stock(module, "DeepseekV2MLP", "forward")
        _require_block_scales(module.gate_up_proj)
        _require_block_scales(module.down_proj)
        weight = module.gate_up_proj.weight
        require_support(_bind(module, weight.new_empty((2, weight.shape[1]), dtype=runner.dtype)))
    return [Hook(module, "forward", partial(_forward, module), _is_faster) for module in modules]


def _require_block_scales(linear: Any) -> None:
    products.require_block_scales(linear)
    if scale_format := getattr(linear.quant_method.quant_config, "scale_fmt", None):
        raise UnservedError(f"untried with scales in {scale_format}")


def _bind(module: Any, x: Tensor) -> partial[Tensor]:
    return partial(
        fp8_ffn,
        codes.take(x),
        fp8_weight(module.gate_up_proj),
        fp8_weight(module.down_proj),
        limit=module.swiglu_limit,
        round_activation=False,
        multiply_by_inverse=True,
        dtype=x.dtype,
    )


def _is_faster(x: Tensor, *_: object) -> bool:
    return len(x) not in STOCK_FFN_TOKENS


def _forward(module: Any, x: Tensor, *_: object) -> Tensor:
    return _bind(module, x)()
