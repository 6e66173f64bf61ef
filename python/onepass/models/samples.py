"""Finds the samples that a call packs into its rows, as ``DataCollatorWithFlattening`` does."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from onepass.models.packing import Packing, locate, named_samples, split_rows
from onepass.models.padding import is_bidirectional, is_padding_mask
from onepass.models.step import cache_of

_TEXT_AND_IMAGE_AXES = 4  # Qwen3.5's position_ids may have the text's, and then three for images.


def find_samples(config: Any, inputs: Tensor, kwargs: Mapping[str, Any]) -> Packing | None:
    """Return the samples in a backbone's call, unless each row is one or a dense mask decides."""
    if is_bidirectional(config, kwargs):
        return None
    mask, cache = kwargs.get("attention_mask"), cache_of(kwargs)
    if mask is not None and not is_padding_mask(mask):
        return None
    samples = named_samples(inputs, kwargs)
    if samples is None and mask is None and cache is None and not torch.compiler.is_compiling():
        ends = _sample_ends(config, kwargs)
        samples = split_rows(inputs, ends) if ends is not None and ends.any() else None
    if samples is None or len(samples.offsets) == len(inputs) + 1:
        return None
    if cache is not None or (mask is not None and not mask.all()):
        raise ValueError(
            "cu_seq_lens_q and seq_idx: packed samples take neither past_key_values nor an "
            "attention_mask that hides tokens"
        )
    return samples


def isolate(samples: Packing, inputs: Tensor, kwargs: dict[str, Any]) -> None:
    """Change a backbone's arguments so that each sample stands alone.

    The call then has no mask and makes no cache, since none could continue several samples in a
    row. That is also when transformers' own masks follow the restarts of ``position_ids``.
    """
    if kwargs.get("position_ids") is None:
        positions = locate(samples.offsets, inputs.shape[:2].numel())[1]
        kwargs["position_ids"] = positions.view(inputs.shape[:2])
    kwargs.update(attention_mask=None, use_cache=False)


def _sample_ends(config: Any, kwargs: Mapping[str, Any]) -> Tensor | None:
    """Return where the positions of a call with no mask or cache say that a sample ends.

    Without ``use_cache``, transformers divides a row wherever they do not go up by one. If only
    the config asks for a cache, they must return to 0, as they must for its flash attention.
    """
    positions: Tensor | None = kwargs.get("position_ids")
    if positions is not None and positions.dim() == 3:
        positions = positions[0] if len(positions) == _TEXT_AND_IMAGE_AXES else None
    if positions is None or kwargs.get("use_cache"):
        return None
    if kwargs.get("use_cache") is None and config.use_cache:
        return positions[..., 1:] == 0
    return positions.diff() != 1
