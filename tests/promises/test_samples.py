"""The specs, which enrol an operation in the shared tests, leave nothing out."""

import re
from pathlib import Path

import pytest
import torch

from onepass._native import compute_capability
from specs import SPECS, all_named
from support import cuda_only
from support.bad_values import index_arguments
from support.launches import defined_kernels, kernel_of, launches
from support.samples import SAMPLES, SMALL, op_of, sample, spec_of

HEADERS = Path(__file__).parents[2] / "include" / "onepass"


def layout(call):
    return {
        name: (arg.shape, arg.stride(), arg.dtype) if isinstance(arg, torch.Tensor) else arg
        for name, arg in call.args.items()
    }


def test_every_operation_of_the_c_api_has_a_spec():
    text = "".join(header.read_text(encoding="utf-8") for header in HEADERS.glob("*.h"))
    assert set(re.findall(r"onepass_status\s+onepass_(\w+)_query\(", text)) == set(SPECS)


@pytest.mark.parametrize("names", [SMALL, list(all_named("empty"))], ids=["small", "empty"])
def test_every_operation_of_the_c_api_has_a_sample(names):
    assert set(map(op_of, names)) == set(SPECS)


def test_a_spec_names_its_calls_after_its_operation():
    """Otherwise a call could take the place of another spec's, or be judged by that spec."""
    for op, spec in SPECS.items():
        names = (*spec.samples, *spec.empty, *spec.other_kernels, *spec.other_instances)
        assert set(map(op_of, names)) == {op}


@cuda_only
def test_the_samples_launch_every_kernel(device):
    enqueued = [launch for name in SAMPLES for launch in launches(sample(name, device).run)]
    assert set(map(kernel_of, enqueued)) == defined_kernels(compute_capability())


@pytest.mark.parametrize("name", SMALL)
def test_a_sample_keeps_its_shapes_and_changes_its_indices(name):
    """Otherwise a graph's replays would show nothing new."""
    first, *others = (sample(name, "cpu") for _ in range(4))
    assert [layout(other) for other in others] == [layout(first)] * len(others)
    assert spec_of(name).domain or not index_arguments(first)
    for argument in index_arguments(first):
        assert any(not torch.equal(other[argument], first[argument]) for other in others), argument
