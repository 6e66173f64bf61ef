"""The routed experts, from the router's choices to their weighted sum."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.engines import codes
from onepass.engines.products import EXPERT_BATCHES, Rounding
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.engines.vllm.runner import Runner
from onepass.mixture import moe

# These keep a checkpoint's layout. FlashInfer's swap or interleave the gate and the up, which no
# shape shows. On Blackwell, DeepGEMM's pack their scales into int32, which `moe` refuses.
_KERNELS = ("TritonExperts", "TritonOrDeepGemmExperts")

# Each of these changes the formula, unless it is None or false.
_OTHER_FORMULAS = ("has_bias", "swiglu_alpha", "swiglu_beta", "qat_activation_key")


def hooks(runner: Runner) -> list[Hook]:
    """Replace each layer's call of its experts. The collectives stay the engine's."""
    result, dtype = [], runner.config.model_config.dtype
    for layer in layers(runner):
        experts = layer.routed_experts
        _require_known(experts)
        for count in EXPERT_BATCHES:
            x = experts.w2_weight.new_empty((count, experts.w2_weight.shape[1]), dtype=dtype)
            weights = x.new_empty((count, layer.router.top_k), dtype=torch.float32)
            require_support(_bind(experts, x, weights, weights.int()))
        result.append(Hook(experts, "forward_modular", partial(_forward, experts)))
        if layer.shared_experts is not None:
            result.append(_summing_hook(layer))
    return result


def layers(runner: Runner) -> list[Any]:
    """Return the MoE layers, or leave the stage unless each routes its own tokens in plain steps.

    Those are the gate's product, the router's choice and the experts, with nothing between them.
    """
    found = runner.modules("MoERunner")
    if not found:
        raise UnservedError("the model has no routed experts")
    for layer in found:
        require_stock(layer, "MoERunner", "forward", "_forward_impl", "_apply_quant_method")
        if layer.is_monolithic:
            raise UnservedError("the engine's experts do their own routing")
        exchange = type(layer.routed_experts.quant_method.moe_kernel.prepare_finalize).__name__
        if exchange != "MoEPrepareAndFinalizeNoDPEPModular" or layer.do_naive_dispatch_combine:
            raise UnservedError("untried with an all-to-all")
        if layer.gate is None or layer.shared_expert_gate is not None:
            raise UnservedError("expected one gate, for the routed experts")
        if layer.routed_input_transform is not None or layer.routed_output_transform is not None:
            raise UnservedError("untried with latent experts")
    return found


def has_fp8_weights(experts: Any) -> bool:
    """Return whether a layer's ``routed_experts`` quantise their tokens."""
    return bool(experts.w13_weight.dtype == torch.float8_e4m3fn)


def rounding() -> Rounding:
    """Return how FP8 experts quantise. Triton's too follow DeepGEMM's setting, if it is there."""
    from vllm.utils.deep_gemm import is_deep_gemm_e8m0_used

    return {"ue8m0": is_deep_gemm_e8m0_used()}


def _require_known(experts: Any) -> None:
    require_stock(experts, "RoutedExperts", "forward_modular")
    method, config, is_fp8 = experts.quant_method, experts.moe_config, has_fp8_weights(experts)
    require_stock(method, "Fp8MoEMethod" if is_fp8 else "UnquantizedFusedMoEMethod", "apply")
    kernel = method.moe_kernel.fused_experts
    if (name := type(kernel).__name__) not in _KERNELS:
        raise UnservedError(f"the weights are laid out for {name}; try --moe-backend triton")
    require_stock(kernel, name, "apply")
    if is_fp8 and list(method.moe_block_shape or ()) != [128, 128]:
        raise UnservedError("expected a scale for each 128 x 128 block")
    if experts.activation.name != "SILU":
        raise UnservedError(f"expected a gate with silu, got {experts.activation.value}")
    settings = {name: getattr(config, name) for name in _OTHER_FORMULAS}
    settings["apply_router_weight_on_input"] = experts.apply_router_weight_on_input
    settings["post_gemm2_hook"] = kernel.post_gemm2_hook
    for name, value in settings.items():
        if value is not None and value is not False:
            raise UnservedError(f"untried with {name}")


def _bind(experts: Any, x: Tensor, weights: Tensor, ids: Tensor) -> partial[Tensor]:
    """The routed factor is in the weights, or else the layer applies it afterwards."""
    gate_up, down, options = experts.w13_weight, experts.w2_weight, Rounding()
    if has_fp8_weights(experts):
        gate_up, down = (gate_up, experts.w13_weight_scale_inv), (down, experts.w2_weight_scale_inv)
        options = rounding()
    return partial(
        moe,
        codes.take(x, options),
        weights,
        ids,
        gate_up,
        down,
        limit=experts.swiglu_limit,
        expert_map=experts.expert_map,
        **options,
    )


def _forward(
    experts: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_shared: object
) -> Tensor:
    """The shared expert is passed for an all-to-all to overlap. Without one, the layer runs it."""
    return _bind(experts, x, topk_weights, topk_ids)(out=x.new_empty(x.shape))


def _summing_hook(layer: Any) -> Hook:
    """Let `moe` add the shared expert's result, which saves a long batch a pass over three tensors.

    The layer's operator returns both results, and the layer adds them if it gets two. A compiled
    model keeps calling that operator, and so reaches only the hook inside it.
    """
    require_stock(layer.shared_experts, "SharedExperts", "forward", "maybe_forward_async")
    operator = layer._forward_entry
    return Hook(
        layer,
        "_forward_entry",
        partial(_forward_and_sum, layer),
        partial(_runs_in_turn, layer),
        reference=lambda *args: torch.add(*operator(*args)),
    )


def _runs_in_turn(layer: Any, x: Tensor, _logits: Tensor, shared_x: Tensor, *_: object) -> bool:
    """With few tokens, the shared expert gains more from running on the engine's second stream."""
    if torch.compiler.is_compiling() or x is not shared_x or layer.routed_scaling_factor != 1:
        return False
    return bool(layer.shared_experts._determine_shared_experts_order(x).name == "NO_OVERLAP")


def _forward_and_sum(layer: Any, x: Tensor, *_: object) -> Tensor:
    logits, _bias = layer.gate(x)
    weights, ids = layer.router.select_experts(x, logits)
    shared = layer.shared_experts._layer(x)
    return _bind(layer.routed_experts, x, weights, ids)(shared=shared, out=shared)
