"""The arithmetic of the benchmark in whole engines, on stand-ins for them."""

import contextlib
import itertools
import json
import math
import multiprocessing
import tempfile
import time
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

from onepass import cli
from onepass.bench import command
from onepass.bench.engines import agreement, chart, profile, tables, timing, worker
from onepass.bench.engines.both_ways import Comparison, row_distances
from onepass.bench.engines.command import print_distances, print_sweep, print_times
from onepass.bench.engines.engine import EngineError, Reply, merge_options
from onepass.bench.engines.models import MODELS
from onepass.bench.engines.probe import Setup
from onepass.bench.engines.routes import rank_gaps
from onepass.bench.engines.sglang import sweep
from onepass.bench.engines.sglang.engine import SGLang
from onepass.bench.engines.sglang.probe import STATUS_KEY
from onepass.bench.engines.vllm.engine import VLLM
from onepass.bench.record import ResumeError
from onepass.engines.stage import Hook

CASES = SGLang.cases_of(MODELS["glm"])


def compared(ours, *, tokens=2, serves=None):
    """Run a stage that doubles its input and adds 1 to slot 1, both ways."""
    pool = torch.ones(3, 4)
    pool[0] = math.nan  # Nobody writes this slot.

    def stock(x):
        pool[1] += 1
        return 2 * x, True

    owner = SimpleNamespace(run=stock)
    comparison = Comparison(torch.tensor(tokens))
    comparison.install(
        Hook(owner, "run", lambda x: (ours(x, pool), True), serves, lambda _: [pool])
    )
    owner.run(torch.ones(3, 4))
    return comparison.take(), pool


def right(x, pool):
    pool[1] += 1
    return 2 * x


def spoiling(row, value):
    return lambda x, pool: right(x, pool).index_fill(0, torch.tensor([row]), value)


def test_both_ways_start_from_the_same_pools():
    distance, pool = compared(right)
    assert distance == {
        "results": {"worst": 0, "mean": 0, "rows": 2},
        "pools": {"worst": 0, "mean": 0, "rows": 1},
    }
    assert pool[1].tolist() == [2] * 4


@pytest.mark.parametrize(
    ("ours", "worst"),
    [
        (spoiling(1, 2.5), 0.25),
        (spoiling(0, math.nan), math.inf),
        (spoiling(2, math.nan), 0),  # That row is padding.
        (lambda x, _pool: 2 * x, 0.5),  # The state is not stored,
        (lambda x, pool: right(x, pool) + 0 * pool[2].mul_(3), 2),  # or another one is damaged.
    ],
)
def test_the_worst_row_is_found(ours, worst):
    assert max(each["worst"] for each in compared(ours)[0].values()) == worst


def test_a_hooks_reference_stands_in_for_a_method_that_declines():
    owner, comparison = SimpleNamespace(run=lambda _x: None), Comparison(torch.tensor(1))
    comparison.install(Hook(owner, "run", lambda x: 3 * x, reference=lambda x: 2 * x))
    owner.run(torch.ones(1, 4))
    assert comparison.take() == {"results": {"worst": 0.5, "mean": 0.5, "rows": 1}}


def test_only_what_the_pools_mean_is_compared():
    pool = torch.ones(1, 2)  # A code, and its scale.
    owner = SimpleNamespace(run=lambda: pool.copy_(torch.tensor([4, 0.5])).prod(1, keepdim=True))
    hook = Hook(
        owner,
        "run",
        lambda: pool.copy_(torch.tensor([2, 1])).prod(1, keepdim=True),
        pools=lambda: [pool],
        meaning=lambda pools: [pools[0].prod(1, keepdim=True)],
    )
    comparison = Comparison(torch.tensor(1))
    comparison.install(hook)
    owner.run()
    assert comparison.take()["pools"] == {"worst": 0, "mean": 0, "rows": 1}


def test_neither_a_warm_up_nor_a_stock_call_counts():
    nothing = {subject: {"worst": 0, "mean": 0, "rows": 0} for subject in ("results", "pools")}
    assert compared(lambda x, _pool: x, tokens=0)[0] == nothing
    assert compared(right, serves=lambda _x: False)[0] == nothing
    assert not agreement.Finding("any", "any", rows=0, distance=0, limit=1).holds


def test_lists_are_compared_as_sets():
    theirs = torch.tensor([[7, 3, 5, 9], [1, 2, -1, -1], [1, 2, -1, -1], [-1] * 4])
    ours = torch.tensor([[3, 5, 8, 9], [2, 1, -1, -1], [1, 2, 3, -2], [-1] * 4])
    assert row_distances(ours, theirs).tolist() == [0.25, 0, 1, 0]


def test_a_repeated_entry_is_a_difference():
    assert row_distances(torch.tensor([[1, 2, 2]]), torch.tensor([[1, 2, -1]])).tolist() == [0.5]


@pytest.mark.parametrize(
    ("ours", "gap"),
    [
        ([4, 1, 0], 0),  # The order is open.
        ([0, 2, 4], 0.001),  # The bias makes this a near-tie.
        ([0, 3, 4], 0.4),
        ([0, 0, 4], 0.5),
        ([0, -1, 4], math.inf),
        ([0, 1, 2], math.inf),  # The shared expert is missing.
    ],
)
def test_other_routes_are_excused_only_by_a_near_tie(ours, gap):
    scores, bias = torch.tensor([[1, 0.5, 0.2, 0.1]]), torch.tensor([0, 0, 0.299, 0])
    gaps = rank_gaps(torch.tensor([ours]), torch.tensor([[0, 1, 4]]), scores, bias)
    assert gaps.item() == pytest.approx(gap, abs=1e-6)


@pytest.mark.parametrize(
    ("kernels", "name"),
    [
        ("route_few_tokens route_many_tokens route_warp_kernel moe_hash_topk_fused", "Routers"),
        ("moe_products moe_sort_routes moe_count_routes moe_combine", "Experts"),
        ("moe_gate_up_by_route moe_down_by_route", "Experts"),
    ],
)
def test_the_chart_tells_routers_from_experts(kernels, name):
    assert list(profile.by_stage([(1, dict.fromkeys(kernels.split(), 1.0))], {})) == [name]


def test_overlapping_kernels_count_once_and_gaps_not_at_all():
    launches = [(0, 4, "nvjet_tst"), (1, 2, "hadamard"), (3, 7, "delta_step"), (9, 10, "nvjet_tst")]
    kernels = profile.charge(profile.Launch(*each) for each in launches)
    assert kernels == {"nvjet_tst": 5, "hadamard": 0, "delta_step": 3}
    steps = [(1, kernels), (1, {"unheard_of": 2, "select_keys_lists": 1})]
    expected = {"Linear attention": 3, "Indexer": 1, "Projections": 5, "Other": 2}
    assert profile.by_stage(steps, {}) == expected


def test_the_charts_bars_share_their_cases_scale():
    case = {
        "stage_us": {"Experts": 500},
        "peers_stage_us": {"SGLang": {"Experts": 500, "Other": 1500}},
    }
    root = ElementTree.fromstring(chart.stage_chart("A <title>", "SGLang", {"b": case}))
    bars = [each for each in root if each.tag.endswith("rect") and each.get("height") == "18"]
    assert [float(bar.get("width")) for bar in bars] == [150, 450, 150]
    assert {"A <title>", "b", "2.00 ms", "0.50 ms"} <= set(root.itertext())


def test_logits_are_compared_until_the_tokens_part():
    ours = agreement._Outcome({}, [Reply([5, 6, 7], 0, 3, [[1, 3], [0, 4], [9, 0]])])
    theirs = agreement._Outcome({}, [Reply([5, 8, 7], 0, 3, [[11, 13], [0, 2], [0, 9]])])
    finding = agreement._logits_finding("any", ours, theirs)
    assert (finding.rows, finding.distance, finding.holds) == (2, 1, False)


@pytest.mark.parametrize(
    ("subject", "worst", "mean", "exit_status"),
    [
        ("mla latents", 0.02, 0.01, 0),
        ("draft mla latents", 0.021, 0.01, 1),
        ("experts results", 0.1, 0.01, 0),
        ("experts results", 0.1, 0.03, 1),
        ("ffn experts", 0.1, 0.01, 0),
        ("ffn results", 0.021, 0.01, 1),
        ("draft router ids", 0.01, 0, 1),
    ],
)
def test_a_comparisons_verdict(monkeypatch, capsys, subject, worst, mean, exit_status):
    distances = {subject: {"worst": worst, "mean": mean, "rows": 5}}
    outcomes = [agreement._Outcome(distances, [Reply([5], 0, 1, [[1, 3]])])] * len(
        agreement._SCENARIOS
    )
    answers = {agreement.status: {"left": {"kda": "too old"}}, agreement._run_scenarios: outcomes}
    workers = [SimpleNamespace(submit=lambda job: lambda: answers[job])] * 3
    monkeypatch.setattr(agreement, "start_engines", lambda *_: contextlib.nullcontext(workers))
    assert print_distances(SGLang, MODELS["glm"], {}) == exit_status
    assert capsys.readouterr().out.count("The kda stage stayed SGLang's: too old\n") == 1


def driving(**methods):
    """SGLang's driver, on a stand-in for the engine that has these methods."""
    driver = object.__new__(SGLang)
    driver._engine = SimpleNamespace(flush_cache=lambda: None, **methods)
    return driver


@pytest.mark.parametrize("tokens_per_step", [1, 2])
def test_a_steps_time_leaves_out_the_prefill(monkeypatch, tokens_per_step):
    clock = SimpleNamespace(now=0.0)

    def generate(sampling_params, **_):
        tokens = sampling_params["max_new_tokens"]
        steps = tokens // tokens_per_step
        clock.now += 1 + 0.003 * steps
        facts = {"spec_verify_ct": steps} if tokens_per_step > 1 else {}
        return [{"output_ids": [0] * tokens, "meta_info": {"cached_tokens": 0, **facts}}]

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    engine = driving(generate=generate)
    assert timing._time(timing.Case("any", 1, 4, runs=2, steps=64), engine) == 3000


def engine_that_makes(clock, batches_of):
    """A stand-in whose forward passes, which depend on the prompts' lengths, take 0.1 s each."""
    batches = []

    def generate(input_ids, **_):
        batches[:] = batches_of([len(prompt) for prompt in input_ids])
        clock.now += 0.1 * len(batches)
        return [{"output_ids": [0], "meta_info": {"cached_tokens": 0}}]

    return driving(
        generate=generate,
        get_server_info=lambda: {"internal_states": [{STATUS_KEY: {"batches": batches}}]},
    )


def test_a_mixed_batchs_time_leaves_out_the_decoding_requests_prefill(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    engine = engine_that_makes(
        clock, lambda lengths: [[256] * 32, *[[7936] + [1] * 32] * (sum(lengths[32:]) // 7936)]
    )
    assert timing._time(CASES["sglang/glm/mixed-b32"], engine) == 200_000


@pytest.mark.parametrize("job", [timing._time, timing._profile])
def test_other_batches_than_a_case_claims_are_refused(job):
    engine = engine_that_makes(SimpleNamespace(now=0.0), lambda each: [each[:32], each[32:]])
    with pytest.raises(EngineError, match=r"of \[64 x 128\], got \[32 x 128\], \[32 x 128\]$"):
        job(CASES["sglang/glm/prefill-64x128"], engine)


def test_the_longest_kernels_are_listed_by_their_short_names():
    kernels = {
        "void onepass::(anonymous namespace)::moe_products<onepass::BFloat16>(Products)": 30,
        "void onepass::(anonymous namespace)::moe_products<onepass::Float8>(Products)": 30,
        "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttn<2> > >(P)": 70,
        "onepass::(anonymous namespace)::sparse_unions(onepass::QueryGroups)": 50,
        "Memcpy DtoD (Device -> Device)": 40,
        **{f"small_{index}": 1 for index in range(20)},
    }
    listed = list(profile.by_kernel([(1, kernels)] * 2).items())
    assert len(listed) == profile.LISTED_KERNELS
    assert listed[:4] == [
        ("FlashAttn", 140),
        ("moe_products", 120),
        ("sparse_unions", 100),
        ("Memcpy DtoD (Device -> Device)", 80),
    ]


def test_routing_is_fixed_only_for_comparing():
    gate = torch.nn.ParameterDict({"e_score_correction_bias": torch.empty(288)})
    MODELS["glm"].draw_weights(gate, for_comparing=False)
    assert not gate["e_score_correction_bias"].any()
    MODELS["glm"].draw_weights(gate, for_comparing=True)
    assert (gate["e_score_correction_bias"] > 1).sum() == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--compare"], "go with --engine"),
        (["--engine", "sglang", "gqa"], "no case matches 'gqa'"),
        (["--engine", "sglang", "tp4", "--model", "qwen3.5"], "no case matches 'tp4'"),
        (["--engine", "sglang", "--no-peers"], "takes no selection"),
        (["--engine", "sglang", "--compare", "mixed"], "do not go with --compare"),
        (["--engine", "sglang", "--engine-options", "[1]"], "expected a JSON object"),
        (["--engine", "sglang", "--compare", "--json", "x"], "do not go with --compare"),
        (["--engine", "sglang", "--resume"], "needs a --json FILE that exists"),
        (["--engine", "sglang", "--report"], "do not go with --engine"),
        (["--engine", "sglang", "--sweep", "--compare"], "do not go with --compare"),
        (["--engine", "sglang", "--sweep", "--model", "qwen3.5"], "runs only --model glm"),
        (["--engine", "vllm", "--sweep"], "runs only --model glm in SGLang"),
        (["--engine", "vllm", "--model", "deepseek-v4"], "expected glm or qwen3.5 in vLLM"),
        (["--engine", "vllm", "tp4"], "there are: vllm/hybrid/prefill-8k, "),
        (["--engine", "sglang", "--sweep", "b3000"], "no point matches 'b3000'"),
        (["--engine", "sglang", "--layers", "3"], "--layers: expected 4 to 45, got 3"),
    ],
)
def test_misuse(arguments, message, capsys):
    assert cli.main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("kernel", "stage"),
    [
        ("onepass::linear_few_tokens<onepass::BFloat16, 1>(onepass::LinearParams)", "Projections"),
        ("onepass::delta_step_heads<onepass::BFloat16, float>", "Linear attention"),
        ("onepass::hyper_few_tokens<onepass::BFloat16>", "Hyper-connections"),
        ("onepass::select_keys_few_tokens<onepass::Float8>", "Indexer"),
        ("onepass::few_tokens::route_few_tokens<onepass::BFloat16>", "Routers"),
        ("onepass::copy_rows(onepass::SparseAppendParams)", "Attention"),
        ("sglang::topk_mode_1::topk_main_kernel<true, 1>", "Indexer"),
        ("main_kernel", "Attention"),
        ("cutlass::device_kernel<flash::FlashAttnFwdCombine>", "Attention"),
        ("flashinfer::norm::RMSNormKernel<8u, __nv_bfloat16>", "Other"),
    ],
)
def test_a_kernels_stage(kernel, stage):
    assert profile.stage_of(kernel, {}) == stage


@pytest.mark.parametrize(
    ("kernel", "stage"),
    [
        ("vllm::moe::topkGating<8, 256>", "Routers"),
        ("vllm::moe::single_group_topk::detail::single_group_topk_warp_kernel<float>", "Routers"),
        ("_flash_kda_fwd_prepare<128>", "Linear attention"),
        ("merge_16x16_to_64x64_inverse_kernel", "Linear attention"),
        ("vllm::concat_and_cache_mla_kernel<__nv_bfloat16>", "Attention"),
        ("vllm::topKPerRowPrefill<512>", "Indexer"),
        ("_fwd_kernel_ep_scatter_2", "Experts"),
        ("deep_gemm::sm90_tf32_hc_prenorm_gemm_impl<24>", "Hyper-connections"),
        ("onepass::moe_products<onepass::Float8>", "Experts"),
    ],
)
def test_a_kernels_stage_in_vllm(kernel, stage):
    assert profile.stage_of(kernel, VLLM.kernels) == stage


def test_an_option_adds_to_its_section():
    ours, users = {"section": {"a": 1, "b": 1}, "sizes": [1]}, {"section": {"b": 2}, "sizes": [2]}
    assert merge_options(ours, users) == {"section": {"a": 1, "b": 2}, "sizes": [2]}
    assert ours["section"] == {"a": 1, "b": 1}


def test_copies_count_as_launches():
    counts = {"nvjet_tst": 3, "linear_few_tokens": 2, "Memcpy DtoD (Device -> Device)": 1}
    assert profile.launches_by_stage([((1, {}), counts)] * 2, {}) == {"Projections": 10, "Other": 2}


def test_glms_floors_count_what_a_step_reads():
    glm = MODELS["glm"]
    one, many = (glm.decode_bytes(glm.config(45), requests, 8192) for requests in (1, 256))
    assert list(one) == list(profile.STAGES[:-1])
    weights = ("Routers", "Hyper-connections", "Experts", "Projections")
    assert sum(one[stage] for stage in weights) == pytest.approx(3.31e9, rel=0.005)
    assert many["Experts"] == pytest.approx(42 * 289 * 3 * 256 * 4096, rel=0.001)
    assert many["Projections"] == one["Projections"]
    assert many["Attention"] == 256 * 11 * 2048 * 1024
    assert many["Indexer"] == 256 * 11 * 2048 * 132


class Broken(VLLM):
    def __init__(self, _setup, _folder):
        multiprocessing.get_context().Process(target=time.sleep, args=[30]).start()
        self.load_kernels()

    def load_kernels(self):
        raise KeyError("sm_90")


def test_a_failed_start_names_its_cause_and_leaves_no_process(monkeypatch, tmp_path):
    fork = multiprocessing.get_context("fork")  # It saves importing torch again.
    monkeypatch.setattr(multiprocessing, "get_context", lambda *_: fork)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    start = time.monotonic()
    with (
        pytest.raises(EngineError, match=r"(?s)in load_kernels.*KeyError: 'sm_90'"),
        worker.start_engines(Broken, [Setup("stock", MODELS["glm"], 4)]) as (only,),
    ):
        only.submit(worker.status)()
    assert time.monotonic() - start < 25
    assert "in load_kernels" in next(tmp_path.glob("onepass-vllm-stock-*/log")).read_text()


def describe_origin(layers, options):
    return {"gpu": "Test GPU", "date": "2000-01-01", "layers": layers, "options": options}


@pytest.fixture
def started(monkeypatch):
    """The setups of all the engines that timing has started, which are stand-ins."""
    started = []

    def start_engines(_kind, setups):
        started.extend(setups)
        return contextlib.nullcontext([stand_in(setup.side) for setup in setups])

    def stand_in(side):
        kernel, count = ("nvjet_tst", 7) if side == "stock" else ("linear_few_tokens", 3)
        answers = {
            timing._time: 1000.0,
            timing._profile: [((1, {kernel: 100.0 * count}), {kernel: count})],
            timing.status: {"peak_bytes": 1, "taken": [], "left": {}},
        }
        return SimpleNamespace(submit=lambda job: lambda: answers.get(getattr(job, "func", job)))

    monkeypatch.setattr(timing, "start_engines", start_engines)
    monkeypatch.setattr("onepass.bench.engines.command.describe_origin", describe_origin)
    monkeypatch.setattr("onepass.bench.engines.record.measure_read_rate", lambda: 4e6)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**40, 2**40))
    return started


def time_all(path, model="glm", kind=SGLang, layers=45, **options):
    cases = list(kind.cases_of(MODELS[model]).values())
    return print_times(kind, MODELS[model], cases, layers, {}, path, **options)


def test_patterns_choose_cases_and_add_them_to_a_record(started, monkeypatch, tmp_path):
    monkeypatch.setattr(SGLang.plugin, "release_problem", lambda: None)
    monkeypatch.setattr(command, "cuda_problem", lambda: None)
    path = tmp_path / "steps.json"
    arguments = ["--engine", "sglang", "--json", str(path)]
    assert cli.main(["bench", "prefill-8k", *arguments]) == 0
    assert cli.main(["bench", "tp4", "prefill-8k", *arguments, "--resume"]) == 0
    cases = json.loads(path.read_text())["cases"]
    layers = {name: case.get("layers") for name, case in cases.items()}
    assert layers == {"sglang/glm/prefill-8k": None, "sglang/glm/prefill-tp4": 12}
    texts = [setup.model.config(setup.layers)["text_config"] for setup in started]
    keys = ("num_hidden_layers", "linear_num_heads", "num_attention_heads", "moe_intermediate_size")
    shapes = [tuple(text[key] for key in keys) for text in texts]
    assert shapes == [(45, 8, 8, 256)] * 2 + [(12, 16, 16, 512)] * 2


def test_a_resumed_run_starts_only_the_missing_cases_engines(started, tmp_path):
    path = tmp_path / "steps.json"
    time_all(path)
    record = json.loads(path.read_text())
    del record["cases"]["sglang/glm/verify-b8-n4"]
    record["cases"]["sglang/glm/decode-b1"]["us"] = 123
    path.write_text(json.dumps(record))
    started.clear()
    assert time_all(path, resume=True) == 0
    cases = json.loads(path.read_text())["cases"]
    assert (len(cases), cases["sglang/glm/decode-b1"]["us"]) == (len(CASES), 123)
    assert [setup.side for setup in started] == ["stock", "onepass"]


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("glm", {"source_hash": "other"}, "its source_hash is other"),
        ("qwen3.5", {}, "its model is glm, not qwen3.5"),
    ],
)
def test_another_runs_record_is_not_resumed(started, tmp_path, model, changes, message):
    path = tmp_path / "steps.json"
    time_all(path)
    path.write_text(text := json.dumps(json.loads(path.read_text()) | changes))
    started.clear()
    with pytest.raises(ResumeError, match=message):
        time_all(path, model, resume=True)
    assert (path.read_text(), started) == (text, [])


@pytest.mark.usefixtures("started")
def test_another_engine_joins_a_record_with_a_run_of_its_own(tmp_path):
    path = tmp_path / tables.STEPS_RECORD
    time_all(path)
    first = json.loads(path.read_text())
    time_all(path, "qwen3.5", VLLM, layers=40, resume=True)
    record = json.loads(path.read_text())
    assert first["cases"].items() < record["cases"].items()
    runs = {name: (run["model"], run["layers"]) for name, run in record["engines"].items()}
    assert runs == {"sglang": ("glm", 45), "vllm": ("qwen3.5", 40)}
    assert record["cases"]["vllm/hybrid/decode-b1"]["peers"] == {"vLLM": 1000}
    with pytest.raises(ResumeError, match=r"its model is qwen3\.5, not glm"):
        time_all(path, "glm", VLLM, layers=40, resume=True)

    page = "\n".join(tables.sections(tmp_path))
    in_vllm = page[page.index("## Prefill in vLLM") :]
    assert "Qwen3.5-35B-A3B, 40 layers" in in_vllm
    assert "| `decode-b1` | vLLM | onepass | vLLM's launches | onepass's launches |" in in_vllm
    assert "A floor" not in in_vllm


def test_the_times_outlast_a_profiler_that_fails(started, monkeypatch, tmp_path):
    def fail():
        raise EngineError("no profile")

    def start_engines(kind, setups, start=timing.start_engines):
        with start(kind, setups) as (stock, ours):
            submit = ours.submit
            ours.submit = lambda x: fail if getattr(x, "func", x) is timing._profile else submit(x)
        return contextlib.nullcontext([stock, ours])

    path = tmp_path / tables.STEPS_RECORD
    with monkeypatch.context() as patch:
        patch.setattr(timing, "start_engines", start_engines)
        with pytest.raises(EngineError):
            time_all(path, kind=VLLM)
    case = json.loads(path.read_text())["cases"]["vllm/hybrid/decode-b1"]
    assert (case["us"], case["launches"]) == (1000, 0)
    assert not list(tables.sections(tmp_path))
    time_all(path, kind=VLLM, resume=True)
    assert json.loads(path.read_text())["cases"]["vllm/hybrid/decode-b1"]["launches"] == 3
    assert len(started) == 4


def test_the_speed_ups_of_all_engines_share_a_scale():
    times = {"sglang/glm/decode-b1": 1, "sglang/glm/mixed-b32": 0.1, "vllm/hybrid/prefill-8k": 4}
    record = {
        "engines": {name: {"model": "glm", "gpu": "H100"} for name in ("sglang", "vllm")},
        "cases": {name: {"us": us, "peers": {"stock": 2}} for name, us in times.items()},
    }
    root = ElementTree.fromstring(chart.speedup_chart(record))
    win, loss = (each for each in root if each.get("height") == "18")
    assert float(win.get("width")) == 4 * float(loss.get("width"))
    assert win.get("fill") != loss.get("fill")
    assert {"SGLang", "vLLM", "2.00", "0.50"} <= set(root.itertext())


@pytest.mark.usefixtures("started")
def test_a_run_records_launches_and_floors(tmp_path, capsys):
    path = tmp_path / tables.STEPS_RECORD
    assert time_all(path) == 0
    assert "7 to 3\n" in capsys.readouterr().out
    cases = json.loads(path.read_text())["cases"]
    with_floors = [name for name, case in cases.items() if "floor_stage_us" in case]
    assert with_floors == ["sglang/glm/decode-b1", "sglang/glm/decode-b32"]
    assert all((c["peers_launches"], c["launches"]) == ({"SGLang": 7}, 3) for c in cases.values())
    assert path.with_name("engines-sglang.svg").read_text().count(">floor<") == 2
    lines = "\n".join(tables.sections(tmp_path)).splitlines()
    assert "| Projections | 700 | 300 | 470 | 7 | 3 |" in lines
    assert "| Other | - | - | - | - | - |" in lines
    assert "| `prefill-8k`: one prompt of 8192 tokens | 1.0 | 1.0 | 1.00 | 2.33 |" in lines
    assert "| Projections | 700 | 300 | 7 | 3 |" in lines
    assert "| `nvjet_tst`: 700 | `linear_few_tokens`: 300 |" in lines


def ticks(batches, **changes):
    """Steps of 3 ms, but for the first few and for one stall."""
    gaps = [1 if step < 5 or step == 20 else 0.003 for step in range(len(batches))]
    return [
        {"seconds": seconds, "requests": batch, "shortest": 1033, "longest": 1040, "in_graph": True}
        | changes
        for seconds, batch in zip(itertools.accumulate(gaps), batches, strict=True)
    ]


@pytest.mark.parametrize(
    ("steps", "result"),
    [
        (ticks([4] * 41), 3000),
        (ticks([2] * 6 + [4] * 35 + [2] * 6), 3000),
        (ticks([3] * 41 + [1] * 41), "batches were [3, 3"),
        (ticks([]), "batches were []"),
        (ticks([4] * 41, shortest=9), "had 9 to 1040 tokens"),
        (ticks([4] * 41, longest=2000), "had 1033 to 2000 tokens"),
        (ticks([4] * 41, in_graph=False), "outside a CUDA graph"),
    ],
    ids=["whole", "ramp", "never whole", "none", "short", "long", "eager"],
)
def test_only_the_steps_that_were_asked_for_are_timed(steps, result):
    found = sweep._median_step(sweep.Point(1024, 4), steps)
    assert result in found if isinstance(result, str) else found == result


@pytest.mark.parametrize("free_gibibytes", [139, 79], ids=["together", "in turn"])
def test_a_sweep_that_is_cut_short_keeps_its_points(free_gibibytes, monkeypatch, tmp_path):
    settled = set()

    def answer(side, job):
        if job is sweep.status:
            return {"taken": ["kda"] * (side == "onepass"), "left": {}}
        if job.func is sweep._prefill:
            return settled.discard(side)
        if side not in settled:  # The first steps after a prefill are not to be recorded.
            settled.add(side)
            return 9000.0
        if (side, job.args[0].id) == ("onepass", "l8k-b2"):
            raise EngineError("out of memory")
        results = {("stock", 1): 4000.0, ("stock", 2): 1000.0, ("stock", 4): "no whole batch"}
        return results.get((side, job.args[0].batch), 2000.0)

    def start_engines(_kind, setups):
        assert len(setups) == 1 + (free_gibibytes == 139)
        return contextlib.nullcontext(
            [
                SimpleNamespace(submit=lambda job, side=setup.side: lambda: answer(side, job))
                for setup in setups
            ]
        )

    monkeypatch.setattr(sweep, "start_engines", start_engines)
    monkeypatch.setattr("onepass.bench.engines.command.describe_origin", describe_origin)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free_gibibytes * 2**30, 0))
    points = [sweep.POINTS[name] for name in ("l1k-b1", "l1k-b2", "l1k-b4", "l8k-b1", "l8k-b2")]
    path = tmp_path / tables.SWEEP_RECORD
    with pytest.raises(EngineError):
        print_sweep(points, 45, {}, path)
    record = json.loads(path.read_text())
    assert (record["stages"], record["failures"]) == (["kda"], {"l1k-b4, stock": "no whole batch"})
    lines = "\n".join(tables.sections(tmp_path)).splitlines()
    assert "| 1 | 4.00 | 2.00 | 2.00 | 4.00 | 2.00 | 2.00 |" in lines
    assert "| 2 | 1.00 | 2.00 | **0.50, a loss** | - | - | - |" in lines
