"""Bad lengths, offsets, slots and indices for any sample."""

import re
from typing import NamedTuple

import torch

from support.samples import SMALL, op_of, sample, spec_of
from support.tensors import INT32_MAX, moved


def index_arguments(call):
    """Return the names of the index tensors that a call reads."""
    written = call.outputs + call.updates
    kinds = (torch.int32, torch.int64, torch.bool)
    return [name for name, t in call.tensors.items() if t.dtype in kinds and name not in written]


class BadValues(NamedTuple):
    """Other contents for one argument, on the CPU."""

    label: str
    argument: str
    values: torch.Tensor
    is_bad: torch.Tensor | None  # By element, unless the fault lies between elements.


def _places(argument, good, is_high):
    if argument == "cu_seqlens":  # At either end, so that the clamped offsets do not decrease.
        return good == (good.max() if is_high else good.min())
    parities = sum(torch.meshgrid(*map(torch.arange, good.shape), indexing="ij")) % 2
    return parities == 0


def _out_of_range(argument, good, domain):
    int32, int64 = torch.iinfo(torch.int32), torch.iinfo(torch.int64)
    shifts = {
        domain.least - 2 if domain.has_nan else domain.least - 1: 0,
        domain.most + 1: 0,
        int32.min: 0,
        int32.max: 0,
    }
    if domain.may_be_int64:
        shifts |= {int64.min: 0, int64.max: 0, -(2**32): good, 2**32: good}
    for value, shift in shifts.items():
        places = _places(argument, good, value > domain.most)
        dtype = torch.int32 if int32.min <= value <= int32.max else torch.int64
        values = torch.where(places, value + shift, good).to(dtype)
        label = f"{argument} {'+=' if shift is good else '='} {value}"
        yield BadValues(label, argument, values, places)


def _decreasing(good, tokens):
    is_odd = torch.arange(len(good)) % 2
    for values in (good.flip(0), tokens * is_odd, INT32_MAX * (1 - 2 * is_odd)):
        if (values.diff() < 0).any():  # One of them does not, for a single sequence.
            yield BadValues(f"cu_seqlens = {values.tolist()}", "cu_seqlens", values.int(), None)


def bad_values(name, call):
    """Return the bad contents of each index tensor of a sample, by its spec's domains."""
    cases = []
    with torch.device("cpu"):
        for argument in index_arguments(call):
            good, domain = call[argument].cpu().long(), spec_of(name).domain(call, argument)
            if domain is not None:
                cases += _out_of_range(argument, good, domain)
            if argument == "cu_seqlens":
                cases += _decreasing(good, domain.most)
    return cases


def _verdict(name, call, case, device):
    try:
        call.replace(**{case.argument: case.values.to(device)}).run()
    except ValueError as error:
        pattern = rf"{op_of(name)}: {case.argument}\[(.+?)\]: expected .+, got (-?\d+)"
        if named := re.match(pattern, str(error)):
            element = tuple(map(int, named[1].split(",")))
            is_bad = case.is_bad is None or case.is_bad[element]
            if is_bad and case.values[element] == int(named[2]):
                return "named"
        return str(error)
    return "accepted"


def verdicts(device):
    """Return, by case, "named" or what happened instead, in calls that check their values."""
    found = {}
    for name in SMALL:
        torch.manual_seed(0)
        call = sample(name, "cpu").map(lambda tensor: moved(tensor, device))
        before = call.run().clone()
        for case in bad_values(name, call):
            if device == "cuda" and case.argument in spec_of(name).unchecked_on_gpu:
                continue
            found[f"{name}: {case.label}"] = _verdict(name, call, case, device)
        if set(found.values()) == {"named"}:  # A call that was accepted has written its results.
            call.assert_same_bits(before)
    return found
