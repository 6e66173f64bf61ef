"""What the shared tests know of select_append."""

import dataclasses
import math

import torch

from specs.select_keys import BATCH_INDICES, draw_tokens, select_domain
from support.agreement import TIPPED_SHARE, assert_codes_alike, assert_rounded_alike
from support.backends import on_cpu
from support.call import Call
from support.compare import FLOAT32_ERROR, assert_same_bits
from support.draw import Case, given
from support.select_cache import Writer
from support.spec import Incomplete, Padding, Spec
from support.tensors import BF16, FP16, guarded, ints

# Samples and variants


@dataclasses.dataclass(frozen=True)
class AppendCall(Call):
    """A call of select_append, whose reference also needs the tokens of the calls before it."""

    writer: Writer | None = None


def _select_append(tokens, **options):
    lengths = torch.randint(10, 33, (3,)).tolist()
    writer = Writer(BF16, lengths, capacity=8, take_back=2, **options)
    pasts = (torch.tensor(lengths) - torch.tensor(tokens)).tolist()
    writer.call(pasts, pasts).run()
    call = writer.call(lengths, tokens, (0, 0 if isinstance(tokens, int) else 30 - sum(tokens)))
    return AppendCall(**vars(call), writer=writer)


# Reference


def _check_select_append(call):
    call.run_guarded()
    call.writer.check(call["seq_lens"].tolist())


# Bad input


def small_append(**options):
    return Writer(BF16, [8, 8], capacity=2).call([8, 8], 8).replace(**options)


# Random calls


def _compare_append(call, run):
    actual, expected = run(call), on_cpu(call)
    dtype, has_norm = call["keys"].dtype, call["norm_weight"] is not None
    if call.get("recent") is not None:
        assert_alike = assert_rounded_alike if has_norm else assert_same_bits
        assert_alike(actual["recent"], expected["recent"], "recent")
    # A token's tipped rounding shows in full where the others of its pool cancel it.
    noise = 4 * torch.finfo(dtype).eps if has_norm else FLOAT32_ERROR
    # A plain mean of 16-bit values often lies just between two others.
    is_mean = call["pool_size"] > 1 and call["gates"] is None and call["position_bias"] is None
    bounds = {"noise": noise, "share": 1 if is_mean else TIPPED_SHARE}
    if call["cache_scales"] is None:
        assert_rounded_alike(actual["cache"], expected["cache"], "cache", **bounds)
    else:
        pairs = ((each["cache"], each["cache_scales"][..., None]) for each in (actual, expected))
        assert_codes_alike(*pairs, dtype, ue8m0=call["ue8m0"], **bounds)


def _draw_case(draw):
    """The call under test continues from one that the CPU has run."""
    dtype, pool_size = draw.dtype(), draw.pick(1, 4, 4, draw.size(128))

    def shape():
        batch = draw.size(100)
        tokens = draw_tokens(draw, batch, draw.size(2000, pool_size))
        counts = [tokens] * batch if isinstance(tokens, int) else tokens
        pasts = [draw.pick(0, draw.size(3 * pool_size + 20)) for _ in counts]
        lengths = [past + count for past, count in zip(pasts, counts, strict=True)]
        if isinstance(tokens, int) and draw.chance(0.3):  # Left padding.
            pasts[0], lengths[0] = 0, draw.randint(0, tokens)
        return batch * (15 * max(lengths) + 400), (tokens, pasts, lengths)

    tokens, pasts, lengths = draw.affordable(shape)
    stages = [name for name in ("gates", "position_bias") if draw.chance()]
    stages += draw.pick([], ["norm_weight"], ["norm_weight", "norm_bias"])
    options = {"codes": draw.chance(), "page_size": draw.pick(None, draw.size(64))}
    if options["codes"]:
        options |= given(ue8m0=draw.chance(), amax_floor=draw.sometimes(3.0))
    writer = Writer(
        dtype,
        lengths,
        pool_size=pool_size,
        stages=stages,
        weight_type=draw.real(dtype),
        take_back=draw.pick(0, 3),
        **options,
    )
    if pool_size > 1 and draw.chance(0.3):
        writer.args |= {"slots": None, "recent": guarded(writer.args["recent"][: len(lengths)])}
    writer.call(pasts, pasts).run()
    call = writer.call(lengths, tokens, (draw.pick(0, 2), draw.pick(0, 9)))
    call = draw.spaced(call, ("keys", "gates", "cache", "recent"), alignment=16)
    call = draw.index_types(draw.spaced(call, ["cache_scales"]), *BATCH_INDICES, "slots")

    def check(call):
        call.run_guarded()
        writer.args |= {name: call[name] for name in call.updates}
        writer.check(lengths)

    return Case(call, check, _compare_append)


SPEC = Spec(
    samples={
        "select_append": lambda: _select_append(5),
        "select_append-packed": lambda: _select_append(
            torch.randint(10, (3,)).tolist(), codes=True, page_size=4, pages=7, hadamard=True
        ),
    },
    check=_check_select_append,
    empty={
        "select_append-requests": lambda: Writer(BF16, []).call([], 1),
        "select_append-tokens": lambda: Writer(BF16, [5, 8], codes=True).call([5, 8], [0, 0]),
    },
    generator=_draw_case,
    share=2,
    other_instances={"select_append-fp16": lambda: Writer(FP16, [9, 20]).call([9, 20], [9, 20])},
    has_outputs=False,
    padding=Padding(["slots"], {}),
    domain=select_domain,
    bad_elements=[
        (
            lambda: small_append(slots=ints([-1, 4])),
            "select_append: slots[1]: expected -1 to 3, got 4",
        ),
        (
            lambda: small_append(slots=ints([2, 2])),
            "select_append: slots[1]: expected a slot that request 0 does not have, got 2",
        ),
    ],
    bad_options=[
        ("select_append", "pool_size", -4),
        ("select_append", "norm_eps", math.nan),
        # In C, 0 stands for the default. In Python it must not silently do so.
        ("select_append", "pool_size", 0),
        ("select_append-packed", "amax_floor", 0),
    ],
    incomplete=[
        Incomplete("select_append", ("recent",), "recent", "slots"),
        Incomplete("select_append", ("norm_weight",), "norm_bias", "norm_weight"),
    ],
    any_last_stride=("cache_scales",),
    free_axes=[("cache", 1), ("page_table", 1), ("recent", 0), ("recent", 1)],
    aligned={"select_append": ("keys", "gates", "cache", "recent")},
    misalignment=2,
    overlaps=[
        ("select_append", "cache", "keys"),
        ("select_append", "recent", "gates"),
        ("select_append-packed", "cache", "cache_scales"),
    ],
)
