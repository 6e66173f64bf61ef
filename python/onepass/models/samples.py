"""Finds the samples that a call packs into its rows, as ``DataCollatorWithFlattening`` does."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from onepass.models.packing import Packing, locate, named_samples, split_rows
from onepass.models.padding import is_bidirectional, is_padding_mask, read_jumps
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
    if samples is None and mask is None and cache is None:
        samples = _restarts(config, inputs, kwargs)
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


def leaves_jumps_to_mask(config: Any, kwargs: Mapping[str, Any], *, takes_mask: bool) -> bool:
    """Return whether transformers' mask must say what ``position_ids`` that are no samples mean.

    Without a cache, most families divide a row wherever they do not go up by one, and others do
    not. Attention that ``takes_mask`` follows that, and any other sees the row whole.
    """
    if (positions := _text_positions(kwargs)) is None or _makes_cache(config, kwargs):
        return False
    jumps = read_jumps(positions)
    return jumps is None or (takes_mask and bool(jumps.any()))


def _restarts(config: Any, inputs: Tensor, kwargs: Mapping[str, Any]) -> Packing | None:
    """Return the samples of a call with no mask or cache, if its positions plainly are packed.

    They are if they always either go up by one or return to the lowest. Where only the config asks
    for a cache, there must be a single row, as there must for transformers' flash attention.
    """
    positions = _text_positions(kwargs)
    if positions is None or kwargs.get("use_cache"):
        return None
    if len(inputs) > 1 and _makes_cache(config, kwargs):
        return None
    if (jumps := read_jumps(positions)) is None or not jumps.any() or jumps.all():
        return None
    are_restarts = (positions[..., 1:][jumps] == positions.min()).all()
    return split_rows(inputs, jumps) if are_restarts else None


def _text_positions(kwargs: Mapping[str, Any]) -> Tensor | None:
    positions: Tensor | None = kwargs.get("position_ids")
    if positions is not None and positions.dim() == 3:
        return positions[0] if len(positions) == _TEXT_AND_IMAGE_AXES else None
    return positions


def _makes_cache(config: Any, kwargs: Mapping[str, Any]) -> bool:
    return bool(config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"])
