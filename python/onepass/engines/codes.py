"""FP8 codes that one stage makes of its result, so that the next one need not quantise it.

The engine passes on only the 16-bit tensor, so its codes are kept here for as long as it lives.
The codes' memory is free again once they are taken, so the stage that takes them must run on the
stream of the one that made them.
"""

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from onepass.engines.products import Rounding
from onepass.fp8 import Quantized

_BY_INVERSE = Rounding(multiply_by_inverse=True)
_CODES = WeakTensorKeyDictionary()


def offer(x: Tensor, codes: Quantized, rounding: Rounding = _BY_INVERSE) -> None:
    """Keep the codes of ``x``, as made with these options and no other."""
    _CODES[x] = codes, rounding


def peek(x: Tensor, rounding: Rounding = _BY_INVERSE) -> Tensor | Quantized:
    """Return the codes that were offered for this very tensor and rounding, or else the tensor."""
    codes, made_with = _CODES.get(x, (x, rounding))
    return codes if made_with == rounding else x


def take(x: Tensor, rounding: Rounding = _BY_INVERSE) -> Tensor | Quantized:
    """Do the same for the last stage that reads them, and keep them no longer."""
    codes, made_with = _CODES.pop(x, (x, rounding))
    return codes if made_with == rounding else x
