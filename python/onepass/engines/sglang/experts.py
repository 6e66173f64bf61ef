"""The routed experts, from the router's choices to their weighted sum, in place of Triton's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.engines import codes
from onepass.engines.products import EXPERT_BATCHES
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.mixture import moe

_STOCK_FUNCTION = "fused_experts_none_to_triton"
_BLOCK = [128, 128]

# Each of these changes the formula or the weights' layout, unless it is None or false.
_OTHER_FORMULAS = ("apply_router_weight_on_input", "no_combine", "gemm1_alpha", "gemm1_clamp_limit")
_OTHER_WEIGHTS = (
    *("b13", "b2", "a13_scale", "a2_scale", "per_channel_quant", "fuse_swiglu_interleaved"),
    *("use_mxfp8", "use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16"),
)


def hooks(runner: Any) -> list[Hook]:
    """Replace the function that each layer's MoeRunner calls. Dispatch and collectives stay."""
    from sglang.srt.environ import envs

    if envs.SGLANG_OPT_MOE_QUANT_ONCE.get():
        raise UnservedError("SGLANG_OPT_MOE_QUANT_ONCE hands over quantised tokens")
    if runner.model_config.is_fp4_experts and not envs.SGLANG_DSV4_FP4_DEQUANT.get():
        raise UnservedError("the engine repacks MXFP4 experts for its own kernels")
    layers = [module for module in runner.model.modules() if hasattr(module, "w13_weight")]
    if not layers:
        raise UnservedError("the model has no routed experts")
    return [_hook(layer, runner.dtype) for layer in layers]


def _hook(layer: Any, dtype: torch.dtype) -> Hook:
    method = layer.quant_method
    is_fp8 = layer.w13_weight.dtype == torch.float8_e4m3fn
    require_stock(method, "Fp8MoEMethod" if is_fp8 else "UnquantizedFusedMoEMethod", "apply")
    function = method.runner.fused_func
    if getattr(function, "__name__", None) != _STOCK_FUNCTION or hasattr(function, "__wrapped__"):
        raise UnservedError("expected the triton runner, with no all-to-all")
    experts, config = method.get_triton_quant_info(layer), method.runner.config
    if problem := _problem(experts, config):
        raise UnservedError(problem)
    tokens = partial(layer.w2_weight.new_empty, dtype=dtype)
    expert_map = _local_ids(layer)
    for count in EXPERT_BATCHES:
        x, weights = tokens((count, layer.w2_weight.shape[1])), tokens((count, config.top_k))
        call = _bind(x, weights, weights.int(), experts, config)
        require_support(partial(call, expert_map=expert_map))
    return Hook(method.runner, "fused_func", partial(_forward, expert_map), _serves)


def _local_ids(layer: Any) -> Tensor | None:
    """Return a map that changes no id, but whose length tells ``moe`` how far the routes spread.

    Under expert parallelism the engine passes local ids, so ``moe`` would take every route to be
    for this rank, and would sort them for the sake of repeated experts that hardly occur.
    """
    local = len(layer.w13_weight)
    if local == layer.num_experts:
        return None
    entries = [*range(local), *[-1] * (layer.num_experts - local)]
    return torch.tensor(entries, dtype=torch.int32, device=layer.w13_weight.device)


def _problem(experts: Any, config: Any) -> str | None:
    if config.activation != "silu" or not config.is_gated:
        return f"expected a gate with silu, got {config.activation}"
    for owner, names in ((config, _OTHER_FORMULAS), (experts, _OTHER_WEIGHTS)):
        for name in names:
            if (value := getattr(owner, name)) is not None and value is not False:
                return f"untried with {name}"
    blocks = (experts.block_shape, experts.w2_block_shape or experts.block_shape)
    if experts.use_fp8_w8a8 and any(list(block or ()) != _BLOCK for block in blocks):
        return "expected a scale for each 128 x 128 block"
    return None


def _bind(x: Tensor, weights: Tensor, ids: Tensor, experts: Any, config: Any) -> partial[Tensor]:
    gate_up, down = experts.w13_weight, experts.w2_weight
    if experts.use_fp8_w8a8:
        gate_up, down = (gate_up, experts.w13_scale), (down, experts.w2_scale)
    return partial(
        moe,
        codes.take(x),
        weights,
        ids,
        gate_up,
        down,
        limit=config.swiglu_limit,
        scale=1.0 if config.routed_scaling_factor is None else config.routed_scaling_factor,
        round_activation=False,
        multiply_by_inverse=True,
        out=x.new_empty(x.shape),
    )


def _serves(dispatched: Any, experts: Any, config: Any) -> bool:
    """A model may change its runner's settings for one call, or hand over quantised tokens."""
    return dispatched.hidden_states_pre_quant is None and _problem(experts, config) is None


def _forward(expert_map: Tensor | None, dispatched: Any, experts: Any, config: Any) -> Any:
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput

    weights, ids, _logits = dispatched.topk_output
    call = _bind(dispatched.hidden_states, weights, ids, experts, config)
    return StandardCombineInput(call(expert_map=expert_map))
