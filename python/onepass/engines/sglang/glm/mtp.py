"""The input of the MTP draft layer: two norms and a projection."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.norm import MAX_FUSED_TOKENS, mtp_project


def hooks(runner: Any) -> list[Hook]:
    """Replace that method of the draft model."""
    model = runner.model.model
    require_stock(model, "DeepseekModelNextN", "_project_with_target_hidden")
    if type(model.eh_proj) is not nn.Linear or model.rot_weight is not None:
        raise UnservedError("expected a plain 16-bit projection")
    tokens = model.enorm.weight.new_empty((2, len(model.enorm.weight)), dtype=runner.dtype)
    require_support(_bind(model, tokens, tokens))
    return [Hook(model, "_project_with_target_hidden", partial(_project, model), _is_faster)]


def _bind(model: Any, embeddings: Tensor, hidden: Tensor) -> partial[Tensor]:
    weights = model.enorm.weight, model.hnorm.weight, model.eh_proj.weight
    return partial(mtp_project, embeddings, hidden, *weights, model.enorm.variance_epsilon)


def _is_faster(input_embeds: Tensor, **_: object) -> bool:
    return len(input_embeds) <= MAX_FUSED_TOKENS


def _project(model: Any, input_embeds: Tensor, *, forward_batch: Any) -> Tensor:
    return _bind(model, input_embeds, forward_batch.spec_info.hidden_states)()
