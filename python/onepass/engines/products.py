"""What the stages of matrix products share in every engine, such as where each one wins.

`linear` may load a weight before the previous kernel has ended. So it gets only parameters, and
views of them, and never a tensor that a kernel of the step has made.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from onepass.engines.stage import Hook, UnservedError, require_stock, require_support
from onepass.fp8 import Quantized
from onepass.models.fused.projections import has_readable_rows
from onepass.projection import linear

# With more tokens, an engine's products are as fast as `linear` or faster.
MOST_TOKENS = 8

# GLM's layers gain for longer, since each of their calls also saves several small kernels.
MOST_FUSED_TOKENS = 32

# With more tokens, a gate's product and a top-k are as fast as `route` or faster.
MOST_ROUTED_TOKENS = 32

# Around 64 to 256 tokens, DeepGEMM is as fast as `fp8_ffn` or faster.
STOCK_FFN_TOKENS = range(33, 1024)

# `moe` has different kernels for few tokens and for many, so a stage asks about both.
EXPERT_BATCHES = (1, 256)

_PLAIN_HEADS = ("NoneType", "UnquantizedEmbeddingMethod", "UnquantizedLinearMethod")


class Rounding(TypedDict, total=False):
    """The options with which an operation quantises tokens as one of an engine's kernels does."""

    ue8m0: bool
    multiply_by_inverse: bool


@dataclass(frozen=True)
class LinearLayers:
    """The linear layers of SGLang or vLLM, whose product is their ``quant_method.apply``.

    Attributes:
        require_known_method: Leaves the stage unless that method is the engine's own, and keeps
            the layer's weight in 16 bits or in block-scaled FP8, laid out as in a checkpoint.
        rounding: Says how an FP8 layer quantises so many tokens.
    """

    require_known_method: Callable[[Any], None]
    rounding: Callable[[Any, int], Rounding]

    def bind(self, x: Tensor, *parts: Any, **options: Any) -> partial[tuple[Tensor, ...]]:
        """Return one call for these layers or bare weights. It adds no layer's bias by itself."""
        if (fp8_layer := next(filter(is_fp8, parts), None)) is not None:
            options |= self.rounding(fp8_layer, x.shape[0])
        return partial(linear, x, *map(weight_of, parts), **options)

    def require_plain(self, *layers: Any) -> None:
        """Leave the stage unless one call does all that these layers' forward passes would."""
        for layer in layers:
            self.require_known_weight(layer)
            require_stock(layer, type(layer).__name__, "forward")
            if getattr(layer, "bias", None) is not None or getattr(layer, "gather_output", False):
                raise UnservedError("expected projections with neither a bias nor a collective")
        for tokens in (1, MOST_FUSED_TOKENS):
            roundings = [self.rounding(layer, tokens) for layer in layers if is_fp8(layer)]
            if any(rounding != roundings[0] for rounding in roundings):
                raise UnservedError("expected projections that quantise their input alike")

    def require_known_weight(self, layer: Any) -> None:
        """Leave the stage unless our operations can read the layer's weight where it lies."""
        weight = getattr(layer, "weight", None)
        # Anything but a parameter in the GPU's memory would be made or fetched for each call.
        if not isinstance(weight, nn.Parameter) or not weight.is_cuda or weight.dim() != 2:
            raise UnservedError("expected a matrix that stays on the GPU")
        self.require_known_method(layer)

    def hook(self, layer: Any, dtype: torch.dtype) -> Hook:
        """Replace the layer's product, so that the layer still allocates and sums as it likes."""
        self.require_known_weight(layer)
        weight = layer.weight
        if weight.dtype not in {dtype, torch.float8_e4m3fn}:
            raise UnservedError(f"expected weights of {dtype} or FP8, got {weight.dtype}")
        x = weight.new_empty((MOST_TOKENS, weight.shape[1]), dtype=dtype)
        require_support(self.bind(x, layer, bias=getattr(layer, "bias", None)))
        return Hook(layer.quant_method, "apply", self._apply, partial(_serves_layer, layer, dtype))

    def _apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self.bind(x, layer, bias=bias)()[0]


def takes(x: object, most_tokens: int = MOST_TOKENS) -> bool:
    """Return whether these are few tokens, in 16 bits and in rows that `linear` can read."""
    # An engine compiles some helpers, in which a branch on the size would split their graphs.
    if torch.compiler.is_compiling() or not isinstance(x, Tensor):
        return False
    return x.dim() == 2 and 0 < len(x) <= most_tokens and has_readable_rows(x)


def takes_head(x: Tensor, head: Any, bias: Tensor | None) -> bool:
    """Return whether `linear` can give these tokens' logits.

    A draft model may get its head from the target after start-up, so each call is judged.
    """
    if not takes(x) or bias is not None:
        return False
    weight = getattr(head, "weight", None)
    return (
        type(getattr(head, "quant_method", None)).__name__ in _PLAIN_HEADS
        and isinstance(weight, nn.Parameter)
        and (weight.dtype, weight.device) == (x.dtype, x.device)
        and has_readable_rows(weight)
    )


def hook_each(layers: Iterable[Any], hook: Callable[[Any], Hook]) -> list[Hook]:
    """Return the hooks of those layers that can be served, and leave the stage if none can."""
    hooks, reason = [], "the model has no linear layer"
    for layer in layers:
        try:
            hooks.append(hook(layer))
        except UnservedError as error:
            reason = str(error)
    if not hooks:
        raise UnservedError(reason)
    return hooks


def is_fp8(part: Any) -> bool:
    """Return whether this is a layer with FP8 weights, and not a bare weight."""
    return not isinstance(part, Tensor) and part.weight.dtype == torch.float8_e4m3fn


def fp8_weight(layer: Any) -> Quantized:
    """Return the codes and the scales of a layer with FP8 weights."""
    return layer.weight, layer.weight_scale_inv


def weight_of(part: Any) -> Tensor | Quantized:
    """An update may rebind a layer's weights, so they are looked up for each call."""
    if is_fp8(part):
        return fp8_weight(part)
    weight: Tensor = part if isinstance(part, Tensor) else part.weight
    return weight


def _serves_layer(
    known: Any, dtype: torch.dtype, layer: Any, x: Any, *_: object, **__: object
) -> bool:
    """Layers may share one method, and a fused norm may hand over tokens that it has quantised."""
    return takes(x) and layer is known and x.dtype == dtype
