"""The routed experts of every family that has them."""

from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.integrations import moe as stock

from onepass.fp8 import GROUP_SIZE, Quantized
from onepass.mixture import moe
from onepass.models.adapter import FusedModule
from onepass.models.fused.layers import SILU, swiglu_limit, with_dense_rows

Matrices = tuple[Tensor | Quantized, Tensor | Quantized]

NAME = "onepass"
"""Our own ``experts_implementation``."""

STACKS = ("gate_up_proj", "down_proj")
"""The parameters that hold a matrix for each expert."""

_ENTRY_HOME = "onepass.models.fused.experts_interface"
_SIZE_MULTIPLE = 64
_MAX_EXPERTS = 1024
_MAX_ROUTES = 32


def implementations(source: ModuleType, prefix: str = "") -> dict[str, Any]:
    """Return what transformers registers: nothing for "eager", and in 5.17 nothing for "auto"."""
    names = ("eager", "batched_mm", "grouped_mm", "auto")
    return {name: getattr(source, f"{prefix}{name}_experts_forward", None) for name in names}


def routing_obstacle(experts: int, routes: int) -> str | None:
    """Return why the ops cannot take so many experts, or so many for each token."""
    if experts > _MAX_EXPERTS:
        return f"it has {experts} experts, above {_MAX_EXPERTS}"
    if routes > _MAX_ROUTES:
        return f"a token takes {routes} experts, above {_MAX_ROUTES}"
    return None


class FusedExperts(FusedModule):
    """Routed SwiGLU experts. As in transformers, an id equal to their count is an absent route.

    ``patch`` does not select our entry in transformers' ``ExpertsInterface``, because that choice
    lies in a config, which other models may share. The entry calls the class methods here.

    Attributes:
        registry: Where the stock class looks up its ``experts_implementation``.
        registered: What it must find there.
        flags: What transformers' decorator must have said of the class. None allows anything.
    """

    op = "moe"
    parts = "gate_up_proj down_proj act_fn"
    absorbed = SILU
    registry: ClassVar[Any] = stock.ALL_EXPERTS_FUNCTIONS
    registered: ClassVar[dict[str, Any]] = implementations(stock)
    flags: ClassVar[dict[str, bool | None]] = {
        **dict.fromkeys(("has_gate", "is_concatenated"), True),
        **dict.fromkeys(("is_transposed", "has_bias", "has_post_expert_norm"), False),
    }

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        return cls.size_obstacle(module, module.config.num_experts_per_tok)

    @classmethod
    def sizes(cls, module: Any) -> tuple[int, int, int]:
        """Return the number of experts, the hidden size and an expert's width."""
        experts, hidden, _ = module.down_proj.shape
        return experts, hidden, module.gate_up_proj.shape[1] // 2

    @classmethod
    def size_obstacle(cls, module: Any, routes: int) -> str | None:
        """Return why the op cannot take these experts, with so many for each token."""
        experts, hidden, width = cls.sizes(module)
        multiple = GROUP_SIZE if module.down_proj.dtype == torch.float8_e4m3fn else _SIZE_MULTIPLE
        for name, size in (("hidden size", hidden), ("width", width)):
            if size % multiple:
                return f"its {name} is {size}, not a multiple of {multiple}"
        return routing_obstacle(experts, routes)

    @classmethod
    def difference(cls, module: Any) -> str | None:
        chosen = module.config._experts_implementation or "eager"
        is_ours = (
            chosen == NAME and getattr(cls.registry.get(NAME), "__module__", "") == _ENTRY_HOME
        )
        if not is_ours and chosen not in cls.registered:
            return f"its experts_implementation is {chosen!r}"
        # Each of them counts, because "auto" and `generate` switch between them.
        for name, function in cls.registered.items():
            if cls.registry.get(name) is not function:
                return f"another library has replaced transformers' {name} experts"
        difference = cls.gate_difference(module) or cls.layout_difference(module)
        return difference or cls.changed_child(module)

    @classmethod
    def gate_difference(cls, module: Any) -> str | None:
        """Return why its gate may not be the one that the self-check has seen."""
        is_replaced = "_apply_gate" in module.__dict__
        return "another library has replaced its _apply_gate" if is_replaced else None

    @classmethod
    def layout_difference(cls, module: Any) -> str | None:
        """Return why its weights are not the two stacks of matrices that the op takes."""
        flags = [
            name for name, x in cls.flags.items() if x not in (None, getattr(module, name, False))
        ]
        if flags:
            return " and ".join(f"its {name} is {not cls.flags[name]}" for name in flags)
        for part in STACKS:
            if difference := cls.stack_difference(module, part):
                return difference
        return cls.weights_difference(module)

    @classmethod
    def stack_difference(cls, module: Any, part: str) -> str | None:
        """Return why the op cannot read this parameter's memory."""
        # A quantised or sharded tensor is a subclass, whose memory does not hold its values.
        weight = module._parameters.get(part)
        if type(weight) not in (nn.Parameter, Tensor) or weight.stride(-1) != 1:
            return f"its {part} is not a plain parameter with dense rows"
        return None

    @classmethod
    def weights_difference(cls, module: Any) -> str | None:
        """Return why the op would not read the weights as the stock code does."""
        for part in STACKS:
            if (dtype := getattr(module, part).dtype) not in (torch.bfloat16, torch.float16):
                return f"its {part} is {dtype}, not bfloat16 or float16"
        return None

    @classmethod
    def takes(cls, module: Any, dtype: torch.dtype) -> bool:
        """Return whether the op takes such input. Under autocast, stock takes other types too."""
        return bool(dtype == module.gate_up_proj.dtype == module.down_proj.dtype)

    @classmethod
    def matrices(cls, module: Any) -> Matrices:
        """Return the op's ``gate_up`` and ``down``."""
        return module.gate_up_proj, module.down_proj

    @classmethod
    def compute(cls, module: Any, x: Tensor, ids: Tensor, weights: Tensor, **gate: Any) -> Tensor:
        """Run the op on a module's weights, with these options for its SwiGLU."""
        x, weights = with_dense_rows(x), with_dense_rows(weights)
        if weights.dtype != x.dtype:
            weights = weights.float()
        return moe(x, weights, ids, *cls.matrices(module), **gate)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        if self.difference(self) or not self.takes(self, hidden_states.dtype):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        return self.run(hidden_states, top_k_index, top_k_weights)

    def run(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Do with the op what the stock ``forward`` does."""
        self.require_inference()
        return self.compute(self, x, ids, weights, limit=swiglu_limit(self))
