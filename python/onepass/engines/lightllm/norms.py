"""Each addition to the residual stream, in one call with the norm that follows it.

The engine adds inside a layer's forward pass, so this stage takes that pass over, and calls the
layer's own attention and feed-forward part. A layer's last addition is followed by the next
layer's first norm, whose result waits there for as long as the stream's tensor lives.
"""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from onepass.engines.stage import Hook, require_stock, require_support
from onepass.norm import rms_norm

# Each forward pass of a layer, with the attention that it calls.
_PASSES = {
    "context_forward": "context_attention_forward",
    "token_forward": "token_attention_forward",
}


@dataclass
class Layer:
    """Takes the place of a layer's forward passes.

    Attributes:
        stock: The engine's layer.
        weights: Its weights.
        following: The next layer, if there is one.
        inputs: This layer's normalised input, by the stream that the previous layer has returned.
    """

    stock: Any
    weights: Any
    following: "Layer | None"
    inputs: WeakTensorKeyDictionary = field(default_factory=WeakTensorKeyDictionary)

    def forward(self, attention: str, stream: Tensor, state: Any, weights: Any) -> Tensor:
        """Add both parts' results to the stream in place, and return it."""
        x = self.inputs.pop(stream, None)
        if x is None:
            x = self.stock._att_norm(stream, state, weights)
        x = getattr(self.stock, attention)(x, state, weights)
        x = self.add_and_normalise(x, stream, weights.ffn_norm_weight_)
        x = self.stock._ffn(x, state, weights)
        if not (following := self.following):
            return stream.add_(x)
        norm = following.weights.att_norm_weight_
        following.inputs[stream] = self.add_and_normalise(x, stream, norm)
        return stream

    def add_and_normalise(self, x: Tensor, stream: Tensor, norm: Any) -> Tensor:
        """Add ``x`` to the stream in place, and return the sum's norm."""
        return self.bind(x, stream, norm)()

    def bind(self, x: Tensor, stream: Tensor, norm: Any) -> partial[Tensor]:
        """Return the call of the operation. The engine has added 1 to the norm's weight."""
        return partial(rms_norm, x, norm.weight, self.stock.eps_, residual=stream)


def hooks(runner: Any) -> list[Hook]:
    """Replace both forward passes of each layer."""
    result, layer = [], None
    for stock, weights in zip(
        reversed(runner.layers_infer), reversed(runner.trans_layers_weight), strict=True
    ):
        require_stock(stock, type(stock).__name__, *_PASSES)
        layer = Layer(stock, weights, layer)
        for norm in (weights.att_norm_weight_, weights.ffn_norm_weight_):
            require_stock(norm, "NoTpGEMMANormWeight")
            x, stream = norm.weight.new_empty((2, 1, norm.dim))
            require_support(layer.bind(x, stream, norm))
        for name, attention in _PASSES.items():
            result.append(Hook(stock, name, partial(Layer.forward, layer, attention)))
    return result
