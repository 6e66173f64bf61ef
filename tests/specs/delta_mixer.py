"""What the shared tests know of delta_mixer."""

import math
from functools import partial

import torch

from onepass.delta import HEAD_SIZE
from specs.kda_prepare import INDICES, delta_domain, draw_flags, draw_history_layout
from support.agreement import assert_rows_within, differs
from support.backends import on_cpu
from support.compare import assert_equal, assert_same_bits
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
    without_norm,
    written_pool,
)
from support.draw import Case
from support.spec import Incomplete, Padding, Spec
from support.tensors import BF16, FP16, guarded, ints, poisoned

_CHECKPOINTS = ("checkpoint_tokens", "checkpoint_slots", "checkpoint_conv_slots")
_MIXER_HEAD_EDGES = (19, 24, 33, 66)  # Beyond each, a cluster has another shape or fewer fit.
OTHER_POOLS = {"state_type": FP16, "history_type": torch.float32}


# Samples and variants


def _delta_mixer():
    lengths = torch.randint(50, 100, (3,)).tolist()
    slots, conv_slots = (torch.randperm(10)[:9].int().view(3, 3) for _ in range(2))
    options = {
        "slots": slots[:, 0].clone(),
        "conv_slots": conv_slots[:, 0].clone(),
        "has_history": torch.rand(3) < 0.7,
        "checkpoint_tokens": 64 * torch.randint(2, (3, 2)) * (ints(lengths)[:, None] >= 64),
        "checkpoint_slots": slots[:, 1:].clone(),
        "checkpoint_conv_slots": conv_slots[:, 1:].clone(),
    }
    return mixer_call(
        BF16, lengths, heads=(2, 4), pool=10, spare_rows=300 - sum(lengths), **options
    )


def values_first(call):
    names = call.tensors.keys() & {"states", "draft_states"}
    return call.replace(**{name: call[name].mT for name in names})


# Bad input


def small_mixer(**options):
    return mixer_call(BF16, [70, 3], pool=4, **options)


def checkpointed(slots, conv_slots=None):
    """Return a prefill in slots 0 and 1 with a checkpoint after 64 tokens."""
    checkpoints = {"checkpoint_slots": slots, "checkpoint_conv_slots": conv_slots}
    return small_mixer(slots=ints([0, 1]), checkpoint_tokens=ints([[64], [-1]]), **checkpoints)


def padding_in_a_used_slot(build):
    return build(BF16, [1] * 4, pool=4, slots=ints([0, 0, 1, 1]), conv_slots=ints([0, -1, 1, 2]))


def half_stages(sample):
    """Return the refusals of a layer that has some of a stage's tensors, but not all."""
    reasons = {
        ("conv_states",): "conv_weight",
        ("conv_weight",): "conv_bias",
        ("conv_weight", "conv_bias"): "conv_states",
        tuple(NO_CONV): "conv_slots",
        ("a_log",): "dt_bias",
        ("a_log", "dt_bias"): "lower_bound",
        ("norm_weight",): "z",
    }
    return [Incomplete(sample, absent, absent[0], why, "none") for absent, why in reasons.items()]


# Random calls


def draw_layer(draw, build, lengths, heads, pool, **options):
    """Return a call with any of its stages, types and layouts."""
    dtype, form = draw.dtype(), draw.choice(FORMS)
    options |= {
        "scalar_gate": draw.chance(),
        "state_type": draw.pick(torch.float32, torch.float32, BF16, FP16),
        "history_type": draw.real(dtype),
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
    call = draw_history_layout(draw, draw.spaced(call, ["states"], alignment=16))
    if draw.chance(0.3):
        for name in call.tensors.keys() & {"states", "draft_states"}:
            *outer, keys, values = call[name].stride()
            call = call.replace(**{name: guarded(call[name], (*outer, values, keys))})
    return draw.index_types(call, *INDICES, *_CHECKPOINTS)


def _assert_heads_alike(actual, expected, name, errors, least_size=0.0):
    """Compare ``[..., rows, 128]``. A row that cancels is judged by its head's typical size."""
    row_error, head_error = (error + torch.finfo(actual.dtype).eps for error in errors)
    typical = expected.float().square().sum(-1).mean(-1, keepdim=True).sqrt().nan_to_num(0)
    least_size = typical.clamp(min=least_size)
    by_row = assert_rows_within(actual, expected, row_error, name, least_size=least_size)
    if by_row.numel() and by_row.shape[-1] >= 16:
        worst = by_row.square().mean(-1).sqrt().max()
        assert worst <= head_error, f"{name}: a head is off by {worst:.3g}"


def compare_layer(call, run, errors):
    """Compare the recurrence, and judge the norm by itself: it magnifies a row that cancels."""
    bare = without_norm(call)
    actual, expected = run(bare), on_cpu(bare)
    if call["conv_states"] is not None:
        histories = (written_pool(each, "conv_states") for each in (actual, expected))
        assert_same_bits(*histories, "conv_states")
    before, got, wanted = (written_pool(each, "states") for each in (call, actual, expected))
    is_stored = differs(wanted, before).flatten(1).any(1)
    assert_same_bits(got[~is_stored], before[~is_stored], "other states")
    _assert_heads_alike(got[is_stored], wanted[is_stored], "states", errors)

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
    compare_layer(call, run, (ROW_ERROR, HEAD_ERROR))


def _draw_case(draw):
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
    options |= {"has_history": draw_flags(draw, count), "spare_rows": draw.pick(0, 0, 5)}
    call = draw_layer(draw, mixer_call, lengths, heads, pool, **options)
    return Case(call, check_layer, _compare_mixer)


SPEC = Spec(
    samples={"delta_mixer": _delta_mixer},
    check=check_layer,
    empty={
        "delta_mixer-sequences": lambda: mixer_call(BF16, []),
        "delta_mixer-tokens": lambda: mixer_call(BF16, [0, 0]),
    },
    generator=_draw_case,
    share=3,
    other_instances={
        "delta_mixer-scalar": lambda: mixer_call(FP16, [70, 3], scalar_gate=True, state_type=BF16),
        "delta_mixer-other-pools": lambda: mixer_call(BF16, [2, 70], **OTHER_POOLS),
        "delta_mixer-values-first": lambda: values_first(mixer_call(BF16, [33])),
        **{
            f"delta_mixer-{n}": partial(mixer_call, BF16, [70], heads=(2, n))
            for n in (18, 24, 28, 34, 68)
        },
    },
    own_inputs=("q", "k", "v", "gate", "beta", "z"),
    padding=Padding(["slots"], {"out": 0}),
    domain=delta_domain,
    bad_elements=[
        (
            lambda: small_mixer(slots=ints([-1, 4])),
            "delta_mixer: slots[1]: expected -1 to 3, got 4",
        ),
        (
            lambda: small_mixer(conv_slots=ints([2, 2])),
            "delta_mixer: conv_slots[1]: expected a slot that sequence 0 does not write, got 2",
        ),
        (
            lambda: small_mixer(cu_seqlens=ints([0, 4, 3])),
            "delta_mixer: cu_seqlens[2]: expected at least 4, got 3",
        ),
        (
            lambda: checkpointed(ints([[4], [-1]])),
            "delta_mixer: checkpoint_slots[0, 0]: expected -1 to 3, got 4",
        ),
        (
            lambda: checkpointed(ints([[2], [-1]]), conv_slots=ints([[4], [-1]])),
            "delta_mixer: checkpoint_conv_slots[0, 0]: expected -1 to 3, got 4",
        ),
        (
            lambda: checkpointed(ints([[0], [-1]])),
            "delta_mixer: checkpoint_slots[0]: expected each slot at most once, got 0",
        ),
        (
            lambda: small_mixer(slots=ints([0, 3]), conv_states=poisoned(2, 512, 3, dtype=BF16)),
            "delta_mixer: slots[1]: expected -1 to 1, got 3",
        ),
        (
            lambda: checkpointed(ints([[1], [-1]])),
            "delta_mixer: slots[1]: expected a slot that sequence 0 does not write, got 1",
        ),
        (
            lambda: checkpointed(ints([[2], [-1]]), conv_slots=ints([[1], [-1]])),
            "delta_mixer: slots[1]: expected a slot that sequence 0 does not write, got 1",
        ),
        # Only the last sequence is refused, although sequence 1, which is padding, has slot 0 too.
        (
            lambda: padding_in_a_used_slot(mixer_call),
            "delta_mixer: slots[3]: expected a slot that sequence 2 does not write, got 1",
        ),
    ],
    bad_options=[
        ("delta_mixer", "scale", math.nan),
        ("delta_mixer", "lower_bound", 5),
        ("delta_mixer", "gate_activation", "relu"),
        # In C, 0 stands for the default. In Python it must not silently do so.
        ("delta_mixer", "lower_bound", 0),
        ("delta_mixer", "scale", 0),
    ],
    incomplete=half_stages("delta_mixer"),
    any_last_stride=("conv_states", "beta"),
    free_axes=[("conv_states", 0), ("states", 0)],
    aligned={"delta_mixer": ("states",)},
    misalignment=2,
    overlaps=[
        ("delta_mixer", "out", "v"),
        ("delta_mixer", "conv_states", "q"),
    ],
)
