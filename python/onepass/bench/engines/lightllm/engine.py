"""LightLLM's own server, whose model worker has the probe."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from typing_extensions import override

from onepass.bench.engines.cases import CHUNK, DRAFT_TOKENS, PLAIN, Case, Group
from onepass.bench.engines.engine import Engine, EngineError, Reply
from onepass.bench.engines.lightllm.models import MODELS, write_formats, write_tokenizer
from onepass.bench.engines.lightllm.probe import WorkerProbe
from onepass.bench.engines.lightllm.server import Server
from onepass.bench.engines.probe import Setup, Status
from onepass.engines.lightllm.planning import PLUGIN

# The pools are capped, so that several engines can share a GPU.
_OPTIONS = {
    "quant_type": "fp8w8a8-b128-deepgemm",
    "disable_vision": True,
    "disable_audio": True,
    "disable_shm_warning": True,
    "chunked_prefill_size": CHUNK,
    "max_req_total_len": 40960,
    "max_total_token_num": 2**17,
    "running_max_req_size": 40,  # Those of the batch before are let go of a little later.
    "linear_att_cache_size": 32,
    # These leave two graphs: that of one request, and that of the largest batch.
    "graph_max_batch_size": 32,
    "graph_split_batch_size": 1,
    "graph_grow_step_size": 32,
    # A new request would wait for up to 30 ms, which is a large share of a prefill's time.
    "schedule_time_interval": 0.005,
}

_COMPARED_GRAPHS = {"graph_max_batch_size": 8}

_KERNELS = {
    "Routers": r"topk_?gating|softmax_topk|append_fused_shared",
    "Linear attention": r"gated_rmsnorm|solve_tril|merge_16x16",
    "Experts": r"grouped_matmul",
    "Other": r"rms_norm|copy_kv_index|destindex",
}

# Quantising this projection's input would magnify any difference in `gdn` several times.
_AFTER_STAGES = ("out_proj_weight",)


class LightLLM(Engine):
    """Its options are the server's flags, without their dashes."""

    plugin = PLUGIN
    models = MODELS
    label = "hybrid"
    groups = (Group(PLAIN, {}),)
    kernels = _KERNELS
    comparing = _COMPARED_GRAPHS
    drafting = _COMPARED_GRAPHS | {"mtp_mode": "eagle_with_att", "mtp_step": DRAFT_TOKENS - 1}

    def __init__(self, setup: Setup, folder: Path) -> None:
        options = {**_OPTIONS, **setup.model.options, **setup.options}
        if options.get("tp", 1) != 1:
            raise EngineError("tp: the benchmark runs one rank")
        unquantized = _AFTER_STAGES if setup.for_comparing else ()
        formats = write_formats(folder, options["quant_type"], unquantized)
        write_tokenizer(folder)
        self._probe, far_end = multiprocessing.Pipe()
        options = {"model_dir": folder, "quant_cfg": formats, **options}
        self._server = Server(options, WorkerProbe(setup, far_end).register)

    @override
    def generate(
        self, prompts: list[list[int]], tokens: int | Sequence[int], shown_ids: Sequence[int] = ()
    ) -> list[Reply]:
        if shown_ids:
            self._ask("show", shown_ids)
        counts = [tokens] * len(prompts) if isinstance(tokens, int) else tokens
        with ThreadPoolExecutor(len(prompts)) as clients:
            replies = list(clients.map(self._continue, prompts, counts))
        if not shown_ids:
            return replies
        shown = self._ask("take_shown", prompts)
        return [
            reply._replace(log_probabilities=own) for reply, own in zip(replies, shown, strict=True)
        ]

    @override
    def profile(self, case: Case, prompts: list[list[int]], tokens: int | Sequence[int]) -> None:
        self._ask("watch", "decode" if case.steps else "prefill")
        self.generate(prompts, tokens)
        self._ask("watch", None)

    @override
    def flush_cache(self) -> None:
        self._ask("flush_cache")

    @override
    def status(self) -> Status:
        status: Status = self._ask("status")
        return status

    @override
    def close(self) -> None:
        self._server.close()

    def _continue(self, prompt: list[int], count: int) -> Reply:
        greedy = {"do_sample": False, "ignore_eos": True, "max_new_tokens": count}
        request = {"inputs": prompt, "parameters": {**greedy, "return_details": True}}
        details = self._server.post("/generate", request)["tokens"]
        if len(details) != count:  # The server shortens a request that exceeds its context.
            raise EngineError(f"expected {count} tokens, got {len(details)}")
        steps = count - details[-1]["mtp_accepted_token_num"]
        return Reply([each["id"] for each in details], details[0]["prompt_cache_len"], steps)

    def _ask(self, method: str, *args: Any) -> Any:
        """Call a method of the probe, which answers once the engine has let go of every request."""
        self._probe.send((method, args))
        if self._probe not in wait([self._probe, self._server.sentinel]):
            raise EngineError("the server has ended")
        return self._probe.recv()
