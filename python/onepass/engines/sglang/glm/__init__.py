"""GLM-5.3 Flash."""

from onepass.engines.sglang.glm import ffn, hyper, kda, sparse
from onepass.engines.sglang.stage import Family

FAMILY = Family(
    title="GLM-5.3 Flash",
    classes=("Glm5NextForConditionalGeneration",),
    stages={"kda": kda.hooks, "hyper": hyper.hooks, "sparse": sparse.hooks, "ffn": ffn.hooks},
)
