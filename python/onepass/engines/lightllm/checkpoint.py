"""Refuses a checkpoint that the engine loads without an error, and then misreads."""

import json
from pathlib import Path
from typing import Any

from onepass.engines.lightllm import qwen


def require_readable(model: Any) -> None:
    """Raise for a quantised Qwen3.5, whose formats the engine seeks in ``text_config`` alone."""
    if type(model).__name__ not in qwen.FAMILY.classes or model.quant_cfg.quantized_weight:
        return
    config = Path(model.weight_dir_, "config.json")
    if json.loads(config.read_text(encoding="utf-8")).get("quantization_config"):
        raise ValueError(
            f"onepass: LightLLM ignores the quantization_config in {config}, and would read the "
            "weights without their scales; give it a 16-bit checkpoint, which it can quantise"
        )
