"""What the shared tests know of mask_to_indices."""

from functools import partial

from specs.masked_attention import draw_mask
from support.agreement import compare_bits
from support.attention import check_indices, indices_call, random_mask
from support.draw import Case
from support.spec import Spec

# Samples and variants


def _indices(columns, group):
    return indices_call(random_mask(9, columns, density=0.1), 20, group)


# Random calls


def _draw_case(draw):
    def shape():
        # A cluster grows by a block at multiples of the first two, and takes passes from the last.
        rows, columns = draw.size(300), draw.size(600_000, 4096, 16384, 2**19, least=0)
        return 0.04 * rows * columns, (rows, columns)

    rows, columns = draw.affordable(shape)
    seen = draw.size(max(columns, 1))
    mask = draw_mask(draw, (rows, columns), seen / max(columns, 1))
    capacity = draw.pick(seen, draw.size(2 * seen))
    call = indices_call(mask, capacity, draw.pick(1, draw.size(rows + 1)))
    return Case(draw.spaced(call, ("mask", "indices")), check_indices, compare_bits)


SPEC = Spec(
    samples={
        "mask_to_indices": lambda: indices_call(random_mask(5, 200, density=0.1), 50, group=2),
        "mask_to_indices-long": lambda: indices_call(random_mask(1, 49152, density=0.04), 2048),
    },
    check=check_indices,
    empty={"mask_to_indices": lambda: indices_call(random_mask(0, 8, density=1), 4)},
    generator=_draw_case,
    share=1,
    other_instances={
        **{
            f"mask_to_indices-{columns}-{group}": partial(_indices, columns, group)
            for columns in (256, 301)
            for group in (1, 8)
        }
    },
    sanitized_long=("mask_to_indices-long",),
    own_inputs=("mask",),
    bad_options=[
        ("mask_to_indices", "group", 0),
        ("mask_to_indices", "capacity", -1),
    ],
    free_axes=[("mask", 1)],
    overlaps=[("mask_to_indices", "indices", "counts")],
)
