"""GLM-5.3 Flash, and its MTP layer, which the engine runs as a model of its own."""

from onepass.engines.stage import Family
from onepass.engines.vllm import experts, products, router
from onepass.engines.vllm.glm import ffn, hyper, indexer, kda, mla, mtp, sparse

FAMILY = Family(
    title="GLM-5.3 Flash",
    classes=("Glm5NextForCausalLM", "Glm5NextForConditionalGeneration"),
    stages={
        "kda": kda.hooks,
        "hyper": hyper.hooks,
        "sparse": sparse.hooks,
        "indexer": indexer.hooks,
        "mla": mla.hooks,
        "ffn": ffn.hooks,
        "router": router.hooks,
        "experts": experts.hooks,
        "linear": products.hooks,
    },
)

DRAFT_FAMILY = Family(
    title="its draft model",
    classes=("Glm5NextMTP",),
    stages={
        "mtp": mtp.hooks,
        "sparse": sparse.hooks,
        "indexer": indexer.hooks,
        "mla": mla.hooks,
        "ffn": ffn.hooks,
        "router": router.hooks,
        "experts": experts.hooks,
        "linear": products.hooks,
    },
)
