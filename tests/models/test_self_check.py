"""``patch`` notices new arithmetic in transformers' classes, and nothing else."""

import copy
import functools
import importlib
import sys

import pytest
import torch
from transformers import AttentionInterface, LlamaModel
from transformers.integrations import hub_kernels
from transformers.models.llama import modeling_llama

import onepass
from models.families import FAMILIES, tiny, tiny_llama
from models.harness import OpCalls, check_patched, narrowed, patched, random_ids
from onepass.models import self_check


def _failed(report):
    """Return the last part of the name of each module that the self-check turned down."""
    names = [name for name, reason in report.skipped.items() if "self-check found" in reason]
    return {"layer" if name[-1].isdigit() else name.rpartition(".")[2] for name in names}


def _scale_result(monkeypatch, owner, factor, method="forward"):
    function = getattr(owner, method)

    def scaled(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0] * factor, *result[1:]) if isinstance(result, tuple) else result * factor

    monkeypatch.setattr(owner, method, scaled)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_passes_with_room_under_its_full_size_config(family, monkeypatch):
    adapter = importlib.import_module(f"onepass.models.families.{family}").ADAPTER
    monkeypatch.setattr(self_check, "_TOLERANCE", self_check._TOLERANCE / 3)
    assert self_check.self_check(adapter, adapter.backbone.config_class()) == {}


@pytest.mark.parametrize(
    ("family", "changed", "factor", "expected"),
    [
        ("llama", "model.layers.0.mlp", 1.03, {"mlp"}),
        ("llama", "model.layers.0.self_attn", 1.03, {"self_attn"}),
        ("llama", "model.layers.0", 1.03, {"layer"}),
        ("phi3", "model.layers.0.mlp", 1.03, {"mlp"}),
        ("qwen3_moe", "model.layers.1.mlp.experts", 1.03, {"experts"}),
        ("gpt_oss", "model.layers.0.self_attn", 1.03, {"self_attn"}),
        ("gemma3", "model.layers.0", 1.03, {"layer"}),
        ("qwen3_5", "model.layers.0.linear_attn.norm", 1.03, {"linear_attn", "norm"}),
        ("kimi_linear", "model.layers.0.self_attn.forget_gate", 2, {"self_attn"}),
        ("deepseek_v4", "model.layers.1.self_attn.compressor.indexer.scorer", -1, {"self_attn"}),
        ("deepseek_v4", "model.layers.1.attn_hc", 1.1, {"layer"}),
    ],
)
def test_a_class_with_new_arithmetic_is_left_alone(family, changed, factor, expected, monkeypatch):
    model, ids = tiny(family, **{"index_topk": 32} if "v4" in family else {}), random_ids(2, 12)
    importlib.import_module(f"onepass.models.families.{family}")
    _scale_result(monkeypatch, type(model.get_submodule(changed)), factor)
    assert _failed(onepass.patch(narrowed(model))) == expected
    assert check_patched(model, lambda m: m(ids, use_cache=False)[0])


def test_dynamic_rope_with_fewer_positions_than_the_check_has_tokens():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model = tiny_llama(rope_parameters=rope, max_position_embeddings=6)
    assert _failed(onepass.patch(narrowed(model))) == set()


def test_an_option_that_only_this_config_sets(monkeypatch):
    def forward(self, x):
        return stock(self, x) * getattr(self.config, "multipliers", [1])[-1]

    stock = modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", forward)
    assert _failed(onepass.patch(narrowed(tiny_llama()))) == set()
    assert _failed(onepass.patch(narrowed(tiny_llama(multipliers=[1, 0.5])))) == {"mlp"}


@pytest.mark.parametrize(
    "changed", ["model", "model.layers.0", "model.layers.0.self_attn", "model.layers.0.mlp"]
)
def test_a_forward_that_differs_only_in_long_prompts_is_left_alone(changed, monkeypatch):
    model, ids = tiny_llama(), random_ids(1, 48)
    owner = type(model.get_submodule(changed))
    stock = owner.forward

    @functools.wraps(stock)
    def forward(self, *args, **kwargs):
        x = next(x for x in (*args, *kwargs.values()) if isinstance(x, torch.Tensor))
        if x.shape[1] <= 32:
            return stock(self, *args, **kwargs)
        if owner is modeling_llama.LlamaMLP:
            return -stock(self, x)
        near = torch.ones(1, 1, 48, 48, dtype=torch.bool).tril().triu(-3)
        return stock(self, *args, **kwargs | {"attention_mask": near})

    monkeypatch.setattr(owner, "forward", forward)
    name = "model.layers.0.mlp" if owner is modeling_llama.LlamaMLP else "model.layers.0.self_attn"
    assert f"replaced {owner.__name__}.forward" in onepass.patch(narrowed(model)).skipped[name]
    assert check_patched(model, lambda m: m(ids, use_cache=False)[0])


@pytest.mark.parametrize("name", ["sdpa", "eager"])
def test_an_attention_function_that_is_registered_after_patching_runs(name, monkeypatch):
    def sharper(module, q, *args, **kwargs):
        return modeling_llama.eager_attention_forward(module, 3 * q, *args, **kwargs)

    stock, ids = narrowed(tiny_llama(attn_implementation=name)), random_ids(1, 8)
    model = copy.deepcopy(stock)
    assert not onepass.patch(model).skipped
    monkeypatch.setitem(AttentionInterface._global_mapping, name, sharper)
    with pytest.warns(UserWarning, match="replaced transformers' attention function"):
        actual = model(ids).logits.float()
    expected = stock(ids).logits.float()
    assert (actual - expected).norm() < 0.05 * expected.norm()


def test_a_backbone_that_builds_another_mask(monkeypatch):
    def show_all(inputs_embeds, **_kwargs):
        return inputs_embeds.new_zeros(1, 1, 1, 1)

    monkeypatch.setattr(modeling_llama, "create_causal_mask", show_all)
    assert _failed(onepass.patch(narrowed(tiny_llama()))) == {"self_attn"}


def test_nothing_is_replaced_if_the_check_cannot_run(monkeypatch):
    model = narrowed(tiny_llama())
    monkeypatch.setattr(LlamaModel, "post_init", lambda _: 1 / 0)
    with pytest.warns(UserWarning, match="self-check could not run: ZeroDivisionError"):
        assert not onepass.patch(model).replaced


@pytest.mark.parametrize(
    ("owner", "name"), [(modeling_llama.LlamaMLP, "forward"), (modeling_llama, "rotate_half")]
)
def test_code_that_is_replaced_after_patching_is_refused(owner, name, monkeypatch):
    model, ids = patched(tiny_llama()), random_ids(1, 8)
    _scale_result(monkeypatch, owner, -1, name)
    with pytest.raises(RuntimeError, match=f"{name} has been replaced since patching"):
        model(ids)
    assert _failed(onepass.patch(model))
    model(ids)


def test_it_neither_needs_nor_disturbs_the_callers_state(device):
    model = narrowed(tiny("qwen3_5")).to(device)
    for weight in model.parameters():
        weight.fill_(torch.nan)
    seed, config = torch.get_rng_state(), model.config.to_dict()
    with torch.autocast("cpu"), torch.inference_mode(), torch.device("meta"), OpCalls() as calls:
        assert not onepass.patch(model).skipped
    assert not calls.counts
    assert torch.equal(torch.get_rng_state(), seed)
    assert model.config.to_dict() == config


def test_it_calls_no_kernel_of_another_package(monkeypatch):
    """FLA's need a GPU, and minutes to compile."""

    class Package:
        @staticmethod
        def causal_conv1d_fn(*_args, **_kwargs):
            raise AssertionError

    model = narrowed(tiny("qwen3_5"))
    modeling = sys.modules[type(model).__module__]
    monkeypatch.setitem(sys.modules, "kernel_package", Package)
    prefer = hub_kernels.use_kernel_func_from_hub_with_fallback(
        "causal_conv1d_fn", "kernel_package"
    )
    monkeypatch.setattr(modeling, "causal_conv1d_fn", prefer(modeling.causal_conv1d_fn))
    with pytest.raises(AssertionError):
        model(random_ids(1, 8))
    assert not onepass.patch(model).skipped
