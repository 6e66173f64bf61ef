"""A model with random weights, as the benchmark describes it to the engine."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

_CODE_DEVIATION = 64
_WEIGHT_DEVIATION = 0.02

FEWEST_LAYERS = 4  # So many have every kind of layer.
FP8_SCALE = _WEIGHT_DEVIATION / _CODE_DEVIATION

# The mean and deviation of a parameter, by the first pattern that its name holds.
Distributions = Mapping[str, tuple[float, float]]

# An engine's own dummy weights are so small that every token goes to the same experts, which then
# stay in L2.
_TYPICAL = {
    r"scale_inv$": (FP8_SCALE, 0.0),
    r"embed_tokens": (0.0, 1.0),
    r"conv1d": (0.0, 0.4),
    r"dt_bias$": (-3.0, 1.0),
    r"(norm.*weight|_scale)$": (1.0, 0.0),
    r"(bias|_base|A_log)$": (0.0, 0.0),
    r"": (0.0, _WEIGHT_DEVIATION),
}

# For comparing results, no parameter is neutral, so that a stage which misreads one is found out.
_VARIED = {
    r"norm.*weight$": (1.0, 0.1),
    r"(_base|A_log)$": (0.0, 0.3),
    r"correction_bias$": (0.0, 0.05),
}


@dataclass(frozen=True)
class Model:
    """A shape of model.

    Attributes:
        name: Its name on the command line, and in the ids of its cases.
        title: What a user would call it.
        layers: All of them.
        gibibytes: The memory that an engine needs for those.
        config: Makes the ``config.json`` of so many layers.
        fix_routing: Changes the drawn weights, so that no rounding can change a token's experts.
        prepare: Changes the engine's modules in ways that no ``config.json`` can ask for.
        before_comparing: Changes them further when results are compared.
        typical: Distributions that come before the common ones.
        varied: The same, when results are compared.
        options: Arguments that the engine needs for it.
        after_stages: FP8 projections that end a stage. They stay in 16 bits when results are
            compared, since quantising their input would magnify any difference several times.
        rounds_logits: Whether its routers round their logits to 16 bits.
        decode_bytes: Gives the bytes that each stage must read in a decode step, from the config,
            the number of requests and their length.
    """

    name: str
    title: str
    layers: int
    gibibytes: int
    config: Callable[[int], dict[str, Any]]
    fix_routing: Callable[[torch.nn.Module], None]
    prepare: Callable[[torch.nn.Module], None] | None = None
    before_comparing: Callable[[torch.nn.Module], None] | None = None
    typical: Distributions = field(default_factory=dict)
    varied: Distributions = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    after_stages: tuple[str, ...] = ()
    rounds_logits: bool = False
    decode_bytes: Callable[[Mapping[str, Any], int, int], dict[str, float]] | None = None

    def write_config(self, folder: Path, layers: int, *, for_comparing: bool) -> None:
        """Make ``folder`` a model of so many layers, for the engine's dummy loader."""
        config = self.config(layers)
        if for_comparing and self.after_stages:
            config["quantization_config"]["modules_to_not_convert"] += self.after_stages
        (folder / "config.json").write_text(json.dumps(config))

    def draw_weights(
        self, module: torch.nn.Module, *, for_comparing: bool, free_routing: bool = False
    ) -> None:
        """Fill the parameters, alike in every engine. Comparing fixes the routing, unless freed."""
        torch.manual_seed(0)
        tables = [*([self.varied, _VARIED] if for_comparing else []), self.typical, _TYPICAL]
        distributions = [each for table in tables for each in table.items()]
        for name, weight in module.state_dict().items():
            if weight.dtype == torch.float8_e4m3fn:
                for part in weight.view(-1).split(2**26):
                    codes = torch.empty_like(part, dtype=torch.bfloat16)
                    part.copy_(codes.normal_(0, _CODE_DEVIATION))
            elif weight.is_floating_point():
                weight.normal_(*next(each for key, each in distributions if re.search(key, name)))
        if self.prepare:
            self.prepare(module)
        if for_comparing and self.before_comparing:
            self.before_comparing(module)
        if for_comparing and not free_routing:
            self.fix_routing(module)
