"""Shapes of gqa calls that reach each path through the GPU's kernels. All have 8 query heads.

The CPU has one path, so it runs only the small shapes.
"""

import pytest

from support.gqa import gqa_call, packed

_MIXED = [1, 37, 0, 1, 5, 18]

SMALL = {
    "decode": {"lengths": [5, 300, 0, 133], "heads": (8, 2)},
    "prefill": {"lengths": [37, 9, 170], "tokens": 37, "heads": (8, 2)},
    "packed": {"lengths": [140, 37, 20, 1, 70, 19], "counts": _MIXED, "heads": (8, 2)},
}

# With max_tokens, a packed batch takes the decode kernel.
_FEW_TOKENS = {"counts": [1, 4, 0, 1, 3, 2], "max_tokens": 4, "heads": (8, 2)}
_PACKED_DECODE = {"decode-packed": {"lengths": [140, 37, 20, 1, 70, 19], **_FEW_TOKENS}}

# A request's keys go to one block, to the blocks of a cluster, to several clusters, or, where it is
# long beside the others, to several shares.
LARGE = {
    "decode-blocks": {"lengths": [3, 16, 50] * 12, "heads": (8, 8)},
    "decode-tokens": {"lengths": [3, 16, 17, 700, 21], "tokens": 7, "heads": (8, 2)},
    "decode-clusters": {"lengths": [9001], "heads": (8, 1)},
    "decode-shares": {"lengths": [5, 20000, 300, 1], "tokens": 2, "heads": (8, 2)},
    "decode-packed-shares": {"lengths": [9, 20000, 20, 1, 70, 19], **_FEW_TOKENS},
    "prefill-steps": {"lengths": [700, 131, 1300], "tokens": 700, "heads": (8, 2)},
    "prefill-shares": {"lengths": [20000], "tokens": 40, "heads": (8, 2)},
    "packed-shares": {"lengths": [9001, 37, 20, 1, 6000, 19], "counts": _MIXED, "heads": (8, 2)},
}


def on_backends(small, large):
    """Parametrise ``shape``, by name, on both backends if it is small and else on the GPU."""
    on_cpu = [pytest.param("cpu", shape, id=f"cpu-{name}") for name, shape in small.items()]
    on_gpu = [
        pytest.param("cuda", shape, id=f"cuda-{name}", marks=pytest.mark.cuda)
        for name, shape in (small | large).items()
    ]
    return pytest.mark.parametrize(("device", "shape"), on_cpu + on_gpu)


each_kernel = on_backends(SMALL, _PACKED_DECODE)
each_path = on_backends(SMALL, _PACKED_DECODE | LARGE)


def most_tokens(shape):
    """Return each request's new tokens, unless the call has ``q_lens``."""
    return shape.get("counts", [min(length, shape.get("tokens", 1)) for length in shape["lengths"]])


def shaped_call(dtype, shape, **options):
    """Return a call of some shape, which is packed if it has the ``counts`` of new tokens."""
    shape = dict(shape)
    if "counts" in shape:
        shape |= packed(shape.pop("counts"), padding=(2, 3))
    return gqa_call(dtype, **shape | options)
