"""Compares each stage, and the logits of a few layers, with the engine's own."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from onepass.bench.engines.both_ways import Distance, row_distances
from onepass.bench.engines.engine import Engine, EngineError, Reply, merge_options, random_prompts
from onepass.bench.engines.model import FEWEST_LAYERS, Model
from onepass.bench.engines.probe import Setup
from onepass.bench.engines.worker import start_engines, status

STAGE_LIMIT = 0.02
# The experts quantise their activations, so a last bit can move one by a step of e4m3. In a narrow
# expert a single activation may carry most of a row. The mean row still has the stages' limit.
EXPERTS_LIMIT = 0.125
# Both routers sum a logit in float32. If they then round it, a last bit of a logit from 4 to 8
# changes a softmax's score by 3.2%.
ROUTER_LIMIT, ROUNDING_ROUTER_LIMIT = 0.001, 0.04
# A difference in one stage's last bit changes how later layers round their inputs to FP8.
LOGITS_LIMIT = 0.1

_TOKENS = 12
_SHOWN_IDS = list(range(2, 258))


class Scenario(NamedTuple):
    """A batch. Two with the same seed begin alike."""

    name: str
    lengths: list[int]
    seed: int
    hits_cache: bool = False


_SCENARIOS = (
    Scenario("chunked prompt", [9700], seed=0),  # One chunk is eager, and one pads a graph.
    Scenario("prefix-cache hit", [9900], seed=0, hits_cache=True),
    Scenario("padded batch", [3, 70, 250, 300, 900], seed=1),  # 250 passes a checkpoint in decode.
    Scenario("long beside short", [400, 17400], seed=2),  # The short one decodes beside a chunk.
)


class _Outcome(NamedTuple):
    distances: dict[str, Distance]
    replies: list[Reply]


class Finding(NamedTuple):
    """One figure, and the most that it may be."""

    scenario: str
    subject: str
    rows: int
    distance: float
    limit: float
    statistic: str = "worst"

    def __str__(self) -> str:
        figure = f"{self.distance:8.2%} in the {self.statistic} of {self.rows} rows"
        return f"{self.scenario:28}{self.subject:22}{figure}{'' if self.holds else ': FAILED'}"

    @property
    def holds(self) -> bool:
        """Whether onepass ran, and came close enough."""
        return self.rows > 0 and self.distance <= self.limit


def compare(
    kind: type[Engine], model: Model, options: Mapping[str, Any]
) -> Iterator[Finding | str]:
    """Run each scenario with and without drafts, most of which are rejected.

    Two engines' logits agree only if their routing is fixed, which leaves a router little to do. So
    the engine with drafts, whose logits are not compared, routes freely. A stage that onepass
    did not take has no findings, so a line of text names it.
    """
    plain = Setup(
        "stock", model, FEWEST_LAYERS, merge_options(kind.comparing, options), for_comparing=True
    )
    setups = [plain, replace(plain, side="both", both_ways=kind.plugin.choose_stages())]
    if kind.drafting:
        setups.append(
            replace(setups[1], options=merge_options(kind.drafting, options), free_routing=True)
        )
    with start_engines(kind, setups) as workers:
        statuses = [worker.submit(status) for worker in workers[1:]]
        stock, both, *drafting = [worker.submit(_run_scenarios) for worker in workers]
        yield from (left := kind.left_stages(statuses[0]()))
        for scenario, ours in zip(_SCENARIOS, both(), strict=True):
            yield from _stage_findings(model, scenario.name, ours)
        for scenario, ours, theirs in zip(_SCENARIOS, both(), stock(), strict=True):
            yield _logits_finding(scenario.name, ours, theirs)
        # This comes last, so that an engine which fails with drafts hides no other finding.
        for stages, wait in zip(statuses[1:], drafting, strict=True):
            yield from (line for line in kind.left_stages(stages()) if line not in left)
            for scenario, ours in zip(_SCENARIOS, wait(), strict=True):
                yield from _stage_findings(model, f"{scenario.name}, drafts", ours)


def _run_scenarios(engine: Engine) -> list[_Outcome]:
    outcomes = []
    for scenario in _SCENARIOS:
        prompts = random_prompts(scenario.lengths, scenario.seed)
        replies = engine.generate(prompts, _TOKENS, _SHOWN_IDS)
        if scenario.hits_cache and not replies[0].cached:
            raise EngineError("a repeated prompt missed the prefix cache")
        outcomes.append(_Outcome(engine.status()["distances"], replies))
    return outcomes


def _stage_findings(model: Model, scenario: str, outcome: _Outcome) -> Iterator[Finding]:
    router_limit = ROUNDING_ROUTER_LIMIT if model.rounds_logits else ROUTER_LIMIT
    for subject, distance in outcome.distances.items():
        finding = partial(Finding, scenario, subject, distance["rows"])
        if "experts" in subject:
            yield finding(distance["worst"], EXPERTS_LIMIT)
            yield finding(distance["mean"], STAGE_LIMIT, "mean")
        else:
            yield finding(distance["worst"], router_limit if "router" in subject else STAGE_LIMIT)


def _logits_finding(scenario: str, ours: _Outcome, theirs: _Outcome) -> Finding:
    """Compare each request's steps for as long as both engines have chosen the same tokens."""
    pairs = [
        (own.log_probabilities[step], other.log_probabilities[step])
        for own, other in zip(ours.replies, theirs.replies, strict=True)
        for step in range(len(own.tokens))
        if own.tokens[:step] == other.tokens[:step]
    ]
    logits = torch.tensor(pairs, dtype=torch.float32)
    logits -= logits.mean(2, keepdim=True)  # Log-probabilities are logits less a constant.
    worst = row_distances(*logits.unbind(1)).max().item()
    return Finding(scenario, "logits", len(pairs), worst, LOGITS_LIMIT)
