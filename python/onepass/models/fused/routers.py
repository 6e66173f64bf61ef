"""The routers of every family that has routed experts."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from onepass.mixture import route
from onepass.models.adapter import FusedModule
from onepass.models.fused.experts import routing_obstacle
from onepass.models.fused.layers import width_obstacle, with_dense_rows

_MAX_GROUPS = 32
_MAX_FLOAT32_TOKENS = 512  # `route` takes float32 weights only in its kernel for few tokens.


class FusedRouter(FusedModule):
    """A router. Its logits, weights and ids have stock's types, and its routes fall in rank.

    Attributes:
        rounds: Stock multiplies in the activations' type, and returns its logits in it.
        rounds_weights: It then returns the weights in that type too.
        bias_name: What stock calls its bias, if it has one.
    """

    op = "route"
    parts = "weight e_score_correction_bias"
    rounds: ClassVar[bool] = True
    rounds_weights: ClassVar[bool] = True
    bias_name: ClassVar[str] = "e_score_correction_bias"

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        experts, hidden = module.weight.shape
        return width_obstacle(hidden) or routing_obstacle(experts, module.top_k)

    @classmethod
    def difference(cls, module: Any) -> str | None:
        weight = module._parameters.get("weight")
        if type(weight) is not nn.Parameter or not weight.is_contiguous():
            return "its weight is not a plain contiguous parameter"
        return cls.changed_child(module)

    @classmethod
    def results(cls, output: Any) -> Sequence[Tensor]:
        return tuple(output)

    @classmethod
    def compared(cls, output: Any) -> Sequence[Tensor]:
        logits, weights, ids = output  # The order of a token's routes is open.
        return logits, weights.new_zeros(logits.shape).scatter_add(1, ids, weights)

    def formula(self, _input_ids: Tensor | None, /) -> dict[str, Any]:
        """Return the family's options of ``route``. Only a hash layer has ``input_ids``."""
        raise NotImplementedError

    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None) -> Any:
        weight, dtype = self.weight, hidden_states.dtype
        if self.difference(self) or not self.takes(hidden_states):
            return super().forward(hidden_states, *([] if input_ids is None else [input_ids]))
        x = with_dense_rows(hidden_states.reshape(-1, weight.shape[1]))
        self.require_inference()
        logits = x.new_empty((x.shape[0], weight.shape[0]), dtype=torch.float32)
        formula = self.formula(input_ids)
        weights, ids = route(
            x, weight, self.top_k, round_logits=self.rounds, logits=logits, **formula
        )
        if self.rounds:
            logits = logits.to(dtype)
            weights = weights.to(dtype) if self.rounds_weights else weights
        return logits, weights, ids.long()

    def takes(self, x: Tensor) -> bool:
        """Return whether the op computes what stock does from this input."""
        # Autocast would round stock's product, even one that is written in float32.
        if x.dtype not in (torch.bfloat16, torch.float16) or torch.is_autocast_enabled(
            x.device.type
        ):
            return False
        bias = getattr(self, self.bias_name, None)
        if bias is not None and bias.dtype not in (x.dtype, torch.float32):
            return False
        if self.weight.dtype == torch.float32 and not self.rounds:
            return x.numel() <= _MAX_FLOAT32_TOKENS * x.shape[-1]
        return bool(self.weight.dtype == x.dtype)


class FusedSigmoidRouter(FusedRouter):
    """A router in float32, which ranks by a biased sigmoid within the best groups."""

    rounds = False

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        if (groups := module.num_group) > _MAX_GROUPS:
            return f"it has {groups} groups, above {_MAX_GROUPS}"
        if module.topk_group * (len(module.weight) // groups) < module.top_k:
            return "its best groups have fewer experts than a token takes"
        return super().obstacle(module)

    def formula(self, _input_ids: Tensor | None, /) -> dict[str, Any]:
        return {
            "bias": self.e_score_correction_bias,
            "normalize": bool(self.norm_topk_prob),
            "scale": self.routed_scaling_factor,
            "groups": self.num_group,
            "top_groups": self.topk_group,
        }


class FusedSoftmaxRouter(FusedRouter):
    """Qwen's and Mixtral's router. One that has no setting for it always normalises."""

    parts = "weight"

    def formula(self, _input_ids: Tensor | None, /) -> dict[str, Any]:
        return {"score": "softmax", "normalize": bool(self.__dict__.get("norm_topk_prob", True))}
