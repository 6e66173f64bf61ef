"""The routers beside the engine's own, and what only expert parallelism or a setting brings out."""

import pytest

from engines.harness import prompt
from engines.sglang import test_deepseek_v4, test_qwen
from engines.sglang.runs import NO_GRAPHS, NO_PREFILL_GRAPHS, TWO_RANKS
from engines.sglang.test_glm import ONE, glm
from onepass.bench.engines.agreement import ROUNDING_ROUTER_LIMIT, ROUTER_LIMIT
from onepass.bench.engines.sglang.cases import MTP

pytestmark = pytest.mark.heavy

EIGHT_ROUTES = {"n_routed_experts": 16, "num_experts_per_tok": 8}


@pytest.mark.parametrize(
    ("model", "options", "routes", "limit"),
    [
        pytest.param(
            glm(**EIGHT_ROUTES), MTP, 9, ROUTER_LIMIT, id="a fused shared expert and drafts"
        ),
        pytest.param(
            glm(n_group=4, topk_group=3, norm_topk_prob=False, **EIGHT_ROUTES),
            {"disable_shared_experts_fusion": True},
            8,
            ROUTER_LIMIT,
            id="groups on two streams",
        ),
        pytest.param(test_deepseek_v4.model(), {}, 6, ROUTER_LIMIT, id="a hash layer"),
        pytest.param(
            test_qwen.QWEN3_5, test_qwen.ATTENTION, 8, ROUNDING_ROUTER_LIMIT, id="a softmax"
        ),
    ],
)
def test_they_choose_what_the_engine_does(launcher, model, options, routes, limit):
    run = launcher.run(
        model, [ONE], stages="off", compare=["router"], **NO_PREFILL_GRAPHS, **options
    )
    (steps,) = run.ranks
    assert {step.in_graph for step in steps} == {False, True}
    assert run.operations == {"route"}
    for ids in steps[0].routes:  # Equal logits would prove nothing.
        assert len(ids[0]) == routes
        assert len({frozenset(each) for each in ids}) > 3
    stages = ["router", "draft router"] if options is MTP else ["router"]
    assert set(run.distances) == {f"{x} {part}" for x in stages for part in ("ids", "weights")}
    for subject, distance in run.distances.items():
        assert distance["rows"] > 0, subject
        assert distance["worst"] <= limit, subject


def test_expert_parallelism_skips_padding_and_tells_how_far_routes_spread(launcher):
    options = test_qwen.ATTENTION | TWO_RANKS | NO_PREFILL_GRAPHS
    run = launcher.run(test_qwen.QWEN3_5, [ONE], ep_size=2, **options)
    assert run.table == test_qwen.TAKEN
    assert len(run.ranks) == 2
    for steps in run.ranks:
        test_qwen.assert_every_layer_ran(steps)
        decode = steps[-1]  # Its graph has a row of padding.
        assert decode.routes == [[[*range(8)], [-1] * 8]] * 3
        assert decode.expert_maps == [[*range(8), *[-1] * 8]] * 3


def test_a_float32_gate_leaves_long_prompts(launcher):
    batches = [ONE, [prompt(513, seed=1)]]
    run = launcher.run(glm(router_fp32=True), batches, stages="router", **NO_GRAPHS)
    prefills = [step for step in run.ranks[0] if step.mode == "EXTEND"]
    assert [step.operations for step in prefills] == [{"route": 3}, {}]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"enable_return_routed_experts": True}, "--enable-return-routed-experts"),
        ({"environment": {"SGLANG_SIMULATE_UNIFORM_EXPERTS": "1"}}, "simulated routing"),
    ],
)
def test_other_duties_of_the_top_k_leave_only_the_routers(launcher, options, reason):
    run = launcher.run(test_qwen.QWEN3_5, [ONE], **test_qwen.NO_GRAPHS, **options)
    assert run.table == test_qwen.TAKEN | {"router": f"SGLang: untried with {reason}"}
    assert run.operations == {"delta_mixer", "delta_step", "moe", "linear"}
