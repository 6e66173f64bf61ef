"""Loads a gpt-oss checkpoint with its experts as they are stored, in MXFP4.

transformers either dequantises them, to nearly four times their size, or repacks them for kernels
from its hub. Here each tensor of the checkpoint becomes a parameter of the same name.
"""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.quantizers import HfQuantizer, register_quantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.quantization_config import QuantizationMethod

from onepass._native import UnsupportedError
from onepass.mixture import moe
from onepass.models.fused.layers import with_dense_rows
from onepass.models.fused.projections import align

_METHOD = "onepass-mxfp4"
_GROUP = 32


class Mxfp4Config(transformers.Mxfp4Config):
    """Leads ``from_pretrained`` to our quantizer, for this one call.

    transformers keeps the checkpoint's own config. It takes only the loading attributes from the
    caller's, whose class must have the same name.
    """

    def __init__(self) -> None:
        super().__init__()
        self.quant_method = _METHOD

    def get_loading_attributes(self) -> dict[str, Any]:
        return {"quant_method": _METHOD}


class Mxfp4Experts(nn.Module):
    """gpt-oss's experts on ``moe``. There is no stock code to fall back on."""

    native_op = "moe"  # What patch's report names.

    def __init__(self, stock: GptOssExperts) -> None:
        super().__init__()
        self.num_experts, self.alpha, self.limit = stock.num_experts, stock.alpha, stock.limit
        for name in ("gate_up_proj", "down_proj"):
            experts, columns, rows = getattr(stock, name).shape
            groups = (experts, rows, columns // _GROUP)
            for part, shape in (("blocks", (*groups, _GROUP // 2)), ("scales", groups)):
                empty = torch.empty(shape, dtype=torch.uint8, device="meta")
                setattr(self, f"{name}_{part}", nn.Parameter(empty, requires_grad=False))
            setattr(self, f"{name}_bias", getattr(stock, f"{name}_bias"))

    def forward(
        self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor
    ) -> Tensor:
        if routing_weights.dtype != hidden_states.dtype:  # As under autocast.
            routing_weights = routing_weights.float()
        held: Any = self._parameters
        return moe(
            with_dense_rows(hidden_states),
            with_dense_rows(routing_weights),
            router_indices,
            (held["gate_up_proj_blocks"], held["gate_up_proj_scales"]),
            (held["down_proj_blocks"], held["down_proj_scales"]),
            gate_up_bias=held["gate_up_proj_bias"],
            down_bias=held["down_proj_bias"],
            interleaved=True,
            limit=self.limit,
            alpha=self.alpha,
            up_plus_one=True,
        )


@register_quantizer(_METHOD)
class Mxfp4Quantizer(HfQuantizer):
    """Puts :class:`Mxfp4Experts` into the model before its weights load."""

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        if not self.pre_quantized:
            raise UnsupportedError("keep_mxfp4: expected a checkpoint in MXFP4, got one without")
        quantization_config.quant_method = QuantizationMethod.MXFP4  # As it is saved.

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        plain = self.quantization_config.modules_to_not_convert
        stock = {name: x for name, x in model.named_modules() if type(x) is GptOssExperts}
        if not stock:
            raise UnsupportedError(f"keep_mxfp4: expected gpt-oss, got a {type(model).__name__}")
        for name, experts in stock.items():
            if should_convert_module(name, plain):
                model.set_submodule(name, Mxfp4Experts(experts))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        for module in model.modules():
            if isinstance(module, Mxfp4Experts):
                align(module)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return False
