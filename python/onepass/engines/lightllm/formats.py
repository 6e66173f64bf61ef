"""The formats of weights that our operations read where the engine keeps them."""

from functools import cache
from typing import Any

from torch import Tensor

from onepass.engines.products import Rounding
from onepass.engines.stage import UnservedError, require_stock
from onepass.fp8 import Quantized

# Each of these keeps a matrix [N, K] as a checkpoint does, and transposes it only for its own call.
_PLAIN_METHOD = "NoQuantization"
_BLOCK_METHODS = (
    "DeepGEMMFP8w8a8B128QuantizationMethod",
    "FP8w8a8B128TritonQuantizationMethod",
    "FP8w8a8B128VllmQuantizationMethod",
)


def require_known_format(method: Any) -> None:
    """Leave the stage unless the method's weights are in 16 bits or in block-scaled FP8."""
    if (name := type(method).__name__) not in (_PLAIN_METHOD, *_BLOCK_METHODS):
        raise UnservedError(f"untried with weights in {method.method_name}")
    require_stock(method, name)


def operand(pack: Any) -> Tensor | Quantized:
    """Return the matrix of a WeightPack, with its scales if it has any."""
    weight: Tensor = pack.weight
    return weight if pack.weight_scale is None else (weight, pack.weight_scale)


@cache
def rounding() -> Rounding:
    """The engine quantises tokens with SGLang's kernel if it has that, and otherwise divides."""
    from lightllm.utils.sgl_utils import HAS_SGL_KERNEL

    return Rounding(multiply_by_inverse=HAS_SGL_KERNEL)
