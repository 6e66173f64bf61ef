"""The routers: the experts' gate and top-k in one call, and the shared expert's gate in another.

A layer calls both gates, and hands their logits to its top-k beside their input. So the gates'
hooks compute nothing, and the top-k's does it all if it gets no logits.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.engines.lightllm.experts import sparse_layers
from onepass.engines.products import MOST_ROUTED_TOKENS, takes
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.mixture import route

# The weights and ids of all routes, and the ids without the shared expert's.
_Routes = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Router:
    """Takes the place of a layer's top-k. ``formula`` holds keyword arguments of ``route``."""

    weights: Any
    formula: dict[str, Any]

    def __call__(self, input_tensor: Tensor, **_: object) -> _Routes:
        """Return the routes, of which the last goes to the shared expert."""
        weights, ids = self.bind(input_tensor)()
        self.bind_shared(input_tensor, weights[:, -1:])()
        return weights, ids, ids[:, :-1]

    def bind(self, x: Tensor) -> partial[Any]:
        """Return the call that makes all but the shared expert's weight."""
        gate = self.weights.moe_gate.mm_param.weight
        return partial(route, x, gate, shared_weight=1.0, round_logits=True, **self.formula)

    def bind_shared(self, x: Tensor, out: Tensor) -> partial[Any]:
        """Return the call for that weight, which is the sigmoid score of a router's only expert."""
        gate = self.weights.shared_expert_gate.mm_param.weight
        ids = torch.empty_like(out, dtype=torch.int32)
        return partial(route, x, gate, 1, normalize=False, round_logits=True, out=(out, ids))

    def stock_routes(self, input_tensor: Tensor, **options: Any) -> _Routes:
        """Return what the engine's gates and top-k make of these tokens."""
        kernels = self.weights.experts.fuse_moe_impl
        options["router_logits"] = stock_logits(self.weights.moe_gate, input_tensor)
        options["shared_expert_gate"] = stock_logits(self.weights.shared_expert_gate, input_tensor)
        routes: _Routes = type(kernels)._select_experts(kernels, input_tensor, **options)
        return routes


def hooks(runner: Any) -> list[Hook]:
    """Replace each layer's two gates and its top-k."""
    return [hook for layer in sparse_layers(runner) for hook in _layer_hooks(*layer)]


def stock_logits(gate: Any, x: Tensor) -> Tensor:
    """Return the engine's own product, whichever stages have hooked the gate."""
    logits: Tensor = type(gate.quant_method).apply(gate.quant_method, x, gate.mm_param)
    return logits


def _layer_hooks(layer: Any, weights: Any) -> list[Hook]:
    experts, gates = weights.experts, (weights.moe_gate, weights.shared_expert_gate)
    require_stock(layer, type(layer).__name__, "_moe_ffn_tp")
    require_stock(experts.fuse_moe_impl, "FuseMoeTriton", "_select_experts")
    for gate in gates:
        require_stock(gate, "ROWMMWeight", "mm")
        require_stock(gate.quant_method, "NoQuantization")
    if experts.scoring_func != "softmax":
        raise UnservedError(f"untried with {experts.scoring_func} routing")
    formula = {
        "k": layer.num_experts_per_tok,
        "score": "softmax",
        "normalize": layer.norm_topk_prob,
        "scale": experts.routed_scaling_factor,
    }
    router = Router(weights, formula)
    x = gates[0].mm_param.weight.new_empty((MOST_ROUTED_TOKENS, experts.hidden_size))
    routes = x.new_empty((len(x), layer.num_experts_per_tok + 1), dtype=torch.float32)
    require_support(router.bind(x))
    require_support(router.bind_shared(x, routes[:, -1:]))
    top_k = Hook(
        experts.fuse_moe_impl,
        "_select_experts",
        router,
        _lacks_logits,
        reference=router.stock_routes,
    )
    return [*(Hook(gate, "mm", lambda _x: None, _serves) for gate in gates), top_k]


def _serves(x: Tensor) -> bool:
    return takes(x, MOST_ROUTED_TOKENS)


def _lacks_logits(router_logits: Tensor | None, **_: object) -> bool:
    return router_logits is None
