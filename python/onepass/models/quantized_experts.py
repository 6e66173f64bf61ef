"""Routed experts in FP8 or MXFP4, for which transformers has one class in all families."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.integrations import finegrained_fp8 as stock

from onepass.models.code import has_foreign_forward
from onepass.models.experts import FusedExperts, Matrices, implementations
from onepass.models.layers import swiglu_limit

_BLOCK = 128
_E4M3_MAX = 448
_SCALE_TYPES = {torch.float8_e4m3fn: torch.float32, torch.int8: torch.float8_e8m0fnu}
_OTHER_GATES = ("swiglu_alpha", "gate_softcap", "limit_after_act")
_STOCK_METHODS = {name: getattr(stock.FP8Experts, name) for name in ("_apply_gate", "linear")}


class FusedQuantizedExperts(FusedExperts, stock.FP8Experts):
    """FP8 experts quantise their activations as stock does. MXFP4 ones keep them in 16 bits."""

    parts = f"{FusedExperts.parts} gate_up_proj_scale_inv down_proj_scale_inv"
    registry = stock.ALL_FP8_EXPERTS_FUNCTIONS
    registered = implementations(stock, "fp8_")

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        if has_foreign_forward(stock.FP8Experts):
            return "another library has replaced FP8Experts.forward"
        return super().obstacle(module)

    @classmethod
    def gate_difference(cls, module: Any) -> str | None:
        if _is_replaced(module, "_apply_gate"):
            return "another library has replaced its _apply_gate"
        for name in _OTHER_GATES:
            if (value := getattr(module, name, None)) is not None and value is not False:
                return f"its {name} is {value}"
        return None if swiglu_limit(module) == module.limit else "its swiglu_limit is not its limit"

    @classmethod
    def weights_difference(cls, module: Any) -> str | None:
        if _is_replaced(module, "linear"):
            return "another library has replaced its linear"
        if module.activation_scheme != "dynamic":
            return f"its activation_scheme is {module.activation_scheme!r}"
        for part in ("gate_up_proj", "down_proj"):
            codes, scales = getattr(module, part), getattr(module, f"{part}_scale_inv")
            if type(scales) is not nn.Parameter:
                return f"its {part}_scale_inv is not a plain parameter"
            if _SCALE_TYPES.get(codes.dtype) != scales.dtype:
                return f"no op for {codes.dtype} with scales in {scales.dtype}"
            if codes.dtype != torch.int8 and tuple(module.block_size or ()) != (_BLOCK, _BLOCK):
                return f"its block_size is {module.block_size}, not {_BLOCK} x {_BLOCK}"
        return None

    @classmethod
    def takes(cls, _module: Any, dtype: torch.dtype) -> bool:
        return dtype in (torch.bfloat16, torch.float16)

    @classmethod
    def matrices(cls, module: Any) -> Matrices:
        return (
            (module.gate_up_proj, module.gate_up_proj_scale_inv),
            (module.down_proj, module.down_proj_scale_inv),
        )

    @classmethod
    def sample_results(cls, config: Any, tokens: int, /) -> tuple[Tensor, Tensor]:
        """Stock's products need a GPU, so PyTorch makes them here, from dequantised weights."""
        x = torch.randn(tokens, config.hidden_size).half()
        actual, expected = [], []
        for expert_dtype in ("fp8", "fp4"):
            experts = _random_experts(config, expert_dtype)
            weights, ids = torch.rand(tokens, experts.num_experts).topk(config.num_experts_per_tok)
            experts.linear = _dequantized_product
            expected.append(experts(x, ids, weights))
            experts.__class__ = cls
            actual.append(experts.run(x, ids, weights))
        return torch.stack(actual, dim=1), torch.stack(expected, dim=1)


def _is_replaced(module: nn.Module, method: str) -> bool:
    return method in module.__dict__ or getattr(type(module), method) is not _STOCK_METHODS[method]


def _random_experts(config: Any, expert_dtype: str) -> Any:
    config = copy.deepcopy(config)
    config._experts_implementation, config.expert_dtype = "eager", expert_dtype
    options: dict[str, Any] = {"scale_fmt": "ue8m0" if expert_dtype == "fp4" else "float"}
    if "expert_dtype" in inspect.signature(stock.FP8Experts).parameters:  # 5.17 reads the config.
        options["expert_dtype"] = expert_dtype
    experts: Any = stock.FP8Experts(config, (_BLOCK, _BLOCK), **options)
    for name, weight in experts.named_parameters():
        if name.endswith("_scale_inv"):
            weight.copy_(torch.randint(-6, -3, weight.shape).exp2())
        elif weight.dtype == torch.int8:
            weight.random_(-128, 128)
        else:
            weight.copy_(3 * torch.randn(weight.shape))
    return experts.eval()


def _dequantized_product(x: Tensor, codes: Tensor, scales: Tensor, **_: object) -> Tensor:
    rows = x.float()
    if codes.dtype != torch.int8:
        groups = rows.unflatten(1, (-1, _BLOCK))
        steps = groups.abs().amax(2, keepdim=True) / _E4M3_MAX
        rows = ((groups / steps).to(codes.dtype).float() * steps).flatten(1)
    weight = stock.Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return functional.linear(rows, weight).to(x.dtype)
