"""Calls with only a part of the GPU: in green contexts, within limits, or beside other work."""

import os
import subprocess
import sys

import pytest

import onepass

TIMEOUT_SECONDS = 240

SCENARIOS = [
    "samples_on_a_green_stream 8",
    "samples_on_a_green_stream 104",
    "samples_on_scattered_multiprocessors",
    "graphs_on_green_streams",
    "samples_within_limits 100 1",
    "samples_within_limits 3 2",
    "samples_beside_a_busy_stream 64",
    "finishers_without_room_for_all",
    "select_keys_without_room_for_all",
    "gqa_without_room_for_all",
    "kv_splits_without_room_for_all",
    "prefills_on_two_default_streams",
    "counters_of_streams_with_one_handle",
]


@pytest.mark.cuda
@pytest.mark.heavy
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.replace(" ", "-"))
def test_scenario(scenario):
    result = subprocess.run(
        [sys.executable, "-m", "support.shared_gpu", *scenario.split()],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        check=False,
    )
    assert result.returncode == 0, result.stderr


@pytest.fixture
def limits():
    """Set limits that a refused call must leave alone, and lift them afterwards."""
    before = onepass.gpu_limits()
    onepass.set_gpu_limits(100, 4)
    yield (100, 4)
    onepass.set_gpu_limits(*before)


def test_each_call_sets_both_limits(limits):
    assert onepass.gpu_limits() == limits
    onepass.set_gpu_limits(cluster_size=2)
    assert onepass.gpu_limits() == onepass.GpuLimits(multiprocessors=None, cluster_size=2)
    onepass.set_gpu_limits()
    assert onepass.gpu_limits() == (None, None)


@pytest.mark.parametrize("name", ["multiprocessors", "cluster_size"])
def test_a_bad_limit_changes_nothing(limits, name):
    for value in (0, -1, 2**32 + 8):
        with pytest.raises(ValueError, match=f"set_gpu_limits: {name}: expected None or 1 to"):
            onepass.set_gpu_limits(**{name: value})
    with pytest.raises(TypeError):
        onepass.set_gpu_limits(**{name: 8.0})
    assert onepass.gpu_limits() == limits
