"""Linear attention with one op between its projections: ``delta_step`` or ``delta_mixer``."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from onepass.delta import HEAD_SIZE, DeltaLayer, Projected, delta_mixer, delta_step
from onepass.models.adapter import FusedModule
from onepass.models.caches.dense import CONV_SIZE, delta_states, has_past, has_plain_states
from onepass.models.caches.drafts import DraftLayer, recording_layer, require_stock_rollback
from onepass.models.children import epsilon, is_plain_linear
from onepass.models.fused.projections import can_multiply, has_few_tokens, project_one
from onepass.models.packing import Packing, named_samples, pack_rows
from onepass.models.step import Step, cache_of, step_of

_MAX_VALUE_HEADS_PER_KEY = 8


class FusedDeltaRule(FusedModule):
    """What KDA and Gated DeltaNet share. A family gives its projections and its weights."""

    op = "delta_mixer"

    def projected(self, x: Tensor) -> Projected:
        """Project ``x`` ``[B, S, D]``.

        Heads may lie in one axis or two. Gates of low rank get only their first halves.
        """
        raise NotImplementedError

    def finish_gates(self, raw: Projected, _is_step: bool, /) -> tuple[Projected, dict[str, Any]]:
        """Apply the second halves of low-rank gates, or return them as ``delta_step``'s options."""
        return raw, {}

    def weights(self) -> DeltaLayer:
        """Return the weights that the op reads."""
        raise NotImplementedError

    def output(self, mixed: Tensor) -> Tensor:
        """Apply the output projection."""
        raise NotImplementedError

    @classmethod
    def difference(cls, module: Any) -> str | None:
        if module.activation not in ("silu", "swish"):
            return f"its activation is {module.activation}, not SiLU"
        return cls.changed_child(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        cache = cache_of(kwargs, args[1] if len(args) > 1 else kwargs.get("cache_params"))
        if self.difference(self) or not has_plain_states(cache, self.layer_idx):
            require_stock_rollback(cache)
            return super().forward(*args, **kwargs)
        return self.run(*args, **kwargs)

    def run(
        self,
        hidden_states: Tensor,
        cache_params: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        """Do with the ops what the stock ``forward`` does."""
        self.require_inference()
        x = hidden_states if attention_mask is None else hidden_states * attention_mask[..., None]
        batch, tokens = x.shape[:2]
        step, cache = step_of(kwargs), cache_of(kwargs, cache_params)
        samples, visible = step.once("sequences", _sequences, x, attention_mask, step, kwargs)
        warm, recording = has_past(cache, self.layer_idx), recording_layer(cache, self.layer_idx)
        verified = 0 if recording is None else recording.count_verified(tokens, visible)
        is_step = warm and tokens == 1 if recording is None else verified == tokens
        # The projections get the shapes that they get in stock, since a hook may index them.
        raw, halves = self.finish_gates(self.projected(x.to(hidden_states.dtype)), is_step)
        layer = self.weights()
        z = raw.z if "z_weight" in halves else _by_head(raw.z)
        raw = Projected(_by_head(raw.q), _by_head(raw.k), _by_head(raw.v), raw.gate, raw.beta, z)

        requests = batch if samples is None else len(samples.offsets) - 1
        pools = delta_states(cache, self.layer_idx, raw.v, self.conv_dim, requests)
        if recording is not None:
            mixed = _record(raw, layer, pools, recording, verified, visible, warm, halves)
        elif is_step:
            q, k, v, gate, beta, z = (part.flatten(0, 1) for part in raw)
            slots, (states, history) = step.once("slots", _slots, x, visible), pools
            inputs = (q, k, v, gate, beta, layer, states, slots)
            mixed = delta_step(*inputs, z=z, conv_states=history, **halves)
        else:
            packing = samples or step.once("rows as requests", pack_rows, x, visible)
            mixed = _prefill(raw, layer, pools, packing, warm)
        return self.output(mixed.view(batch, tokens, raw.v.shape[2] * HEAD_SIZE))


class FusedKda(FusedDeltaRule):
    """Kimi Delta Attention, which has a decay for each channel."""

    parts = (
        "q_proj k_proj v_proj b_proj g_a_proj g_b_proj o_proj conv1d o_norm weight "
        "forget_gate f_a_proj f_b_proj dt_bias A_log"
    )
    absorbed: ClassVar = {
        "conv1d": (nn.Conv1d,),
        "forget_gate": "ForgetGate",
        "o_norm": "RMSNormGated",
    }
    merged = ("q_proj", "k_proj", "v_proj", "forget_gate.f_a_proj", "g_a_proj", "b_proj")

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        return _obstacle(module, module.head_dim)

    def projected(self, x: Tensor) -> Projected:
        q, k, v, decay, z, beta = self.project(x)
        return Projected(q, k, v, decay, beta, z)

    def finish_gates(self, raw: Projected, is_step: bool, /) -> tuple[Projected, dict[str, Any]]:
        gate, z, halves = raw.gate, raw.z, {}
        if is_step and _is_second_half(self.forget_gate.f_b_proj, gate):
            halves["gate_weight"] = self.forget_gate.f_b_proj.weight
        else:
            gate = project_one(self.forget_gate.f_b_proj, gate).unflatten(2, (-1, HEAD_SIZE))
        if is_step and _is_second_half(self.g_b_proj, z):
            halves["z_weight"] = self.g_b_proj.weight
        else:
            z = project_one(self.g_b_proj, z)
        return raw._replace(gate=gate, z=z), halves

    def weights(self) -> DeltaLayer:
        return _weights(self.conv1d, self.forget_gate, self.o_norm)

    def output(self, mixed: Tensor) -> Tensor:
        return project_one(self.o_proj, mixed)


class FusedGatedDeltaNet(FusedDeltaRule):
    """Gated DeltaNet, which has a decay for each head, with Qwen3.5's projections."""

    parts = "in_proj_qkv in_proj_z in_proj_b in_proj_a out_proj conv1d norm weight dt_bias A_log"
    absorbed: ClassVar = {"conv1d": (nn.Conv1d,), "norm": "RMSNormGated"}
    merged: ClassVar[tuple[str, ...]] = ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a")

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        if module.num_v_heads > _MAX_VALUE_HEADS_PER_KEY * module.num_k_heads:
            return f"it has more than {_MAX_VALUE_HEADS_PER_KEY} value heads for each key head"
        return _obstacle(module, module.head_k_dim) or _obstacle(module, module.head_v_dim)

    def projected(self, x: Tensor) -> Projected:
        qkv, z, beta, gate = self.project(x)
        q, k, v = qkv.split_with_sizes((self.key_dim, self.key_dim, self.value_dim), dim=-1)
        return Projected(q, k, v, gate, beta, z)

    def weights(self) -> DeltaLayer:
        return _weights(self.conv1d, self, self.norm)

    def output(self, mixed: Tensor) -> Tensor:
        return project_one(self.out_proj, mixed)


def _obstacle(module: Any, head_size: int) -> str | None:
    if head_size != HEAD_SIZE:
        return f"its head size is {head_size}, not {HEAD_SIZE}"
    if module.conv_kernel_size != CONV_SIZE:
        return f"its convolution has {module.conv_kernel_size} taps, not {CONV_SIZE}"
    return None


def _weights(convolution: Any, decay: Any, norm: Any) -> DeltaLayer:
    return DeltaLayer(
        conv_weight=convolution.weight.squeeze(1),
        conv_bias=convolution.bias,
        a_log=decay.A_log.flatten(),
        dt_bias=decay.dt_bias,
        lower_bound=decay.__dict__.get("safe_gate_lower_bound"),
        norm_weight=norm.weight,
        norm_eps=epsilon(norm),
        gate_activation=norm.activation,
    )


def _is_second_half(layer: Any, x: Tensor) -> bool:
    """Return whether ``delta_step`` can do what the layer would with ``x``."""
    if not (has_few_tokens(x) and x.shape[-1] == HEAD_SIZE and is_plain_linear(layer)):
        return False
    return layer._parameters["bias"] is None and can_multiply(x, layer._parameters["weight"])


def _by_head(projection: Tensor) -> Tensor:
    return projection if projection.dim() == 4 else projection.unflatten(2, (-1, HEAD_SIZE))


def _sequences(
    x: Tensor, mask: Tensor | None, step: Step, kwargs: dict[str, Any]
) -> tuple[Packing | None, Tensor | None]:
    """Return a step's packed samples, and which tokens are visible if any must be skipped.

    Zeros in front of a row's first token leave its state at zero, so left padding need not be. Any
    other would decay the state, and push tokens out of the convolution's history.
    """
    if (padding := step.padding) is not None:
        return padding.samples, None if padding.mask is None else padding.visible
    return named_samples(x, kwargs), step.visible if mask is None else mask


def _slots(x: Tensor, visible: Tensor | None) -> Tensor:
    slots = torch.arange(len(x), device=x.device)
    return slots if visible is None else slots.where(visible[:, 0].to(x.device, torch.bool), -1)


def _prefill(
    raw: Projected, layer: DeltaLayer, pools: tuple[Tensor, Tensor], packing: Packing, warm: bool
) -> Tensor:
    q, k, v, gate, beta, z = map(packing.pack, raw)
    states, history = pools
    slots = _slots(states, None)
    sequences = (packing.offsets.to(v.device), slots, torch.full_like(slots, warm))
    mixed = delta_mixer(q, k, v, gate, beta, layer, states, *sequences, z=z, conv_states=history)
    return packing.unpack(mixed, len(raw.v))


def _record(
    raw: Projected,
    layer: DeltaLayer,
    pools: tuple[Tensor, Tensor],
    recording: DraftLayer,
    verified: int,
    visible: Tensor | None,
    warm: bool,
    halves: dict[str, Any],
) -> Tensor:
    """Run a step whose last ``verified`` tokens may be taken back."""
    results, settled = [], raw.v.shape[1] - verified
    if settled:
        prompt = Projected(*(part[:, :settled] for part in raw))
        packing = pack_rows(prompt.v, None if visible is None else visible[:, :settled])
        results.append(_prefill(prompt, layer, pools, packing, warm))
        recording.earlier.clear()
    if verified:
        drafts = Projected(*(part[:, settled:] for part in raw))
        results += recording.verify(drafts, layer, **halves)
    return results[0] if len(results) == 1 else torch.cat(results, dim=1)
