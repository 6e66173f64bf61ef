"""Single quantised modules, against float64 products of the values that their codes stand for."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import Glm5NextTextConfig, PreTrainedConfig
from transformers.integrations.finegrained_fp8 import (
    Fp8Dequantize,
    FP8Experts,
    FP8GroupedLinear,
    FP8Linear,
)
from transformers.models.glm5_next.modeling_glm5_next import Glm5NextTextMLP

import onepass
from models.families import GLM
from models.harness import OpCalls, row_errors
from models.quantized import (
    BLOCK,
    E8M0,
    HubKernelError,
    no_hub_kernels,  # noqa: F401
    quantize_fp8,
    round_activations,
)
from onepass.models.fused.projections import project
from onepass.models.quantized.expansion import Expansion

pytestmark = pytest.mark.filterwarnings("ignore:onepass.patch replaced nothing")

INPUTS = 256
ROUNDING = 0.004  # Rounding the activations by another rule, or not at all, gives 0.025 or more.
BLOCKS = (BLOCK, BLOCK)

each_scale_type = pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, E8M0])


def _filled(layer, scale_type=torch.float32):
    """Return the layer with random weights, whose values it keeps in ``exact``."""
    weight = torch.randn(layer.weight.shape) / layer.in_features**0.5
    codes, scales, layer.exact = quantize_fp8(weight, scale_type)
    layer.weight, layer.weight_scale_inv = nn.Parameter(codes), nn.Parameter(scales)
    if layer.bias is not None:
        layer.bias = nn.Parameter(torch.randn(len(codes)).bfloat16())
    return layer.eval()


def _linear(outputs=200, scale_type=torch.float32, *, inputs=INPUTS, bias=True):
    return _filled(FP8Linear(inputs, outputs, BLOCKS, has_bias=bias), scale_type)


def _patch(module):
    return onepass.patch(nn.ModuleDict({"it": module}))


def _expected(layer, x):
    bias = None if layer.bias is None else layer.bias.double()
    return functional.linear(round_activations(x.double()), layer.exact.to(x.device).double(), bias)


def _randn(*shape, device="cpu"):
    return torch.randn(shape).to(device, torch.bfloat16)


@each_scale_type
def test_a_linear_layer_at_any_number_of_tokens(scale_type, dtype, device):
    layer = _linear(200, scale_type).to(device)
    assert _patch(layer).replaced == {"it": "linear"}
    for tokens in (1, 9, 65, 150):
        x = _randn(1, tokens, INPUTS, device=device).to(dtype)
        assert (actual := layer(x)).dtype == dtype
        assert row_errors(actual, _expected(layer, x)).max() < ROUNDING


def test_it_takes_any_input_that_stock_takes(device):
    layer, x = _linear().to(device), _randn(3, 2, 4, INPUTS + 1, device=device)
    _patch(layer)
    rows = x[..., 1:]
    unaligned = x.flatten()[1 : INPUTS + 1]
    for form in (rows, rows.transpose(0, 2), rows.mT.contiguous().mT, unaligned, rows.float()):
        assert (actual := layer(input=form)).dtype == form.dtype
        assert row_errors(actual, _expected(layer, form)).max() < ROUNDING
    assert layer(rows[:0]).shape == (0, 2, 4, 200)
    with torch.enable_grad():
        assert row_errors(layer(rows), _expected(layer, rows)).max() < ROUNDING


@pytest.mark.parametrize("tokens", [1, 70])
def test_a_grouped_layer(tokens, device):
    layer = _filled(FP8GroupedLinear(INPUTS, 3 * BLOCK, 3, BLOCKS, has_bias=True), E8M0).to(device)
    assert _patch(layer).replaced == {"it": "linear"}
    x = _randn(1, tokens, 3, INPUTS, device=device)
    expected = _expected(layer, x).unflatten(3, (3, BLOCK)).diagonal(dim1=2, dim2=3).mT
    assert row_errors(layer(x), expected).max() < ROUNDING


@pytest.mark.usefixtures("fresh_compiler")
def test_a_grouped_layer_compiles_for_any_number_of_tokens():
    layer = _filled(FP8GroupedLinear(INPUTS, 2 * BLOCK, 2, BLOCKS), E8M0)
    _patch(layer)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for x in (_randn(3, 2, INPUTS), _randn(70, 2, INPUTS)):
        assert torch.equal(compiled(x), layer(x))


@pytest.mark.parametrize("tokens", [2, 70])
def test_layers_share_a_launch_unless_something_watches_one(tokens, device):
    layers = nn.ModuleList([_linear(128), _linear(32, bias=False), _linear(8), _linear(16)])
    plain = nn.Linear(INPUTS, 8, dtype=torch.bfloat16, device=device)
    _patch(layers.to(device))
    x = _randn(1, tokens, INPUTS, device=device)
    layers[2].register_forward_hook(lambda _module, _args, y: -y)
    with OpCalls() as calls:
        first, between, *others = project([layers[0], plain, *layers[1:]], x)
    assert calls.linears == 2
    assert torch.equal(between, plain(x))
    for layer, actual, sign in zip(layers, (first, *others), (1, 1, -1, 1), strict=True):
        assert row_errors(actual, sign * _expected(layer, x)).max() < 2 * ROUNDING


@pytest.mark.parametrize(
    ("change", "op"), [(None, "fp8_ffn"), ("bias", "swiglu"), ("hook", "swiglu")]
)
def test_an_mlp_with_a_clamp(change, op, device):
    mlp, seen = Glm5NextTextMLP(Glm5NextTextConfig(**GLM | {"intermediate_size": 256})).eval(), []
    mlp.gate_proj, mlp.up_proj = (_linear(256, E8M0, inputs=128, bias=False) for _ in range(2))
    mlp.down_proj = _linear(128, E8M0, bias=change == "bias")
    if change == "hook":
        mlp.up_proj.register_forward_hook(lambda *_: seen.append(True))
    assert _patch(mlp.to(device)).replaced["it"] == op
    x = 2 * _randn(2, 35, 128, device=device)
    with OpCalls() as calls:
        actual = mlp(x)
    assert calls.counts == {op: 1}
    assert bool(seen) == (change == "hook")
    gate, up = (_expected(layer, x).bfloat16() for layer in (mlp.gate_proj, mlp.up_proj))
    expected = _expected(mlp.down_proj, functional.silu(gate.clamp(max=1)) * up.clamp(-1, 1))
    assert row_errors(actual, expected).mean() < 2 * ROUNDING


@each_scale_type
@pytest.mark.parametrize("alpha", [None, 1.702])
def test_experts_with_each_gate(scale_type, alpha, device):
    config = PreTrainedConfig(experts_implementation="eager")
    config.update({"hidden_size": 128, "intermediate_size": 128, "num_experts": 1})
    config.update({"hidden_act": "silu", "swiglu_limit": 1.5, "swiglu_alpha": alpha})
    experts = FP8Experts(config, BLOCKS).eval()
    experts.is_concatenated = True  # `from_pretrained` sets it.
    layers = [_linear(size, scale_type, inputs=128, bias=False) for size in (256, 128)]
    for name, layer in zip(("gate_up_proj", "down_proj"), layers, strict=True):
        setattr(experts, name, nn.Parameter(layer.weight[None]))
        setattr(experts, f"{name}_scale_inv", nn.Parameter(layer.weight_scale_inv[None]))
    assert _patch(experts.to(device)).replaced["it"] == "moe"
    x, ones = 2 * _randn(20, 128, device=device), torch.ones(20, 1, device=device)
    expected = _expected(layers[1], experts._apply_gate(_expected(layers[0], x)))
    assert row_errors(experts(x, ones.long() - 1, ones), expected).mean() < 0.025


@each_scale_type
def test_each_head_gets_its_rows_of_kv_b_proj(scale_type, device):
    layer = _linear(5 * 72, scale_type, bias=False).to(device)
    _patch(layer)
    expansion = Expansion(layer, 40, 32, torch.bfloat16)
    keys, values = layer.exact.to(device).unflatten(0, (5, 72)).split((40, 32), dim=1)
    q, latents = _randn(3, 5, 40, device=device), _randn(3, 5, INPUTS, device=device)
    expected = torch.einsum("thd,hdl->thl", q.float(), keys)
    assert row_errors(expansion.absorb(q), expected).max() < ROUNDING
    expected = torch.einsum("thl,hdl->thd", latents.float(), values)
    assert row_errors(expansion.expand(latents), expected).max() < ROUNDING


class _Subclass(FP8Linear):
    pass


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: FP8Linear(128, 128, BLOCKS, "static"), "its activation_scheme is 'static'"),
        (lambda: FP8Linear(128, 128), "one scale for a whole weight"),
        (lambda: FP8Linear(128, 128, (1, 32)), "its block_size is (1, 32)"),
        (lambda: FP8Linear(192, 128, BLOCKS), "its input size is 192"),
        (lambda: FP8GroupedLinear(128, 192, 2, BLOCKS), "lies in two groups"),
        (lambda: _Subclass(128, 128, BLOCKS), "_Subclass may not compute what FP8Linear does"),
    ],
)
def test_other_layers_are_reported_and_stay_stock(build, reason):
    layer = build()
    assert reason in _patch(layer).skipped["it"]
    with pytest.raises(HubKernelError):
        layer(_randn(2, layer.in_features))


def test_a_later_change_runs_the_stock_code(monkeypatch):
    layer, x = _linear(), _randn(2, INPUTS)
    _patch(layer)
    with monkeypatch.context() as changed:
        changed.setattr(FP8Linear, "forward", lambda _self, x: -x)
        assert torch.equal(project([layer], x)[0], -x)
    layer.weight = nn.Parameter(layer.exact.bfloat16())
    assert torch.equal(layer(x), functional.linear(x, layer.weight, layer.bias))


def test_the_self_check_notices_another_meaning_of_the_scales(monkeypatch):
    stock = Fp8Dequantize._dequantize_one
    monkeypatch.setattr(Fp8Dequantize, "_dequantize_one", lambda *args: 1.03 * stock(*args))
    grouped = _filled(FP8GroupedLinear(INPUTS, 2 * BLOCK, 2, BLOCKS))
    skipped = _patch(nn.ModuleList([_linear(), grouped])).skipped
    assert all("self-check found linear" in skipped[name] for name in ("it.0", "it.1"))
