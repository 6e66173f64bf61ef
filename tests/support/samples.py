"""The specs' typical calls, for the tests that treat all operations alike."""

import torch

from specs import SPECS, all_listed, all_named
from support import cuda_only_cases


def op_of(name):
    """Return the C operation of a sample, a variant or a random case."""
    return name.partition("-")[0]


def spec_of(name):
    return SPECS[op_of(name)]


SAMPLES = all_named("samples")
LONG = [name for name in SAMPLES if name.endswith("-long")]
SMALL = [name for name in SAMPLES if name not in LONG]
WITH_OUTPUTS = [name for name in SMALL if spec_of(name).has_outputs]
FULLY_WRITTEN = [name for name in WITH_OUTPUTS if name not in all_listed("partly_written")]

every_sample = cuda_only_cases("name", SMALL, LONG)
"""Parametrises ``device`` and ``name``. The long samples are for paths that only the GPU has."""


def sample(name, device):
    """Build a sample on ``device``, which need not be the default."""
    with torch.device(device):
        return SAMPLES[name]()


def is_dense(name, argument):
    """Return whether a sample's argument is one of the small weights, which must be contiguous."""
    is_weight = argument.endswith(("weight", "position_bias"))
    return is_weight and argument not in spec_of(name).product_weights
