"""Qwen3.5, dense or with experts, and Qwen3-Next."""

from onepass.engines.stage import Family
from onepass.engines.vllm import experts, products, router
from onepass.engines.vllm.qwen import gdn

FAMILY = Family(
    title="Qwen3.5 and Qwen3-Next",
    classes=(
        "Qwen3_5ForCausalLM",
        "Qwen3_5ForConditionalGeneration",
        "Qwen3_5MoeForCausalLM",
        "Qwen3_5MoeForConditionalGeneration",
        "Qwen3NextForCausalLM",
    ),
    stages={
        "gdn": gdn.hooks,
        "router": router.hooks,
        "experts": experts.hooks,
        "linear": products.hooks,
    },
)

DRAFT_FAMILY = Family(
    title="their draft models",
    classes=("Qwen3_5MTP", "Qwen3_5MoeMTP", "Qwen3NextMTP"),
    stages={
        "router": router.hooks,
        "experts": experts.hooks,
        "linear": products.hooks,
    },
)
