"""Promises 4 and 8: a bad length, slot or index stays within the tensors, and is never silent."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from support import cuda_only
from support.bad_values import bad_values, verdicts
from support.compare import bits
from support.reports import reported
from support.samples import LONG, SMALL, op_of, sample, spec_of
from support.tensors import guarded
from support.unread import without_poison


def with_indices(names):
    return [name for name in names if spec_of(name).domain]


def widely_guarded(tensor):
    """The guards have room for the two slots before the first, and the two after the last."""
    return guarded(tensor, guard=256 * (tensor.stride(0) // 128 + 1))


def misleading(bad, valid, before, *, is_partly_written):
    """Return the written arguments that have a plausible value which the valid call has not."""
    flags = {}
    for name in bad.tensors.keys() & {*bad.outputs, *bad.updates}:
        got, right = bad[name], valid[name]
        good = bits(got) == bits(right)
        if name in bad.updates or is_partly_written:  # These may be left alone.
            good |= bits(got) == bits(before[name])
        if name.endswith("_cache") and bad.get("past_k") is not None:  # Zeros follow the past.
            good |= got == 0
        if got.is_floating_point():  # A request's sums may take another order.
            got, right = got.float(), right.float()
            tolerance = 0.05 * (right.abs() + right.nan_to_num(0, 0, 0).square().mean().sqrt())
            good |= got.isnan() | ((got - right).abs() <= tolerance)
        elif name == "scales":
            good |= (got & 0xFF) == 0xFF
        elif name == "counts":  # A list's bad entries count too.
            good |= (bad[bad.outputs[0]] == -2).any(-1)
        elif name in bad.outputs:
            good |= got == -2
        flags[name] = good.all()
    return [name for name, good in flags.items() if not good]


@cuda_only
@pytest.mark.parametrize("name", with_indices(SMALL + LONG))
def test_a_gpu_reports_bad_values_and_leaves_the_guards_alone(device, name):
    """Only the guards hold poison, so a read of them shows in the results."""
    call = without_poison(sample(name, device))
    valid = call.clone().run()
    is_partly_written = name in spec_of(name).partly_written
    for case in bad_values(name, call):
        bad = call.replace(**{case.argument: case.values.to(device)}).map(widely_guarded)
        # Offsets that decrease can also leave a request more tokens than its length.
        blamed = r"\w+" if case.is_bad is None else case.argument
        with reported(device, f"{op_of(name)} .* of {blamed}, "):
            bad.run_guarded()
        # Other offsets give the rows to other requests, so the valid call says nothing of them.
        if case.argument != "cu_seqlens":
            wrong = misleading(bad, valid, call, is_partly_written=is_partly_written)
            assert wrong == [], case.label
    call.run().assert_same_bits(valid)  # The counters are still in order.


def test_the_cpu_accepts_the_samples_and_names_each_bad_value():
    found = verdicts("cpu")
    assert found
    assert {case: verdict for case, verdict in found.items() if verdict != "named"} == {}


@cuda_only
@pytest.mark.heavy
def test_onepass_check_makes_a_gpu_do_the_same(device):
    """The library reads the variable only once, so this needs another process."""
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, os.putenv, ("ONEPASS_CHECK", "1")) as process:
        found = process.submit(verdicts, device).result()
    assert found
    assert {case: verdict for case, verdict in found.items() if verdict != "named"} == {}
