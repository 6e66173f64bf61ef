"""GLM-5.3 Flash, and its MTP layer, which the engine runs as a model of its own."""

from onepass.engines.sglang.glm import ffn, hyper, indexer, kda, mtp, sparse
from onepass.engines.sglang.stage import Family

FAMILY = Family(
    title="GLM-5.3 Flash",
    classes=("Glm5NextForConditionalGeneration",),
    stages={
        "kda": kda.hooks,
        "hyper": hyper.hooks,
        "sparse": sparse.hooks,
        "indexer": indexer.hooks,
        "ffn": ffn.hooks,
    },
)

DRAFT_FAMILY = Family(
    title="its draft model",
    classes=("Glm5NextForConditionalGenerationNextN",),
    stages={"mtp": mtp.hooks},
)
