"""Speculative decoding: delta and sparse layers take back rejected drafts."""

import copy

import pytest
import torch
from transformers import DynamicCache

import onepass
from models.families import SPARSE, randomize, tiny
from models.harness import (
    OpCalls,
    left_padding,
    narrowed,
    patched,
    random_ids,
    row_errors,
    run_steps,
)
from onepass.models.caches.drafts import STOCK_TAKES_BACK_STATES
from onepass.models.graphs.decoder import _static_cache

STATEFUL = ["qwen3_5", "kimi_linear", *SPARSE]
NEW_TOKENS = 14
GREEDY = {"max_new_tokens": NEW_TOKENS, "output_logits": True, "return_dict_in_generate": True}


def record(cache):
    cache.activate_past_recording(
        **{"recurrent_states_to_keep": 12} if STOCK_TAKES_BACK_STATES else {}
    )
    return cache


def assert_alike(actual, expected):
    """Products may round otherwise for more tokens, which can flip a token's selection."""
    errors = row_errors(actual, expected.float())
    assert errors.median() < 0.02
    assert errors.quantile(0.8) < 0.05


def assert_greedy(model, ids, **options):
    drafted, prompt = model.generate(ids, **options, **GREEDY), ids.shape[1]
    logits = torch.stack(drafted.logits, dim=1)[:, :NEW_TOKENS]
    assert torch.equal(drafted.sequences[:, prompt:], logits.argmax(-1))
    # A near tie may fall either way, so the steps without drafts are given the same tokens.
    expected = run_steps(model, drafted.sequences[:, :-1], [prompt] + [1] * (NEW_TOKENS - 1))
    assert_alike(logits, expected[:, prompt - 1 :])


@pytest.mark.parametrize("family", [*STATEFUL, "deepseek_v32"])
def test_rejected_drafts_leave_no_trace(family, device):
    """Two runs that differ only in the rejected tokens must agree in every bit."""
    model, ids = patched(tiny(family).to(device)), random_ids(2, 93, device)
    mask = left_padding(random_ids(2, 110, device), [0, 3])
    mask[0, 9:11] = 0
    steps = [(70, 5), (1, 3), (9, 11), (4, 0), (2, 1), (1, 0), (6, 0)]  # Kept, and rejected.

    def run(cache):
        outputs, start = [], 0
        for kept, rejected in steps:
            tokens = torch.cat([ids[:, start : start + kept], random_ids(2, rejected, device)], 1)
            logits = run_steps(model, tokens, kept + rejected, mask=mask, cache=cache, start=start)
            cache.crop(-rejected)
            outputs.append(logits[:, :kept])
            start += kept
        assert int(cache.get_seq_length()) == start
        return torch.cat(outputs, dim=1)[:, 70:]

    with OpCalls() as calls:
        actual = run(record(DynamicCache(config=model.config)))
    if not family.startswith("deepseek"):
        assert (calls.counts["delta_mixer"], calls.counts["delta_step"]) == (1, 0)
        assert calls.counts["delta_step_drafts"] >= len(steps)
    assert_alike(actual, run_steps(model, ids, [70] + [1] * 23, mask=mask)[:, 70:])
    if device == "cpu":  # On a GPU, a query's last bits may depend on its neighbours.
        assert torch.equal(actual, run(record(DynamicCache(config=model.config))))


@pytest.mark.parametrize("family", SPARSE)
def test_recording_may_start_and_stop_within_a_sequence(family):
    all_sparse = {"layer_types": ["full_attention"] * 3} if family == "glm5_next" else {}
    model, ids = patched(tiny(family, **all_sparse)), random_ids(2, 44)
    for cache in (DynamicCache(config=model.config), _static_cache(model.config, 48)):
        run_steps(model, ids[:, :31], 31, cache=cache)
        run_steps(model, ids[:, 31:34], 3, cache=record(cache))
        run_steps(model, random_ids(2, 9), [4, 5], cache=cache)
        cache.crop(-9)
        for layer in cache.layers:
            layer.record_past = False
        actual = run_steps(model, ids[:, 34:], 1, cache=cache)
        assert torch.equal(actual, run_steps(model, ids, [31, 3] + [1] * 10)[:, 34:])


@pytest.mark.parametrize("drafter", ["lookup", "assistant"])
@pytest.mark.parametrize("family", STATEFUL)
def test_greedy_search_is_the_same_with_drafts(family, drafter, device):
    stock = tiny(family).to(device)
    model, ids = patched(stock), random_ids(1, 20, device).repeat(1, 2)
    options = {"prompt_lookup_num_tokens": 5}
    if drafter == "assistant":  # It is nearly the model, so it is often right and sometimes wrong.
        stock.lm_head.weight += 0.03 * torch.randn_like(stock.lm_head.weight)
        options = {"assistant_model": patched(stock)}
        settings = options["assistant_model"].generation_config
        settings.update(num_assistant_tokens=4, assistant_confidence_threshold=0.0)
    assert_greedy(model, ids, **options)


@pytest.mark.skipif(not STOCK_TAKES_BACK_STATES, reason="this release has no MTP for these")
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next"])
def test_greedy_search_is_the_same_with_multi_token_prediction(family, monkeypatch):
    from transformers.modeling_layers import MtpModel

    def load(model, **_options):
        """Its layer has the class of the model's last, which is one of ours."""
        drafter = MtpModel(copy.deepcopy(model), 1)
        randomize(drafter.layers)
        return drafter.to(model.dtype).eval()

    monkeypatch.setattr(MtpModel, "from_pretrained", load)
    model = patched(tiny(family))
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    with OpCalls() as calls:
        assert_greedy(model, random_ids(1, 40), use_mtp=True)
    assert calls.counts["delta_step_drafts"]


@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v4"])
def test_refuses_to_take_back_more_than_it_recorded(family):
    model = patched(tiny(family))
    cache = record(DynamicCache(config=model.config))
    run_steps(model, random_ids(1, 9), 9, cache=cache)
    cache.crop(-2)
    with pytest.raises(ValueError, match="crop"):
        cache.crop(-1)
    assert int(cache.get_seq_length()) == 7


def test_transformers_code_does_not_continue_a_record():
    stock, ids = tiny("qwen3_5"), random_ids(1, 9)
    model, cache = patched(stock), record(DynamicCache(config=stock.config))
    run_steps(model, ids, 9, cache=cache)
    with pytest.raises(RuntimeError, match="cannot record"):
        run_steps(narrowed(stock), ids, 9, cache=copy.deepcopy(cache))


@pytest.mark.skipif(STOCK_TAKES_BACK_STATES, reason="this release has drafts on hybrids itself")
@pytest.mark.parametrize("family", ["qwen3_5", "deepseek_v4"])
def test_drafts_stay_refused_where_transformers_code_would_keep_them(family):
    model, ids = patched(tiny(family)), random_ids(1, 9)
    layer = model.model.layers[0]
    child = layer.self_attn.q_b_norm if family == "deepseek_v4" else layer.linear_attn.norm
    hook = child.register_forward_hook(lambda *_: None)
    with pytest.raises(RuntimeError, match="cannot record"):
        model.generate(ids, prompt_lookup_num_tokens=2, max_new_tokens=2)
    onepass.patch(model)
    with pytest.raises(ValueError, match="stateful"):
        model.generate(ids, prompt_lookup_num_tokens=2, max_new_tokens=2)
    hook.remove()
    onepass.patch(model)
    onepass.unpatch(model)
    with pytest.raises(ValueError, match="stateful"):
        model.generate(ids, prompt_lookup_num_tokens=2, max_new_tokens=2)
