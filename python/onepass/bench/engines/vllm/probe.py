"""Hooks the probe into a vLLM worker."""

from collections.abc import Mapping
from typing import Any, ClassVar

from onepass.bench.engines.both_ways import Comparison, ProductComparison
from onepass.bench.engines.probe import Probe
from onepass.bench.engines.vllm.ffn import FeedForwardComparison
from onepass.bench.engines.vllm.layers import (
    AttentionComparison,
    IndexerComparison,
    SparseLayerComparison,
)
from onepass.bench.engines.vllm.routes import RouterComparison
from onepass.engines.vllm import when_pools_are_bound
from onepass.engines.vllm.planning import PLUGIN
from onepass.engines.vllm.runner import runners


class WorkerProbe(Probe):
    """Serves the worker that this process starts next."""

    plugin = PLUGIN
    comparisons: ClassVar[Mapping[str, type[Comparison]]] = {
        "ffn": FeedForwardComparison,
        "indexer": IndexerComparison,
        "linear": ProductComparison,
        "router": RouterComparison,
        "mla": SparseLayerComparison,
        "sparse": AttentionComparison,
    }

    def register(self) -> None:
        """Hook the engine's classes."""
        from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
        from vllm.v1.worker.worker_base import WorkerWrapperBase

        execute = WorkerWrapperBase.execute_model

        def count_and_execute(wrapper: Any, batch: Any) -> Any:
            self.count(batch.total_num_scheduled_tokens, len(batch.num_scheduled_tokens))
            return execute(wrapper, batch)

        DummyModelLoader.load_weights = lambda _loader, model, *_: self.draw_weights(model)
        when_pools_are_bound(self._add_runners)
        if self.setup.both_ways:
            WorkerWrapperBase.execute_model = count_and_execute

    def _add_runners(self, worker: Any) -> None:
        for runner in runners(worker.model_runner):
            self.add_runner(runner, is_draft=runner.is_draft)
            if self.setup.both_ways:
                self.compare_stages(runner)
