"""Fixtures and markers for the whole suite.

One suite serves both backends. ``pytest -m cuda`` selects exactly the tests that need a GPU.
Without one they are skipped, or fail if ``ONEPASS_REQUIRE_CUDA=1``.
"""

import fcntl
import gc
import os
import sys
from pathlib import Path

import pytest
import torch

import onepass
from onepass._native import HOPPER, compute_capability, cuda_problem

pytest.register_assert_rewrite("specs", "support")

# transformers is a reference here through its plain PyTorch code. With these packages installed it
# would run their kernels instead, which need a GPU and minutes of tuning.
sys.modules.update(fla=None, causal_conv1d=None)


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: needs a GPU")
    config.addinivalue_line("markers", "hopper: on a GPU, is about what only Hopper has")
    config.addinivalue_line("markers", "portable: on a GPU, is about what Hopper does not run")
    config.addinivalue_line("markers", "heavy: too large or slow to run under compute-sanitizer")


def pytest_runtest_setup(item):
    if not item.get_closest_marker("cuda"):
        return
    if problem := cuda_problem():
        if os.environ.get("ONEPASS_REQUIRE_CUDA") == "1":
            pytest.fail(f"ONEPASS_REQUIRE_CUDA is set, but {problem}", pytrace=False)
        pytest.skip(problem)
    if item.get_closest_marker("portable" if compute_capability() == HOPPER else "hopper"):
        pytest.skip("is about the kernels of another GPU")


@pytest.fixture(autouse=True)
def _fixed_seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _no_report_left():
    """A bad value that a test did not expect fails that test, and not the next one."""
    yield
    if torch.cuda.is_initialized() and cuda_problem() is None:
        torch.cuda.synchronize()
        onepass.check_bad_values()


def _release_gpu_memory():
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _share_the_gpu():
    """Parallel workers use one GPU, so none may keep what a large test has freed."""
    yield
    _release_gpu_memory()


@pytest.fixture
def gigabytes():
    """Let one process at a time, of any run, have a test that allocates many gigabytes."""
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        _release_gpu_memory()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    """The name of each backend's device in turn."""
    return request.param


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
def dtype(request):
    """Each activation type in turn."""
    return request.param


@pytest.fixture
def default_device(device):
    """Run the test on each backend, with every new tensor on that backend's device."""
    with torch.device(device):
        yield


@pytest.fixture
def gpu_limits():
    """:func:`onepass.set_gpu_limits`, for the rest of the test."""
    before = onepass.gpu_limits()
    yield onepass.set_gpu_limits
    onepass.set_gpu_limits(*before)


@pytest.fixture
def fresh_compiler():
    """Trace anew. The compiler's caches of graphs would not notice a change in our Python code."""
    torch.compiler.reset()
    with torch._inductor.config.patch(fx_graph_cache=False):
        yield
