import pytest
import torch
from transformers import DynamicCache, StaticCache

import onepass
from models.families import GLM, tiny_glm
from models.harness import (
    MIXER_SLACK,
    OpCalls,
    assert_as_accurate,
    check_patched,
    left_padding,
    narrowed,
    patched,
    random_ids,
    row_errors,
    run_steps,
)
from onepass.models.fused import latent


@pytest.mark.heavy
def test_float16_and_the_real_latent_size(device):
    model, ids = tiny_glm(kv_lora_rank=512).to(device), random_ids(2, 74, device)
    steps = [70, 1, 1, 1, 1]
    check_patched(model, lambda m: run_steps(m, ids, steps), torch.float16, MIXER_SLACK[device])


@pytest.mark.parametrize(
    "config",
    [{}, {"index_kpool": 1}, {"index_kpool": 16, "index_topk": 32}, {"linear_num_heads": 8}],
    ids=["pools-of-4", "no-pools", "pools-of-16", "merged-kda"],
)
def test_steps_shorter_than_the_convolution_and_a_pool(config):
    ids = random_ids(2, 60)
    check_patched(tiny_glm(**config), lambda m: run_steps(m, ids, [1, 2, 1, 50, 3, 2, 1]))


@pytest.mark.parametrize(("tail", "count"), [(True, 19), (False, 16)])
def test_it_attends_to_the_best_pools_alone(tail, count):
    with OpCalls() as calls:
        patched(tiny_glm(index_kpool_always_select_tail=tail))(random_ids(1, 59), use_cache=False)
    assert (calls.selections[0][0, -1] >= 0).sum() == count


def test_a_long_prompt_attends_in_runs(monkeypatch):
    monkeypatch.setattr(latent, "_QUERY_RUN", 32)
    ids = random_ids(2, 40)
    assert check_patched(tiny_glm(), lambda m: m(ids)[0])["sparse_attention"] == 2 * 3


@pytest.mark.parametrize("lower_bound", [-5.0, None], ids=["bounded", "softplus"])
def test_kda_layer_from_weak_to_saturated_decay(lower_bound, device):
    model = tiny_glm()
    attention = model.layers[0].self_attn
    attention.forget_gate.safe_gate_lower_bound = lower_bound
    attention.forget_gate.A_log.copy_(torch.tensor([-0.5, 1.0]))
    attention.forget_gate.dt_bias.copy_(torch.linspace(-8, 8, 128).bfloat16().repeat(2))
    x = torch.randn(2, 75, GLM["hidden_size"]).bfloat16().to(device)

    def run(layer):
        cache = DynamicCache(config=model.config)
        steps = x.to(layer.q_proj.weight.dtype).split([68, 1, 5, 1], dim=1)
        return torch.cat([layer(step, cache) for step in steps], dim=1)

    counts = check_patched(attention.to(device), run, slack=MIXER_SLACK[device])
    assert counts == {"delta_mixer": 2, "delta_step": 2}


def test_the_gated_norm_is_reported_under_the_op_that_runs_it():
    name = "layers.0.self_attn.o_norm"
    assert onepass.patch(narrowed(tiny_glm())).replaced[name] == "delta_mixer"
    assert onepass.patch(narrowed(tiny_glm(linear_head_dim=64))).replaced[name] == "rms_norm"


@pytest.mark.parametrize("experts", ["eager", "batched_mm", "grouped_mm"])
def test_each_way_to_run_experts(experts):
    ids = random_ids(8, 16)
    model = tiny_glm(experts_implementation=experts)
    assert check_patched(model, lambda m: m(ids).last_hidden_state)["moe"] == 1


def test_float32_convolution_as_from_pretrained_loads_it(tmp_path):
    model, ids = tiny_glm(), random_ids(2, 16)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert loaded.layers[0].self_attn.conv1d.weight.dtype == torch.float32
    stock = run_steps(loaded, ids, [14, 1, 1])
    assert onepass.patch(loaded).replaced["layers.0.self_attn"] == "delta_mixer"
    assert_as_accurate(run_steps(loaded, ids, [14, 1, 1]), stock, model(ids).last_hidden_state)


def test_cache_holds_the_latent_and_the_stock_states():
    model, ids = tiny_glm(), random_ids(2, 12)
    caches = [DynamicCache(config=model.config) for _ in range(2)]
    for variant, cache in zip((narrowed(model), patched(model)), caches, strict=True):
        run_steps(variant, ids, [10, 1, 1], cache=cache)
    assert caches[1].get_seq_length() == 12
    stock, fused = (cache.layers for cache in caches)
    assert {name: x.shape[2:] for name, x in fused[2].tensors.items()} == {"latents": (256,)}
    history, expected = (layers[0].conv_states[0][..., 1:].mT for layers in (fused, stock))
    assert row_errors(history, expected.float()).max() < 0.02
    state, expected = (layers[0].recurrent_states[0].flatten(2) for layers in (fused, stock))
    assert state.dtype == torch.float32
    assert row_errors(state, expected).max() < 0.02


@pytest.mark.parametrize("kind", [DynamicCache, StaticCache])
def test_a_reset_cache_starts_afresh(kind):
    model, ids = patched(tiny_glm()), random_ids(2, 12)
    cache = kind(config=model.config, **{"max_cache_len": 16} if kind is StaticCache else {})
    expected = run_steps(model, ids, [1, 10, 1])
    run_steps(model, ids.flip(1), [11, 1], mask=left_padding(ids, [0, 3]), cache=cache)
    cache.reset()
    assert torch.equal(run_steps(model, ids, [1, 10, 1], cache=cache), expected)
