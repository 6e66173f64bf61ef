"""Qwen3.5, dense or with experts. The known revisions have Qwen3-Next's layers, but refuse it."""

from onepass.engines.lightllm import experts, ffn, gdn, mtp, norms, products, router
from onepass.engines.stage import Family

# A draft model's layer has full attention, and is otherwise one of the target's.
_COMMON_STAGES = {
    "norms": norms.hooks,
    "ffn": ffn.hooks,
    "router": router.hooks,
    "experts": experts.hooks,
    "linear": products.hooks,
}

FAMILY = Family(
    title="Qwen3.5",
    classes=("Qwen3_5MOETpPartModel", "Qwen3_5TpPartModel"),
    stages={"gdn": gdn.hooks, **_COMMON_STAGES},
    backends={},
)

DRAFT_FAMILY = Family(
    title="its draft models",
    classes=("Qwen3_5MoeMTPModel", "Qwen3_5MTPModel"),
    stages={"mtp": mtp.hooks, **_COMMON_STAGES},
    backends=FAMILY.backends,
)
