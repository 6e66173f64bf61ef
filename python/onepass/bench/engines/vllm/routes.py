"""Finds the routes and the logits in the calls of a vLLM router."""

from typing import Any

from typing_extensions import override

from onepass.bench.engines.routes import RouteComparison, Routes
from onepass.engines.stage import Hook
from onepass.engines.vllm.router import Router


class RouterComparison(RouteComparison):
    """The engine's router does not return its logits, so its gate makes them once more."""

    @override
    def _run_theirs(self, hook: Hook, call: Any) -> Any:
        if isinstance(hook.replacement, Router):
            self._logits = hook.replacement.stock_logits(call.args[0])
        return call()

    @override
    def _compare_results(self, hook: Hook, ours: Any, theirs: Any) -> None:
        if isinstance(hook.replacement, Router):  # A gate's hook only steers the engine.
            own, other = (Routes(ids, weights) for weights, ids in (ours, theirs))
            self.judge(own, other, self._logits, hook.replacement.formula)
