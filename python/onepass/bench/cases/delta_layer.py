"""A whole delta layer between its projections: prefill, decode and speculative verification."""

import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm
from typing_extensions import override

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, Series
from onepass.bench.cases import lightllm, vllm_decode
from onepass.bench.cases.delta import HISTORY, RAGGED, TAPS, fla_convolution
from onepass.delta import HEAD_SIZE, DeltaLayer

_Recurrence = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
"""Turns the convolved q, k and v into the output before its norm, and the new states."""

VLLM = "vLLM"
VLLM_RECURRENCE = "vLLM's FlashKDA, recurrence alone"


class _Inputs(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    gate: Tensor
    beta: Tensor
    layer: DeltaLayer
    states: Tensor
    z: Tensor
    conv_states: Tensor
    cu_seqlens: Tensor
    slots: Tensor  # A row for each sequence.
    low_rank: Tensor  # The first halves of a low-rank gate and z, as [2, T, 128].
    gate_weights: Tensor | None = None  # Their second halves, if the case applies them.

    @property
    def projection(self) -> Tensor:
        """The rows of which q, k, v, beta and the low-rank gates are slices."""
        width = self.conv_states.shape[1] + self.beta.shape[1] + 2 * HEAD_SIZE
        return self.q.as_strided((len(self.q), width), (width, 1))

    @property
    def qkv(self) -> Tensor:
        """The one slice of the projection that holds q, k and v."""
        return self.projection[:, : self.conv_states.shape[1]]

    @property
    def histories(self) -> tuple[Tensor, ...]:
        """The newest inputs to the convolution of q, k and v, after a call."""
        widths = [part.shape[1] * HEAD_SIZE for part in (self.q, self.k, self.v)]
        return tuple(self.conv_states[..., -HISTORY:].split(widths, dim=1))


class _BeforeNorm(tuple[Tensor, ...]):
    """The results of a peer that stops before the gated norm."""


@dataclass(frozen=True)
class _LayerCase(Case[_Inputs]):
    """A layer with all its stages. The results are the output, the states and three histories."""

    heads: tuple[int, int]  # Of Q and K, and of V.
    lengths: tuple[int, ...]
    form: Literal["bounded", "softplus", "gdn"] = "bounded"

    # Both sides round the operands of a long recurrence, and this is the worst of 500,000 rows.
    tolerance = 0.1

    @property
    def _kept_states(self) -> int:
        """How many states a sequence stores."""
        return 1

    @property
    def _channels(self) -> int:
        return (2 * self.heads[0] + self.heads[1]) * HEAD_SIZE

    @property
    def _gate_shape(self) -> tuple[int, ...]:
        return self.heads[1:] if self.form == "gdn" else (self.heads[1], HEAD_SIZE)

    @property
    @override
    def bytes_moved(self) -> int:
        heads, gates = self.heads[1], torch.Size(self._gate_shape).numel()
        token = 2 * (self._channels + gates + heads + 2 * heads * HEAD_SIZE)
        states = 4 * heads * HEAD_SIZE**2 * (1 + self._kept_states)
        histories = 2 * self._channels * (2 * HISTORY - 1 + self._kept_states)
        weights = 2 * (self._channels * TAPS + HEAD_SIZE) + 4 * (heads + gates)
        return sum(self.lengths) * token + len(self.lengths) * (states + histories) + weights

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        (qk_heads, heads), tokens, sequences = self.heads, sum(self.lengths), len(self.lengths)
        # The projection ends with two low-rank gates, which small GEMMs expand to gate and z.
        widths = [qk_heads * HEAD_SIZE] * 2 + [heads * HEAD_SIZE, heads, 2 * HEAD_SIZE]
        *qkv, beta, low_rank = sampler.normal(tokens, sum(widths)).split(widths, dim=1)
        q, k, v = (part.unflatten(1, (-1, HEAD_SIZE)) for part in qkv)
        layer = DeltaLayer(
            conv_weight=sampler.normal(self._channels, TAPS),
            a_log=sampler.uniform(heads),
            dt_bias=sampler.normal(*self._gate_shape, dtype=torch.float32).flatten() - 4,
            lower_bound=-5.0 if self.form == "bounded" else None,
            norm_weight=sampler.normal(HEAD_SIZE),
            gate_activation="silu" if self.form == "gdn" else "sigmoid",
        )
        slots = sequences * self._kept_states
        return _Inputs(
            q=q,
            k=k,
            v=v,
            gate=sampler.normal(tokens, *self._gate_shape),
            beta=beta,
            layer=layer,
            states=sampler.normal(slots, heads, HEAD_SIZE, HEAD_SIZE, dtype=torch.float32),
            z=sampler.normal(tokens, heads, HEAD_SIZE),
            conv_states=sampler.normal(sequences, self._channels, HISTORY - 1 + self._kept_states),
            cu_seqlens=sampler.integers([0, *itertools.accumulate(self.lengths)]),
            slots=sampler.integers(range(slots)).view(sequences, -1),
            low_rank=low_rank.unflatten(1, (2, HEAD_SIZE)).transpose(0, 1),
        )

    @override
    def compared(self, inputs: _Inputs, results: Sequence[Tensor]) -> Sequence[Tensor]:
        if not isinstance(results, _BeforeNorm):
            return results
        (out, *state), layer = results, inputs.layer
        normed = rms_norm(out, (HEAD_SIZE,), layer.norm_weight, layer.norm_eps)
        return normed * inputs.z.sigmoid(), *state


def _ours(op: Callable[..., Tensor], inputs: _Inputs, **sequences: object) -> Call:
    q, k, v, gate, beta, layer, states, z, conv_states, *_ = inputs
    options = {"z": z, "conv_states": conv_states, "out": v.new_empty(v.shape), **sequences}
    histories = inputs.histories
    return lambda: (op(q, k, v, gate, beta, layer, states, **options), states, *histories)


@dataclass(frozen=True)
class DeltaMixer(_LayerCase):
    """:func:`onepass.delta_mixer`."""

    family = "delta-mixer"
    work = (
        "`delta_mixer`: convolution, Q/K norm, gates, the delta rule from a random float32 state, "
        "and the gated norm. q, k, v and beta are slices of one projection. The decay is weak: "
        "`dt_bias` is N(-4, 1) and `a_log` is U(0, 1). `h`, `t` and `ragged` are as above. "
        "`16x500` is 16 sequences of 500 tokens, and `mixed` one of 4000 and 60 of one. `n128` is "
        "the first in a table of 128 sequences whose others are padding, and has a checkpoint. The "
        "gate is bounded at -5, except in `softplus` and in `gdn`, which is Gated DeltaNet with 16 "
        "Q/K heads. `vLLM` is the five steps that it runs by default for GLM-5.3 Flash on Hopper: "
        "its convolution, a gather of the states, its own build of FlashKDA, their scatter, and "
        "its gated norm. The recurrence alone is the third of those, so it does less than we do. "
        "The other peers' recurrences run between FLA's convolution and its gated norm. cuDNN "
        "frontend's is `kda_hopper_cuda`; its time includes widening the gates to float32."
    )
    absent_peers: ClassVar = {"cuLA, cuDNN frontend's GDN kernel": "no adapter in this benchmark"}

    @override
    def ours(self, inputs: _Inputs) -> Call:
        slots = inputs.slots[:, 0]
        warm = torch.ones_like(slots, dtype=torch.bool)
        sequences = {"cu_seqlens": inputs.cu_seqlens, "slots": slots, "has_history": warm}
        return _ours(onepass.delta_mixer, inputs, **sequences)

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        if self.form != "bounded":
            return {"FLA": _fla_chunked}
        return {
            VLLM: _vllm,
            VLLM_RECURRENCE: _vllm_recurrence,
            "FLA": _fla_chunked,
            "FlashKDA": _flash_kda,
            "cuDNN frontend": _cudnn_frontend,
        }


@dataclass(frozen=True)
class PaddedMixer(DeltaMixer):
    """One sequence at the start of a graph's table, with a checkpoint near its end."""

    table: int = 128

    @override
    def ours(self, inputs: _Inputs) -> Call:
        (length,), spare = self.lengths, self.table - 1
        slots = pad(inputs.slots[:, 0], (0, spare), value=-1)
        checkpoints = onepass.Checkpoints(
            tokens=torch.where(slots < 0, -1, (length - 1) // 64 * 64)[:, None].int(),
            slots=torch.where(slots < 0, -1, slots + 1)[:, None],
        )
        states, histories = (
            pool.repeat_interleave(2, 0) for pool in (inputs.states, inputs.conv_states)
        )
        call = _ours(
            onepass.delta_mixer,
            inputs._replace(states=states, conv_states=histories),
            cu_seqlens=pad(inputs.cu_seqlens, (0, spare), value=length),
            slots=slots,
            has_history=slots >= 0,
            checkpoints=checkpoints,
        )

        def without_checkpoint() -> tuple[Tensor, ...]:
            out, *pools = call()
            return out, *(pool[:1] for pool in pools)

        return without_checkpoint


@dataclass(frozen=True)
class DeltaRange(DeltaMixer):
    """:func:`onepass.delta_mixer` on inputs that take its slower paths in every chunk."""

    path: Literal["strong", "float16", "overshoot"] = "strong"

    family = "delta-range"
    work = (
        "`delta-mixer/h64-t8192-softplus` on the "
        "[slower paths](kernels/delta.md#numerical-range). "
        "`strong` has a `dt_bias` of N(8, 1), `float16` has that type, and `overshoot` has betas "
        "from 0 to 2."
    )
    absent_peers: ClassVar = {}

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        inputs = super().inputs(sampler)
        layer = inputs.layer
        if self.path == "strong":
            assert layer.dt_bias is not None
            return inputs._replace(layer=replace(layer, dt_bias=layer.dt_bias + 12))
        if self.path == "overshoot":
            layer = replace(layer, activate_beta=False)
            return inputs._replace(beta=2 * inputs.beta.sigmoid(), layer=layer)
        return inputs._replace(
            layer=replace(layer, **_as_float16(vars(layer))), **_as_float16(inputs._asdict())
        )

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {}


def _as_float16(fields: Mapping[str, object]) -> dict[str, Any]:
    """Convert the bfloat16 tensors among ``fields``."""
    return {
        name: value.half()
        for name, value in fields.items()
        if isinstance(value, Tensor) and value.dtype == torch.bfloat16
    }


@dataclass(frozen=True)
class DeltaStep(_LayerCase):
    """:func:`onepass.delta_step`, with one token a request."""

    family = "delta-step"
    work = (
        "`delta_step`: the same layer for one token of each of `b` requests, on a float32 pool. "
        "FLA runs three convolution updates, its recurrent kernel in place, and its gated norm. "
        "LightLLM's recurrence does less than we do: it has neither the convolution nor the norm. "
        "`low-rank` also expands the gate and z from 128 values each, which the chain leaves to "
        "one batched product. vLLM expands z in one kernel and does the rest in a second, with "
        "dependent launch on."
    )

    @override
    def ours(self, inputs: _Inputs) -> Call:
        return _ours(onepass.delta_step, inputs, slots=inputs.slots[:, 0])

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {"FLA": _fla_recurrent, lightllm.RECURRENCE: _lightllm_recurrence}


@dataclass(frozen=True)
class LowRankStep(DeltaStep):
    """:func:`onepass.delta_step` with the second halves of KDA's two low-rank gates."""

    @property
    @override
    def bytes_moved(self) -> int:
        heads, tokens = self.heads[1], sum(self.lengths)
        # The weights are read, and a token has one row of the gate and of z for all its heads.
        return super().bytes_moved + 2 * 2 * HEAD_SIZE * (heads * HEAD_SIZE - tokens * (heads - 1))

    @override
    def inputs(self, sampler: Sampler) -> _Inputs:
        inputs = super().inputs(sampler)
        weights = sampler.normal(2, self.heads[1] * HEAD_SIZE, HEAD_SIZE).mul_(HEAD_SIZE**-0.5)
        return inputs._replace(gate_weights=weights)

    @override
    def ours(self, inputs: _Inputs) -> Call:
        assert inputs.gate_weights is not None
        (gate, z), (gate_weight, z_weight) = inputs.low_rank, inputs.gate_weights
        step = functools.partial(onepass.delta_step, gate_weight=gate_weight, z_weight=z_weight)
        return _ours(step, inputs._replace(gate=gate, z=z), slots=inputs.slots[:, 0])

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {"cuBLAS + delta_step": self._unfused, vllm_decode.NAME: _vllm_step}

    def _unfused(self, inputs: _Inputs) -> Call:
        assert inputs.gate_weights is not None
        weights, expanded = inputs.gate_weights.mT, torch.stack((inputs.gate, inputs.z))
        step = super().ours(inputs._replace(gate=expanded[0], z=expanded[1]))

        def call() -> Sequence[Tensor]:
            torch.bmm(inputs.low_rank, weights, out=expanded.flatten(2))
            return step()

        return call


@dataclass(frozen=True)
class DeltaVerify(DeltaStep):
    """:func:`onepass.delta_step`, with equally many speculative tokens in each request."""

    family = "delta-verify"
    work = "`delta_step` for `n` speculative tokens a request. The state after each is stored."
    absent_peers: ClassVar = {"LightLLM's recurrence": "no adapter in this benchmark"}

    @property
    @override
    def _kept_states(self) -> int:
        return self.lengths[0]

    @override
    def ours(self, inputs: _Inputs) -> Call:
        requests = torch.arange(len(self.lengths), device=inputs.slots.device)
        sequences = {"conv_slots": requests, "accepted": torch.ones_like(requests)}
        return _ours(onepass.delta_step, inputs, slots=inputs.slots, **sequences)

    @override
    def peers(self) -> Mapping[str, Implementation[_Inputs]]:
        return {"FLA": _fla_recurrent}


def _chain(inputs: _Inputs, recurrence: _Recurrence, *, packed: bool) -> Call:
    """Put a recurrence between FLA's convolution and gated norm, on one batch row if ``packed``."""
    from fla.modules.fused_norm_gate import rms_norm_gated  # type: ignore[import-not-found]

    layer, z = inputs.layer, inputs.z
    assert layer.conv_weight is not None
    rows, cu_seqlens = (1, inputs.cu_seqlens) if packed else (len(inputs.slots), None)
    parts = [x.flatten(1).unflatten(0, (rows, -1)) for x in (inputs.q, inputs.k, inputs.v)]
    history = inputs.conv_states[..., :HISTORY]
    convolve = fla_convolution(parts, layer.conv_weight, history, cu_seqlens)

    def call() -> tuple[Tensor, ...]:
        q, k, v, *histories = convolve()
        o, states = recurrence(q, k, v)
        out = rms_norm_gated(
            o.view_as(z), z, layer.norm_weight, None, layer.gate_activation, eps=layer.norm_eps
        )
        return out, states, *histories

    return call


def _fla_options(inputs: _Inputs) -> dict[str, object]:
    """Return the arguments with which FLA's recurrences activate their own inputs."""
    return {
        "A_log": inputs.layer.a_log,
        "dt_bias": inputs.layer.dt_bias,
        "initial_state": inputs.states,
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        "use_gate_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
    }


def _fla_chunked(inputs: _Inputs) -> Call:
    os.environ["FLA_FLASH_KDA"] = "0"  # Or FLA hands the work to FlashKDA, where that is installed.
    from fla.ops import gated_delta_rule, kda  # type: ignore[import-not-found]

    chunk, options = gated_delta_rule.chunk_gated_delta_rule, _fla_options(inputs)
    if inputs.gate.dim() == 3:
        bound = inputs.layer.lower_bound
        chunk = functools.partial(kda.chunk_kda, safe_gate=bound is not None, lower_bound=bound)
    options |= {"g": inputs.gate[None], "beta": inputs.beta[None], "cu_seqlens": inputs.cu_seqlens}
    return _chain(inputs, functools.partial(chunk, **options), packed=True)


def _fla_recurrent(inputs: _Inputs) -> Call:
    from fla.ops.kda import fused_recurrent  # type: ignore[import-not-found]

    batch = inputs.slots.shape
    # Of FLA's entry points, only this one updates a pool in place. It takes no strides.
    recurrence = functools.partial(
        fused_recurrent.fused_recurrent_kda_fwd,
        g=inputs.gate.unflatten(0, batch),
        beta=inputs.beta.unflatten(0, batch).contiguous(),
        lower_bound=inputs.layer.lower_bound,
        ssm_state_indices=inputs.slots,
        out=torch.empty_like(inputs.z).unflatten(0, batch),
        **_fla_options(inputs),
    )
    return _chain(inputs, recurrence, packed=False)


def _flash_kda(inputs: _Inputs) -> Call:
    import flash_kda  # type: ignore[import-not-found]

    layer, out = inputs.layer, torch.empty_like(inputs.z)[None]
    assert layer.dt_bias is not None
    # FlashKDA takes no strides, and its states have values before keys.
    gate, beta = inputs.gate[None], inputs.beta[None].contiguous()
    initial, final = inputs.states.mT.contiguous(), torch.empty_like(inputs.states)
    options = {
        "A_log": layer.a_log,
        "dt_bias": layer.dt_bias.view(-1, HEAD_SIZE),
        "lower_bound": layer.lower_bound,
        "initial_state": initial,
        "final_state": final,
        "cu_seqlens": inputs.cu_seqlens.long(),
    }

    def recurrence(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        flash_kda.fwd(q, k, v, gate, beta, layer.scale, out, **options)
        return out, final.mT

    return _chain(inputs, recurrence, packed=True)


def _cudnn_frontend(inputs: _Inputs) -> Call:
    from cudnn.linear_attention import kimi_delta_attention  # type: ignore[import-not-found]

    layer = inputs.layer
    assert layer.dt_bias is not None
    options = {
        "scale": layer.scale,
        "initial_state": inputs.states.mT.contiguous(),  # Values before keys.
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        "use_beta_sigmoid_in_kernel": True,
        "safe_gate": True,
        "gate_lower_bound": layer.lower_bound,
        "a_log": layer.a_log,
        "dt_bias": layer.dt_bias.view(-1, HEAD_SIZE),
        "plan_name": "kda_hopper_cuda",  # Or it would fall back to a slower engine in silence.
    }

    def recurrence(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        # The kernel reads float32. Given bfloat16, its engine makes these same copies.
        gate, beta = inputs.gate.float(), inputs.beta.float()
        o, states = kimi_delta_attention(q[0], k[0], v[0], gate, beta, inputs.cu_seqlens, **options)
        return o, states.mT

    return _chain(inputs, recurrence, packed=True)


def _vllm_flash_kda(inputs: _Inputs) -> Callable[..., tuple[Tensor, Tensor]]:
    """Set up a recurrence on q, k, v and the initial states, which have values before keys."""
    import vllm._flashkda_C  # noqa: F401

    ops, layer = torch.ops._flashkda_C, inputs.layer
    assert layer.dt_bias is not None
    out, final = torch.empty_like(inputs.z), torch.empty_like(inputs.states)
    size = ops.get_workspace_size(*out.shape[:2], len(final))
    workspace, dt_bias = out.new_empty(size, dtype=torch.uint8), layer.dt_bias.view(-1, HEAD_SIZE)

    def recurrence(q: Tensor, k: Tensor, v: Tensor, initial: Tensor) -> tuple[Tensor, Tensor]:
        ops.fwd(
            *(x[None] for x in (q, k, v, inputs.gate, inputs.beta)),
            *(layer.scale, out[None], workspace, layer.a_log, dt_bias, layer.lower_bound),
            cu_seqlens=inputs.cu_seqlens,
            initial_state=initial,
            final_state=final,
        )
        return out, final

    return recurrence


def _convolved(inputs: _Inputs) -> tuple[Tensor, ...]:
    """Do the untimed work that comes before a recurrence alone, and return q, k and v."""
    weight, slots = inputs.layer.conv_weight, inputs.slots[:, 0]
    assert weight is not None
    sequences = (inputs.cu_seqlens, slots, torch.ones_like(slots, dtype=torch.bool))
    return onepass.kda_prepare(inputs.qkv, weight, inputs.conv_states, *sequences)


def _lightllm_recurrence(inputs: _Inputs) -> Call:
    operands = (*_convolved(inputs), inputs.gate, inputs.beta)
    recurrence = lightllm.kda_recurrence(
        *operands, layer=inputs.layer, states=inputs.states, slots=inputs.slots[:, 0]
    )
    return lambda: _BeforeNorm((*recurrence(), *inputs.histories))


def _vllm_step(inputs: _Inputs) -> Call:
    assert inputs.gate_weights is not None
    pools, slots = (inputs.conv_states, inputs.states), inputs.slots[:, 0]
    step = vllm_decode.kda(
        inputs.projection, inputs.gate_weights, inputs.layer, *pools, slots=slots
    )

    def call() -> tuple[Tensor, ...]:
        out, conv_states, states = step()
        return out.view_as(inputs.z), states, *conv_states.chunk(3, dim=1)

    return call


def _vllm_recurrence(inputs: _Inputs) -> Call:
    recurrence, qkv = _vllm_flash_kda(inputs), _convolved(inputs)
    initial = inputs.states.mT.contiguous()

    def call() -> _BeforeNorm:
        out, final = recurrence(*qkv, initial)
        return _BeforeNorm((out, final.mT, *inputs.histories))

    return call


def _vllm(inputs: _Inputs) -> Call:
    from vllm.model_executor.layers.mamba.ops import (
        causal_conv1d,
        gather_initial_states,
        scatter_states,
    )
    from vllm.third_party.flash_linear_attention.ops import kda
    from vllm.v1.attention.backends import utils

    recurrence, layer, starts = _vllm_flash_kda(inputs), inputs.layer, inputs.cu_seqlens
    assert layer.conv_weight is not None
    weight, slots = layer.conv_weight.float(), inputs.slots[:, 0] + 1
    warm = torch.ones_like(slots, dtype=torch.bool)
    pool, conv_pool = map(vllm_decode.with_padding_slot, (inputs.states, inputs.conv_states))
    results = (pool[1:].mT, *conv_pool[1:].mT.chunk(3, dim=1))
    # The engine divides the convolution between blocks once a step, for all its layers.
    counts, owners, offsets = utils.compute_causal_conv1d_metadata(starts.cpu(), device=pool.device)
    plan = SimpleNamespace(nums_dict=counts, batch_ptr=owners, token_chunk_offset_ptr=offsets)

    def call() -> tuple[Tensor, ...]:
        qkv = causal_conv1d.causal_conv1d_fn(
            inputs.qkv.T, weight, None, conv_pool.mT, starts, slots, warm, metadata=plan
        )
        initial = gather_initial_states.gather_initial_states(pool, slots, warm)
        o, final = recurrence(*qkv.T.unflatten(1, (3, -1, HEAD_SIZE)).unbind(1), initial)
        scatter_states.scatter_states(pool, final, slots)
        out = kda.rms_norm_gated(
            o, inputs.z, layer.norm_weight, None, layer.gate_activation, eps=layer.norm_eps
        )
        return out, *results

    return call


CASES = (
    DeltaMixer("h64-t2048", (64, 64), (2048,)),
    DeltaMixer("h64-t8192", (64, 64), (8192,)),
    DeltaMixer("h64-ragged", (64, 64), RAGGED),
    DeltaMixer("h8-t8192", (8, 8), (8192,)),
    PaddedMixer("h8-t8192-n128", (8, 8), (8192,)),
    DeltaMixer("h16-t8192", (16, 16), (8192,)),
    DeltaMixer("h16-16x500", (16, 16), (500,) * 16),
    DeltaMixer("h16-200x40", (16, 16), (40,) * 200),
    DeltaMixer("h16-mixed", (16, 16), (4000, *(1,) * 60)),
    DeltaMixer("h64-t8192-softplus", (64, 64), (8192,), "softplus"),
    DeltaMixer("gdn-h64-t8192", (16, 64), (8192,), "gdn"),
    DeltaRange("strong", (64, 64), (8192,), "softplus", "strong"),
    DeltaRange("float16", (64, 64), (8192,), "softplus", "float16"),
    DeltaRange("overshoot", (64, 64), (8192,), "softplus", "overshoot"),
    DeltaStep("h64-b1", (64, 64), (1,)),
    DeltaStep("h64-b32", (64, 64), (1,) * 32),
    DeltaStep("h64-b128", (64, 64), (1,) * 128),
    DeltaStep("h8-b1", (8, 8), (1,)),
    DeltaStep("h8-b32", (8, 8), (1,) * 32),
    LowRankStep("h8-b1-low-rank", (8, 8), (1,)),
    DeltaVerify("h64-b32-n4", (64, 64), (4,) * 32),
)

SERIES = (
    Series(
        "h64-tokens", lambda n: DeltaMixer("", (64, 64), (n,)), (1, 64, 65, 257, 2048, 8192, 81_920)
    ),
    Series(
        "t2048-heads",
        lambda n: DeltaMixer("", (n, n), (2048,)),
        (1, 8, 16, 17, 19, 20, 24, 25, 33, 34, 66, 67, 96, 133, 640),
    ),
    Series(
        "h64-t256-sequences", lambda n: DeltaMixer("", (64, 64), (256,) * n), (1, 2, 3, 33, 320)
    ),
    Series(
        "h8-t1024-sequences",
        lambda n: DeltaMixer("", (8, 8), (1024,) * n),
        (1, 2, 3, 4, 5, 8, 9, 80),
    ),
    Series(
        "h8-batch",
        lambda n: DeltaStep("", (8, 8), (1,) * n),
        (1, 4, 5, 8, 9, 16, 17, 33, 34, 131, 132, 320),
    ),
    Series(
        "h8-low-rank-batch", lambda n: LowRankStep("", (8, 8), (1,) * n), (1, 4, 5, 16, 17, 33, 64)
    ),
    Series(
        "h64-batch", lambda n: DeltaStep("", (64, 64), (1,) * n), (1, 2, 3, 4, 5, 16, 17, 128, 1280)
    ),
    Series(
        "gdn-h32-batch", lambda n: DeltaStep("", (16, 32), (1,) * n, "gdn"), (1, 2, 3, 8, 9, 65)
    ),
    Series("h64-b32-tokens", lambda n: DeltaVerify("", (64, 64), (n,) * 32), (1, 2, 4, 5, 8)),
)
