"""An ``sglang.Engine``, whose scheduler's process has the probe."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from typing_extensions import override

from onepass.bench.engines.cases import CHUNK, Case
from onepass.bench.engines.engine import Engine, Reply
from onepass.bench.engines.models import MODELS
from onepass.bench.engines.probe import Setup
from onepass.bench.engines.sglang.cases import GROUPS, MTP
from onepass.bench.engines.sglang.probe import (
    DECODES,
    PREFILLS,
    STATUS_KEY,
    PacedStatus,
    SchedulerProbe,
    run_scheduler,
)
from onepass.engines.sglang.planning import PLUGIN

# The pools are capped, so that several engines can share a GPU.
_OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "enable_multimodal": False,
    "grammar_backend": "none",
    "log_level": "info",
    "watchdog_timeout": 1200,
    "kv_cache_dtype": "bfloat16",
    "context_length": 40960,
    "chunked_prefill_size": CHUNK,
    "cuda_graph_bs_prefill": [CHUNK],
    "mem_fraction_static": 0.9,
    "max_total_tokens": 300_000,
    "max_running_requests": 32,
    "max_mamba_cache_size": 192,
}
_COMPARED_GRAPHS = {"cuda_graph_bs_decode": [1, 8], "cuda_graph_bs_prefill": [512, 2048]}


class SGLang(Engine):
    """Its options are arguments of ``sglang.Engine``."""

    plugin = PLUGIN
    models = MODELS
    groups = GROUPS
    comparing = _COMPARED_GRAPHS | {"enable_mixed_chunk": True}
    drafting = _COMPARED_GRAPHS | MTP

    def __init__(self, setup: Setup, folder: Path) -> None:
        from sglang.srt.entrypoints import engine

        scheduler = partial(run_scheduler, SchedulerProbe(setup))
        engine.Engine.run_scheduler_process_func = staticmethod(scheduler)
        options = {**_OPTIONS, **setup.model.options, **setup.options}
        self._engine = engine.Engine(model_path=str(folder), **options)

    @override
    def generate(
        self,
        prompts: list[list[int]],
        tokens: int | Sequence[int],
        shown_ids: Sequence[int] = (),
        *,
        request_ids: list[str] | None = None,
    ) -> list[Reply]:
        options: dict[str, Any] = {"rid": request_ids}
        if shown_ids:
            options.update(return_logprob=True, token_ids_logprob=[list(shown_ids)] * len(prompts))
        return list(map(_reply, generate(self._engine, prompts, tokens, **options)))

    @override
    def profile(self, case: Case, prompts: list[list[int]], tokens: int | Sequence[int]) -> None:
        prefix = DECODES if case.steps else PREFILLS
        ids = [f"beside-{case.name}-{i}" for i in range(case.decoding)]
        ids += [f"{prefix}-{case.name}-{i}" for i in range(case.requests)]
        self.generate(prompts, tokens, request_ids=ids)

    @override
    def flush_cache(self) -> None:
        self._engine.flush_cache()

    @override
    def status(self) -> PacedStatus:
        return status(self._engine)

    @override
    def close(self) -> None:
        self._engine.shutdown()


def generate(
    engine: Any, prompts: list[list[int]], tokens: int | Sequence[int], **options: Any
) -> list[Any]:
    """Return an ``sglang.Engine``'s own replies to greedy requests of exactly so many tokens."""

    def greedy(count: int) -> dict[str, Any]:
        return {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}

    sampling = greedy(tokens) if isinstance(tokens, int) else list(map(greedy, tokens))
    return list(engine.generate(input_ids=prompts, sampling_params=sampling, **options))


def status(engine: Any) -> PacedStatus:
    """Return what the probe of an ``sglang.Engine``'s first rank has added to its state."""
    result: PacedStatus = engine.get_server_info()["internal_states"][0][STATUS_KEY]
    return result


def _reply(reply: Any) -> Reply:
    tokens, facts = reply["output_ids"], reply["meta_info"]
    shown = [[entry[0] for entry in step] for step in facts.get("output_token_ids_logprobs", ())]
    return Reply(tokens, facts["cached_tokens"], facts.get("spec_verify_ct", len(tokens)), shown)
