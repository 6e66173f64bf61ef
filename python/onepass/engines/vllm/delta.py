"""A delta-rule layer between its projections, on the engine's pools and tables.

KDA and Gated DeltaNet share those, and differ in their modules' weights and projections. The engine
puts the requests that decode or verify drafts before those that prefill, and has tables for each
part. So a batch takes one call of `delta_step`, one of `delta_mixer`, or both.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from onepass.delta import Checkpoints, DeltaLayer, delta_mixer, delta_step
from onepass.engines.delta import CHECKPOINT_GRID
from onepass.engines.stage import PADDING_SLOT, UnservedError, require_stock, require_support
from onepass.engines.vllm.runner import Runner
from onepass.engines.vllm.step import step_metadata

# These are q, k, v, the gate, beta, and z unless the output's norm is left to the engine.
Inputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor | None]


def find_modules(runner: Runner, class_name: str, *methods: str) -> list[Any]:
    """Return the layers' modules, or leave the stage if they or their tables are of a new kind."""
    if not (modules := runner.modules(class_name)):
        raise UnservedError("the model has no such layer")
    for module in modules:
        require_stock(module, class_name, *methods)
        if len(module.kv_cache) != 2:
            raise UnservedError("the latest updates of a state are kept outside its pool")
    for groups in runner.engine.attn_groups:
        for group in groups:
            if any(module.prefix in group.layer_names for module in modules):
                require_stock(group.get_metadata_builder(), "GDNAttentionMetadataBuilder", "build")
    return modules


@dataclass
class Layer(ABC):
    """One of the engine's modules."""

    module: Any

    @abstractmethod
    def weights(self) -> DeltaLayer:
        """Return the weights. An update may rebind them, so no view of one outlives its call."""

    def batch(self) -> Any:
        """Return the present batch's tables, or None in a dummy run that has none."""
        return (step_metadata() or {}).get(self.module.prefix)

    def takes_batch(self) -> bool:
        """Return whether :meth:`mix` can run the present batch. This reads only host memory."""
        if (batch := self.batch()) is None:
            return False
        return not batch.num_prefills or (_drafts_lead(batch) and _checkpoints_fit(batch))

    def mix(self, inputs: Inputs, out: Tensor, **gate_weights: Tensor) -> None:
        """Run the present batch, and zero the rows that pad it."""
        batch = self.batch()
        stepping = batch.num_decode_tokens + batch.num_spec_decode_tokens
        if not batch.num_prefills:
            stepping = len(out)
        if stepping:
            step = self._bind(delta_step, inputs, out, slice(stepping))
            step(**_step_tables(batch, stepping), **gate_weights)
        if batch.num_prefills:
            self._bind(delta_mixer, inputs, out, slice(stepping, None))(**_prefill_tables(batch))

    def pools(self, *_: object, **__: object) -> list[Tensor]:
        """Return the states and each column of the histories.

        A call may leave some columns as they were, and a recycled block has any bits there.
        """
        states, histories = self._pools()
        return [states, *histories.unbind(2)]

    def require_support(self, inputs: Inputs, **gate_weights: Tensor) -> None:
        """Leave the stage unless every kind of call can run on two such tokens."""
        out, offsets = inputs[2].new_empty(inputs[2].shape), self._indices(3)
        step = partial(self._bind(delta_step, inputs, out, slice(None)), **gate_weights)
        require_support(partial(step, self._indices(2)))
        require_support(
            partial(step, self._indices(2, 1 + self.module.num_spec), cu_seqlens=offsets)
        )
        if not gate_weights:
            mixer = self._bind(delta_mixer, inputs, out, slice(None))
            require_support(partial(mixer, offsets, self._indices(2), self._indices(2)))

    def _indices(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=self.module.kv_cache[0].device)

    def _pools(self) -> tuple[Tensor, Tensor]:
        """View the states with keys before values, and the histories with channels first."""
        from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

        histories, states = self.module.kv_cache
        return states.mT, histories if is_conv_state_dim_first() else histories.mT

    def _bind(
        self, op: Callable[..., Tensor], inputs: Inputs, out: Tensor, rows: slice
    ) -> partial[Tensor]:
        """Give the operation all that it takes for these rows but the batch's tables."""
        (*streams, z), (states, histories) = inputs, self._pools()
        return partial(
            op,
            *(stream[rows] for stream in streams),
            self.weights(),
            states,
            z=None if z is None else z[rows],
            conv_states=histories,
            padding_slot=PADDING_SLOT,
            out=out[rows],
        )


def _drafts_lead(batch: Any) -> bool:
    """A request that has drafted nothing is still verified, but may be sorted after a short prompt.

    The engine then gathers each part's tokens, since its tables count them without gaps.
    """
    requests = batch.num_spec_decodes
    return not requests or bool(batch.spec_sequence_masks_cpu[:requests].all())


def _checkpoints_fit(batch: Any) -> bool:
    """FlashKDA has a finer grid, which the scheduler uses if prefixes match in small units."""
    offsets = () if batch.checkpoint is None else batch.checkpoint.offsets
    return not any(offset % CHECKPOINT_GRID for offset in offsets)


def _step_tables(batch: Any, rows: int) -> dict[str, Tensor | None]:
    if batch.num_spec_decodes:
        return {
            "slots": batch.spec_state_indices_tensor,
            "cu_seqlens": batch.spec_query_start_loc,
            "accepted": batch.num_accepted_tokens,
        }
    # A full graph pads the requests as it does the rows, so its kernel need not wait for offsets.
    requests = batch.num_decodes
    offsets = None if requests == rows else batch.non_spec_query_start_loc[: requests + 1]
    return {"slots": batch.non_spec_state_indices_tensor[:requests], "cu_seqlens": offsets}


def _prefill_tables(batch: Any) -> dict[str, Tensor | Checkpoints | None]:
    checkpoints = None
    if (wanted := batch.checkpoint) is not None:
        # These tables start with the requests that decode. An unused entry has the padding slot.
        prompts = slice(batch.num_decodes, None), None
        checkpoints = Checkpoints(wanted.checkpoint_offsets[prompts], wanted.state_indices[prompts])
    return {
        "cu_seqlens": batch.prefill_query_start_loc,
        "slots": batch.prefill_state_indices,
        "has_history": batch.prefill_has_initial_state,
        "checkpoints": checkpoints,
    }
