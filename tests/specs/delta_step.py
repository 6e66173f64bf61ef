"""What the shared tests know of delta_step."""

import math

import torch

from specs.delta_mixer import (
    OTHER_POOLS,
    compare_layer,
    draw_layer,
    half_stages,
    padding_in_a_used_slot,
    values_first,
)
from specs.kda_prepare import delta_domain
from support.compare import FLOAT32_ERROR
from support.delta_layer import NO_CONV, check_layer, drafts_call, step_call, with_low_rank
from support.draw import MULTIPROCESSORS, Case
from support.spec import Incomplete, Padding, Spec
from support.tensors import BF16, FP16, ints, poisoned

# Samples and variants


def _delta_step():
    lengths = torch.randint(1, 4, (3,)).tolist()
    options = {"width": 3, "spare_rows": 10 - sum(lengths), "conv_slots": torch.randperm(3)}
    return step_call(BF16, lengths, heads=(2, 4), **options)


def _delta_step_checkpoints():
    own, saved = torch.randperm(8).int()[:6, None].chunk(2)
    options = {"slots": own.clone(), "checkpoint_slots": saved.clone(), "accepted": None}
    return step_call(BF16, [1] * 3, heads=(2, 4), pool=8, cu_seqlens=None, **options)


def _delta_step_drafts():
    lengths = torch.randint(1, 4, (3,)).tolist()
    return drafts_call(BF16, lengths, heads=(2, 4), width=3, spare_rows=10 - sum(lengths))


# Bad input


def small_step(**options):
    return step_call(BF16, [2, 2], pool=4, **options)


def small_drafts(**options):
    return drafts_call(BF16, [2, 2], pool=4, rows=3, **options)


# Random calls


def _compare_step(call, run):
    """All is float32 but the convolution's result, whose rounding may tip."""
    convolves = call["conv_weight"] is not None
    error = 4 * (torch.finfo(call["q"].dtype).eps if convolves else FLOAT32_ERROR)
    compare_layer(call, run, (error, error / 4))


def _draw_case(draw):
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
    build = draw.pick(step_call, step_call, step_call, drafts_call)
    if build is drafts_call:
        del options["accepted"]
        options["slots"] = draw.spoil_(torch.randint(pool, (count,)), -1)
        options["draft_rows"] = draw.spoil_(torch.randperm(count + 1)[1:].clone(), -1)
    elif width == 1 and "conv_slots" not in options and draw.chance():
        options["checkpoint_slots"] = draw.spoil_(pool + torch.randperm(count)[:, None], -1)
        pool += count
    call = draw_layer(draw, build, lengths, heads, pool, **options)
    gates = [name for name in ("gate", "z") if call[name] is not None and call[name].dim() == 3]
    if names := [name for name in gates if draw.chance(0.3)]:
        call = with_low_rank(call, names, is_shared=draw.chance(0.7))
        call = draw.spaced(call, (*names, "gate_weight", "z_weight"), alignment=16)
    return Case(call, check_layer, _compare_step)


SPEC = Spec(
    samples={
        "delta_step": _delta_step,
        "delta_step-checkpoints": _delta_step_checkpoints,
        "delta_step-drafts": _delta_step_drafts,
        "delta_step-low-rank": lambda: with_low_rank(_delta_step()),
    },
    check=check_layer,
    empty={
        "delta_step-requests": lambda: step_call(BF16, [], width=1, cu_seqlens=None),
        "delta_step-tokens": lambda: step_call(BF16, [0, 0], width=2),
        "delta_step-no-drafts": lambda: drafts_call(BF16, [], width=2, cu_seqlens=None),
    },
    generator=_draw_case,
    share=2,
    other_instances={
        "delta_step-one": lambda: step_call(FP16, [1, 1], scalar_gate=True, state_type=BF16),
        "delta_step-other-pools": lambda: step_call(BF16, [3, 1], **OTHER_POOLS),
        "delta_step-values-first": lambda: values_first(step_call(BF16, [8, 2])),
        "delta_step-drafts-values-first": lambda: values_first(
            drafts_call(FP16, [8, 2], state_type=BF16)
        ),
        "delta_step-unsplit": lambda: step_call(BF16, [1] * 9, heads=(8, 8)),
        "delta_step-unsplit-low-rank": lambda: with_low_rank(
            drafts_call(FP16, [2] * 9, heads=(8, 8))
        ),
        "delta_step-long": lambda: step_call(BF16, [1] * 17, heads=(64, 64)),
    },
    own_inputs=("q", "k", "v", "gate", "beta", "z"),
    padding=Padding(["slots"], {"out": 0}),
    domain=delta_domain,
    bad_elements=[
        (
            lambda: small_step(
                slots=ints([[0, 3], [2, 1]]), conv_states=poisoned(2, 512, 4, dtype=BF16)
            ),
            "delta_step: slots[1]: expected a first slot within conv_states' 2, got 2",
        ),
        (
            lambda: small_step(
                slots=ints([[0, 1], [2, 0]]), cu_seqlens=ints([0, 2, 3]), accepted=ints([1, 2])
            ),
            "delta_step: slots[1]: expected a slot that sequence 0 does not write, got 0",
        ),
        (
            lambda: small_step(accepted=ints([1, 0])),
            "delta_step: accepted[1]: expected 1 to 2, got 0",
        ),
        (
            lambda: small_step(slots=ints([[0, 1], [2, 1]])),
            "delta_step: slots[1]: expected a slot that sequence 0 does not write, got 1",
        ),
        (
            lambda: small_step(conv_slots=ints([2, 2])),
            "delta_step: conv_slots[1]: expected a slot that sequence 0 does not write, got 2",
        ),
        (
            lambda: small_step(cu_seqlens=ints([0, 1, 4])),
            "delta_step: cu_seqlens[2]: expected at most 3, got 4",
        ),
        (
            lambda: small_drafts(draft_rows=ints([0, 3])),
            "delta_step: draft_rows[1]: expected -1 to 2, got 3",
        ),
        (
            lambda: small_drafts(draft_rows=ints([2, 2])),
            "delta_step: draft_rows[1]: expected a slot that sequence 0 does not write, got 2",
        ),
        (
            lambda: small_drafts(slots=ints([0, 2]), conv_states=poisoned(2, 512, 3, dtype=BF16)),
            "delta_step: slots[1]: expected a first slot within conv_states' 2, got 2",
        ),
        (
            lambda: step_call(BF16, [1, 1], slots=ints([0, 1]), checkpoint_slots=ints([[4], [2]])),
            "delta_step: checkpoint_slots[0, 0]: expected -1 to 3, got 4",
        ),
        # Only the last sequence is refused, although sequence 1, which is padding, has slot 0 too.
        (
            lambda: padding_in_a_used_slot(step_call),
            "delta_step: slots[3]: expected a slot that sequence 2 does not write, got 1",
        ),
    ],
    bad_options=[
        ("delta_step", "lower_bound", -math.inf),
        ("delta_step", "norm_eps", -1),
        # In C, 0 stands for the default. In Python it must not silently do so.
        ("delta_step", "scale", 0),
    ],
    incomplete=[
        *half_stages("delta_step"),
        Incomplete("delta_step-drafts", ("draft_rows",), "draft_rows", "draft_states", "none"),
        Incomplete(
            "delta_step-drafts", ("draft_conv_states",), "draft_conv_states", "conv_weight", "none"
        ),
        Incomplete("delta_step-drafts", tuple(NO_CONV), "conv_weight", "draft_conv_states", "none"),
        Incomplete("delta_step-low-rank", ("z",), "z", "z_weight", "none"),
    ],
    product_weights=("gate_weight", "z_weight"),
    any_last_stride=("conv_states", "draft_conv_states", "beta"),
    free_axes=[("conv_states", 0), ("states", 0), ("slots", 1)],
    aligned={
        "delta_step": ("states",),
        "delta_step-drafts": ("draft_states",),
        "delta_step-low-rank": ("gate_weight", "z_weight"),
    },
    misalignment=2,
    overlaps=[
        ("delta_step", "out", "z"),
        ("delta_step", "out", "states"),
        ("delta_step-low-rank", "out", "gate_weight"),
        ("delta_step-drafts", "draft_states", "states"),
        ("delta_step-drafts", "draft_conv_states", "conv_states"),
    ],
)
