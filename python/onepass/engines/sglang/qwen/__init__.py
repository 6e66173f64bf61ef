"""Qwen3.5, dense or with experts, and Qwen3-Next."""

from onepass.engines.sglang import experts, products, router
from onepass.engines.sglang.qwen import gdn
from onepass.engines.stage import Family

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
    backends={
        "attention_backend": ("fa3", "flashinfer", "triton"),
        # These share the pools' layouts. The choice decides whether drafts' states are kept.
        "linear_attn_verify_backend": ("flashinfer", "triton"),
    },
)

DRAFT_FAMILY = Family(
    title="their draft models",
    classes=("Qwen3_5ForCausalLMMTP", "Qwen3NextForCausalLMMTP"),
    stages={"router": router.hooks, "linear": products.hooks},
    backends=FAMILY.backends,
)
