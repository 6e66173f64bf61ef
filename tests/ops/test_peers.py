"""Agreement with code that others wrote: PyTorch and transformers.

The peers run in float32 on the CPU, from the same 16-bit inputs, unless their own error counts.
"""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from transformers.models.glm5_next import modeling_glm5_next as glm
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen3_5
from transformers.models.qwen3_next import modeling_qwen3_next as qwen

from support.attention import masked_call, random_mask
from support.compare import assert_rows_close
from support.delta import joined, kda_call
from support.delta_layer import as_step, mixer_call, on_rows, relative_error
from support.ffn import swiglu_call
from support.gqa import NO_ROPE, gqa_call
from support.gqa_paths import on_backends
from support.norm import EPS, mtp_call, norm_call
from support.tensors import ints, poisoned


def ours(call, device):
    """Run a copy of a call on ``device``, and bring it back."""
    return call.clone().map(lambda t: t.to(device)).run().map(torch.Tensor.cpu)


def widened(call):
    """Return a call's tensors in float32, and without the NaN that peers would read."""
    return call.map(
        lambda t: t.float().nan_to_num(0, neginf=-torch.inf) if t.is_floating_point() else t
    )


def norm_module(module_type, weight):
    module = module_type(len(weight), eps=EPS).requires_grad_(False)
    module.weight.copy_(weight)
    return module


@pytest.mark.parametrize(
    ("module_type", "options"),
    [
        (llama.LlamaRMSNorm, {}),
        (qwen.Qwen3NextRMSNorm, {"unit_offset": True}),
        (qwen.Qwen3NextRMSNormGated, {"with_gate": True}),
        (glm.Glm5NextTextRMSNormGated, {"with_gate": True, "gate_activation": "sigmoid"}),
    ],
    ids=["llama", "qwen", "qwen-gated", "glm-gated"],
)
def test_rms_norm_matches_transformers(device, dtype, module_type, options):
    call = norm_call(dtype, (20, 512), **options)
    inputs = [call[name].float() for name in ("x", "gate") if call[name] is not None]
    expected = norm_module(module_type, call["weight"])(*inputs)
    assert_rows_close(ours(call, device)["out"], expected, steps=0.5)


def test_mtp_norm_matches_three_glm_norms(device, dtype):
    call = mtp_call(dtype, (20, 4096))
    enorm, hnorm, final = (
        norm_module(glm.Glm5NextTextRMSNorm, call[f"{name}_weight"])
        for name in ("embedding", "hidden", "final")
    )
    expected = torch.cat(
        (enorm(call["embeddings"].float()), hnorm(final(call["hidden"].float()))), -1
    )
    assert_rows_close(ours(call, device)["out"], expected, steps=0.5)


def test_swiglu_matches_glm(device, dtype):
    call = swiglu_call(dtype, (20, 512), limit=5.0)
    experts = SimpleNamespace(swiglu_limit=5.0)
    expected = glm.Glm5NextTextExperts._apply_gate(experts, call["gate_up"].float())
    assert_rows_close(ours(call, device)["out"], expected, steps=0.5)


def test_swiglu_matches_gpt_oss(device, dtype):
    options = {"limit": 7.0, "alpha": 1.702}
    call = swiglu_call(dtype, (20, 512), separate=True, up_plus_one=True, **options)
    interleaved = torch.stack((call["gate_up"], call["up"]), -1).flatten(1).float()
    expected = gpt_oss.GptOssExperts._apply_gate(SimpleNamespace(**options), interleaved)
    assert_rows_close(ours(call, device)["out"], expected, steps=0.5)


def test_kda_prepare_matches_conv1d_and_glm_l2norm(device, dtype):
    options = {"has_history": torch.tensor([True]), "bias": torch.randn(7 * 128)}
    call = kda_call(dtype, [50], heads=(2, 3), **options)
    inputs = torch.cat((call["conv_states"][call["slots"]], call["x"].T[None]), -1).float()
    y = F.silu(F.conv1d(inputs, call["weight"].float()[:, None], call["bias"], groups=7 * 128))
    heads = y[0].T.unflatten(1, (7, 128))
    expected = torch.cat((glm.l2norm(heads[:, :4]), heads[:, 4:]), 1)
    assert_rows_close(joined(ours(call, device)).view_as(expected), expected, steps=1)


KDA_WEIGHTS = {
    "conv1d.weight": "conv_weight",
    "forget_gate.A_log": "a_log",
    "forget_gate.dt_bias": "dt_bias",
    "o_norm.weight": "norm_weight",
}
KDA_PROJECTIONS = {
    "q_proj": ["q"],
    "k_proj": ["k"],
    "v_proj": ["v"],
    "forget_gate.f_b_proj": ["gate"],
    "b_proj": ["beta"],
    "g_b_proj": ["z"],
}
GDN_WEIGHTS = {
    "conv1d.weight": "conv_weight",
    "A_log": "a_log",
    "dt_bias": "dt_bias",
    "norm.weight": "norm_weight",
}
GDN_PROJECTIONS = {
    "in_proj_qkv": ["q", "k", "v"],
    "in_proj_a": ["gate"],
    "in_proj_b": ["beta"],
    "in_proj_z": ["z"],
}


def transformers_delta_layer(module_type, call):
    """Run a layer whose input projections give a call's tensors, up to its output projection."""
    call, is_gdn = widened(call), call["gate"].dim() == 2
    config = SimpleNamespace(
        hidden_size=1,
        hidden_act="silu",
        rms_norm_eps=EPS,
        layer_types=["linear_attention"],
        linear_conv_kernel_dim=4,
        linear_lower_bound=call["lower_bound"],
        linear_num_key_heads=call["k"].shape[1],
        **dict.fromkeys(("linear_num_heads", "linear_num_value_heads"), call["v"].shape[1]),
        **dict.fromkeys(("linear_head_dim", "linear_key_head_dim", "linear_value_head_dim"), 128),
    )
    layer = module_type(config, layer_idx=0).requires_grad_(False)
    for path, name in (GDN_WEIGHTS if is_gdn else KDA_WEIGHTS).items():
        weight = layer.get_parameter(path)
        weight.copy_(call[name].view_as(weight))
    for path, names in (GDN_PROJECTIONS if is_gdn else KDA_PROJECTIONS).items():
        rows = torch.cat([call[name].flatten(1) for name in names], 1)
        layer.get_submodule(path).forward = lambda _, rows=rows: rows[None]
    layer.o_proj = layer.out_proj = torch.nn.Identity()
    return layer(torch.zeros(1, len(call["v"]), 1)).view_as(call["v"])


@pytest.mark.parametrize(
    ("module_type", "options"),
    [
        (glm.Glm5NextTextLinearAttention, {"gate_activation": "sigmoid"}),
        (kimi.KimiLinearDeltaAttention, {"gate_activation": "sigmoid", "form": "softplus"}),
        (qwen3_5.Qwen3_5GatedDeltaNet, {"heads": (2, 4), "scalar_gate": True, "form": "softplus"}),
    ],
    ids=["glm", "kimi-linear", "qwen3.5"],
)
def test_prefill_and_then_a_step_match_transformers(device, dtype, module_type, options):
    options = {"heads": (2, 2), "slots": ints([0]), "has_history": ints([0]), **options}
    call = mixer_call(dtype, [108], pool=8, conv_bias=None, **options)
    call = call.replace(conv_states=poisoned(1, len(call["conv_weight"]), 10, dtype=dtype))
    expected = transformers_delta_layer(module_type, call)

    call = call.map(lambda tensor: tensor.to(device))
    prompt, drafts = slice(100), slice(100, None)
    on_rows(call, prompt, cu_seqlens=ints([0, 100]).to(device)).run()
    as_step(on_rows(call, drafts), torch.arange(8, device=device)[None]).run()
    for rows in (prompt, drafts):
        # The peer rounds nothing, so our rounded q, k, v and o add to the recurrence's error.
        assert relative_error(call["out"][rows].cpu(), expected[rows], dim=(0, 2)).max() < 0.015


def test_masked_attention_matches_sdpa(device, dtype):
    call = masked_call(
        dtype, random_mask(2, 5, 700, density=0.1), heads=(8, 2), head_sizes=(576, 512)
    )
    q, k, v = (widened(call)[name].transpose(1, 2) for name in "qkv")
    expected = F.scaled_dot_product_attention(
        q, k, v, call["mask"][:, None].float(), enable_gqa=True
    )
    assert_rows_close(ours(call, device)["out"], expected.transpose(1, 2), steps=1)


def sdpa_error_ratio(call):
    """Run a call of whole, unrotated requests, and return its errors over those of PyTorch's."""
    call.run()
    q, k, v = call["q"].transpose(1, 2), call["k_cache"], call["v_cache"]
    (tokens, keys), group = (q.shape[2], k.shape[2]), q.shape[1] // k.shape[1]
    k, v = (each.repeat_interleave(group, 1) for each in (k, v))
    mask = torch.ones(tokens, keys, dtype=torch.bool).tril(keys - tokens)
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), mask)
    peer = F.scaled_dot_product_attention(q, k, v, mask)
    our_rows, peer_rows = (
        (out - exact).norm(dim=-1) / exact.norm(dim=-1)
        for out in (call["out"].transpose(1, 2), peer)
    )
    return max(our_rows.max() / peer_rows.max(), our_rows.mean() / peer_rows.mean())


@pytest.mark.usefixtures("default_device")
@on_backends(
    {"prompt": (100, 100), "chunk": (300, 40), "decode": (1000, 1)},
    {"long-prompt": (2048, 2048), "long-chunk": (20000, 40), "long-decode": (20000, 1)},
)
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("sharpness", [1, 4])
def test_gqa_errs_at_most_twice_as_much_as_sdpa(shape, head_size, sharpness):
    length, tokens = shape
    options = {"tokens": tokens, "heads": (8, 2), "head_size": head_size, **NO_ROPE}
    call = gqa_call(torch.bfloat16, [length] * 2, **options)
    call["q"].mul_(sharpness)
    assert sdpa_error_ratio(call) <= 2
