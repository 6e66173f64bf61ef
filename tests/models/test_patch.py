"""What ``patch`` reports, what it leaves as it was, and the models that it refuses."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP

import onepass
from models.families import dense_and_sparse, tiny, tiny_glm, tiny_llama
from models.harness import OpCalls, check_patched, narrowed, patched, random_ids


def test_importing_onepass_does_not_import_transformers():
    code = "import sys, onepass.cli; sys.exit('transformers' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_report():
    report = onepass.patch(narrowed(tiny_llama(hidden_act="gelu")))
    assert report.replaced["model.layers.1.self_attn"] == "gqa"
    assert str(report).splitlines() == [
        "Replaced:",
        "    2 x model.layers.*                           rms_norm",
        "    2 x model.layers.*.self_attn                 gqa",
        "    2 x model.layers.*.input_layernorm           rms_norm",
        "    2 x model.layers.*.post_attention_layernorm  rms_norm",
        "    1 x model.norm                               rms_norm",
        "Left alone:",
        "    2 x model.layers.*.mlp  its act_fn (GELUActivation) is not a plain SiLU",
    ]


@dense_and_sparse
def test_patching_twice_is_harmless(build):
    model, ids = narrowed(build()), random_ids(1, 8)
    report = onepass.patch(model)
    expected, hooks = model(ids)[0], list(model.base_model._forward_pre_hooks)
    assert onepass.patch(model) == report
    assert list(model.base_model._forward_pre_hooks) == hooks
    assert torch.equal(model(ids)[0], expected)


@dense_and_sparse
def test_other_models_are_unaffected(build):
    model = narrowed(build())
    other = type(model)(model.config).bfloat16().eval()  # They even share the config.
    onepass.patch(model)
    with OpCalls() as calls:
        other(random_ids(1, 8))
    assert not calls.counts


@dense_and_sparse
def test_saved_files_are_unchanged(build, tmp_path):
    def save(folder):
        model.save_pretrained(folder)
        return {file.name: file.read_bytes() for file in folder.iterdir()}

    model = narrowed(build())
    before = save(tmp_path / "stock")
    onepass.patch(model)
    model(random_ids(1, 8))
    assert save(tmp_path / "patched") == before


@pytest.mark.parametrize("family", ["qwen3", "glm5_next"])
def test_unpatch_restores_the_stock_model(family):
    model, ids = narrowed(tiny(family)), random_ids(1, 8)
    expected, attributes = model(ids).logits, set(vars(model))
    onepass.patch(model)
    model(ids)
    onepass.unpatch(model)
    assert torch.equal(model(ids).logits, expected)
    assert set(vars(model)) == attributes
    assert b"onepass" not in pickle.dumps(model)
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in model.parameters())
    with torch.enable_grad():
        model.train()(ids).logits.sum().backward()
    assert model.get_input_embeddings().weight.grad.any()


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
        (tiny_glm, {"index_head_dim": 32}, "layers.1.self_attn", "head size is 32"),
        (tiny_glm, {"hc_mult": 2}, "layers.0", "2 residual streams"),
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


def test_sparse_layers_are_patched_all_or_none():
    model = narrowed(tiny_glm())
    attention = model.layers[1].self_attn
    attention.kv_b_proj = nn.Sequential(attention.kv_b_proj)
    skipped = onepass.patch(model).skipped
    assert "kv_b_proj (Sequential) is not a plain" in skipped["layers.1.self_attn"]
    assert "another layer" in skipped["layers.2.self_attn"]


def _add_a_part(model, _monkeypatch):
    model.model.layers[1].self_attn.sinks = nn.Parameter(torch.zeros(4))


def _remove_an_attribute(model, _monkeypatch):
    del model.model.layers[1].self_attn.head_dim


def _add_an_argument(_model, monkeypatch):
    monkeypatch.setattr(LlamaAttention, "forward", lambda self, hidden_states, sinks: None)  # noqa: ARG005


@pytest.mark.parametrize(
    ("change", "detail"),
    [
        (_add_a_part, "has sinks"),
        (_remove_an_attribute, "head_dim"),
        (_add_an_argument, "takes sinks"),
    ],
)
def test_an_unknown_layout_is_refused_before_anything_changes(change, detail, monkeypatch):
    model = narrowed(tiny_llama())
    classes = [type(module) for module in model.modules()]
    change(model, monkeypatch)
    with pytest.raises(RuntimeError, match=f"unknown layout in transformers .*{detail}"):
        onepass.patch(model)
    assert [type(module) for module in model.modules()] == classes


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
