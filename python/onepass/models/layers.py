"""The norms and feed-forward layers that most families share."""

from typing import Any

from torch import Tensor

from onepass.ffn import swiglu
from onepass.models.adapter import FusedModule
from onepass.norm import rms_norm

_WIDTH_MULTIPLE = 8
_MAX_NORM_WIDTH = 16384


def silu_obstacle(activation: str) -> str | None:
    """Return why an activation, by its name in transformers, is not ours."""
    return None if activation in ("silu", "swish") else f"its activation is {activation}, not SiLU"


def _width_obstacle(width: int) -> str | None:
    if width % _WIDTH_MULTIPLE:
        return f"its width is {width}, not a multiple of {_WIDTH_MULTIPLE}"
    return None


class FusedRMSNorm(FusedModule):
    """RMSNorm. It rounds once, where transformers also rounds before applying the weight."""

    op = "rms_norm"

    @staticmethod
    def obstacle(module: Any) -> str | None:
        width = module.weight.numel()
        if width > _MAX_NORM_WIDTH:
            return f"its width is {width}, above {_MAX_NORM_WIDTH}"
        return _width_obstacle(width)

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.weight
        self.require_inference(hidden_states, weight)
        # A copy only if the caller's inputs_embeds are transposed.
        return rms_norm(hidden_states.contiguous(), weight, self.variance_epsilon)


class FusedGatedRMSNorm(FusedModule):
    """RMSNorm times an activated gate."""

    op = "rms_norm"

    obstacle = staticmethod(FusedRMSNorm.obstacle)

    def forward(self, hidden_states: Tensor, gate: Tensor) -> Tensor:
        weight, eps = self.weight, self.variance_epsilon
        self.require_inference(hidden_states, gate, weight)
        return rms_norm(hidden_states, weight, eps, gate=gate, gate_activation=self.activation)


class FusedMLP(FusedModule):
    """A SwiGLU layer with separate gate and up projections."""

    op = "swiglu"
    swiglu_limit: float | None = None  # Families that clamp set it on the instance.

    @staticmethod
    def obstacle(module: Any) -> str | None:
        return silu_obstacle(module.config.hidden_act) or _width_obstacle(module.intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        self.require_inference(gate, up)
        output: Tensor = self.down_proj(swiglu(gate, up=up, limit=self.swiglu_limit))
        return output


class FusedExperts(FusedModule):
    """Routed SwiGLU experts. All of transformers' ways to run them call ``_apply_gate``."""

    op = "swiglu"
    swiglu_limit: float | None = None

    @staticmethod
    def obstacle(module: Any) -> str | None:
        return _width_obstacle(module.intermediate_dim)

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        self.require_inference(gate_up)
        return swiglu(gate_up, limit=self.swiglu_limit)
