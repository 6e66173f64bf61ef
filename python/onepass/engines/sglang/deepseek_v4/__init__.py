"""DeepSeek V4."""

from onepass.engines.sglang import experts, products, router
from onepass.engines.sglang.deepseek_v4 import hyper, sparse
from onepass.engines.stage import Family

FAMILY = Family(
    title="DeepSeek V4",
    classes=("DeepseekV4ForCausalLM",),
    stages={
        "hyper": hyper.hooks,
        "sparse": sparse.hooks,
        "router": router.hooks,
        "experts": experts.hooks,
        "linear": products.hooks,
    },
    backends={"attention_backend": ("dsv4",), "dsv4_attn_backend": ("flashmla",)},
)

DRAFT_FAMILY = Family(
    title="its draft model",
    classes=("DeepseekV4ForCausalLMNextN",),
    stages={"router": router.hooks, "linear": products.hooks},
    backends=FAMILY.backends,
)
