"""Lets a delta layer's cache take back the drafts that speculative decoding rejects."""

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from onepass.delta import DeltaLayer, Drafts, Projected, delta_step

_MAX_VERIFIED = 8  # In one call of delta_step.
# transformers 5.17 does not say how many tokens are drafts. Its assistants propose 20.
_ASSUMED_DRAFTS = 32
STOCK_TAKES_BACK_STATES = (
    "recurrent_states_to_keep"
    in inspect.signature(LinearAttentionLayer.activate_past_recording).parameters
)


class DraftLayer(LinearAttentionLayer):
    """What a stock layer becomes once it is recording. Its states keep their stock layout.

    Attributes:
        earlier: The state and the history before each token that can still be taken back.
    """

    is_croppable = True
    earlier: list[tuple[Tensor, Tensor]]

    @property
    def drafts(self) -> int:
        """How many of a prompt's last tokens may be drafts."""
        return getattr(self, "recurrent_states_to_keep", _ASSUMED_DRAFTS)

    def count_verified(self, tokens: int, visible: Tensor | None) -> int:
        """Return how many of a step's last tokens :meth:`verify` should run."""
        is_prompt = not self.has_previous_state[0] or tokens > self._depth()
        count = min(tokens, self.drafts) if is_prompt else tokens
        if visible is None:
            return count
        return min(count, int(visible.all(0).flip(0).cumprod(0).sum()))  # No draft is padding.

    def verify(self, inputs: Projected, layer: DeltaLayer, **options: Any) -> list[Tensor]:
        """Run tokens ``[B, S, ...]``, and return the results of each run of them."""
        runs = zip(*(part.split(_MAX_VERIFIED, dim=1) for part in inputs), strict=True)
        results = [self._verify_run(Projected(*run), layer, options) for run in runs]
        del self.earlier[: -self._depth()]  # A caller may go on recording and never crop.
        return results

    def _depth(self) -> int:
        return max(self.drafts + 1, 2 * _ASSUMED_DRAFTS)

    def _states(self) -> tuple[Tensor, Tensor]:
        return self.recurrent_states[0], self.conv_states[0][..., 1:]

    def _verify_run(self, inputs: Projected, layer: DeltaLayer, options: dict[str, Any]) -> Tensor:
        shape, (state, history) = inputs.v.shape[:2], self._states()
        rows = torch.arange(len(state), device=state.device)
        states, histories = (x.new_empty((*shape, *x.shape[1:])) for x in (state, history))
        q, k, v, gate, beta, z = (part.flatten(0, 1) for part in inputs)
        mixed = delta_step(
            *(q, k, v, gate, beta, layer, state, rows),
            z=z,
            conv_states=history,
            drafts=Drafts(states, rows, histories),
            **options,
        )
        *drafted, last = zip(states.unbind(1), histories.unbind(1), strict=True)
        self.earlier += [(state.clone(), history.clone()), *drafted]
        self._resume(last)
        return torch.unflatten(mixed, 0, shape)

    def _resume(self, saved: tuple[Tensor, Tensor]) -> None:
        for current, values in zip(self._states(), saved, strict=True):
            current.copy_(values)

    # What transformers asks of a layer.

    def crop(self, tokens_to_remove: int) -> None:
        count = -int(tokens_to_remove)
        if not 0 <= count <= len(self.earlier):
            raise ValueError(
                f"past_key_values: a delta layer has recorded {len(self.earlier)} tokens, so crop "
                f"expected {-len(self.earlier)} to 0, got {-count}"
            )
        if count:
            self._resume(self.earlier[-count])
            if hasattr(self, "cumulative_length_linear"):
                self.cumulative_length_linear.sub_(count)
        self.earlier = []

    def reset(self) -> None:
        super().reset()
        self.earlier = []

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        self.earlier = []

    def update_conv_state(self, *args: Any, **kwargs: Any) -> Any:
        if self.record_past:
            _refuse_stock("it was recorded by a patched layer")
        self.earlier = []
        return super().update_conv_state(*args, **kwargs)


def recording_layer(cache: Any, index: int) -> DraftLayer | None:
    """Return a delta layer's plain cache layer if it is recording, and otherwise None."""
    if cache is None:
        return None
    layer = cache.layers[index]
    if not layer.record_past:
        if type(layer) is DraftLayer:
            layer.earlier = []  # The step that follows leaves no record.
        return None
    if type(layer) is not DraftLayer:
        layer.__class__, layer.earlier = DraftLayer, []
    recording: DraftLayer = layer
    return recording


def require_stock_rollback(cache: Any) -> None:
    """Raise if transformers' code is about to run on drafts that it could not take back."""
    layers = () if STOCK_TAKES_BACK_STATES else getattr(cache, "layers", ())
    if any(getattr(layer, "record_past", False) for layer in layers):
        _refuse_stock("this release cannot take back a recurrent state")


def _refuse_stock(reason: str) -> NoReturn:
    raise RuntimeError(
        f"past_key_values: transformers' code must run, but cannot record in this cache: {reason}"
    )
