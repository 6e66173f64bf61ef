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

    counts = check_patched(model, run_with_same_keys, dtype)
    last = choices[-1][0, -1]
    assert 2 * (last >= 0).sum() < sum(step.shape[1] for step in choices), "too little was pruned"
    return counts


@pytest.mark.heavy
def test_prefill_and_decode(device, dtype):
    ids, steps = random_ids(2, 102, device), [70] + [1] * 32
    counts = _check_with_pruning(tiny_glm().to(device), lambda m: run_steps(m, ids, steps), dtype)
    assert counts["kda_prepare"] == len(steps)
    assert counts["masked_attention"] == 2 * len(steps)
    assert counts["rms_norm"] == 12 * len(steps)
    assert counts["swiglu"] >= 4 * len(steps)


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
    assert onepass.patch(loaded).replaced["layers.0.self_attn"] == "kda_prepare"
    assert_as_accurate(run_steps(loaded, ids, [14, 1, 1]), stock, model(ids).last_hidden_state)


def test_cache_holds_the_latent_and_the_stock_history():
    model, ids = tiny_glm(), random_ids(2, 12)
    caches = [DynamicCache(config=model.config) for _ in range(2)]
    for variant, cache in zip((narrowed(model), patched(model)), caches, strict=True):
        run_steps(variant, ids, [10, 1, 1], cache=cache)
    stock, fused = (cache.layers for cache in caches)
    assert fused[1].keys.shape == (2, 1, 12, 512)
    assert fused[1].values.numel() == 0
    history, expected = (layers[0].conv_states[0][..., 1:].mT for layers in (fused, stock))
    assert row_errors(history, expected.float()).max() < 0.02


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
def test_generate(options):
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
    vision |= {"out_hidden_size": GLM["hidden_size"], "projection_intermediate_size": 32}
    config = Glm5NextConfig(text_config=GLM | {"index_topk": 32}, vision_config=vision)
    model = randomize(Glm5NextForConditionalGeneration(config))
    outputs = {"output_logits": True, "return_dict_in_generate": True}
    with OpCalls() as calls:
        output = patched(model).generate(random_ids(2, 9), max_new_tokens=8, **outputs, **options)
    assert calls.counts["kda_prepare"] == 8
    rows = output.beam_indices.T if options else [slice(None)] * 8
    logits = torch.stack([step[row] for step, row in zip(output.logits, rows, strict=True)], dim=1)
    stock, exact = (m(output.sequences[:, :-1]).logits[:, -8:] for m in (narrowed(model), model))
    assert_as_accurate(logits, stock, exact)
