"""The input of the MTP draft layer: two norms and a projection.

The layer hands the result of one function, its norms, straight to the projection. So that
function's hook computes nothing and returns the whole call, which the projection's hook makes.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.engines.vllm.runner import Runner
from onepass.norm import MAX_FUSED_TOKENS, mtp_project

_LAYER = "Glm5NextMultiTokenPredictorLayer"


def hooks(runner: Runner) -> list[Hook]:
    """Replace the norms and the projection of each draft layer."""
    layers = runner.modules(_LAYER)
    if not layers:
        raise UnservedError(f"the model has no {_LAYER}")
    return [hook for layer in layers for hook in _layer_hooks(layer)]


def _layer_hooks(layer: Any) -> list[Hook]:
    require_stock(layer, _LAYER, "forward")
    module, norm, projection = sys.modules[type(layer).__module__], layer.enorm, layer.eh_proj
    if type(projection) is not nn.Linear or projection.bias is not None:
        raise UnservedError("expected a plain 16-bit projection")
    x = norm.weight.new_empty((2, len(norm.weight)))
    bind, gains = partial(_bind, projection), (norm.weight, layer.hnorm.weight)
    require_support(bind(x[:, 0].long(), x, x, *gains, norm.variance_epsilon))
    stock = partial(_stock_projection, module.fused_eh_norm, projection)
    return [
        Hook(module, "fused_eh_norm", bind, partial(_serves, norm)),
        Hook(projection, "forward", lambda call: call(), callable, reference=stock),
    ]


def _bind(
    projection: nn.Linear,
    positions: Tensor,
    embeddings: Tensor,
    hidden: Tensor,
    embedding_weight: Tensor,
    hidden_weight: Tensor,
    eps: float,
) -> partial[Tensor]:
    inputs = embeddings, hidden, embedding_weight, hidden_weight
    return partial(mtp_project, *inputs, projection.weight, eps, positions=positions)


def _serves(
    norm: Any, positions: Tensor, _x: Tensor, _hidden: Tensor, gain: Tensor, *_: Any
) -> bool:
    """Every layer in the process calls the same function, so the weight tells whose call it is."""
    return gain is norm.weight and len(positions) <= MAX_FUSED_TOKENS


def _stock_projection(
    normalize: Callable[..., Tensor], projection: nn.Linear, call: partial[Tensor]
) -> Tensor:
    *inputs, _weight, eps = call.args
    return nn.Linear.forward(projection, normalize(call.keywords["positions"], *inputs, eps))
