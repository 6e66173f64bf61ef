"""GLM-5.3 Flash, and its MTP layer, which the engine runs as a model of its own."""

from onepass.engines.stage import Family
from onepass.engines.vllm import experts, products, router
from onepass.engines.vllm.glm import ffn, kda, mtp

FAMILY = Family(
    title="GLM-5.3 Flash",
    classes=("Glm5NextForCausalLM", "Glm5NextForConditionalGeneration"),
    stages={
        "kda": kda.hooks,
        "ffn": ffn.hooks,
        "router": router.hooks,
        "experts": experts.hooks,
        "linear": products.hooks,
    },
    backends={},
)

DRAFT_FAMILY = Family(
    title="its draft model",
    classes=("Glm5NextMTP",),
    stages={
        "mtp": mtp.hooks,
        "ffn": ffn.hooks,
        "router": router.hooks,
        "experts": experts.hooks,
        "linear": products.hooks,
    },
    backends=FAMILY.backends,
)
