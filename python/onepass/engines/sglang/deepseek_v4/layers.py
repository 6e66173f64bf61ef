"""The decoder layers that both stages work on."""

from typing import Any

from onepass.engines.stage import UnservedError, require_stock


def decoder_layers(runner: Any) -> list[Any]:
    """Return the layers, or leave the stage if they are not DeepSeek V4's."""
    # V4.1 has the same classes, but other caches, and mixes its streams a sublayer late.
    if (kind := runner.model.config.model_type) != "deepseek_v4":
        raise UnservedError(f"expected the model type deepseek_v4, got {kind}")
    layers = list(runner.model.model.layers)
    for layer in layers:
        require_stock(layer, "DeepseekV4CudaDecoderLayer")
    return layers
