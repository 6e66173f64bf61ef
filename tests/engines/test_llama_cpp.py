"""ggml's own test program, unmodified, against the loadable backend; and the patch for ggml-cuda.

These need a build with a llama.cpp folder: ``make test LLAMA_CPP=folder``. The program skips what a
backend declines, so each test also counts the cases that ran. The counts are those of the version
that docs/llama-cpp.md names, and later versions add to them.
"""

import csv
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from onepass._native import SIMULATED

ROOT = Path(__file__).parents[2]
BUILD = Path(
    os.environ.get("ONEPASS_BUILD_DIR", ROOT / ("build/simulated" if SIMULATED else "build"))
)
BACKEND = BUILD / "integrations/ggml/libonepass_ggml.so"
PROGRAM = BUILD / "integrations/ggml/tests/test-backend-ops"
PATCH = ROOT / "integrations/ggml/ggml-cuda.patch"

ACCEPTED = 1052
SPARSE = "n_kv_max=[1-9]"


def configured_tree():
    cache = BUILD / "CMakeCache.txt"
    text = cache.read_text() if cache.exists() else ""
    option = re.search(r"^ONEPASS_LLAMA_CPP:PATH=(.+)$", text, re.MULTILINE)
    return Path(option[1]) if option else None


TREE = configured_tree()
pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(TREE is None, reason="built without a llama.cpp folder"),
]


def run_suite(mode, device, parameters=""):
    """Return a row for each attention case whose parameters match."""
    name = {"cpu": "ONEPASS_CPU", "cuda": "ONEPASS_CUDA0"}[device]
    command = [PROGRAM, mode, "-b", name, "-o", "FLASH_ATTN_EXT", "-p", parameters]
    command += ["--output", "csv", "-j", str(len(os.sched_getaffinity(0)))]
    environment = os.environ | {"GGML_BACKEND_PATH": str(BACKEND), "OMP_WAIT_POLICY": "passive"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    failures = [line for line in result.stdout.splitlines() if "failed" in line]
    assert result.returncode == 0, "\n".join([*failures, result.stderr])
    return list(csv.DictReader(result.stdout.splitlines()))


def accepted(cases):
    return [case["op_params"] for case in cases if case["supported"] == "1"]


def test_the_backend_accepts_the_published_number_of_cases(device):
    assert len(accepted(run_suite("support", device))) >= ACCEPTED


def test_the_backend_accepts_every_sparse_float16_case_without_alibi(device):
    cases = run_suite("support", device, rf"max_bias=0\..*type_K=f16,type_V=f16.*{SPARSE}")
    assert len(accepted(cases)) == len(cases) >= 20


@pytest.mark.parametrize(
    ("parameters", "count"),
    [(SPARSE, 26), (r",nb=3,.*n_kv_max=0", 231), (r"mask_ne23", 2)],
    ids=["sparse", "three-queries", "repeated-masks"],
)
def test_cases_pass_on_the_cpu(parameters, count):
    """All of them would take many minutes."""
    assert len(accepted(run_suite("test", "cpu", parameters))) >= count


@pytest.mark.cuda
def test_every_accepted_case_passes_on_cuda():
    assert len(accepted(run_suite("test", "cuda"))) >= ACCEPTED


def test_the_patch_applies(tmp_path):
    folder = "ggml/src/ggml-cuda"
    (tmp_path / folder).mkdir(parents=True)
    for name in ("CMakeLists.txt", "fattn.cu"):
        shutil.copy(TREE / folder / name, tmp_path / folder)
    # A tree that has it already must be able to lose it.
    reverse = ["--reverse"] if "onepass" in (TREE / folder / "fattn.cu").read_text() else []
    subprocess.run(["git", "apply", *reverse, PATCH], cwd=tmp_path, check=True)
    assert ("take_over" in (tmp_path / folder / "fattn.cu").read_text()) != bool(reverse)
