"""Families without an adapter, and what the report says of the modules that have no op."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import onepass
from models.families import VOCABULARY, randomize, tiny_llama
from models.harness import check_patched, narrowed, patched, random_ids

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
