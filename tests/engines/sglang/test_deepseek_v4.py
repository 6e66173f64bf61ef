"""DeepSeek V4 in the real SGLang, which finds the plugin by its entry point, on a pretend GPU.

The engine's kernels fill no cache here, so these tests follow the calls and not the values.
"""

from itertools import product

import pytest

from engines.harness import VOCABULARY, SmallModel, assert_same_collectives, kinds_of_steps, prompt
from engines.sglang.runs import TWO_RANKS
from onepass.bench.engines.models import MODELS
from onepass.bench.engines.sglang.cases import MTP

pytestmark = pytest.mark.heavy

LAYERS = 4
HEADS = 4
NARROW = {
    "hidden_size": 256,
    "index_n_heads": 4,
    "max_position_embeddings": 4096,
    "n_routed_experts": 8,
    "num_attention_heads": HEADS,
    "o_groups": 2,
    "o_lora_rank": 128,
    "q_lora_rank": 128,
    "vocab_size": VOCABULARY,
}

ALL_TAKEN = dict.fromkeys(("hyper", "sparse", "router", "experts", "linear"), "onepass")


def model(**changes):
    return SmallModel("deepseek-v4", MODELS["deepseek-v4"].config(LAYERS) | NARROW | changes)


ONE = [prompt(20, seed=0)]
THREE = [prompt(4, seed=1), prompt(30, seed=2), prompt(70, seed=3)]  # No decode graph holds them.
MIXED = [prompt(40, seed=4), prompt(900, seed=5)]  # The first decodes beside a later chunk.


def assert_every_layer_ran(steps, heads=HEADS):
    for step in steps:
        # The first read and the last write-back stay the engine's.
        expected = {"hyper_connection": 2 * LAYERS - 1, "sparse_attention": LAYERS}
        expected |= {"moe": LAYERS} | step.expected_routers(LAYERS)
        assert step.beside_products == expected, step
        # The operation takes a sink for each head, so the queries came without padding.
        assert [len(sinks) for sinks in step.sinks] == [heads] * LAYERS


def test_both_stages_run_in_graphs_and_outside_them(launcher):
    hit = [prompt(850, seed=5)]
    run = launcher.run(
        model(),
        [ONE, THREE, MIXED, hit],
        chunked_prefill_size=512,
        enable_mixed_chunk=True,
        cuda_graph_backend_prefill="breakable",  # For this model, that is not the default.
        cuda_graph_bs_prefill=[32],
    )
    assert run.table == ALL_TAKEN
    (steps,) = run.ranks
    assert_every_layer_ran(steps)
    kinds = {*product(["EXTEND", "DECODE"], [True, False]), ("MIXED", False)}
    assert kinds_of_steps(steps) == kinds
    assert run.replies[-1]["cached"] > 0


def test_drafts_are_verified(launcher):
    run = launcher.run(model(), [ONE, THREE], **MTP)
    assert run.table == ALL_TAKEN
    (steps,) = run.ranks
    assert_every_layer_ran(steps)
    assert {("TARGET_VERIFY", True), ("TARGET_VERIFY", False)} <= kinds_of_steps(steps)
    assert run.logged("draft stages") == {"router": "onepass", "linear": "onepass"}
    assert steps[2].before["route"] == 3
    assert steps[2].before.keys() == {"route", "linear"}


def test_many_heads_leave_only_attention(launcher):
    run = launcher.run(model(num_attention_heads=32), [ONE])
    reason = "SGLang: no faster with more than 16 heads a rank, got 32"
    assert run.table == ALL_TAKEN | {"sparse": reason}
    assert run.operations == {"hyper_connection", "route", "moe", "linear"}


def test_two_ranks_keep_their_collectives_and_their_own_sinks(launcher):
    ours, stock = (
        launcher.run(model(), [ONE], stages=each, **TWO_RANKS) for each in ("all", "off")
    )
    assert ours.table == ALL_TAKEN
    assert_same_collectives(ours, stock, layers=LAYERS)
    for steps in ours.ranks:
        assert_every_layer_ran(steps, heads=HEADS // 2)
    first, second = (steps[0].sinks[0] for steps in ours.ranks)
    assert len({*first, *second}) == HEADS
