"""Random weights in place of a checkpoint. They are drawn where the engine keeps them."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from typing_extensions import override

_TARGETS_OWN = ("wte_weight_", "lm_head_weight_", "main_norm_weight_")


class Weights(nn.Module):
    """One of the engine's models, which are no modules, with its tensors by their usual names."""

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self._runner = runner

    @override
    def state_dict(self, *_: Any, **__: Any) -> dict[str, Tensor]:  # type: ignore[override]
        from lightllm.common.basemodel.layer_weights.meta_weights import BaseWeight

        runner = self._runner
        borrowed = _TARGETS_OWN if getattr(runner, "is_mtp_draft_model", False) else ()
        return {
            name: tensor
            for layer in (runner.pre_post_weight, *runner.trans_layers_weight)
            for attribute, holder in vars(layer).items()
            if isinstance(holder, BaseWeight) and attribute not in borrowed
            for name, tensor in _tensors(holder)
        }


def _tensors(holder: Any) -> Iterator[tuple[str, Tensor]]:
    """A matrix that joins several of a checkpoint's has the name of the first."""
    if hasattr(holder, "mm_param"):
        yield from _packed(holder.weight_names[0], holder.mm_param)
        if holder.bias is not None:
            yield holder.bias_names[0], holder.bias
    elif hasattr(holder, "w13"):
        yield from _packed(f"{holder.weight_prefix}.gate_up_proj.weight", holder.w13)
        yield from _packed(f"{holder.weight_prefix}.down_proj.weight", holder.w2)
    elif hasattr(holder, "q_weight"):
        yield holder.q_weight_name, holder.q_weight
        yield holder.k_weight_name, holder.k_weight
    else:
        yield holder.weight_name, holder.weight


def _packed(name: str, pack: Any) -> Iterator[tuple[str, Tensor]]:
    yield name, pack.weight
    if pack.weight_scale is not None:
        yield f"{name}_scale_inv", pack.weight_scale
