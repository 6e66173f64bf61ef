"""The dense feed-forward layers, where their weights are FP8 with a scale for each block."""

from functools import partial
from typing import Any

from torch import Tensor

from onepass.engines.lightllm.formats import require_known_format, rounding
from onepass.engines.products import STOCK_FFN_TOKENS
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.ffn import fp8_ffn


def hooks(runner: Any) -> list[Hook]:
    """Replace each dense layer's part between its collectives."""
    pairs = zip(runner.layers_infer, runner.trans_layers_weight, strict=True)
    result = [_hook(layer, weights) for layer, weights in pairs if not layer.is_moe]
    if not result:
        raise UnservedError("the model has no dense feed-forward layer")
    return result


def _hook(layer: Any, weights: Any) -> Hook:
    require_stock(layer, type(layer).__name__, "_ffn_tp")
    for projection in (weights.gate_up_proj, weights.down_proj):
        require_known_format(projection.quant_method)
        if projection.mm_param.weight_scale is None or projection.bias is not None:
            raise UnservedError("expected FP8 weights without a bias")
    x = weights.ffn_norm_weight_.weight.new_empty((2, layer.embed_dim_))
    require_support(_bind(x, weights))
    return Hook(layer, "_ffn_tp", _forward, _is_faster)


def _bind(x: Tensor, weights: Any) -> partial[Tensor]:
    packs = weights.gate_up_proj.mm_param, weights.down_proj.mm_param
    gate_up, down = ((pack.weight, pack.weight_scale) for pack in packs)
    return partial(fp8_ffn, x, gate_up, down, **rounding())


def _is_faster(input: Tensor, **_: object) -> bool:  # noqa: A002
    return len(input) not in STOCK_FFN_TOKENS


def _forward(input: Tensor, layer_weight: Any, **_: object) -> Tensor:  # noqa: A002
    return _bind(input, layer_weight)()
