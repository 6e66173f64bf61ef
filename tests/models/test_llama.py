import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache

from models.families import tiny, tiny_llama
from models.harness import (
    OpCalls,
    assert_as_accurate,
    check_patched,
    left_padding,
    narrowed,
    patched,
    random_ids,
    run_steps,
)

LAYERS = 2


def test_float16(device):
    model, ids = tiny_llama().to(device), random_ids(2, 40, device)
    check_patched(model, lambda m: run_steps(m, ids, [37, 1, 1, 1]), torch.float16)


@pytest.mark.parametrize(
    "config",
    [
        {"head_dim": 128, "num_key_value_heads": 1},
        {"head_dim": 96, "num_key_value_heads": 4},
        {"attention_bias": True, "mlp_bias": True},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}},
        {"attn_implementation": "eager"},
    ],
    ids=["one-kv-head", "no-grouping", "biases", "yarn", "eager"],
)
def test_variants_continue_from_a_cache(config):
    ids = random_ids(2, 40)
    counts = check_patched(tiny_llama(**config), lambda m: run_steps(m, ids, [20, 1, 17, 1, 1]))
    assert counts["gqa"] == 5 * LAYERS


@pytest.mark.parametrize("use_cache", [False, True])
def test_plain_forward_with_own_positions(use_cache):
    ids = random_ids(2, 24)
    positions = torch.stack([torch.arange(24) + 5000, torch.arange(24) * 3])
    options = {"position_ids": positions, "attention_mask": torch.ones_like(ids)}
    counts = check_patched(tiny_llama(), lambda m: m(ids, use_cache=use_cache, **options).logits)
    assert counts["gqa"] == LAYERS


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_left_padding(device, implementation):
    ids = random_ids(3, 30, device)
    mask = left_padding(ids, [0, 7, 19])
    counts = check_patched(
        tiny_llama(attn_implementation=implementation).to(device),
        lambda m: run_steps(m, ids, [22, 5, 1, 1, 1], mask=mask)[mask.bool()],
    )
    assert counts["gqa"] == 5 * LAYERS


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
def test_a_gap_in_the_mask_after_a_padded_prompt(family, device):
    ids = random_ids(2, 30, device)
    mask = left_padding(ids, [0, 7])
    mask[0, 20:23] = 0
    counts = check_patched(
        tiny(family).to(device), lambda m: run_steps(m, ids, [20, 8, 1, 1], mask=mask)[mask.bool()]
    )
    assert counts["masked_attention"] == 3 * counts["gqa"] > 0


@pytest.mark.parametrize("kind", ["boolean", "additive", "bidirectional"])
def test_other_masks(kind):
    ids = random_ids(2, 24)
    visible = (torch.rand(2, 1, 24, 24) < 0.4) | torch.eye(24, dtype=torch.bool)
    additive = torch.randn(visible.shape).bfloat16().masked_fill(~visible, -torch.inf)

    def run(model):
        options = {
            "boolean": {"attention_mask": visible},
            "additive": {"attention_mask": additive.to(model.dtype)},
            "bidirectional": {"is_causal": False},
        }
        return model(ids, use_cache=False, **options[kind]).logits

    assert check_patched(tiny_llama(), run)["masked_attention"] == LAYERS


def test_static_cache(device):
    ids = random_ids(2, 24, device)

    def run(model):
        return run_steps(model, ids, [17, 4, 1, 1, 1], cache=StaticCache(model.config, 35))

    assert check_patched(tiny_llama().to(device), run)["gqa"] == 5 * LAYERS


def test_static_cache_with_a_sliding_window():
    ids = random_ids(2, 24)

    def run(model):
        return run_steps(model, ids, [7, 14, 1, 1, 1], cache=StaticCache(model.config, 35))

    assert check_patched(tiny("mistral"), run)["masked_attention"] == 5 * LAYERS


@pytest.mark.parametrize("family", ["llama", "glm5_next"])
def test_decode_compiles_as_one_graph(family):
    model, ids = patched(tiny(family)), random_ids(1, 9)
    model.set_experts_implementation("batched_mm")
    cache = StaticCache(model.config, 16)
    model(ids[:, :8], past_key_values=cache)
    expected = model(ids[:, 8:], past_key_values=copy.deepcopy(cache)).logits
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(ids[:, 8:], past_key_values=cache).logits, expected)


def test_a_dynamic_cache_passes_between_eager_and_compiled_steps():
    model, ids = patched(tiny_llama()), random_ids(1, 10)
    cache = model(ids[:, :8]).past_key_values
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    steps = [m(ids[:, [i]], past_key_values=cache).logits for m, i in ((compiled, 8), (model, 9))]
    assert torch.equal(torch.cat(steps, dim=1), run_steps(model, ids, [8, 1, 1])[:, 8:])


def test_decode_does_not_move_the_cache():
    model, ids = patched(tiny_llama()), random_ids(2, 32)
    cache = model(ids).past_key_values
    before = cache.layers[0].keys
    run_steps(model, ids[:, :8], 1, cache=cache)
    assert cache.layers[0].keys.shape == (2, 2, 40, 64)
    assert cache.layers[0].keys.data_ptr() == before.data_ptr()


def test_forks_of_a_cache_are_independent():
    model, ids = patched(tiny_llama()), random_ids(1, 12)
    expected = run_steps(model, ids, [10, 1, 1])[:, -1:]
    cache = model(ids[:, :10]).past_key_values
    deep, shallow = copy.deepcopy(cache), copy.copy(cache)
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    model(ids[:, 10:11], past_key_values=cache)
    for fork in (deep, shallow):
        model(ids[:, 10:11] - 1, past_key_values=fork)
    assert torch.equal(model(ids[:, 11:], past_key_values=cache).logits, expected)


@pytest.mark.parametrize("family", ["llama", "deepseek_v4"])
def test_cache_outlives_inference_mode(family):
    model, ids = patched(tiny(family)), random_ids(2, 12)
    mask = left_padding(ids, [0, 3])
    with torch.inference_mode():
        cache = model(ids[:, :11], attention_mask=mask[:, :11]).past_key_values
    actual = model(ids[:, 11:], attention_mask=mask, past_key_values=cache).logits
    assert torch.equal(actual, run_steps(model, ids, [11, 1], mask=mask)[:, 11:])


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3_5", "kimi_linear"])
def test_stock_and_patched_models_share_a_cache(family):
    model, ids = tiny(family), random_ids(2, 30)
    stock, fused = narrowed(model), patched(model)
    cache = DynamicCache(config=None if family == "llama" else model.config)
    mask = left_padding(ids, [0, 4])
    actual = [
        run_steps(m, ids[:, start : start + 10], [9, 1], mask=mask, cache=cache, start=start)
        for m, start in [(fused, 0), (stock, 10), (fused, 20)]
    ]
    outputs = torch.cat(actual, dim=1), *(m(ids, mask).logits for m in (stock, model))
    assert_as_accurate(*(output[mask.bool()] for output in outputs))


def _assert_generation_is_accurate(model, output, mask):
    """Judge the logits that ``generate`` saw by a full pass over the text that it chose."""
    count = len(output.logits)
    ids = output.sequences[:, :-1]
    mask = torch.cat([mask, mask.new_ones(len(mask), count - 1)], dim=1)
    options = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    stock, exact = (m(ids, **options).logits[:, -count:] for m in (narrowed(model), model))
    assert_as_accurate(torch.stack(output.logits, dim=1), stock, exact)


GENERATE = {"max_new_tokens": 12, "output_logits": True, "return_dict_in_generate": True}


@pytest.mark.parametrize(
    ("family", "pads", "options"),
    [
        ("llama", [0, 0], {}),
        ("llama", [0, 5], {"use_cache": False}),
        ("llama", [0], {"prompt_lookup_num_tokens": 3}),
        ("mistral", [0], {"prompt_lookup_num_tokens": 3}),
    ],
    ids=["greedy", "no-cache", "speculative", "speculative-window"],
)
def test_generate(device, family, pads, options):
    model = tiny(family).to(device)
    ids = random_ids(len(pads), 6, device).repeat(1, 2)  # Repeats give prompt lookup its drafts.
    mask = left_padding(ids, pads)
    with OpCalls() as calls:
        output = patched(model).generate(ids, attention_mask=mask, **GENERATE, **options)
    assert calls.counts.keys() == {"gqa", "rms_norm", "swiglu"}
    _assert_generation_is_accurate(model, output, mask)
