"""Families without an adapter, and what the report says of the modules that have no op."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.nn.utils.parametrize import register_parametrization
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import onepass
from models.families import VOCABULARY, randomize, tiny_llama
from models.harness import OpCalls, check_patched, narrowed, patched, random_ids, row_errors

_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "intermediate_size": 128}
_SIZES |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
_SIZES |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}


def stranger(model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, **_SIZES | settings)
    return randomize(transformers.AutoModelForCausalLM.from_config(config))


@pytest.mark.parametrize(
    ("model_type", "settings", "counts", "skipped"),
    [
        ("granite", {}, {"rms_norm": 3, "swiglu": 1}, ["self_attn"]),
        ("gemma2", {"head_dim": 64}, {"rms_norm": 5}, ["self_attn", "mlp"]),
        (
            "olmoe",
            {"num_experts": 2, "num_experts_per_tok": 2},
            {"rms_norm": 5, "moe": 1},
            ["self_attn", "mlp.gate"],
        ),
        # Its norm applies the weight before it rounds, so that is other code.
        ("olmo2", {}, {"swiglu": 1}, ["self_attn", "post_attention_layernorm"]),
    ],
)
def test_twins_run_on_the_ops_and_the_rest_is_named(device, model_type, settings, counts, skipped):
    model, ids = stranger(model_type, **settings).to(device), random_ids(2, 12, device)
    report = onepass.patch(narrowed(model))
    assert "no adapter" in report.skipped[""]
    assert report.skipped.keys() >= {f"model.layers.0.{name}" for name in skipped}
    assert check_patched(model, lambda m: m(ids)[0]) == counts


def test_a_twin_copies_pickles_and_unpatches():
    stock, ids = narrowed(stranger("granite")), random_ids(2, 12)
    model = patched(stock)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(other.model.norm) is type(model.model.norm)
        assert torch.equal(other(ids)[0], model(ids)[0])
    onepass.unpatch(model)
    assert torch.equal(model(ids)[0], stock(ids)[0])


def test_a_twin_norm_keeps_stock_types_and_strides():
    stock = narrowed(stranger("granite")).model.norm
    norm = patched(stock)
    assert type(norm) is not type(stock)
    for x in (torch.randn(3, 128), torch.randn(3, 2, 128).bfloat16().transpose(0, 1)):
        torch.testing.assert_close(norm(x), stock(x), rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize(
    ("is_training", "learner"), [(True, ""), (False, ""), (False, "model.embed_tokens")]
)
@pytest.mark.parametrize("model_type", ["granite", "olmoe"])
def test_twins_give_stock_gradients(model_type, is_training, learner):
    stock = narrowed(stranger(model_type, num_experts=2, num_experts_per_tok=2))
    ids, gradients = random_ids(2, 12), []
    for model in (stock, patched(stock)):
        model.train(is_training).requires_grad_(False).get_submodule(learner).requires_grad_()
        with torch.enable_grad():
            model(ids, labels=ids).loss.backward()
        gradients.append({name: weight.grad for name, weight in model.named_parameters()})
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_frozen_twins_keep_their_ops_outside_no_grad():
    model = patched(stranger("granite"))
    model.model.requires_grad_(False)
    with torch.enable_grad(), OpCalls() as calls:
        model(random_ids(2, 12)).logits.sum().backward()
    assert calls.counts == {"rms_norm": 3, "swiglu": 1}


def test_twins_in_float32_stay_stock():
    stock, ids = narrowed(stranger("granite")), random_ids(2, 12)
    assert torch.equal(patched(stock).float()(ids)[0], copy.deepcopy(stock).float()(ids)[0])
    stock.model.layers[0].mlp.float()
    assert "float32" in onepass.patch(stock).skipped["model.layers.0.mlp"]


def test_a_twin_takes_a_parametrization():
    stock, x = narrowed(stranger("granite")).model.norm, torch.randn(3, 128).bfloat16()
    actual, expected = (
        register_parametrization(norm, "weight", nn.Tanh())(x) for norm in (patched(stock), stock)
    )
    assert row_errors(actual, expected.float()).max() < 0.01


def test_a_forward_that_refers_to_itself_is_no_twin():
    def forward(self, x):
        return forward(self, x[0]) if x.dim() > 1 else x

    kind = type("Other", (nn.Module,), {"forward": forward, "__module__": "transformers_modules.x"})
    model = narrowed(tiny_llama())
    model.other = kind()
    assert not onepass.patch(model).skipped


def test_a_subclass_that_changes_nothing_is_a_twin():
    model = narrowed(tiny_llama())
    kind = type("Renamed", (LlamaRMSNorm,), {"__module__": "transformers_modules.x"})
    model.model.norm.__class__ = kind
    report = onepass.patch(model)
    assert report.replaced["model.norm"] == "rms_norm"
    assert not report.skipped


def test_a_copy_that_differs_in_a_constant_is_no_twin():
    code = LlamaRMSNorm.forward.__code__
    cubed = code.replace(co_consts=tuple(3 if x == 2 else x for x in code.co_consts))
    names = {}
    for name, body in (("same", code), ("cubed", cubed)):
        forward = type(LlamaRMSNorm.forward)(body, LlamaRMSNorm.forward.__globals__)
        kind = type(
            name, (nn.Module,), {"forward": forward, "__module__": "transformers_modules.x"}
        )
        names[name] = norm = kind()
        norm.weight, norm.variance_epsilon = nn.Parameter(torch.ones(8).half()), 1e-6
    report = onepass.patch(nn.ModuleDict(names).eval())
    assert report.replaced == {"same": "rms_norm"}
    assert "no op" in report.skipped["cubed"]


def test_a_quantised_layer_of_another_library_is_named():
    class Packed(nn.Linear): ...

    model = narrowed(tiny_llama())
    model.model.layers[0].mlp.down_proj.__class__ = Packed
    reason = "no op is known to compute Packed"
    assert onepass.patch(model).skipped == {"model.layers.0.mlp.down_proj": reason}


class _Buffered(nn.Module):
    """Like AWQ's and GPTQ's layers, it has no parameter."""

    def __init__(self, layer):
        super().__init__()
        self.register_buffer("qweight", layer.weight.data.view(torch.int32))

    def forward(self, x):
        return x @ self.qweight.view(x.dtype).T


@pytest.mark.parametrize("model_type", ["llama", "granite"])
def test_layers_with_their_codes_in_buffers_are_called_and_named(model_type):
    model, ids = narrowed(stranger(model_type)), random_ids(2, 12)
    names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    for name in names:
        model.set_submodule(name, _Buffered(model.get_submodule(name)))
    expected = model(ids)[0].float()
    report = onepass.patch(model)
    assert report.replaced["model.layers.0.mlp"] == "swiglu"
    assert report.skipped["model.layers.0.mlp.up_proj"] == "no op is known to compute _Buffered"
    assert row_errors(model(ids)[0], expected).median() < 0.03
