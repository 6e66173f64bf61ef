"""Quantised checkpoints, from their files to generated text."""

import copy
import functools
from collections import Counter

import pytest
import torch
from accelerate import dispatch_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, Glm4MoeConfig, StaticCache
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear

import onepass
from models.families import VOCABULARY, randomize
from models.harness import (
    OpCalls,
    assert_as_accurate,
    narrowed,
    random_ids,
    row_errors,
    run_steps,
    same_keys,
)
from models.quantized import (
    E8M0,
    no_hub_kernels,  # noqa: F401
    round_activations,
    write_checkpoint,
    write_family,
)

FAMILIES = ["qwen3", "glm5_next", "deepseek_v32", "deepseek_v4"]
PROMPT, NEW = 36, 4  # Two rows of the prompt are more tokens than the kernels for few take.
STEPS = [PROMPT, *[1] * (NEW - 1)]
OPS = {
    "qwen3": {"gqa", "fp8_ffn"},
    "glm5_next": {"sparse_attention", "select_keys", "delta_step", "fp8_ffn", "moe"},
    "deepseek_v32": {"sparse_attention", "select_keys", "fp8_ffn", "moe"},
    "deepseek_v4": {"sparse_attention", "select_keys", "fp8_ffn", "moe"},
}
# The calls of `linear` in a prompt. Q, K and V share one, and a KDA layer's six projections two.
# One more dequantises each kv_b_proj.
LINEARS = {"qwen3": 4, "glm5_next": 13, "deepseek_v32": 8, "deepseek_v4": 12}

each_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def write(family):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return write_family(tmp_path_factory.mktemp(family), family)

    return write


def _patched(saved, device="cpu"):
    model = saved.load(device)
    onepass.patch(model)
    return model


def _assert_agrees(model, exact, ids):
    """The yardstick is stock in bfloat16, with the inputs of FP8 layers rounded as stock's are."""
    yardstick = narrowed(exact)
    for name, module in model.named_modules():
        if isinstance(module, FP8Linear):
            layer = yardstick.get_submodule(name)
            layer.register_forward_pre_hook(lambda _, args: round_activations(*args))
    with OpCalls() as calls:
        actual = run_steps(model, ids, STEPS)
    references = []
    for variant in (yardstick, exact):
        with same_keys(variant, calls.selections):
            references.append(run_steps(variant, ids, STEPS))
    assert_as_accurate(actual, *references)
    return actual, calls


@each_family
def test_it_generates_and_agrees_with_its_dequantized_form(family, checkpoint, device):
    saved = checkpoint(family)
    model = saved.load(device)
    report = onepass.patch(model)
    assert set(report.skipped) <= {"model.visual"}
    quantized = {n for n, x in model.named_modules() if isinstance(x, FP8Linear | FP8Experts)}
    assert quantized <= set(report.replaced)
    assert "fp8_ffn" in report.replaced.values()

    prompt = random_ids(2, PROMPT, device)
    options = {"max_new_tokens": NEW, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
    logits, calls = _assert_agrees(model, saved.exact(device), output.sequences[:, :-1])
    assert row_errors(torch.stack(output.logits, 1), logits[:, -NEW:].float()).mean() < 0.02
    assert OPS[family] <= set(calls.counts)


@each_family
def test_projections_of_one_input_share_a_launch(family, checkpoint, device):
    model = _patched(checkpoint(family), device)
    with OpCalls() as calls:
        model(random_ids(1, 12, device))
    assert calls.linears == LINEARS[family]


@each_family
def test_the_graph_decoder_gives_the_bits_of_eager_steps(family, checkpoint, device):
    model, ids = _patched(checkpoint(family), device), random_ids(2, 14, device)

    def decode(**options):
        decoder = onepass.GraphDecoder(model, 14, **options)
        return torch.stack([decoder.prefill(ids[:, :10]), *map(decoder.step, ids[:, 10:].T)], 1)

    eager = decode(capture=False)
    expected = run_steps(model, ids, [10, 1, 1, 1, 1])[:, 9:]
    assert row_errors(eager, expected.float()).mean() < 0.02
    if device == "cuda":
        assert torch.equal(decode(), eager)


@pytest.mark.usefixtures("fresh_compiler")
def test_a_step_compiles_as_one_graph(checkpoint):
    model, ids = _patched(checkpoint("glm5_next")), random_ids(1, 9)
    cache = StaticCache(model.config, 16)
    model(ids[:, :8], past_key_values=cache)
    expected = model(ids[:, 8:], past_key_values=copy.deepcopy(cache)).logits
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    assert torch.equal(compiled(ids[:, 8:], past_key_values=cache).logits, expected)


@each_family
def test_save_pretrained_writes_the_same(family, checkpoint, device, tmp_path):
    model = checkpoint(family).load(device)
    classes = [type(module) for module in model.modules()]
    model.save_pretrained(tmp_path / "stock")
    onepass.patch(model)
    model.save_pretrained(tmp_path / "patched")
    for name in ("model.safetensors", "config.json"):
        stock, patched = (tmp_path / form / name for form in ("stock", "patched"))
        assert stock.read_bytes() == patched.read_bytes()
    types = Counter(x.dtype for x in load_file(tmp_path / "patched/model.safetensors").values())
    assert types[torch.float8_e4m3fn]
    assert bool(types[E8M0]) == bool(types[torch.int8]) == (family == "deepseek_v4")
    onepass.unpatch(model)
    assert [type(module) for module in model.modules()] == classes


# transformers cannot dequantise DeepSeek V3.2's kv_a_proj_with_mqa, whose last block is partial.
@pytest.mark.parametrize("family", ["qwen3", "glm5_next", "deepseek_v4"])
def test_without_a_gpu_it_loads_dequantized_and_is_patched(family, checkpoint, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    saved, ids = checkpoint(family), random_ids(1, sum(STEPS))
    model = saved.kind.from_pretrained(saved.folder, dtype=torch.bfloat16)
    onepass.patch(model)
    counts = _assert_agrees(model, saved.exact(), ids)[1].counts
    assert OPS[family] - set(counts) == {"fp8_ffn"}


@pytest.mark.parametrize("part", ["weight", "weight_scale_inv"])
def test_a_change_in_place_to_kv_b_proj_reaches_a_captured_step(part, checkpoint, device):
    model, ids = _patched(checkpoint("glm5_next"), device), random_ids(1, 7, device)
    decoder = onepass.GraphDecoder(model, 8)

    def decode(decoder):
        return torch.stack([decoder.prefill(ids[:, :4]), *map(decoder.step, ids[:, 4:].T)])

    before = decode(decoder)
    for name, weight in model.named_parameters():
        if name.endswith(f"kv_b_proj.{part}"):
            weight.data.copy_(-weight.float())
    after = decode(decoder)
    assert row_errors(after, before.float()).min() > 0.2
    assert torch.equal(after, decode(onepass.GraphDecoder(copy.deepcopy(model), 8, capture=False)))


def test_a_hook_on_kv_b_proj_costs_the_sparse_attention_but_needs_no_hub_kernel(checkpoint):
    model, seen = _patched(checkpoint("glm5_next")), []
    attention = model.model.language_model.layers[1].self_attn
    attention.kv_b_proj.register_forward_hook(lambda *_: seen.append(True))
    with pytest.warns(UserWarning, match="kv_b_proj has a hook"):
        model(random_ids(1, 6), use_cache=False)
    assert seen


def _with_accelerates_hooks(model):
    dispatch_model(model, {"": "cpu"}, force_hooks=True)


def _with_local_tensors(model):
    """A parallel style gives a module such tensors for the length of a call."""
    for module in model.modules():
        if isinstance(module, FP8Linear | FP8Experts):
            for name, weight in module.named_parameters(recurse=False):
                module._parameters[name] = weight.data


@pytest.mark.parametrize("spread", [_with_accelerates_hooks, _with_local_tensors])
def test_a_spread_model_keeps_its_ops(spread, checkpoint):
    saved, ids = checkpoint("glm5_next"), random_ids(1, 6)
    model = saved.load()
    spread(model)
    assert set(onepass.patch(model).skipped) == {"model.visual"}
    assert torch.equal(model(ids).logits, _patched(saved)(ids).logits)


def test_a_family_without_an_adapter(device, tmp_path):
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    experts = {"n_routed_experts": 2, "num_experts_per_tok": 2, "attention_bias": True}
    config = Glm4MoeConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes | heads | experts)
    saved = write_checkpoint(tmp_path, randomize(AutoModelForCausalLM.from_config(config)), E8M0)
    model = saved.load(device)
    report = onepass.patch(model)
    assert "no adapter" in report.skipped[""]
    assert report.replaced["model.layers.0.self_attn.q_proj"] == "linear"
    assert report.replaced["model.layers.1.mlp.experts"] == "moe"
    _assert_agrees(model, saved.exact(device), random_ids(2, sum(STEPS), device))
