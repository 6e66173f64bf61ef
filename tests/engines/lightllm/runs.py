"""Small models, and runs of the server on them."""

import json
import re
import socket
from dataclasses import dataclass, field
from pathlib import Path

import torch

from engines import harness
from engines.harness import TOKENS, VOCABULARY, Forks
from onepass.bench.engines.lightllm.models import MODELS, write_formats, write_tokenizer
from onepass.bench.engines.lightllm.server import command_line

DELTA_LAYERS = 2

PREFILL_GRAPHS = {"enable_prefill_cudagraph": True, "prefill_cudagraph_max_handle_token": 8}
MTP = {"mtp_mode": "eagle_with_att", "mtp_step": 2}
TWO_RANKS = {"tp": 2, "disable_flashinfer_allreduce": True, "disable_symm_mem_allreduce": True}

OPTIONS = {
    "batch_max_tokens": 72,
    "chunked_prefill_size": 72,
    "data_type": "float16",  # Triton's interpreter has no arithmetic in bfloat16.
    "disable_audio": True,
    "disable_shm_warning": True,
    "disable_vision": True,
    "eos_id": 2,
    "graph_max_batch_size": 3,
    "graph_split_batch_size": 1,  # So two requests are padded to three.
    "host": "127.0.0.1",
    "linear_att_hash_page_size": 32,
    "llm_decode_att_backend": ["triton", "triton"],
    "llm_prefill_att_backend": ["triton", "triton"],
    "max_req_total_len": 256,
    "max_total_token_num": 1024,
    "running_max_req_size": 4,
}

ENVIRONMENT = {"DISABLE_CHECK_MAX_LEN_INFER": "1", "LIGHTLLM_LOG_LEVEL": "info"}

_WIDTHS = {
    "full_attention_interval": 2,
    "hidden_size": 256,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "max_position_embeddings": 512,
    "moe_intermediate_size": 128,
    "num_attention_heads": 2,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "num_key_value_heads": 1,
    "shared_expert_intermediate_size": 128,
    "vocab_size": VOCABULARY,
}


@dataclass
class SmallModel(harness.SmallModel):
    """``quant_type`` is the format of each matrix that the engine can quantise."""

    quant_type: str = "none"


def small(name, quant_type="none", **changes):
    """Return one of the benchmark's models, narrowed. Every other layer is a Gated DeltaNet."""
    config = MODELS[name].config(2 * DELTA_LAYERS)
    config.get("text_config", config).update(_WIDTHS | changes)
    return SmallModel(name, config, quant_type)


def dense(quant_type="none"):
    """Return a Qwen3.5 without experts."""
    model = small("qwen3.5", quant_type, num_experts=0, intermediate_size=256)
    model.config["model_type"] = "qwen3_5"
    return model


def write_model(folder, model, options):
    """Put the model's files in the folder, and return a command line that serves it."""
    (folder / "config.json").write_text(json.dumps(model.config))
    write_tokenizer(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        places = {"model_dir": folder, "port": free.getsockname()[1]}
    places["quant_cfg"] = write_formats(folder, model.quant_type)
    return list(command_line(OPTIONS | places | options))


def remove_leftovers(name):
    """A killed server leaves shared memory, locks and sockets, each with its unique name."""
    for path in (*Path("/dev/shm").glob(f"*{name}*"), *Path("/tmp").glob(f"*{name}*")):
        path.unlink(missing_ok=True)


@dataclass
class Step(harness.Step):
    """Its mode is PREFILL or DECODE, with DRAFT_ before it for a draft model's."""

    logits: torch.Tensor | None = None
    distances: dict = field(default_factory=dict)  # Those of the stages that ran both ways.


@dataclass
class Job:
    """What a server is asked for.

    ``stages`` is its ONEPASS_LIGHTLLM. Those in ``compare`` run both ways instead, as in the
    benchmark. Each of the ``changes`` is the path of a function that changes the engine before it
    starts, and then its arguments.
    """

    model: SmallModel
    batches: list
    options: dict
    stages: str
    compare: tuple
    changes: tuple
    tokens: int


class Launcher(Forks):
    """The process of launcher.py."""

    def __init__(self, paths, folders):
        super().__init__("engines.lightllm.launcher", paths, ENVIRONMENT, folders)

    def run(
        self, model, batches, *, stages="all", compare=(), changes=(), tokens=TOKENS, **options
    ):
        """Start a server with these options, and send it each batch of prompts."""
        job = Job(model, batches, options, stages, compare, changes, tokens)
        replies, log, ranks = self.submit(job)
        return read_run(log, [prompt for batch in batches for prompt in batch], replies, ranks)


def read_run(log, prompts=(), replies=(), ranks=()):
    """The engine starts each line of a message with its level, time and place."""
    log = re.sub(r"(?m)^INFO \S+ \S+ \[\S+\] ", "", log.replace("\r", ""))
    return harness.Run(log, prompts, replies, ranks, _worst(ranks))


def _worst(ranks):
    """Return the worst distance of each stage's results and pools, over all steps."""
    worst = {}
    for step in (step for steps in ranks for step in steps):
        for subject, distance in step.distances.items():
            if distance["rows"]:
                worst[subject] = max(worst.get(subject, 0), distance["worst"])
    return worst
