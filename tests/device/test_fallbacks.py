"""Each instruction wrapper that has a fallback, alone and against the CPU. See fallbacks.cu."""

import os
import subprocess

import pytest

from onepass._native import _library_folder

PROGRAM = _library_folder() / "onepass_fallbacks"
CHECKS = [
    "clamp-bfloat16",
    "clamp-float16",
    "clamp-float32",
    "cluster-of-one",
    "dequantize-e4m3",
    "multiply-bfloat16",
    "multiply-e4m3",
    "quantize-e4m3",
    "round-to-tf32",
    "store-fragment",
    "store-transposed",
]

pytestmark = pytest.mark.skipif(not PROGRAM.exists(), reason="`make test` builds it, with CUDA")


def run(*arguments):
    environment = os.environ | {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)))}
    command = [PROGRAM, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_every_check_is_listed():
    assert run().stdout.split() == CHECKS


@pytest.mark.cuda
@pytest.mark.heavy
@pytest.mark.parametrize("check", CHECKS)
def test_the_gpu_agrees_with_the_cpu(check):
    result = run(check)
    assert (result.returncode, result.stdout) == (0, "")
