"""What the tests of every engine share: a process that forks engines, and the record of a run."""

import gc
import multiprocessing
import os
import pkgutil
import random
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

TESTS = Path(__file__).parents[1]
TOKENS = 4
VOCABULARY = 512

ENVIRONMENT = {
    # Nothing leaves this machine.
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    # Nothing is compiled, and no real GPU is used.
    "CUDA_VISIBLE_DEVICES": "",
    "TORCHDYNAMO_DISABLE": "1",
    # OpenMP's threads do not survive a fork.
    "OMP_NUM_THREADS": "1",
}

_SECONDS_PER_JOB = 300  # Ranks that disagree on a collective would wait for each other.


def prompt(length, seed):
    """Two prompts with the same seed begin alike."""
    return random.Random(seed).choices(range(2, VOCABULARY), k=length)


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
    collectives: list = field(default_factory=list)
    first_delta: torch.Tensor | None = None  # That layer's result, before its output projection.
    sinks: list = field(default_factory=list)  # Those of each sparse attention, a value a head.
    routes: list = field(default_factory=list)  # The ids of each router.
    padded_tokens: int = 0  # As the experts got them.
    expert_maps: list = field(default_factory=list)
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
    replies: list[dict]  # Each has its request's id, and the number of tokens that were cached.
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

    def first_layer(self):
        """Return, for each request, the first delta layer's result at each position computed."""
        results = {reply["id"]: {} for reply in self.replies}
        for step in self.ranks[0]:
            rows = iter(step.first_delta.float())
            for request, positions in step.positions.items():
                results[request] |= zip(positions, rows, strict=False)
        return list(results.values())


def assert_same_values(run, cold):
    """The first layer's input is the embedding, so its result depends on nothing but the text."""
    pairs = zip(run.first_layer(), cold.first_layer(), strict=True)
    for request, (served, whole) in enumerate(pairs):
        assert max(served) >= len(run.prompts[request]) + TOKENS - 2
        for position, row in served.items():
            distance = (row - whole[position]).norm() / whole[position].norm()
            assert distance < 0.02, f"request {request}, position {position}"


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


class Forks:
    """A process that has imported an engine, and that alone has it on its path.

    The import takes longer than a job, so each job is a fork of that process. A job is a folder.
    """

    def __init__(self, module, packages, environment, folders):
        """``module`` imports the engine and then calls :func:`serve_jobs`."""
        self._folders = folders
        paths = [TESTS, *packages, *filter(None, [os.environ.get("PYTHONPATH")])]
        home = folders.mktemp("home")  # Engines make their caches there.
        places = {"HOME": str(home), "PYTHONPATH": ":".join(map(str, paths))}
        self._process = subprocess.Popen(
            [sys.executable, "-m", module],
            cwd=home,
            env=os.environ | ENVIRONMENT | environment | places,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def submit(self, job):
        """Run a job in a new folder. Return its result, its log and the steps of each rank."""
        folder = self._folders.mktemp("engine")
        torch.save(job, folder / "job.pt")
        (folder / "log").touch()
        print(folder, file=self._process.stdin, flush=True)
        status = self._process.stdout.readline().strip()
        log = (folder / "log").read_text(errors="replace")
        if status != "0":
            raise RuntimeError(f"the engine failed. {folder / 'log'} ends:\n{log[-5000:]}")
        ranks = [_load(path) for path in sorted(folder.glob("rank*.pt"))]
        return _load(folder / "result.pt"), log, ranks

    def call(self, function, *args):
        """Return what "module:function" returns in a fork. Its jobs must go to :func:`call_in`."""
        return self.submit((function, *args))[0]

    def close(self):
        """End the process, and any engine that an interrupted test has left."""
        with suppress(subprocess.TimeoutExpired):
            self._process.communicate(timeout=10)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def serve_jobs(serve):
    """Call ``serve(job, folder)`` in a fork, for each folder that is named on standard input."""

    def serve_and_save(folder):
        with (folder / "log").open("w") as log:
            for stream in (1, 2):
                os.dup2(log.fileno(), stream)
        torch.save(serve(_load(folder / "job.pt"), folder), folder / "result.pt")

    gc.freeze()  # The engines' collections would walk all that is imported, in each fork.
    for line in sys.stdin:
        fork = multiprocessing.get_context("fork").Process
        job = fork(target=serve_and_save, args=[Path(line.strip())])
        job.start()
        job.join(_SECONDS_PER_JOB)
        print(job.exitcode, flush=True)


def call(job):
    """A job is "module:function", or a tuple of that and the function's arguments."""
    function, *args = [job] if isinstance(job, str) else job
    return pkgutil.resolve_name(function)(*args)


def call_in(job, folder):
    """Serve a job by calling it in its folder."""
    os.chdir(folder)
    return call(job)


def save_steps(steps, folder):
    """Leave this rank's steps for the tests."""
    torch.save(steps, folder / f"rank{torch.distributed.get_rank()}.pt")


def _load(path):
    return torch.load(path, weights_only=False)
