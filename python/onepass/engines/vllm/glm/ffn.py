"""The dense feed-forward layers and the shared experts, if they are in block-scaled FP8."""

from functools import partial
from typing import Any

from torch import Tensor

from onepass.engines import codes
from onepass.engines.products import STOCK_FFN_TOKENS, Rounding, fp8_weight, is_fp8
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.engines.vllm import experts
from onepass.engines.vllm.products import LAYERS
from onepass.engines.vllm.runner import Runner
from onepass.ffn import fp8_ffn


def hooks(runner: Runner) -> list[Hook]:
    """Replace the forward pass of each."""
    modules = list(filter(_has_fp8_weights, runner.modules("Glm5NextMLP")))
    if not modules:
        raise UnservedError("the model has no feed-forward layer in FP8")
    for module in modules:
        require_stock(module, "Glm5NextMLP", "forward")
        activation = "SiluAndMul" if module.swiglu_limit is None else "SiluAndMulWithClamp"
        require_stock(module.act_fn, activation, "forward")
        LAYERS.require_plain(module.gate_up_proj, module.down_proj)
        weight, dtype = module.gate_up_proj.weight, runner.config.model_config.dtype
        for count in (STOCK_FFN_TOKENS.start - 1, STOCK_FFN_TOKENS.stop):
            require_support(_bind(module, weight.new_empty((count, weight.shape[1]), dtype=dtype)))
    return [Hook(module, "forward", partial(_forward, module), _is_faster) for module in modules]


def input_rounding(runner: Runner, mlp: Any) -> Rounding | None:
    """Return how a taken stage would quantise a long batch for a layer's ``mlp``, if one would."""
    taken = runner.onepass_plan.taken
    if hasattr(mlp, "experts"):
        is_ours = "experts" in taken and experts.has_fp8_weights(mlp.experts.routed_experts)
        return experts.rounding() if is_ours else None
    is_ours = "ffn" in taken and _has_fp8_weights(mlp)
    return LAYERS.rounding(mlp.gate_up_proj, STOCK_FFN_TOKENS.stop) if is_ours else None


def _has_fp8_weights(module: Any) -> bool:
    return is_fp8(module.gate_up_proj) and is_fp8(module.down_proj)


def _bind(module: Any, x: Tensor) -> partial[Tensor]:
    gate_up, down = module.gate_up_proj, module.down_proj
    rounding = LAYERS.rounding(gate_up, len(x))
    return partial(
        fp8_ffn,
        codes.peek(x, rounding),  # The routed experts follow a shared one, with the same tokens.
        fp8_weight(gate_up),
        fp8_weight(down),
        limit=module.swiglu_limit,
        dtype=x.dtype,
        **rounding,
    )


def _is_faster(x: Tensor) -> bool:
    return len(x) not in STOCK_FFN_TOKENS


def _forward(module: Any, x: Tensor) -> Tensor:
    """A dense layer sums the ranks' results, and a shared expert leaves that to its MoE layer."""
    from vllm.distributed import tensor_model_parallel_all_reduce

    result, down = _bind(module, x)(), module.down_proj
    if down.reduce_results and down.tp_size > 1:
        result = tensor_model_parallel_all_reduce(result)
    return result
