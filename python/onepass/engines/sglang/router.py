"""The routers: a gate's product and the top-k after it, in one call.

Every path through an engine's block calls its gate, and hands the logits to its top-k beside the
gate's input. So the gate's hook computes nothing, and the top-k's does it all if it gets no logits.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.engines.products import MOST_ROUTED_TOKENS
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.mixture import route

_DEEPSEEK_BLOCK, _QWEN_BLOCK = "DeepseekV2MoE", "Qwen2MoeSparseMoeBlock"
_SCORES = {"sigmoid": "sigmoid", "softmax": "softmax", "sqrtsoftplus": "sqrt_softplus"}
_OTHER_FORMULAS = ("custom_routing_function", "sqrtsoftplus_log1p", "fused_gate_packed_ids")

# These take the weights and the ids, and never read the logits.
_RUNNERS = ("triton", "deep_gemm")
_HOPPER_MXFP4_METHOD = "Mxfp4FlashinferCutlassMoEMethod"


@dataclass(frozen=True)
class Router:
    """Takes the place of a block's top-k. ``formula`` holds keyword arguments of ``route``."""

    block: Any
    formula: dict[str, Any]

    def __call__(self, x: Tensor, _logits: None, input_ids: Tensor | None = None) -> Any:
        """Return the engine's record of the routes, without logits."""
        from sglang.srt.layers.moe.topk import StandardTopKOutput

        token_count, _placement = self.block.topk.routing_inputs()
        return StandardTopKOutput(*self.bind(x, input_ids, token_count)(), None)

    def bind(self, x: Tensor, token_ids: Tensor | None, token_count: Tensor | None) -> partial[Any]:
        """Return the call of the operation."""
        weight = self.block.gate.weight
        return partial(
            route, x, weight, token_ids=token_ids, token_count=token_count, **self.formula
        )


def hooks(runner: Any) -> list[Hook]:
    """Replace the forward passes of each block's gate and top-k."""
    blocks = [x for x in runner.model.modules() if hasattr(x, "topk") and hasattr(x, "experts")]
    if not blocks:
        raise UnservedError("the model has no routed experts")
    _require_plain_routing()
    return [hook for block in blocks for hook in _block_hooks(block, runner.dtype)]


def _require_plain_routing() -> None:
    """The engine's top-k has other duties, and the engine may turn them on by itself."""
    from sglang.srt.layers.moe.topk import is_expert_remapping_enabled, routing_simulation_enabled
    from sglang.srt.runtime_context import get_exec

    settings = get_exec()
    duties = {
        "a placement of experts": is_expert_remapping_enabled()
        or settings.moe.ep_dispatch_algorithm,
        "a record of the experts' load": settings.moe.expert_distribution_recorder_mode,
        "--enable-return-routed-experts": settings.features.enable_return_routed_experts,
        "deterministic inference": settings.deterministic.enable_deterministic_inference,
        "simulated routing": routing_simulation_enabled(),
    }
    for duty, is_on in duties.items():
        if is_on:
            raise UnservedError(f"untried with {duty}")


def _block_hooks(block: Any, dtype: torch.dtype) -> list[Hook]:
    is_qwen = type(block).__name__ == _QWEN_BLOCK
    _require_known_block(block, is_qwen=is_qwen)
    is_hash = not is_qwen and block.is_hash
    formula = _hash_formula(block.topk) if is_hash else _ranked_formula(block.topk)
    # Qwen's gate is a linear layer, which rounds its result and returns a bias beside it.
    router = Router(block, {**formula, "round_logits": is_qwen})
    no_logits = (None, None) if is_qwen else None

    weight = block.gate.weight
    x = weight.new_empty((MOST_ROUTED_TOKENS, weight.shape[1]), dtype=dtype)
    token_ids = x.new_empty(MOST_ROUTED_TOKENS, dtype=torch.int64) if is_hash else None
    require_support(router.bind(x, token_ids, None))
    return [
        Hook(block.gate, "forward", lambda *_: no_logits, _serves),
        Hook(block.topk, "forward", router, _lacks_logits, reference=partial(_stock_routes, block)),
    ]


def _require_known_block(block: Any, *, is_qwen: bool) -> None:
    if is_qwen:
        require_stock(block, _QWEN_BLOCK, "forward", "_forward_router_experts")
        require_stock(block.gate, "ReplicatedLinear", "forward")
        require_stock(block.gate.quant_method, "UnquantizedLinearMethod", "apply")
    else:
        paths = ("forward", "forward_normal", "forward_normal_dual_stream", "gate_and_topk")
        require_stock(block, _DEEPSEEK_BLOCK, *paths)
        require_stock(block.gate, "MoEGate", "forward")
        if block.gate.e_score_correction_bias_vl is not None:
            raise UnservedError("untried with a bias of their own for images' tokens")
    if not block.moe_a2a_backend.is_none() or block.topk.enable_waterfill:
        raise UnservedError("untried with an all-to-all")
    backend = getattr(block.experts.runner_backend, "value", None)
    is_hopper_mxfp4 = type(block.experts.quant_method).__name__ == _HOPPER_MXFP4_METHOD
    if backend not in _RUNNERS and not is_hopper_mxfp4:
        raise UnservedError(f"untried with the {backend} runner, which may read the logits")


def _ranked_formula(topk: Any) -> dict[str, Any]:
    require_stock(topk, "TopK", "forward", "forward_cuda")
    config = topk.topk_config
    if (form := config.output_format.name) != "STANDARD":
        raise UnservedError(f"expected the top-k format STANDARD, got {form}")
    for name in _OTHER_FORMULAS:
        if getattr(config, name):
            raise UnservedError(f"untried with {name}")
    score, is_grouped = _SCORES.get(config.scoring_func), config.use_grouped_topk
    has_bias, shared = config.correction_bias is not None, config.num_shared_topk_slots
    # In any other combination the engine ranks groups differently, or passes over a setting.
    is_plain_softmax = score == "softmax" and not (has_bias or is_grouped or shared)
    is_biased = has_bias and (score == "sigmoid" or (score == "sqrt_softplus" and not is_grouped))
    if not (is_plain_softmax or is_biased):
        raise UnservedError(f"untried with this form of {config.scoring_func} routing")
    return {
        "k": config.top_k - shared,
        "score": score,
        "bias": config.correction_bias,
        "normalize": config.renormalize,
        "groups": config.num_expert_group if is_grouped else 1,
        "top_groups": config.topk_group if is_grouped else None,
        **_scaling(config, config.fused_shared_experts_scaling_factor or 1.0),
    }


def _hash_formula(topk: Any) -> dict[str, Any]:
    require_stock(topk, "HashTopK", "forward")
    if topk.score_func != "sqrtsoftplus":
        raise UnservedError(f"untried with a hash layer that scores by {topk.score_func}")
    table = topk.tid2eid
    return {"k": table.shape[1], "score": "sqrt_softplus", "table": table, **_scaling(topk, 1.0)}


def _scaling(config: Any, shared_share: float) -> dict[str, Any]:
    """The routed factor is in the weights, or else multiplies the sum, shared expert and all."""
    if (shared := config.num_shared_topk_slots) > 1:
        raise UnservedError(f"expected at most 1 fused shared expert, got {shared}")
    factor = config.routed_scaling_factor or 1.0
    now, later = (factor, 1.0) if config.apply_routed_scaling_factor_on_output else (1.0, factor)
    return {"scale": now, "shared_weight": shared_share / later if shared else None}


def _serves(x: Tensor, *_: object) -> bool:
    return 0 < len(x) <= MOST_ROUTED_TOKENS


def _lacks_logits(_x: Tensor, logits: Tensor | None, **_: object) -> bool:
    return logits is None


def _stock_routes(block: Any, x: Tensor, logits: Tensor | None, **options: Any) -> Any:
    if logits is None:
        result = type(block.gate).forward(block.gate, x)
        logits = result[0] if isinstance(result, tuple) else result
    return type(block.topk).forward(block.topk, x, logits, **options)
