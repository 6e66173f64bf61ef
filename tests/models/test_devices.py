"""A model that ``device_map`` has spread over several devices, with Accelerate's hooks kept."""

import copy

import pytest
import torch
from accelerate import dispatch_model
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from transformers import AutoModelForCausalLM, StaticCache

import onepass
from models.families import KINDS, tiny, tiny_llama
from models.harness import OpCalls, left_padding, narrowed, random_ids, row_errors, run_steps


def spread(model, first, last):
    """Give the last layer and the final norm to one device, and all else to another."""
    path, layers = next(x for x in model.named_modules() if x[0].endswith("layers"))
    late = {f"{path}.{len(layers) - 1}", path.replace("layers", "norm")}

    def places(prefix, module):
        for name, child in module.named_children():
            if any(each.startswith(f"{prefix}{name}.") for each in late):
                yield from places(f"{prefix}{name}.", child)
            else:
                yield prefix + name, last if prefix + name in late else first

    # With the CPU as the main device, its layers run there and are not offloaded.
    options = {"main_device": "cpu", "skip_keys": model._skip_keys_device_placement}
    return dispatch_model(model, dict(places("", model)), force_hooks=True, **options)


def two_turns(model, ids, cache=None):
    mask = left_padding(ids, [0, 3])
    with OpCalls() as calls:
        return run_steps(model, ids, [10, 1, 1], mask=mask, cache=cache)[:, 3:], calls.counts


@pytest.mark.parametrize("family", [*KINDS, "glm_moe_dsa"])
@pytest.mark.parametrize(
    "places",
    [("cpu", "cpu"), *(pytest.param(x, marks=pytest.mark.cuda) for x in (("cpu", 0), (0, "cpu")))],
)
def test_a_spread_model_runs_the_ops_of_a_whole_one(places, family):
    whole, ids = narrowed(tiny(family)), random_ids(2, 12)
    model = spread(copy.deepcopy(whole), *places)
    hooks = [getattr(module, "_hf_hook", None) for module in model.modules()]
    assert onepass.patch(model) == onepass.patch(whole)
    assert [getattr(module, "_hf_hook", None) for module in model.modules()] == hooks
    (actual, counts), (expected, whole_counts) = two_turns(model, ids), two_turns(whole, ids)
    assert counts.keys() - {"delta_step"} == whole_counts.keys() - {"delta_step"}
    assert row_errors(actual, expected.float()).median() < 0.03
    assert model.generate(ids, max_new_tokens=4, do_sample=False).shape == (2, 16)


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llama", "qwen3_5", "glm5_next", "glm_moe_dsa"])
def test_a_spread_model_takes_a_static_cache(family):
    model, ids = spread(narrowed(tiny(family)), 0, "cpu"), random_ids(2, 12, "cuda")
    onepass.patch(model)
    actual, _ = two_turns(model, ids, StaticCache(model.config, 16))
    assert row_errors(actual, two_turns(model, ids)[0].float()).max() < 0.01


@pytest.mark.parametrize("patches_first", [False, True])
def test_the_hooks_run_whichever_class_the_module_has(patches_first):
    stock, ids = narrowed(tiny_llama()), random_ids(2, 12)
    model = copy.deepcopy(stock)
    if patches_first:
        onepass.patch(model)
    spread(model, "cpu", "cpu")
    if not patches_first:
        onepass.patch(model)
    assert two_turns(model, ids)[1]["gqa"] == 6
    assert two_turns(copy.deepcopy(model), ids)[1]["gqa"] == 6
    onepass.unpatch(model)
    actual, counts = two_turns(model, ids)
    assert not counts
    assert torch.equal(actual, two_turns(stock, ids)[0])
    remove_hook_from_module(model, recurse=True)
    assert not onepass.patch(model).skipped
    assert two_turns(model, ids)[1]["gqa"] == 6


def test_another_kind_of_hook_is_never_bypassed():
    class Doubling(ModelHook):
        def post_forward(self, _module, output):
            return 2 * output

    stock, ids = spread(narrowed(tiny_llama()), "cpu", "cpu"), random_ids(2, 12)
    layer = stock.model.layers[0]
    add_hook_to_module(layer.input_layernorm, Doubling())
    add_hook_to_module(layer.mlp.up_proj, Doubling(), append=True)
    expected = two_turns(stock, ids)[0].float()
    assert "input_layernorm" in onepass.patch(stock).skipped["model.layers.0"]
    assert row_errors(two_turns(stock, ids)[0], expected).max() < 0.05


def test_offloaded_layers_stay_stock_and_say_so(device, tmp_path):
    narrowed(tiny("qwen3")).save_pretrained(tmp_path)
    names = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    places = dict.fromkeys(names, 0 if device == "cuda" else "cpu") | {"model.layers.1": "disk"}
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.bfloat16, device_map=places, offload_folder=tmp_path / "offload"
    )
    ids = random_ids(2, 12, device)
    expected = two_turns(model, ids)[0].float()
    report = onepass.patch(model)
    assert report.skipped["model.layers.1.mlp"] == "its weights are offloaded"
    assert report.replaced["model.layers.0.mlp"] == "swiglu"
    assert row_errors(two_turns(model, ids)[0], expected).max() < 0.05
