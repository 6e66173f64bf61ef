"""The changes to Triton's autotuner, with a stand-in for the kernel."""

import os
from types import SimpleNamespace

import pytest
from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path

from onepass.bench.tuning import compile_unclaimed, pin_toolchain, tune_afresh

triton = pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def _restore_triton(monkeypatch):
    tuner = triton.runtime.Autotuner
    monkeypatch.setattr(tuner, "do_bench", tuner.do_bench)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", None)
    monkeypatch.setattr(os, "environ", os.environ.copy())


def test_inductor_cannot_swap_the_assembler():
    assembler = triton.knobs.nvidia.ptxas.path
    pin_toolchain()
    _set_triton_ptxas_path()
    assert os.environ["TRITON_PTXAS_PATH"] == assembler


def test_each_kernel_is_compiled_by_the_first_to_claim_it(tmp_path):
    compile_unclaimed(tmp_path)
    skipped = [
        triton.knobs.runtime.jit_cache_hook(key=key, fn=SimpleNamespace(module="ops", name=name))
        for name, key in [("scan", "4"), ("scan", "8"), ("norm", "4"), ("scan", "4")]
    ]
    assert skipped == [False, False, False, True]


def test_a_choice_lasts_until_tuning_starts_afresh(monkeypatch):
    costs = {}
    kernel = SimpleNamespace(fn=lambda: None)
    kernel.run = lambda num_warps, **_: setattr(kernel, "warps", num_warps)
    monkeypatch.setattr(
        "triton.testing.do_bench", lambda launch, **_: launch() or costs[kernel.warps]
    )
    configs = [triton.Config({}, num_warps=warps) for warps in (4, 8)]
    tuner = triton.runtime.Autotuner(kernel, [], configs, [], None, None)

    def choice(new_costs):
        costs.update(new_costs)
        tuner.run()
        return kernel.warps

    tune_afresh()
    assert choice({4: 2.0, 8: 1.0}) == 8
    assert choice({4: 1.0, 8: 2.0}) == 8
    tune_afresh()
    assert choice({}) == 4
