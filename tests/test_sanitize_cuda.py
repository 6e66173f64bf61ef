"""The driver of compute-sanitizer passes only if every kernel was checked and nothing was found."""

import pytest

import sanitize_cuda
from onepass._native import compute_capability
from support import cuda_only, sanitizer_worker
from support.launches import defined_kernels, kernel_of
from support.sanitizer_log import PRINT_LIMIT, read_log
from support.variants import VARIANTS

TOP_K = "void onepass::(anonymous namespace)::top_k_rows<float>(onepass::TopKParams)"
START = "========= COMPUTE-SANITIZER\n@@ started top_k with ends = -1\n"
END = "@@ finished top_k 0.5\n========= ERROR SUMMARY: 0 errors\n"
REPORT = """\
========= Invalid __global__ read of size 4 bytes
=========     at onepass::load(const float *)+0x90 in swiglu_plain.cu:9
=========         Device Frame: void onepass::<unnamed>::top_k_rows<float>(T1)+0x40
=========
"""


def problems_of(status, text, kernels=("top_k_rows",)):
    return sanitize_cuda.summarize({"memcheck": [(status, text)]}, {"top_k": [TOP_K]}, set(kernels))


def test_a_clean_run_has_no_problems(capsys):
    assert problems_of(0, START + END) == []
    assert ["top_k_rows", "1/1"] in map(str.split, capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    ("status", "text", "problem"),
    [
        (1, START + REPORT + END, "memcheck: top_k_rows, during top_k with ends = -1"),
        (0, START + "========= Warning: Something\n" + END, "memcheck: no kernel named"),
        (None, START, "memcheck: out of time during top_k with ends = -1"),
        (1, START + "Traceback\n", "memcheck: exit status 1 during top_k with ends = -1"),
        (1, START + END, "memcheck: exit status 1"),
        (0, START + "@@ finished top_k 0.5\n", "memcheck: exit status 0"),
        (1, START + REPORT * PRINT_LIMIT + END, "memcheck: 1 samples were not checked: top_k"),
    ],
    ids=["report", "warning", "hang", "crash", "status", "no-summary", "too-many-reports"],
)
def test_problems_are_named(status, text, problem):
    assert any(found.startswith(problem) for found in problems_of(status, text))


def test_a_kernel_without_a_sample_is_a_problem():
    assert problems_of(0, START + END, ["gqa_append"]) == ["no sample launches gqa_append"]


def test_workers_run_each_sample_once_between_them(tmp_path, capsys):
    sanitizer_worker.main("memcheck", "cpu", tmp_path, "top_k")
    assert "top_k with ends = -1" in capsys.readouterr().out
    sanitizer_worker.main("racecheck", "cpu", tmp_path, *VARIANTS)
    assert read_log(capsys.readouterr().out).seconds.keys() == VARIANTS.keys() - {"top_k"}


@cuda_only
@pytest.mark.usefixtures("device")
def test_the_variants_launch_every_kernel():
    launched = set().union(*sanitize_cuda.launches_of(VARIANTS).values())
    assert set(map(kernel_of, launched)) == defined_kernels(compute_capability())
