"""Linear attention with one op between its projections: ``delta_step`` or ``delta_mixer``."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from onepass.delta import HEAD_SIZE, DeltaLayer, Projected, delta_mixer, delta_step
from onepass.models.adapter import FusedModule
from onepass.models.cache import CONV_SIZE, delta_states, has_past, has_plain_states
from onepass.models.children import epsilon, is_plain_linear
from onepass.models.projections import can_multiply, has_few_tokens, project_one
from onepass.models.step import cache_of, step_of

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
        if kwargs.get("cu_seq_lens_q") is not None or kwargs.get("seq_idx") is not None:
            raise ValueError(f"{self.op}: a patched model takes no packed sequences")
        x = hidden_states if attention_mask is None else hidden_states * attention_mask[..., None]
        batch, tokens = x.shape[:2]
        cache = cache_of(kwargs, cache_params)
        warm = has_past(cache, self.layer_idx)
        is_step = warm and tokens == 1
        # The projections get the shapes that they get in stock, since a hook may index them.
        raw, halves = self.finish_gates(self.projected(x.to(hidden_states.dtype)), is_step)
        raw = Projected(*(part.flatten(0, 1) for part in raw))
        layer = self.weights()
        self.require_inference(
            *raw, layer.conv_weight, layer.a_log, layer.dt_bias, layer.norm_weight
        )
        q, k, v = (_by_head(projection) for projection in (raw.q, raw.k, raw.v))
        z = raw.z if "z_weight" in halves else _by_head(raw.z)

        values = v.unflatten(0, (batch, tokens))
        states, history = delta_states(cache, self.layer_idx, values, self.conv_dim)
        slots = step_of(kwargs).once("requests", _requests, x)
        inputs = (q, k, v, raw.gate, raw.beta, layer, states)
        if is_step:
            mixed = delta_step(*inputs, slots, z=z, conv_states=history, **halves)
        else:
            offsets, has_history = _sequences(x, warm)
            mixed = delta_mixer(*inputs, offsets, slots, has_history, z=z, conv_states=history)
        return self.output(mixed.view(batch, tokens, v.shape[1] * HEAD_SIZE))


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
    return projection if projection.dim() == 3 else projection.unflatten(1, (-1, HEAD_SIZE))


def _requests(x: Tensor) -> Tensor:
    return torch.arange(len(x), device=x.device)


def _sequences(x: Tensor, has_history: bool) -> tuple[Tensor, Tensor]:
    """Describe a batch ``[B, S, ...]`` as packed sequences: their offsets and history flags."""
    batch, tokens = x.shape[:2]
    offsets = torch.arange(batch + 1, device=x.device) * tokens
    return offsets, offsets.new_full((batch,), has_history)
