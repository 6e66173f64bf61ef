"""Gemma 3's two RoPE tables, and its images, whose tokens see each other."""

import pickle

import pytest
import torch
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

import onepass
from models.families import GEMMA3, VOCABULARY, randomize, tiny
from models.harness import (
    OpCalls,
    assert_as_accurate,
    check_patched,
    left_padding,
    narrowed,
    patched,
    random_ids,
    run_steps,
)

LAYERS, IMAGE, IMAGE_TOKENS = 2, VOCABULARY - 1, 16
GENERATE = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}


def _multimodal():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 16, "patch_size": 4, "vision_use_head": False}
    images = {"mm_tokens_per_image": IMAGE_TOKENS, "image_token_index": IMAGE}
    config = Gemma3Config(text_config=GEMMA3, vision_config=vision, **images)
    return randomize(Gemma3ForConditionalGeneration(config))


def _prompt(has_image, device="cpu"):
    """Return what Gemma's processor does. An image is longer than the window."""
    ids = random_ids(2, 24, device).clamp(max=IMAGE - 1)
    inputs = {"input_ids": ids, "attention_mask": left_padding(ids, [0, 3])}
    if has_image:
        ids[:, 5 : 5 + IMAGE_TOKENS] = IMAGE
        inputs["pixel_values"] = torch.randn(2, 3, 16, 16).bfloat16().to(device)
    return inputs | {"token_type_ids": (ids == IMAGE).long()}


def _one_pass(model, prompt, sequences):
    """Return the logits for each generated token, from one pass over the whole text."""
    count = sequences.shape[1] - prompt["input_ids"].shape[1]
    mask = torch.nn.functional.pad(prompt["attention_mask"], (0, count - 1), value=1)
    types = torch.nn.functional.pad(prompt["token_type_ids"], (0, count - 1))
    inputs = {"input_ids": sequences[:, :-1], "attention_mask": mask, "token_type_ids": types}
    return model(**prompt | inputs, use_cache=False).logits[:, -count:]


def test_each_type_of_layer_has_its_own_angles():
    rope = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 10.0},
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    }
    model, ids = tiny("gemma3", rope_parameters=rope), random_ids(2, 22)
    assert check_patched(model, lambda m: run_steps(m, ids, [20, 1, 1]))["gqa"] == 3 * LAYERS


def test_an_embedding_model_keeps_its_attention():
    model, ids = tiny("gemma3", use_bidirectional_attention=True), random_ids(2, 22)
    assert "is_causal" in onepass.patch(narrowed(model)).skipped["model.layers.0.self_attn"]
    assert check_patched(model, lambda m: m(ids, use_cache=False).logits)["rms_norm"]


@pytest.mark.parametrize("has_image", [False, True])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_the_multimodal_model_generates(has_image, cache, device):
    model, prompt = _multimodal().to(device), _prompt(has_image, device)
    options = {"cache_implementation": cache, "disable_compile": True, "suppress_tokens": [IMAGE]}
    fused = patched(model)
    with OpCalls() as calls:
        output = fused.generate(**prompt, **GENERATE, **options)
    references = (_one_pass(m, prompt, output.sequences) for m in (narrowed(model), model))
    assert_as_accurate(torch.stack(output.logits, dim=1), *references)
    if cache == "dynamic":
        assert calls.counts["masked_attention"] == LAYERS * has_image


def test_an_image_without_an_attention_mask():
    model, prompt = _multimodal(), _prompt(has_image=True) | {"attention_mask": None}
    assert check_patched(model, lambda m: m(**prompt).logits)["masked_attention"] == LAYERS


@pytest.mark.parametrize(("use_cache", "op"), [(False, "gqa"), (True, "masked_attention")])
def test_the_multimodal_model_keeps_packed_samples_apart(use_cache, op):
    inputs = {"input_ids": _prompt(has_image=False)["input_ids"], "use_cache": use_cache}

    def run(model):
        output = model(**inputs, position_ids=torch.arange(24)[None] % 7)
        assert (output.past_key_values is not None) == use_cache
        return output.logits

    assert check_patched(_multimodal(), run)[op] == LAYERS


def test_a_later_hook_sees_the_callers_mask():
    model, prompt, seen = patched(_multimodal()), _prompt(has_image=False), []
    model.model.register_forward_pre_hook(
        lambda _module, _args, kwargs: seen.append(kwargs["attention_mask"]), with_kwargs=True
    )
    model(**prompt)
    assert seen[0] is prompt["attention_mask"]


def test_patching_twice_pickling_and_unpatching():
    model = patched(_multimodal())
    assert onepass.patch(model).skipped.keys() >= {"model.vision_tower"}
    model = pickle.loads(pickle.dumps(model))
    assert len(model.model._forward_pre_hooks) == 1
    onepass.unpatch(model)
    assert not any(module._forward_pre_hooks for module in model.modules())
