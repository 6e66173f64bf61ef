"""Kimi Delta Attention."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from onepass.delta import HEAD_SIZE, DeltaLayer, Projected
from onepass.engines.delta import CHECKPOINT_GRID, by_head, require_head_size, split_qkv
from onepass.engines.products import MOST_FUSED_TOKENS, takes
from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.engines.vllm import products
from onepass.engines.vllm.delta import Layer, find_modules
from onepass.engines.vllm.runner import Runner
from onepass.engines.vllm.step import between_graphs

_STOCK_CHECKPOINTS = f"unless a batch has a checkpoint at no multiple of {CHECKPOINT_GRID} tokens"


def hooks(runner: Runner) -> list[Hook]:
    """Replace the forward pass of each KDA layer."""
    modules = find_modules(runner, "Glm5NextLinearAttention", "forward", "_forward")
    layers = [_Kda(module) for module in modules]
    for layer in layers:
        layer.plan(runner.config.model_config.dtype)
    unit = runner.config.cache_config.prefix_match_unit or CHECKPOINT_GRID
    caveat = _STOCK_CHECKPOINTS if unit % CHECKPOINT_GRID else ""
    return [
        Hook(layer.module, "forward", layer.forward, pools=layer.pools, caveat=caveat)
        for layer in layers
    ]


@dataclass
class _Kda(Layer):
    """A KDA layer.

    Attributes:
        projects_at_once: Whether few tokens take one `linear` for the input projection, and leave
            the second product of each low-rank gate to `delta_step`.
    """

    projects_at_once: bool = False

    def plan(self, dtype: torch.dtype) -> None:
        """Leave the stage unless it can run, and decide how few tokens are projected."""
        module = self.module
        require_head_size(module.head_dim)
        require_stock(module.o_norm, "FusedRMSNormGated", "forward")
        empty = partial(module.dt_bias.new_empty, dtype=dtype)
        qkv, beta, gate, z = (empty(2, width) for width in self._widths())
        wide = by_head(empty(2, module.local_projection_size))
        self.require_support(self._arrange(qkv, beta, wide, wide))
        self._reserve_workspace()
        with suppress(UnservedError):
            products.require_plain(module.in_proj_qkvbfg_a, module.f_b_proj, module.g_b_proj)
            require_support(self._bind_projections(empty(MOST_FUSED_TOKENS, module.hidden_size)))
            self.require_support(self._arrange(qkv, beta, gate, z), **self._gate_weights())
            self.projects_at_once = True

    def forward(self, hidden_states: Tensor, positions: Tensor) -> Tensor:  # noqa: ARG002
        """Do what the module's own method does."""
        module = self.module
        if self.projects_at_once and takes(hidden_states, MOST_FUSED_TOKENS):
            qkv, beta, gate, z = self._bind_projections(hidden_states)()
        else:
            qkv, beta, gate, z = module.in_proj_qkvbfg_a(hidden_states)[0].split(self._widths(), 1)
            gate, z = self._widen(gate, z)
        out = qkv.new_empty((len(qkv), module.local_num_heads, HEAD_SIZE))
        between_graphs(self._attend, qkv, beta, gate, z, out)
        projected: Tensor = module.o_proj(out.flatten(1))[0]
        return projected

    def weights(self) -> DeltaLayer:
        module = self.module
        return DeltaLayer(
            conv_weight=module.conv1d.weight.squeeze(1),
            conv_bias=module.conv1d.bias,
            a_log=module.A_log.view(-1),
            dt_bias=module.dt_bias,
            lower_bound=module.kda_lower_bound,
            norm_weight=module.o_norm.weight,
            norm_eps=module.o_norm.eps,
            gate_activation=module.o_norm.activation,
        )

    def _attend(self, qkv: Tensor, beta: Tensor, gate: Tensor, z: Tensor, out: Tensor) -> None:
        """Only here is the batch known, and so whether `delta_step` can finish low-rank gates."""
        module, is_taken, gate_weights = self.module, self.takes_batch(), {}
        if gate.dim() == 2:
            if is_taken and not self.batch().num_prefills:
                gate_weights = self._gate_weights()
            else:
                gate, z = self._widen(gate, z)
        if is_taken:
            self.mix(self._arrange(qkv, beta, gate, z), out, **gate_weights)
            return
        module._forward(qkv, gate[None], beta[None], out[None], z)
        if not module._norm_in_forward:
            out.copy_(module.o_norm(out, z))

    def _reserve_workspace(self) -> None:
        """FlashKDA would claim its part in the warm-up, after which the workspace cannot grow."""
        from vllm.v1.worker.workspace import current_workspace_manager

        if (buffers := self.module._flashkda_buffer_specs) is not None:
            current_workspace_manager().get_simultaneous(*buffers)

    def _widths(self) -> tuple[int, ...]:
        """Those of qkv, beta and the two low-rank gates in the input projection."""
        module = self.module
        return 3 * module.local_projection_size, module.local_num_heads, HEAD_SIZE, HEAD_SIZE

    def _bind_projections(self, hidden_states: Tensor) -> partial[tuple[Tensor, ...]]:
        # With a result for each part, the gates start at multiples of 16 bytes at any head count.
        parts = self.module.in_proj_qkvbfg_a.weight.split(self._widths())
        return products.bind(hidden_states, *parts)

    def _widen(self, gate: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
        return by_head(self.module.f_b_proj(gate)[0]), by_head(self.module.g_b_proj(z)[0])

    def _gate_weights(self) -> dict[str, Tensor]:
        return {"gate_weight": self.module.f_b_proj.weight, "z_weight": self.module.g_b_proj.weight}

    def _arrange(self, qkv: Tensor, beta: Tensor, gate: Tensor, z: Tensor) -> Projected:
        return Projected(*split_qkv(qkv, self.module.local_num_heads), gate, beta, z)
