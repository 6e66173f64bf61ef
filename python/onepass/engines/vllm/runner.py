"""One model of a vLLM worker, as its stages see it."""

from dataclasses import dataclass, field
from typing import Any

import torch

from onepass.engines.stage import Plan


@dataclass(eq=False)
class Runner:
    """The target model or the draft model, both of which the engine's one runner holds.

    While stages are planned, a pool may be address space with little memory behind it. The engine
    binds each layer's ``kv_cache`` again after it has captured its graphs, with the same address
    and fewer blocks. So a stage reads no pool's contents in its plan, and keeps no pool.

    Attributes:
        engine: The ``GPUModelRunner``.
        model: The model's top module.
        is_draft: Whether that is the draft model.
        onepass_plan: Its stages, once all of them are planned.
    """

    engine: Any
    model: torch.nn.Module
    is_draft: bool = False
    onepass_plan: Plan = field(default_factory=Plan)

    @property
    def config(self) -> Any:
        """The ``VllmConfig``."""
        return self.engine.vllm_config

    @property
    def device(self) -> torch.device:
        """The worker's device."""
        return torch.device(self.engine.device)

    def modules(self, *class_names: str) -> list[Any]:
        """Return the modules of these classes and their subclasses.

        Those that the draft model shares with the target, such as the LM head, are the target's.
        """
        shared = set(self.engine.get_model().modules()) if self.is_draft else set()
        return [
            module
            for module in self.model.modules()
            if module not in shared
            and any(kind.__name__ in class_names for kind in type(module).__mro__)
        ]


def runners(engine: Any) -> list[Runner]:
    """Return the target's runner and then any draft's. Each call gives the same objects."""
    if not hasattr(engine, "onepass_runners"):
        engine.onepass_runners = [Runner(engine, engine.get_model())]
        if (draft := engine.get_draft_model()) is not None:
            engine.onepass_runners.append(Runner(engine, draft, is_draft=True))
    found: list[Runner] = engine.onepass_runners
    return found
