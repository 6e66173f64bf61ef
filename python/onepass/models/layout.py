"""Notices a release of transformers whose modules are not the ones that the adapters know."""

import inspect

from torch import nn

from onepass.models.adapter import FusedModule
from onepass.models.children import with_children

TESTED_RELEASES = "5.17 and 5.27"

_KNOWN_ARGUMENTS = {
    *("self", "x", "hidden_states", "gate", "top_k_index", "top_k_weights", "args", "kwargs"),
    *("router_indices", "routing_weights"),
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "position_embeddings"),
    *("past_key_values", "cache_params", "cache", "use_cache", "prev_topk_indices"),
}


def layout_error(detail: object) -> RuntimeError:
    """Return the error for a model that patching might make compute something else."""
    import transformers

    return RuntimeError(
        f"patch: unknown layout in transformers {transformers.__version__}: {detail}. "
        f"Nothing was changed. onepass is tested with {TESTED_RELEASES}"
    )


def require_known_arguments(stock: type[nn.Module]) -> None:
    """Raise if the class's ``forward`` has an argument that no adapter has heard of."""
    if unknown := inspect.signature(stock.forward).parameters.keys() - _KNOWN_ARGUMENTS:
        raise layout_error(f"{stock.__name__}.forward takes {', '.join(sorted(unknown))}")


def require_known_parts(module: nn.Module, fused: type[FusedModule]) -> None:
    """Raise if the module has a child or a parameter that the fused class would pass over."""
    for owner in with_children(module, fused.absorbed):
        if unknown := unknown_parts(owner, fused):
            raise layout_error(f"{type(owner).__name__} has {unknown}")


def unknown_parts(module: nn.Module, fused: type[FusedModule]) -> str:
    """List the module's own children and parameters that the fused class does not know of."""
    parts, known = {**module._modules, **module._parameters}, fused.parts.split()
    return ", ".join(sorted(x for x, part in parts.items() if part is not None and x not in known))
