"""The experts on rows that are already grouped, in DeepEP's two layouts."""

import math

import pytest
import torch

from support import cuda_only
from support.compare import assert_equal, assert_same_bits
from support.moe import FORMATS, as_moe, check_grouped, grouped_call, row_experts
from support.reports import reported
from support.tensors import BF16, guarded, ints

pytestmark = pytest.mark.usefixtures("default_device")

COUNTS = [3, 0, 130, 16, 0]
SHAPE = (256, 128)

each_format = pytest.mark.parametrize("form", FORMATS)
each_layout = pytest.mark.parametrize(
    "layout", [{"room": 130}, {"alignment": 16}], ids=["counts", "ends"]
)


@each_format
@each_layout
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
def test_exact_sums(dtype, form, layout, weighted):
    check_grouped(grouped_call(dtype, COUNTS, SHAPE, form, weighted=weighted, limit=10.0, **layout))


@cuda_only
@each_format
@pytest.mark.parametrize("layout", [{"room": 700}, {}], ids=["counts", "ends"])
@pytest.mark.parametrize("shape", [(128, 384), (768, 256)], ids=str)
def test_any_number_of_row_and_column_tiles(form, layout, shape):
    counts = [1, 32, 33, 0, 64, 65, 128, 256, 300, 700]
    check_grouped(grouped_call(BF16, counts, shape, form, **layout))


@pytest.mark.parametrize("layout", [{"room": 2}, {"alignment": 2}], ids=["counts", "ends"])
@cuda_only
def test_the_most_experts(layout):
    counts = [2 * (expert % 93 == 0) for expert in range(1024)]
    check_grouped(grouped_call(BF16, counts, (128, 128), **layout))


@pytest.mark.parametrize("alignment", [1, 3, 128])
def test_ends_are_rounded_up_to_the_alignment(alignment):
    check_grouped(grouped_call(BF16, [0, 5, 128, 0, 0, 1], (128, 128), alignment=alignment))


def test_an_expert_without_rows_may_repeat_the_end_before_it():
    call = grouped_call(BF16, [3, 0, 0, 2, 0], (128, 128), alignment=8, rows=10)
    assert call["ends"].tolist() == [3, 8, 8, 10, 16]  # The last lies beyond the rows.
    repeating = call.clone().replace(ends=ints([3, 3, 3, 10, 10]))
    check_grouped(call)
    assert_same_bits(repeating.run()["out"], call["out"])


@each_layout
@pytest.mark.parametrize("is_column_major", [False, True], ids=["row-major", "column-major"])
def test_fp8_rows(dtype, layout, is_column_major):
    """With counts, each expert has a column-major matrix of scales, as in DeepEP."""
    call = grouped_call(dtype, COUNTS, (384, 128), coded=True, **layout)
    if is_column_major:
        call = call.replace(x_scales=guarded(call["x_scales"].mT.contiguous().mT))
    check_grouped(call)


@each_layout
def test_16_bit_weights(dtype, layout):
    call = grouped_call(dtype, COUNTS, SHAPE, weighted=True, **layout)
    check_grouped(call.replace(weights=guarded(call["weights"].to(dtype))))


@each_format
@each_layout
def test_in_place_it_leaves_the_garbage_in_unused_rows(form, layout):
    call = grouped_call(BF16, COUNTS, SHAPE, form, **layout)
    is_used = (row_experts(call) >= 0)[..., None]
    garbage = torch.randint(-(2**15), 2**15, call["x"].shape, dtype=torch.int16).view(BF16)
    x = call["x"].where(is_used, garbage)
    call.replace(x=x, out=x).run()
    assert_same_bits(x, call.run()["out"].where(is_used, garbage))


@each_format
@each_layout
def test_without_out_it_gives_the_result_of_moe(form, layout):
    """Both give zeros for the rows of no expert."""
    call = grouped_call(BF16, COUNTS, SHAPE, form, weighted=True, **layout)
    assert_equal(call.run_allocating()["out"].flatten(0, -2), as_moe(call).run()["out"])


@pytest.mark.parametrize(
    ("argument", "values"),
    [
        ("counts", [2, -1, 2]),
        ("counts", [2, 9, 2]),
        ("counts", [2, 2**32 + 1, 2]),
        ("ends", [2, 1, 10]),
        ("ends", [2, 3, 10]),  # Between the end before it and its own start.
        ("ends", [2, 14, 14]),
        ("ends", [2, 2**32 + 6, 10]),
    ],
    ids=str,
)
def test_a_bad_count_or_end_is_reported_and_makes_every_row_nan(device, argument, values):
    layout = {"room": 8} if argument == "counts" else {"alignment": 4}
    call = grouped_call(BF16, [2, 2, 2], SHAPE, **layout)
    call = call.replace(**{argument: ints(values, torch.int64)})
    call["out"].zero_()
    with reported(device, f"grouped_ffn.* {argument}"):
        call.run_guarded()
    assert_equal(call["out"], math.nan if device == "cuda" else 0)


@cuda_only
@pytest.mark.parametrize(("form", "coded"), [("fp8", False), ("fp8", True), ("mxfp4", False)])
@pytest.mark.parametrize("key", ["room", "alignment"])
def test_an_expert_may_lie_across_two_chunks(form, coded, key):
    """The GPU takes the 270,000 rows in two halves, which divides the middle expert."""
    layout = {key: 54_000, "rows": 270_000}
    counts = [100, 1, 27_200, 5, 300]
    check_grouped(
        grouped_call(BF16, counts, (128, 128), form, coded=coded, weighted=True, **layout)
    )


@cuda_only
@each_format
def test_a_tiny_gpu_gives_the_same_bits(gpu_limits, form):
    call = grouped_call(BF16, [300, 1, 0, 129], (768, 384), form)
    limited = call.clone()
    check_grouped(call)
    gpu_limits(2, 2)
    assert_same_bits(limited.run()["out"], call["out"])
