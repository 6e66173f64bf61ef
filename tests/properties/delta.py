"""Cases of kda_prepare, delta_mixer and delta_step."""

import torch

from onepass.delta import HEAD_SIZE
from properties.agreement import assert_rounded_alike, assert_rows_within, differs
from properties.backends import on_cpu
from properties.draw import MULTIPROCESSORS, Case, given
from support.compare import FLOAT32_ERROR, assert_equal, assert_same_bits
from support.delta import HISTORY, check_kda, kda_call
from support.delta_layer import (
    CHUNK,
    FORMS,
    HEAD_ERROR,
    NO_CONV,
    NO_NORM,
    ROW_ERROR,
    assert_normed,
    check_layer,
    mixer_call,
    step_call,
)
from support.tensors import guarded, poisoned

_INDICES = ("cu_seqlens", "slots", "dst_slots", "conv_slots", "accepted")
_CHECKPOINTS = ("checkpoint_tokens", "checkpoint_slots", "checkpoint_conv_slots")
_MIXER_HEAD_EDGES = (19, 24, 33, 66)  # Beyond each, a cluster has another shape or fewer fit.


def _draw_history_layout(draw, call):
    if (pool := call["conv_states"]) is None:
        return call
    slots, channels, columns = pool.shape
    spare = poisoned(slots, channels, draw.pick(0, 0, 2), dtype=pool.dtype)
    pool, columns = torch.cat((pool, spare), -1), columns + spare.shape[-1]
    strides = draw.pick(None, (channels * columns + 8, 1, channels))
    return call.replace(conv_states=guarded(pool, strides))


def _draw_flags(draw, count):
    return (torch.rand(count) < 0.6).to(draw.pick(torch.bool, torch.int32, torch.int64))


def _compare_kda(call, run):
    actual, expected = run(call), on_cpu(call)
    assert_same_bits(actual["conv_states"], expected["conv_states"], "conv_states")
    for name in "qkv":
        is_normed = name != "v" and call["normalize_qk"]
        assert_rounded_alike(actual[name], expected[name], name, roundings=1 + is_normed)


def kda_prepare(draw):
    def shape():
        qk_heads = draw.size(17)
        heads, longest = (qk_heads, qk_heads * draw.pick(1, 1, 2, 3)), draw.size(600, least=4)
        lengths = [draw.size(longest, HISTORY, least=0) for _ in range(draw.size(70))]
        rows = sum(lengths) + 4 * len(lengths)
        return 12 * rows * (2 * qk_heads + heads[1]), (heads, lengths)

    dtype, (heads, lengths) = draw.dtype(), draw.affordable(shape)
    count, channels = len(lengths), (2 * heads[0] + heads[1]) * HEAD_SIZE
    pool = 2 * count + 1
    slots, others = torch.randperm(pool)[1:].view(2, count)
    options = given(
        slots=draw.spoil_(slots.clone(), -1),
        dst_slots=draw.sometimes(draw.spoil_(others.where(torch.rand(count) < 0.7, slots), -1)),
        has_history=_draw_flags(draw, count),
        weight=torch.randn(channels, HISTORY + 1).to(draw.real(dtype)),
        bias=draw.sometimes(torch.randn(channels).to(draw.real(dtype))),
        activate=draw.chance(0.8),
        normalize_qk=draw.chance(0.8),
    )
    call = kda_call(dtype, lengths, heads=heads, spare_rows=draw.pick(0, 0, 1, 9), **options)
    call = _draw_history_layout(draw, draw.spaced(call, "xqkv"))
    return Case(draw.index_types(call, *_INDICES), check_kda, _compare_kda)


def _draw_layer(draw, build, lengths, heads, pool, **options):
    """Return a call with any of its stages, types and layouts."""
    dtype, form = draw.dtype(), draw.choice(FORMS)
    options |= {
        "scalar_gate": draw.chance(),
        "state_type": draw.pick(torch.float32, torch.float32, torch.bfloat16),
        "normalize_qk": draw.chance(0.8),
        "activate_beta": draw.chance(0.8),
        "scale": draw.pick(HEAD_SIZE**-0.5, HEAD_SIZE**-0.5, 1.0),
        "norm_eps": draw.pick(1e-6, 1e-3),
        "gate_activation": draw.pick("silu", "sigmoid"),
    }
    options |= draw.pick({}, {}, {"z": None}, NO_NORM)
    options |= draw.pick({}, {}, {}, {"dt_bias": None})
    options |= {"lower_bound": -1.5} if form == "bounded" and draw.chance(0.3) else {}
    if "conv_slots" not in options:
        options |= draw.pick({}, {"conv_bias": None}, NO_CONV)
    call = build(dtype, lengths, heads=heads, form=form, pool=pool, **options)

    reals = ("gate", "beta", "conv_weight", "conv_bias", "a_log", "dt_bias", "norm_weight")
    types = {name: draw.real(dtype) for name in reals}
    call = call.replace(**{n: call[n].to(types[n]) for n in reals if call[n] is not None})
    call = draw.spaced(call, ("q", "k", "v", "gate", "beta", "z", "out"))
    call = _draw_history_layout(draw, draw.spaced(call, ["states"], alignment=16))
    if draw.chance(0.3):
        *outer, keys, values = call["states"].stride()
        call = call.replace(states=guarded(call["states"], (*outer, values, keys)))
    return draw.index_types(call, *_INDICES, *_CHECKPOINTS)


def _assert_heads_alike(actual, expected, name, errors, least_size=0.0):
    """Compare ``[..., rows, 128]``. A row that cancels is judged by its head's typical size."""
    row_error, head_error = (error + torch.finfo(actual.dtype).eps for error in errors)
    typical = expected.float().square().sum(-1).mean(-1, keepdim=True).sqrt().nan_to_num(0)
    least_size = typical.clamp(min=least_size)
    by_row = assert_rows_within(actual, expected, row_error, name, least_size=least_size)
    if by_row.numel() and by_row.shape[-1] >= 16:
        worst = by_row.square().mean(-1).sqrt().max()
        assert worst <= head_error, f"{name}: a head is off by {worst:.3g}"


def _compare_layer(call, run, errors):
    """Compare the recurrence, and judge the norm by itself: it magnifies a row that cancels."""
    bare = call.replace(**NO_NORM)
    actual, expected = run(bare), on_cpu(bare)
    if call["conv_states"] is not None:
        assert_same_bits(actual["conv_states"], expected["conv_states"], "conv_states")
    is_stored = differs(expected["states"], call["states"]).flatten(1).any(1)
    assert_same_bits(actual["states"][~is_stored], call["states"][~is_stored], "other states")
    states = (each["states"][is_stored] for each in (actual, expected))
    _assert_heads_alike(*states, "states", errors)

    o, is_live = actual["out"], (expected["out"] != 0).flatten(1).any(1)
    assert_equal(o[~is_live], 0, "rows in no sequence")
    # A first token's row is q . k times its value, so in a short call all of a head can cancel.
    by_head = (each[is_live].transpose(0, 1) for each in (o, expected["out"]))
    _assert_heads_alike(*by_head, "o", errors, least_size=0.4 * call["scale"])

    if call["norm_weight"] is not None:
        whole = run(call)
        for name in call.tensors.keys() & {*call.updates}:
            assert_same_bits(whole[name], actual[name], f"{name} with the norm")
        assert_normed(whole["out"][is_live], o[is_live], call, is_live)
        assert_equal(whole["out"][~is_live], 0, "normed rows in no sequence")


def _compare_mixer(call, run):
    _compare_layer(call, run, (ROW_ERROR, HEAD_ERROR))


def _compare_step(call, run):
    """All is float32 but the convolution's result, whose rounding may tip."""
    convolves = call["conv_weight"] is not None
    error = 4 * (torch.finfo(call["q"].dtype).eps if convolves else FLOAT32_ERROR)
    _compare_layer(call, run, (error, error / 4))


def delta_mixer(draw):
    checkpoints = draw.pick(0, 0, 1, 2)

    def shape():
        group = draw.pick(1, 1, 2, 3, 4)
        qk_heads = -(-draw.size(70, *_MIXER_HEAD_EDGES) // group)
        longest = draw.size(1100, 32, CHUNK, least=16)
        lengths = [longest] + [draw.size(longest, least=0) for _ in range(draw.size(40) - 1)]
        draw.shuffle(lengths)
        cost = qk_heads * group * (45 * sum(lengths) + 450 * (len(lengths) * (1 + checkpoints) + 1))
        return cost, ((qk_heads, qk_heads * group), lengths)

    heads, lengths = draw.affordable(shape)
    if draw.chance(0.15):
        v_heads = draw.choice(_MIXER_HEAD_EDGES) + draw.pick(0, 1, 1)
        heads = (draw.pick(v_heads, v_heads // 2 if v_heads % 2 == 0 else 1), v_heads)
        lengths = [draw.size(4000 // v_heads, least=33), *[draw.size(9)] * draw.pick(0, 1)]
    count = len(lengths)
    pool = count * (1 + checkpoints) + 1

    def draw_slots(own, saved):
        slots = draw.spoil_(torch.randperm(pool)[1:].clone(), -1).view(count, -1)
        return {own: slots[:, 0].clone()} | ({saved: slots[:, 1:].clone()} if checkpoints else {})

    options = draw_slots("slots", "checkpoint_slots")
    if draw.chance(0.25):
        options |= draw_slots("conv_slots", "checkpoint_conv_slots")
    if checkpoints:
        choices = torch.tensor(lengths)[:, None] // CHUNK + 1
        tokens = CHUNK * (torch.randint(2**20, (count, checkpoints)) % choices)
        options["checkpoint_tokens"] = draw.spoil_(tokens, -1)
    options |= {"has_history": _draw_flags(draw, count), "spare_rows": draw.pick(0, 0, 5)}
    call = _draw_layer(draw, mixer_call, lengths, heads, pool, **options)
    return Case(call, check_layer, _compare_mixer)


def delta_step(draw):
    def shape():
        width, group = draw.pick(1, 1, draw.randint(2, 8)), draw.pick(1, 1, 2, 2, 3, 4, 5, 8)
        # A head has four blocks, then two, then one, and at last the blocks start in groups.
        all_heads = draw.size(280, MULTIPROCESSORS // 4, MULTIPROCESSORS // 2, MULTIPROCESSORS)
        qk_heads = draw.size(max(min(all_heads // group, 16), 1))
        count = -(-all_heads // (qk_heads * group))
        return 500 * qk_heads * group * (count * width + 1), (
            width,
            (qk_heads, qk_heads * group),
            count,
        )

    width, heads, count = draw.affordable(shape)
    if width == 1 and draw.chance(0.08):
        count = draw.randint(MULTIPROCESSORS, 2 * MULTIPROCESSORS + 20) // heads[1] + 1
    pool, lengths = count * width + 1, [width] * count
    slots = draw.spoil_(torch.randperm(pool)[1:].clone(), -1).view(count, width)
    accepted = torch.randint(1, width + 1, (count,))
    options = {"width": width, "accepted": draw.pick(accepted, accepted, None)}
    options["slots"] = slots[:, 0] if width == 1 and draw.chance() else slots
    if draw.chance():
        lengths = [draw.pick(width, width, draw.randint(0, width)) for _ in lengths]
        options["spare_rows"] = draw.pick(0, 3)
    else:
        options["cu_seqlens"] = None
    if draw.chance(0.25):
        options["conv_slots"] = draw.spoil_(torch.randperm(pool)[:count].clone(), -1)
    call = _draw_layer(draw, step_call, lengths, heads, pool, **options)
    return Case(call, check_layer, _compare_step)
