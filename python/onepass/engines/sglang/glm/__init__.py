"""GLM-5.3 Flash, and its MTP layer, which the engine runs as a model of its own."""

from onepass.engines.sglang import experts, products, router
from onepass.engines.sglang.glm import ffn, hyper, indexer, kda, mla, mtp, sparse, tables
from onepass.engines.stage import Family

# With pooled keys on Hopper, the engine runs FA3 for flashmla_sparse.
_SPARSE_BACKENDS = ("fa3", "flashmla_sparse", "tilelang")

FAMILY = Family(
    title="GLM-5.3 Flash",
    classes=("Glm5NextForConditionalGeneration",),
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
        "tables": tables.hooks,
    },
    backends={
        "attention_backend": ("dsa",),
        "dsa_decode_backend": _SPARSE_BACKENDS,
        "dsa_prefill_backend": _SPARSE_BACKENDS,
    },
)

DRAFT_FAMILY = Family(
    title="its draft model",
    classes=("Glm5NextForConditionalGenerationNextN",),
    stages={
        "mtp": mtp.hooks,
        "mla": mla.draft_hooks,
        "router": router.hooks,
        "linear": products.hooks,
    },
    backends=FAMILY.backends,
)
