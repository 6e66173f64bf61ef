"""SGLang's router and experts, called as its layers call them but without a server."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from onepass.bench.case import Call
from onepass.bench.cases.ffn import LIMIT
from onepass.fp8 import GROUP_SIZE, Quantized

_BLOCK_SHAPE = [GROUP_SIZE, GROUP_SIZE]
_SPARE_BYTES = 2**36  # The engine picks a layout by its free memory, which must not vary here.


class Rank(NamedTuple):
    """The sizes of a layer, of which a rank holds the first ``local`` experts."""

    experts: int
    local: int
    hidden: int
    width: int
    top_k: int


class Routed(NamedTuple):
    """Tokens, their routes by global id, and the rank's weights."""

    x: Tensor
    weights: Tensor
    ids: Tensor
    gate_up: Tensor | Quantized
    down: Tensor | Quantized


class Grouped(NamedTuple):
    """FP8 rows as DeepEP delivers them, and the rank's weights."""

    x: Quantized
    gate_up: Quantized
    down: Quantized
    bounds: Tensor
    """Each expert's count of rows, or in the expanded layout their end."""


def router(x: Tensor, weight: Tensor, bias: Tensor, k: int, scale: float) -> Call:
    """Set up the gate's product and the top-k of a sigmoid router with one group."""
    from sglang.kernels.ops.gemm.bf16_fp32 import linear_bf16_fp32
    from sglang.kernels.ops.gemm.tiny_gemm import tiny_gemm_bf16, tiny_router_gemm_max_tokens
    from sglang.srt.layers.moe.topk import TopKConfig, select_experts

    _install_default_arguments()
    is_tiny = len(x) <= tiny_router_gemm_max_tokens(
        num_experts=len(weight), hidden_size=x.shape[1], weight_dtype=weight.dtype
    )
    config = TopKConfig(
        top_k=k,
        use_grouped_topk=True,
        num_expert_group=1,
        topk_group=1,
        scoring_func="sigmoid",
        correction_bias=bias,
        routed_scaling_factor=scale,
        apply_routed_scaling_factor_on_output=True,
    )

    def call() -> tuple[Tensor, Tensor]:
        with _as_only_rank():
            if is_tiny:
                logits = tiny_gemm_bf16(x, weight, out_dtype=torch.float32)
            else:
                logits = linear_bf16_fp32(x, weight)
            chosen = select_experts(x, logits, config)
        return chosen.topk_weights, chosen.topk_ids

    return call


def triton(rank: Rank, inputs: Routed) -> Call:
    """Set up the default runner, for bfloat16 or FP8 weights."""
    from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts_impl

    _install_default_arguments()
    x, weights, _, gate_up, down = inputs
    ids = _local_ids(rank, inputs)
    options: dict[str, object] = {"filter_expert": rank.local < rank.experts}
    if isinstance(gate_up, tuple):
        (gate_up, options["w1_scale"]), (down, options["w2_scale"]) = gate_up, down
        options |= {"use_fp8_w8a8": True, "block_shape": _BLOCK_SHAPE}

    def call() -> tuple[Tensor]:
        with _as_only_rank():
            operands = (x, gate_up, down, weights, ids)
            return (fused_experts_impl(*operands, swiglu_limit=LIMIT, **options),)

    return call


def marlin(rank: Rank, inputs: Routed) -> Call:
    """Set up the Marlin runner, on MXFP4 weights that are repacked as the loader does it."""
    from sglang.srt.layers.quantization.marlin_utils_fp4 import prepare_moe_mxfp4_layer_for_marlin
    from sglang.srt.layers.quantization.mxfp4_marlin_moe import build_marlin_moe_quant_info

    runner = _runner("marlin", rank)
    layer = SimpleNamespace(dispatcher=None)
    layer.w13_weight, layer.w13_weight_scale = inputs.gate_up
    layer.w2_weight, layer.w2_weight_scale = inputs.down
    prepare_moe_mxfp4_layer_for_marlin(layer)
    repacked, delivery = build_marlin_moe_quant_info(layer), _standard_delivery(rank, inputs)

    def call() -> tuple[Tensor]:
        with _as_only_rank():
            return (runner.run(delivery, repacked).hidden_states,)

    return call


def deep_gemm(rank: Rank, inputs: Routed) -> Call:
    """Set up the DeepGEMM runner behind the standard dispatcher, for FP8 weights."""
    return _deep_gemm(rank, inputs, _standard_delivery(rank, inputs))


def deep_gemm_low_latency(rank: Rank, inputs: Grouped) -> Call:
    """Set up the DeepGEMM runner behind DeepEP's low-latency dispatcher."""
    from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPLLDispatchOutput

    tokens = inputs.x[0].shape[1]
    delivery = DeepEPLLDispatchOutput(
        *inputs.x,
        topk_ids=None,
        topk_weights=None,
        masked_m=inputs.bounds,
        expected_m=tokens * rank.top_k // rank.experts + 1,
    )
    return _deep_gemm(rank, inputs, delivery)


def deep_gemm_expanded(rank: Rank, inputs: Grouped, alignment: int) -> Call:
    """Set up the DeepGEMM runner behind the expanding dispatcher of DeepEP's second version."""
    from sglang.srt.layers.moe.token_dispatcher.deepep_v2 import DeepEPv2DispatchOutput

    delivery = DeepEPv2DispatchOutput(
        *inputs.x,
        topk_ids=None,
        topk_weights=None,
        psum_num_recv_tokens_per_expert=inputs.bounds,
        is_expanded=True,
        expert_alignment=alignment,
    )
    return _deep_gemm(rank, inputs, delivery)


def _deep_gemm(rank: Rank, inputs: Routed | Grouped, delivery: object) -> Call:
    import deep_gemm as library  # type: ignore[import-not-found]
    from sglang.srt.layers.moe.moe_runner.deep_gemm import (
        DeepGemmMoeQuantInfo,
        set_masked_standard_layout_memory_budget,
    )

    runner = _runner("deep_gemm", rank)
    set_masked_standard_layout_memory_budget(_SPARE_BYTES)
    (gate_up, gate_up_scales), (down, down_scales) = inputs.gate_up, inputs.down
    experts = DeepGemmMoeQuantInfo(
        w13_weight=gate_up,
        w2_weight=down,
        use_fp8=True,
        w13_scale=gate_up_scales,
        w2_scale=down_scales,
        block_shape=_BLOCK_SHAPE,
    )

    def call() -> tuple[Tensor]:
        # The engine turns dependent launch on for good, but other peers share this process.
        with _as_only_rank(), contextlib.ExitStack() as stack:
            stack.callback(library.set_pdl, library.get_pdl())
            library.set_pdl(True)
            return (runner.run(delivery, experts).hidden_states,)

    return call


def _runner(backend: str, rank: Rank) -> Any:
    from sglang.srt.layers.moe.moe_runner import MoeRunner, MoeRunnerConfig
    from sglang.srt.layers.moe.utils import MoeRunnerBackend

    _install_default_arguments()
    config = MoeRunnerConfig(
        num_experts=rank.experts,
        num_local_experts=rank.local,
        hidden_size=rank.hidden,
        intermediate_size_per_partition=rank.width,
        top_k=rank.top_k,
        inplace=False,
        swiglu_limit=LIMIT,
    )
    return MoeRunner(MoeRunnerBackend(backend), config)


def _standard_delivery(rank: Rank, inputs: Routed) -> object:
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
    from sglang.srt.layers.moe.topk import StandardTopKOutput

    logits = inputs.weights.new_empty(len(inputs.x), rank.experts)  # Only their shape is read.
    routes = StandardTopKOutput(inputs.weights, _local_ids(rank, inputs), logits)
    return StandardDispatchOutput(inputs.x, None, routes)


def _local_ids(rank: Rank, inputs: Routed) -> Tensor:
    """Mark the other ranks' experts, as the dispatcher does. That launch is not timed."""
    return inputs.ids.where(inputs.ids < rank.local, -1)


def _install_default_arguments() -> None:
    from sglang.srt.runtime_context import get_context

    get_context().override_server_args().install()


@contextlib.contextmanager
def _as_only_rank() -> Iterator[None]:
    """Do without a process group. As in the engine's own captures, no input is freed."""
    from sglang.srt.runtime_context import get_flags, get_parallel

    with (
        get_parallel().override(tp_group=None, attn_cp_size=1),
        get_flags().capture.override(disable_dispose_tensor=True),
    ):
        yield
