"""Gated DeltaNet in the real server, against the engine's own kernels under the interpreter."""

from itertools import pairwise

import pytest

from engines.harness import assert_same_collectives, kinds_of_steps, prompt
from engines.lightllm.runs import DELTA_LAYERS, MTP, PREFILL_GRAPHS, TWO_RANKS, dense, small
from onepass.bench.engines.both_ways import row_distances

# Both sides round to float16 several times.
LIMIT = 0.005


def targets_steps(run):
    return [step for step in run.ranks[0] if not step.mode.startswith("DRAFT")]


def assert_each_step_agrees(run):
    for step in targets_steps(run):
        operation = "delta_mixer" if step.mode == "PREFILL" else "delta_step"
        assert step.operations == {operation: DELTA_LAYERS}
        assert step.first_delta[0].any()  # Zeros would agree too.
        tokens = sum(map(len, step.positions.values()))
        assert step.distances["gdn results"]["rows"] == DELTA_LAYERS * tokens
        assert step.distances["gdn pools"]["rows"] >= 2 * DELTA_LAYERS * len(step.positions)
    assert max(run.distances.values()) < LIMIT


@pytest.fixture(scope="module")
def drafting(launcher):
    """The third prompt finds the first one's saved state, and takes a slot that has been used."""
    batches = [[prompt(38, seed=0), prompt(5, seed=1)], [prompt(35, seed=0)]]
    options = MTP | PREFILL_GRAPHS
    return launcher.run(small("qwen3.5"), batches, compare=["gdn"], tokens=7, **options)


def test_prefills_and_verifications_agree_with_the_engines(drafting):
    assert_each_step_agrees(drafting)


def test_those_cover_each_count_of_accepted_drafts_padding_and_a_saved_state(drafting):
    steps = targets_steps(drafting)
    advances = {
        after.positions[request].start - positions.start
        for before, after in pairwise(steps)
        for request, positions in before.positions.items()
        if before.mode == after.mode == "DECODE" and request in after.positions
    }
    assert advances == {1, 2, 3}
    assert {len(step.positions) for step in steps if step.mode == "DECODE"} == {1, 2}
    assert [reply["cached"] for reply in drafting.replies] == [0, 0, 32]


def test_a_prefill_graph_is_broken_only_for_the_operation(drafting):
    prefills = [step for step in targets_steps(drafting) if step.mode == "PREFILL"]
    assert {step.eager_launches < len(step.launches) for step in prefills} == {False, True}
    assert not any(step.delta_in_graph for step in prefills)


def test_plain_decodes_and_mixed_batches_agree_with_the_engines(launcher):
    """The long prompt takes three passes, and its decodes are too long for the graphs."""
    batches = [[prompt(3, seed=1), prompt(70, seed=0)], [prompt(2, seed=2), prompt(1, seed=3)]]
    options = {"enable_prefill_decode_mixed": True, "graph_max_len_in_batch": 64}
    run = launcher.run(
        dense(), batches, compare=["gdn"], chunked_prefill_size=48, tokens=3, **options
    )
    assert_each_step_agrees(run)
    steps = run.ranks[0]
    assert kinds_of_steps(steps) == {("PREFILL", False), ("DECODE", False), ("DECODE", True)}
    assert any(step.mode == "PREFILL" and range(3, 4) in step.positions.values() for step in steps)


def test_two_ranks_keep_the_engines_collectives_and_logits(launcher):
    model = small(
        "qwen3.5", linear_num_key_heads=2, linear_num_value_heads=4, num_key_value_heads=2
    )
    batches = [[prompt(34, seed=0)], [prompt(35, seed=0)]]
    ours, stock = (
        launcher.run(model, batches, stages=stages, tokens=2, **TWO_RANKS)
        for stages in ("gdn", "off")
    )
    assert ours.table["gdn"] == "onepass"
    assert "onepass stages" not in stock.log
    assert ours.replies[1]["cached"] == 32
    assert_same_collectives(ours, stock, 2 * DELTA_LAYERS)
    for step, stock_step in zip(ours.ranks[0], stock.ranks[0], strict=True):
        assert row_distances(step.logits, stock_step.logits).max() < LIMIT
