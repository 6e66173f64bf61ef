"""Random calls of every operation. A test's name is its seed, and gives the same call anywhere.

``ONEPASS_CPU_CASES`` and ``ONEPASS_CUDA_CASES`` set how many cases a backend runs.
"""

import functools
import os

import pytest

from properties.cases import case_names, draw_case, explaining
from support.backends import run_on

_CPU_CASES = int(os.environ.get("ONEPASS_CPU_CASES", "270"))
_CUDA_CASES = int(os.environ.get("ONEPASS_CUDA_CASES", "1800"))


@pytest.mark.parametrize("name", case_names(_CPU_CASES))
def test_cpu_against_float64(name, request):
    call, check, _ = draw_case(name)
    with explaining(call, request):
        check(call)


@pytest.mark.cuda
@pytest.mark.parametrize("name", case_names(_CUDA_CASES))
def test_cuda_against_cpu(name, request):
    call, _, compare = draw_case(name)
    with explaining(call, request):
        compare(call, functools.partial(run_on, "cuda"))
