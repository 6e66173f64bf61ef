"""FP8 codes that one stage makes of its result, so that the next one need not quantise it.

The engine passes on only the 16-bit tensor, so its codes are kept here for as long as it lives.
Both stages must run on one stream, since the codes' memory is free again once they are taken.
"""

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from onepass.fp8 import Quantized

_CODES = WeakTensorKeyDictionary()


def offer(x: Tensor, codes: Quantized) -> None:
    """Keep the codes of ``x``, as made with ``multiply_by_inverse`` and no other option."""
    _CODES[x] = codes


def take(x: Tensor) -> Tensor | Quantized:
    """Return the codes that were offered for this very tensor, once, or else the tensor."""
    return _CODES.pop(x, x)  # type: ignore[no-any-return]
