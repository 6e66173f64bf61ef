"""Llama, Qwen2 and Qwen3, of which only the linear layers run on onepass."""

from onepass.engines.sglang import products
from onepass.engines.stage import Family

FAMILY = Family(
    title="Llama, Qwen2 and Qwen3",
    classes=("LlamaForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"),
    stages={"linear": products.hooks},
    backends={"attention_backend": ("fa3", "flashinfer", "triton")},
)
