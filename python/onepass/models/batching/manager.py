"""Lets transformers' continuous batching treat a patched model as it does flash attention.

Its manager then builds no masks, describes decodes by a page table, and by default replays CUDA
graphs. It goes by the name of the config's attention, so it is shown a view of the model that has a
config of its own. The model's stays as it is, and other calls work while the manager runs.
"""

import copy
from typing import Any

import torch
from torch import nn
from transformers import ContinuousBatchingConfig
from transformers.generation.continuous_batching import (
    ContinuousBatchingManager,
    PagedAttentionCache,
    initialization,
)

from onepass.models.adapter import FusedModule
from onepass.models.backbone import reads_padding, step_hooks
from onepass.models.batching import drop_kept_manager, kept_manager
from onepass.models.batching.paged import PAGES_KEY, PagedBatch
from onepass.models.fused.gqa import FusedGqa
from onepass.models.graphs.capturable import capture_obstacle, unknown_code
from onepass.models.padding import MASK_KEY, Padding
from onepass.models.route import SLIDING, mixer_of

_INPUTS = ("input_ids", "position_ids", "logits_to_keep")


class _View:
    """A model as its manager sees it."""

    def __init__(self, model: Any, backbone: nn.Module) -> None:
        config = copy.deepcopy(model.config)
        config._attn_implementation = "paged|flash_onepass"
        vars(self).update(_model=model, _backbone=backbone, config=config)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._model, name, value)

    def eval(self) -> "_View":
        self._model.eval()
        return self

    def __call__(self, **batch: Any) -> Any:
        if "cu_seq_lens_q" not in batch:  # It is finding out the shapes of the keys.
            return self._model(**batch)
        if not reads_padding(self._backbone, None):
            raise RuntimeError(
                "gqa: transformers' attention must now run, but this continuous batching manager "
                "makes no masks for it; start a new manager"
            )
        inputs = {name: batch[name] for name in _INPUTS if name in batch}
        inputs |= {"attention_mask": {MASK_KEY: Padding()}, PAGES_KEY: PagedBatch(batch)}
        return self._model(**inputs, use_cache=False)


class _Cache(PagedAttentionCache):
    def search_prefix_match(self, request_id: str, prompt_ids: list[int]) -> Any:
        # A prompt that matched whole would write its last token again, in a page that it shares.
        return super().search_prefix_match(request_id, prompt_ids[:-1])


class _Manager(ContinuousBatchingManager):
    """It mends two faults of transformers 5.17. Later releases have neither, nor this method."""

    def _create_batch_processor(self) -> Any:
        processor = super()._create_batch_processor()
        processor.cache.__class__ = _Cache
        if self.model.device.type == "cuda":
            # The inputs are being cleared on this stream, and another is about to fill them.
            torch.cuda.synchronize(self.model.device)
        return processor


def start_manager(
    model: Any,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
) -> Any:
    """Do what ``init_continuous_batching`` does, on a view if ``gqa`` can serve all layers."""
    start, backbone = type(model).init_continuous_batching, _paged_backbone(model)
    if (kept := kept_manager(model)) is not None and not _still_fits(kept, model, backbone):
        drop_kept_manager(model)
    if backbone is None:
        return start(model, generation_config, continuous_batching_config, workload_hints)
    view = _View(model, backbone)
    if kept_manager(model) is not None:
        return start(view)

    generation = generation_config or model.generation_config
    given = continuous_batching_config or getattr(generation, "continuous_batching_config", None)
    settings = copy.copy(given or ContinuousBatchingConfig())
    if settings.use_cuda_graph is None and not _can_capture(model):
        settings.use_cuda_graph = False
    # The manager would turn the page table off, since it finds no flash attention to import.
    pages = _pages_per_request(backbone.config, settings, workload_hints)
    settings.max_blocks_per_request = 0
    manager = start(view, generation_config, settings, workload_hints)
    manager.continuous_batching_config.max_blocks_per_request = pages
    manager.__class__ = _Manager
    return manager


def _paged_backbone(model: nn.Module) -> Any:
    """Return the model's backbone if it has one, and ``gqa`` can serve all of its layers."""
    backbones: list[Any] = [module for module in model.modules() if step_hooks(module)]
    if len(backbones) != 1 or not reads_padding(backbone := backbones[0], None):
        return None
    return backbone if all(isinstance(mixer_of(x), FusedGqa) for x in backbone.layers) else None


def _still_fits(manager: Any, model: nn.Module, backbone: Any) -> bool:
    """Return whether a manager's masks and graphs are right for the model as it is now."""
    if not isinstance(manager, _Manager):
        return backbone is None
    has_graphs = any(manager.continuous_batching_config.cuda_graph_booleans)
    return backbone is not None and (not has_graphs or _can_capture(model))


def _can_capture(model: Any) -> bool:
    """The manager fails its requests if a capture fails, as transformers' experts can make it."""
    experts = (module for module in model.modules() if type(module).__name__.endswith("Experts"))
    if not all(isinstance(x, FusedModule) and not x.difference(x) for x in experts):
        return False
    return model.device.type == "cuda" and not (capture_obstacle(model) or unknown_code(model))


def _pages_per_request(config: Any, settings: Any, hints: Any) -> int:
    """Return the width of the page table that the manager would give flash attention."""
    types = getattr(config, "layer_types", None)
    if SLIDING in types if types else getattr(config, "sliding_window", None) is not None:
        return 0  # It has none for a ring.
    resolved = copy.copy(settings)
    initialization.resolve_using_hints(resolved, hints)
    initialization.resolve_without_hints(resolved)
    pages: int = resolved.max_blocks_per_request
    return pages
