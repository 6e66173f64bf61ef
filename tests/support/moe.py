"""Calls of moe under its C names, and the chain of separate steps that judges them.

Exact calls are made of fp8_ffn's exact operands, which 16 bits hold too.
"""

import math

import torch
import torch.nn.functional as F

import onepass
from onepass.fp8 import GROUP_SIZE
from support.call import Call
from support.compare import assert_rounded
from support.fp8 import quantize
from support.fp8_ffn import dequantize, fp8_down_weights, fp8_weights, layer_inputs
from support.tensors import guarded, poisoned

_SWIGLU_OPTIONS = ("limit", "alpha", "up_plus_one", "round_activation")
_QUANTIZER_OPTIONS = ("ue8m0", "amax_floor", "multiply_by_inverse")


def _moe(*, gate_up_weight, gate_up_scales, down_weight, down_scales, **args):
    gate_up = gate_up_weight if gate_up_scales is None else (gate_up_weight, gate_up_scales)
    down = down_weight if down_scales is None else (down_weight, down_scales)
    return onepass.moe(gate_up=gate_up, down=down, **args)


def _values(weight, scales):
    if scales is None:
        return weight.double()
    return dequantize(weight, scales.repeat_interleave(GROUP_SIZE, -2))


def uniform_ids(tokens, top_k, experts):
    """Return different experts for each token, as far as there are enough."""
    return (torch.rand(tokens, max(experts, top_k)).argsort()[:, :top_k] % experts).int()


def moe_call(dtype, ids, shape, *, fp8=True, exact=True, with_shared=False, **options):
    """Return a call for ``shape = (E, H, I)``. The weight of an absent route is NaN."""
    experts, hidden, width = shape
    x = layer_inputs(dtype, (len(ids), hidden, GROUP_SIZE), exact, False, False)["x"]
    args = fp8_weights("gate_up", experts * 2 * width, hidden, exact)
    args |= fp8_down_weights(experts * hidden, width, exact)
    args = {name: guarded(each.unflatten(0, (experts, -1))) for name, each in args.items()}
    for name in () if fp8 else ("gate_up", "down"):
        values = _values(args[f"{name}_weight"], args[f"{name}_scales"])
        args |= {f"{name}_weight": guarded(values.to(dtype)), f"{name}_scales": None}
    args = {"x": x, "ids": guarded(ids), **args, "out": poisoned(*x.shape, dtype=dtype)}
    if with_shared:
        args["shared"] = guarded(torch.randn(x.shape, dtype=dtype))
    call = Call(_moe, args | options)
    weights = torch.rand(ids.shape).where(local_experts(call) >= 0, math.nan)
    return call.replace(weights=guarded(weights))


def local_experts(call):
    """Return each route's expert, or -1."""
    ids = call["ids"].long()
    if (table := call.get("expert_map")) is not None:
        table = F.pad(table.long(), (0, 1), value=-1)
        ids = table[ids.where((ids >= 0) & (ids < len(table)), -1)]
    return ids.where((ids >= 0) & (ids < len(call["down_weight"])), -1)


def _options(call, names):
    return {name: call[name] for name in names if name in call.args}


def _matrix(call, name, expert):
    scales = call[f"{name}_scales"]
    return _values(call[f"{name}_weight"][expert], None if scales is None else scales[expert])


def _by_expert(call):
    """Yield an expert's routes, their gate-up product in float64, and its down weights."""
    x, experts = call["x"].double(), local_experts(call)
    if call["down_scales"] is not None:
        x = dequantize(*quantize(call["x"], **_options(call, _QUANTIZER_OPTIONS[:2])))
    for expert in experts[experts >= 0].unique().tolist():
        routes = (experts == expert).nonzero(as_tuple=True)
        product = x[routes[0]] @ _matrix(call, "gate_up", expert).T
        yield routes, product, _matrix(call, "down", expert)


def _activated(call, product):
    rounded, options = product.to(call["x"].dtype), _options(call, _SWIGLU_OPTIONS)
    if call["down_scales"] is None:
        return onepass.swiglu(rounded, **options).double()
    options |= _options(call, _QUANTIZER_OPTIONS)
    return dequantize(*onepass.swiglu_quant(rounded, **options))


def _add_routes(call, sums, routes, rows):
    weights = call.get("scale", 1) * call["weights"][routes].double()
    sums.index_add_(0, routes[0], weights[:, None] * rows)


def _start(call):
    shared = call.get("shared")
    return torch.zeros_like(call["x"], dtype=torch.float64) if shared is None else shared.double()


def check_exact(call):
    """Run an exact call. Only a down product that is next to a tie may round either way."""
    before, dtype = call.run_guarded(), call["x"].dtype
    expected = _start(before)
    sizes, slack = expected.abs(), torch.zeros_like(expected)
    magnitudes = before.replace(weights=before["weights"].abs(), scale=abs(call.get("scale", 1)))
    for routes, product, down in _by_expert(before):
        activated = _activated(before, product)
        roundings = 2 * (down.shape[1] // GROUP_SIZE + 2)  # Tensor cores truncate.
        y, error = activated @ down.T, roundings * 2**-24 * (activated.abs() @ down.abs().T)
        low, high = ((y + each).to(dtype).double() for each in (-error, error))
        _add_routes(before, expected, routes, (low + high) / 2)
        _add_routes(magnitudes, slack, routes, (high - low) / 2)
        _add_routes(magnitudes, sizes, routes, y.abs())
    assert_rounded(call["out"], expected, slack + (call["ids"].shape[1] + 2) * 2**-24 * sizes)


def row_errors(call):
    """Run a call, and return each row's relative error against float64: its own and the chain's."""
    call.run_guarded()
    exact, chain, limit = _start(call), _start(call), call.get("limit", math.inf)
    for routes, product, down in _by_expert(call):
        gate, up = product.chunk(2, -1)
        activated = F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        _add_routes(call, exact, routes, activated @ down.T)
        _add_routes(call, chain, routes, (_activated(call, product) @ down.T).to(call["x"].dtype))
    results = (call["out"], chain.to(call["x"].dtype))
    return [(result - exact).norm(dim=-1) / exact.norm(dim=-1) for result in results]
