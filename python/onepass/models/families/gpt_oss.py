"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases."""

from typing import Any

from torch import Tensor
from transformers.models.gpt_oss import modeling_gpt_oss as stock

from onepass.models.adapter import Adapter
from onepass.models.fused.biased_experts import FusedBiasedExperts
from onepass.models.fused.gqa import FusedGqa
from onepass.models.fused.layers import FusedRMSNorm
from onepass.models.fused.residual import FusedResidualLayer
from onepass.models.fused.routers import FusedRouter


class FusedGptOssRMSNorm(FusedRMSNorm, stock.GptOssRMSNorm): ...


class FusedGptOssRouter(FusedRouter, stock.GptOssTopKRouter):
    """A softmax over the best logits, which equals the normalised best of a softmax over all."""

    parts = "weight bias"
    bias_name = "bias"

    def formula(self, _input_ids: Tensor | None, /) -> dict[str, Any]:
        return {"score": "softmax", "logit_bias": self.bias}

    def takes(self, x: Tensor) -> bool:
        return x.dim() == 2 and super().takes(x)  # Stock's softmax is over the second axis.


class FusedGptOssExperts(FusedBiasedExperts, stock.GptOssExperts):
    def forward(
        self, hidden_states: Tensor, router_indices: Any = None, routing_weights: Any = None
    ) -> Any:
        return super().forward(hidden_states, router_indices, routing_weights)

    def run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        self.require_inference()
        gate = {"limit": self.limit, "alpha": self.alpha, "up_plus_one": True, "interleaved": True}
        return self.compute(self, x, ids, weights, **gate)


class FusedGptOssAttention(FusedGqa, stock.GptOssAttention):
    parts = f"{FusedGqa.parts} sinks"

    def angles(self, table: Tensor) -> Tensor:
        return table

    def softmax_arguments(self) -> dict[str, Any]:
        return {**super().softmax_arguments(), "sinks": self.sinks}


class FusedGptOssDecoderLayer(FusedResidualLayer, stock.GptOssDecoderLayer):
    def feed_forward(self, update: Tensor, residual: Tensor) -> Any:
        update, _routing_weights = super().feed_forward(update, residual)
        return update


ADAPTER = Adapter(
    backbone=stock.GptOssModel,
    fused=(
        FusedGptOssRMSNorm,
        FusedGptOssRouter,
        FusedGptOssExperts,
        FusedGptOssAttention,
        FusedGptOssDecoderLayer,
    ),
)
