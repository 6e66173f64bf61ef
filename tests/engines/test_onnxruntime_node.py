"""Single nodes through the custom-op library: what onepass runs, and what it passes on."""

import contextlib

import pytest
import torch

import onepass
from support.compare import assert_rows_close, assert_same_bits
from support.onnx_node import CAPACITY, HEADS, KV_HEADS, SIZE, make_node
from support.onnx_sessions import RELEASE, onepass_route, routes

PRESENTS = ("present_key", "present_value")


def decode(dtype=torch.float16, **options):
    return make_node([40, 7], 1, dtype, **options)


def chunk(dtype=torch.float16, **options):
    return make_node([30], 5, dtype, **options)


def prompt(dtype=torch.float16, **options):
    return make_node([20, 13], 20, dtype, **options)


def with_scores(node, stage):
    batch, tokens, _ = node.inputs["query"].shape
    total = node.inputs["total_sequence_length"]
    node.outputs["output_qk"] = torch.empty(batch, HEADS, tokens, total).half()
    return node.add({"qk_output": stage})


def windowed(node, length):
    total = torch.tensor(length).int()
    attributes = {"sliding_window_cache": 1, "local_window_size": 4}
    return node.add(attributes, seqlens_k=total[None] - 1, total_sequence_length=total)


def with_cache_of(node, dtype):
    for name in ("key", "value"):
        node.inputs[f"past_{name}"] = node.inputs[f"past_{name}"].to(dtype)
        node.outputs[f"present_{name}"] = node.inputs[f"past_{name}"]
    return node


TAKEN = {
    "decode": decode,
    "chunk": chunk,
    "padded prompt": prompt,
    "no past": lambda t: prompt(t, past=None),
    "empty past": lambda t: prompt(t, past=0),
    "growing past": lambda t: chunk(t, past=25),
    "packed": lambda t: decode(t).packed().rotary(),
    "packed prompt": lambda t: prompt(t).packed().rotary(),
    "partial rotary": lambda t: chunk(t).rotary(32, rotary_interleaved=1),
    "unused tables": lambda t: chunk(t).rotary(do_rotary=0),
    "positions": lambda t: decode(t).rotary().add(position_ids=torch.tensor([[3], [29]])),
    "lengths in a column": lambda t: decode(t).add(seqlens_k=torch.tensor([[39], [6]]).int()),
    "window": lambda t: chunk(t).add({"local_window_size": 3}),
    "scale and softcap": lambda t: chunk(t).add({"scale": 0.3, "softcap": 2.0}),
    "smooth softmax": lambda t: decode(t).add({"smooth_softmax": 1}),
    "sinks": lambda t: decode(t).add(head_sink=torch.randn(HEADS).to(t)),
    "bias": lambda t: chunk(t).add(attention_bias=torch.randn(1, HEADS, 5, 30).to(t)),
    "not causal": lambda t: chunk(t).add({"causal": 0}),
    "borrowed cache": lambda t: decode(t).borrowing().rotary(),
    "borrowed in a prompt": lambda t: prompt(t).borrowing().rotary(),
    "borrowed, no present": lambda t: chunk(t).borrowing().drop(*PRESENTS),
    "int8": lambda t: decode(t).quantised(torch.int8, "PER_TENSOR"),
    "int8 by channel": lambda t: chunk(t).quantised(torch.int8, "PER_CHANNEL"),
    "padded chunks": lambda t: (
        make_node([30, 9], 5, t).rotary().add(query_seqlens=torch.tensor([2, 5]).int())
    ),
    "padded chunks, one idle": lambda t: make_node([30, 9], 5, t).add(
        query_seqlens=torch.tensor([0, 5]).int()
    ),
}

PASSED_ON = {
    "float32": (lambda: decode(torch.float32).rotary().add({"softcap": 2.0}), "float32"),
    "float32, packed": (lambda: make_node([9], 9, torch.float32, past=None).packed(), "float32"),
    "mixed, narrow": (lambda: with_cache_of(decode(torch.float32), torch.float16), "float32"),
    "mixed, wide": (lambda: with_cache_of(decode(), torch.float32), "float32"),
    "head size": (lambda: chunk(size=320).add({"local_window_size": 3}), "head size"),
    "scores": (lambda: with_scores(chunk(), 1), "qk_output"),
    "weights": (lambda: with_scores(chunk(past=25), 2), "qk_output"),
    "scores alone": (
        lambda: with_scores(make_node([9], 9, past=None), 1).drop(*PRESENTS),
        "qk_output",
    ),
    "int4": (lambda: decode().quantised(torch.uint8, "PER_CHANNEL", bits=4), "not 8 bits"),
    "windowed cache": (
        lambda: windowed(make_node([8], 1, past=8), length=20),
        "sliding_window_cache",
    ),
    "first positions": (
        lambda: make_node([20, 20], 20).rotary().add(position_ids=torch.randint(9, (2, 20))),
        "position_ids",
    ),
}

SINCE = {
    30: ("not causal", "borrowed", "int8", "int4", "windowed cache", "scores alone", "mixed"),
    32: ("padded chunks", "borrowed, no present"),
}


def cases(table):
    def is_too_new(name):
        return any(since > RELEASE and name.startswith(names) for since, names in SINCE.items())

    reason = "this release of ONNX Runtime lacks it"
    return [
        pytest.param(name, marks=pytest.mark.skipif(is_too_new(name), reason=reason))
        for name in table
    ]


def defined_rows(node, outputs):
    """Yield the heads of each request's real tokens, and the filled slots of its caches."""
    lengths = node.inputs["seqlens_k"].flatten() + 1
    counts = node.inputs.get("query_seqlens", lengths)
    for request, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        if count:
            yield outputs["output"][request, :count].unflatten(1, (HEADS, -1))
        yield from (outputs[name][request, :, :length] for name in PRESENTS if name in outputs)


@pytest.mark.parametrize("case", cases(TAKEN))
def test_onepass_agrees_with_the_built_in_kernel(device, dtype, case, capfd):
    node = TAKEN[case](dtype)
    expected = node.widened().run(with_onepass=False)
    actual = node.run(device, with_onepass=True)
    assert routes(capfd) == [onepass_route(device)]
    for ours, theirs in zip(defined_rows(node, actual), defined_rows(node, expected), strict=True):
        if ours.is_floating_point():
            assert_rows_close(ours, theirs, steps=2)
        else:
            assert_same_bits(ours, theirs)
    assert not any(tensor.isnan().any() for tensor in actual.values())


@pytest.mark.parametrize("codes", [None, torch.float8_e4m3fn])
def test_norms_and_fp8_give_the_bits_of_gqa(device, dtype, codes):
    """The CPU provider has neither, so it cannot be the reference."""
    weights = {f"{name}_norm_weight": torch.randn(SIZE).to(dtype) for name in "qk"}
    node = decode(dtype).rotary().add({"qk_norm_epsilon": 0.5}, **weights)
    if codes:
        node.quantised(codes, "PER_CHANNEL")
    actual = node.run(device, with_onepass=True)

    given, _ = node.tensors_on(device)
    q, k, v = (given[name].unflatten(2, (-1, SIZE)) for name in ("query", "key", "value"))
    caches = given["past_key"], given["past_value"]
    options = {name: given[name] for name in weights}
    options |= {f"{n}_scale": given[f"{n}_scale"].view(KV_HEADS, SIZE) for n in "kv" if codes}
    options |= {"cos": given["cos_cache"], "sin": given["sin_cache"], "norm_eps": 0.5}
    out = onepass.gqa(q, k, v, *caches, given["seqlens_k"], length_offset=1, **options)
    for name, expected in zip(actual, (out.flatten(2), *caches), strict=True):
        assert_same_bits(actual[name], expected.cpu(), name)


def normed(**epsilons):
    weight = torch.ones(SIZE).half()
    return decode().add(epsilons, q_norm_weight=weight, k_norm_weight=weight)


def test_the_norms_own_epsilons_override_the_shared_one():
    node = normed(qk_norm_epsilon=0.5)
    expected = node.run(with_onepass=True)
    node.add({"qk_norm_epsilon": 4.0, "q_norm_epsilon": 0.5, "k_norm_epsilon": 0.5})
    for name, tensor in node.run(with_onepass=True).items():
        assert_same_bits(tensor, expected[name], name)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: normed(q_norm_epsilon=0.5), "the norms' epsilons differ"),
        (lambda: normed(k_norm_epsilon=0.5), "the norms' epsilons differ"),
        (lambda: chunk().add({"causal": 0, "local_window_size": 3}), "a window is not causal"),
    ],
)
def test_attributes_that_gqa_lacks_are_passed_on(make, reason, capfd):
    with contextlib.suppress(RuntimeError):  # The CPU provider may lack them too.
        make().run(with_onepass=True)
    assert routes(capfd) == [f"the built-in kernel: {reason}"]


def test_slots_beyond_the_length_keep_the_pasts_contents():
    node = make_node([9], 1)
    present = node.run(with_onepass=True)["present_key"]
    assert_same_bits(present[:, :, 9:], node.inputs["past_key"][:, :, 9:])


@pytest.mark.parametrize("case", cases(PASSED_ON))
def test_the_rest_goes_to_the_built_in_kernel(case, capfd):
    make, reason = PASSED_ON[case]
    node = make()
    expected = node.run(with_onepass=False)
    actual = node.run(with_onepass=True)
    (route,) = routes(capfd)
    assert route.startswith("the built-in kernel: ")
    assert reason in route
    for name, tensor in expected.items():
        assert_same_bits(actual[name], tensor, name)


@pytest.mark.skipif(RELEASE < 30, reason="its own kernel lacks some of these checks")
@pytest.mark.parametrize(
    "make",
    [
        lambda: decode().add(seqlens_k=torch.tensor([-1, 6]).int()),
        lambda: decode().add(seqlens_k=torch.tensor([CAPACITY, 6]).int()),
        lambda: decode().add(seqlens_k=torch.tensor([3, 4, 5]).int()),
        lambda: decode().add({"do_rotary": 1}),
        lambda: make_node([CAPACITY + 1], 1).rotary(),
        lambda: decode().add(attention_bias=torch.zeros(1, 1, 1, 39).half()),
        lambda: decode().add(key=torch.zeros(2, 1, SIZE).half()),
        lambda: decode().add(query=torch.zeros(2, 1, HEADS * SIZE + 1).half()),
        lambda: decode().add(query=torch.zeros(2, HEADS * SIZE).half()),
        lambda: decode().add(total_sequence_length=torch.tensor(-1).int()),
        lambda: decode().drop("value"),
        lambda: decode().drop("past_value"),
        lambda: decode(past=38),
        pytest.param(
            lambda: decode(past=None),
            marks=pytest.mark.skipif(RELEASE < 32, reason="its own kernel lacks this check"),
        ),
        lambda: decode().rotary().add(position_ids=torch.tensor([[3], [CAPACITY]])),
        lambda: decode().rotary().add(position_ids=torch.tensor([[-1], [3]])),
        lambda: make_node([30, 4], 5),
        lambda: make_node([9], 0),
        lambda: decode().add({"causal": 2}),
        lambda: decode().add({"local_window_size": 3.0}),
        lambda: decode().add({"local_window_size": [3]}),
        lambda: decode().add({"scale": 1}),
        lambda: decode().add({"scale": [1.0]}),
        lambda: decode().quantised(torch.int8, "PER_TENSOR").add({"kv_cache_bit_width": 2}),
        lambda: make_node([30, 3], 5).add(query_seqlens=torch.tensor([2, 5]).int()),
        lambda: make_node([30, 9], 5).add(query_seqlens=torch.tensor([2, 6]).int()),
        lambda: make_node([30, 9], 5, past=25).add(query_seqlens=torch.tensor([2, 5]).int()),
        lambda: decode().add(attention_bias=torch.zeros(1, 1, 1, 41).half()),
    ],
)
def test_a_node_that_was_refused_is_still_refused(make, capfd):
    node = make()
    for with_onepass in (False, True):
        with pytest.raises(Exception, match=r"GroupQueryAttention|causal"):
            node.run(with_onepass=with_onepass)
    assert onepass_route("cpu") not in routes(capfd)


@pytest.mark.parametrize(
    ("since", "make"),
    [
        (30, lambda: chunk(torch.float32).add({"causal": 0})),
        (32, lambda: chunk(torch.float32).add(query_seqlens=torch.tensor([2]).int())),
    ],
)
def test_a_built_in_kernel_gets_nothing_that_is_newer_than_itself(since, make):
    node = make()
    if since > RELEASE:
        with pytest.raises(RuntimeError, match=f"ONNX Runtime 1.{RELEASE} has no"):
            node.run(with_onepass=True)
    else:
        expected, actual = (node.run(with_onepass=each)["output"][0, :2] for each in (False, True))
        assert_same_bits(actual, expected)


@pytest.mark.cuda
def test_cuda_takes_a_length_of_zero_for_padding():
    node = decode().add(seqlens_k=torch.tensor([39, -1]).int())
    outputs = node.run("cuda", with_onepass=True)
    assert outputs["output"][0].isfinite().all()
    assert not outputs["output"][1].any()
    assert_same_bits(outputs["present_key"][1], node.inputs["past_key"][1])


@pytest.mark.cuda
def test_on_cuda_a_bad_length_gives_nan_and_fails_the_next_run():
    output = (
        decode().add(seqlens_k=torch.tensor([CAPACITY, 6]).int()).run("cuda", with_onepass=True)
    )["output"]
    assert output[0].isnan().all()
    assert output[1].isfinite().all()
    with pytest.raises(Exception, match=r"an earlier call .*seq_lens"):
        decode().run("cuda", with_onepass=True)
    assert decode().run("cuda", with_onepass=True)["output"].isfinite().all()


@pytest.mark.cuda
@pytest.mark.portable
def test_another_gpu_takes_only_short_decode_steps_by_default(monkeypatch, capfd):
    monkeypatch.delenv("ONEPASS_ORT")
    decode().run("cuda", with_onepass=True)
    assert routes(capfd) == [onepass_route("cuda")]
    with contextlib.suppress(RuntimeError):  # The stand-in's own kernel always fails.
        prompt().run("cuda", with_onepass=True)
    (route,) = routes(capfd)
    assert route.startswith("the built-in kernel: not known to be faster on this GPU")


def test_an_error_gives_both_reasons_if_neither_kernel_runs():
    with pytest.raises(RuntimeError, match=r"head size .* nor can the provider"):
        chunk(torch.bfloat16, size=320).run(with_onepass=True)
