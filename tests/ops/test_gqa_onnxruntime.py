"""gqa against GroupQueryAttention of ONNX Runtime's CPU provider, which runs in float32.

The sweep leaves out norms, e4m3 and batches of several tokens after a past, and the corners where
ONNX Runtime's providers disagree: padded rows, and positions or an 8-bit cache in a first prompt.
The other tests hold those to float64.
"""

import random

import pytest
import torch

from support.compare import assert_equal, assert_rows_close
from support.gqa import CACHES, NO_ROPE, gqa_call, rotary_tables
from support.gqa_layout import requests_of

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def run_node(inputs, **attributes):
    """Run one node on tensors, of which None are absent, and return its three outputs."""
    helper = onnx.helper
    names = [f"input_{index}" * (tensor is not None) for index, tensor in enumerate(inputs)]
    feeds = {name: tensor.numpy() for name, tensor in zip(names, inputs, strict=True) if name}
    outputs = ["out", "present_k", "present_v"]
    node = helper.make_node(
        "GroupQueryAttention", names, outputs, domain="com.microsoft", **attributes
    )
    typed_inputs = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
        )
        for name, array in feeds.items()
    ]
    untyped_outputs = [helper.make_empty_tensor_value_info(name) for name in outputs]
    graph = helper.make_graph([node], "gqa", typed_inputs, untyped_outputs)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), settings, ["CPUExecutionProvider"]
    )
    return map(torch.from_numpy, session.run(None, feeds))


def onnxruntime_gqa(call, one_projection):
    """Return ONNX Runtime's output and caches. It gets zeros in place of NaN, which it may read."""
    call = call.map(lambda t: t.float().nan_to_num(0) if t.is_floating_point() else t)
    q, (_, kv_heads, _, size) = call["q"], call["k_cache"].shape
    if call["k"] is None:
        qkv = [q.flatten(2), *[q.new_empty(len(q), 0, kv_heads * size)] * 2]
    elif one_projection:
        qkv = [torch.cat([call[name] for name in "qkv"], 2).flatten(2), None, None]
    else:
        qkv = [call[name].flatten(2) for name in "qkv"]

    total, bias = call["seq_lens"].max() + 1, call.get("bias")
    inputs = [
        *qkv,
        *(call.get(f"past_{name}", call[f"{name}_cache"]) for name in "kv"),
        call["seq_lens"],
        total,
        *(call.get(name) for name in ("cos", "sin", "positions")),
        None if bias is None else bias[..., :total],
        *(call.get(name) for name in ("sinks", "k_scale", "v_scale")),
    ]
    attributes = {
        "num_heads": q.shape[2],
        "kv_num_heads": kv_heads,
        "do_rotary": int(call.get("cos") is not None),
        "rotary_interleaved": int(call["interleaved"]),
        "scale": call["scale"] or 0.0,
        "local_window_size": call["window"] or -1,
        "causal": int(call["lookahead"] == 0),
        "softcap": call["softcap"] or 0.0,
        "smooth_softmax": int(call["smooth_softmax"]),
    }
    if call.get("k_scale") is not None:
        kind = "PER_TENSOR" if call["k_scale"].numel() == 1 else "PER_CHANNEL"
        attributes |= {"k_quant_type": kind, "v_quant_type": kind, "kv_cache_bit_width": 8}
    return run_node(inputs, **attributes)


def draw_call(rng, dtype, phase):
    def sometimes(*values):
        return rng.choice(values) if rng.random() < 0.35 else None

    tokens = 1 if phase == "decode" else rng.choice([2, 5, 40, 70])
    lengths = {
        "prompt": [tokens, *(rng.randint(1, tokens) for _ in range(rng.randint(0, 2)))],
        "chunk": [tokens + rng.randint(1, 200)],
        "decode": [rng.randint(2, 300) for _ in range(rng.randint(1, 4))],
    }[phase]
    kv_heads, group = rng.randint(1, 2), rng.choice([1, 2, 3, 4, 7])
    size = rng.choice([24, 40, 64, 80, 96, 128, 256, 512])
    capacity = max(lengths) + rng.choice([0, 13])
    is_causal, has_past = rng.random() < 0.8, phase != "prompt"
    options = {
        "tokens": tokens,
        "heads": (kv_heads * group, kv_heads),
        "head_size": size,
        "capacity": capacity,
        "seq_lens": torch.tensor(lengths).int() - 1,
        "length_offset": 1,
        "reads_only": has_past and rng.random() < 0.15,
        "interleaved": rng.random() < 0.5,
        "scale": sometimes(0.03, 1.5 * size**-0.5),
        "lookahead": 0 if is_causal else None,
        "window": sometimes(1, 3, 20, 130) if is_causal else None,
        "softcap": sometimes(2.0, 30.0),
        "bias_axes": sometimes("BSH", "SH", "BS", "S"),
        "sinks": sometimes(2 * torch.randn(kv_heads * group, dtype=dtype)),
        "smooth_softmax": rng.random() < 0.25,
        **NO_ROPE,
    }
    if size % 16 == 0 and rng.random() < 0.8:
        options |= rotary_tables(capacity, 16 * rng.randint(1, size // 16), dtype)
        if has_past:
            options["positions"] = sometimes(torch.randint(capacity, (len(lengths), tokens)))
    if not options["reads_only"] and rng.random() < 0.3:
        options |= {"capacity": max(lengths), "past_capacity": max(lengths) - tokens}
    if has_past and rng.random() < 0.3:
        # The peer does not round keys before it quantises them, and it may multiply by reciprocals.
        # With quarter turns and powers of two, neither changes a code.
        shape = rng.choice([(1,), (kv_heads, size)])
        options |= {f"{name}_scale": 2.0 ** torch.randint(-5, -3, shape) for name in "kv"}
        options["codes"] = "int8"
        if options["cos"] is not None:
            turns = torch.pi / 2 * torch.randint(4, options["cos"].shape)
            options |= {"cos": turns.cos().round().to(dtype), "sin": turns.sin().round().to(dtype)}

    # pytest shows this if the test fails.
    print(lengths, {name: getattr(arg, "shape", arg) for name, arg in options.items()})
    return gqa_call(dtype, lengths, **options)


@pytest.mark.parametrize("phase", ["prompt", "chunk", "decode"])
@pytest.mark.parametrize("seed", range(60))
def test_sweep(device, phase, seed):
    rng = random.Random(f"{phase} {seed}")
    call = draw_call(rng, rng.choice([torch.float16, torch.bfloat16]), phase)
    out, *caches = onnxruntime_gqa(call, one_projection=rng.random() < 0.5)
    # Unlike Tensor.to, this keeps the gaps that align the rows of an 8-bit cache.
    ours = call.map(lambda t: t.new_empty_strided(t.shape, t.stride(), device=device).copy_(t))
    ours = ours.run().map(torch.Tensor.cpu)

    requests = requests_of(call)
    _, tokens, _ = requests.tokens()
    out = out.view(call["q"].shape)
    assert_rows_close(ours["out"].flatten(0, 1)[tokens], out.flatten(0, 1)[tokens], steps=2)
    batch, slots = requests.seen_slots(with_new=True)
    for name, cache in zip(CACHES, caches, strict=True):
        actual, expected = ours[name][batch, :, slots], cache[batch, :, slots]
        if actual.is_floating_point():
            assert_rows_close(actual, expected, steps=0.5)
        else:
            assert_equal(actual, expected, name)
