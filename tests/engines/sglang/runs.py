"""Asks the launcher's process for a run of the engine, and reads what the engine did in it."""

import json
import os
import re
import signal
import subprocess
import sys
import zlib
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils._pytree import tree_leaves

from onepass.bench.engines.models import MODELS

TESTS = Path(__file__).parents[2]
TOKENS = 4
VOCABULARY = 512

NO_GRAPHS = {"disable_cuda_graph": True}
NO_PREFILL_GRAPHS = {"cuda_graph_backend_prefill": "disabled"}
TWO_RANKS = {"tp_size": 2, "disable_custom_all_reduce": True}

_OPTIONS = {
    "chunked_prefill_size": 1024,
    "context_length": 2048,
    "cuda_graph_bs_decode": [2],
    "cuda_graph_bs_prefill": [32, 128, 320],
    "enable_multimodal": False,
    "grammar_backend": "none",
    "kv_cache_dtype": "bfloat16",
    "load_format": "dummy",
    "log_level": "info",
    "max_mamba_cache_size": 32,
    "max_running_requests": 4,
    "max_total_tokens": 8192,
    "sampling_backend": "pytorch",
    "skip_tokenizer_init": True,
}

_ENVIRONMENT = {
    # Nothing leaves this machine.
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    # Nothing is compiled, and no real GPU is used. Without NCCL, the engine asks torch.distributed.
    "CUDA_VISIBLE_DEVICES": "",
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
    "SGLANG_NCCL_SO_PATH": "absent",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "TORCHDYNAMO_DISABLE": "1",
    # The Rust tree was built for another PyTorch, and misreads the tensors of ours.
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
    # Otherwise, prompts as short as ours would get dense attention outside a graph.
    "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0",
    # Otherwise, two ranks would leave their message queue in /dev/shm.
    "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",
    # OpenMP's threads do not survive a fork.
    "OMP_NUM_THREADS": "1",
}


@dataclass
class SmallModel:
    """One of the benchmark's models, with the config.json of a few narrow layers."""

    name: str
    config: dict


@dataclass
class Step:
    """One forward pass of one rank."""

    mode: str
    positions: dict[str, range]  # Each request's id, and the positions of its tokens.
    in_graph: bool = False  # Whether a graph replayed any of the operations or collectives.
    delta_in_graph: bool = False
    operations: Counter = field(default_factory=Counter)
    launches: list = field(default_factory=list)  # Those and PyTorch's own kernels, in order.
    eager_launches: int = 0  # Of those, the ones that no graph replayed.
    before: Counter = field(default_factory=Counter)  # The operations since the previous step.
    collectives: list = field(default_factory=list)
    first_delta: torch.Tensor | None = None  # That layer's result, before its output projection.
    sinks: list = field(default_factory=list)  # Those of each sparse attention, a value a head.
    routes: list = field(default_factory=list)  # The ids of each router.
    padded_tokens: int = 0  # As the experts got them.
    expert_maps: list = field(default_factory=list)
    rows: torch.Tensor | None = None  # The attention cache's rows, by request and position.
    lists: torch.Tensor | None = None  # The rows that the last indexer chose for each token.
    last_read: torch.Tensor | None = None  # What the last hyper-connection gave.
    codes_made: list = field(default_factory=list)  # The FP8 codes of each hyper-connection.
    codes_taken: list = field(default_factory=list)  # Those that feed-forward layers got.
    last_product: torch.Tensor | None = None  # What the last linear layer got.

    @property
    def beside_products(self):
        """The operations but `linear`, whose number in a prefill depends on its length."""
        return {name: count for name, count in self.operations.items() if name != "linear"}

    def expected_routers(self, layers):
        """The engine's own routers are faster for more than 32 tokens."""
        return {"route": layers} if self.padded_tokens <= 32 else {}

    def observe(self, operator, arguments, replayed):
        library, name = operator._schema.name.split("::")
        if library != "profiler":
            self.launches.append(name if library == "onepass" else f"{library}.{name}")
            self.eager_launches += not replayed
        if library == "aten":
            return
        self.in_graph |= replayed
        if library == "c10d":
            tensors = filter(torch.is_tensor, tree_leaves(arguments))
            self.collectives.append((name, [(each.shape, each.dtype) for each in tensors]))
        elif library == "onepass":
            self.operations[name] += 1
            if name == "sparse_attention" and arguments["sinks"] is not None:
                self.sinks.append(arguments["sinks"].tolist())
            if name == "route":
                self.routes.append(arguments["ids"].tolist())
            if name == "moe":
                self.padded_tokens = len(arguments["x"])
            if name == "moe" and arguments["expert_map"] is not None:
                self.expert_maps.append(arguments["expert_map"].tolist())
            if name == "hyper_connection":
                self.last_read = _copy(arguments["out"])
            if name == "hyper_connection" and arguments.get("out_codes") is not None:
                self.codes_made.append(_digest(arguments["out_codes"], arguments["out_scales"]))
            if name in {"moe", "fp8_ffn"} and arguments["x_scales"] is not None:
                self.codes_taken.append(_digest(arguments["x"], arguments["x_scales"]))
            if name == "linear":
                self.last_product = _copy(arguments["x"])
            if name == "select_keys":
                self.lists = arguments["indices"].flatten(0, -2).clone()
            if name.startswith("delta_") and self.first_delta is None:
                self.first_delta = arguments["out"].flatten(1).clone()
                self.delta_in_graph = replayed


def _digest(*tensors):
    return [zlib.crc32(each.contiguous().view(torch.uint8).numpy()) for each in tensors]


def _copy(tensor):
    return None if tensor is None else tensor.clone()


@dataclass
class Run:
    """An engine's log, its prompts and replies, and the steps of each rank."""

    log: str
    prompts: list[list[int]]
    replies: list[dict]
    ranks: list[list[Step]]
    distances: dict  # Those of the stages that ran both ways.

    @property
    def table(self):
        """Who runs each stage, by the one table that the plugin has logged."""
        return self.logged("stages")

    def logged(self, title):
        tables = re.findall(rf"onepass {title}:\n((?:  .*\n)+)", self.log)
        assert len(tables) == 1, self.log
        return dict(line.split(maxsplit=1) for line in tables[0].splitlines())

    @property
    def operations(self):
        """The names of all that ran on onepass for the requests."""
        return {name for steps in self.ranks for step in steps for name in step.operations}


def kinds_of_steps(steps):
    return {(step.mode, step.in_graph) for step in steps}


def assert_same_collectives(ours, stock, layers):
    """Check that two ranks make the collectives that they make without the plugin."""
    assert not stock.operations
    assert len(ours.ranks) == 2
    for steps, stock_steps in zip(ours.ranks, stock.ranks, strict=True):
        assert [step.collectives for step in steps] == [step.collectives for step in stock_steps]
        # Each layer sums twice, so an empty record on both sides does not pass.
        assert min(len(step.collectives) for step in steps) >= 2 * layers


class Launcher:
    """The process of launcher.py, which alone has SGLang on its path."""

    def __init__(self, packages, folders):
        self._folders = folders
        paths = [str(TESTS), str(packages), *filter(None, [os.environ.get("PYTHONPATH")])]
        home = folders.mktemp("home")  # SGLang makes its caches there.
        self._process = subprocess.Popen(
            [sys.executable, "-m", "engines.sglang.launcher"],
            cwd=home,
            env=os.environ | _ENVIRONMENT | {"HOME": str(home), "PYTHONPATH": ":".join(paths)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(
        self, model, batches, *, stages="all", environment=None, compare=(), fault=(), **options
    ):
        """Start an engine with these options and this ONEPASS_SGLANG, and send each batch.

        The stages in ``compare`` run both ways, as in the benchmark. A ``fault`` is the name of a
        function in computing.py that breaks something, and then its arguments.
        """
        folder = self._folders.mktemp("engine")
        options = _OPTIONS | MODELS[model.name].options | options
        job = {"model": model.name, "batches": batches, "stages": stages, "options": options}
        job |= {"environment": environment or {}, "compare": compare, "fault": fault}
        (folder / "config.json").write_text(json.dumps(model.config))
        (folder / "job.json").write_text(json.dumps(job))
        (folder / "log").touch()

        print(folder, file=self._process.stdin, flush=True)
        status = self._process.stdout.readline().strip()
        log = (folder / "log").read_text(errors="replace")
        if status != "0":
            raise RuntimeError(f"the engine failed. {folder / 'log'} ends:\n{log[-5000:]}")
        replies, distances = json.loads((folder / "replies.json").read_text())
        ranks = [torch.load(path, weights_only=False) for path in sorted(folder.glob("rank*.pt"))]
        prompts = [prompt for batch in batches for prompt in batch]
        return Run(log, prompts, replies, ranks, distances)

    def close(self):
        """End the process, and any engine that an interrupted test has left."""
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=10)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
