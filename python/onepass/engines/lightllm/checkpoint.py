"""Refuses a checkpoint that the engine loads without an error, and then misreads."""

import sys

_QWEN3_5 = ("qwen3_5", "qwen3_5_moe")


def require_readable(folder: str) -> None:
    """End the command for a quantised Qwen3.5, whose formats the engine seeks one level down."""
    from lightllm.utils.config_utils import get_config_json

    config = get_config_json(folder)
    if config.get("model_type") not in _QWEN3_5 or not config.get("quantization_config"):
        return
    if not config["text_config"].get("quantization_config"):
        sys.exit(
            f"onepass lightllm: LightLLM ignores the quantization_config of {folder}, and would "
            "read its weights without their scales; give it a 16-bit checkpoint to quantise"
        )
