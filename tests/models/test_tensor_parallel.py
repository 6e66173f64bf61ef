"""Two ranks on the CPU: transformers' own plans, and the example that calls the ops."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import onepass
from models.families import tiny
from models.harness import OpCalls, narrowed, random_ids, row_errors, run_steps

EXAMPLE = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
RANKS = 2


def _free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run_ranks(*command):
    """It sets the variables that torchrun would, which saves importing PyTorch once more."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
    shared |= {"WORLD_SIZE": str(RANKS), "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    shared |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    ranks = [
        subprocess.Popen(
            [sys.executable, *command],
            env=os.environ | shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(RANKS)
    ]
    try:
        output = "".join(rank.communicate(timeout=240)[0] for rank in ranks)
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0] * RANKS
    return output


# A rank's share of an expert must still be a multiple of 128 wide.
_WIDE = {"moe_intermediate_size": 256}
_SPARSE_ONLY = {"layer_types": ["full_attention"] * 3, "index_topk": 64}
_PLANS = [
    ("qwen3", {}, {}),
    ("qwen3_next", _WIDE, {}),
    ("glm5_next", _WIDE | _SPARSE_ONLY, {}),
    ("deepseek_v4", {}, {"enable_expert_parallel": True}),
]


@pytest.mark.heavy
def test_a_tp_plan_keeps_every_op(tmp_path):
    ids, steps, wholes = random_ids(2, 12), [10, 1, 1], {}
    for family, sizes, options in _PLANS:
        model = wholes[tmp_path / family] = narrowed(tiny(family, **sizes))
        model.save_pretrained(tmp_path / family)
        job = {"class": type(model).__name__, "options": options, "ids": ids, "steps": steps}
        torch.save(job, tmp_path / family / "job.pt")
    run_ranks("-m", "models.tp_rank", *wholes)
    for folder, whole in wholes.items():
        first, second = (torch.load(folder / f"rank{rank}.pt") for rank in range(RANKS))
        assert first["skipped"] == onepass.patch(whole).skipped, folder.name
        with OpCalls() as calls:
            expected = run_steps(whole, ids, steps).float()
        assert first["counts"] == calls.counts, folder.name
        for reference in (expected, first["stock"].float()):
            assert row_errors(first["patched"], reference).median() < 0.03, folder.name
        assert torch.equal(first["restored"], first["stock"]), folder.name
        assert torch.equal(first["tokens"], second["tokens"]), folder.name


@pytest.mark.heavy
def test_the_example_matches_one_rank():
    output = run_ranks(EXAMPLE)
    percents = dict(re.findall(r"(\w+): 2 ranks are within ([\d.]+)%", output))
    assert percents.keys() == {"KdaLayer", "SparseLayer"}
    assert all(float(percent) < 1 for percent in percents.values())
