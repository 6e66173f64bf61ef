"""Runs one delta layer of vLLM both ways, on batches that its own builder describes.

Triton's interpreter runs the engine's kernels. It cannot compute in bfloat16, so the layer is in
float16.
"""

import fnmatch
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
import triton.language as tl
from vllm import EngineArgs, distributed
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.ops import causal_conv1d
from vllm.models.glm5next.common.kda import Glm5NextLinearAttention
from vllm.platforms import current_platform
from vllm.third_party.flash_linear_attention.ops import chunk_delta_h
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.worker.utils import AttentionGroup
from vllm.v1.worker.workspace import init_workspace_manager

from engines import harness, pretend_gpu, pretend_triton
from engines.vllm.delta_batches import DRAFTS
from onepass.bench.engines.both_ways import Comparison
from onepass.bench.engines.models import MODELS
from onepass.engines.vllm.glm import kda
from onepass.engines.vllm.qwen import gdn
from onepass.engines.vllm.runner import Runner

_DEVICE = torch.device("cpu")
_PREFIX = "model.layers.0.attention"
_SLOTS_EACH = DRAFTS + 2  # A request has one for each token that it verifies, and a checkpoint's.
_MOST_REQUESTS = 6
_PAGE_PADDING = 256  # The engine pads a page to the size of an attention layer's.

_KERNELS = (
    "vllm.model_executor.layers.mamba.*",
    "vllm.models.glm5next.nvidia.ops.third_party.kda.*",
    "vllm.models.qwen3_5.common.*",
    "vllm.third_party.flash_linear_attention.*",
)

_OPTIONS = {
    "additional_config": {"gdn_prefill_backend": "triton"},
    "dtype": "float16",
    "enforce_eager": True,
    "language_model_only": True,
    "max_model_len": 2048,
    "max_num_seqs": _MOST_REQUESTS,
    "skip_tokenizer_init": True,
    "speculative_config": {"method": "mtp", "num_speculative_tokens": DRAFTS},
}


def compare(model, batches, options, environment):
    """Return, for each batch, the operations that ran and their distances from the engine's."""
    os.environ.update(environment)
    Path("config.json").write_text(json.dumps(model.config))
    config = EngineArgs(str(Path.cwd()), **_OPTIONS | options).create_engine_config()
    _interpret_kernels()
    with set_current_vllm_config(config), torch.inference_mode():
        layer = _Layer(model, config)
        return {name: layer.run(batch) for name, batch in batches.items()}


class _FixedGrid:
    """This kernel's grid function overwrites arguments that the interpreter has converted."""

    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        return lambda *args, **kwargs: self._kernel[grid(dict(kwargs))](*args, **kwargs)


class _Index(int):
    """A loop's index, which a compiled kernel can cast."""

    def to(self, _dtype):
        return self


def _interpret_kernels():
    pretend_triton.interpret_modules(*_KERNELS)
    current_platform.is_arch_support_pdl = pretend_gpu.returning(False)
    causal_conv1d._causal_conv1d_fwd_kernel = _FixedGrid(causal_conv1d._causal_conv1d_fwd_kernel)
    chunk_delta_h.range = lambda *bounds: map(_Index, range(*bounds))
    # The interpreter replaces Triton's functions, but not the names that these modules gave them.
    for pattern in _KERNELS:
        for module in map(sys.modules.get, fnmatch.filter(sys.modules, pattern)):
            for name in {"exp", "exp2", "log"} & vars(module).keys():
                setattr(module, name, lambda x, name=name: getattr(tl, name)(x))


class _Layer:
    """The engine's module with its pools and its builder, and our stage on it."""

    def __init__(self, model, config):
        distributed.init_distributed_environment(1, 0, f"file://{Path.cwd()}/ranks", 0)
        distributed.initialize_model_parallel()
        init_workspace_manager(_DEVICE)
        self._config, self._is_kda = config, model.name == "glm"
        self._module = module = self._make_module()
        MODELS[model.name].draw_weights(module, for_comparing=True, free_routing=True)

        spec = module.get_kv_cache_spec(config)
        blocks = 1 + _MOST_REQUESTS * _SLOTS_EACH
        pages = torch.zeros(blocks, 1, 1, spec.page_size_bytes + _PAGE_PADDING, dtype=torch.int8)
        module.bind_kv_cache(pages[..., :-_PAGE_PADDING])
        group = AttentionGroup(module.get_attn_backend(), [_PREFIX], spec, 0)
        group.create_metadata_builders(config, _DEVICE)
        self._builder = group.get_metadata_builder()

        engine = SimpleNamespace(vllm_config=config, attn_groups=[[group]])
        (hook,) = (kda if self._is_kda else gdn).hooks(Runner(engine, module))
        self._tokens = torch.zeros((), dtype=torch.int64)
        self._comparison = Comparison(self._tokens)
        self._comparison.install(hook)

    def run(self, batch):
        tokens = self._tokens.fill_(sum(request.tokens for request in batch.requests)).item()
        x = torch.randn(tokens + batch.padding, self._module.hidden_size, dtype=torch.float16)
        self._fill_pools(batch.requests)
        tables = {_PREFIX: self._describe(batch.requests)} if batch.has_tables else None
        step = harness.Step("", {})
        pretend_gpu.observers.append(step.observe)
        with set_forward_context(tables, self._config):
            self._module(x, None) if self._is_kda else self._module.forward_cuda(x)
        pretend_gpu.observers.remove(step.observe)
        return dict(step.operations), self._comparison.take()

    def _make_module(self):
        text = self._config.model_config.hf_text_config
        arguments = text, self._config, _PREFIX
        self._config.quant_config = None
        with set_default_torch_dtype(torch.float16):
            if self._is_kda:
                return Glm5NextLinearAttention(*arguments)
            is_next = text.model_type == "qwen3_next"
            return QwenGatedDeltaNetAttention(*arguments, gqa_interleaved_layout=is_next)

    def _fill_pools(self, requests):
        """A request without a past gets a recycled block, which may hold anything."""
        for pool in self._module.kv_cache:
            pool.normal_(0, 0.3)
            for slots, request in zip(_slots(requests), requests, strict=True):
                if request.tokens and not request.past:
                    pool[slots] = torch.nan

    def _describe(self, requests):
        def column(values):
            return torch.tensor(list(values), dtype=torch.int32)

        lengths = column(request.tokens for request in requests)
        seq_lens = lengths + column(request.past for request in requests)
        offsets = column([0, *lengths.cumsum(0)])
        slots = column(_slots(requests))
        self._builder.mamba_aligned_state_indices = slots[:, :-1]
        common = CommonAttentionMetadata(
            query_start_loc=offsets,
            query_start_loc_cpu=offsets,
            seq_lens=seq_lens,
            seq_lens_cpu_upper_bound=seq_lens,
            num_reqs=len(requests),
            num_actual_tokens=int(offsets[-1]),
            max_query_len=int(lengths.max()),
            max_seq_len=int(seq_lens.max()),
            block_table_tensor=slots,
            slot_mapping=None,
            is_prefilling=column(not request.accepted for request in requests).bool(),
            mamba_prefill_checkpoints={
                row: (request.checkpoint, int(slots[row, -1]))
                for row, request in enumerate(requests)
                if request.checkpoint
            },
        )
        drafts = column(each.tokens - 1 if each.accepted else -1 for each in requests)
        return self._builder.build(0, common, column(each.accepted for each in requests), drafts)


def _slots(requests):
    """A request without tokens is a graph's padding, and has the null block."""
    return [
        [(1 + row * _SLOTS_EACH + column) * (request.tokens > 0) for column in range(_SLOTS_EACH)]
        for row, request in enumerate(requests)
    ]
