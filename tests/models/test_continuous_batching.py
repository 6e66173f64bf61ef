"""``generate_batch`` and its manager, on transformers' paged cache."""

import copy
import dataclasses
import weakref

import pytest
import torch
from transformers import CompileConfig, ContinuousBatchingConfig, GenerationConfig

import onepass
from models.families import tiny, tiny_llama
from models.harness import narrowed, patched, random_ids
from onepass.models.batching import paged

NEW_TOKENS = 12
PAGE = 16
_FIELDS = {field.name for field in dataclasses.fields(ContinuousBatchingConfig)}


def settings(**options):
    """Return a small cache, and batches that cut the longer prompts."""
    page = {"page_size" if "page_size" in _FIELDS else "block_size": PAGE}
    sizes = {"num_blocks": 64, "max_batch_tokens": 48, "max_requests_per_batch": 4, **page}
    generation = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1)
    batching = ContinuousBatchingConfig(return_logprobs=True, **sizes | options)
    return {"generation_config": generation, "continuous_batching_config": batching}


def prompts(*lengths):
    return [random_ids(1, length)[0].tolist() for length in lengths]


def assert_right(model, results, count):
    """Judge the tokens' log-probabilities by stock passes over each request alone."""
    results = list(results)
    assert [(x.error, len(x.generated_tokens)) for x in results] == [(None, NEW_TOKENS)] * count
    references = []
    for variant in (narrowed(model), model):
        chosen = []
        for result in results:
            ids = torch.tensor([result.prompt_ids + result.generated_tokens], device=model.device)
            scores = variant(ids).logits[0, -NEW_TOKENS - 1 : -1].float().log_softmax(1)
            chosen.append(scores.gather(1, ids[0, -NEW_TOKENS:, None]).flatten().cpu())
        references.append(torch.cat(chosen))
    actual, (stock, exact) = torch.tensor([x.logprobs for x in results]).flatten(), references
    errors, allowed = (actual - exact).abs(), (stock - exact).abs()
    assert allowed.mean() < 0.1, "stock is too far from float32 to be a yardstick"
    assert errors.mean() <= 1.5 * allowed.mean()
    assert errors.max() <= 3 * allowed.max()


@pytest.fixture
def gqa_calls(monkeypatch):
    """The options of each paged call. A dispatch mode would miss the manager's thread."""
    calls = []

    def gqa(*args, **options):
        calls.append(options)
        return onepass.gqa(*args, **options)

    monkeypatch.setattr(paged, "gqa", gqa)
    return calls


@pytest.mark.parametrize(
    ("family", "window"),
    [("qwen3", None), ("mistral", 9), ("mistral", 24), ("gemma3", 32), ("gpt_oss", 8)],
)
def test_generate_batch(family, window, device, gqa_calls):
    model = tiny(family, **{"sliding_window": window} if window else {}).to(device)
    fused, implementation = patched(model), model.config._attn_implementation
    results = fused.generate_batch(prompts(5, 70, 1, 16, 33, 20), **settings())
    assert_right(model, results.values(), 6)
    assert fused.config._attn_implementation == implementation
    assert gqa_calls
    if window is None:  # Only a window takes a copy, and only decodes have the manager's table.
        assert all("page_table" in call for call in gqa_calls)
        assert {"first_slots" in call for call in gqa_calls} == {False, True}


@pytest.mark.parametrize("family", ["llama", "qwen2", "gpt_oss"])
def test_batches_that_are_padded_as_for_a_graph(family, monkeypatch):
    from transformers.generation.continuous_batching.model_runner import ModelRunner

    monkeypatch.setattr(
        ModelRunner, "pad_inputs", property(lambda _: True, lambda *_: None), raising=False
    )
    model = tiny(family)
    options = settings(q_padding_interval_size=16, kv_padding_interval_size=64)
    results = patched(model).generate_batch(prompts(5, 70, 1, 33, 20), **options)
    assert_right(model, results.values(), 5)


@pytest.mark.heavy
def test_compiled_batches():
    model = tiny_llama(num_hidden_layers=1)
    compiler = CompileConfig(backend="eager", mode=None, dynamic=True)
    options = settings(varlen_compile_config=compiler, decode_compile_config=compiler)
    assert_right(model, patched(model).generate_batch(prompts(5, 20), **options).values(), 2)


def test_requests_share_a_prefix_in_a_manager_that_is_kept(device):
    model, [prefix, ending] = tiny_llama().to(device), prompts(2 * PAGE, 5)
    fused, results = patched(model), []
    for _ in range(2):
        if device == "cuda":
            torch.cuda._sleep(10**7)  # The manager's streams must not overtake this one.
        with fused.continuous_batching_context_manager(
            **settings(), persistent_manager=True
        ) as manager:
            for inputs in ([prefix], [prefix, prefix, prefix + ending]):
                manager.add_requests(inputs, max_new_tokens=NEW_TOKENS)
                results += [manager.get_result(timeout=60) for _ in inputs]
            processor = manager.batch_processor
    assert_right(model, results, 8)
    assert processor.cache.use_prefix_sharing
    assert fused.init_continuous_batching() is manager
    assert manager.continuous_batching_config.cuda_graph_booleans == (device == "cuda",) * 2
    assert processor.inputs_and_outputs.__dict__.get("attention_mask") is None
    onepass.unpatch(fused)
    assert "init_continuous_batching" not in vars(fused)
    assert not hasattr(fused, "_cached_continuous_batching_manager")


def test_a_model_whose_attention_gives_way_runs_transformers_code(gqa_calls):
    model = tiny_llama()
    fused = patched(model)
    fused.model.rotary_emb.register_forward_hook(lambda *_: None)
    results = fused.generate_batch(prompts(5, 60), **settings(use_cuda_graph=False))
    assert_right(model, results.values(), 2)
    assert not gqa_calls


def test_a_change_under_a_running_manager_fails_its_requests():
    model = patched(tiny_llama())
    with model.continuous_batching_context_manager(**settings()) as manager:
        model.model.rotary_emb.register_forward_hook(lambda *_: None)
        manager.add_requests(prompts(5), max_new_tokens=2)
        assert "start a new manager" in manager.get_result(timeout=60).error


@pytest.mark.cuda
def test_a_hook_that_a_graph_would_miss_is_called():
    model, calls = patched(tiny_llama().cuda()), []
    options = settings() | {"persistent_manager": True, "warmup": False}
    model.generate_batch(prompts(5), **options)
    model.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(None))
    model.generate_batch(prompts(5), **options)
    assert len(calls) >= NEW_TOKENS
    model.destroy_cached_continuous_batching_manager()


def test_a_copy_batches_by_itself_and_a_deleted_model_is_freed():
    model = patched(tiny_llama())
    twin, weight = copy.deepcopy(model), weakref.ref(model.lm_head)
    del model
    assert weight() is None
    assert twin.init_continuous_batching(**settings()).model.lm_head is twin.lm_head
