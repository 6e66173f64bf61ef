"""Linear layers in FP8, for which transformers has the same classes in all families.

On Ada and Hopper, stock gives each 128 activations the scale ``amax / 448`` in float32, even where
the weights' scales are powers of two. That is ``linear``'s default.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.integrations import finegrained_fp8 as stock

from onepass.fp8 import GROUP_SIZE, Quantized
from onepass.models.adapter import FusedModule, stock_class
from onepass.models.children import has_hooks, is_plain
from onepass.models.code import has_foreign_forward
from onepass.models.fused.projections import DENSE_TYPES
from onepass.models.quantized.block_scaled import BlockScaledLinear, format_difference, packed
from onepass.projection import linear

_E4M3_MAX = 448
_BLOCK = (GROUP_SIZE, GROUP_SIZE)
_STOCK_FORWARDS = {
    kind: None if has_foreign_forward(kind) else kind.forward
    for kind in (stock.FP8Linear, stock.FP8GroupedLinear)
}


class FusedQuantizedLinear(FusedModule):
    """A block-scaled product at any number of tokens. It rounds once, after adding the bias.

    Attributes:
        sample_sizes: The sizes with which the self-check builds the stock class.
    """

    op = "linear"
    parts = "weight weight_scale_inv bias"
    sample_sizes: ClassVar[tuple[int, ...]]

    @classmethod
    def obstacle(cls, _module: Any, /) -> str | None:
        return None

    @classmethod
    def difference(cls, module: Any) -> str | None:
        table = module._parameters
        return cls.product_difference(module, table.get("weight"), table.get("weight_scale_inv"))

    @classmethod
    def product_difference(cls, module: Any, codes: Any, scales: Any) -> str | None:
        """Return why the op would not compute what it does with these, which may be its shards."""
        kind = stock_class(cls)
        if kind.forward is not _STOCK_FORWARDS[kind]:
            return f"another library has replaced {kind.__name__}.forward"
        if module._parameters.get("activation_scale") is not None:
            return "its activation_scheme is 'static'"
        if type(codes) not in DENSE_TYPES or type(scales) not in DENSE_TYPES:
            return "its weight or its scales are not plain parameters"
        if not codes.is_contiguous():
            return "its weight is not contiguous"
        return format_difference(codes, scales, module.block_size)

    def by_group(self, tensor: Tensor) -> Tensor:
        """Give a weight, its scales or its bias the leading axes that ``linear`` takes."""
        return tensor

    def product(self, x: Tensor) -> Tensor:
        """Do with the op what the stock ``forward`` does."""
        self.require_inference()
        weight = self.by_group(self.weight), self.by_group(self.weight_scale_inv)
        bias = None if self.bias is None else self.by_group(self.bias)
        out = None
        if x.dtype == torch.float32:  # Rounding it to FP8 follows, which is 16 times as coarse.
            x, out = x.bfloat16(), x.new_empty((*x.shape[:-1], weight[0].shape[-2]))
        if bias is None or bias.dtype in (x.dtype, torch.float32):
            return linear(packed(x), weight, bias=bias, out=out)[0]
        return linear(packed(x), weight, out=out)[0].add_(bias)

    @classmethod
    def sample_results(cls, tokens: int, /) -> tuple[Tensor, Tensor]:
        """Stock's FP8 product needs a GPU, so stock multiplies by its dequantised weight here."""
        layer: Any = stock_class(cls)(*cls.sample_sizes, block_size=_BLOCK, has_bias=True)
        randomize(layer.eval())
        x = torch.randn(tokens, 2, layer.in_features).half()
        layer.__class__ = cls
        actual = layer.product(x)
        layer.__class__ = stock_class(cls)
        layer.weight = nn.Parameter(dequantized(layer.weight, layer.weight_scale_inv))
        return actual, layer(rounded_to_fp8(x))


class FusedFP8Linear(FusedQuantizedLinear, BlockScaledLinear, stock.FP8Linear):
    sample_sizes = (2 * GROUP_SIZE, 2 * GROUP_SIZE)

    def operands(self) -> tuple[Quantized, Tensor | None] | None:
        if not is_plain_fp8_linear(self):
            return None
        table: Any = self._parameters  # Attributes would take longer to read than the checks do.
        return (table["weight"], table["weight_scale_inv"]), self.bias

    def forward(self, input: Tensor) -> Any:  # noqa: A002
        return super().forward(input) if self.difference(self) else self.product(input)


class FusedFP8GroupedLinear(FusedQuantizedLinear, stock.FP8GroupedLinear):
    """A weight for each group of ``x`` ``[..., G, K]``."""

    sample_sizes = (2 * GROUP_SIZE, 2 * GROUP_SIZE, 2)

    @classmethod
    def difference(cls, module: Any) -> str | None:
        if difference := super().difference(module):
            return difference
        is_whole = module.weight.shape[0] % (module.n_groups * GROUP_SIZE) == 0
        return None if is_whole else "a block of its weight lies in two groups"

    def by_group(self, tensor: Tensor) -> Tensor:
        return tensor.view(self.n_groups, -1, *tensor.shape[1:])

    def forward(self, x: Tensor) -> Any:
        return super().forward(x) if self.difference(self) else self.product(x)


def is_plain_fp8_linear(layer: Any) -> bool:
    """Return whether a call of it, patched or not, is one product that an op could make unseen."""
    is_unseen = is_plain(layer, (stock.FP8Linear,)) and not has_hooks(layer)
    return is_unseen and FusedFP8Linear.difference(layer) is None


def randomize(module: nn.Module) -> None:
    """Draw a quantised module's codes and scales, for the self-check."""
    for name, weight in module.named_parameters():
        if name.endswith("_scale_inv"):
            weight.copy_(torch.randint(-6, -3, weight.shape).exp2())
        elif weight.dtype == torch.int8:
            weight.random_(-128, 128)
        else:
            weight.copy_(3 * torch.randn(weight.shape))


def dequantized(codes: Tensor, scales: Tensor) -> Tensor:
    """Return in float32 what transformers takes these FP8 or MXFP4 weights to mean."""
    weight: Tensor = stock.Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    return weight


def rounded_to_fp8(x: Tensor) -> Tensor:
    """Return in float32 the activations that stock's FP8 product multiplies."""
    groups: Tensor = x.float().unflatten(-1, (-1, GROUP_SIZE))
    steps = groups.abs().amax(-1, keepdim=True) / _E4M3_MAX
    return ((groups / steps).to(torch.float8_e4m3fn).float() * steps).flatten(-2)
