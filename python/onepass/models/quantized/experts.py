"""Routed experts in FP8 or MXFP4, for which transformers has one class in all families."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedConfig
from transformers.integrations import finegrained_fp8 as stock

from onepass.fp8 import GROUP_SIZE
from onepass.models.code import has_foreign_forward
from onepass.models.fused.experts import FusedExperts, Matrices, implementations
from onepass.models.fused.projections import DENSE_TYPES
from onepass.models.quantized.block_scaled import format_difference
from onepass.models.quantized.linear import dequantized, randomize, rounded_to_fp8

_MXFP4 = (torch.int8, torch.float8_e8m0fnu)
_OTHER_GATES = ("gate_softcap", "limit_after_act")
_STOCK_METHODS = {name: getattr(stock.FP8Experts, name) for name in ("_apply_gate", "linear")}
# The self-check's experts: the type of their codes, that of their scales, and their gate's slope.
_SAMPLES = (("fp8", "float", None), ("fp4", "ue8m0", None), ("fp8", "float", 1.702))
_SAMPLE_EXPERTS, _SAMPLE_ROUTES = 4, 2


class FusedQuantizedExperts(FusedExperts, stock.FP8Experts):
    """FP8 experts quantise their activations as stock does. MXFP4 ones keep them in 16 bits."""

    parts = f"{FusedExperts.parts} gate_up_proj_scale_inv down_proj_scale_inv"
    registry = stock.ALL_FP8_EXPERTS_FUNCTIONS
    registered = implementations(stock, "fp8_")

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        if has_foreign_forward(stock.FP8Experts):
            return "another library has replaced FP8Experts.forward"
        # Some configs have another name for the number of routes, which the op then checks.
        return cls.size_obstacle(module, getattr(module.config, "num_experts_per_tok", 1))

    @classmethod
    def gate_difference(cls, module: Any) -> str | None:
        if _is_replaced(module, "_apply_gate"):
            return "another library has replaced its _apply_gate"
        for name in _OTHER_GATES:
            if (value := getattr(module, name, None)) is not None and value is not False:
                return f"its {name} is {value}"
        limit = getattr(module, "swiglu_limit", module.limit)  # 5.17 has it under both names.
        return None if limit == module.limit else "its swiglu_limit is not its limit"

    @classmethod
    def weights_difference(cls, module: Any) -> str | None:
        if _is_replaced(module, "linear"):
            return "another library has replaced its linear"
        if module.activation_scheme != "dynamic":
            return f"its activation_scheme is {module.activation_scheme!r}"
        for part in ("gate_up_proj", "down_proj"):
            codes, scales = getattr(module, part), getattr(module, f"{part}_scale_inv")
            if type(scales) not in DENSE_TYPES:
                return f"its {part}_scale_inv is not a plain parameter"
            is_mxfp4 = (codes.dtype, scales.dtype) == _MXFP4
            if not is_mxfp4 and (difference := format_difference(codes, scales, module.block_size)):
                return difference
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

    def run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self.require_inference()
        alpha = self.swiglu_alpha
        gate = {} if alpha is None else {"alpha": alpha, "up_plus_one": True}
        return self.compute(self, x, ids, weights, limit=self.limit, **gate)

    @classmethod
    def sample_results(cls, tokens: int, /) -> tuple[Tensor, Tensor]:
        """Stock's products need a GPU, so PyTorch makes them here, from dequantised weights."""
        x = torch.randn(tokens, GROUP_SIZE).half()
        weights, ids = torch.rand(tokens, _SAMPLE_EXPERTS).topk(_SAMPLE_ROUTES)
        actual, expected = [], []
        for sample in _SAMPLES:
            experts = _random_experts(*sample)
            experts.linear = _dequantized_product
            expected.append(experts(x, ids, weights))
            experts.__class__ = cls
            actual.append(experts.run(x, ids, weights))
        return torch.stack(actual, dim=1), torch.stack(expected, dim=1)


def _is_replaced(module: nn.Module, method: str) -> bool:
    return method in module.__dict__ or getattr(type(module), method) is not _STOCK_METHODS[method]


def _random_experts(expert_dtype: str, scale_fmt: str, alpha: float | None) -> Any:
    config = PreTrainedConfig(experts_implementation="eager")
    config.update(dict.fromkeys(("hidden_size", "intermediate_size"), GROUP_SIZE))
    config.update({"hidden_act": "silu", "swiglu_limit": 1.0, "swiglu_alpha": alpha})
    config.update({"num_experts": _SAMPLE_EXPERTS, "expert_dtype": expert_dtype})
    options: dict[str, Any] = {"scale_fmt": scale_fmt}
    if "expert_dtype" in inspect.signature(stock.FP8Experts).parameters:  # 5.17 reads the config.
        options["expert_dtype"] = expert_dtype
    experts: Any = stock.FP8Experts(config, (GROUP_SIZE, GROUP_SIZE), **options)
    randomize(experts)
    return experts.eval()


def _dequantized_product(x: Tensor, codes: Tensor, scales: Tensor, **_: object) -> Tensor:
    rows = x.float() if codes.dtype == torch.int8 else rounded_to_fp8(x)
    return functional.linear(rows, dequantized(codes, scales)).to(x.dtype)
