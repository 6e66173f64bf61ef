"""The models that the benchmark can run, by name."""

from onepass.bench.sglang.models import glm

MODELS = {model.name: model for model in (glm.MODEL,)}
