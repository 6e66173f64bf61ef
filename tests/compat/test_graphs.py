"""Each function can be captured in a CUDA graph, and can run while autograd builds its own."""

from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode

from onepass.compat import fla, flash_attn, flash_mla
from onepass.compat.causal_conv1d import causal_conv1d_fn, causal_conv1d_update
from support import cuda_only
from support.compare import assert_same_bits

SIZE = 128

_random = partial(torch.randn, dtype=torch.bfloat16)


def _delta_rule(function, tokens, split, size=SIZE):
    q, k, v = 0.1 * _random(3, 1, tokens, 2, size)
    args = {"q": q, "k": k, "v": v, "g": -torch.rand(v.shape), "beta": torch.rand(1, tokens, 2)}
    args |= {"initial_state": torch.randn(2, 2, size, size)}
    return function, args | {"cu_seqlens": torch.tensor([0, split, tokens])}, "v"


def _serving_convolution(split):
    args = {
        "x": _random(SIZE, 9),
        "weight": _random(SIZE, 3),
        "query_start_loc": torch.tensor([0, split, 9]),
        "cache_indices": torch.tensor([split - 2, 2]),
        "has_initial_state": torch.tensor([True, False]),
        "conv_states": _random(3, SIZE, 2),
    }
    return causal_conv1d_fn, args, "x"


def _wide_update(split):
    args = {"x": _random(2, SIZE), "conv_state": _random(3, SIZE, 5), "weight": _random(SIZE, 4)}
    return causal_conv1d_update, args | {"conv_state_indices": torch.tensor([split - 2, 2])}, "x"


def _ring_update(split):
    args = {"x": _random(2, 72), "conv_state": _random(3, 72, 5), "weight": _random(72, 4)}
    args |= {"cache_seqlens": torch.tensor([split, 9])}
    return causal_conv1d_update, args | {"conv_state_indices": torch.tensor([split - 2, 2])}, "x"


def _convolution_of_runs(split):
    args = {"x": _random(1, 72, 9), "weight": _random(72, 4), "initial_states": _random(1, 72, 3)}
    return causal_conv1d_fn, args | {"seq_idx": torch.arange(9)[None] // split}, "x"


def _sparse_prefill(split):
    args = {
        "q": _random(2, 8, 512),
        "kv": _random(64, 1, 512),
        "indices": torch.randint(64, (2, 1, 9), dtype=torch.int32),
        "topk_length": torch.tensor([split - 1, 9]),
    }
    return partial(flash_mla.flash_mla_sparse_fwd, sm_scale=0.1), args, "q"


def _sparse_decode(split):
    def decode(q, k_cache, **lists):
        schedule, _ = flash_mla.get_mla_metadata()
        return flash_mla.flash_mla_with_kvcache(q, k_cache, None, None, 512, schedule, **lists)

    args = {
        "q": _random(2, 3, 8, 512),
        "k_cache": _random(4, 16, 1, 512),
        "indices": torch.randint(64, (2, 3, 9), dtype=torch.int32),
        "topk_length": torch.tensor([split - 1, 9]),
    }
    return decode, args, "q"


def _attention(size, _split):
    args = {"q": _random(2, 9, 4, size), "k": _random(2, 5, 2, size), "v": _random(2, 5, 2, size)}
    return partial(flash_attn.flash_attn_func, causal=True, return_attn_probs=True), args, "q"


def _packed_attention(starts, split):
    args = {"q": _random(4, 4, SIZE), "k": _random(9, 2, SIZE), "v": _random(9, 2, SIZE)}
    args |= {"cu_seqlens_q": torch.tensor(starts), "cu_seqlens_k": torch.tensor([0, split, 9])}
    limits = {"max_seqlen_q": max(starts[1], starts[2] - starts[1]), "max_seqlen_k": 9}
    return partial(flash_attn.flash_attn_varlen_func, **limits), args, "q"


def _cached_attention(causal, split, size=SIZE):
    args = {"q": _random(2, 3, 4, size), "k": _random(2, 3, 2, size), "v": _random(2, 3, 2, size)}
    args |= {name: _random(3, 16, 2, size) for name in ("k_cache", "v_cache")}
    args |= {name: _random(16, size // 16 * 8) for name in ("rotary_cos", "rotary_sin")}
    args |= {
        "cache_seqlens": torch.tensor([split, 9]),
        "cache_batch_idx": torch.tensor([split // 2, 2]),
        "cache_leftpad": torch.tensor([0, split]),
    }
    options = {"causal": causal, "return_softmax_lse": True}
    return partial(flash_attn.flash_attn_with_kvcache, **options), args, "q"


_EVERY_STATE = {"output_final_state": True, "return_intermediate_states": True, "use_graph": True}

# Each returns a function, its arguments and the name of the input that is shaped like its output.
# The lengths and slots depend on `split`, and the shapes do not.
CALLS = {
    "mixer": partial(_delta_rule, fla.chunk_kda, 70),
    "step": partial(_delta_rule, fla.fused_recurrent_kda, 6),
    "narrow heads": partial(_delta_rule, partial(fla.chunk_kda, **_EVERY_STATE), 70, size=60),
    "runs": _convolution_of_runs,
    "ring": _ring_update,
    "convolution": _serving_convolution,
    "update": _wide_update,
    "sparse prefill": _sparse_prefill,
    "sparse decode": _sparse_decode,
    "attention": partial(_attention, SIZE),
    "padded attention": partial(_attention, 59),
    "padded cache": partial(_cached_attention, True, size=59),
    "ragged attention": partial(_packed_attention, [0, 3, 4]),
    "even attention": partial(_packed_attention, [0, 2, 4]),
    "append while attending": partial(_cached_attention, True),
    "append, then attend": partial(_cached_attention, False),
}
each_call = pytest.mark.parametrize("build", CALLS.values(), ids=CALLS)


def _output(function, args):
    result = function(**args)
    return result[0] if isinstance(result, tuple) else result


@each_call
def test_tensors_with_no_data_suffice(build):
    function, args, like = build(1)
    with FakeTensorMode() as mode:
        out = _output(function, {name: mode.from_tensor(tensor) for name, tensor in args.items()})
    assert out.shape == args[like].shape


@each_call
@pytest.mark.usefixtures("default_device")
def test_only_a_backward_pass_is_refused(build):
    function, args, _ = build(3)
    expected = _output(function, {name: tensor.clone() for name, tensor in args.items()})
    for name in (name for name, tensor in args.items() if tensor.is_floating_point()):
        copies = {other: tensor.clone() for other, tensor in args.items()}
        copies[name] = copies[name].requires_grad_().clone()  # A leaf may not be written.
        out = _output(function, copies)
        assert_same_bits(out.detach(), expected, name)
        with pytest.raises(RuntimeError, match="no backward pass"):
            out.sum().backward()


@cuda_only
@each_call
@pytest.mark.usefixtures("default_device")
def test_a_replay_follows_new_lengths_and_slots(build):
    (function, captured, _), (_, fresh, _) = build(1), build(3)
    _output(function, captured)  # Loads the kernels.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = _output(function, captured)
    for name, tensor in captured.items():
        tensor.copy_(fresh[name])
    graph.replay()
    assert_same_bits(out, _output(function, fresh))
    for name, tensor in captured.items():
        assert_same_bits(tensor, fresh[name], name)
