"""A ``vllm.LLM`` whose scheduler and worker run in this process.

It then imports vLLM once, forms the same batches in every run, and raises its own errors. The
scheduler still runs a step ahead of the GPU, as in a server.
"""

import itertools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from typing_extensions import override

from onepass.bench.engines.cases import CHUNK, DRAFT_TOKENS, PLAIN, Case, Group
from onepass.bench.engines.engine import Engine, EngineError, Reply, merge_options
from onepass.bench.engines.probe import Setup, Status
from onepass.bench.engines.vllm.models import MODELS
from onepass.bench.engines.vllm.probe import WorkerProbe
from onepass.engines.vllm.planning import PLUGIN

# The user's own values hold.
_ENVIRONMENT = {
    PLUGIN.switch: "all",
    "HF_HUB_OFFLINE": "1",
    "VLLM_DEEP_GEMM_WARMUP": "skip",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}

_OPTIONS = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "max_logprobs": -1,
    "max_model_len": 40960,
    "max_num_batched_tokens": CHUNK,
    "max_num_seqs": 32,
    # Beside a pool of a given size, this is only the share that must be free at the start.
    "gpu_memory_utilization": 0.05,
    # The engine would compile kernels for every size of batch. A case's first run compiles its own.
    "kernel_config": {"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
}
_PROFILED_STEPS = 7
_POOL_BYTES = 12 * 2**30  # For all of a model's layers. Several engines can then share a GPU.


def _graphs(requests: list[int], tokens: list[int]) -> dict[str, Any]:
    sizes = {
        "decode_cudagraph_capture_request_sizes": requests,
        "prefill_cudagraph_capture_token_sizes": tokens,
    }
    return {"compilation_config": sizes}


# A comparison holds six copies of a pool at once, and as many in its graphs, so they are small.
_COMPARING = _graphs([1, 8], [512, 2048]) | {
    "kv_cache_memory_bytes": 2**29,
    "kernel_config": {"enable_flashinfer_autotune": False},
}


class VLLM(Engine):
    """Its options are arguments of ``vllm.LLM``. A section's entries are added to the driver's."""

    plugin = PLUGIN
    models = MODELS
    label = "hybrid"
    # On Hopper, the engine's own prefill graphs end at 512 tokens.
    groups = (Group(PLAIN, _graphs([1, 32], [512])),)
    kernels: ClassVar[Mapping[str, str]] = {
        "Routers": r"group(ed)?_topk|topkgating|moetopk|ll_?(bf16|fp32w)|routergemm",
        "Linear attention": r"planar_conv|post_conv|solve_tril|x64_inverse|layer_norm_fwd_kernel",
        "Attention": r"and_cache_mla|convert_req_index|pad_query_heads|rope_gate",
        "Indexer": r"indexer|fwht|expand_pools|topkperrow|topkunified",
        "Experts": r"_ep_(scatter|gather)|silu_mul_quant_sorted|swiglu_limit_pad",
        "Projections": r"block_scaled_mm|fp8_blockscale",
    }
    comparing = _COMPARING
    drafting = _COMPARING | {
        "speculative_config": {"method": "mtp", "num_speculative_tokens": DRAFT_TOKENS - 1}
    }

    def __init__(self, setup: Setup, folder: Path) -> None:
        os.environ.update(_ENVIRONMENT | os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
        from vllm import LLM

        self._probe = WorkerProbe(setup)
        self._probe.register()
        pool = {"kv_cache_memory_bytes": _POOL_BYTES * setup.layers // setup.model.layers}
        options = merge_options(_OPTIONS, pool, setup.model.options, setup.options)
        self._llm = LLM(str(folder), distributed_executor_backend="uni", **options)
        self._core = self._llm.llm_engine.engine_core.engine_core

    @override
    def generate(
        self, prompts: list[list[int]], tokens: int | Sequence[int], shown_ids: Sequence[int] = ()
    ) -> list[Reply]:
        first_step = self._core.num_executed_steps
        self._enqueue(prompts, tokens, shown_ids)
        results = self._llm.wait_for_completion(use_tqdm=False)
        steps = self._core.num_executed_steps - first_step
        return [
            Reply(
                list(output.token_ids),
                result.num_cached_tokens,
                steps,
                [[step[each].logprob for each in shown_ids] for step in output.logprobs or ()],
            )
            for result in results
            for output in result.outputs
        ]

    @override
    def profile(self, case: Case, prompts: list[list[int]], tokens: int | Sequence[int]) -> None:
        # The first requests decode beside the others' prompts, and must outlast those.
        self._enqueue(prompts, 1 + case.steps)
        scheduler, step = self._core.scheduler, self._llm.llm_engine.step
        while any(x.num_computed_tokens < x.num_prompt_tokens for x in scheduler.requests.values()):
            if case.steps:
                step()
            else:
                self._probe.profile(case.requests, step)
        for _ in range(min(case.steps, _PROFILED_STEPS)):
            self._probe.profile(len(scheduler.running), step)
        self._llm.wait_for_completion(use_tqdm=False)

    @override
    def flush_cache(self) -> None:
        if not self._llm.reset_prefix_cache():
            raise EngineError("the engine did not empty its prefix cache")

    @override
    def status(self) -> Status:
        return self._probe.status()

    @override
    def close(self) -> None:
        """It has no other process, and this one's end frees its memory."""

    def _enqueue(
        self, prompts: list[list[int]], tokens: int | Sequence[int], shown_ids: Sequence[int] = ()
    ) -> None:
        from vllm import SamplingParams

        greedy = {"temperature": 0, "ignore_eos": True, "detokenize": False}
        shown = list(shown_ids) or None
        counts = itertools.repeat(tokens, len(prompts)) if isinstance(tokens, int) else tokens
        sampling = [SamplingParams(max_tokens=n, logprob_token_ids=shown, **greedy) for n in counts]
        self._llm.enqueue(
            [{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False
        )
