import pytest
import torch
from transformers import (
    DynamicCache,
    Glm5NextConfig,
    Glm5NextForConditionalGeneration,
    StaticCache,
)

import onepass
from models.harness import (
    GLM,
    MIXER_SLACK,
    OpCalls,
    assert_as_accurate,
    check_patched,
    left_padding,
    narrowed,
    patched,
    random_ids,
    randomize,
    row_errors,
    run_steps,
    tiny_glm,
)


def _indexer(model):
    return model.layers[1].self_attn.indexer


def _check_with_pruning(model, run, dtype=torch.bfloat16):
    """Like ``check_patched``, with the float32 run's choice of keys imposed on the other two.

    Rounding flips close choices, and the error from one flip would hide that of an op.
    """
    choices = []

    def run_with_same_keys(variant):
        own = []

        def impose(_module, _args, indices):
            own.append(indices)
            if variant is model:
                choices.append(indices)
            return choices[len(own) - 1]

        with _indexer(variant).register_forward_hook(impose):
            output = run(variant)
        own, imposed = torch.cat(own, dim=1), torch.cat(choices, dim=1)
        shared = (own[..., None] == imposed[..., None, :]).any(-1)
        assert shared.float().mean() > 0.9, "the indexer chose other keys"
        return output

    counts = check_patched(model, run_with_same_keys, dtype, MIXER_SLACK[model.device.type])
    last = choices[-1][0, -1]
    assert 2 * (last >= 0).sum() < sum(step.shape[1] for step in choices), "too little was pruned"
    return counts


@pytest.mark.heavy
def test_prefill_and_decode(device, dtype):
    ids, steps = random_ids(2, 102, device), [70] + [1] * 32
    counts = _check_with_pruning(tiny_glm().to(device), lambda m: run_steps(m, ids, steps), dtype)
    assert (counts["delta_mixer"], counts["delta_step"]) == (1, len(steps) - 1)
    assert counts["masked_attention"] == 2 * len(steps)
    assert counts["rms_norm"] == 11 * len(steps)
    assert counts["swiglu"] >= 4 * len(steps)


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


def test_steps_shorter_than_the_convolution():
    ids = random_ids(2, 60)
    _check_with_pruning(tiny_glm(), lambda m: run_steps(m, ids, [1, 2, 1, 50, 3, 2, 1]))


def test_no_cache():
    ids = random_ids(2, 60)
    _check_with_pruning(tiny_glm(), lambda m: m(ids, use_cache=False).last_hidden_state)


def test_left_padding(device):
    ids = random_ids(2, 60, device)
    mask = left_padding(ids, [0, 13])
    _check_with_pruning(
        tiny_glm().to(device),
        lambda m: run_steps(m, ids, [50, 8, 1, 1], mask=mask)[mask.bool()],
    )


def test_static_cache():
    ids = random_ids(2, 60)
    _check_with_pruning(
        tiny_glm(), lambda m: run_steps(m, ids, [58, 1, 1], cache=StaticCache(m.config, 75))
    )


@pytest.mark.parametrize("experts", ["eager", "batched_mm", "grouped_mm"])
def test_each_way_to_run_experts(experts):
    ids = random_ids(8, 16)
    model = tiny_glm(experts_implementation=experts)
    assert check_patched(model, lambda m: m(ids).last_hidden_state)["swiglu"] >= 4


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
    stock, fused = (cache.layers for cache in caches)
    assert fused[1].keys.shape == (2, 1, 12, 512)
    assert fused[1].values.numel() == 0
    history, expected = (layers[0].conv_states[0][..., 1:].mT for layers in (fused, stock))
    assert row_errors(history, expected.float()).max() < 0.02
    state, expected = (layers[0].recurrent_states[0].flatten(2) for layers in (fused, stock))
    assert state.dtype == torch.float32
    assert row_errors(state, expected).max() < 0.02


def test_a_reset_cache_starts_afresh():
    model, ids = patched(tiny_glm()), random_ids(2, 12)
    cache = StaticCache(model.config, 16)
    expected = run_steps(model, ids, [1, 10, 1], cache=cache)
    cache.reset()
    assert torch.equal(run_steps(model, ids, [1, 10, 1], cache=cache), expected)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_generate(options):
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
    vision |= {"out_hidden_size": GLM["hidden_size"], "projection_intermediate_size": 32}
    config = Glm5NextConfig(text_config=GLM | {"index_topk": 32}, vision_config=vision)
    model = randomize(Glm5NextForConditionalGeneration(config))
    outputs = {"output_logits": True, "return_dict_in_generate": True}
    with OpCalls() as calls:
        output = patched(model).generate(random_ids(2, 9), max_new_tokens=8, **outputs, **options)
    assert (calls.counts["delta_mixer"], calls.counts["delta_step"]) == (1, 7)
    rows = output.beam_indices.T if options else [slice(None)] * 8
    logits = torch.stack([step[row] for step, row in zip(output.logits, rows, strict=True)], dim=1)
    stock, exact = (m(output.sequences[:, :-1]).logits[:, -8:] for m in (narrowed(model), model))
    assert_as_accurate(logits, stock, exact)
