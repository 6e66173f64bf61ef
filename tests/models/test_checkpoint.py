"""Real weights on a real prompt, which have outliers that random ones lack."""

import os

import pytest
import torch
from transformers import AutoModel

from models.excerpt import CHECKPOINT, LAYERS, write_excerpt
from models.harness import check_patched, run_steps


@pytest.fixture(scope="module")
def excerpt(tmp_path_factory):
    if folder := os.environ.get("ONEPASS_TEST_CHECKPOINT"):
        return folder
    folder = tmp_path_factory.mktemp("excerpt")
    try:
        write_excerpt(folder)
    except OSError:
        pytest.skip(f"cannot download {CHECKPOINT}, and ONEPASS_TEST_CHECKPOINT is not set")
    return folder


def test_real_layers_agree_with_stock(excerpt, device):
    model = AutoModel.from_pretrained(excerpt, dtype=torch.float32).to(device)
    ids = torch.arange(model.config.vocab_size, device=device)[None]
    steps = [ids.shape[1] - 16] + [1] * 16
    counts = check_patched(model, lambda m: run_steps(m, ids, steps))
    assert counts["gqa"] == counts["swiglu"] == LAYERS * len(steps)
