"""The calls that a patched model refuses."""

import pytest
import torch
from transformers import StaticCache

from models.families import dense_and_sparse, tiny_llama
from models.harness import patched, random_ids


@dense_and_sparse
def test_refuses_training_and_attention_weights(build):
    model, ids = patched(build()), random_ids(1, 8)
    with pytest.raises(ValueError, match="output_attentions"):
        model(ids, output_attentions=True)
    with pytest.raises(RuntimeError, match=r"model\.eval"):
        model.train()(ids)


def test_refuses_a_mask_per_head():
    mask = torch.ones(1, 4, 8, 8, dtype=torch.bool)
    with pytest.raises(ValueError, match=r"attention_mask: .* got \[1, 4, 8, 8\]"):
        patched(tiny_llama())(random_ids(1, 8), attention_mask=mask)


@dense_and_sparse
def test_refuses_the_cache_of_another_batch(build):
    model = patched(build())
    cache = model(random_ids(1, 8), use_cache=True).past_key_values
    with pytest.raises(ValueError, match="past_key_values"):
        model(random_ids(2, 1), past_key_values=cache)


@dense_and_sparse
def test_refuses_to_overfill_a_static_cache(build):
    model, ids = patched(build()), random_ids(1, 8)
    cache = StaticCache(model.config, 8)
    model(ids, past_key_values=cache)
    with pytest.raises(RuntimeError, match="static cache is full"):
        model(ids[:, :1], past_key_values=cache)
