"""The routed experts of every family that has them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe as stock
from transformers.integrations.finegrained_fp8 import FP8Experts

from onepass.mixture import moe
from onepass.models.adapter import FusedModule
from onepass.models.layers import SILU, swiglu_limit, with_dense_rows

# Their own code needs a GPU, so the self-check has nothing to compare the op with.
UNFUSED_EXPERTS: dict[type[nn.Module], str] = {FP8Experts: "the self-check cannot run FP8 experts"}

_WIDTH_MULTIPLE = 128
_MAX_EXPERTS = 1024
_MAX_ROUTES = 32
_FLAGS = {
    **dict.fromkeys(("has_gate", "is_concatenated"), True),
    **dict.fromkeys(("is_transposed", "has_bias", "has_post_expert_norm"), False),
}
# What transformers registers under each name. It has nothing for "eager", and 5.17 has no "auto".
_IMPLEMENTATIONS = {
    name: getattr(stock, f"{name}_experts_forward", None)
    for name in ("eager", "batched_mm", "grouped_mm", "auto")
}


class FusedExperts(FusedModule):
    """Routed SwiGLU experts. As in transformers, an id equal to their count is an absent route.

    transformers' ``ExpertsInterface`` is not used, because a model selects from it by its config,
    which other models may share.
    """

    op = "moe"
    parts = "gate_up_proj down_proj act_fn"
    absorbed = SILU

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        experts, hidden, width = module.down_proj.shape
        for name, size in (("hidden size", hidden), ("width", width)):
            if size % _WIDTH_MULTIPLE:
                return f"its {name} is {size}, not a multiple of {_WIDTH_MULTIPLE}"
        if experts > _MAX_EXPERTS:
            return f"it has {experts} experts, above {_MAX_EXPERTS}"
        if (routes := module.config.num_experts_per_tok) > _MAX_ROUTES:
            return f"a token takes {routes} experts, above {_MAX_ROUTES}"
        return None

    @classmethod
    def difference(cls, module: Any) -> str | None:
        if (chosen := module.config._experts_implementation or "eager") not in _IMPLEMENTATIONS:
            return f"its experts_implementation is {chosen!r}"
        # Each of them counts, because "auto" and `generate` switch between them.
        for name, function in _IMPLEMENTATIONS.items():
            if stock.ALL_EXPERTS_FUNCTIONS.get(name) is not function:
                return f"another library has replaced transformers' {name} experts"
        if "_apply_gate" in module.__dict__:
            return "another library has replaced its _apply_gate"
        for flag, expected in _FLAGS.items():
            if getattr(module, flag, False) != expected:
                return f"its {flag} is {not expected}"
        for part in ("gate_up_proj", "down_proj"):
            # A quantised or sharded tensor is a subclass, whose memory does not hold its values.
            weight = module._parameters.get(part)
            if type(weight) is not nn.Parameter or weight.stride(-1) != 1:
                return f"its {part} is not a plain parameter with dense rows"
            if weight.dtype not in (torch.bfloat16, torch.float16):
                return f"its {part} is {weight.dtype}, not bfloat16 or float16"
        return cls.changed_child(module)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        gate_up, down = self.gate_up_proj, self.down_proj
        # Under autocast, transformers also takes an input whose type is not the weights'.
        if self.difference(self) or not hidden_states.dtype == gate_up.dtype == down.dtype:
            return super().forward(hidden_states, top_k_index, top_k_weights)
        x, weights = with_dense_rows(hidden_states), with_dense_rows(top_k_weights)
        self.require_inference(x, weights, gate_up, down)
        if weights.dtype != x.dtype:
            weights = weights.float()
        return moe(x, weights, top_k_index, gate_up, down, limit=swiglu_limit(self))
