"""The cases do the work that they name, and their peers do the same work."""

import contextlib
import pickle
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import onepass
from onepass.bench import CASES
from onepass.bench.case import Sampler
from onepass.bench.cases import delta_layer, gqa_layer, linear
from onepass.bench.cases.ffn import dequantized
from onepass.bench.peers import MismatchError, check_peer
from onepass.compat import flash_mla
from onepass.fp8 import empty_quantized
from support.engine_peers import ENGINE_MODULES
from support.select_peers import DEEP_GEMM, FLASHINFER, SMALL_SELECT_CASES

GPU_ONLY_PEERS = {"FLA", "FlashKDA", "cuDNN frontend", "transformers with FLA"}
GPU_ONLY_PEERS |= {"SGLang", "DeepGEMM", "Marlin", delta_layer.VLLM, delta_layer.VLLM_RECURRENCE}
SMALL_DELTA_CASES = [
    replace(CASES["delta-mixer/h64-ragged"], heads=(2, 2), lengths=(70, 3, 19)),
    replace(CASES["delta-mixer/gdn-h64-t8192"], heads=(1, 4), lengths=(9,)),
    *(
        replace(CASES[f"delta-range/{path}"], heads=(1, 1), lengths=(9,))
        for path in ("strong", "float16", "overshoot")
    ),
    replace(CASES["delta-step/h8-b32"], lengths=(1, 1, 1)),
    replace(CASES["delta-step/h8-b1-low-rank"], variant="h8-b3-low-rank", lengths=(1, 1, 1)),
    replace(CASES["delta-verify/h64-b32-n4"], heads=(2, 2), lengths=(4, 4, 4)),
]


def shrink_gqa(case):
    """The same options, on at most three short requests."""

    def shrink(count):
        return count if count <= 4 else 5 + count // 512

    tokens = case.tokens
    return replace(
        case,
        lengths=tuple(map(shrink, case.lengths[:3])),
        tokens=shrink(tokens) if isinstance(tokens, int) else tuple(map(shrink, tokens[:3])),
        capacity=case.capacity and shrink(case.capacity),
        window=case.window and shrink(case.window),
    )


SMALL_GQA_CASES = [shrink_gqa(case) for case in CASES.values() if case.family.startswith("gqa")]
SMALL_FP8_CASES = [
    replace(CASES["gate-up/i2048-t8192"], variant="i256-t5", width=256, tokens=5),
    CASES["fp8-ffn/i256-t1"],
]
NARROW_MODEL = (("hidden_size", 64), ("intermediate_size", 64))
NARROW_MODEL += (("num_attention_heads", 2), ("num_key_value_heads", 2))
SHALLOW_MODEL = (*NARROW_MODEL, ("num_hidden_layers", 2), ("vocab_size", 1024))
NARROW_GLM = (*NARROW_MODEL, ("linear_num_heads", 2), ("moe_intermediate_size", 64))
SMALL_CASES = [
    replace(CASES["kda-prepare/h64-ragged"], heads=2, lengths=(70, 3, 19)),
    *SMALL_DELTA_CASES,
    CASES["delta-step/h8-b1-low-rank"],  # The stride between the rows of one token is arbitrary.
    CASES["mtp-norm/t64"],
    CASES["mtp-project/t1"],
    *(
        replace(CASES[f"linear/{name}-t32"], tokens=3, width=256)
        for name in ("kda-in", "sparse-in", "sparse-q", "per-head")
    ),
    *(replace(CASES[f"linear/{name}-t1"], width=256) for name in ("kda-in", "per-head")),
    CASES["swiglu-quant/i12288-t1"],
    replace(CASES["swiglu-quant/i2048-t8192"], variant="i2048-t5", tokens=5),
    *SMALL_FP8_CASES,
    CASES["fp8-ffn/i1536-t1"],
    replace(CASES["moe/tp4-t32"], tokens=5, experts=9, local=9, hidden=256),
    *(
        replace(CASES[f"moe/{name}"], tokens=5, experts=16, local=12, hidden=256, width=128)
        for name in ("tp8-skewed-t8192", "bf16-t32", "mxfp4-t32")
    ),
    CASES["route/t32"],
    *(
        replace(CASES[f"grouped-ffn/{name}"], tokens=128, local=3, hidden=256, width=128)
        for name in ("low-latency-t1024", "expanded-t8192")
    ),
    *SMALL_GQA_CASES,
    CASES["mask-scan/q1"],
    CASES["mask-scan/q64-g8"],
    CASES["masked-decode/h8-d512"],
    CASES["masked-decode/h16-d576-clustered"],
    replace(CASES["masked-batch/h24-d256-q64"], heads=4, queries=3),
    replace(CASES["masked-batch/h64-d512-q2048"], heads=4, queries=3),
    CASES["masked-sweep/q8-s8"],
    *(
        replace(case, queries=3, listed=128, cache_rows=512)
        for case in CASES.values()
        if case.family in ("sparse-prefill", "sparse-decode")
    ),
    *SMALL_SELECT_CASES,
    replace(CASES["hyper/t64"], tokens=5, width=256),
    replace(CASES["generate/qwen3-8b"], tokens=20, overrides=SHALLOW_MODEL),
    *(
        replace(CASES[name], tokens=20, overrides=NARROW_GLM if "glm" in name else NARROW_MODEL)
        for name in (
            *("model/glm-t8192", "model-decode/glm-l8192", "model-decode/llama-l8192"),
            *("model-eager/glm-l8192", "model-eager/llama-l8192"),
        )
    ),
]


def flash_attention_3(q, k_cache, v_cache, *, k=None, v=None, cache_seqlens, **options):
    """Stand in for its ``flash_attn_with_kvcache``, whose lengths leave out appended tokens."""
    starts = options["cu_seqlens_q"]
    assert options["causal"]
    assert options["max_seqlen_q"] == (None if starts is None else starts.diff().max())
    if k is not None:
        assert options["cu_seqlens_k_new"] is starts
        cache_seqlens = cache_seqlens + (q.shape[1] if starts is None else starts.diff())
    return onepass.gqa(
        *(q, k, v, k_cache.transpose(1, 2), v_cache.transpose(1, 2), cache_seqlens),
        cu_seqlens=starts,
        page_table=options["page_table"],
        cos=options.get("rotary_cos"),
        sin=options.get("rotary_sin"),
        interleaved=options.get("rotary_interleaved", True),
    )


def fp8_gemm_nt(x, weight, out):
    """Stand in for DeepGEMM's, with the scales' layouts that it takes without a conversion."""
    assert x[1].stride() == (1, -(-len(out) // 4) * 4)
    assert weight[1].is_contiguous()
    row_scales = weight[1].repeat_interleave(128, dim=0)
    out.copy_(dequantized(*x) @ dequantized(weight[0], row_scales).T)


def sglang_quantize(x):
    """Stand in for SGLang's quantisation, with its scales in DeepGEMM's layout."""
    groups = x.float().unflatten(1, (-1, 128))
    codes, scales = empty_quantized(x.shape, x.device, scale_layout="tma_aligned")
    scales.copy_(groups.abs().amax(-1) / 448)
    return codes.copy_((groups / scales[..., None]).flatten(1)), scales


def test_every_family_has_a_small_case():
    assert {case.family for case in SMALL_CASES} == {case.family for case in CASES.values()}


def test_cases_can_be_sent_to_the_processes_that_compile_peers():
    assert pickle.loads(pickle.dumps(CASES)) == CASES


@pytest.mark.parametrize(
    ("case", "peer"),
    [
        pytest.param(case, peer, id=f"{case.id}-{peer}")
        for case in SMALL_CASES
        for peer in case.peers()
        if peer not in GPU_ONLY_PEERS
    ],
)
def test_a_peers_formulation_agrees_with_ours(case, peer, monkeypatch):
    monkeypatch.setattr(gqa_layer, "sdpa_kernel", contextlib.nullcontext)  # The CPU has no cuDNN.
    monkeypatch.setitem(sys.modules, "flash_mla", flash_mla)  # Nor FlashMLA, but for its interface.
    interface = SimpleNamespace(flash_attn_with_kvcache=flash_attention_3)
    if isinstance(case, gqa_layer.GqaLayer):  # transformers would take it for the real package.
        monkeypatch.setitem(sys.modules, "flash_attn_interface", interface)
    deep_gemm = SimpleNamespace(fp8_gemm_nt=fp8_gemm_nt, **DEEP_GEMM)
    monkeypatch.setitem(sys.modules, "deep_gemm", deep_gemm)
    monkeypatch.setitem(sys.modules, "flashinfer", SimpleNamespace(**FLASHINFER))
    for name, module in ENGINE_MODULES.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(linear, "_sglang_quantize", sglang_quantize)
    with torch.compiler.set_stance("force_eager"):
        check_peer(case, peer, "cpu")


def test_a_recurrence_alone_is_compared_after_the_norm_that_it_lacks(monkeypatch):
    def flash_kda(inputs):
        layer = replace(inputs.layer, conv_weight=None, norm_weight=None)

        def recurrence(q, k, v, initial):
            final, slots = initial.clone(), inputs.slots[:, 0]
            sequences = (inputs.cu_seqlens, slots, torch.ones_like(slots))
            gates = (inputs.gate, inputs.beta)
            return onepass.delta_mixer(q, k, v, *gates, layer, final.mT, *sequences), final

        return recurrence

    monkeypatch.setattr(delta_layer, "_vllm_flash_kda", flash_kda)
    check_peer(SMALL_DELTA_CASES[0], delta_layer.VLLM_RECURRENCE, "cpu")


def test_the_moe_slice_is_patched_in_every_layer_and_agrees_with_stock(monkeypatch):
    overrides = (*NARROW_GLM, ("hidden_size", 128), ("moe_intermediate_size", 128))
    case = replace(CASES["model/glm-moe-t8192"], tokens=20, overrides=overrides)
    model = case.inputs(Sampler("cpu")).model
    assert len({layer.mlp.experts.down_proj.data_ptr() for layer in model.layers}) == 1
    assert {f"layers.{i}.mlp.experts" for i in range(4)} <= onepass.patch(model).replaced.keys()
    monkeypatch.setattr(type(case), "peers", lambda self: {"stock": self._stock})
    check_peer(case, "stock", "cpu")


def test_the_moe_slice_reads_every_expert_and_multiplies_by_nine():
    dense, moe = CASES["model/glm-t8192"], CASES["model/glm-moe-t8192"]
    expert, router = 3 * 2048 * 4096, 288 * 4096  # A dense layer is as wide as six experts.
    assert moe.bytes_moved - dense.bytes_moved == 4 * 2 * ((289 - 6) * expert + router)
    assert moe.flops - dense.flops == 4 * 2 * 8192 * ((9 - 6) * expert + router)


def test_generate_reads_the_layers_and_the_head_of_qwen3_8b():
    published, embeddings, last_norm = 8_190_735_360, 151936 * 4096, 4096
    assert CASES["generate/qwen3-8b"].bytes_moved == 2 * (published - embeddings - last_norm)


def test_every_run_of_eager_decode_starts_after_the_prompt():
    case = replace(CASES["model-eager/llama-l8192"], tokens=20, overrides=NARROW_MODEL)
    call = case.ours(case.inputs(Sampler("cpu")))
    assert torch.equal(torch.cat(call()), torch.cat(call()))


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("mtp-norm/t64", lambda result: result[5].mul_(1.05), "a row of result 0 is 5"),
        ("mtp-norm/t64", lambda result: result[5, 0].fill_(torch.nan), "is nan"),
        ("mtp-norm/t64", lambda result: result.unsqueeze_(0), r"has shape \[1, 64, 8192\]"),
        ("mask-scan/q1", lambda result: result[0, -1].sub_(1), "not equal"),
    ],
    ids=["one row", "nan", "shape", "one index"],
)
def test_a_peer_that_differs_is_refused(name, spoil, message, monkeypatch):
    case = CASES[name]

    def peer(inputs):
        results = case.ours(inputs)()
        spoil(results[0])
        return lambda: results

    monkeypatch.setattr(type(case), "peers", lambda _: {"peer": peer})
    with pytest.raises(MismatchError, match=message):
        check_peer(case, "peer", "cpu")


@pytest.mark.parametrize(
    ("name", "megabytes", "sets"),
    [
        ("kda-prepare/h64-t8192", 805.8, 2),
        ("delta-mixer/h64-t8192", 815.3, 2),
        ("delta-mixer/gdn-h64-t8192", 480.5, 2),
        ("delta-step/h8-b1", 1.126, 48),
        ("delta-verify/h64-b32-n4", 698.1, 2),
        ("delta-step/h8-b1-low-rank", 1.647, 48),
        ("linear/kda-in-t1", 27.34, 8),
        ("linear/sparse-in-t1", 11.03, 19),
        ("linear/per-head-t32", 2.490, 48),
        ("mtp-norm/t1", 0.07373, 48),
        ("mtp-norm/t8192", 402.7, 2),
        ("mtp-project/t64", 69.75, 3),
        ("swiglu-quant/i2048-t8192", 84.41, 3),
        ("gate-up/i12288-t8192", 239.1, 2),
        ("fp8-ffn/i12288-t1", 151.0, 2),
        ("fp8-ffn/i2048-t64", 25.97, 8),
        ("gqa-decode/b1-l8192", 33.57, 6),
        ("gqa-decode/b64-l4096-fp8", 538.2, 2),
        ("gqa-decode/b64-l4096-gpt-oss", 17.96, 12),
        ("gqa-decode/b16-l512-c32768", 33.88, 6),
        ("gqa-prefill/s8192", 201.3, 2),
        ("gqa-prefill/s8192-alone", 167.8, 2),
        ("mask-scan/q64-g8", 6.816, 30),
        # Only the visible rows count, or two sets of a 100 MB cache would stay in L2.
        ("masked-decode/h8-d512", 4.309, 47),
        ("masked-decode/h16-d576", 2.492, 48),
        ("masked-batch/h24-d256-q64", 101.9, 2),
        ("masked-batch/h64-d512-q2048", 520.1, 2),
        ("sparse-prefill/h8-k2048-fp8", 126.6, 2),
        ("sparse-decode/h8-b1-fp8", 1.369, 48),
        ("sparse-decode/h16-b24-fp8", 26.94, 8),
        ("gqa-decode/h8-b100-l1500", 77.26, 3),
        ("sparse-decode/h8-b32", 67.90, 3),
        ("sparse-decode/h64-b32-v4", 16.24, 13),
        ("top-k/r4096-n12288-k512", 209.7, 2),
        ("select-keys/q4096-n12288", 27.31, 8),
        ("select-keys/b32-l128k", 138.6, 2),
        ("hyper/t1", 1.663, 48),
        ("hyper/t8192", 674.0, 2),
    ],
)
def test_input_sets_cover_the_bytes_that_are_touched(name, megabytes, sets):
    assert CASES[name].bytes_moved == pytest.approx(megabytes * 1e6, rel=1e-3)
    assert CASES[name].set_count == sets


@pytest.mark.parametrize("case", SMALL_FP8_CASES, ids=lambda case: case.id)
def test_an_fp8_case_fills_the_codes_range_and_has_results_of_order_one(case):
    inputs = case.inputs(Sampler("cpu"))
    for codes, scales in inputs:
        blocks = codes.float().view(len(scales), -1, scales.shape[1], 128)
        assert (blocks.abs().amax((1, 3)) >= 224).all()
        assert (scales.frexp().mantissa == 0.5).all()
    (out,) = case.decode(case.ours(inputs)())
    assert 0.3 < out.float().std() < 1


@pytest.mark.parametrize("peer", [None, "torch.compile"])
def test_timed_calls_have_dependent_launch_off(peer, monkeypatch):
    monkeypatch.setattr("onepass.bench.case.Sampler", lambda _: Sampler("cpu"))
    before = onepass.dependent_launch()
    onepass.set_dependent_launch(True)
    try:
        CASES["mtp-norm/t1"].calls(peer)
        assert not onepass.dependent_launch()
    finally:
        onepass.set_dependent_launch(before)


def test_kda_reads_a_slice_of_the_projection():
    x = replace(CASES["kda-prepare/h8-t8192"], lengths=(4,)).inputs(Sampler("cpu")).x
    assert (x.shape, x.stride()) == ((4, 3072), (3336, 1))


def test_a_delta_layer_reads_slices_of_one_projection():
    inputs = CASES["delta-step/h8-b32"].inputs(Sampler("cpu"))
    slices = (inputs.q, inputs.k, inputs.v, inputs.beta)
    assert [part.stride(0) for part in slices] == [3336] * 4
    assert [part.storage_offset() for part in slices] == [0, 1024, 2048, 3072]


@pytest.mark.parametrize("case", SMALL_DELTA_CASES, ids=lambda case: case.id)
def test_a_delta_case_writes_every_row_and_every_slot(case):
    inputs, before = (case.inputs(Sampler("cpu")) for _ in range(2))
    out, states, *histories = case.ours(inputs)()
    assert (out.norm(dim=-1) > 0).all()
    assert (states != before.states).flatten(2).any(-1).all()
    last_values = inputs.v[torch.tensor(case.lengths).cumsum(0) - 1]
    assert torch.equal(histories[2][..., -1], last_values.flatten(1))


@pytest.mark.parametrize(
    ("name", "gigaflops"),
    [("s8192", 549.8), ("s8192-gpt-oss", 17.05), ("s64-after32768", 34.39), ("mixed", 96.53)],
)
def test_a_prompts_operations_are_those_that_its_mask_leaves(name, gigaflops):
    assert CASES[f"gqa-prefill/{name}"].flops == pytest.approx(gigaflops * 1e9, rel=1e-3)


@pytest.mark.parametrize("case", SMALL_GQA_CASES, ids=lambda case: case.id)
def test_a_gqa_case_attends_and_appends_for_every_token(case):
    inputs = case.inputs(Sampler("cpu"))
    out, _, values = case.decode(case.ours(inputs)())
    assert (out.norm(dim=-1) > 0).all()
    values = values.float() * (1 if inputs.cache_scale is None else inputs.cache_scale)
    error = (values - inputs.v).norm(dim=-1) / values.norm(dim=-1)
    assert (error < 0.06).all() if case.fused else (error > 0.5).all()


@pytest.mark.parametrize("option", ["window", "softcap", "sinks"])
def test_a_gqa_option_reaches_the_call(option):
    plain = shrink_gqa(CASES["gqa-prefill/s2048"])
    cases = (plain, replace(plain, **{option: 1}))
    assert not torch.equal(*(case.ours(case.inputs(Sampler("cpu")))()[0] for case in cases))


def test_gqa_pages_are_shuffled_and_each_has_one_owner():
    case = replace(CASES["gqa-decode/b64-l4096-page16"], lengths=(500, 500))
    pages = case.inputs(Sampler("cpu")).page_table.flatten()
    assert sorted(pages.tolist()) == list(range(64))
    assert (pages.diff() == 1).sum() < 8


def test_mask_rows_are_independent_with_2048_finite_columns():
    visible = CASES["mask-scan/q64-g8"].inputs(Sampler("cpu")).isfinite()
    assert visible.shape == (64, 49_152)
    assert (visible.sum(-1) == 2048).all()
    assert visible[:8].any(0).sum() > 6 * 2048


def test_the_clustered_case_sees_the_last_columns_of_a_shared_cache():
    _, k, v, mask = CASES["masked-decode/h16-d576-clustered"].inputs(Sampler("cpu"))
    assert v.data_ptr() == k.data_ptr()
    assert mask.flatten().isfinite().nonzero().flatten().tolist() == list(range(47_104, 49_152))


@pytest.mark.parametrize(("name", "shared"), [("h8-k2048", 85), ("h8-k2048-overlap", 1638)])
def test_prefill_lists_are_sorted_and_share_what_they_should(name, shared):
    lists = replace(CASES[f"sparse-prefill/{name}"], queries=9).inputs(Sampler("cpu")).indices
    assert lists.shape == (9, 2048)
    assert (lists.diff() > 0).all()
    listed = torch.zeros(9, 49_152).scatter_(1, lists.long(), 1)
    assert ((listed[1:] * listed[:-1]).sum(-1) - shared).abs().max() < 40
    assert listed[0] @ listed[8] < 500


def test_spreading_the_pages_leaves_the_result_alone():
    case = replace(CASES["sparse-prefill/h8-k2048-overlap"], queries=3, listed=128, cache_rows=512)
    near, far = (replace(case, spread=spread).inputs(Sampler("cpu")) for spread in (False, True))
    assert far.k.nbytes == 2**32
    assert far.indices.max() > 2**20
    assert torch.equal(case.ours(far._replace(q=near.q))()[0], case.ours(near)()[0])


def test_the_sweep_sees_the_share_of_columns_that_it_names():
    case = CASES["masked-sweep/q32-s8"]
    assert case.cell == ("32 queries", "1/8")
    visible = case.inputs(Sampler("cpu")).mask.isfinite()
    assert visible.float().mean().item() == pytest.approx(1 / 8, rel=0.02)


@pytest.mark.parametrize(
    ("name", "rows", "is_sorted"), [("h8-b32-fp8", 8192, False), ("h8-b32", 12_288, True)]
)
def test_a_request_lists_distinct_rows_of_its_own_cache(name, rows, is_sorted):
    inputs = replace(CASES[f"sparse-decode/{name}"], queries=2).inputs(Sampler("cpu"))
    assert inputs.k.shape[:2].numel() == 2 * rows
    assert (inputs.indices // rows == torch.arange(2)[:, None]).all()
    assert inputs.indices.unique().numel() == 2 * 2048
    rising = (inputs.indices.diff() > 0).float().mean().item()
    assert rising == (1 if is_sorted else pytest.approx(0.5, abs=0.05))


def test_a_list_of_pools_has_sorted_runs_of_four():
    inputs = replace(CASES["sparse-decode/h16-b24-fp8"], queries=2).inputs(Sampler("cpu"))
    assert inputs.k.shape == (2 * 8192 // 64, 64, 1, 528)
    assert (inputs.indices // 8192 == torch.arange(2)[:, None]).all()
    assert (inputs.indices.diff() > 0).all()
    runs = inputs.indices.view(2, 512, 4)
    assert (runs == runs[..., :1] // 4 * 4 + torch.arange(4)).all()


@pytest.mark.parametrize("row_format", ["fp8_656", "fp8_584", "fp8_528"])
def test_an_fp8_cache_holds_the_rows_that_were_drawn(row_format):
    case = replace(CASES["sparse-decode/h8-b1-fp8"], row_format=row_format, listed=1, cache_rows=64)
    inputs, sampler = case.inputs(Sampler("cpu")), Sampler("cpu")
    _, rows = sampler.normal(*inputs.q.shape), sampler.normal(64, inputs.q.shape[-1])
    (out,) = case.ours(inputs)()
    torch.testing.assert_close(out[:, 0], rows[inputs.indices[0], :512], rtol=0.08, atol=1e-3)


def test_replays_do_not_wear_out_the_inputs_that_are_written_back():
    case = CASES["mtp-norm/t1"]
    call = case.ours(case.inputs(Sampler("cpu")))
    first = call()[0].abs()
    for _ in range(200):
        last = call()[0].abs()
    torch.testing.assert_close(last, first, rtol=0.02, atol=0)
