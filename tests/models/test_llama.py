import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache

from models.harness import (
    OpCalls,
    assert_as_accurate,
    check_patched,
    left_padding,
    narrowed,
    patched,
    random_ids,
    run_steps,
    tiny_llama,
)

LAYERS = 2


@pytest.mark.heavy
def test_prefill_and_decode(device, dtype):
    ids, steps = random_ids(2, 69, device), [37] + [1] * 32
    counts = check_patched(tiny_llama().to(device), lambda m: run_steps(m, ids, steps), dtype)
    per_step = {"gqa": LAYERS, "swiglu": LAYERS, "rms_norm": 2 * LAYERS + 1}
    assert counts == {op: calls * len(steps) for op, calls in per_step.items()}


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
    assert counts["masked_attention"] == 5 * LAYERS


@pytest.mark.parametrize("kind", ["boolean", "additive", "packed", "bidirectional"])
def test_other_masks(kind):
    ids = random_ids(2, 24)
    visible = (torch.rand(2, 1, 24, 24) < 0.4) | torch.eye(24, dtype=torch.bool)
    additive = torch.randn(visible.shape).bfloat16().masked_fill(~visible, -torch.inf)

    def run(model):
        options = {
            "boolean": {"attention_mask": visible},
            "additive": {"attention_mask": additive.to(model.dtype)},
            "packed": {"position_ids": torch.arange(24)[None] % 9},
            "bidirectional": {"is_causal": False},
        }
        return model(ids, use_cache=False, **options[kind]).logits

    assert check_patched(tiny_llama(), run)["masked_attention"] == LAYERS


def test_static_cache(device):
    ids = random_ids(2, 24, device)

    def run(model):
        return run_steps(model, ids, [17, 4, 1, 1, 1], cache=StaticCache(model.config, 35))

    assert check_patched(tiny_llama().to(device), run)["masked_attention"] == 5 * LAYERS


def test_decode_compiles_as_one_graph():
    model, ids = patched(tiny_llama()), random_ids(1, 9)
    cache = StaticCache(model.config, 16)
    model(ids[:, :8], past_key_values=cache)
    expected = model(ids[:, 8:], past_key_values=copy.deepcopy(cache)).logits
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(ids[:, 8:], past_key_values=cache).logits, expected)


def test_cache_grows_past_its_buffer(device):
    ids, steps = random_ids(1, 560, device), [3, 255, 1, 1, 1, 298, 1]
    check_patched(tiny_llama().to(device), lambda m: run_steps(m, ids, steps, cache=DynamicCache()))


def test_decode_does_not_move_the_cache():
    model, ids = patched(tiny_llama()), random_ids(2, 8)
    cache = model(ids).past_key_values
    before = cache.layers[0].keys
    run_steps(model, ids, 1, cache=cache)
    assert cache.layers[0].keys.shape == (2, 2, 16, 64)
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


def test_cache_outlives_inference_mode():
    model, ids = patched(tiny_llama()), random_ids(2, 12)
    mask = left_padding(ids, [0, 3])
    with torch.inference_mode():
        cache = model(ids[:, :11], attention_mask=mask[:, :11]).past_key_values
    actual = model(ids[:, 11:], attention_mask=mask, past_key_values=cache).logits
    assert torch.equal(actual, run_steps(model, ids, [11, 1], mask=mask)[:, 11:])


def test_stock_and_patched_models_share_a_cache():
    model, ids = tiny_llama(), random_ids(2, 30)
    stock, fused = narrowed(model), patched(model)
    cache = DynamicCache()
    turns = zip([fused, stock, fused], ids.split(10, dim=1), strict=True)
    actual = torch.cat([run_steps(m, part, [9, 1], cache=cache) for m, part in turns], dim=1)
    assert_as_accurate(actual, stock(ids).logits, model(ids).logits)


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
    ("pads", "options", "op"),
    [
        ([0, 0], {}, "gqa"),
        ([0, 0], {"do_sample": True}, "gqa"),
        ([0, 0], {"use_cache": False}, "gqa"),
        ([0], {"prompt_lookup_num_tokens": 3}, "gqa"),
        ([0, 5], {}, "masked_attention"),
    ],
    ids=["greedy", "sampling", "no-cache", "speculative", "left-padded"],
)
def test_generate(device, pads, options, op):
    model = tiny_llama().to(device)
    ids = random_ids(len(pads), 6, device).repeat(1, 2)  # Repeats give prompt lookup its drafts.
    mask = left_padding(ids, pads)
    with OpCalls() as calls:
        output = patched(model).generate(ids, attention_mask=mask, **GENERATE, **options)
    assert calls.counts.keys() == {op, "rms_norm", "swiglu"}
    _assert_generation_is_accurate(model, output, mask)


def test_generate_continues_from_its_cache():
    model = tiny_llama()
    fused = patched(model)
    first = fused.generate(random_ids(2, 9), **GENERATE)
    ids = torch.cat([first.sequences, random_ids(2, 5)], dim=1)
    mask = torch.ones_like(ids)
    cache = first.past_key_values
    second = fused.generate(ids, attention_mask=mask, past_key_values=cache, **GENERATE)
    _assert_generation_is_accurate(model, second, mask)


def test_beam_search():
    model = tiny_llama()
    output = patched(model).generate(random_ids(2, 9), num_beams=3, **GENERATE)
    # Follow each winner back through the beams that it came from.
    logits = [step[beams] for step, beams in zip(output.logits, output.beam_indices.T, strict=True)]
    output.logits = tuple(logits)
    _assert_generation_is_accurate(model, output, torch.ones(2, 9, dtype=torch.long))
