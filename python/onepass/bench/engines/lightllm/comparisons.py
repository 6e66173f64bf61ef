"""Compares the stages whose two sides cannot simply run in turn and return their results."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

from torch import Tensor
from typing_extensions import override

from onepass.bench.engines.both_ways import Comparison, ProductComparison
from onepass.bench.engines.routes import RouteComparison, Routes
from onepass.engines.lightllm.norms import Layer
from onepass.engines.lightllm.router import Router, stock_logits
from onepass.engines.stage import Hook, install


class ExpertsComparison(ProductComparison):
    """Both sides write their result over the tokens, so each is copied before the other runs."""

    @override
    def take(self) -> Any:
        return {"results": super().take()["results"]}

    @override
    def _run_theirs(self, _hook: Hook, call: Callable[[], Any]) -> Any:
        return call().clone()


class TopKComparison(RouteComparison):
    """The engine's top-k does not return its logits, so they are made again."""

    @override
    def _run_theirs(self, hook: Hook, call: Callable[[], Any]) -> Any:
        if not isinstance(hook.replacement, Router):  # A gate's hook only steers the engine.
            return None
        tokens = cast("partial[Any]", call).keywords["input_tensor"]
        self._logits = stock_logits(hook.replacement.weights.moe_gate, tokens)
        return call()

    @override
    def _compare_results(self, hook: Hook, ours: Any, theirs: Any) -> None:
        if isinstance(hook.replacement, Router):
            own, other = (Routes(ids, weights) for weights, ids, _ in (ours, theirs))
            self.judge(own, other, self._logits, hook.replacement.formula)


class NormsComparison(Comparison):
    """A layer runs once, since its attention updates states. Its additions run both ways."""

    @override
    def install(self, hook: Hook) -> None:
        install(hook)
        layer: Layer = cast("partial[Any]", hook.replacement).args[0]
        if "add_and_normalise" not in vars(layer):  # A layer has a hook for each of its passes.
            stock = partial(_add_then_normalise, layer.stock.eps_)
            inner = Hook(layer, "add_and_normalise", layer.add_and_normalise, pools=_stream)
            super().install(inner._replace(reference=stock))


def _add_then_normalise(eps: float, x: Tensor, stream: Tensor, norm: Any) -> Any:
    return norm(input=stream.add_(x), eps=eps)


def _stream(_x: Tensor, stream: Tensor, _norm: object) -> list[Tensor]:
    return [stream]


COMPARISONS: dict[str, type[Comparison]] = {
    "experts": ExpertsComparison,
    "linear": ProductComparison,
    "norms": NormsComparison,
    "router": TopKComparison,
}
