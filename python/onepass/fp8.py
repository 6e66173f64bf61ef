"""The layouts of FP8 group scales."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

GROUP_SIZE = 128
_TMA_ROW_MULTIPLE = 4  # TMA needs 16-byte strides, and a scale is 4 bytes.
_EXPONENTS_PER_WORD = 4

ScaleLayout = Literal["row_major", "column_major", "tma_aligned", "packed"]
"""How the scales of ``M`` rows and ``G`` groups are stored; ``Mp`` is ``M`` rounded up to 4.

- ``row_major``: float32 ``[M, G]``, contiguous.
- ``column_major``: float32 ``[M, G]`` with strides ``(1, M)``.
- ``tma_aligned``: float32 ``[M, G]`` with strides ``(1, Mp)``, as DeepGEMM takes on Hopper.
- ``packed``: int32 ``[M, ceil(G / 4)]`` with strides ``(1, Mp)``, four UE8M0 bytes to a word.

Further leading axes, such as experts, hold one such matrix each.
"""

Quantized = tuple[Tensor, Tensor]
"""e4m3 codes, and the scales that multiply them."""


def empty_quantized(
    shape: Sequence[int], device: torch.device | str, *, scale_layout: ScaleLayout = "row_major"
) -> Quantized:
    """Allocate e4m3 codes of ``shape`` and their scales, for use as ``out=``. Both hold zeros."""
    return new_quantized(shape, device, scale_layout, zeroed=True)


def new_quantized(
    shape: Sequence[int], device: torch.device | str, layout: ScaleLayout, *, zeroed: bool = False
) -> Quantized:
    """Allocate the result of an operation, which must write every element unless it is zeroed."""
    *leading, width = shape
    groups = width // GROUP_SIZE
    allocate = torch.zeros if zeroed else torch.empty
    codes = allocate(tuple(shape), dtype=torch.float8_e4m3fn, device=device)
    if layout == "row_major":
        return codes, allocate((*leading, groups), dtype=torch.float32, device=device)
    if layout not in ("column_major", "tma_aligned", "packed"):
        raise ValueError(
            "scale_layout: expected 'row_major', 'column_major', 'tma_aligned' or 'packed', "
            f"got {layout!r}"
        )
    if not leading:
        raise ValueError(
            f"scale_layout: expected at least 2 axes for {layout!r}, got shape {list(shape)}"
        )

    *matrices, rows = leading
    packed = layout == "packed"
    columns = (groups + _EXPONENTS_PER_WORD - 1) // _EXPONENTS_PER_WORD if packed else groups
    pitch = rows
    if layout != "column_major":
        pitch = (rows + _TMA_ROW_MULTIPLE - 1) // _TMA_ROW_MULTIPLE * _TMA_ROW_MULTIPLE
        # No kernel writes the padding, and torch.save would show it. Compiled code does not ask
        # whether there is any, so that it serves every number of rows.
        if torch.compiler.is_compiling() or pitch > rows:
            allocate = torch.zeros
    dtype = torch.int32 if packed else torch.float32
    return codes, allocate((*matrices, columns, pitch), dtype=dtype, device=device)[..., :rows].mT
