"""The benchmark, from its command to its record, in the real SGLang."""

import pytest

from engines.sglang.test_glm import GLM

pytestmark = pytest.mark.heavy


def bench(launcher, *arguments, **options):
    """Run the command on four narrow layers, and return its record."""
    arguments = [*arguments, "--layers", "4", "--json", "record.json"]
    job = "engines.sglang.bench_command:bench", GLM.config, arguments, options
    (status, record), log, _ = launcher.submit(job)
    assert status == 0, log
    return record


def test_the_engine_makes_the_batches_that_the_prefills_claim(launcher):
    cases = bench(launcher, "x128", "mixed", "tp4")["cases"]
    # Each profiled step counts as one launch of the engine's.
    steps = {
        name.rpartition("/")[2]: case["peers_launches"]["SGLang"] for name, case in cases.items()
    }
    assert steps == {"prefill-4x128": 1, "mixed-b2": 2, "prefill-tp4": 1}
    # The engine with onepass makes the same steps, each with three KDA layers.
    for case in cases.values():
        assert case["stage_launches"]["Linear attention"] == 3 * case["peers_launches"]["SGLang"]
    assert all({"kda", "sparse", "experts"} <= set(case["stages"]) for case in cases.values())


def test_each_point_has_its_whole_batch_on_a_cached_context(launcher):
    # Four requests take two prefills, as a large batch does.
    options = {"cuda_graph_bs_prefill": [32], "prefill_max_requests": 2}
    result = bench(launcher, "--sweep", "l1k-b4", **options)
    assert "kda" in result["stages"]
    assert (list(result["points"]), result["failures"]) == (["l1k-b4"], {})
    point = result["points"]["l1k-b4"]
    assert (point["context"], point["batch"]) == (1024, 4)
    assert min(point["us"], point["peers"]["SGLang"]) > 0
