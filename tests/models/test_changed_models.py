"""A model that its user has changed, before patching or after, computes what stock would."""

import copy
import warnings

import pytest
import torch
from torch import nn
from transformers import AttentionInterface, DynamicCache, LlamaModel, StaticCache
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm

import onepass
from models.families import tiny, tiny_glm, tiny_llama
from models.harness import (
    OpCalls,
    assert_as_accurate,
    check_patched,
    left_padding,
    narrowed,
    patched,
    random_ids,
    row_errors,
    run_steps,
)
from onepass.models.fused import latent

pytestmark = pytest.mark.filterwarnings("ignore:.*running transformers' attention")

TOKENS = 14
_NO_PRUNING = {"glm5_next": {"index_topk": 32}, "deepseek_v4": {"index_topk": 32}}


def _backbone(family, **config):
    if family == "glm5_next":
        return tiny_glm(**_NO_PRUNING[family] | config)
    return tiny(family, **_NO_PRUNING.get(family, {}) | config).model


def _check(model, change, when, name=None, **options):
    """Compare with a stock model that has the same change, which must matter."""

    def run(variant):
        return variant(ids, **{"use_cache": False} | options)[0]

    ids = random_ids(2, TOKENS)
    fused, stock, original = narrowed(model), narrowed(model), run(model)
    if when == "after":
        onepass.patch(fused)
    for variant in (fused, stock, model):
        change(variant)
    if when == "before":
        skipped = onepass.patch(fused).skipped
        assert name is None or name in skipped
    exact, yardstick = run(model), run(stock)
    assert row_errors(original, exact).mean() > 3 * row_errors(yardstick, exact).mean()
    assert_as_accurate(run(fused), yardstick, exact)


before_or_after = pytest.mark.parametrize("when", ["before", "after"])


@before_or_after
@pytest.mark.parametrize(
    ("family", "order"),
    [
        ("llama", [0, 1, 2, 1, 2, 3]),
        ("llama", [0, 2, 1, 3]),
        ("llama", [0, 1, 3]),
        ("qwen2", [1, 0]),  # The window belongs to the place, and not to the layer.
        ("qwen3_5", [1, 0]),
        ("glm5_next", [0, 1, 1]),
        ("deepseek_v4", [0, 2, 1]),
    ],
)
def test_rearranged_layers(family, order, when):
    def change(model):
        model.layers = nn.ModuleList(model.layers[index] for index in order)
        if family == "llama":
            model.config.num_hidden_layers = len(order)

    config = {"num_hidden_layers": 4} if family == "llama" else {}
    _check(_backbone(family, **config), change, when)


@pytest.mark.parametrize("order", [[0, 0, 1], [1, 0], [1]])
def test_rearranged_layers_with_a_cache(order):
    def run(model):
        model.layers = nn.ModuleList(model.layers[index] for index in order)
        cache = DynamicCache(config=model.config)
        model.config.num_hidden_layers = len(order)
        return run_steps(model, ids, [12, 1, 1], cache=cache)

    ids = random_ids(2, TOKENS)
    check_patched(_backbone("llama"), run)


def _set(path, make):
    def change(model):
        owner, _, name = path.rpartition(".")
        owner = model.get_submodule(owner)
        value = make(getattr(owner, name))
        delattr(owner, name)
        setattr(owner, name, value.to(model.dtype) if isinstance(value, nn.Module) else value)

    return change


def _with_weight(norm):
    def make(old):
        new = norm(len(old.weight))
        new.weight.data = old.weight.data + 0
        return new.eval()

    return make


@before_or_after
@pytest.mark.parametrize(
    ("family", "name", "child", "make"),
    [
        ("llama", "layers.0.mlp", "act_fn", lambda _: nn.ReLU()),
        ("llama", "layers.0.mlp", "act_fn", lambda _: torch.tanh),
        ("deepseek_v4", "layers.0.mlp.experts", "act_fn", lambda _: nn.Softsign()),
        ("llama", "layers.1", "input_layernorm", _with_weight(GemmaRMSNorm)),
        ("llama", "layers.1", "input_layernorm", _with_weight(nn.LayerNorm)),
        ("qwen3", "layers.0.self_attn", "k_norm", lambda _: nn.Identity()),
        ("qwen3", "layers.0.self_attn", "k_norm.variance_epsilon", lambda _: 4.0),
        ("llama", "layers.1.self_attn", "is_causal", lambda _: False),
        ("qwen3_5", "layers.0.linear_attn", "activation", lambda _: "tanh"),
        ("glm5_next", "layers.0.self_attn", "forget_gate", lambda x: nn.Sequential(x, nn.Tanh())),
        ("glm5_next", "layers.1.self_attn", "kv_b_proj", lambda x: nn.Sequential(x, nn.ReLU())),
        ("glm5_next", "layers.0", "attn_hc.input_norm", lambda _: nn.Threshold(9, 1)),
        ("deepseek_v4", "hc_head", "input_norm", lambda _: nn.Threshold(9, 8)),
    ],
)
def test_a_swapped_child_or_flag(family, name, child, make, when):
    _check(_backbone(family), _set(f"{name}.{child}", make), when, name)


def _flip(tensor):
    return tensor.flip(-1)


@before_or_after
@pytest.mark.parametrize(
    ("family", "name", "child", "stage"),
    [
        ("llama", "layers.0.mlp", "act_fn", "forward"),
        ("llama", "layers.0.mlp", "act_fn", "forward_pre"),
        ("qwen3", "layers.0.self_attn", "q_norm", "forward"),
        ("qwen3", "layers.1.self_attn", "k_norm", "forward_pre"),
        ("qwen3_5", "layers.0.linear_attn", "norm", "forward"),
        ("qwen3_next", "layers.0.mlp.experts", "act_fn", "forward"),
        ("glm5_next", "layers.0.self_attn", "o_norm", "forward"),
        ("glm5_next", "layers.2.self_attn", "kv_b_proj", "forward"),
        ("glm5_next", "layers.1", "ffn_hc.input_norm", "forward"),
        ("deepseek_v4", "layers.1.self_attn", "q_b_norm", "forward"),
        ("deepseek_v4", "layers.1.self_attn", "compressor", "forward_pre"),
    ],
)
def test_a_hook_on_a_child_that_an_op_absorbs(family, name, child, stage, when):
    hooks = {
        "forward": lambda _module, _args, output: _flip(output),
        "forward_pre": lambda _module, args: (_flip(args[0]), *args[1:]),
    }

    def change(model):
        getattr(model.get_submodule(f"{name}.{child}"), f"register_{stage}_hook")(hooks[stage])

    _check(_backbone(family), change, when, name)


def test_a_global_hook():
    def hook(module, _args, output):
        return _flip(output) if getattr(module, "is_target", False) else None

    def run(model):
        model.layers[0].mlp.act_fn.is_target = model.layers[1].self_attn.q_norm.is_target = True
        with nn.modules.module.register_module_forward_hook(hook):
            return model(ids)[0]

    model, ids = _backbone("qwen3"), random_ids(2, TOKENS)
    check_patched(model, run)
    everywhere = nn.modules.module.register_module_forward_hook(hook)
    with everywhere, pytest.warns(UserWarning, match="hook is registered for all"):
        assert not onepass.patch(narrowed(model)).replaced


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3_5", "layers.0.linear_attn.in_proj_qkv"),
        ("qwen3_next", "layers.0.linear_attn.in_proj_qkvz"),
        ("glm5_next", "layers.0.self_attn.g_b_proj"),
        ("glm5_next", "layers.1.self_attn.q_b_proj"),
        ("glm5_next", "layers.1.self_attn.o_proj"),
        ("deepseek_v4", "layers.0.self_attn.kv_norm"),
        ("deepseek_v4", "layers.1.self_attn.compressor.indexer.q_b_proj"),
    ],
)
def test_a_hook_on_a_child_that_is_called_keeps_what_it_would_in_stock(family, name, monkeypatch):
    def run(model):
        kept = []
        with model.get_submodule(name).register_forward_hook(lambda *call: kept.append(call[2])):
            model(ids, use_cache=False)
        assert [x.shape[:2] for x in kept] == [ids.shape]
        return kept[0]

    monkeypatch.setattr(latent, "_QUERY_RUN", 8)
    ids = random_ids(2, TOKENS)
    check_patched(_backbone(family), run)


def _all_visible():
    return torch.ones(2, 1, TOKENS, TOKENS, dtype=torch.bool)


@before_or_after
@pytest.mark.parametrize("target", ["", "layers.1", "layers.1.self_attn"])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_a_hook_that_replaces_the_mask(family, target, when):
    def hook(_module, args, kwargs):
        return args, kwargs | {"attention_mask": _all_visible()}

    def change(model):
        model.get_submodule(target).register_forward_pre_hook(hook, with_kwargs=True)

    _check(_backbone(family), change, when, "layers.1.self_attn" if target else None)


@before_or_after
def test_a_hook_that_edits_the_mask_or_the_angles(when):
    def hook(_module, args, kwargs):
        cos, sin = kwargs["position_embeddings"]
        mask = kwargs["attention_mask"] | kwargs["attention_mask"].mT
        return args, kwargs | {"attention_mask": mask, "position_embeddings": (cos, -sin)}

    def change(model):
        model.layers[1].self_attn.register_forward_pre_hook(hook, with_kwargs=True)

    _check(_backbone("mistral"), change, when, "layers.1.self_attn")


@before_or_after
def test_angles_whose_halves_differ(when):
    def change(model):
        signs = torch.tensor([1, -1]).repeat_interleave(32)
        model.rotary_emb.register_forward_hook(lambda *call: (call[2][0], call[2][1] * signs))

    _check(_backbone("llama"), change, when, "layers.0.self_attn")


class _Encoder(LlamaModel):
    """It builds a bidirectional mask, and keeps each layer's output, as embedding models do."""

    def forward(self, input_ids, **kwargs):
        states = [self.embed_tokens(input_ids)]
        angles = self.rotary_emb(states[0], torch.arange(TOKENS)[None])
        for layer in self.layers:
            mask = _all_visible()
            states.append(
                layer(states[-1], attention_mask=mask, position_embeddings=angles, **kwargs)
            )
        return (self.norm(sum(states)),)


@before_or_after
def test_a_subclass_of_the_backbone(when):
    def change(model):
        model.__class__ = _Encoder

    _check(_backbone("llama"), change, when, "layers.0.self_attn")


@before_or_after
def test_another_attention_function(when, monkeypatch):
    def values_alone(_module, query, _key, value, *_args, **_kwargs):
        return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2), None

    def change(model):
        attention = model.layers[1].self_attn
        attention.config = copy.copy(attention.config)
        attention.config._attn_implementation = "values_alone"

    monkeypatch.setitem(AttentionInterface._global_mapping, "values_alone", values_alone)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "values_alone", sdpa_mask)
    _check(_backbone("llama"), change, when, "layers.1.self_attn")


@before_or_after
@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        ("llama", "is_causal", False),
        ("qwen2", "sliding_window", 3),
        ("deepseek_v4", "sliding_window", 3),
    ],
)
def test_a_setting_from_which_the_backbone_builds_its_mask(family, name, value, when):
    _check(_backbone(family), lambda model: setattr(model.config, name, value), when)


def test_a_bias_on_the_scores():
    ids, bias = random_ids(2, TOKENS), torch.randn(2, 4, TOKENS, TOKENS).bfloat16() * 3
    check_patched(tiny_llama(), lambda model: model(ids, position_bias=bias.to(model.dtype))[0])


def test_a_stock_layer_among_patched_ones():
    def run(model):
        model.layers[0] = narrowed(original.layers[0], model.dtype)
        return model(ids, left_padding(ids, [0, 5]))[0][:, 5:]

    original, ids = _backbone("llama"), random_ids(2, TOKENS)
    assert "gqa" not in check_patched(original, run)


def test_stock_attention_is_announced_and_ends_with_its_cause():
    model, ids = patched(tiny("qwen3")), random_ids(1, 8)
    hook = model.model.layers[1].self_attn.q_norm.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="in layer 1, its q_norm has a hook"):
        model(ids)
    assert "another layer" in onepass.patch(model).skipped["model.layers.0.self_attn"]
    hook.remove()
    assert not onepass.patch(model).skipped
    with warnings.catch_warnings(action="error"), OpCalls() as calls:
        model(ids, output_hidden_states=True)
    assert calls.counts["gqa"] == 2


def test_a_sparse_cache_is_refused_whole_once_stock_attention_must_run():
    model, ids = patched(tiny_glm()), random_ids(1, 9)
    cache = model(ids[:, :8], use_cache=True).past_key_values
    hook = model.layers[1].self_attn.indexer.register_forward_hook(lambda *_: None)
    with hook, pytest.raises(RuntimeError, match="its indexer has a hook"):
        model(ids[:, 8:], past_key_values=cache)
    actual = model(ids[:, 8:], past_key_values=cache)[0]
    assert torch.equal(actual, run_steps(model, ids, [8, 1])[:, 8:])


@pytest.mark.parametrize("shortened", [0, 1])
def test_layers_of_a_cache_with_different_lengths(shortened, device):
    def run(model):
        cache = model(ids[:, :12]).past_key_values
        layer, other = cache.layers[shortened], cache.layers[1 - shortened]
        layer.keys, layer.values = layer.keys[:, :, 4:], layer.values[:, :, 4:]
        before = other.values.clone()
        output = run_steps(model, ids[:, 12:], 1, cache=cache)
        assert torch.equal(other.values[:, :, :12], before)
        return output

    ids = random_ids(2, TOKENS, device)
    check_patched(tiny_llama().to(device), run)


@pytest.mark.parametrize("then", [copy.copy, copy.deepcopy])
def test_tokens_dropped_from_every_layer_through_data(then):
    def run(model):
        cache = model(ids[:, :12]).past_key_values
        for tensor in (x for layer in cache.layers for x in (layer.keys, layer.values)):
            tensor.data = tensor[:, :, 4:]
        return run_steps(model, ids[:, 12:], 1, cache=then(cache))

    ids = random_ids(2, TOKENS)
    check_patched(tiny_llama(), run)


def test_static_and_sparse_layers_with_different_lengths_are_refused():
    model, ids = patched(tiny_llama()), random_ids(1, 8)
    cache = model(ids, past_key_values=StaticCache(model.config, 16)).past_key_values
    cache.layers[1].cumulative_length -= 4
    with pytest.raises(ValueError, match="one length"):
        model(ids, past_key_values=cache)
    model = patched(tiny("deepseek_v4"))
    cache = model(ids).past_key_values
    cache.layers[1].reset()
    with pytest.raises(ValueError, match="one length"):
        model(ids, past_key_values=cache)


def test_a_cache_that_updates_its_own_states():
    class Forgetful(DynamicCache):
        def update_recurrent_state(self, states, *args, **kwargs):
            return super().update_recurrent_state(states * 0, *args, **kwargs)

    ids = random_ids(2, TOKENS)
    check_patched(
        tiny("qwen3_5"), lambda m: run_steps(m, ids, [12, 1, 1], cache=Forgetful(config=m.config))
    )


def test_a_mask_that_ends_before_the_new_tokens():
    def run(model):
        cache = model(ids[:, :8]).past_key_values
        return model(ids[:, 8:], torch.ones_like(ids[:, 8:]), past_key_values=cache).logits

    ids = random_ids(2, TOKENS)
    check_patched(tiny_llama(), run)


@pytest.mark.parametrize("family", ["mistral", "deepseek_v4"])
def test_padding_that_goes_on_beyond_the_step_is_no_bad_value(family, device):
    model, ids = patched(_backbone(family).to(device)), random_ids(2, TOKENS, device)
    mask, cache = left_padding(ids, [0, 9]), DynamicCache(config=model.config)
    actual = [model(x, mask, past_key_values=cache)[0] for x in ids.split(7, dim=1)]
    assert torch.equal(torch.cat(actual, dim=1), run_steps(model, ids, 7, mask=mask))
