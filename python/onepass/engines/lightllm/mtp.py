"""The input of the MTP draft layer: three norms and a concatenation, in one call."""

from functools import partial
from typing import Any

from torch import Tensor

from onepass.engines.stage import Hook, require_stock, require_support
from onepass.norm import mtp_norm


def hooks(runner: Any) -> list[Hook]:
    """Replace that method of the draft model. Its projection belongs to the `linear` stage."""
    layer, weights = runner.pre_infer, runner.pre_post_weight
    require_stock(layer, "Qwen3_5MTPPreLayerInfer", "_mtp_fuse")
    for norm in (weights.enorm_weight_, weights.hnorm_weight_, weights.main_norm_weight_):
        require_stock(norm, "NoTpGEMMANormWeight")
    tokens = weights.enorm_weight_.weight.new_empty((2, layer.hidden_size))
    require_support(_bind(tokens, tokens, weights, layer.eps_))
    return [Hook(layer, "_mtp_fuse", partial(_fuse, layer))]


def _bind(embeddings: Tensor, hidden: Tensor, weights: Any, eps: float) -> partial[Tensor]:
    """The engine also normalises both inputs in place, but reads neither again."""
    gains = weights.enorm_weight_.weight, weights.hnorm_weight_.weight
    final = weights.main_norm_weight_.weight
    return partial(mtp_norm, embeddings, hidden, *gains, eps, final_weight=final)


def _fuse(layer: Any, embeddings: Tensor, state: Any, weights: Any) -> Tensor:
    both = _bind(embeddings, state.mtp_draft_input_hiddens, weights, layer.eps_)()
    result: Tensor = weights.eh_proj_weight_.mm(both)
    return result
