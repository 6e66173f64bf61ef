"""Bad lengths, offsets, slots and indices for any sample."""

import re
from typing import NamedTuple

import torch

from support import gqa_layout, select_cache
from support.samples import SMALL, op_of, sample
from support.sparse_cache import row_count
from support.tensors import INT32_MAX, moved

_INT32_ONLY = ("indices", "extra_indices")


class Domain(NamedTuple):
    """The valid values of an index tensor."""

    least: int
    most: int


def _slots(count):
    return Domain(-1, count - 1)


def _mtp(_call, argument):
    return {"positions": None}[argument]


def _swiglu(call, argument):
    return {"counts": Domain(0, call["gate_up"].shape[1])}[argument]


def _delta(call, argument):
    tokens = len(call["v"])
    if argument.endswith("slots"):
        in_states = "states" in call.args and "conv" not in argument
        return _slots(len(call["states" if in_states else "conv_states"]))
    return {
        "cu_seqlens": Domain(0, tokens),
        "has_history": None,
        "accepted": Domain(1, call["slots"].shape[-1]),
        "checkpoint_tokens": Domain(-1, tokens),
    }[argument]


def _gqa(call, argument):
    tokens, capacity = call["q"].shape[-3], gqa_layout.capacity_of(call)
    if argument == "positions":
        return Domain(0, len(call["cos"]) - 1)
    return {
        "seq_lens": Domain(0, capacity),
        "q_lens": Domain(0, tokens),
        "first_slots": Domain(0, capacity),
        "cu_seqlens": Domain(0, tokens),
        "page_table": _slots(len(call["k_cache"])),
    }[argument]


def _sparse_attention(call, argument):
    prefix = "extra_" if argument.startswith("extra_") else ""
    return {
        "indices": _slots(row_count(call[f"{prefix}k"])),
        "lengths": Domain(0, call[f"{prefix}indices"].shape[1]),
    }[argument.removeprefix(prefix)]


def _sparse_append(call, argument):
    return {"slots": _slots(row_count(call["cache"]))}[argument]


def _top_k(call, argument):
    return dict.fromkeys(("starts", "ends"), Domain(0, call["scores"].shape[1]))[argument]


def _select(call, argument):
    longest = (select_cache.capacity_of(call) + 1) * call.get("pool_size", 1) - 1
    if argument == "slots":
        return _slots(len(call["recent"]))
    if argument == "row_offsets":  # From either end on, every index is outside the table.
        rows = call["row_table"].shape[1] * call["row_page_size"]
        return Domain(-longest, rows)
    if argument == "row_table":
        return Domain(-1, INT32_MAX // call["row_page_size"])
    return {
        "seq_lens": Domain(0, longest),
        "cu_seqlens": Domain(0, len(call.get("q", call.get("keys")))),
        "page_table": _slots(len(call["cache"])),
    }[argument]


_DOMAINS = {
    "mtp_norm": _mtp,
    "mtp_project": _mtp,
    "swiglu": _swiglu,
    "kda_prepare": _delta,
    "delta_mixer": _delta,
    "delta_step": _delta,
    "gqa": _gqa,
    "sparse_attention": _sparse_attention,
    "sparse_append": _sparse_append,
    "top_k": _top_k,
    "select_keys": _select,
    "select_append": _select,
}
WITH_INDICES = frozenset(_DOMAINS)
"""The operations that take index tensors. A domain of None allows any value."""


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
    shifts = {domain.least - 1: 0, domain.most + 1: 0, int32.min: 0, int32.max: 0}
    if argument not in _INT32_ONLY:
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
        yield BadValues(f"cu_seqlens = {values.tolist()}", "cu_seqlens", values.int(), None)


def bad_values(name, call):
    """Return the bad contents of each index tensor of a sample. All must have a domain above."""
    cases = []
    with torch.device("cpu"):
        for argument in index_arguments(call):
            good, domain = call[argument].cpu().long(), _DOMAINS[op_of(name)](call, argument)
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
            if device == "cuda" and case.argument.startswith("row_"):
                continue  # Which of these are followed depends on scores that the host cannot see.
            found[f"{name}: {case.label}"] = _verdict(name, call, case, device)
        if set(found.values()) == {"named"}:  # A call that was accepted has written its results.
            call.assert_same_bits(before)
    return found
