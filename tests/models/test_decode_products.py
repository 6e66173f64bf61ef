"""A decode step's products: which run on our ops, and which stay with torch or their modules."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers import StaticCache

import onepass
from models.families import FAMILIES, tiny, tiny_glm, tiny_llama
from models.harness import (
    OpCalls,
    assert_as_if_alone,
    check_patched,
    left_padding,
    patched,
    random_ids,
    row_errors,
    run_steps,
)
from onepass.models.fused import projections
from onepass.models.fused.projections import FEW_TOKENS, project, project_one

# The calls of `linear` in a step. Too few heads keep the tiny delta layers from being merged.
LINEARS = {
    **dict.fromkeys(("llama", "mistral", "phi3", "gemma3", "qwen2", "qwen3"), 8),
    **dict.fromkeys(("mixtral", "gpt_oss"), 4),
    "qwen3_moe": 6,
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next"), 8),
    "kimi_linear": 7,
    "glm5_next": 18,
    "deepseek_v32": 14,
    "glm_moe_dsa": 13,
    "deepseek_v4": 19,
}


@pytest.fixture(autouse=True)
def _also_on_the_cpu(monkeypatch):
    monkeypatch.setattr(projections, "_TUNED_DEVICES", ("cpu", "cuda"))


def _step(model, batch=2):
    """Return the calls of a decode step."""
    ids = random_ids(batch, 3, model.device)
    cache = model(ids[:, :2], use_cache=True).past_key_values
    with OpCalls() as calls:
        model(ids[:, 2:], past_key_values=cache)
    return calls


def _layers(*widths, inputs=64, bias=True, device="cpu"):
    return [nn.Linear(inputs, width, bias, device, torch.bfloat16) for width in widths]


def _check(layers, x, linears):
    with OpCalls() as calls:
        actual = project(layers, x)
    assert calls.linears == linears
    if len(layers) == 1:
        with OpCalls() as calls:
            assert torch.equal(project_one(layers[0], x), actual[0])
        assert calls.linears == linears
    torch.testing.assert_close(list(actual), [layer(x) for layer in layers], atol=0.01, rtol=0.02)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_decodes_on_them(family, device):
    model, ids, pads = tiny(family).to(device), random_ids(2, 28, device), [0, 3]
    fused = patched(model)
    with OpCalls() as calls:
        output = run_steps(fused, ids, [20, 1, 1, 4, 1, 1], mask=left_padding(ids, pads))
    assert_as_if_alone(model, ids, pads, output[:, 20:], calls.selections)
    assert _step(fused).linears == LINEARS[family]


@pytest.mark.parametrize("family", ["qwen2", "glm5_next", "deepseek_v4"])
def test_no_weight_is_made_during_a_step(family, monkeypatch):
    """Under dependent launch, the op could read such a weight before it was written."""

    def linear(x, *weights, bias=None, **options):
        biases = bias if isinstance(bias, list) else [bias]
        given.extend([*weights, *biases, options.get("norm_weight")])
        return onepass.linear(x, *weights, bias=bias, **options)

    model, given = patched(tiny(family)), []
    monkeypatch.setattr(projections, "linear", linear)
    _step(model)
    storages = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    assert given
    assert {x.untyped_storage().data_ptr() for x in given if x is not None} <= storages


def test_the_cpu_keeps_torchs_products(monkeypatch):
    monkeypatch.undo()
    assert _step(patched(tiny_glm())).linears == 0


@pytest.mark.parametrize(("tokens", "linears"), [(0, 0), (FEW_TOKENS, 1), (FEW_TOKENS + 2, 0)])
def test_the_tokens_of_all_rows_count(tokens, linears, device):
    x = torch.randn(2, tokens // 2, 64).to(device, torch.bfloat16)
    _check(_layers(16, 24, device=device), x, linears)


@pytest.mark.parametrize("bias", [False, True])
def test_separate_weights_go_four_to_a_launch_and_merged_ones_all_in_one(bias, device):
    layers = _layers(8, 16, 24, 8, 32, 8, bias=bias, device=device)
    x = torch.randn(3, 1, 64).to(device, torch.bfloat16)
    _check(layers, x, 2)
    projections.merge(layers)
    _check(layers, x, 1)


class _Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class _Subclass(torch.Tensor): ...


def _at_an_odd_address(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view_as(tensor).copy_(tensor)


def _set(name, change):
    return lambda layer, _: setattr(layer, name, nn.Parameter(change(getattr(layer, name).data)))


_CHANGES = {
    "subclass": lambda layer, _: setattr(layer, "__class__", _Doubled),
    "own-forward": lambda layer, _: setattr(layer, "forward", torch.neg),
    "class-forward": lambda _, patch: patch.setattr(nn.Linear, "forward", lambda _, x: -x),
    "hook": lambda layer, _: layer.register_forward_hook(lambda _module, _args, y: -y),
    "pre-hook": lambda layer, _: layer.register_forward_pre_hook(lambda _module, x: -x[0]),
    "parametrized": lambda x, _: parametrize.register_parametrization(x, "weight", nn.ReLU()),
    "weight-subclass": _set("weight", lambda weight: weight.as_subclass(_Subclass)),
    "bias-subclass": _set("bias", lambda bias: bias.as_subclass(_Subclass)),
    "by-column": _set("weight", lambda weight: weight.T.contiguous().T),
    "odd-rows": _set("weight", lambda weight: nn.functional.pad(weight, (0, 4))[:, :-4]),
    "odd-address": _set("weight", _at_an_odd_address),
    "strided-bias": _set("bias", lambda bias: bias.repeat_interleave(2)[::2]),
}


@pytest.mark.parametrize("change", _CHANGES)
def test_a_changed_layer_is_called(change, monkeypatch):
    layers, x = _layers(64), torch.randn(2, 64).bfloat16()
    _check(layers, x, 1)
    _CHANGES[change](layers[0], monkeypatch)
    _check(layers, x, 0)


def test_inputs_that_the_op_refuses_stay_with_torch():
    layers, x = _layers(16), torch.randn(4, 4, 4, 64).bfloat16()
    few = x[0, :2]
    _check(layers, few, 1)
    for refused in (few.mT.contiguous().mT, _at_an_odd_address(few), x[::2, ::3, ::3]):
        _check(layers, refused, 0)
    _check(layers, x[:2, 0, :3], 1)
    _check(_layers(16, inputs=60), few[..., :60], 0)
    _check([layer.float() for layer in layers], few.float(), 0)


def test_autocast_and_gradients_stay_with_torch(device):
    layers, x = _layers(16, device=device), torch.randn(2, 64).to(device, torch.bfloat16)
    with torch.autocast(device, torch.float16):
        _check(layers, x, 0)
    with torch.enable_grad():
        _check(layers, x, 0)
        assert project(layers, x)[0].requires_grad


def test_the_low_rank_gates_and_the_query_norm_take_no_launch_of_their_own(device):
    model = patched(tiny_glm().to(device))
    before = _step(model)
    for name in ("0.self_attn.g_b_proj", "0.self_attn.forget_gate.f_b_proj"):
        model.layers.get_submodule(name).register_forward_hook(lambda *_: None)
    model.layers[1].self_attn.q_a_layernorm.register_forward_hook(lambda *_: None)
    after = _step(model)
    assert after.products == before.products + 2
    assert after.counts - before.counts == {"rms_norm": 1}


@pytest.mark.parametrize(
    "target",
    ["0.self_attn.g_b_proj", "0.self_attn.forget_gate.f_b_proj", "1.self_attn.q_a_layernorm"],
)
def test_a_hook_on_those_takes_effect(target):
    def run(variant):
        hooked = variant.layers.get_submodule(target)
        with hooked.register_forward_hook(lambda _module, _args, y: -y):
            return run_steps(variant, ids, [1] * 8)

    ids = random_ids(2, 8)
    check_patched(tiny_glm(), run)


def test_a_low_rank_gate_with_a_bias_and_a_prompt_of_one_token():
    model, ids = tiny_glm(), random_ids(2, 8)
    layer = model.layers[0].self_attn.g_b_proj
    layer.bias = nn.Parameter(torch.randn(layer.out_features).bfloat16().float())
    check_patched(model, lambda variant: run_steps(variant, ids, [1] * 8))


@pytest.mark.parametrize("build", [tiny_llama, tiny_glm])
def test_a_compiled_step_follows_eager_ones(build):
    model, ids = patched(build()), random_ids(2, 8)
    cache = StaticCache(model.config, 12)
    run_steps(model, ids[:, :7], [6, 1], cache=cache)
    expected = model(ids[:, 7:], past_key_values=copy.deepcopy(cache))[0]
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert row_errors(compiled(ids[:, 7:], past_key_values=cache)[0], expected.float()).max() < 0.03


def test_the_graph_decoder_uses_them(device):
    model, ids = tiny("kimi_linear").to(device), random_ids(2, 24, device)
    decoder = onepass.GraphDecoder(patched(model), 24, capture=False)
    decoder.prefill(ids[:, :18])
    with OpCalls() as calls:
        output = torch.stack([*map(decoder.step, ids[:, 18:].T)], dim=1)
    assert calls.linears == 6 * LINEARS["kimi_linear"]
    assert_as_if_alone(model, ids, [0, 0], output)
