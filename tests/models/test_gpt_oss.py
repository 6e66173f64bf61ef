"""gpt-oss's sinks, on both of attention's paths and in both types."""

import pytest
import torch

import onepass
from models.families import tiny
from models.harness import OpCalls, assert_as_if_alone, check_patched, random_ids, run_steps


def test_sinks_under_a_mask_of_the_callers(device):
    model, ids = tiny("gpt_oss").to(device), random_ids(2, 12, device)
    hidden = (torch.rand(2, 1, 12, 12) < 0.6) & ~torch.eye(12, dtype=torch.bool)

    def run(m):
        mask = torch.zeros(hidden.shape).masked_fill(hidden, -torch.inf).to(device, m.dtype)
        return m(ids, attention_mask=mask, use_cache=False).logits

    assert check_patched(model, run)["masked_attention"] == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_as_from_pretrained_loads_it(dtype, tmp_path):
    """In float16, its norms stay in float32."""
    model, ids = tiny("gpt_oss"), random_ids(2, 14)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=dtype)
    onepass.patch(loaded)
    with OpCalls() as calls:
        output = run_steps(loaded, ids, [12, 1, 1])
    assert calls.counts["gqa"] == calls.counts["route"] == 6
    assert_as_if_alone(model, ids, [0, 0], output)
