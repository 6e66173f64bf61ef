"""Routed experts: what runs on ``moe``, and what stays transformers' code."""

import pytest
import torch
from torch import nn
from transformers import FineGrainedFP8Config
from transformers.integrations import finegrained_fp8, moe

import onepass
from models.families import tiny
from models.harness import OpCalls, assert_as_accurate, narrowed, patched, random_ids, row_errors
from onepass.models import register_experts

FAMILIES = ["glm5_next", "deepseek_v4", "qwen3_5_moe", "qwen3_next", "kimi_linear"]
EXPERTS, ROUTES, TOKENS = 6, 3, 37
_COUNT_NAMES = dict.fromkeys(("glm5_next", "deepseek_v4"), "n_routed_experts")
_COUNT_NAMES["kimi_linear"] = "num_local_experts"

each_family = pytest.mark.parametrize("family", FAMILIES)


def _build(family, **config):
    """Return a model whose tokens take only some experts, and the name of its first experts."""
    sizes = {_COUNT_NAMES.get(family, "num_experts"): EXPERTS, "num_experts_per_tok": ROUTES}
    model = tiny(family, **sizes | config)
    return model, next(name for name, _ in model.named_modules() if name.endswith(".experts"))


def _inputs(device="cpu", dtype=torch.bfloat16, hidden=128):
    weights, ids = torch.rand(TOKENS, EXPERTS).topk(ROUTES)
    return torch.randn(TOKENS, hidden).to(device, dtype), ids.to(device), weights.to(device)


def _check(model, name, x, ids, weights):
    """Judge a float32 model's patched experts by its stock ones, and return the former's result."""
    fused, stock = (make(model, x.dtype).get_submodule(name) for make in (patched, narrowed))
    with OpCalls() as calls:
        actual = fused(x, ids, weights)
    assert calls.counts == {"moe": 1}
    exact = model.get_submodule(name)(x.float(), ids, weights.float())
    assert_as_accurate(actual, stock(x, ids, weights), exact)
    return actual


@each_family
def test_they_agree_with_stock(family, device, dtype):
    model, name = _build(family, experts_implementation="eager")
    _check(model.to(device), name, *_inputs(device, dtype))


@pytest.mark.parametrize(
    ("family", "attribute"), [("glm5_next", "swiglu_limit"), ("deepseek_v4", "limit")]
)
def test_the_clamp(family, attribute, device):
    (model, name), (x, *routes) = _build(family), _inputs(device)
    clamped = _check(model.to(device), name, 4 * x, *routes)
    setattr(model.get_submodule(name), attribute, 100.0)
    assert row_errors(_check(model, name, 4 * x, *routes), clamped.float()).min() > 1


def test_an_id_equal_to_the_count_is_an_absent_route(device):
    (model, name), (x, ids, weights) = _build("qwen3_next"), _inputs(device)
    model.set_experts_implementation("batched_mm")
    model.get_submodule(name)._is_expert_parallel = True  # transformers 5.27 expects none without.
    ids[::2, 1], weights[::2, 1] = EXPERTS, 0
    _check(model.to(device), name, x, ids, weights)
    assert not patched(model).get_submodule(name)(x, torch.full_like(ids, EXPERTS), weights).any()


def test_inputs_in_any_layout_and_weights_of_another_type(device):
    (model, name), (x, ids, weights) = _build("qwen3_next"), _inputs(device)
    _check(model.to(device), name, *(each.T.contiguous().T for each in (x, ids, weights.half())))


def test_stacks_at_odd_addresses_are_moved():
    (model, name), inputs = _build("qwen3_next"), _inputs()
    expected, model = patched(model).get_submodule(name)(*inputs), narrowed(model)
    for weight in model.get_submodule(name).parameters():
        weight.data = weight.new_empty(weight.numel() + 1)[1:].view_as(weight).copy_(weight)
    onepass.patch(model)
    assert torch.equal(model.get_submodule(name)(*inputs), expected)


@each_family
def test_report_and_unpatch(family):
    (model, name), inputs = _build(family), _inputs()
    model = narrowed(model)
    experts = model.get_submodule(name)
    expected, report = experts(*inputs), onepass.patch(model)
    assert report.replaced[name] == "moe"
    assert report.replaced[name.replace("experts", "gate")] == "route"
    onepass.unpatch(model)
    with OpCalls() as calls:
        assert torch.equal(experts(*inputs), expected)
    assert not calls.counts


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"moe_intermediate_size": 96}, "its width is 96, not a multiple of 64"),
        ({"hidden_size": 160}, "its hidden size is 160, not a multiple of 64"),
        ({"num_experts": 33, "num_experts_per_tok": 33}, "a token takes 33 experts, above 32"),
        ({"hidden_act": "gelu"}, "its act_fn (GELUActivation) is not a plain SiLU"),
    ],
)
def test_other_sizes_and_activations_stay_stock(config, reason):
    model, name = _build("qwen3_next", **config)
    model = narrowed(model)
    assert onepass.patch(model).skipped[name] == reason
    with OpCalls() as calls:
        model(random_ids(1, 8))
    assert "moe" not in calls.counts


def _transpose(experts, _monkeypatch):
    experts.is_transposed = True
    for weight in experts.parameters():
        weight.data = weight.mT.contiguous()


def _add_biases(experts, _monkeypatch):
    experts.has_bias = True
    for name, weight in list(experts.named_parameters()):
        setattr(experts, f"{name}_bias", nn.Parameter(weight[..., 0].clone()))


def _replace_the_gate(experts, _monkeypatch):
    experts._apply_gate = lambda gate_up: gate_up[:, ::2].tanh()


def _store_by_column(experts, _monkeypatch):
    experts.down_proj.data = experts.down_proj.mT.contiguous().mT


def _register(name):
    def change(experts, monkeypatch):
        monkeypatch.setitem(moe.ExpertsInterface._global_mapping, name, lambda _, x, *_routes: -x)
        experts.config._experts_implementation = name

    return change


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_transpose, "is_transposed is True"),
        (_add_biases, "has_bias is True"),
        (_replace_the_gate, "replaced its _apply_gate"),
        (_store_by_column, "down_proj is not a plain parameter"),
        (lambda experts, _: experts.float(), "gate_up_proj is torch.float32"),
        (_register("own"), "experts_implementation is 'own'"),
        (_register("grouped_mm"), "replaced transformers' grouped_mm experts"),
    ],
)
def test_changed_experts_run_the_stock_code(change, reason, monkeypatch):
    (model, name), inputs = _build("qwen3_next"), _inputs()
    fused, stock = patched(model), narrowed(model)
    for variant in (fused, stock):
        change(variant.get_submodule(name), monkeypatch)
    expected = stock.get_submodule(name)(*inputs)
    assert torch.equal(fused.get_submodule(name)(*inputs), expected)
    assert reason in onepass.patch(fused).skipped[name]


@each_family
def test_the_self_check_notices_another_gate(family, monkeypatch):
    model, name = _build(family)
    owner = type(model.get_submodule(name))
    gate = owner._apply_gate
    monkeypatch.setattr(owner, "_apply_gate", lambda self, gate_up: 1.03 * gate(self, gate_up))
    assert "self-check found moe" in onepass.patch(narrowed(model)).skipped[name]


def _quantized(family, *, mxfp4=False, **settings):
    """Return a model with random quantised experts, their name, and a float32 twin of it."""
    twin, name = _build(family)
    model = narrowed(twin)
    experts = model.get_submodule(name)
    config = FineGrainedFP8Config(**{"scale_fmt": "ue8m0" if mxfp4 else "float"} | settings)
    # transformers 5.17 reads the first, and 5.27 the second.
    experts.config.expert_dtype = config.expert_dtype = "fp4" if mxfp4 else "fp8"
    # The projections stay as they are, since their FP8 kernels would come from the hub.
    holder = nn.ModuleDict({"mlp": nn.ModuleDict({"experts": experts})})
    holder.config = model.config
    finegrained_fp8.replace_with_fp8_linear(holder, [], config)
    experts = holder.mlp.experts.to_empty(device="cpu").eval()
    model.set_submodule(name, experts)
    for part in ("gate_up_proj", "down_proj"):
        codes, scales = getattr(experts, part), getattr(experts, f"{part}_scale_inv")
        codes.copy_(
            torch.randint(-128, 128, codes.shape) if mxfp4 else 3 * torch.randn(codes.shape)
        )
        scales.copy_(torch.randint(-6, -3, scales.shape).exp2())
        weight = finegrained_fp8.Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        getattr(twin.get_submodule(name), part).copy_(weight)
    return model, name, twin


@pytest.mark.parametrize(
    ("family", "mxfp4", "limit"),
    [*((family, False, 0.07) for family in FAMILIES), ("deepseek_v4", True, 0.01)],
)
def test_quantized_experts_agree_with_their_dequantized_weights(family, mxfp4, limit, device):
    """Rounding the activations to FP8 costs about 5%. With MXFP4 they stay in 16 bits."""
    (model, name, twin), (x, ids, weights) = _quantized(family, mxfp4=mxfp4), _inputs(device)
    assert onepass.patch(model.to(device)).replaced[name] == "moe"
    with OpCalls() as calls:
        actual = model.get_submodule(name)(x, ids, weights)
    assert calls.counts == {"moe": 1}
    exact = twin.to(device).get_submodule(name)(x.float(), ids, weights)
    assert row_errors(actual, exact).mean() < limit
    assert model(random_ids(1, 8, device)).logits.isfinite().all()
    onepass.unpatch(model)
    assert type(model.get_submodule(name)) is finegrained_fp8.FP8Experts


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"mxfp4": True, "scale_fmt": "float"}, "torch.int8 with scales in torch.float32"),
        ({"weight_block_size": (64, 64)}, "not 128 x 128"),
        ({"activation_scheme": "static"}, "its activation_scheme is 'static'"),
    ],
)
def test_other_quantizations_are_reported(settings, reason):
    model, name, _ = _quantized("deepseek_v4", **settings)
    assert reason in onepass.patch(model).skipped[name]


@pytest.mark.parametrize("mxfp4", [False, True])
def test_the_self_check_notices_another_meaning_of_the_scales(mxfp4, monkeypatch):
    model, name, _ = _quantized("deepseek_v4", mxfp4=mxfp4)
    stock = finegrained_fp8.Fp8Dequantize._dequantize_one

    def dequantize(self, codes, *args):
        return stock(self, codes, *args) * (1.03 if (codes.dtype == torch.int8) == mxfp4 else 1)

    monkeypatch.setattr(finegrained_fp8.Fp8Dequantize, "_dequantize_one", dequantize)
    assert "self-check found moe" in onepass.patch(model).skipped[name]


@pytest.mark.parametrize(
    ("family", "mxfp4"), [("glm5_next", False), ("qwen3_next", False), ("deepseek_v4", True)]
)
def test_the_interface_runs_quantized_experts_as_patch_does(family, mxfp4, device):
    (model, name, _), (x, *routes) = _quantized(family, mxfp4=mxfp4), _inputs(device)
    experts = model.to(device).get_submodule(name)
    register_experts()
    model.set_experts_implementation("onepass")
    actual = experts(4 * x, *routes)
    model.set_experts_implementation("eager")
    assert onepass.patch(model).replaced[name] == "moe"
    assert torch.equal(actual, experts(4 * x, *routes))


def test_the_interface_refuses_other_quantizations():
    model, name, _ = _quantized("deepseek_v4", activation_scheme="static")
    register_experts()
    model.set_experts_implementation("onepass")
    with pytest.raises(onepass.UnsupportedError, match=r"FP8Experts: .* is 'static'"):
        model.get_submodule(name)(*_inputs())


def test_a_hook_on_them_runs():
    (model, name), inputs = _build("qwen3_next"), _inputs()
    experts = patched(model).get_submodule(name)
    expected = experts(*inputs)
    with experts.register_forward_hook(lambda _module, _args, y: -y), OpCalls() as calls:
        assert torch.equal(experts(*inputs), -expected)
    assert calls.counts == {"moe": 1}


def test_they_refuse_training_and_gradients():
    (model, name), inputs = _build("qwen3_next"), _inputs()
    experts = patched(model).get_submodule(name)
    with torch.enable_grad(), pytest.raises(RuntimeError, match=r"moe: .*no backward pass"):
        experts(*inputs).sum().backward()
    with pytest.raises(RuntimeError, match=r"moe: .*model\.eval"):
        experts.train()(*inputs)


@each_family
def test_a_graph_follows_the_routing(family, device):
    """The eager loop reads the ids on the host, so on a GPU only the op can be captured."""
    model = patched(_build(family, experts_implementation="eager")[0].to(device))
    ids = random_ids(2, 12, device)

    def decode(**options):
        decoder = onepass.GraphDecoder(model, 12, **options)
        decoder.prefill(ids[:, :6])
        return torch.stack([*map(decoder.step, ids[:, 6:].T)])

    with OpCalls() as calls:
        eager = decode(capture=False)
    assert calls.counts["moe"] >= 7
    assert torch.equal(decode(), eager)
