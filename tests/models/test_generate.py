"""``generate`` with graphs. The reference is the same model's eager calls, on a dynamic cache."""

import contextlib
import copy
import functools
import gc
import pickle
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from torch import nn
from torch.utils._pytree import tree_leaves

import onepass
from models import test_gemma3 as gemma
from models.families import FAMILIES, KINDS, VOCABULARY, tiny, tiny_llama
from models.harness import left_padding, patched, random_ids, row_errors
from models.quantized import write_family
from models.recorded_graph import CpuRecorder, count_graphs
from onepass.models.graphs import call, mirror, stage
from onepass.models.graphs.graph import Recorder, shared_recorder
from onepass.models.step import cache_keyword

STEPS = 8
SAMPLING = {"do_sample": True, "temperature": 1.5, "top_k": 20, "top_p": 0.95}


@pytest.fixture
def graphs(monkeypatch, device):
    """Count them, and make the thresholds small: a stage has 16 more slots than the last."""
    monkeypatch.setattr(stage, "_EAGER_STEPS", 1)
    monkeypatch.setattr(stage, "_STEPS_TO_REPAY", 1)
    monkeypatch.setattr(mirror, "_LEAST_SLOTS", 0)
    monkeypatch.setattr(mirror, "_LEAST_STRIDE", 16)
    return count_graphs(monkeypatch, device)


@pytest.fixture
def llama(device):
    return patched(tiny_llama().to(device))


class Follow(transformers.LogitsProcessor):
    """Choose the tokens by their position, so that rounding cannot make two runs part ways."""

    def __init__(self, before_step=None):
        self._before_step = before_step

    def __call__(self, ids, scores):
        if self._before_step:
            self._before_step(ids.shape[1])
        rows = torch.arange(len(ids), device=ids.device)
        chosen = (ids.shape[1] * 7 + rows * 31) % 50 + 1
        return scores.scatter(1, chosen[:, None], 1e4)


def generate(model, ids, steps=STEPS, before_step=None, **options):
    defaults = {"logits_processor": [Follow(before_step)], "attention_mask": torch.ones_like(ids)}
    outputs = {"return_dict_in_generate": True, "output_logits": True}
    return model.generate(ids, max_new_tokens=steps, **outputs, **defaults | options)


def cache_in(output):
    return output.get("cache", output.get("past_key_values"))


def tensors_in(cache):
    leaves = tree_leaves([vars(layer) for layer in cache.layers])
    return [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]


def logits_of(output):
    return torch.stack(output.logits, dim=1)


def assert_close(output, expected):
    """Attention may add in another order. A wrong token or position would be off by 10% or more."""
    assert torch.equal(output.sequences, expected.sequences)
    assert row_errors(logits_of(output), logits_of(expected)).max() < 0.03


def assert_as_eager(model, ids, **options):
    output = generate(model, ids, **options)
    assert_close(output, generate(model, ids, disable_compile=True, **options))
    return output


def choosing_all(family, device):
    """Return a model whose indexer takes every key, since rounding would flip close choices."""
    has_indexer = hasattr(tiny(family).config.get_text_config(), "index_topk")
    return patched(tiny(family, **{"index_topk": 64} if has_indexer else {}).to(device))


@pytest.mark.parametrize(
    ("family", "device"),
    [
        *((family, "cpu") for family in KINDS),
        *(pytest.param(family, "cuda", marks=pytest.mark.cuda) for family in FAMILIES),
    ],
)
def test_each_family_replays_and_its_cache_serves_a_second_turn(family, device, graphs):
    model, ids = choosing_all(family, device), random_ids(2, 13, device)
    mask = left_padding(ids, [0, 7])

    def converse(**options):
        first = generate(model, ids, attention_mask=mask, **options)
        turn = torch.cat([first.sequences, ids[:, :2]], dim=1)
        options |= {"attention_mask": left_padding(turn, [0, 7])}
        return first, generate(model, turn, 4, **{cache_keyword(model): cache_in(first)}, **options)

    eager = converse(disable_compile=True)
    assert not graphs
    for output, expected in zip(converse(), eager, strict=True):
        assert_close(output, expected)
        assert type(cache_in(output)) is type(cache_in(expected))
        for layers in zip(cache_in(output).layers, cache_in(expected).layers, strict=True):
            assert len(set(map(type, layers))) == 1
    # The first turn outgrows a stage, and the second takes up the next one again.
    assert graphs == {"capture": 2, "replay": 8}


@pytest.mark.parametrize("family", ["mistral", "qwen3_5", "deepseek_v4"])
def test_a_later_call_neither_sees_nor_overwrites_an_earlier_one(family, device, graphs):
    model = patched(tiny(family).to(device))
    ids, others = random_ids(2, 3, device), random_ids(2, 11, device)
    first = generate(model, ids, 4, attention_mask=left_padding(ids, [1, 0]))
    kept = copy.deepcopy(tensors_in(cache_in(first)))
    generate(model, others, 4, attention_mask=left_padding(others, [0, 4]))
    assert all(map(torch.equal, tensors_in(cache_in(first)), kept))
    # Its first step was eager, and is now a replay.
    again = generate(model, ids, 4, attention_mask=left_padding(ids, [1, 0]))
    assert torch.equal(logits_of(again), logits_of(first))
    assert graphs == {"capture": 1, "replay": 8}


@pytest.mark.parametrize("family", KINDS)
def test_a_mask_with_gaps(family, device, graphs):
    ids = random_ids(2, 6, device)
    mask = torch.tensor([[1, 1, 0, 0, 1, 1], [0, 1, 1, 1, 1, 1]], device=device)
    assert_as_eager(choosing_all(family, device), ids, steps=4, attention_mask=mask)
    assert graphs["replay"] == (0 if family == "mistral" else 2)


@pytest.mark.parametrize("family", ["qwen3", "glm5_next", "deepseek_v4"])
def test_a_quantized_checkpoint(family, device, graphs, tmp_path):
    model = write_family(tmp_path, family).load(device)
    onepass.patch(model)
    assert_as_eager(model, random_ids(1, 4, device), steps=4)
    assert graphs == {"capture": 1, "replay": 2}


@pytest.mark.usefixtures("fresh_compiler")
def test_transformers_still_compiles_the_step_of_a_static_cache():
    model, ids = patched(tiny_llama(num_hidden_layers=1)), random_ids(1, 4)
    config = transformers.CompileConfig(fullgraph=True, backend="eager", mode=None)
    config._compile_all_devices = True
    output = generate(model, ids, 3, cache_implementation="static", compile_config=config)
    assert_close(output, generate(model, ids, 3))
    assert "_compiled_call" in vars(model)


class Collect(transformers.generation.BaseStreamer):
    def __init__(self):
        self.tokens = []

    def put(self, value):
        self.tokens.append(value.flatten())

    def end(self):
        self.tokens = torch.cat(self.tokens)


def test_sampling_draws_the_same_numbers_and_stops_and_streams_as_before(llama, device, graphs):
    ids = random_ids(1, 4, device)

    def sample(**options):
        torch.manual_seed(0)
        streamer, stop = Collect(), lambda ids, _: ids.new_full((1,), ids.shape[1] == 12).bool()
        # With equal scores, the tokens show nothing but the random stream.
        options |= {"logits_processor": [lambda _, scores: scores * 0], "output_scores": True}
        output = generate(llama, ids, 10**6, streamer=streamer, stopping_criteria=[stop], **options)
        assert torch.equal(streamer.tokens, output.sequences[0].cpu())
        assert len(output.scores) == 8
        assert cache_in(output).get_seq_length() == 11
        return output, torch.rand(4, device=device)

    (output, after), (expected, expected_after) = (
        sample(do_sample=True, disable_compile=is_off) for is_off in (False, True)
    )
    assert_close(output, expected)
    assert torch.equal(after, expected_after)
    assert graphs == {"capture": 1, "replay": 6}


def test_a_callers_cache_is_complete_at_each_step_and_after_an_error(llama, device, graphs):
    ids, cache = random_ids(1, 4, device), transformers.DynamicCache()
    own = {cache_keyword(llama): cache}

    def watch(length):
        assert cache.get_seq_length() == length
        if length == 9:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        generate(llama, ids, before_step=watch, **own)
    assert graphs["replay"] == 4
    with ThreadPoolExecutor() as pool:
        pool.submit(generate, llama, random_ids(1, 9, device), 3).result()
    expected = generate(llama, ids, disable_compile=True)
    rest = generate(llama, expected.sequences[:, :10], 2, **own)
    assert row_errors(logits_of(rest), logits_of(expected)[:, 6:]).max() < 0.03


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_prompts_cache_may_come_from_any_mode(mode, device, graphs):
    model, ids = patched(tiny("qwen3_5").to(device)).requires_grad_(), random_ids(1, 9, device)

    def run(**options):
        with mode():
            cache = cache_in(model(ids[:, :6], use_cache=True))
        cache = cache if mode is torch.enable_grad else copy.deepcopy(cache)
        return generate(model, ids, 4, **{cache_keyword(model): cache}, **options)

    assert_close(run(), run(disable_compile=True))
    assert graphs == {"capture": 1, "replay": 2}


def test_a_cache_may_be_changed_between_steps(llama, device, graphs):
    def run(**options):
        cache = transformers.DynamicCache()

        def swap_rows(length):
            if length == 8:
                cache.reorder_cache(torch.tensor([1, 0]))

        return generate(llama, ids, 8, swap_rows, **{cache_keyword(llama): cache}, **options)

    ids = random_ids(2, 4, device)
    assert_close(run(), run(disable_compile=True))
    assert graphs == {"capture": 1, "replay": 6}


def _negate(_module, _args, output):
    return -output


_CHANGES = {
    "hook": lambda model: model.model.layers[0].mlp.register_forward_hook(_negate),
    "flag": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 1.0),
    "weight": lambda model: setattr(model.lm_head, "weight", nn.Parameter(-model.lm_head.weight)),
    "values": lambda model: model.lm_head.weight.neg_(),
    "unpatch": onepass.unpatch,  # It moves the merged weights, and frees their memory.
}


@pytest.mark.parametrize(
    ("family", "change", "length"),
    [*(("llama", x, length) for x in _CHANGES for length in (4, 6)), ("qwen3_5", "hook", 6)],
)
def test_a_change_counts_from_the_next_step(family, change, length, device, graphs):
    def before_step(model):
        return lambda now: now == length and _CHANGES[change](model)

    model, ids = patched(tiny(family).to(device)), random_ids(1, 4, device)
    eager = copy.deepcopy(model)
    generate(model, ids, 3)
    assert graphs["replay"]
    expected = generate(eager, ids, 5, before_step(eager), disable_compile=True)
    assert_close(generate(model, ids, 5, before_step(model)), expected)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = [0]

    def forward(self, x):
        self.calls[0] += 1
        return x * (-1) ** self.calls[0]


def _with_rope(device, kind, **more):
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 4.0, **more}
    model = patched(tiny_llama(rope_parameters=rope).to(device))
    rotary = model.model.rotary_emb
    rotary.max_seq_len_cached = rotary.original_max_seq_len = 6
    model.config.max_position_embeddings = 6
    return model


def _changed(device, change):
    model = patched(tiny_llama().to(device))
    change(model)
    return model


_LONGROPE = {"short_factor": [1.0] * 32, "long_factor": [4.0] * 32}
_LONGROPE |= {"original_max_position_embeddings": 6}
_UNSAFE = {
    "dynamic": lambda device: _with_rope(device, "dynamic"),
    "longrope": lambda device: _with_rope(device, "longrope", **_LONGROPE),
    "hook": lambda device: _changed(device, _CHANGES["hook"]),
    "module": lambda device: _changed(device, lambda x: setattr(x.model, "norm", Counting())),
}


@pytest.mark.parametrize("kind", _UNSAFE)
def test_an_unsafe_model_runs_eagerly(kind, device, graphs):
    assert_as_eager(_UNSAFE[kind](device), random_ids(1, 4, device))
    assert not graphs


@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"output_hidden_states": True}, {"use_cache": False}], ids=str
)
def test_an_unsafe_call_runs_eagerly(options, llama, device, graphs):
    generate(llama, random_ids(1, 4, device), 4, **options)
    assert not graphs


def test_a_custom_loop_may_keep_its_logits(llama, device, graphs):
    def loop(model, input_ids, generation_config, **inputs):
        inputs = {name: x for name, x in inputs.items() if not isinstance(x, list)}
        outputs = [
            model._prefill(input_ids, generation_config=generation_config, model_kwargs=inputs)
        ]
        for token in input_ids.split(1, dim=1):
            inputs = model._update_model_kwargs_for_generation(outputs[-1], inputs)
            step = model.prepare_inputs_for_generation(token, next_sequence_length=1, **inputs)
            outputs.append(model.__call__(**step, return_dict=True))
        return torch.cat([output.logits for output in outputs], dim=1)

    ids = random_ids(1, 4, device)
    logits, expected = (
        llama.generate(ids, max_new_tokens=5, custom_generate=loop, disable_compile=is_off)
        for is_off in (False, True)
    )
    assert torch.equal(logits, expected)
    assert not graphs


def test_a_replaced_method_may_change_the_mask_between_steps(llama, device, graphs):
    stock = llama._update_model_kwargs_for_generation

    @functools.wraps(stock)
    def hide_old_tokens(*args, **kwargs):
        inputs = stock(*args, **kwargs)
        inputs["attention_mask"][:, :-3] = 0
        return inputs

    llama._update_model_kwargs_for_generation = hide_old_tokens
    ids = random_ids(2, 4, device)
    assert_as_eager(llama, ids, attention_mask=left_padding(ids, [0, 1]))
    assert not graphs


def test_a_processor_may_call_the_model(llama, device, graphs):
    assert_as_eager(llama, random_ids(1, 4, device), steps=4, guidance_scale=2.0)
    assert graphs == {"capture": 1, "replay": 2}


def test_autocast_runs_eagerly(llama, device, graphs):
    with torch.autocast(device, torch.bfloat16):
        generate(llama, random_ids(1, 4, device), 4)
    assert not graphs


def waiting_model(device):
    """Return a model whose experts are stock's loop, which asks the device for those in use."""
    model = tiny("qwen3_next", moe_intermediate_size=20).to(device)
    model.set_experts_implementation("eager")
    return patched(model)


def test_a_failed_capture_harms_nothing(llama, device, graphs):
    ids = random_ids(1, 4, device)
    assert_as_eager(waiting_model(device), ids, steps=5)
    assert graphs == {"capture": 1}
    assert_as_eager(llama, ids)
    llama.generate(ids, max_new_tokens=4, **SAMPLING)
    assert graphs["replay"]


@pytest.mark.parametrize("name", ["beginAllocateCurrentThreadToPool", "releasePool"])
def test_a_missing_private_function_only_costs_the_graphs(name, llama, device, graphs, monkeypatch):
    recorder = Recorder(types.SimpleNamespace(device=torch.device("cuda", 0)))
    monkeypatch.setattr(stage, "shared_recorder", lambda _: recorder)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.delattr(torch._C, f"_cuda_{name}", raising=False)
    assert_as_eager(llama, random_ids(1, 4, device), steps=4)
    assert not graphs["replay"]


def test_the_graph_decoder_captures_anew_on_another_stream(llama, device, graphs, monkeypatch):
    ids = random_ids(1, 4, device)
    expected = generate(llama, ids, 5, disable_compile=True)
    tokens, decoder = expected.sequences[:, 4:8].T, onepass.GraphDecoder(llama, 8)
    decoder.prefill(ids)
    logits = [*map(decoder.step, tokens[:2])]
    other = CpuRecorder() if device == "cpu" else Recorder(torch.cuda.Stream())
    monkeypatch.setattr("onepass.models.graphs.decoder.shared_recorder", lambda _: other)
    logits += map(decoder.step, tokens[2:])
    assert row_errors(torch.stack(logits, dim=1), logits_of(expected)[:, 1:]).max() < 0.03
    assert graphs == {"capture": 2, "replay": 3}


@pytest.mark.parametrize("kind", ["dynamic", "longrope", "waits"])
def test_the_graph_decoder_runs_an_unsafe_model_eagerly(kind, device, graphs):
    model = waiting_model(device) if kind == "waits" else _UNSAFE[kind](device)
    ids = random_ids(1, 4, device)
    expected = generate(model, ids, 5, disable_compile=True)
    decoder = onepass.GraphDecoder(model, 8)
    decoder.prefill(ids)
    with pytest.warns(UserWarning, match="steps run eagerly"):
        logits = torch.stack([*map(decoder.step, expected.sequences[:, 4:8].T)], dim=1)
    assert row_errors(logits, logits_of(expected)[:, 1:]).max() < 0.03
    assert not graphs["replay"]


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["qwen3", "glm5_next", "deepseek_v4"])
def test_dependent_launch_gets_its_own_graph_with_the_same_bits(family, monkeypatch):
    graphs, was_on = count_graphs(monkeypatch, "cuda"), onepass.dependent_launch()
    model, ids, logits = patched(tiny(family).cuda()), random_ids(1, 4, "cuda"), []
    monkeypatch.setattr(stage, "_EAGER_STEPS", 1)
    try:
        for is_on in (False, True):
            onepass.set_dependent_launch(is_on)
            logits.append(logits_of(generate(model, ids)))
    finally:
        onepass.set_dependent_launch(was_on)
    assert torch.equal(*logits)
    assert graphs == {"capture": 2, "replay": 12}


def test_inference_mode_comes_and_goes(llama, device, graphs):
    ids = random_ids(1, 4, device)
    for is_on in (True, False, True):
        with torch.inference_mode(is_on):
            assert_as_eager(llama, ids, steps=4)
    assert graphs == {"capture": 2, "replay": 7}


def test_concurrent_calls_have_stages_of_their_own(llama, device, graphs):
    prompts, barrier = random_ids(2, 4, device).split(1), threading.Barrier(2, timeout=60)

    def run(ids):
        return generate(llama, ids, before_step=lambda _: barrier.wait(), **SAMPLING)

    for _ in range(2):
        with ThreadPoolExecutor() as pool:
            outputs = list(pool.map(run, prompts))
        for ids, output in zip(prompts, outputs, strict=True):
            assert_close(output, generate(llama, ids, disable_compile=True))
    assert graphs == {"capture": 2, "replay": 26}


@pytest.mark.cuda
def test_another_thread_may_sample_during_a_capture():
    total = torch.zeros(4, device="cuda")

    def work():
        total.add_(1)
        with ThreadPoolExecutor() as pool:
            assert pool.submit(lambda: torch.rand(1, device="cuda").item()).result() < 1

    graph = shared_recorder(total.device).capture(work)
    graph.replay()
    graph.replay()
    assert total.tolist() == [2] * 4


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_graphs_of_its_own(clone, llama, device, graphs):
    ids = random_ids(1, 4, device)
    expected = generate(llama, ids, 4)
    other = clone(llama)
    llama.lm_head.weight.zero_()
    assert torch.equal(logits_of(generate(other, ids, 4)), logits_of(expected))
    assert graphs["capture"] == 2


def test_a_short_call_does_not_capture(llama, device, monkeypatch):
    graphs, ids = count_graphs(monkeypatch, device), random_ids(1, 2, device)
    generate(llama, ids, 20)
    generate(llama, ids, 4)
    assert not graphs
    generate(llama, ids, 5)
    generate(llama, ids, 4)
    assert graphs == {"capture": 1, "replay": 4}


@pytest.mark.usefixtures("graphs")
def test_the_kept_memory_is_bounded(llama, device, monkeypatch):
    token_bytes = 2 * 2 * 2 * 64 * 2
    monkeypatch.setattr(call, "_LEAST_KEPT_BYTES", 60 * token_bytes)
    for tokens, kept in ((4, [16]), (20, [16, 32]), (36, [48]), (70, [48])):
        assert_as_eager(llama, random_ids(1, tokens, device), steps=3)
        idle = llama._prefill.__self__.store.stages(llama)._idle
        assert [x.mirror.nbytes // token_bytes for x, _ in idle] == kept


@pytest.mark.usefixtures("graphs")
@pytest.mark.parametrize("is_deleted", [False, True])
def test_unpatching_or_deleting_a_model_frees_its_graphs_at_once(is_deleted, device):
    model = patched(tiny_llama().to(device))
    generate(model, random_ids(1, 4, device), 4)
    ((kept, _),) = model._prefill.__self__.store.stages(model)._idle
    references = [weakref.ref(kept), weakref.ref(kept._graph[0])]
    del kept
    gc.disable()
    try:
        if is_deleted:
            references.append(weakref.ref(model.lm_head.weight))
            del model
        else:
            onepass.unpatch(model)
            assert not {"__call__", "_prefill"} & set(vars(model))
        assert not any(reference() is not None for reference in references)
    finally:
        gc.enable()


@pytest.mark.usefixtures("graphs")
def test_only_a_real_move_frees_the_graphs(llama, device):
    generate(llama, random_ids(1, 4, device), 4)
    kept = weakref.ref(llama._prefill.__self__.store.stages(llama)._idle[0][0])
    assert llama.to(device) is llama
    assert kept() is not None
    llama.half()
    assert kept() is None


def test_the_kept_stages_hold_no_replaced_weight(llama, device, monkeypatch):
    """The call is too short to capture, since the CPU's stand-in for a graph does hold them."""
    count_graphs(monkeypatch, device)
    generate(llama, random_ids(1, 4, device), 5)
    assert llama._prefill.__self__.store.stages(llama)._idle
    weights = list(map(weakref.ref, llama.parameters()))
    llama.load_state_dict(copy.deepcopy(llama.state_dict()), assign=True)
    assert all(weight() is None for weight in weights)


def test_a_pipeline(llama, device, graphs):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({str(n): n for n in range(VOCABULARY)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0")
    pipeline = transformers.pipeline("text-generation", llama, tokenizer=tokenizer, device=device)
    for _ in range(2):
        (result,) = pipeline("5 6 7", max_new_tokens=4, logits_processor=[Follow()])
        assert result["generated_text"].endswith("22 29 36 43")
    assert graphs == {"capture": 1, "replay": 5}


def test_an_image_in_gemmas_prompt(device, graphs):
    prompt = gemma._prompt(has_image=True, device=device)
    model = patched(gemma._multimodal().to(device))
    assert_as_eager(model, prompt.pop("input_ids"), steps=4, **prompt)
    assert graphs == {"capture": 1, "replay": 2}


def test_a_multimodal_prompt_shifts_the_positions(device, graphs):
    vision = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
    vision |= {"out_hidden_size": 128, "patch_size": 2, "temporal_patch_size": 1}
    text = tiny("qwen3_5")
    config = transformers.Qwen3_5Config(
        text_config=text.config.to_dict(), vision_config=vision, image_token_id=VOCABULARY - 1
    )
    model = transformers.Qwen3_5ForConditionalGeneration(config).eval()
    model.model.language_model.load_state_dict(text.model.state_dict())
    model = patched(model.to(device))
    for rows in (4, 8):
        ids = torch.tensor([[5, *[VOCABULARY - 1] * rows, 6]], device=device)
        image = {
            "pixel_values": torch.randn(rows * 4, 12, device=device),
            "image_grid_thw": torch.tensor([[1, rows, 4]], device=device),
            "mm_token_type_ids": (ids == VOCABULARY - 1).int(),
        }
        assert_as_eager(model, ids, steps=4, **image)
        assert model.model.rope_deltas.item() < 0
    assert graphs == {"capture": 1, "replay": 5}
