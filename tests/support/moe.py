"""Calls of moe and grouped_ffn under their C names, and the separate steps that judge them.

Exact calls are made of fp8_ffn's exact operands, which 16 bits hold too, or of any MXFP4 codes.
"""

import math

import torch
import torch.nn.functional as F

import onepass
from onepass.fp8 import GROUP_SIZE
from support.call import Call
from support.compare import assert_rounded, assert_same_bits, bits
from support.fp8 import quantize
from support.fp8_ffn import dequantize, fp8_down_weights, fp8_weights, layer_inputs
from support.tensors import guarded, ints, poisoned

FORMATS = ("fp8", "16-bit", "mxfp4")
WEIGHTS = ("gate_up_weight", "gate_up_scales", "down_weight", "down_scales")
BIASES = ("gate_up_bias", "down_bias")
MXFP4_GROUP = 32

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_SWIGLU_OPTIONS = ("limit", "alpha", "up_plus_one", "round_activation")
_QUANTIZER_OPTIONS = ("ue8m0", "amax_floor", "multiply_by_inverse")


def _paired(*, x, x_scales, gate_up_weight, gate_up_scales, down_weight, down_scales, **others):
    pairs = {
        "x": (x, x_scales),
        "gate_up": (gate_up_weight, gate_up_scales),
        "down": (down_weight, down_scales),
    }
    return {name: pair[0] if pair[1] is None else pair for name, pair in pairs.items()} | others


def _moe(**args):
    return onepass.moe(**_paired(**args))


def _grouped_ffn(**args):
    return onepass.grouped_ffn(**_paired(**args))


# Weights


def pack_mxfp4(codes):
    """Return the bytes of codes from 0 to 15."""
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


def mxfp4_values(packed, exponents, dtype):
    """Return MXFP4 weights in float64, as an operation with results of ``dtype`` sees them."""
    packed = packed.view(torch.uint8).long()
    table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], dtype=torch.float64)
    values = table[torch.stack([packed % 16, packed // 16], -1).flatten(-2)]
    scales = (exponents.long() + 1023 - 127 << 52).view(torch.float64).to(dtype).double()
    scales = scales.where(exponents > 0, 0).where(scales <= 2.0**122, math.nan)
    scales = scales.repeat_interleave(MXFP4_GROUP, -1)
    return (values * scales).to(dtype).double()


def _mxfp4_weights(name, rows, columns, exact):
    """These have the sizes of the FP8 weights, and an exact down matrix is as sparse."""
    codes = torch.randint(16, (rows, columns), dtype=torch.uint8)
    if exact and name == "down":
        kept = torch.randint(GROUP_SIZE, (rows, columns // GROUP_SIZE, 1))
        codes = codes.where((torch.arange(GROUP_SIZE) == kept).flatten(1), codes & 8)
    least = 127 - round(math.log2(columns) / 2) - (6 if name == "down" else 2)
    scales = torch.randint(least, least + 4, (rows, columns // MXFP4_GROUP), dtype=torch.uint8)
    return {f"{name}_weight": pack_mxfp4(codes), f"{name}_scales": scales}


def _values(weight, scales, dtype):
    if scales is None:
        return weight.double()
    if scales.dtype == torch.uint8:
        return mxfp4_values(weight, scales, dtype)
    return dequantize(weight, scales.repeat_interleave(GROUP_SIZE, -2))


def _whole_groups(size):
    return size + -size % GROUP_SIZE


def _stack(name, dtype, shape, form, exact):
    """Return matrices ``[E, N, K]``. They are cut from ones whose sizes are multiples of 128."""
    experts, rows, columns = shape
    sizes = (_whole_groups(experts * rows), _whole_groups(columns), exact)
    if form == "mxfp4":
        weight, scales = _mxfp4_weights(name, *sizes).values()
        parts = (weight[:, : columns // 2], scales[:, : columns // MXFP4_GROUP])
    else:
        parts = (fp8_down_weights(*sizes) if name == "down" else fp8_weights(name, *sizes)).values()
    if form == "16-bit":
        parts = (_values(*parts, dtype)[:, :columns].to(dtype),)
    stacks = [guarded(x[: experts * rows].unflatten(0, (experts, -1)).contiguous()) for x in parts]
    return {f"{name}_weight": stacks[0], f"{name}_scales": stacks[1] if stacks[1:] else None}


def _experts(dtype, shape, form, exact, biases):
    """``biases`` is their type, or None. They are multiples of 1/8, so exact sums stay exact."""
    experts, hidden, width = shape
    args = _stack("gate_up", dtype, (experts, 2 * width, hidden), form, exact)
    args |= _stack("down", dtype, (experts, hidden, width), form, exact)
    for name, rows in zip(BIASES, (2 * width, hidden), strict=True) if biases else ():
        args[name] = guarded((torch.randint(-16, 17, (experts, rows)) / 8).to(biases))
    return args


# Calls


def _tokens(dtype, shape, exact, coded):
    *leading, hidden = shape
    inputs = layer_inputs(dtype, (*leading, _whole_groups(hidden), GROUP_SIZE), exact, coded, False)
    return {"x": guarded(inputs["x"][..., :hidden].contiguous()), "x_scales": inputs["x_scales"]}


def uniform_ids(tokens, top_k, experts):
    """Return different experts for each token, as far as there are enough."""
    return (torch.rand(tokens, max(experts, top_k)).argsort()[:, :top_k] % experts).int()


def ids_with_counts(counts):
    """Return one route for each token, in random order, with this many for each expert."""
    ids = torch.arange(len(counts)).repeat_interleave(ints(counts))
    return ids[torch.randperm(len(ids)), None].int()


def moe_call(
    dtype,
    ids,
    shape,
    form="fp8",
    *,
    exact=True,
    coded=False,
    with_shared=False,
    biases=None,
    **options,
):
    """Return a call for ``shape = (E, H, I)``. The weight of an absent route is NaN.

    If ``coded``, its ``x`` is FP8. ``biases`` is the type of the experts' biases, if they have any.
    """
    rows = (len(ids), shape[1])
    args = _tokens(dtype, rows, exact, coded) | {"ids": guarded(ids)}
    args |= _experts(dtype, shape, form, exact, biases) | {"out": poisoned(*rows, dtype=dtype)}
    if with_shared:
        args["shared"] = guarded(torch.randn(rows, dtype=dtype))
    call = Call(_moe, args | options)
    weights = torch.rand(ids.shape).where(local_experts(call) >= 0, math.nan)
    return call.replace(weights=guarded(weights))


def aligned_ends(counts, alignment):
    """Return where each expert's rows end, if each starts at a multiple of ``alignment``."""
    ends = [0]
    for count in counts:
        ends.append(ends[-1] + -ends[-1] % alignment + count)
    return ends[1:]


def grouped_call(
    dtype,
    counts,
    shape,
    form="fp8",
    *,
    room=None,
    rows=None,
    coded=False,
    weighted=False,
    biases=None,
    **options,
):
    """Return an exact call for ``shape = (H, I)``, whose rows of no expert are NaN.

    With ``room`` for each expert it takes ``counts``. Otherwise it takes ``ends``, and has ``rows``
    rows, or by default three after the last end.
    """
    if room is None:
        ends = aligned_ends(counts, options.get("alignment", 1))
        leading, table = (ends[-1] + 3 if rows is None else rows,), {"ends": guarded(ints(ends))}
    else:
        leading, table = (len(counts), room), {"counts": guarded(ints(counts))}
    args = _tokens(dtype, (*leading, shape[0]), True, coded) | table
    args |= _experts(dtype, (len(counts), *shape), form, True, biases)
    args["out"] = poisoned(*leading, shape[0], dtype=dtype)
    if weighted:
        args["weights"] = guarded(torch.randn(leading))
    call = Call(_grouped_ffn, args | options)
    is_unused = row_experts(call) < 0
    for name in call.tensors.keys() & {"x", "x_scales", "weights"}:
        bits(call[name])[is_unused] = -1
    return call


# References


def local_experts(call):
    """Return each route's expert, or -1."""
    ids = call["ids"].long()
    if (table := call.get("expert_map")) is not None:
        table = F.pad(table.long(), (0, 1), value=-1)
        ids = table[ids.where((ids >= 0) & (ids < len(table)), -1)]
    if (count := call.get("token_count")) is not None:
        ids = ids.where(torch.arange(len(ids))[:, None] < count, -1)
    return ids.where((ids >= 0) & (ids < len(call["down_weight"])), -1)


def row_experts(call):
    """Return the expert of each row of grouped_ffn, or -1."""
    experts = torch.full(call["x"].shape[:-1], -1)
    if call.get("counts") is not None:
        for expert, count in enumerate(call["counts"].tolist()):
            experts[expert, :count] = expert
        return experts
    before = 0
    for expert, end in enumerate(call["ends"].tolist()):
        experts[before + -before % call.get("alignment", 1) : end] = expert
        before = end
    return experts


def as_moe(call):
    """Return the call of moe whose tokens are the rows of a call of grouped_ffn."""
    ids = row_experts(call).reshape(-1, 1)
    args = {name: arg for name, arg in call.args.items() if name not in ("counts", "ends")}
    args.pop("alignment", None)
    for name in call.tensors.keys() & {"x", "x_scales", "out"}:
        args[name] = call[name].flatten(0, -2)
    weights = torch.ones(ids.shape) if call.get("weights") is None else call["weights"]
    return Call(_moe, args | {"ids": ids, "weights": weights.reshape(-1, 1)})


def _options(call, names):
    return {name: call[name] for name in names if name in call.args}


def _is_fp8(call):
    return call["down_weight"].dtype == torch.float8_e4m3fn


def _matrix(call, name, expert):
    weight, scales = call[f"{name}_weight"], call[f"{name}_scales"]
    return _values(weight[expert], None if scales is None else scales[expert], call["out"].dtype)


def _token_values(call):
    if call["x_scales"] is not None:
        return dequantize(call["x"], call["x_scales"])
    if _is_fp8(call):
        return dequantize(*quantize(call["x"], **_options(call, _QUANTIZER_OPTIONS[:2])))
    return call["x"].double()


def _bias(call, name, expert):
    bias = call.get(f"{name}_bias")
    return torch.zeros((), dtype=torch.float64) if bias is None else bias[expert].double()


def _by_expert(call):
    """Yield an expert's routes, their gate and up in float64, and its down weights and bias."""
    x, experts = _token_values(call), local_experts(call)
    for expert in experts[experts >= 0].unique().tolist():
        routes = (experts == expert).nonzero(as_tuple=True)
        product = x[routes[0]] @ _matrix(call, "gate_up", expert).T + _bias(call, "gate_up", expert)
        if call.get("interleaved"):
            product = torch.cat([product[:, ::2], product[:, 1::2]], 1)
        yield routes, product, _matrix(call, "down", expert), _bias(call, "down", expert)


def _activated(call, product):
    rounded, options = product.to(call["out"].dtype), _options(call, _SWIGLU_OPTIONS)
    if not _is_fp8(call):
        return onepass.swiglu(rounded, **options).double()
    options |= _options(call, _QUANTIZER_OPTIONS)
    return dequantize(*onepass.swiglu_quant(rounded, **options))


def _add_routes(call, sums, routes, rows):
    weights = call.get("scale", 1) * call["weights"][routes].double()
    sums.index_add_(0, routes[0], weights[:, None] * rows)


def _start(call):
    shared = call.get("shared")
    return torch.zeros_like(call["out"], dtype=torch.float64) if shared is None else shared.double()


def _expected(call):
    """Return an exact call's result, and its slack for down products that lie next to a tie."""
    expected, dtype = _start(call), call["out"].dtype
    sizes, slack = expected.abs(), torch.zeros_like(expected)
    magnitudes = call.replace(weights=call["weights"].abs(), scale=abs(call.get("scale", 1)))
    for routes, product, down, bias in _by_expert(call):
        activated = _activated(call, product)
        roundings = 2 * (down.shape[1] // GROUP_SIZE + 2)  # Tensor cores truncate.
        y = activated @ down.T + bias
        error = roundings * 2**-24 * (activated.abs() @ down.abs().T + bias.abs())
        low, high = ((y + each).to(dtype).double() for each in (-error, error))
        _add_routes(call, expected, routes, (low + high) / 2)
        _add_routes(magnitudes, slack, routes, (high - low) / 2)
        _add_routes(magnitudes, sizes, routes, y.abs())
    return expected, slack + (call["ids"].shape[1] + 2) * 2**-24 * sizes


def check_exact(call):
    """Run an exact call of moe, and require the result of separate steps."""
    before = call.run_guarded()
    assert_rounded(call["out"], *_expected(before))


def check_grouped(call):
    """The same for grouped_ffn, whose rows of no expert must keep their bits."""
    before = as_moe(call.run_guarded())
    out, is_used = call["out"].flatten(0, -2), before["ids"][:, 0] >= 0
    assert_same_bits(out[~is_used], before["out"][~is_used], "the rows of no expert")
    assert_rounded(out[is_used], *(each[is_used] for each in _expected(before)))


def some_tokens(call, rows):
    """Return a call of moe on a slice of another's tokens, whose memory it shares."""
    names = call.tensors.keys() & {"x", "x_scales", "weights", "ids", "shared", "out"}
    return call.replace(**{name: call[name][rows] for name in names})


def run_in_batches(call, tokens):
    """Run moe on that many tokens at a time, since their number chooses the kernel."""
    for first in range(0, len(call["x"]), tokens):
        some_tokens(call, slice(first, first + tokens)).run()
    return call


def row_errors(call):
    """Return each row's relative error against float64: of a call that has run, and the steps'."""
    exact, chain, limit = _start(call), _start(call), call.get("limit", math.inf)
    dtype = call["out"].dtype
    for routes, product, down, bias in _by_expert(call):
        gate, up = product.chunk(2, -1)
        activated = F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)
        _add_routes(call, exact, routes, activated @ down.T + bias)
        _add_routes(call, chain, routes, (_activated(call, product) @ down.T + bias).to(dtype))
    results = (call["out"], chain.to(dtype))
    return [(result - exact).norm(dim=-1) / exact.norm(dim=-1) for result in results]
