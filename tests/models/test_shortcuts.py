"""Merged projections and fused residuals, which hooks and later changes must not notice."""

import pytest
import torch
from torch import nn

import onepass
from models.families import dense_and_sparse, tiny, tiny_llama
from models.harness import OpCalls, assert_as_accurate, check_patched, narrowed, patched, random_ids


def _bytes_held(tensors):
    storages = (tensor.untyped_storage() for tensor in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def test_merged_projections_take_one_product_and_no_more_memory(device):
    model, ids = narrowed(tiny("qwen2")).model.to(device), random_ids(1, 8, device)
    size = _bytes_held(model.parameters())
    onepass.patch(model)
    with OpCalls() as calls:
        model(ids)
    assert calls.products == 4 * len(model.layers)
    assert _bytes_held(model.parameters()) == size
    # save_pretrained clones the entries that share a storage.
    state, weights = model.state_dict(), dict(model.named_parameters())
    assert all(x.untyped_storage().nbytes() == x.nbytes for x in state.values())
    assert all(state[name].data_ptr() == weights[name].data_ptr() for name in weights)


@pytest.mark.parametrize("change", ["loaded", "replaced", "wrapped", "hooked"])
def test_a_merged_projection_may_still_change(change):
    def run(model):
        attention = model.model.layers[0].self_attn
        if change == "loaded":
            attention.load_state_dict({"k_proj.weight": -attention.k_proj.weight}, strict=False)
        elif change == "replaced":
            attention.k_proj.weight = nn.Parameter(-attention.k_proj.weight)
        elif change == "wrapped":
            attention.k_proj = nn.Sequential(attention.k_proj, nn.ReLU())
        else:
            attention.k_proj.register_forward_hook(lambda _module, _args, k: -k)
        return model(ids).logits

    ids = random_ids(2, 16)
    check_patched(tiny_llama(), run)


@dense_and_sparse
def test_hidden_states_are_each_layers_own(build):
    def run(model):
        states = model(ids, output_hidden_states=True).hidden_states
        return torch.cat([state.flatten(0, -2) for state in states])

    ids = random_ids(2, 16)
    check_patched(build(), run)


@dense_and_sparse
@pytest.mark.parametrize("target", ["layers.0", "layers.1.input_layernorm"])
def test_a_hook_that_steers_in_place_takes_effect(build, target):
    def steer(_module, _args, output):
        (output[0] if isinstance(output, tuple) else output)[..., :32] *= -1

    def run(model):
        with model.base_model.get_submodule(target).register_forward_hook(steer):
            return model(ids)[0]

    ids = random_ids(2, 16)
    check_patched(build(), run)


@dense_and_sparse
@pytest.mark.parametrize("scope", ["layer", "process"])
@pytest.mark.filterwarnings("ignore:.*running transformers' attention")
def test_a_hook_sees_a_layers_input_intact(build, scope):
    def run(model):
        layer, seen = model.base_model.layers[1], []

        def keep(module, args, _output):
            seen.extend(args[:1] if module is layer else [])

        everywhere = nn.modules.module.register_module_forward_hook
        with (layer.register_forward_hook if scope == "layer" else everywhere)(keep):
            model(ids)
        return seen[0]

    ids = random_ids(2, 16)
    check_patched(build(), run)


@dense_and_sparse
def test_the_callers_embeddings_are_left_as_they_were(build):
    model = build()
    embeddings = torch.randn(2, 128, 16).bfloat16().mT
    before = embeddings.clone()
    variants = patched(model), narrowed(model), model
    assert_as_accurate(*(m(inputs_embeds=embeddings.to(m.dtype))[0] for m in variants))
    assert torch.equal(embeddings, before)
