"""What the benchmark adds to the worker in which LightLLM runs its model."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Literal

from torch import Tensor

from onepass.bench.engines.lightllm.comparisons import COMPARISONS
from onepass.bench.engines.lightllm.tuning import borrow_expert_tiles
from onepass.bench.engines.lightllm.weights import Weights
from onepass.bench.engines.probe import Probe, Setup
from onepass.engines.lightllm.planning import PLUGIN

_IDLE_SECONDS = 0.0005


class WorkerProbe(Probe):
    """Runs the driver's calls in the engine's own loop, whenever that holds no request."""

    plugin = PLUGIN
    comparisons = COMPARISONS

    def __init__(self, setup: Setup, driver: Connection) -> None:
        super().__init__(setup)
        self._driver = driver
        self._backend: Any = None  # It is known once the engine has warmed up.
        self._watched: str | None = None
        self._shown_ids: list[int] = []
        self._shown: defaultdict[tuple[int, ...], list[list[float]]] = defaultdict(list)

    def register(self) -> None:
        """Put the probe around some methods. Each of its own first takes the engine's."""
        from lightllm.common.basemodel import TpPartBaseModel
        from lightllm.server.router.model_infer.mode_backend.base_backend import ModeBackend

        if not self.setup.for_comparing:  # The engine compiles each tile of a table as it starts.
            borrow_expert_tiles()
        _surround(TpPartBaseModel, "load_weights", self._draw)
        _surround(TpPartBaseModel, "_autotune_warmup", self._warm_up)
        _surround(TpPartBaseModel, "forward", self._forward)
        _surround(ModeBackend, "_try_read_new_reqs", self._read_requests)
        _surround(ModeBackend, "_sample_and_scatter_token", self._sample)

    def flush_cache(self) -> None:
        """Empty the prefix cache. The server offers that only in a mode that slows its steps."""
        if self._backend.radix_cache is not None:
            self._backend.radix_cache.flush_cache()

    def watch(self, passes: Literal["prefill", "decode"] | None) -> None:
        """Profile the target's forward passes of this kind from now on."""
        self._watched = passes

    def show(self, ids: Sequence[int]) -> None:
        """Keep the log-probabilities of these ids. The server tells only the chosen token's."""
        self._shown_ids = list(ids)

    def take_shown(self, prompts: Sequence[Sequence[int]]) -> list[list[list[float]]]:
        """Return them by prompt and step, and keep no more. A step with drafts has none."""
        shown = [self._shown[tuple(prompt)] for prompt in prompts]
        self._shown_ids = []
        self._shown.clear()
        return shown

    def _draw(self, _load: object, runner: Any, _weights: object) -> None:
        self.draw_weights(Weights(runner))

    def _warm_up(self, warm_up: Callable[[Any], None], runner: Any) -> None:
        self.add_runner(runner, is_draft=getattr(runner, "is_mtp_draft_model", False))
        if self.setup.both_ways:
            self.compare_stages(runner)
        warm_up(runner)

    def _forward(self, forward: Callable[..., Any], runner: Any, batch: Any) -> Any:
        run = partial(forward, runner, batch)
        if not self._backend or runner is not self._backend.model:
            return run()
        tokens = len(batch.input_ids) if batch.is_prefill else batch.batch_size
        self.count(tokens, tokens)  # A draft gets a row for each of the target's.
        is_watched = self._watched == ("prefill" if batch.is_prefill else "decode")
        return self.profile(batch.batch_size, run) if is_watched else run()

    def _read_requests(self, read: Callable[[Any], None], backend: Any) -> None:
        """An idle engine would also sleep for 20 ms at a time, and so delay the next request."""
        from lightllm.server.router.model_infer.infer_batch import g_infer_context

        self._backend = backend
        while not g_infer_context.infer_req_ids and not backend.shm_reqs_io_buffer.is_ready():
            if self._driver.poll(_IDLE_SECONDS):
                method, args = self._driver.recv()
                self._driver.send(getattr(self, method)(*args))
        read(backend)

    def _sample(
        self, sample: Callable[..., Any], backend: Any, logits: Tensor, **options: Any
    ) -> Any:
        if self._shown_ids:
            rows = logits.log_softmax(1)[:, self._shown_ids].tolist()
            has_token = options.get("b_prefill_has_output_cpu") or [True] * len(rows)
            for request, row, is_kept in zip(options["run_reqs"], rows, has_token, strict=True):
                if is_kept:
                    self._shown[tuple(request.shm_req.get_prompt_ids())].append(row)
        return sample(backend, logits=logits, **options)


def _surround(kind: type, method: str, around: Callable[..., Any]) -> None:
    stock = getattr(kind, method)
    setattr(kind, method, lambda *args, **kwargs: around(stock, *args, **kwargs))
