"""``GraphDecoder``: its results, and the changes that it notices."""

import copy

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

import onepass
from models.families import KINDS, tiny, tiny_llama
from models.harness import (
    OpCalls,
    assert_as_if_alone,
    check_patched,
    left_padding,
    narrowed,
    patched,
    random_ids,
)
from onepass.models.graphs.snapshot import Settings


@pytest.mark.parametrize("family", KINDS)
def test_graph_decoder(family, device):
    """On the GPU it replays a graph, which must give the bits of the same steps run eagerly."""
    model, ids, pads = tiny(family).to(device), random_ids(2, 42, device), [0, 5]
    fused = patched(model)

    def decode(**options):
        decoder = onepass.GraphDecoder(fused, 42, **options)
        first = decoder.prefill(ids[:, :30], left_padding(ids[:, :30], pads))
        return torch.stack([first, *map(decoder.step, ids[:, 30:].T)], dim=1)

    with OpCalls() as calls:
        eager = decode(capture=False)
    assert_as_if_alone(model, ids, pads, eager, calls.selections)
    if device == "cuda":
        assert torch.equal(decode(), eager)


@pytest.mark.parametrize("family", ["mistral", "glm5_next"])
def test_graph_decoder_also_runs_a_stock_model(family):
    model = tiny(family, **{"index_topk": 32} if family == "glm5_next" else {})
    ids, pads = random_ids(2, 20), [0, 5]
    decoder = onepass.GraphDecoder(narrowed(model), 24)
    decoder.prefill(ids[:, :14], left_padding(ids[:, :14], pads))
    assert_as_if_alone(model, ids, pads, torch.stack([*map(decoder.step, ids[:, 14:].T)], dim=1))


def _replace_a_weight(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())


@pytest.mark.parametrize(
    ("prepare", "change"),
    [
        (narrowed, onepass.patch),
        (patched, onepass.unpatch),
        (lambda model: copy.deepcopy(patched(model)), onepass.unpatch),  # No weight moves.
        (patched, lambda model: model.half()),
        (patched, _replace_a_weight),
    ],
    ids=["patch", "unpatch", "unpatch-a-copy", "move", "replace"],
)
def test_the_graph_decoder_refuses_a_changed_model_until_the_next_prefill(prepare, change):
    model, ids = prepare(tiny("qwen3")), random_ids(2, 4)
    decoder = onepass.GraphDecoder(model, 8)
    decoder.prefill(ids)
    decoder.step(ids[:, 0])
    change(model)
    with pytest.raises(RuntimeError, match="call prefill again"):
        decoder.step(ids[:, 0])
    fresh = onepass.GraphDecoder(model, 8)
    assert torch.equal(decoder.prefill(ids), fresh.prefill(ids))
    assert torch.equal(decoder.step(ids[:, 0]), fresh.step(ids[:, 0]))


def test_the_graph_decoder_ignores_a_patch_that_leaves_its_model_as_it_was():
    model, ids = patched(tiny_llama()), random_ids(2, 4)
    decoder = onepass.GraphDecoder(model, 8)
    decoder.prefill(ids)
    onepass.patch(model)
    onepass.unpatch(patched(tiny_llama()))
    decoder.step(ids[:, 0])


def _negate(_module, _args, output):
    return -output


_CHANGES = {
    "hook": lambda model, _: model.layers[0].mlp.register_forward_hook(_negate),
    "pre-hook": lambda model, _: model.norm.register_forward_pre_hook(lambda _, x: -x[0]),
    "activation": lambda model, _: setattr(model.layers[0].mlp, "act_fn", nn.ReLU()),
    "layers": lambda model, _: model.layers.__setitem__(0, copy.deepcopy(model.layers[0])),
    "buffer": lambda model, _: setattr(model.rotary_emb, "inv_freq", model.rotary_emb.inv_freq * 2),
    "flag": lambda model, _: setattr(model.layers[1].self_attn, "scaling", 1.0),
    "forward": lambda model, _: setattr(model.norm, "forward", torch.neg),
    "config": lambda model, _: setattr(model.config, "num_hidden_layers", 1),
    "training": lambda model, _: model.train(),
    "function": lambda _, patch: patch.setattr(modeling_llama, "rotate_half", torch.neg),
}


@pytest.mark.parametrize("change", _CHANGES)
def test_the_settings_of_a_capture_differ_after_any_change(change, monkeypatch):
    model = patched(tiny_llama()).model
    settings = Settings(model)
    onepass.GraphDecoder(model, 8).prefill(random_ids(1, 4))
    onepass.patch(model)
    copy.deepcopy(model).norm.weight.zero_()
    model.norm.weight.mul_(2)  # A graph reads the new values.
    assert settings.is_current()
    _CHANGES[change](model, monkeypatch)
    assert not settings.is_current()


def test_the_settings_of_a_capture_differ_under_a_global_hook():
    settings = Settings(tiny_llama())
    with nn.modules.module.register_module_forward_hook(_negate):
        assert not settings.is_current()
    assert settings.is_current()


@pytest.mark.cuda
@pytest.mark.parametrize("change", _CHANGES)
def test_a_change_after_the_capture_is_refused(change, monkeypatch):
    model, ids = patched(tiny_llama().cuda()).model, random_ids(2, 4, "cuda")
    decoder = onepass.GraphDecoder(model, 12)
    decoder.prefill(ids)
    for tokens in ids.T:
        decoder.step(tokens)
    _CHANGES[change](model, monkeypatch)
    with pytest.raises(RuntimeError, match="since its graph was captured"):
        decoder.step(ids[:, 0])
    with pytest.raises(RuntimeError, match="call prefill first"):
        decoder.step(ids[:, 0])


@pytest.mark.filterwarnings("ignore:.*(steps run eagerly|running transformers' attention)")
@pytest.mark.parametrize("target", ["mlp", "self_attn.q_norm"])
def test_a_hook_added_after_prefill_runs_at_every_step(target, device):
    def run(model):
        decoder, factors = onepass.GraphDecoder(model, 12), iter([-1, 2, 0.5, -2])
        decoder.prefill(ids, left_padding(ids, [0, 2]))
        hooked = model.model.layers[0].get_submodule(target)
        with hooked.register_forward_hook(lambda _module, _args, y: y * next(factors)):
            logits = torch.stack([decoder.step(tokens) for tokens in ids.T[:4]])
        assert not list(factors)
        return logits

    ids = random_ids(2, 6, device)
    check_patched(tiny("qwen3").to(device), run)


def test_a_failed_step_needs_a_new_prefill():
    model, ids = patched(tiny_llama()), random_ids(2, 4)
    decoder = onepass.GraphDecoder(model, 8)
    decoder.prefill(ids)
    failing = model.model.layers[0].mlp.register_forward_hook(lambda *_: 1 / 0)
    with failing, pytest.raises(ZeroDivisionError):
        decoder.step(ids[:, 0])
    with pytest.raises(RuntimeError, match="call prefill first"):
        decoder.step(ids[:, 0])


@pytest.mark.cuda
def test_a_replay_raises_an_earlier_report_and_loses_no_step():
    model, ids = patched(tiny_llama().cuda()), random_ids(2, 4, "cuda")
    decoder, eager = (onepass.GraphDecoder(model, 8, capture=capture) for capture in (True, False))
    for each in (decoder, eager):
        each.prefill(ids)
        each.step(ids[:, 0])
        each.step(ids[:, 1])
    q, cache = (torch.zeros(1, 1, n, 64, dtype=torch.bfloat16, device="cuda") for n in (1, 8))
    onepass.gqa(q, q, q, cache, cache.clone(), torch.tensor([9], device="cuda"))
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="seq_lens"):
        decoder.step(ids[:, 2])
    assert torch.equal(decoder.step(ids[:, 2]), eager.step(ids[:, 2]))


def test_the_graph_decoder_refuses_what_it_cannot_do():
    decoder, ids = onepass.GraphDecoder(patched(tiny_llama()), 4), random_ids(2, 4)
    with pytest.raises(RuntimeError, match="prefill first"):
        decoder.step(ids[:, 0])
    with pytest.raises(ValueError, match="padding on the left"):
        decoder.prefill(ids, torch.tensor([[1, 1, 1, 1], [1, 1, 1, 0]]))
    decoder.prefill(ids)
    with pytest.raises(ValueError, match=r"tokens: expected shape \[2\]"):
        decoder.step(ids[:, :1])
    with pytest.raises(ValueError, match="max_length: is 4, but a row would have 5"):
        decoder.step(ids[:, 0])
