"""The routed experts and the shared one among them, in place of the engine's Triton kernels."""

from functools import partial
from typing import Any

from torch import Tensor

from onepass.engines.lightllm.formats import operand, require_known_format, rounding
from onepass.engines.products import EXPERT_BATCHES
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.mixture import moe


def hooks(runner: Any) -> list[Hook]:
    """Replace the step after each layer's top-k. The layer still sums the ranks' results."""
    return [_hook(weights.experts) for _, weights in sparse_layers(runner)]


def sparse_layers(runner: Any) -> list[tuple[Any, Any]]:
    """Return each layer that has experts, with its weights, or leave the stage."""
    pairs = zip(runner.layers_infer, runner.trans_layers_weight, strict=True)
    layers = [(layer, weights) for layer, weights in pairs if hasattr(weights, "experts")]
    if not layers:
        raise UnservedError("the model has no routed experts")
    for _, weights in layers:
        if weights.experts.enable_ep_moe:
            raise UnservedError("untried with an all-to-all")
        require_stock(weights.experts, "FusedMoeWeight", "experts")
    return layers


def _hook(experts: Any) -> Hook:
    require_known_format(experts.quant_method)
    require_stock(experts.fuse_moe_impl, "FuseMoeTriton", "_fused_experts")
    tokens = partial(experts.w2.weight.new_empty, dtype=experts.data_type_)
    routes = experts.num_experts_per_tok + experts.num_fused_shared_experts
    for count in EXPERT_BATCHES:
        x, weights = tokens((count, experts.hidden_size)), tokens((count, routes)).float()
        require_support(_bind(x, experts.w13, experts.w2, weights, weights.int()))
    return Hook(experts.fuse_moe_impl, "_fused_experts", _forward, pools=_overwritten)


def _bind(x: Tensor, gate_up: Any, down: Any, weights: Tensor, ids: Tensor) -> partial[Tensor]:
    """The engine's layers ignore what is returned, and find the result in place of the tokens."""
    return partial(moe, x, weights, ids, operand(gate_up), operand(down), out=x, **rounding())


def _forward(
    input_tensor: Tensor, w13: Any, w2: Any, topk_weights: Tensor, topk_ids: Tensor, **_: object
) -> Tensor:
    return _bind(input_tensor, w13, w2, topk_weights, topk_ids)()


def _overwritten(input_tensor: Tensor, **_: object) -> list[Tensor]:
    return [input_tensor]
