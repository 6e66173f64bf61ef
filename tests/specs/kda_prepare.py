"""What the shared tests know of kda_prepare."""

import torch

from onepass.delta import HEAD_SIZE
from support.agreement import assert_rounded_alike
from support.backends import on_cpu
from support.compare import assert_same_bits
from support.delta import HISTORY, check_kda, kda_call
from support.draw import Case, given
from support.refusals import unaligned
from support.spec import Domain, Padding, Spec, slots_of
from support.tensors import BF16, FP16, guarded, ints, poisoned

INDICES = ("cu_seqlens", "slots", "dst_slots", "conv_slots", "accepted", "draft_rows")


# Samples and variants


def _kda_prepare():
    lengths = torch.randint(20, (4,)).tolist()
    slots, destinations = torch.randperm(9)[:8].int().chunk(2)
    options = {"slots": slots, "dst_slots": destinations, "bias": torch.randn(6 * 128)}
    return kda_call(BF16, lengths, heads=(2, 2), spare_rows=80 - sum(lengths), **options)


# Bad input


def delta_domain(call, argument):
    tokens = len(call["v"])
    if argument == "draft_rows":
        return slots_of(len(call["draft_states"]))
    if argument.endswith("slots"):
        in_states = "states" in call.args and "conv" not in argument
        return slots_of(len(call["states" if in_states else "conv_states"]))
    return {
        "cu_seqlens": Domain(0, tokens),
        "has_history": None,
        "accepted": Domain(1, call["slots"].shape[-1]),
        "checkpoint_tokens": Domain(-1, tokens),
    }[argument]


def small_kda(**options):
    return kda_call(BF16, [2, 3], pool=4, **options)


# Random calls


def draw_history_layout(draw, call):
    if (pool := call["conv_states"]) is None:
        return call
    slots, channels, columns = pool.shape
    spare = poisoned(slots, channels, draw.pick(0, 0, 2), dtype=pool.dtype)
    pool, columns = torch.cat((pool, spare), -1), columns + spare.shape[-1]
    strides = draw.pick(None, (channels * columns + 8, 1, channels))
    return call.replace(conv_states=guarded(pool, strides))


def draw_flags(draw, count):
    return (torch.rand(count) < 0.6).to(draw.pick(torch.bool, torch.int32, torch.int64))


def _compare_kda(call, run):
    actual, expected = run(call), on_cpu(call)
    assert_same_bits(actual["conv_states"], expected["conv_states"], "conv_states")
    for name in "qkv":
        is_normed = name != "v" and call["normalize_qk"]
        assert_rounded_alike(actual[name], expected[name], name, roundings=1 + is_normed)


def _draw_case(draw):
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
        has_history=draw_flags(draw, count),
        weight=torch.randn(channels, HISTORY + 1).to(draw.real(dtype)),
        bias=draw.sometimes(torch.randn(channels).to(draw.real(dtype))),
        activate=draw.chance(0.8),
        normalize_qk=draw.chance(0.8),
        history_type=draw.real(dtype),
    )
    call = kda_call(dtype, lengths, heads=heads, spare_rows=draw.pick(0, 0, 1, 9), **options)
    call = draw_history_layout(draw, draw.spaced(call, "xqkv"))
    return Case(draw.index_types(call, *INDICES), check_kda, _compare_kda)


SPEC = Spec(
    samples={"kda_prepare": _kda_prepare},
    check=check_kda,
    empty={
        "kda_prepare-sequences": lambda: kda_call(BF16, []),
        "kda_prepare-tokens": lambda: kda_call(BF16, [0, 0]),
    },
    generator=_draw_case,
    share=2,
    other_instances={
        "kda_prepare-unaligned": lambda: unaligned(kda_call(FP16, [1, 19, 0]), "x"),
        "kda_prepare-float32-pool": lambda: kda_call(BF16, [1, 19, 0], history_type=torch.float32),
    },
    own_inputs=("x",),
    padding=Padding(["slots"], {"q": 0, "k": 0, "v": 0}),
    domain=delta_domain,
    bad_elements=[
        (
            lambda: small_kda(slots=ints([-1, 4])),
            "kda_prepare: slots[1]: expected -1 to 3, got 4",
        ),
        (
            lambda: small_kda(dst_slots=ints([3, -2])),
            "kda_prepare: dst_slots[1]: expected -1 to 3, got -2",
        ),
        (
            lambda: small_kda(slots=ints([0, 1]), dst_slots=ints([2, 2])),
            "kda_prepare: dst_slots[1]: expected a slot that sequence 0 does not write, got 2",
        ),
        (
            lambda: small_kda(slots=ints([0, 1]), dst_slots=ints([1, 2])),
            "kda_prepare: slots[1]: expected a slot that sequence 0 does not write, got 1",
        ),
        (
            lambda: small_kda(cu_seqlens=ints([0, 5, 6])),
            "kda_prepare: cu_seqlens[2]: expected 0 to 5, got 6",
        ),
        (
            lambda: small_kda(cu_seqlens=ints([0, 4, 3])),
            "kda_prepare: cu_seqlens[2]: expected at least 4, got 3",
        ),
        # Only the bad last slot is refused, although the empty sequences 1 and 2 share slot 0.
        (
            lambda: small_kda(
                cu_seqlens=ints([0, 3, 3, 3, 5]),
                slots=ints([1, 0, 0, 1]),
                has_history=ints([1] * 4),
            ),
            "kda_prepare: slots[3]: expected a slot that sequence 0 does not write, got 1",
        ),
    ],
    unallocatable=[
        (lambda: small_kda(qk_heads=2).run_allocating(), ("kda_prepare", "qk_heads", "1 to 1", 2)),
        (
            lambda: small_kda(heads=(1, 2), qk_heads=None).run_allocating(),
            ("kda_prepare", "x", 384, 512),
        ),
    ],
    any_last_stride=("conv_states",),
    free_axes=[("conv_states", 0)],
    overlaps=[
        ("kda_prepare", "v", "x"),
        ("kda_prepare", "q", "k"),
        ("kda_prepare", "conv_states", "x"),
    ],
)
