"""Random choices that favour the edges of tiles, within a budget for the CPU backend's time."""

import itertools
import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch

from support.call import Call
from support.tensors import guarded

MULTIPROCESSORS = 132
"""Those of an H100. Most of the plans' thresholds depend on their number."""

# How many shapes are drawn, of which the costliest is taken, and the microseconds it may cost.
_EFFORTS = {(1, 20_000): 0.45, (4, 50_000): 0.4, (12, 300_000): 0.15}


class Case(NamedTuple):
    call: Call
    check: Callable  # check(call) runs it, and judges it by float64.
    compare: Callable  # compare(call, run) judges the backend behind `run` by the CPU's results.


def given(**options):
    """Return the options that are not None."""
    return {name: value for name, value in options.items() if value is not None}


class Draw(random.Random):
    def chance(self, probability=0.5):
        return self.random() < probability

    def pick(self, *values):
        return self.choice(values)

    def sometimes(self, *values):
        """Return one of the values, or more often None."""
        return self.choice(values) if self.chance(0.35) else None

    def dtype(self):
        return self.pick(torch.float16, torch.bfloat16)

    def real(self, dtype):
        """Return a type for the weights that go with an activation type."""
        return self.pick(dtype, torch.float32)

    def size(self, most, *edges, least=1, step=1):
        """Return a multiple of ``step``, of any magnitude alike.

        Most lie at or beside a power of two, three times one, or one of ``edges``.
        """
        lowest, highest = -(-least // step), most // step
        count = int(max(lowest, 1) * ((highest + 1) / max(lowest, 1)) ** self.random())
        if edges and self.chance(0.2):
            count = self.choice(edges) // step + self.pick(-1, 0, 1)
        elif lowest == 0 and self.chance(0.03):
            count = 0
        elif self.chance(0.6):
            power = 1 << round(math.log2(count))
            count = self.pick(power, power, 3 * power // 4) + self.pick(-1, 0, 1)
            count = max(count, 1)
        return step * min(max(count, lowest), highest)

    def affordable(self, draw_shape):
        """Call ``draw_shape`` for microseconds of CPU time and a shape, until one is in budget."""
        ((tries, budget),) = self.choices(list(_EFFORTS), _EFFORTS.values())
        drawn = (draw_shape() for _ in itertools.count())
        shapes = itertools.islice((each for each in drawn if each[0] <= budget), tries)
        return max(shapes, key=lambda each: each[0])[1]

    def axes(self, rows):
        """Return one or two axes that hold this many rows."""
        outer = self.choice([count for count in range(1, 9) if rows % count == 0])
        return self.pick((rows,), (outer, rows // outer))

    def spaced(self, call, names, *, alignment=1, axes=None):
        """Return a call in which some of these tensors have poison between their rows.

        Rows start at multiples of ``alignment`` bytes. ``axes`` may limit which strides grow.
        """
        keeps_vectors = self.chance(0.7)  # One odd row takes a whole call off its fast path.

        def spaced(tensor):
            unit = max((16 if keeps_vectors else alignment) // tensor.element_size(), 1)
            strides, span = [1], tensor.shape[-1]
            for axis in range(-2, -tensor.dim() - 1, -1):
                if axis == -2 or axes is None or axis in axes:
                    span += -span % unit + unit * self.pick(0, 1, 3)
                strides.insert(0, max(span, 1))
                span *= tensor.shape[axis]
            return guarded(tensor, strides, unit * self.pick(0, 1))

        chosen = [name for name in names if call.get(name) is not None and self.chance(0.3)]
        return call.replace(**{name: spaced(call[name]) for name in chosen})

    def index_types(self, call, *names):
        """Return a call in which each of these index tensors is int32 or int64."""
        present = [name for name in names if call.get(name) is not None]
        return call.replace(**{n: call[n].to(self.pick(torch.int32, torch.int64)) for n in present})

    def spoil_(self, tensor, *values):
        """Now and then, put bad values into a few places of a contiguous index tensor."""
        if tensor is not None and tensor.numel() and self.chance(0.2):
            for _ in range(self.size(1 + tensor.numel() // 8)):
                tensor.view(-1)[self.randrange(tensor.numel())] = self.choice(values)
        return tensor

    def quantizer(self):
        layout = self.pick("row_major", "column_major", "tma_aligned", "packed")
        options = {"scale_layout": layout, "ue8m0": layout == "packed" or self.chance()}
        return options | given(amax_floor=self.sometimes(1e-4, 3.0))
