"""What the tests share: poisoned tensors, strict comparisons, and float64 references.

Each family's module has, per operation, a builder of random :class:`~support.call.Call` objects
and a checker that runs one against the formulas. New tensors go to torch's default device.
"""

import pytest

cuda_only = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.cuda)])
"""Restricts the ``device`` fixture to the GPU."""
