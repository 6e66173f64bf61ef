"""The sparse attention of DeepSeek V3.2 and GLM-5."""

import copy

import pytest
import torch
from transformers import StaticCache

import onepass
from models.families import tiny
from models.harness import (
    OpCalls,
    assert_as_if_alone,
    check_patched,
    narrowed,
    patched,
    random_ids,
    run_steps,
)
from onepass.models.fused import latent

both = pytest.mark.parametrize("family", ["deepseek_v32", "glm_moe_dsa"])


def test_yarn_and_own_positions_in_runs_of_queries(monkeypatch, device):
    """With ``mscale_all_dim``, YaRN also changes the scale of the scores."""
    monkeypatch.setattr(latent, "_QUERY_RUN", 24)
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "mscale": 1.0}
    yarn |= {"mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
    model, ids = tiny("deepseek_v32", rope_parameters=yarn).to(device), random_ids(2, 30, device)
    positions = torch.stack([torch.arange(30) + 5000, torch.arange(30) * 3]).to(device)
    options = {"position_ids": positions, "attention_mask": torch.ones_like(ids)}
    assert check_patched(model, lambda m: m(ids, **options).logits)["sparse_attention"] == 2 * 3


def test_the_cache_holds_one_latent_and_one_key_a_token():
    cache = patched(tiny("glm_moe_dsa"))(random_ids(1, 20)).past_key_values
    widths = [
        [x.shape[2] for x in layer.tensors.values() if x.dim() == 3] for layer in cache.layers
    ]
    assert widths == [[576, 128], [576]]


@both
def test_as_from_pretrained_loads_it_in_float16(family, tmp_path):
    model, ids = tiny(family), random_ids(2, 24)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.float16)
    assert loaded.model.layers[0].self_attn.indexer.weights_proj.weight.dtype == torch.float32
    assert onepass.patch(loaded).replaced["model.layers.0.self_attn"] == "sparse_attention"
    with OpCalls() as calls:
        output = run_steps(loaded, ids, [22, 1, 1])
    assert_as_if_alone(model, ids, [0, 0], output, calls.selections)


def test_autocast(device):
    model, ids = tiny("deepseek_v32").to(device), random_ids(2, 24, device)
    fused = patched(model)
    with torch.autocast(device, torch.bfloat16), OpCalls() as calls:
        output = run_steps(fused, ids, [22, 1, 1])
    assert_as_if_alone(model, ids, [0, 0], output, calls.selections)


def test_decode_compiles_as_one_graph():
    model, ids = patched(tiny("glm_moe_dsa")), random_ids(1, 9)
    cache = StaticCache(model.config, 16)
    model(ids[:, :8], past_key_values=cache)
    expected = model(ids[:, 8:], past_key_values=copy.deepcopy(cache)).logits
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(compiled(ids[:, 8:], past_key_values=cache).logits, expected)


@both
def test_other_sizes_keep_stock_attention_in_fused_layers(family):
    model, ids = tiny(family, kv_lora_rank=256, index_topk=32), random_ids(2, 12)
    assert "256 latent" in onepass.patch(narrowed(model)).skipped["model.layers.0.self_attn"]
    assert "sparse_attention" not in check_patched(model, lambda m: run_steps(m, ids, [11, 1]))


@both
def test_the_self_check_notices_other_pairs_of_channels_in_the_indexer(family, monkeypatch):
    model = patched(tiny(family))
    fused = type(model.model.layers[0].self_attn)
    monkeypatch.setattr(fused, "indexer_interleaves", not fused.indexer_interleaves)
    assert "self-check found" in onepass.patch(model).skipped["model.layers.0.self_attn"]
