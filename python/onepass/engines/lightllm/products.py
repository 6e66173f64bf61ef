"""The products of the engine's projections and of its LM head, for the few tokens of a step."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.engines.lightllm.formats import operand, require_known_format, rounding
from onepass.engines.products import MOST_TOKENS, hook_each, takes
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.projection import linear


def hooks(runner: Any) -> list[Hook]:
    """Replace each projection's product. The layers still sum the ranks' results."""
    projections = [
        holder
        for layer in (runner.pre_post_weight, *runner.trans_layers_weight)
        for name, holder in vars(layer).items()
        # The engine stores the delta rule's convolution as a projection, but never multiplies it.
        if hasattr(holder, "mm_param") and name != "linear_conv1d"
    ]
    makers = [*(partial(_projection_hook, each) for each in projections), _head_hook]
    return hook_each(makers, lambda make: make(runner))


def _projection_hook(projection: Any, runner: Any) -> Hook:
    method, pack = projection.quant_method, projection.mm_param
    require_known_format(method)
    require_stock(method, type(method).__name__, "apply")
    x = pack.weight.new_empty((MOST_TOKENS, projection.in_dim), dtype=runner.data_type)
    require_support(_bind(x, pack, None, projection.bias))
    return Hook(method, "apply", _apply, partial(_serves, projection))


def _bind(
    x: Tensor, pack: Any, out: Tensor | None, bias: Tensor | None
) -> partial[tuple[Tensor, ...]]:
    return partial(linear, x, operand(pack), bias=bias, out=out, **rounding())


def _serves(projection: Any, x: Tensor, pack: Any, *_: object, **__: object) -> bool:
    """Projections may share one method, of which only some have been asked about."""
    return takes(x) and pack is projection.mm_param


def _apply(
    x: Tensor, pack: Any, out: Tensor | None = None, *, bias: Tensor | None = None, **_: object
) -> Tensor:
    return _bind(x, pack, out, bias)()[0]


def _head_hook(runner: Any) -> Hook:
    """One call does the final norm, the product and the engine's copy into float32."""
    if runner.tp_world_size_ > 1:
        raise UnservedError("the ranks gather their logits with the tokens on the last axis")
    layer, weights = runner.post_infer, runner.pre_post_weight
    require_stock(layer, "LlamaPostLayerInfer", "_lm_head_and_gather", "_norm")
    require_stock(weights.final_norm_weight_, "NoTpGEMMANormWeight")
    require_stock(head := weights.lm_head_weight_, "LMHeadWeight")
    x = head.weight.new_empty((MOST_TOKENS, head.dim))
    require_support(_bind_head(x, weights, layer.eps_))
    return Hook(layer, "_lm_head_and_gather", partial(_logits, layer), _serves_head)


def _bind_head(x: Tensor, weights: Any, eps: float) -> partial[tuple[Tensor, ...]]:
    head, gain = weights.lm_head_weight_.weight, weights.final_norm_weight_.weight
    out = x.new_empty((len(x), len(head)), dtype=torch.float32)
    return partial(linear, x, head, norm_weight=gain, norm_eps=eps, out=out)


def _serves_head(x: Tensor, *_: object) -> bool:
    return takes(x)


def _logits(layer: Any, x: Tensor, _tokens: int, weights: Any, _state: object) -> Tensor:
    return _bind_head(x, weights, layer.eps_)()[0]
