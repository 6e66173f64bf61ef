"""What patching adds to the peak of a GPU's memory."""

import gc

import pytest
import torch

import onepass
from models.families import tiny
from models.harness import narrowed, random_ids
from models.quantized import write_checkpoint

pytestmark = pytest.mark.cuda

# A single layer is the worst case: its gate and up projections are most of the model.
QWEN3 = {"hidden_size": 1024, "intermediate_size": 6144, "num_hidden_layers": 1}
# Here a copy of the two kv_b_proj in 16 bits would be larger than the model.
GLM = {"intermediate_size": 256, "q_lora_rank": 128, "qk_nope_head_dim": 512, "v_head_dim": 512}


def _requested(kind):
    """Unlike allocated bytes, these do not depend on the free blocks that other tests left."""
    gc.collect()
    return torch.cuda.memory_stats()[f"requested_bytes.all.{kind}"]


@pytest.mark.parametrize(
    ("family", "sizes", "is_fp8"),
    [
        ("qwen3", QWEN3, False),
        ("qwen3", QWEN3, True),
        ("glm5_next", GLM, False),
        ("glm5_next", GLM, True),
    ],
)
def test_patching_adds_at_most_5_percent(family, sizes, is_fp8, tmp_path):
    model, ids = tiny(family, **sizes), random_ids(1, 8, "cuda")
    saved = write_checkpoint(tmp_path, model) if is_fp8 else None

    def load():
        return saved.load("cuda") if saved else narrowed(model).cuda()

    first = load()
    onepass.patch(first)
    first(ids)  # Libraries allocate their workspaces once.
    del first
    others = _requested("current")
    loaded = load()
    before = _requested("current")
    torch.cuda.reset_peak_memory_stats()
    assert set(onepass.patch(loaded).skipped) <= {"model.visual"}
    assert _requested("peak") <= 1.05 * before
    loaded(ids)
    assert _requested("current") - before <= 0.01 * (before - others)
