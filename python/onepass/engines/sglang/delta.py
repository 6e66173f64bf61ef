"""A delta-rule layer between its projections, on the pools and tables of the engine's backend.

KDA and Gated DeltaNet share those, and differ in their modules' weights and projections.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from onepass.delta import DeltaLayer, Drafts, MaskedCheckpoints, Projected, delta_mixer, delta_step
from onepass.engines.delta import CHECKPOINT_GRID
from onepass.engines.products import MOST_TOKENS, takes
from onepass.engines.sglang import products
from onepass.engines.stage import (
    PADDING_SLOT,
    Hook,
    UnservedError,
    require_stock,
    require_support,
)

_STOCK_DRAFTS = "for prefill only: verification needs --linear-attn-verify-backend flashinfer"


def linear_backend(runner: Any, class_name: str) -> Any:
    """Return the backend, or leave the stage if its pools or tables are not as expected."""
    from sglang.srt.layers.attention.linear.utils import pp_spec_stable_rows_enabled
    from sglang.srt.runtime_context import mamba_cache_chunk_size

    require_stock(runner.attn_backend, "HybridLinearAttnBackend")
    backend = runner.attn_backend.linear_attn_backend
    require_stock(backend, class_name, "forward_decode", "forward_extend")
    if backend.topk > 1:
        raise UnservedError("drafts are trees")
    if backend.state_pool.mamba_cache.replayssm_d is not None:
        raise UnservedError("the latest updates of a state are kept outside the pool")
    if pp_spec_stable_rows_enabled():
        raise UnservedError("SGLANG_ENABLE_PP_SPEC moves the drafts' rows")
    if (grid := mamba_cache_chunk_size()) % CHECKPOINT_GRID:
        raise UnservedError(f"expected checkpoints at multiples of {CHECKPOINT_GRID}, got {grid}")
    return backend


def hook_layers(layers: Sequence["Layer"], dtype: torch.dtype) -> list[Hook]:
    """Replace the forward pass of each layer."""
    if not layers:
        raise UnservedError("the model has no such layer")
    for layer in layers:
        layer.require_support(dtype)
        layer.projects_at_once = layer.can_project_at_once(dtype)
    return [layer.hook() for layer in layers]


@dataclass
class Layer(ABC):
    """One of the engine's modules, and its number among the model's layers.

    ``projects_at_once`` is whether a step of up to ``most_tokens`` makes its input projections in
    one call.
    """

    module: Any
    layer_id: int
    backend: Any
    projects_at_once: bool = False
    most_tokens: ClassVar[int] = MOST_TOKENS

    @abstractmethod
    def project_in(self, hidden_states: Tensor) -> Projected:
        """Run the input projections as the engine does."""

    @abstractmethod
    def input_layers(self) -> list[Any]:
        """Return the engine's linear layers whose work a step of few tokens takes over."""

    @abstractmethod
    def input_parts(self) -> list[Any]:
        """Return the layers or bare weights that such a step multiplies its input by."""

    @abstractmethod
    def arrange(self, *results: Tensor) -> Projected:
        """View the products with those as the operations take them."""

    def gate_weights(self) -> dict[str, Tensor]:
        """Return the weights that ``delta_step`` has yet to apply to those products."""
        return {}

    @abstractmethod
    def project_out(self, out: Tensor) -> Tensor:
        """Run the output projection, with any collective that the engine has put in it."""

    @abstractmethod
    def weights(self) -> DeltaLayer:
        """Return the weights. An update may rebind them, so no view of one outlives its call."""

    @abstractmethod
    def by_channel(self, histories: Tensor) -> Tensor:
        """View the engine's histories with their channels before their columns."""

    def hook(self) -> Hook:
        """Return the replacement for the module's forward pass."""
        hook = Hook(self.module, "forward", self.forward, self.serves, self.pools, self.reference)
        has_drafts = hasattr(self._cache(), "intermediate_conv_window")
        return (
            hook._replace(caveat=_STOCK_DRAFTS) if has_drafts and not self._keeps_drafts() else hook
        )

    def serves(self, hidden_states: Tensor, forward_batch: Any, **_: object) -> bool:
        """Return whether a batch is of a kind that runs on onepass."""
        from sglang.srt.model_executor.runner_utils.prefill_graph import is_in_full_prefill_graph

        mode = forward_batch.forward_mode.name
        if mode in {"EXTEND", "MIXED"}:
            return not is_in_full_prefill_graph()
        if mode == "TARGET_VERIFY" and self._keeps_drafts():
            drafts = forward_batch.batch_size * forward_batch.spec_info.draft_token_num
            return forward_batch.ragged_verify_layout is None and len(hidden_states) == drafts
        return bool(mode == "DECODE")

    def forward(self, hidden_states: Tensor, forward_batch: Any, **_: object) -> Tensor:
        """Do what the module's own method does."""
        from sglang.srt.model_executor.runner_backend_utils import breakable_cuda_graph as graphs

        is_step = not forward_batch.forward_mode.is_extend_without_speculative()
        if is_step and self.projects_at_once and takes(hidden_states, self.most_tokens):
            inputs, weights = self._project_at_once(hidden_states), self.gate_weights()
        else:
            inputs, weights = self.project_in(hidden_states), {}
        out = inputs.v.new_empty(inputs.v.shape)
        if is_step:
            self._step(inputs, weights, out, forward_batch)
        elif graphs.is_in_breakable_cuda_graph() and self.backend.prefill_graph_metadata is None:
            # Without static tables, a prefill graph must break at each layer, as the engine's does.
            graphs.eager_on_graph(self._prefill_at_break)(out, *inputs)
        else:
            self._prefill(inputs, out, forward_batch)
        return self.project_out(out.flatten(1))

    def reference(self, hidden_states: Tensor, forward_batch: Any, **others: object) -> Any:
        """Run the engine's layer. It would leave a step's checkpoints to the last such layer."""
        result = type(self.module).forward(self.module, hidden_states, forward_batch, **others)
        if forward_batch.forward_mode.is_decode():
            cache, slots = self._cache(), self.backend.forward_metadata.mamba_cache_indices
            self.backend._track_mamba_state_decode(
                forward_batch, cache.conv[0], cache.temporal, slots
            )
        return result

    def pools(self, hidden_states: Tensor, forward_batch: Any, **_: object) -> list[Tensor]:  # noqa: ARG002
        """Return what later steps read of this layer."""
        cache = self._cache()
        if forward_batch.forward_mode.is_target_verify():
            # The engine's own kernel uses the pool of histories as scratch, until the commit.
            return [cache.temporal, cache.intermediate_ssm, cache.intermediate_conv_window[0]]
        return [cache.temporal, cache.conv[0]]

    def require_support(self, dtype: torch.dtype) -> None:
        """Leave the stage unless every kind of call can run."""
        states = self._cache().temporal

        def bind(op: Callable[..., Tensor], tokens: int) -> partial[Tensor]:
            hidden_states = states.new_zeros((tokens, self.module.hidden_size), dtype=dtype)
            return self._bind(op, self.project_in(hidden_states))

        slots, offsets = (states.new_empty(size, dtype=torch.int32) for size in (2, 3))
        require_support(partial(bind(delta_mixer, 2), offsets, slots, slots))
        require_support(partial(bind(delta_step, 2), slots))
        if self._keeps_drafts():
            step = bind(delta_step, self._cache().intermediate_ssm.shape[1])
            require_support(partial(step, slots[:1], drafts=self._drafts(1)))

    def can_project_at_once(self, dtype: torch.dtype) -> bool:
        """Return whether the operations take the projections' weights as they are."""
        x = self._cache().temporal.new_zeros((2, self.module.hidden_size), dtype=dtype)
        try:
            products.require_plain(*self.input_layers())
            require_support(products.bind(x, *self.input_parts()))
            step = self._bind(delta_step, self._project_at_once(x))
            require_support(partial(step, x.new_empty(2, dtype=torch.int32), **self.gate_weights()))
        except UnservedError:
            return False
        return True

    def _project_at_once(self, hidden_states: Tensor) -> Projected:
        return self.arrange(*products.bind(hidden_states, *self.input_parts())())

    def _prefill(self, inputs: Projected, out: Tensor, forward_batch: Any) -> None:
        metadata, tables = self.backend.forward_metadata, self.backend.prefill_graph_metadata
        past = forward_batch.extend_prefix_lens if tables is None else tables.has_initial_state
        sequences = (metadata.query_start_loc, metadata.mamba_cache_indices, past)
        checkpoints = self._prefill_checkpoints(forward_batch)
        self._bind(delta_mixer, inputs)(*sequences, checkpoints=checkpoints, out=out)

    def _prefill_at_break(self, out: Tensor, *inputs: Tensor) -> None:
        """Prefill the batch that is being replayed, since the arguments are the capture's."""
        from sglang.srt.model_executor.runner_utils.forward_batch import get_forward_batch

        self._prefill(Projected(*inputs), out, get_forward_batch())

    def _step(
        self, inputs: Projected, weights: dict[str, Tensor], out: Tensor, forward_batch: Any
    ) -> None:
        metadata = self.backend.forward_metadata
        slots, mask = metadata.mamba_cache_indices, forward_batch.mamba_track_mask
        step = partial(self._bind(delta_step, inputs), slots, out=out, **weights)
        if forward_batch.forward_mode.is_target_verify():
            step(drafts=self._drafts(len(slots)))
        elif mask is None:
            step()
        else:
            step(checkpoints=_one_each(slots=metadata.mamba_track_indices, mask=mask))

    def _cache(self) -> Any:
        return self.backend.state_layer_cache(self.layer_id)

    def _keeps_drafts(self) -> bool:
        """Some of the engine's kernels keep a draft's update instead, and replay the accepted."""
        return getattr(self._cache(), "intermediate_ssm", None) is not None

    def _bind(self, op: Callable[..., Tensor], inputs: Projected) -> partial[Tensor]:
        """Give the operation all that it takes but the batch's tables."""
        cache, (*streams, z) = self._cache(), inputs
        return partial(
            op,
            *streams,
            self.weights(),
            cache.temporal.transpose(2, 3),  # The engine keeps values before keys.
            z=z,
            conv_states=self.by_channel(cache.conv[0]),
            padding_slot=PADDING_SLOT,
        )

    def _drafts(self, requests: int) -> Drafts:
        cache = self._cache()
        return Drafts(
            states=cache.intermediate_ssm.transpose(3, 4),
            rows=self.backend.verify_intermediate_state_indices[:requests],
            conv_states=self.by_channel(cache.intermediate_conv_window[0]),
        )

    def _prefill_checkpoints(self, batch: Any) -> MaskedCheckpoints | None:
        if (tables := self.backend.prefill_graph_metadata) is not None:
            if not tables.track:
                return None
            rows = tables.track_conv_start
            return _one_each(slots=tables.track_dst, mask=tables.track_mode, history_rows=rows)
        if not self.backend.forward_metadata.has_mamba_track_mask:
            return None
        tokens = batch.mamba_track_aligned_lens()
        return _one_each(
            slots=batch.mamba_track_indices, mask=batch.mamba_track_mask, tokens=tokens
        )


def _one_each(**tables: Tensor) -> MaskedCheckpoints:
    """The prefix cache wants at most one checkpoint of each sequence."""
    return MaskedCheckpoints(**{name: table[:, None] for name, table in tables.items()})
