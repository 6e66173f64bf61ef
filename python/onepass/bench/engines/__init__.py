"""``onepass bench --engine``: a plugin against stock, in the installed engine."""

from onepass.bench.engines.engine import Engine
from onepass.bench.engines.lightllm.engine import LightLLM
from onepass.bench.engines.sglang.engine import SGLang
from onepass.bench.engines.vllm.engine import VLLM

ENGINES: dict[str, type[Engine]] = {kind.plugin.package: kind for kind in (SGLang, VLLM, LightLLM)}
