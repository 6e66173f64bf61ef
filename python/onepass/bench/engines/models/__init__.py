"""The models that the benchmark can run, by name."""

from onepass.bench.engines.models import deepseek_v4, glm, qwen

MODELS = {
    model.name: model for model in (glm.MODEL, qwen.QWEN3_5, qwen.QWEN3_NEXT, deepseek_v4.MODEL)
}
