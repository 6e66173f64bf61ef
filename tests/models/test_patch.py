"""What ``patch`` reports, what it leaves as it was, and what it refuses."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import LlamaMLP

import onepass
from models.harness import (
    OpCalls,
    check_patched,
    narrowed,
    patched,
    random_ids,
    tiny_glm,
    tiny_llama,
)

each_family = pytest.mark.parametrize("build", [tiny_llama, tiny_glm])


def test_importing_onepass_does_not_import_transformers():
    code = "import sys, onepass.cli; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_report():
    report = onepass.patch(narrowed(tiny_llama(hidden_act="gelu")))
    assert report.replaced["model.layers.1.self_attn"] == "gqa"
    assert str(report).splitlines() == [
        "Replaced:",
        "    2 x model.layers.*.self_attn                 gqa",
        "    2 x model.layers.*.input_layernorm           rms_norm",
        "    2 x model.layers.*.post_attention_layernorm  rms_norm",
        "    1 x model.norm                               rms_norm",
        "Left alone:",
        "    2 x model.layers.*.mlp  its activation is gelu, not SiLU",
    ]


@each_family
def test_patching_twice_is_harmless(build):
    model, ids = narrowed(build()), random_ids(1, 8)
    report = onepass.patch(model)
    expected = model(ids)[0]
    assert onepass.patch(model) == report
    assert len(model.base_model._forward_pre_hooks) == 1
    assert torch.equal(model(ids)[0], expected)


@each_family
def test_other_models_are_unaffected(build):
    model = narrowed(build())
    other = type(model)(model.config).bfloat16().eval()  # They even share the config.
    onepass.patch(model)
    with OpCalls() as calls:
        other(random_ids(1, 8))
    assert not calls.counts


@each_family
def test_saved_files_are_unchanged(build, tmp_path):
    def save(folder):
        model.save_pretrained(folder)
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    model = narrowed(build())
    before = save(tmp_path / "stock")
    onepass.patch(model)
    model(random_ids(1, 8))
    assert save(tmp_path / "patched") == before


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_has_its_own_weights(clone):
    model, ids = patched(tiny_llama()), random_ids(1, 8)
    expected, twin = model(ids).logits, clone(model)
    for weight in model.parameters():
        weight.zero_()
    assert torch.equal(twin(ids).logits, expected)


@pytest.mark.parametrize(
    ("build", "config", "name", "reason"),
    [
        (tiny_llama, {"head_dim": 32}, "model.layers.0.self_attn", "head size is 32"),
        (tiny_llama, {"intermediate_size": 100}, "model.layers.0.mlp", "width is 100"),
        (tiny_llama, {"hidden_size": 100}, "model.norm", "width is 100"),
        (tiny_glm, {"linear_head_dim": 64}, "layers.0.self_attn", "head size is 64"),
        (tiny_glm, {"linear_conv_kernel_dim": 3}, "layers.0.self_attn", "3 taps"),
        (tiny_glm, {"kv_lora_rank": 48}, "layers.1.self_attn", "latent size is 48"),
    ],
)
def test_unsupported_modules_stay_stock_and_the_rest_still_works(build, config, name, reason):
    model, ids = build(**config), random_ids(2, 16)
    assert reason in onepass.patch(narrowed(model)).skipped[name]
    assert check_patched(model, lambda m: m(ids)[0])


def test_modules_that_others_changed_stay_theirs():
    class OwnMLP(LlamaMLP): ...

    model = narrowed(tiny_llama()).model
    model.layers[0].mlp.__class__ = OwnMLP
    model.norm.forward = lambda x: x
    model.config._attn_implementation = "flex_attention"
    skipped = onepass.patch(model).skipped
    assert "OwnMLP" in skipped["layers.0.mlp"]
    assert "replaced its forward" in skipped["norm"]
    assert "flex_attention" in skipped["layers.0.self_attn"]


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (tiny_llama, "float32"),
        (lambda: narrowed(tiny_llama()).to("meta"), "on meta"),
        (lambda: nn.Linear(8, 8), "no adapter for Linear"),
    ],
)
def test_replacing_nothing_warns(build, reason):
    with pytest.warns(UserWarning, match=reason):
        report = onepass.patch(build())
    assert not report.replaced
    assert reason in str(report)


def test_refuses_what_is_not_a_model():
    with pytest.raises(TypeError, match="got str"):
        onepass.patch("a model's name")


@each_family
def test_refuses_training_gradients_and_attention_weights(build):
    model, ids = patched(build()), random_ids(1, 8)
    with torch.enable_grad(), pytest.raises(RuntimeError, match=r"torch\.no_grad"):
        model(ids)
    with pytest.raises(ValueError, match="output_attentions"):
        model(ids, output_attentions=True)
    with pytest.raises(RuntimeError, match=r"model\.eval"):
        model.train()(ids)


def test_refuses_a_mask_per_head():
    mask = torch.ones(1, 4, 8, 8, dtype=torch.bool)
    with pytest.raises(ValueError, match=r"attention_mask: .* got \[1, 4, 8, 8\]"):
        patched(tiny_llama())(random_ids(1, 8), attention_mask=mask)


@each_family
def test_refuses_the_cache_of_another_batch(build):
    model = patched(build())
    cache = model(random_ids(1, 8), use_cache=True).past_key_values
    with pytest.raises(ValueError, match="past_key_values"):
        model(random_ids(2, 1), past_key_values=cache)


def test_refuses_glm_caches_that_it_cannot_continue():
    model, ids = tiny_glm(), random_ids(1, 8)
    expanded = narrowed(model)(ids, use_cache=True).past_key_values
    with pytest.raises(ValueError, match="another model"):
        patched(model)(ids, past_key_values=expanded)
    recording = DynamicCache(config=model.config)
    recording.activate_past_recording()
    with pytest.raises(ValueError, match="record"):
        patched(model)(ids, past_key_values=recording)


@pytest.mark.parametrize(
    ("layer", "child"), [(0, "conv1d"), (0, "forget_gate"), (0, "o_norm"), (1, "kv_b_proj")]
)
def test_refuses_a_wrapper_added_to_a_weight_that_it_reads_directly(layer, child):
    model = patched(tiny_glm())
    attention = model.layers[layer].self_attn
    setattr(attention, child, nn.Sequential(getattr(attention, child)))
    with pytest.raises(RuntimeError, match=f"{child} is not a plain"):
        model(random_ids(1, 8))
