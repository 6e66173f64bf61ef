"""Calls and references for hyper_connection."""

import dataclasses

import torch

import onepass
from support.call import Call
from support.compare import FLOAT32_ERROR, assert_rounded, assert_same_bits
from support.fp8 import pack_exponents, quantize
from support.tensors import guarded, poison_, poisoned

READ_ROWS = {"layer": 24, "learned": 4, "mean": 0}
"""The kinds of read, and their rows of weights."""

MIX_ERROR = 2e-4
"""How far a mixing weight may be from float64."""

_RESULTS = ("new_streams", "out", "next_post", "next_comb")
FP8_RESULTS = ("out_codes", "out_scales")
_FP8_OPTIONS = ("ue8m0", "amax_floor", "multiply_by_inverse")


@dataclasses.dataclass(frozen=True)
class HyperCall(Call):
    """Its arguments have their C names, which ``run`` gathers into the Python function's."""

    def _results(self, out):
        def mix(prefix):
            post, comb = self.get(f"{prefix}post"), self.get(f"{prefix}comb")
            return None if post is None and comb is None else onepass.HyperMix(post, comb)

        options = {name: self[name] for name in _READ_FIELDS if name in self.args}
        read = onepass.HyperRead(**options) if "out" in self.outputs else None
        given = (self.get("new_streams"), self.get("out"), mix("next_")) if out else None
        fp8 = {name: self[name] for name in _FP8_OPTIONS if name in self.args}
        if self.get("out_codes") is not None:
            fp8["fp8_out"] = tuple(map(self.get, FP8_RESULTS))
        return self.op(self["streams"], self.get("update"), mix(""), read=read, out=given, **fp8)

    def run(self):
        self._results(out=True)
        return self

    def run_allocating(self):
        streams, out, mix = self._results(out=False)
        results = dict(zip(_RESULTS, (streams, out, *(mix or (None, None))), strict=True))
        return self.replace(**{name: results[name] for name in self.outputs if name in results})

    def in_place(self):
        """Return a copy of the call whose outputs are its inputs, where it has them."""
        call = self.clone()
        sources = zip(_RESULTS, ("streams", "update", "post", "comb"), strict=True)
        shared = {result: source for result, source in sources if {result, source} <= {*call.args}}
        call = call.replace(**{result: call[source] for result, source in shared.items()})
        return dataclasses.replace(call, updates=tuple(shared.values()))


_READ_FIELDS = tuple(field.name for field in dataclasses.fields(onepass.HyperRead))


def hyper_call(
    dtype, shape, *, write=True, read="layer", norm=True, weight_type=torch.float32, **options
):
    """Return a call whose ``out`` has ``shape``. Streams differ in size, and logits are about 1."""
    *leading, width = shape
    streams = torch.randn(*leading, 4, width) * (0.5 + 2 * torch.rand(*leading, 4, 1))
    args = {"streams": guarded(streams.to(dtype))}
    if write:
        args |= {
            "update": guarded(torch.randn(shape).to(dtype)),
            "post": guarded(2 * torch.rand(*leading, 4)),
            "comb": guarded(torch.randn(*leading, 4, 4).softmax(-1)),
            "new_streams": poisoned(*streams.shape, dtype=dtype),
        }
    if rows := READ_ROWS.get(read):
        args |= {
            "weight": guarded((torch.randn(rows, 4 * width) / (4 * width) ** 0.5).to(weight_type)),
            "bias": guarded(torch.randn(rows).to(weight_type)),
            "scale": guarded((0.5 + torch.rand(3 if rows == 24 else 1)).to(weight_type)),
        }
    if read:
        args["norm_weight"] = guarded(torch.randn(width).to(weight_type)) if norm else None
        args["out"] = poisoned(*shape, dtype=dtype)
        # Large enough to show, and unlike each other.
        args |= {"mix_eps": 1e-2, "streams_eps": 0.3, "norm_eps": 0.1, "sinkhorn_rounds": 20}
    if read == "layer":
        args["next_post"] = poisoned(*leading, 4, dtype=torch.float32)
        args["next_comb"] = poisoned(*leading, 4, 4, dtype=torch.float32)
    outputs = tuple(name for name in _RESULTS if name in args)
    return HyperCall(onepass.hyper_connection, args | options, outputs)


def with_fp8(call, scale_layout="row_major", **options):
    """Return a call that also writes ``out`` in FP8."""
    out = call["out"]
    pair = onepass.empty_quantized(out.shape, out.device, scale_layout=scale_layout)
    results = {name: guarded(poison_(each)) for name, each in zip(FP8_RESULTS, pair, strict=True)}
    call = call.replace(**results, **{"ue8m0": scale_layout == "packed"} | options)
    return dataclasses.replace(call, outputs=call.outputs + FP8_RESULTS)


def check_fp8(call):
    """Require that a call which has run holds the bits that quantising its ``out`` gives."""
    codes, scales = quantize(call["out"], call["ue8m0"], call.get("amax_floor", 1e-10))
    if call["out_scales"].dtype == torch.int32:
        scales = pack_exponents(scales)
    assert_same_bits(call["out_scales"], scales, "out_scales", any_nan=True)
    assert_same_bits(call["out_codes"], codes, "out_codes", any_nan=True)


def mixing_weights(call, streams):
    """Return pre, post and comb in float64. The last two are None for a final collapse."""
    flat, eps = streams.double().flatten(-2), call["mix_eps"]
    if call.get("weight") is None:
        return flat.new_full((*flat.shape[:-1], 4), 0.25), None, None
    flat = flat * (flat.square().mean(-1, keepdim=True) + call["streams_eps"]).rsqrt()
    logits = flat @ call["weight"].double().T
    scale, bias = call["scale"].double(), call["bias"].double()
    pre = torch.sigmoid(logits[..., :4] * scale[0] + bias[:4]) + eps
    if len(bias) == 4:
        return pre, None, None
    post = 2 * torch.sigmoid(logits[..., 4:8] * scale[1] + bias[4:8])
    comb = (logits[..., 8:] * scale[2] + bias[8:]).unflatten(-1, (4, 4)).softmax(-1) + eps
    for done in range(call["sinkhorn_rounds"]):
        if done:
            comb = comb / (comb.sum(-1, keepdim=True) + eps)
        comb = comb / (comb.sum(-2, keepdim=True) + eps)
    return pre, post, comb


def _written_back(post, update, comb, streams):
    return post[..., None] * update[..., None, :] + comb.mT @ streams


def check_hyper(call, mix_error=MIX_ERROR):
    """Check each stage against float64 on the operation's own rounded result of the one before."""
    before = call.run_guarded()
    streams = call.get("new_streams", call["streams"])
    if "update" in call.args:
        terms = [before[name].double() for name in ("post", "update", "comb", "streams")]
        slack = FLOAT32_ERROR * _written_back(*(term.abs() for term in terms))
        assert_rounded(streams, _written_back(*terms), slack, "new_streams")
    if "out" not in call.args:
        return
    if "out_codes" in call.args:
        check_fp8(call)

    pre, post, comb = mixing_weights(call, streams)
    if post is not None:
        assert_rounded(call["next_post"], post, mix_error, "next_post")
        assert_rounded(call["next_comb"], comb, mix_error, "next_comb")
    has_norm = call["norm_weight"] is not None
    h = before.replace(norm_weight=None).run()["out"] if has_norm else call["out"]
    pre_error = FLOAT32_ERROR if call.get("weight") is None else mix_error / 2
    slack = pre_error * streams.double().abs().sum(-2)
    assert_rounded(h, (pre[..., None] * streams.double()).sum(-2), slack, "the collapse")
    if has_norm:
        h = h.double()
        normed = h * (h.square().mean(-1, keepdim=True) + call["norm_eps"]).rsqrt()
        assert_rounded(call["out"], normed * call["norm_weight"], name="out")
