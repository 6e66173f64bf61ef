"""The models that the benchmark can run, by name."""

from onepass.bench.sglang.models import deepseek_v4, glm

MODELS = {model.name: model for model in (glm.MODEL, deepseek_v4.MODEL)}
