"""The real vLLM, which finds the plugin by its entry point, from its start-up to its replies."""

import inspect
import re
import traceback
from functools import partial
from itertools import product

import pytest
import torch
from torch.utils._pytree import tree_leaves

from engines import pretend_gpu
from engines.harness import SmallModel, assert_same_collectives, prompt
from engines.vllm.runs import NO_GRAPHS, QWEN, TWO_RANKS, small_glm
from onepass.bench.engines.models import MODELS
from onepass.engines import plugin, stage
from onepass.engines.vllm import glm

pytestmark = pytest.mark.heavy

GLM = small_glm(hidden_size=256, index_topk=64, n_routed_experts=4)
SHORT_CHUNKS = {"max_num_batched_tokens": 96, "max_num_seqs": 2}

HERE = "engines.vllm.test_plugin"


def forbid_copies_of_weights():
    """A copy that a plan made would be stale once the engine has reloaded its weights."""
    plan = plugin.Plugin.plan

    def plan_and_watch(self, runner, chosen):
        weights = {_storage(each) for each in runner.model.state_dict().values()}

        def observe(operator, arguments, _replayed):
            if operator.namespace == "aten":
                tensors = filter(torch.is_tensor, tree_leaves(arguments))
                assert weights.isdisjoint(map(_storage, tensors)), operator

        pretend_gpu.observers.append(observe)
        result = plan(self, runner, chosen)
        pretend_gpu.observers.remove(observe)
        return result

    plugin.Plugin.plan = plan_and_watch


def _storage(tensor):
    return tensor.untyped_storage().data_ptr()


def bypass_traced_hooks():
    """As compiled code does, reach only the hooks that are inside one of the engine's operators."""

    def is_in_operator():
        functions = filter(inspect.isfunction, vars(torch.ops.vllm).values())
        operators = {inspect.unwrap(each).__code__ for each in functions}
        return any(x.f_code in operators for x, _ in traceback.walk_stack(inspect.currentframe()))

    def install(hook):
        serves = hook.serves or pretend_gpu.returning(True)
        stage.install(hook._replace(serves=lambda *a, **k: is_in_operator() and serves(*a, **k)))

    plugin.install = install


def run_tuning_batches():
    """FlashInfer's tuning runs the hooked model on dummy batches, with and without their tables."""
    from vllm.v1.worker import gpu_worker

    def tune(worker):
        run = partial(worker.model_runner._dummy_run, is_profile=True, randomize_inputs=True)
        for tokens, skip_attn in product((4, 66), (True, False)):
            run(tokens, skip_attn=skip_attn)

    gpu_worker.kernel_warmup = tune


def specialize_decodes():
    """Give the small model the engine's own loop, without the kernels that are for real widths."""
    from vllm.models.glm5next.common import model
    from vllm.models.glm5next.nvidia.specialized_decode import policy, runtime

    no_kernels = tuple(dict.fromkeys(policy.DEFAULT, "").items())
    config = runtime.DecodeConfig(2048, 1, (2,), no_kernels)
    model.specialized_decode_config = pretend_gpu.returning(config)


def test_the_default_start_up_takes_every_stage_into_both_kinds_of_graph(launcher):
    """By default the engine warms up with few blocks committed, and then binds its pools anew."""
    setup = [f"{HERE}:forbid_copies_of_weights", f"{HERE}:run_tuning_batches"]
    setup.append("engines.vllm.address_space:install")
    options = SHORT_CHUNKS | {"compilation_config": {"cudagraph_capture_sizes": [2, 8]}}
    run = launcher.run(
        GLM, [[prompt(5, seed=0)]], setup=setup, kv_cache_memory_bytes=None, **options
    )
    assert "Extended KV cache" in run.log
    assert run.table == dict.fromkeys(glm.FAMILY.stages, "onepass")
    prefill, decode, *_ = run.ranks[0]
    assert (prefill.graph, prefill.in_graph, prefill.delta_in_graph) == ("PIECEWISE", True, False)
    assert (decode.graph, decode.delta_in_graph) == ("FULL", True)
    assert decode.last_product.isfinite().all()


def test_a_specialized_decode_keeps_its_batches(launcher):
    batches = [[prompt(65, seed=0)], [prompt(64, seed=1)]]
    options = SHORT_CHUNKS | {"compilation_config": {"cudagraph_capture_sizes": [2]}}
    run = launcher.run(GLM, batches, tokens=2, setup=[f"{HERE}:specialize_decodes"], **options)
    assert "specialized decode captures 2-token steps" in run.log
    assert all("specialized decode" in who for who in run.table.values())
    longer, *others = run.ranks[0]
    assert set(longer.operations) == {"delta_mixer", "hyper_connection", "moe", "sparse_attention"}
    assert [step.operations for step in others] == [{}] * 3


def test_two_ranks_make_the_collectives_of_an_engine_that_asks_for_nothing(launcher):
    """The ranks divide the first prompt's attention by token, since it is longer than the top-k."""
    batches = [[prompt(70, seed=0)], [prompt(5, seed=1)]]
    options = TWO_RANKS | NO_GRAPHS | SHORT_CHUNKS
    options |= {"attention_config": {"sparse_mla_shard_q_min_tokens": 16}}
    ours, stock = (launcher.run(GLM, batches, stages=x, tokens=2, **options) for x in ("all", ""))
    assert all(who.startswith("onepass") for who in ours.table.values())
    assert "onepass stages" not in stock.log
    # Making a default config would log a size of chunk that the engine does not have.
    assert set(re.findall(r"max_num_batched_tokens=(\d+)\.", ours.log)) == {"96"}
    assert_same_collectives(ours, stock, layers=4)
    divided, _, whole, _ = ours.ranks[0]
    assert len(divided.collectives) > len(whole.collectives)
    assert (divided.operations["select_keys"], whole.operations["select_keys"]) == (0, 1)


def test_a_compiled_model_keeps_the_stages_that_it_would_trace(launcher):
    config = MODELS["qwen3-next"].config(3)
    gates = [f"model.layers.{layer}.linear_attn.in_proj_ba" for layer in range(2)]
    config["quantization_config"]["modules_to_not_convert"] += gates
    config |= {key: value for key, value in QWEN.config["text_config"].items() if key in config}
    config["model_type"] = "qwen3_next"
    run = launcher.run(
        SmallModel(QWEN.name, config),
        [[prompt(5, seed=0)]],
        tokens=2,
        setup=[f"{HERE}:bypass_traced_hooks"],
        environment={"VLLM_USE_AOT_COMPILE": "0"},
        compilation_config={"cudagraph_mode": "NONE"},
    )
    assert run.table["linear"].startswith("vLLM: compiled")
    assert [run.table[name] for name in ("gdn", "router", "experts")] == ["onepass"] * 3
    assert run.operations == {"delta_mixer", "delta_step", "route", "moe"}
