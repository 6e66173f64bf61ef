"""What the shared tests know of masked_attention."""

import math
from functools import partial

import torch

import onepass
from support.agreement import assert_attention_alike
from support.attention import additive, assert_masked, masked_call, random_mask, to_q8_0
from support.backends import on_cpu
from support.call import Call
from support.draw import MULTIPROCESSORS, Case, given
from support.spec import Spec
from support.tensors import BF16, FP16, poisoned

_NARROW_HEADS = [(64, 64), (96, 96), (128, 96), (128, 128)]
_WIDE_HEADS = [(256, 256), (512, 512), (576, 512)]  # Only these reach the many-rows core.


# Samples and variants


def _masked_attention(*shape):
    return masked_call(BF16, random_mask(*shape, density=0.1), heads=(6, 3), sinks=torch.randn(6))


def _masked_latent(*, k, **args):
    """The many-rows core needs ``v`` to be ``k``, which two arguments would not be in a copy."""
    return onepass.masked_attention(k=k, v=k, **args)


def _masked_batch(heads, queries):
    mask = random_mask(1, queries, 200, density=0.7)
    call = masked_call(BF16, mask, heads=(heads, 1), head_sizes=(512, 512))
    return Call(_masked_latent, {name: arg for name, arg in call.args.items() if name != "v"})


def _masked(dtype, heads, head_sizes, queries=2):
    mask = random_mask(1, queries, 100, density=0.7)
    return masked_call(dtype, mask, heads=(heads, 1), head_sizes=head_sizes)


def _masked_q8_0():
    call = _masked(FP16, 6, (128, 128))
    blocks = {name: to_q8_0(call[name])[0] for name in "kv"}
    return call.replace(q=call["q"].float(), out=call["out"].float(), row_format="q8_0", **blocks)


# Reference


def _check_masked(call):
    call.run_guarded()
    assert_masked(call.replace(v=call.get("v", call["k"])))


# Bad input


def small_masked(**options):
    return masked_call(BF16, random_mask(2, 1, 8, density=1), **options)


# Random calls


def draw_heads(draw, queries_share):
    """Up to 32 heads of a query may share a gather, and over 16 may take the many-rows core."""
    group = draw.pick(1, 2, 3, 8, 9, 16, 17, 32) if queries_share else draw.size(130, 16, 32, 64)
    return group, draw.pick(1, 1, 1, 2, 3)


def queries_of_a_group(heads):
    return 64 // max(1 << (heads - 1).bit_length(), 8)


def attention_cost(key_sets, group, keys, size):
    return key_sets * size * (keys * (0.005 + 0.0004 * group) + 0.06 * group)


def draw_mask(draw, shape, density, *, overlaps=False):
    *_, queries, columns = shape
    kind = "overlapping" if overlaps else draw.pick("random", "random", "band", "overlapping")
    if kind == "band":
        ages = torch.arange(queries)[:, None] + draw.randint(-2, columns) - torch.arange(columns)
        visible = ((ages >= 0) & (ages < density * columns)).expand(shape)
    elif kind == "overlapping":
        usual = torch.rand(*shape[:-2], 1, columns) < density
        visible = usual ^ (torch.rand(shape) < density * draw.pick(0, 0.01, 0.05))
    else:
        visible = torch.rand(shape) < density
    mask = additive(visible) + draw.pick(0, 1) * torch.randn(shape)
    return mask.to(draw.pick(torch.float16, torch.float16, torch.bfloat16, torch.float32))


def _compare_masked(call, run):
    dtype = torch.float16 if call.get("row_format") else call["k"].dtype
    assert_attention_alike(run(call), on_cpu(call), dtype)


def _draw_case(draw):
    queries_share = draw.chance(0.25)
    is_q8 = not queries_share and draw.chance(0.2)
    dtype = torch.float16 if is_q8 else draw.dtype()
    sizes = draw.choice(_WIDE_HEADS if queries_share or draw.chance() else _NARROW_HEADS)
    v_in_k = (queries_share and sizes[1] == 512) or draw.chance(0.7 if sizes[1] == 512 else 0.3)

    def shape():
        (group, kv_heads), batch = draw_heads(draw, queries_share), draw.pick(1, 1, 2, 3)
        queries, columns = draw.size(300), draw.size(40000, 2048, 4096, least=0)
        if queries_share:  # That pays only if the groups, with their splits, fill much of the GPU.
            groups = draw.size(MULTIPROCESSORS + 10, least=8) / (batch * kv_heads)
            queries = math.ceil(groups * queries_of_a_group(group)) + draw.pick(0, 1)
            columns = draw.size(1100, least=128)
        seen = draw.size(max(columns, 1), least=min(columns, 4) or 1)
        cost = attention_cost(batch * queries * kv_heads, group, seen, sizes[0])
        cost += (
            batch * columns * (kv_heads * sizes[0] * (0.05 if is_q8 else 0.015) + 0.05 * queries)
        )
        return cost, (batch, queries, columns, seen, (group * kv_heads, kv_heads))

    batch, queries, columns, seen, heads = draw.affordable(shape)
    mask_shape = (draw.pick(1, batch), queries, columns)
    mask = draw_mask(draw, mask_shape, seen / max(columns, 1), overlaps=queries_share)
    is_wide = draw.chance(0.25)
    options = given(
        scale=draw.sometimes(0.02, -0.1, 0.2),
        softcap=draw.sometimes(2.0, 30.0),
        sinks=draw.sometimes(2 * torch.randn(heads[0]).to(torch.float32 if is_wide else dtype)),
    )
    call = plain = masked_call(dtype, mask, batch=batch, heads=heads, head_sizes=sizes, **options)
    if is_wide:
        q = torch.randn(call["q"].shape)
        call = call.replace(q=q, out=poisoned(*call["out"].shape, dtype=torch.float32))
        plain = plain.replace(q=q.to(dtype))
    if is_q8:
        (k, k_values), (v, v_values) = to_q8_0(call["k"]), to_q8_0(call["v"])
        call = draw.spaced(call.replace(k=k, v=v, row_format="q8_0"), "kv", alignment=2)
        plain = plain.replace(k=k_values, v=v_values)
    else:
        call = draw.spaced(call, "kv", alignment=16)
    if v_in_k:
        call, plain = (c.replace(v=c["k"][..., : c["v"].shape[-1]]) for c in (call, plain))
    call = draw.spaced(draw.spaced(call, ("q", "out"), alignment=16), ["mask"])

    def check(call):
        call.run_guarded()
        assert_masked(plain.replace(out=call["out"]))

    return Case(call, check, _compare_masked)


SPEC = Spec(
    samples={
        "masked_attention": lambda: _masked_attention(3, 3, 200),
        "masked_attention-long": lambda: _masked_attention(1, 1, 49152),
        "masked_attention-batch-long": lambda: _masked_batch(8, 1050),
        "masked_attention-wide-batch-long": lambda: _masked_batch(64, 140),
    },
    check=_check_masked,
    empty={
        "masked_attention-requests": lambda: masked_call(BF16, random_mask(0, 2, 8, density=1)),
        "masked_attention-queries": lambda: masked_call(BF16, random_mask(2, 0, 8, density=1)),
    },
    generator=_draw_case,
    share=4,
    other_kernels={
        "masked_attention-many-rows": lambda: _masked_batch(64, 8),
        "masked_attention-groups": lambda: _masked_batch(8, 192),
    },
    other_instances={
        **{
            f"masked_attention-{sizes[0]}-{heads}": partial(_masked, FP16, heads, sizes)
            for sizes in ((96, 96), (128, 96), (256, 256), (512, 512), (576, 512))
            for heads in (6, 20)
        },
        "masked_attention-groups-256": lambda: _masked(FP16, 8, (256, 256), queries=192),
        "masked_attention-q8_0": _masked_q8_0,
    },
    sanitized_long=("masked_attention-long",),
    own_inputs=("q", "k", "v"),
    bad_options=[
        ("masked_attention", "scale", math.nan),
        ("masked_attention", "softcap", -1),
    ],
    aligned={"masked_attention": ("q", "k", "v", "out")},
    overlaps=[("masked_attention", "out", "v")],
)
