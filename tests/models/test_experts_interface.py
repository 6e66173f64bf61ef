"""``experts_implementation="onepass"``, in families with an adapter and without."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import onepass
from models.families import VOCABULARY, randomize, tiny
from models.harness import OpCalls, assert_as_accurate, narrowed, random_ids
from onepass.models import register_experts

_SMALL = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_local_experts": 2,
    "num_experts_per_tok": 2,
}


@pytest.fixture(autouse=True)
def _registered():
    register_experts()


def _build(family="mixtral", **overrides):
    if family not in ("mixtral", "gpt_oss"):
        return tiny(family, **overrides)
    config = transformers.AutoConfig.for_model(family, **_SMALL | overrides)
    return randomize(transformers.AutoModelForCausalLM.from_config(config))


def _selected(model, dtype=torch.bfloat16):
    model = narrowed(model, dtype)
    model.set_experts_implementation("onepass")
    return model


def _experts(model):
    return next(module for name, module in model.named_modules() if name.endswith(".experts"))


def _inputs(device="cpu", dtype=torch.bfloat16):
    """The tokens are large enough to reach a clamp."""
    weights, ids = torch.rand(37, 2).topk(2)
    return 4 * torch.randn(37, 128).to(device, dtype), ids.to(device), weights.to(device)


def _check(model, device="cpu", dtype=torch.bfloat16):
    model.to(device).set_experts_implementation("batched_mm")
    x, *routes = _inputs(device, dtype)
    with OpCalls() as calls:
        actual = _experts(_selected(model, dtype))(x, *routes)
    assert calls.counts == {"moe": 1}
    stock, exact = _experts(narrowed(model, dtype)), _experts(model)
    assert_as_accurate(actual, stock(x, *routes), exact(x.float(), *routes))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", "qwen3_next", "glm5_next", "deepseek_v4"])
def test_it_agrees_with_stock(family, device, dtype):
    _check(_build(family), device, dtype)


def test_from_pretrained_selects_it(tmp_path):
    """The weights may then lie at any address, where the file has them."""
    model, ids = _build(), random_ids(2, 16)
    narrowed(model).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, experts_implementation="onepass")
    weight = _experts(loaded).down_proj
    weight.data = weight.new_empty(weight.numel() + 1)[1:].view_as(weight).copy_(weight)
    with OpCalls() as calls:
        actual = loaded(ids).logits
    assert calls.counts == {"moe": 1}
    assert_as_accurate(actual, narrowed(model)(ids).logits, model(ids).logits)
    assert loaded.generate(ids, max_new_tokens=2, min_new_tokens=2).shape == (2, 18)


def test_other_models_are_unaffected():
    model = narrowed(_build())
    _selected(model)
    with OpCalls() as calls:
        model(random_ids(1, 8))
    assert not calls.counts


def test_patch_and_unpatch_leave_it_selected():
    model, inputs = _selected(_build("deepseek_v4")), _inputs()
    expected = _experts(model)(*inputs)
    assert "moe" in onepass.patch(model).replaced.values()
    assert torch.equal(_experts(model)(*inputs), expected)
    onepass.unpatch(model)
    assert model.config._experts_implementation == "onepass"


def _with_gate(monkeypatch, formula, **settings):
    model = _build()
    vars(_experts(model)).update(settings)
    gate = lambda self, both: formula(self, *both.chunk(2, -1))  # noqa: E731
    monkeypatch.setattr(type(_experts(model)), "_apply_gate", gate)
    return model


def _sharpened(self, gate, up):
    gate = gate.clamp_max(self.swiglu_limit)
    return (self.alpha * gate).sigmoid() * gate * (1 + up.clamp(-1.5, 1.5))


def _plain(self, gate, up):
    return self.act_fn(gate) * up


@pytest.mark.parametrize("formula", [_sharpened, _plain])
def test_a_gate_counts_by_what_it_computes_and_not_by_its_settings(formula, monkeypatch):
    _check(_with_gate(monkeypatch, formula, swiglu_limit=1.5, limit=3.0, alpha=1.7))


def test_silu_may_be_a_function():
    model = _build()
    del _experts(model).act_fn
    _experts(model).act_fn = F.silu
    _check(model)


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        (lambda _, gate, up: F.gelu(gate) * up, "not a SwiGLU"),
        (lambda _, gate, up: F.silu(up) * gate, "not a SwiGLU"),
        (lambda _, gate, up: F.silu(gate) * up.clamp(-1000, 1000), "not a SwiGLU"),
        (lambda _, gate, up: F.silu(gate).clamp_max(2) * up.clamp(-2, 2), "not a SwiGLU"),
        (lambda self, gate, up: F.silu(gate) * up * getattr(self, "gain", 1), "reads self.gain"),
    ],
)
def test_other_gates_are_refused(formula, reason, monkeypatch):
    experts = _experts(_selected(_with_gate(monkeypatch, formula, limit=2.0)))
    with pytest.raises(onepass.UnsupportedError, match=f"MixtralExperts: .*{reason}"):
        experts(*_inputs())


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("mixtral", {"hidden_act": "gelu"}, r"act_fn \(GELUActivation\) is not a plain SiLU"),
        ("mixtral", {"intermediate_size": 96}, "width is 96"),
    ],
)
def test_other_models_experts_are_refused(family, config, reason):
    with pytest.raises(onepass.UnsupportedError, match=reason):
        _selected(_build(family, **config))(random_ids(1, 4))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: setattr(x, "has_gate", False), "has_gate is False"),
        (lambda x: setattr(x, "has_bias", True), "is_transposed is False"),
        (lambda x: setattr(x, "_apply_gate", torch.neg), "replaced its _apply_gate"),
        (lambda x: setattr(x, "limit", torch.ones(())), "a setting that is not a number"),
        (lambda x: setattr(x, "gain", nn.Parameter(torch.ones(2))), "it has gain"),
        (lambda x: x.act_fn.register_forward_hook(lambda *_: None), "act_fn has a hook"),
        (lambda x: x.float(), "gate_up_proj is torch.float32"),
        (lambda x: x.half(), "its input is torch.bfloat16"),
    ],
)
def test_a_later_change_is_refused(change, reason):
    experts, inputs = _experts(_selected(_build())), _inputs()
    experts(*inputs)
    change(experts)
    with pytest.raises(onepass.UnsupportedError, match=reason):
        experts(*inputs)


def test_only_a_backward_pass_is_refused():
    experts, inputs = _experts(_selected(_build())), _inputs()
    expected = experts(*inputs)
    with torch.enable_grad():
        actual = experts(*inputs)
        assert torch.equal(actual, expected)
        with pytest.raises(RuntimeError, match="no backward pass"):
            actual.sum().backward()


@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("dynamic", [None, True])
def test_it_compiles_as_one_graph_and_follows_a_new_limit(dynamic):
    experts, inputs = _experts(_selected(_build("deepseek_v4"))), _inputs()
    compiled = torch.compile(experts, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    for experts.limit in (1.25, 2.5, 3.5):
        assert torch.equal(compiled(*inputs), experts(*inputs))
