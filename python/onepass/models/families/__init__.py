"""The model families that have an adapter."""

import importlib

from torch import nn

from onepass.models.adapter import Adapter

# Each name is a package in transformers.models, and a module here that defines ADAPTER.
FAMILIES = (
    *("deepseek_v32", "deepseek_v4", "gemma3", "glm5_next", "glm_moe_dsa", "gpt_oss"),
    *("kimi_linear", "llama", "mistral", "mixtral", "phi3"),
    *("qwen2", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_moe", "qwen3_next"),
)


def find_adapters(model: nn.Module) -> list[Adapter]:
    """Return the adapter of each family that has a class in the model."""
    sources = {base.__module__ for module in model.modules() for base in type(module).__mro__}
    return [
        importlib.import_module(f"onepass.models.families.{family}").ADAPTER
        for family in FAMILIES
        if f"transformers.models.{family}.modeling_{family}" in sources
    ]
