import os
import re
import subprocess
import sys

import pytest
import torch

import onepass
from onepass import bench, cli, info
from onepass.engines import onnxruntime


def test_runs_as_a_module():
    command = [sys.executable, "-m", "onepass", "--version"]
    assert subprocess.check_output(command, text=True) == f"onepass {onepass.__version__}\n"


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_output_that_nobody_reads_ends_quietly(unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as closed:
        result = subprocess.run(
            [sys.executable, "-m", "onepass", "info"],
            stdout=closed,
            stderr=subprocess.PIPE,
            env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
            check=False,
        )
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize(
    "argv", [[], ["train"], ["demo", "--prompt", ""], ["demo", "--pro", "abbreviated"]]
)
def test_bad_usage(argv, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(argv)
    assert "usage: onepass" in capsys.readouterr().err


def _info(capsys):
    assert cli.main(["info"]) == 0
    return dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())


def test_info_says_why_cuda_is_unavailable(monkeypatch, capsys):
    monkeypatch.setattr(info, "cuda_problem", lambda _index=0: "no driver")
    facts = _info(capsys)
    assert facts["backend"] == "CPU (CUDA is unavailable: no driver)"
    assert facts["onepass"] == onepass.__version__
    assert facts["torch"] == torch.__version__


def test_info_says_if_the_custom_ops_were_left_out(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(onnxruntime, "_library_folder", lambda: tmp_path)
    assert _info(capsys)["custom-ops"].startswith("not built")


@pytest.mark.cuda
def test_info_names_the_gpu(capsys):
    facts = _info(capsys)
    assert facts["backend"] == f"CUDA ({torch.cuda.get_device_name(0)})"
    assert re.fullmatch(r"\d+\.\d", facts["cuda-runtime"])
    assert re.fullmatch(r"\d+\.\d", facts["cuda-driver"])


def test_bench_gives_its_exit_status(monkeypatch):
    monkeypatch.setattr(bench, "run", lambda _args: 3)
    assert cli.main(["bench"]) == 3
