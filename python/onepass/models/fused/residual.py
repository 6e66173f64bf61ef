"""Decoder layers whose residual addition shares a pass with the norm after it.

The last addition of a layer shares its pass with the *next* layer's first norm, whose result waits
in the step. A layer still returns its true output, so the backbone and its hooks see no change.
"""

from typing import Any, ClassVar

from torch import Tensor

from onepass.models.adapter import FusedModule
from onepass.models.children import epsilon, has_hooks
from onepass.models.fused.layers import FusedRMSNorm, with_dense_rows
from onepass.models.route import is_linear, mixer_of
from onepass.models.step import Step, step_of
from onepass.models.wrappers import execution_device
from onepass.norm import rms_norm

_ATTENTION_ONLY = ("position_embeddings", "position_ids", "prev_topk_indices")


class FusedDecoderLayer(FusedModule):
    """What the layers with one residual stream and with four have in common."""

    @classmethod
    def difference(cls, module: Any) -> str | None:
        # Families differ in which arguments they pass by position, and a pre-hook sees only those.
        if mixer_of(module)._forward_pre_hooks:
            return "its attention has a pre-hook"
        return cls.changed_child(module)

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        step = step_of(kwargs)
        carry, step.carry = step.carry, None
        if carry is not None and carry[0] is not hidden_states:
            carry = None
        # A layer that leaves a carry has just checked its successor.
        if args or (carry is None and self.difference(self)):
            return super().forward(hidden_states, *args, **kwargs)
        return self.run(hidden_states, carry, step, kwargs)

    def run(self, hidden_states: Tensor, carry: Any, step: Step, kwargs: dict[str, Any]) -> Any:
        """Do with the ops what the stock ``forward`` does.

        Args:
            hidden_states: The layer's input.
            carry: What the last layer prepared from that very input, which is then ours alone.
            step: The forward pass.
            kwargs: The layer's other arguments.
        """
        raise NotImplementedError

    def mix_tokens(self, x: Tensor, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Call the mixer, stock or fused, with those of a layer's arguments that it takes."""
        if not is_linear(self):
            return tuple(mixer_of(self)(hidden_states=x, **kwargs))
        kwargs = {name: value for name, value in kwargs.items() if name not in _ATTENTION_ONLY}
        if "past_key_values" in kwargs:
            kwargs["cache_params"] = kwargs.pop("past_key_values")
        return (mixer_of(self)(hidden_states=x, **kwargs),)

    def successor(self, step: Step) -> Any:
        """Return the next layer, if it alone will see this one's output, and may overwrite it."""
        following = step.successors.get(mixer_of(self).layer_idx) if step.successors else None
        if following is None or type(following) is not type(self):
            return None
        is_private = not (has_hooks(self) or has_hooks(following))
        is_near = execution_device(following) == execution_device(self)
        return following if is_private and is_near and not self.difference(following) else None


class FusedResidualLayer(FusedDecoderLayer):
    """A pre-norm layer with one residual stream."""

    op = "rms_norm"
    parts = "self_attn linear_attn mlp input_layernorm post_attention_layernorm weight"
    absorbed = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), "RMSNorm")
    unit_offset: ClassVar[bool] = False

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        return FusedRMSNorm.obstacle(module.input_layernorm)

    def run(self, hidden_states: Tensor, carry: Any, step: Step, kwargs: dict[str, Any]) -> Any:
        if carry is not None:
            residual, x = carry
        else:
            residual = with_dense_rows(hidden_states).clone()
            x = self.normalize(self.input_layernorm, residual)
        update, *others = self.mix_tokens(x, kwargs)
        update = self.feed_forward(update, residual)
        if (following := self.successor(step)) is None:
            residual.add_(update)
        else:
            step.carry = (residual, self.normalize(following.input_layernorm, update, residual))
        return self.output(residual, others)

    def feed_forward(self, update: Tensor, residual: Tensor) -> Any:
        """Add the mixer's update to the residual, in place, and return the MLP's update."""
        return self.mlp(self.normalize(self.post_attention_layernorm, update, residual))

    def output(self, residual: Tensor, _others: list[Any], /) -> Any:
        """Return what the stock layer does, given the mixer's results after its first."""
        return residual

    def normalize(self, norm: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return a norm of ``x``, or of ``residual`` once ``x`` is added to it."""
        self.require_inference()
        return rms_norm(
            x, norm.weight, epsilon(norm), residual=residual, unit_offset=self.unit_offset
        )
