"""All operations in one graph, compiled by Inductor."""

import pytest
import torch

from support.samples import FULLY_WRITTEN, SMALL, sample

pytestmark = pytest.mark.heavy


def run_all(given, allocating):
    return [call.run() for call in given] + [call.run_allocating() for call in allocating]


def test_compiled_calls_give_the_bits_of_eager_ones(device):
    calls = [[sample(name, device) for name in names] for names in (SMALL, FULLY_WRITTEN)]
    eager = run_all(*([call.clone() for call in group] for group in calls))
    compiled = torch.compile(run_all, fullgraph=True)(*calls)
    for call, expected in zip(compiled, eager, strict=True):
        call.assert_same_bits(expected)
