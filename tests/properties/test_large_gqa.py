"""Random calls of gqa that only the GPU has time for."""

import pytest
import torch

from properties.cases import explaining, seeded
from specs.gqa import draw_call
from support.gqa import check_gqa


@pytest.mark.cuda
@pytest.mark.parametrize("seed", range(200))
def test_large_gqa_against_float64(seed, request):
    """Long prompts in large batches are beyond the CPU backend's time."""
    with torch.device("cuda"):
        call = draw_call(seeded(f"large-{seed}"), discount=20)
        with explaining(call, request):
            check_gqa(call)
