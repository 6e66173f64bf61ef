"""Routers: what runs on ``route``, and what stays transformers' code."""

import pytest
import torch

import onepass
from models.families import tiny
from models.harness import OpCalls, narrowed, patched, random_ids

EXPERTS, ROUTES, ROWS, TOKENS = 16, 3, 2, 50
_GROUPS = {"n_group": 4, "topk_group": 2}
# A family, the layer of its router, and its settings.
CASES = {
    "glm": ("glm5_next", 1, {"n_routed_experts": EXPERTS}),
    "glm-groups": (
        "glm5_next",
        1,
        {"n_routed_experts": EXPERTS, "norm_topk_prob": False, **_GROUPS},
    ),
    "kimi": ("kimi_linear", 1, {"num_local_experts": EXPERTS}),
    "v4-hash": ("deepseek_v4", 0, {"n_routed_experts": EXPERTS}),
    "v4": ("deepseek_v4", 1, {"n_routed_experts": EXPERTS}),
    "v3.2": ("deepseek_v32", 1, {"n_routed_experts": EXPERTS, **_GROUPS}),
    "mixtral": ("mixtral", 0, {"num_local_experts": EXPERTS}),
    "gpt-oss": ("gpt_oss", 0, {"num_local_experts": EXPERTS}),
    "qwen3": ("qwen3_moe", 1, {"num_experts": EXPERTS}),
    "qwen3.5": ("qwen3_5_moe", 0, {"num_experts": EXPERTS}),
    "qwen3-next": ("qwen3_next", 0, {"num_experts": EXPERTS, "norm_topk_prob": False}),
}


def _build(case, **config):
    """Return a model whose biases and tables matter, and the name of one of its routers."""
    family, layer, settings = CASES[case]
    model = tiny(family, num_experts_per_tok=ROUTES, **settings | config)
    for name, tensor in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.normal_(std=0.2)
        elif name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), EXPERTS).topk(ROUTES).indices)
    suffixes = f"layers.{layer}.mlp.gate", f"layers.{layer}.mlp.router"
    return model, next(name for name, _ in model.named_modules() if name.endswith(suffixes))


def _inputs(case, device="cpu", dtype=torch.bfloat16, tokens=TOKENS):
    x = torch.randn(ROWS, tokens, 128).to(device, dtype)
    if case == "v4-hash":
        return x, random_ids(ROWS, tokens, device)
    return (x.flatten(0, 1) if case == "gpt-oss" else x,)


def _by_id(weights, ids):
    ids, order = ids.sort(dim=1)
    return weights.gather(1, order), ids


def _assert_agree(actual, expected):
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    # Where stock rounds, it does so after each step.
    tolerance = max(4 * torch.finfo(expected[0].dtype).eps, 1e-3)
    torch.testing.assert_close(actual[0], expected[0], rtol=tolerance, atol=tolerance)
    (weights, ids), (stock_weights, stock_ids) = _by_id(*actual[1:]), _by_id(*expected[1:])
    is_same = (ids == stock_ids).all(1)
    assert is_same.float().mean() >= 0.9  # A tie, or a near one, may fall either way.
    torch.testing.assert_close(weights[is_same], stock_weights[is_same], rtol=tolerance, atol=0)


@pytest.mark.parametrize("case", CASES)
def test_they_agree_with_stock(case, device, dtype):
    (model, name), inputs = _build(case), _inputs(case, device, dtype)
    fused, stock = (
        make(model.to(device), dtype).get_submodule(name) for make in (patched, narrowed)
    )
    with OpCalls() as calls:
        actual = fused(*inputs)
    assert calls.counts == {"route": 1}
    _assert_agree(actual, stock(*inputs))


@pytest.mark.parametrize("case", ["mixtral", "gpt-oss", "qwen3"])
def test_a_softmax_router_leaves_stocks_choice_only_at_a_tie(case):
    (model, name), inputs = _build(case), _inputs(case, tokens=500)
    (logits, _, ids), (stock_logits, _, stock_ids) = (
        make(model).get_submodule(name)(*inputs) for make in (patched, narrowed)
    )
    is_same = (logits == stock_logits).all(1)
    assert is_same.float().mean() > 0.98  # The others' sums lie at the edge between two roundings.
    assert torch.equal(logits.gather(1, ids)[is_same], logits.gather(1, stock_ids)[is_same])


@pytest.mark.parametrize(("tokens", "counts"), [(256, {"route": 1}), (257, {})])
def test_float32_weights_leave_large_batches(tokens, counts, device):
    (model, name), inputs = _build("glm"), _inputs("glm", device, tokens=tokens)
    fused = patched(model.to(device)).get_submodule(name).float()
    with OpCalls() as calls:
        actual = fused(*inputs)
    assert calls.counts == counts
    _assert_agree(actual, model.get_submodule(name)(*inputs))


def test_a_model_still_returns_its_routers_logits():
    model, ids = _build("qwen3.5")[0], random_ids(ROWS, 9)
    with OpCalls() as calls:
        actual = patched(model)(ids, output_router_logits=True).router_logits
    assert calls.counts["route"] == len(actual) == 2
    expected = narrowed(model)(ids, output_router_logits=True).router_logits
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=0.15)


def test_autocast_runs_the_stock_code():
    (model, name), inputs = _build("glm"), _inputs("glm")
    fused, stock = (make(model).get_submodule(name) for make in (patched, narrowed))
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(fused(*inputs), stock(*inputs), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("case", "config", "reason"),
    [
        ("v4", {"scoring_func": "sigmoid"}, "is not a plain SqrtSoftplusActivation"),
        ("glm-groups", {"n_group": 8, "topk_group": 1}, "fewer experts than a token takes"),
    ],
)
def test_other_formulas_stay_stock(case, config, reason):
    model, name = _build(case, **config)
    assert reason in onepass.patch(narrowed(model)).skipped[name]


@pytest.mark.parametrize("case", ["glm", "v4", "qwen3.5"])
def test_the_self_check_notices_another_choice(case, monkeypatch):
    """The logits stay the same, so only a look at the routes can tell."""
    model, name = _build(case)
    top = torch.topk
    monkeypatch.setattr(torch, "topk", lambda *args, **kwargs: top(*args, **kwargs, largest=False))
    assert "self-check found route" in onepass.patch(narrowed(model)).skipped[name]
