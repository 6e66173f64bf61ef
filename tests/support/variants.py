"""The calls that compute-sanitizer runs: samples, and calls of other kernels and instances."""

import zlib

import torch

from specs import all_listed, all_named
from support.samples import SAMPLES, SMALL

VARIANTS = (
    all_named("other_kernels")
    | {name: SAMPLES[name] for name in SMALL}
    | all_named("other_instances")
    | {name: SAMPLES[name] for name in all_listed("sanitized_long")}
)
"""Builders by name, as for samples. The first two groups reach every kernel."""


def variant(name):
    """Build a call on the CPU, with the same values in every process."""
    torch.manual_seed(zlib.crc32(name.encode()))
    return VARIANTS[name]()
