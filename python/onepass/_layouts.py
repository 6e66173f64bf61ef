"""Copies an activation whose layout a kernel refuses, in place of raising.

The library alone knows which layouts each kernel takes, and it refuses a call before it writes
anything. So a copy follows its refusal, and a call that needs none pays for no check in Python.
Compiled code and :func:`onepass.supports` come through here too.
"""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from onepass._native import call_kernel

_DELTA_INPUTS = ("q", "k", "v", "gate", "beta", "z")

# These are what a step computes anew. A cache, pool or weight would be copied whole on every call,
# and under dependent launch a weight may be read before its copy is complete.
ACTIVATIONS = {
    "delta_mixer": _DELTA_INPUTS,
    "delta_step": _DELTA_INPUTS,
    "fp8_ffn": ("x", "x_scales"),
    "fp8_gate_up": ("x", "x_scales"),
    "gqa": ("q", "k", "v", "bias"),
    "grouped_ffn": ("x", "x_scales", "weights"),
    "hyper_connection": ("streams", "update", "post", "comb"),
    "kda_prepare": ("x",),
    "linear": ("x",),
    "mask_to_indices": ("mask",),
    "masked_attention": ("q", "mask"),
    "moe": ("x", "x_scales", "weights", "ids", "shared"),
    "mtp_norm": ("embeddings", "hidden"),
    "mtp_project": ("embeddings", "hidden"),
    "rms_norm": ("x", "gate"),
    "route": ("x",),
    "select_append": ("keys", "gates"),
    "select_keys": ("q", "weights"),
    "sparse_append": ("rows",),
    "sparse_attention": ("q", "indices", "extra_indices"),
    "swiglu": ("gate_up", "up"),
    "top_k": ("scores",),
}

_LAYOUT_REFUSAL = re.compile(
    r"(\w+): (\w+): expected (?:stride 1|contiguous strides|rows that start|leading axes)"
)
_ALIGNMENT = 16  # The most bytes that any kernel asks for.


def call_in_any_layout(kernel: OpOverload, arguments: Sequence[Any]) -> None:
    """Call an operator of the binding, with a copy of each activation that it cannot read."""
    while True:
        try:
            # Calling the operator itself would take one more Python frame.
            return call_kernel(kernel._op, arguments)
        except ValueError as refusal:
            at = _refused_activation(kernel, str(refusal))
            if at is None or _is_like_a_copy(arguments[at]):
                raise
        arguments = list(arguments)
        arguments[at] = arguments[at].clone(memory_format=torch.contiguous_format)


def _refused_activation(kernel: OpOverload, refusal: str) -> int | None:
    """Return the place of the activation that is only read and whose layout was refused, if any."""
    if match := _LAYOUT_REFUSAL.match(refusal):
        op, name = match.groups()
        for at, parameter in enumerate(kernel._schema.arguments):
            if parameter.name == name and name in ACTIVATIONS.get(op, ()):
                return None if parameter.is_write else at
    return None


def _is_like_a_copy(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0
