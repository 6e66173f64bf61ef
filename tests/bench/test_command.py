"""``onepass bench``, with a stand-in for the GPU."""

import argparse
import json
import os
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from onepass import _native, bench
from onepass.bench import command, peers, report, schedule
from onepass.bench.case import Case
from onepass.bench.cuda_tests import run_cuda_tests
from onepass.bench.record import save
from onepass.bench.worker import WorkerError, WorkerTimeoutError


def run(*arguments):
    parser = argparse.ArgumentParser()
    bench.add_arguments(parser)
    return bench.run(parser.parse_args(arguments))


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def checkout():
    Path("include/onepass").mkdir(parents=True)
    Path("tests").mkdir()
    Path("tests/conftest.py").touch()


@pytest.fixture
def times(monkeypatch):
    """Stand in for the GPU. Maps a peer, or None for onepass, to its time or what it raises."""
    times = {None: 2.0, "cuDNN, attention alone": 3.0, "FlashAttention 3": 4.0}

    def time_calls(peer):
        if isinstance(times[peer], BaseException):
            raise times[peer]
        return times[peer]

    h100 = SimpleNamespace(name="H100", memory_clock_rate=2_619_000, memory_bus_width=5120)
    h100.clock_rate, h100.multi_processor_count, h100.major, h100.minor = 1_980_000, 132, 9, 0
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: h100)
    monkeypatch.setattr("onepass.bench.record.time_smallest_kernel", lambda: 1.0)
    monkeypatch.setattr("onepass.bench.record.installed_versions", dict)
    monkeypatch.setattr(Case, "calls", lambda _, peer=None: peer)
    monkeypatch.setattr(command, "time_calls", time_calls)
    monkeypatch.setattr(command, "run_cuda_tests", lambda: {"passed": 5, "failed": 0})
    worker = SimpleNamespace(call=lambda job, *arguments, **_: job(*arguments), close=lambda: None)
    monkeypatch.setattr(schedule, "Worker", lambda *_: worker)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(peers, "time_calls", time_calls)
    monkeypatch.setattr(command, "cuda_problem", lambda: None)
    monkeypatch.setattr(command, "SIMULATED", "")
    for name in ("warm_peer", "compile_unclaimed", "pin_toolchain"):
        monkeypatch.setattr(schedule, name, lambda *_: None)
    for name in ("check_peer", "tune_afresh", "release_unused_memory"):
        monkeypatch.setattr(peers, name, lambda *_: None)
    return times


def read_record():
    return json.loads(report.RECORD.read_text())


@pytest.mark.usefixtures("checkout")
def test_the_record_holds_figures_and_why_a_peer_has_none(times):
    times["cuDNN, attention alone"] = WorkerError("cudnn is not installed")
    assert run("gqa*l1024", "--record", str(report.RECORD)) == 0
    record = read_record()
    assert record["gpu"] == "H100"
    assert record["source_hash"] == _native.source_hash()
    assert record["tests"] == {"passed": 5, "failed": 0}
    assert record["ceilings"]["bytes_per_us"] == pytest.approx(3.35e6, rel=1e-3)
    assert record["cases"] == {
        "gqa-decode/b1-l1024": {
            "us": 2.0,
            "bytes": bench.CASES["gqa-decode/b1-l1024"].bytes_moved,
            "peers": {"FlashAttention 3": 4.0},
            "not_measured": {"cuDNN, attention alone": "cudnn is not installed"},
        }
    }


@pytest.mark.parametrize(
    ("name", "capability", "multiprocessors", "megahertz", "teraflops", "fp8_teraflops"),
    [
        ("NVIDIA A100-SXM4-80GB", 80, 108, 1410, 312, 312),
        ("NVIDIA GeForce RTX 3090", 86, 82, 1695, 71, 71),
        ("NVIDIA GeForce RTX 4090", 89, 128, 2520, 165, 330),
        ("NVIDIA RTX 6000 Ada Generation", 89, 142, 2505, 364, 728),
    ],
)
@pytest.mark.usefixtures("times")
def test_another_gpu_gets_its_data_sheets_floors_and_a_page(
    name, capability, multiprocessors, megahertz, teraflops, fp8_teraflops
):
    gpu = torch.cuda.get_device_properties()
    gpu.name, gpu.multi_processor_count, gpu.clock_rate = name, multiprocessors, 1000 * megahertz
    gpu.major, gpu.minor = divmod(capability, 10)
    assert run("gqa-prefill/s2048", "--no-peers", "--json", "mine.json") == 0
    ceilings = json.loads(Path("mine.json").read_text())["ceilings"]
    assert round(ceilings["flops_per_us"] / 1e6) == teraflops
    assert round(ceilings["fp8_flops_per_us"] / 1e6) == fp8_teraflops
    assert run("--report", "--json", "mine.json") == 0
    assert name in " ".join(Path("mine.md").read_text().split())
    assert Path("mine.svg").exists()


def test_a_report_refuses_an_engines_record(capsys):
    Path("engines.json").write_text(json.dumps({"gpu": "H100", "cases": {}}))
    assert run("--report", "--json", "engines.json") == 2
    assert "expected the figures of cases" in capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["engines.json"]


@pytest.mark.usefixtures("checkout")
def test_simulated_gpus_add_to_a_record(times, monkeypatch):
    arguments = ("gqa*l1024", "--record", str(report.RECORD))
    assert run(*arguments) == 0
    monkeypatch.setattr(command, "SIMULATED", "80")
    assert run(*arguments) == 2
    assert run(*arguments, "--resume") == 0
    times[None] = 2.5
    monkeypatch.setattr(command, "SIMULATED", "86")
    monkeypatch.setattr(command, "run_cuda_tests", lambda: {"passed": 3, "failed": 1})
    assert run(*arguments, "--resume") == 1
    record = read_record()
    assert {name: case["us"] for name, case in record["cases"].items()} == {
        "gqa-decode/b1-l1024": 2.0,
        "portable/gqa-decode/b1-l1024": 2.5,
    }
    page = " ".join(report.render(record)[report.PAGE].split())
    assert "| 2.50 |" in page
    assert "As sm_80, 5 CUDA tests passed and 0 failed. As sm_86, 3 CUDA tests passed and 1" in page


@pytest.mark.usefixtures("checkout")
def test_a_prompts_floor_is_the_time_of_its_matrix_products(times, capsys):
    times[None] = 50.0
    assert run("gqa-prefill/s2048", "--no-peers", "--record", str(report.RECORD)) == 0
    assert "floor  32.11  1.01 TB/s  688 TFLOP/s" in capsys.readouterr().out
    assert (
        "| `s2048` | 50.00 | 32.11 | 1.01 | 688 | - |" in report.render(read_record())[report.PAGE]
    )


@pytest.mark.usefixtures("checkout", "times")
def test_a_model_is_timed_on_the_wall_with_its_peak_memory(monkeypatch):
    monkeypatch.setattr("onepass.bench.cases.model.time_on_the_wall", lambda _: (32000.0, 2**32))
    assert run("model*llama", "--record", str(report.RECORD)) == 0
    record = read_record()
    assert record["cases"]["model/llama-t8192"]["us"] == 32000
    assert record["cases"]["model-decode/llama-l8192"]["peers"] == {"transformers": 32000 / 16}
    # Four layers of Llama 8B have 872 million weights: these are TB/s, TFLOP/s and GiB.
    assert "| 0.05 | 447 | 4.00 | 32000.0 | 1.00 |" in report.render(record)[report.PAGE]


@pytest.mark.usefixtures("checkout")
def test_fp8_products_have_twice_the_rate_in_their_floor(times):
    times[None] = 200.0
    assert run("gate-up/i2048", "--no-peers", "--record", str(report.RECORD)) == 0
    page = report.render(read_record())[report.PAGE]
    assert "| `i2048-t8192` | 200.0 | 128.4 | 0.34 | 1374 | - |" in page
    assert "2141 TFLOP/s" in page


@pytest.mark.usefixtures("checkout", "times")
@pytest.mark.parametrize(
    ("options", "compared"),
    [
        (["--no-peers"], []),
        (["--skip-peers", "l1024"], ["gqa-decode/b1-l8192"]),
        (["--skip-peers", "l1024", "--skip-peers", "gqa*l8192"], []),
    ],
)
def test_skipped_peers_are_neither_compiled_nor_timed(options, compared, monkeypatch):
    compiled = set()
    monkeypatch.setattr(schedule, "warm_peer", lambda case, _: compiled.add(case.id))
    assert run("gqa*b1-l1024", "gqa*b1-l8192", *options, "--record", str(report.RECORD)) == 0
    assert compiled == set(compared)
    for name, figures in read_record()["cases"].items():
        skipped = [] if name in compared else bench.CASES[name].peers()
        assert figures["not_measured"] == dict.fromkeys(skipped, "skipped")
        assert bool(figures["peers"]) == (name in compared)


@pytest.mark.usefixtures("checkout")
def test_an_interrupted_run_keeps_what_it_measured(times):
    times["FlashAttention 3"] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        run("gqa-decode/b1-", "--record", str(report.RECORD))
    assert [len(figures["peers"]) for figures in read_record()["cases"].values()] == [1, 0, 0]


@pytest.mark.usefixtures("checkout")
def test_resuming_adds_only_what_the_record_lacks(times, monkeypatch):
    times["FlashAttention 3"] = WorkerError("not installed")
    assert run("gqa*l1024", "--record", str(report.RECORD)) == 0
    times.update({None: 20.0, "cuDNN, attention alone": 30.0, "FlashAttention 3": 40.0})
    monkeypatch.setattr(command, "run_cuda_tests", lambda: {"passed": 0, "failed": 9})
    assert run("gqa*l1024", "gqa*b1-l8192", "--record", str(report.RECORD), "--resume") == 0
    record = read_record()
    assert record["tests"] == {"passed": 5, "failed": 0}
    assert [
        (figures["us"], *figures["peers"].values(), figures["not_measured"])
        for figures in record["cases"].values()
    ] == [(2.0, 3.0, 40.0, {}), (20.0, 30.0, 40.0, {})]


@pytest.mark.usefixtures("checkout", "times")
def test_resuming_runs_the_tests_if_they_were_cut_short(record):
    record |= {"gpu": "H100", "source_hash": _native.source_hash()}
    save(record | {"tests": {"passed": 0, "failed": 0}}, report.RECORD)
    assert run("gqa*b8-l8192", "--record", str(report.RECORD), "--resume", "--no-peers") == 0
    resumed = read_record()
    assert resumed["tests"] == {"passed": 5, "failed": 0}
    assert resumed["cases"].items() >= record["cases"].items()


@pytest.mark.usefixtures("checkout", "times")
@pytest.mark.parametrize("key", ["gpu", "source_hash"])
def test_a_record_from_elsewhere_is_not_resumed(key, record, capsys):
    record |= {"gpu": "H100", "source_hash": _native.source_hash()} | {key: "another"}
    save(record, report.RECORD)
    assert run("--record", str(report.RECORD), "--resume") == 2
    assert f"its {key} is another, not " in capsys.readouterr().err
    assert read_record() == record


@pytest.fixture
def earlier(times):
    """A record of another day's sources, in which cuDNN took 3 and FlashAttention 3 failed."""
    times["FlashAttention 3"] = WorkerError("not installed")
    assert run("gqa*l1024", "--json", "earlier.json") == 0
    times.update({None: 20.0, "cuDNN, attention alone": 30.0, "FlashAttention 3": 40.0})
    record = json.loads(Path("earlier.json").read_text())
    assert record["tests"] == {"passed": 0, "failed": 0}
    return record | {"date": "2000-01-01", "source_hash": "0" * 64, "versions": {"cuDNN": "9"}}


def run_after(earlier, *arguments):
    save(earlier, Path("earlier.json"))
    record = ("--record", str(report.RECORD))
    return run("gqa*l1024", *record, "--keep-peers", "earlier.json", *arguments)


@pytest.mark.usefixtures("checkout")
def test_kept_peers_keep_their_date_and_the_rest_is_timed(earlier):
    for _ in range(2):  # The second time, they are kept from a record that had kept them.
        assert run_after(earlier) == 0
        earlier = read_record()
        (figures,) = earlier["cases"].values()
        assert figures["us"] == 20
        assert figures["peers"] == {"cuDNN, attention alone": 3.0, "FlashAttention 3": 40.0}
        assert figures["kept_from"]["cuDNN, attention alone"] == "2000-01-01"
        assert earlier["source_hash"] == _native.source_hash()
        assert earlier["tests"] == {"passed": 5, "failed": 0}
        assert earlier["versions"] == {"cuDNN": "9"}
    row = "| cuDNN, attention alone | `gqa-decode/b1-l1024` | 2000-01-01 |"
    assert row in report.render(earlier)[report.PAGE]


@pytest.mark.usefixtures("checkout")
def test_a_kept_peer_is_not_listed_as_skipped(earlier):
    assert run_after(earlier, "--no-peers") == 0
    (figures,) = read_record()["cases"].values()
    assert figures["peers"] == {"cuDNN, attention alone": 3.0}
    assert figures["not_measured"] == {"FlashAttention 3": "skipped"}


@pytest.mark.usefixtures("checkout")
def test_the_peers_of_a_changed_case_are_timed_again(earlier):
    earlier["cases"]["gqa-decode/b1-l1024"]["bytes"] //= 2
    assert run_after(earlier) == 0
    (figures,) = read_record()["cases"].values()
    assert figures["peers"]["cuDNN, attention alone"] == 30
    assert "kept_from" not in figures


@pytest.mark.usefixtures("checkout")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gpu": "H200"}, "its gpu is H200, not H100"),
        ({"versions": {"onepass": "0", "torch": "1"}}, "its torch is 1, not 2"),
    ],
)
def test_peers_from_elsewhere_are_not_kept(earlier, change, message, monkeypatch, capsys):
    monkeypatch.setattr(
        "onepass.bench.record.installed_versions", lambda: {"onepass": "1", "torch": "2"}
    )
    assert run_after(earlier | change) == 2
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("times")
def test_a_missing_record_of_peers_is_explained(capsys):
    assert run("--keep-peers", "absent.json") == 2
    assert "no record at absent.json" in capsys.readouterr().err


@pytest.mark.usefixtures("times")
def test_a_case_that_leaves_a_report_fails_alone(monkeypatch, capsys):
    check = mock.Mock(side_effect=[None, ValueError("gqa: seq_lens"), None])
    monkeypatch.setattr("onepass.check_bad_values", check)
    assert run("mtp-norm", "--no-peers", "--json", "figures.json") == 1
    assert "failed: ValueError: gqa: seq_lens" in capsys.readouterr().out
    cases = json.loads(Path("figures.json").read_text())["cases"]
    assert list(cases) == ["mtp-norm/t1", "mtp-norm/t8192"]


@pytest.mark.usefixtures("times")
@pytest.mark.parametrize("has_faulted", [False, True])
def test_only_a_fault_costs_a_failing_peer_its_process(has_faulted, monkeypatch):
    def fail(*_):
        raise RuntimeError("no kernel")

    monkeypatch.setattr(peers, "check_peer", fail)
    job = (bench.CASES["gqa-decode/b1-l1024"], "FlashAttention 3")
    if has_faulted:
        monkeypatch.setattr(torch.cuda, "synchronize", fail)
        with pytest.raises(RuntimeError):
            peers.measure_peer(*job)
    else:
        assert peers.measure_peer(*job) == "RuntimeError: no kernel"


@pytest.mark.usefixtures("checkout")
def test_a_peer_that_hangs_is_waited_for_once(times):
    times["cuDNN, attention alone"] = WorkerTimeoutError("no result")
    assert run("gqa-decode/b1-", "--record", str(report.RECORD)) == 0
    cases = read_record()["cases"].values()
    assert [figures["peers"] for figures in cases] == [{"FlashAttention 3": 4.0}] * 3
    reasons = [figures["not_measured"]["cuDNN, attention alone"] for figures in cases]
    assert reasons == ["no result", *["skipped after it hung in b1-l1024"] * 2]


@pytest.mark.usefixtures("checkout", "times")
def test_the_time_of_a_peer_that_differs_is_only_a_remark(monkeypatch):
    def refuse(*_):
        raise peers.MismatchError("not ours")

    monkeypatch.setattr(peers, "check_peer", refuse)
    assert run("gqa*l1024", "--record", str(report.RECORD)) == 0
    (figures,) = read_record()["cases"].values()
    assert figures["peers"] == {}
    assert figures["not_measured"]["FlashAttention 3"] == "MismatchError: not ours, in 4.0 µs"


def test_a_failure_of_ours_fails_the_run_but_does_not_end_it(times, capsys):
    times[None] = RuntimeError("no kernel")
    assert run("mtp-norm") == 1
    assert capsys.readouterr().out.count("failed: RuntimeError: no kernel") == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "timing needs a GPU: no driver"),
        (["gqa", "conv"], "no case matches 'conv'; there are: kda-prepare/h64-t8192"),
        (["--skip-peers", "conv"], "no case matches 'conv'"),
        (["--record", "record.json"], "at the root of a source checkout"),
        (["--resume"], "--resume goes with --record"),
        (["--resume", "--record", "absent.json"], "where FILE exists"),
        (["--sweep"], "timing needs a GPU: no driver"),
        (["--sweep", "conv"], "no series matches 'conv'"),
        (["--json", "a.json", "--record", "b.json"], "--json does not go with --record"),
        (["--report"], "no record at docs/benchmarks/h100.json"),
    ],
)
def test_misuse_is_explained(arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(command, "cuda_problem", lambda: "no driver")
    assert run(*arguments) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("has_second", [False, True])
def test_the_report_is_written_from_the_records(record, has_second):
    second = record | {"gpu": "NVIDIA H200"} if has_second else None
    save(record, report.RECORD)
    if second:
        save(second, report.SECOND_RECORD)
    assert run("--report") == 0
    for path, text in report.render(record, second).items():
        assert path.read_text(encoding="utf-8") == text


SUITE = """
import os
import pytest

@pytest.mark.cuda
def test_passes(): assert os.environ["ONEPASS_REQUIRE_CUDA"] == "1"
@pytest.mark.cuda
def test_fails(): assert False
@pytest.mark.cuda
def test_errs(missing_fixture): pass
@pytest.mark.cuda
def test_skips(): pytest.skip()
def test_needs_no_gpu(): pass
"""


@pytest.mark.parametrize(
    ("suite", "outcomes"),
    [(SUITE, {"passed": 1, "failed": 2}), ("", {"passed": 0, "failed": 1})],
    ids=["errors", "no tests"],
)
def test_whatever_is_not_a_clean_run_counts_as_failure(suite, outcomes, monkeypatch):
    monkeypatch.setattr("onepass.bench.cuda_tests._MAX_WORKERS", 1)
    Path("test_suite.py").write_text(suite)
    assert run_cuda_tests() == outcomes
