"""The routers: a gate's product and the top-k after it, in one call.

An MoE layer calls its gate, and hands the logits to its router beside the gate's input. So the
gate's hook computes nothing, and the router's does it all if it gets no logits.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.engines.products import MOST_ROUTED_TOKENS, takes
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.engines.vllm import experts
from onepass.engines.vllm.runner import Runner
from onepass.mixture import route

_GROUPED_ROUTER = "GroupedTopKRouter"


@dataclass(frozen=True)
class Router:
    """Takes the place of a router's top-k.

    Attributes:
        layer: The MoE layer.
        formula: Keyword arguments of ``route``.
        token_count: The number of real tokens in the target model's batch, on the device.
    """

    layer: Any
    formula: dict[str, Any]
    token_count: Tensor

    def __call__(self, x: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        """Return the weights and the ids. Padding has no routes wherever the engine's has none."""
        from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask

        # The engine's kernels read a mask, which is true from that count on. A draft has none.
        is_masked = get_moe_padding_mask(len(x)) is not None
        return self.bind(x)(token_count=self.token_count if is_masked else None)

    def bind(self, x: Tensor) -> partial[tuple[Tensor, Tensor]]:
        """Return the call of the operation."""
        return partial(route, x, self.layer.gate.weight, **self.formula)

    def stock_logits(self, x: Tensor) -> Any:
        """Return the engine's own logits."""
        return type(self.layer.gate).forward(self.layer.gate, x)[0]

    def stock_routes(self, x: Tensor, _logits: None, *args: Any, **kwargs: Any) -> Any:
        """Return the engine's own weights and ids."""
        router = self.layer.router
        return type(router)._compute_routing(router, x, self.stock_logits(x), *args, **kwargs)


def hooks(runner: Runner) -> list[Hook]:
    """Replace each layer's gate and top-k. The router still records and converts the ids."""
    return [hook for layer in experts.layers(runner) for hook in _layer_hooks(runner, layer)]


def _layer_hooks(runner: Runner, layer: Any) -> list[Hook]:
    gate, dtype = layer.gate, runner.config.model_config.dtype
    formula = {**_formula(layer.router), "round_logits": _rounds_logits(gate, dtype)}
    # Every entry after the batch's last request repeats the number of its tokens.
    router = Router(layer, formula, runner.engine.input_buffers.query_start_loc[-1])
    x = gate.weight.new_empty((MOST_ROUTED_TOKENS, gate.weight.shape[1]))
    require_support(partial(router.bind(x), token_count=router.token_count))
    serves = partial(takes, most_tokens=MOST_ROUTED_TOKENS)
    return [
        Hook(gate, "forward", lambda _: (None, None), serves),
        Hook(
            layer.router, "_compute_routing", router, _lacks_logits, reference=router.stock_routes
        ),
    ]


def _formula(router: Any) -> dict[str, Any]:
    is_grouped = type(router).__name__ == _GROUPED_ROUTER
    require_stock(router, _GROUPED_ROUTER if is_grouped else "FusedTopKRouter", "_compute_routing")
    formula = {"k": router.top_k, "score": router.scoring_func, "normalize": router.renormalize}
    if not is_grouped:
        return formula
    # Without a bias, the engine ranks a group by its best expert alone.
    if router.scoring_func != "sigmoid" or router.e_score_correction_bias is None:
        raise UnservedError(f"untried with this form of {router.scoring_func} routing")
    if router.num_fused_shared_experts:
        raise UnservedError("untried with a fused shared expert")
    return formula | {
        "bias": router.e_score_correction_bias,
        "scale": router.routed_scaling_factor,
        "groups": router.num_expert_group,
        "top_groups": router.topk_group,
    }


def _rounds_logits(gate: Any, dtype: torch.dtype) -> bool:
    """Only a bfloat16 gate that is asked for float32 logits returns its sums as they are."""
    require_stock(gate, "GateLinear", "forward")
    if not gate.is_unquantized or gate.weight.dtype != dtype or gate.bias is not None:
        raise UnservedError(f"expected a gate of {dtype}, without a bias")
    return not gate.allow_cublas_router_gemm


def _lacks_logits(_x: Tensor, logits: Tensor | None, *_: object, **__: object) -> bool:
    return logits is None
