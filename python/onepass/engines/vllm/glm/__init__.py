"""GLM-5.3 Flash, and its MTP layer, which the engine runs as a model of its own."""

from onepass.engines.stage import Family

FAMILY = Family(
    title="GLM-5.3 Flash",
    classes=("Glm5NextForCausalLM", "Glm5NextForConditionalGeneration"),
    stages={},
    backends={},
)

DRAFT_FAMILY = Family(
    title="its draft model",
    classes=("Glm5NextMTP",),
    stages={},
    backends=FAMILY.backends,
)
