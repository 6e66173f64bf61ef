"""Asks the launcher's process for a run of the engine, and reads what the engine did in it."""

from collections import Counter
from dataclasses import dataclass, field

import torch

from engines import harness
from engines.harness import TOKENS, Forks, Run
from onepass.bench.engines.models import MODELS

NO_GRAPHS = {"disable_cuda_graph": True}
NO_PREFILL_GRAPHS = {"cuda_graph_backend_prefill": "disabled"}
TWO_RANKS = {"tp_size": 2, "disable_custom_all_reduce": True}

_OPTIONS = {
    "chunked_prefill_size": 1024,
    "context_length": 2048,
    "cuda_graph_bs_decode": [2],
    "cuda_graph_bs_prefill": [32],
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
    "SGLANG_HOST_IP": "127.0.0.1",
    # Nothing is compiled. Without NCCL, the engine asks torch.distributed.
    "SGLANG_JIT_DEEPGEMM_PRECOMPILE": "0",
    "SGLANG_NCCL_SO_PATH": "absent",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    # The Rust tree was built for another PyTorch, and misreads the tensors of ours.
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
    # Otherwise, prompts as short as ours would get dense attention outside a graph.
    "SGLANG_DSA_PREFILL_DENSE_ATTN_KV_LEN_THRESHOLD": "0",
    # Otherwise, two ranks would leave their message queue in /dev/shm.
    "SGLANG_USE_MESSAGE_QUEUE_BROADCASTER": "0",
}


@dataclass
class Step(harness.Step):
    """Its mode is the name of the engine's."""

    before: Counter = field(default_factory=Counter)  # The operations since the previous step.
    rows: torch.Tensor | None = None  # The attention cache's rows, by request and position.


class Launcher(Forks):
    """The process of launcher.py."""

    def __init__(self, packages, folders):
        super().__init__("engines.sglang.launcher", [packages], _ENVIRONMENT, folders)

    def run(
        self, model, batches, *, stages="all", environment=None, compare=(), fault=(), **options
    ):
        """Start an engine with these options and this ONEPASS_SGLANG, and send each batch.

        The stages in ``compare`` run both ways, as in the benchmark. A ``fault`` is the name of a
        function in computing.py that breaks something, and then its arguments.
        """
        environment = {"ONEPASS_SGLANG": stages, **(environment or {})}
        options = _OPTIONS | MODELS[model.name].options | options
        arguments = model, batches, environment, compare, fault, options
        (replies, distances), log, ranks = self.submit(("engines.sglang.serving:serve", *arguments))
        prompts = [prompt for batch in batches for prompt in batch]
        return Run(log, prompts, replies, ranks, distances)


def cold_pass(launcher, model, batches, reply_length=2 * TOKENS, **options):
    """Prefill each prompt and its reply alone and at once, with no graph and no prefix cache."""
    texts = [[*text, *[0] * reply_length] for batch in batches for text in batch]
    cold = launcher.run(
        model,
        [[text] for text in texts],
        chunked_prefill_size=2048,
        disable_cuda_graph=True,
        disable_radix_cache=True,
        **options,
    )
    assert [step.mode for step in cold.ranks[0]].count("EXTEND") == len(texts)
    return cold
