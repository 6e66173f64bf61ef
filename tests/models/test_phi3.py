"""Phi-3's long RoPE, and the dropout in its layers."""

import torch

from models.families import tiny
from models.harness import check_patched, narrowed, patched, random_ids, row_errors, run_steps


def test_long_rope_switches_its_factors_during_decoding(device):
    """The heads have 96 channels, as in Phi-3.5-mini."""
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [9.0] * 48}
    rope |= {"rope_theta": 100.0, "factor": 32.0, "partial_rotary_factor": 1.0}
    sizes = {"hidden_size": 384, "head_dim": 96, "original_max_position_embeddings": 16}
    model = tiny("phi3", rope_parameters=rope, **sizes).to(device)
    ids = random_ids(2, 19, device)
    assert check_patched(model, lambda m: run_steps(m, ids, [15, 1, 1, 1, 1]))["gqa"] == 10


def test_dropout_that_is_switched_on_still_drops():
    model, ids = tiny("phi3", resid_pdrop=1.0), random_ids(2, 9)
    fused, stock = patched(model), narrowed(model)
    for each in (fused, stock):
        each.model.layers[1].resid_mlp_dropout.train()
    assert row_errors(fused(ids).logits, stock(ids).logits.float()).max() < 0.05
    assert not torch.allclose(stock(ids).logits.float(), model(ids).logits, atol=0.5)
