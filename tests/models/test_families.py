"""What must hold for every family."""

import importlib

import pytest
import torch

import onepass
from models.families import FAMILIES, KINDS, SPARSE, tiny
from models.harness import (
    OpCalls,
    assert_as_if_alone,
    check_patched,
    left_padding,
    patched,
    random_ids,
    run_steps,
)
from onepass.models.adapter import stock_class

GENERATE = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}

_LLAMA = {"gqa": 2, "rms_norm": 5, "swiglu": 2}
_HYBRID = _LLAMA | {"gqa": 1, "delta_step": 1}
_DSA = {"sparse_append": 2, "sparse_attention": 2, "rms_norm": 9, "swiglu": 2, "route": 1, "moe": 1}
DECODE_OPS = {
    **dict.fromkeys(("llama", "mistral", "phi3", "qwen2", "qwen3"), _LLAMA),
    "mixtral": {"gqa": 2, "rms_norm": 5, "route": 2, "moe": 2},
    "gemma3": {"gqa": 2, "rms_norm": 9},
    "gpt_oss": {"gqa": 2, "rms_norm": 5, "route": 2, "moe": 2},
    "qwen3_moe": _LLAMA | {"swiglu": 1, "route": 1, "moe": 1},
    "qwen3_5": _HYBRID,
    **dict.fromkeys(("qwen3_5_moe", "qwen3_next"), _HYBRID | {"route": 2, "moe": 2}),
    "kimi_linear": {"delta_step": 1, "rms_norm": 7, "swiglu": 2, "route": 1, "moe": 1},
    "deepseek_v32": _DSA | {"select_append": 2, "select_keys": 2},
    "glm_moe_dsa": _DSA | {"select_append": 1, "select_keys": 1},
    "glm5_next": {
        "delta_step": 1,
        "sparse_append": 2,
        "select_append": 1,
        "select_keys": 1,
        "sparse_attention": 2,
        "hyper_connection": 7,
        "rms_norm": 5,
        "swiglu": 3,
        "route": 1,
        "moe": 1,
    },
    "deepseek_v4": {
        "select_keys": 1,
        "sparse_attention": 3,
        "hyper_connection": 8,
        "rms_norm": 13,
        "swiglu": 3,
        "route": 3,
        "moe": 3,
    },
}

# In a GPU's decode step, `linear` takes the norm of each sparse layer's query latent.
NORMS_IN_LINEAR = {"glm5_next": 2, "deepseek_v32": 2, "glm_moe_dsa": 2, "deepseek_v4": 3}


@pytest.mark.heavy
@pytest.mark.parametrize("family", FAMILIES)
def test_prefill_and_32_decode_steps(family, device):
    ids, steps = random_ids(2, 102, device), [70] + [1] * 32
    counts = check_patched(tiny(family).to(device), lambda m: run_steps(m, ids, steps))
    counts["delta_step"] += counts.pop("delta_mixer", 0)
    if device == "cuda":
        counts["rms_norm"] += NORMS_IN_LINEAR.get(family, 0) * steps.count(1)
    assert +counts == {op: calls * len(steps) for op, calls in DECODE_OPS[family].items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_ops_take_the_sizes_of_the_published_model(family):
    adapter = importlib.import_module(f"onepass.models.families.{family}").ADAPTER
    classes = {stock_class(fused): fused for fused in adapter.fused}
    with torch.device("meta"):
        modules = adapter.backbone(adapter.backbone.config_class()).modules()
    assert {classes[type(x)].obstacle(x) for x in modules if type(x) in classes} == {None}


@pytest.mark.parametrize("family", [*KINDS, "qwen2", "gemma3", "gpt_oss", "deepseek_v32"])
def test_left_padding_over_steps_of_any_length(family, device):
    """The last row is all padding in the first step."""
    model, ids, pads = tiny(family).to(device), random_ids(3, 56, device), [0, 3, 13]
    with OpCalls() as calls:
        steps = [10, 19, 1, 2, 1, 21, 1, 1]
        output = run_steps(patched(model), ids, steps, mask=left_padding(ids, pads))
    assert "masked_attention" not in calls.counts
    assert_as_if_alone(model, ids, pads, output[:, max(pads) :], calls.selections)


@pytest.mark.parametrize("family", KINDS)
def test_right_padding(family):
    model, ids = tiny(family), random_ids(2, 40)
    mask = left_padding(ids, [0, 9]).flip(1)
    with OpCalls() as calls:
        output = patched(model)(ids, attention_mask=mask, use_cache=False).logits
    selections = [lists[:, :31] for lists in calls.selections]
    assert_as_if_alone(model, ids[:, :31], [0, 0], output[:, :31], selections)


@pytest.mark.parametrize("family", ["llama", "mistral", "glm5_next", "deepseek_v4"])
def test_the_cache_grows_past_its_buffer(family, device):
    model, ids = tiny(family).to(device), random_ids(2, 270, device)
    with OpCalls() as calls:
        output = run_steps(patched(model), ids, [3, 255, 1, 1, 9, 1])
    assert_as_if_alone(model, ids, [0, 0], output[:, 250:], calls.selections)


@pytest.mark.parametrize("family", KINDS)
def test_generate_samples_a_padded_batch_and_continues_from_its_cache(family, device):
    model, ids, pads = tiny(family).to(device), random_ids(2, 30, device), [0, 5]
    fused, options = patched(model), GENERATE | {"do_sample": True}
    with OpCalls() as calls:
        first = fused.generate(ids, attention_mask=left_padding(ids, pads), **options)
        ids = torch.cat([first.sequences, random_ids(2, 5, device)], dim=1)
        options |= {"past_key_values": first.past_key_values}
        second = fused.generate(ids, attention_mask=left_padding(ids, pads), **options)
    logits = torch.stack(second.logits, dim=1)
    assert_as_if_alone(model, second.sequences[:, :-1], pads, logits, calls.selections)


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "kimi_linear", "glm5_next", "glm_moe_dsa"])
def test_generate_with_a_static_cache(family, device):
    model, ids, pads = tiny(family).to(device), random_ids(2, 30, device), [0, 5]
    options = GENERATE | {"cache_implementation": "static", "disable_compile": True}
    with OpCalls() as calls:
        output = patched(model).generate(ids, attention_mask=left_padding(ids, pads), **options)
    assert "masked_attention" not in calls.counts
    logits = torch.stack(output.logits, dim=1)
    assert_as_if_alone(model, output.sequences[:, :-1], pads, logits, calls.selections)


@pytest.mark.parametrize("family", KINDS)
def test_beam_search(family):
    sparse = family in SPARSE
    model = tiny(family, **{"index_topk": 32} if sparse else {})  # Nothing is pruned.
    ids, pads = random_ids(2, 9), [0, 2]
    mask = left_padding(ids, pads)
    output = patched(model).generate(ids, attention_mask=mask, num_beams=3, **GENERATE)
    # Follow each winner back through the beams that it came from.
    logits = [step[beams] for step, beams in zip(output.logits, output.beam_indices.T, strict=True)]
    assert_as_if_alone(model, output.sequences[:, :-1], pads, torch.stack(logits, dim=1))


def test_deepseek_as_from_pretrained_loads_it(tmp_path):
    """Its norms and hyper-connections stay in float32, at their odd places in the file."""
    model, ids = tiny("deepseek_v4"), random_ids(2, 30)
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert loaded.model.layers[0].input_layernorm.weight.dtype == torch.float32
    assert {name.rpartition(".")[2] for name in onepass.patch(loaded).skipped} == {"o_a_proj"}
    with OpCalls() as calls:
        output = run_steps(loaded, ids, [28, 1, 1])
    assert_as_if_alone(model, ids, [0, 0], output, calls.selections)
