"""Qwen3.5, dense or with experts, and Qwen3-Next."""

from onepass.engines.lightllm import gdn
from onepass.engines.stage import Family

FAMILY = Family(
    title="Qwen3.5 and Qwen3-Next",
    classes=("Qwen3_5MOETpPartModel", "Qwen3_5TpPartModel", "Qwen3NextTpPartModel"),
    stages={
        "gdn": gdn.hooks,
    },
    backends={},
)

DRAFT_FAMILY = Family(
    title="Qwen3.5's draft models",
    classes=("Qwen3_5MoeMTPModel", "Qwen3_5MTPModel"),
    stages={},
    backends=FAMILY.backends,
)
