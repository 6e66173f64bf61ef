"""Tiny random models, and the yardstick for a patched one: stock's own distance from float32."""

import copy
from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModel, Glm5NextTextConfig, LlamaConfig, LlamaForCausalLM

import onepass

VOCABULARY = 128
# Added to stock's error. On CUDA, delta_mixer multiplies in bfloat16; stock does so in float32.
MIXER_SLACK = {"cpu": 0.0, "cuda": 0.005}
GLM = {
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "deepseek_sparse_attention", "deepseek_sparse_attention"],
    "indexer_types": ["full", "full", "shared"],
    "mlp_layer_types": ["dense", "sparse", "dense"],
    "intermediate_size": 192,
    "moe_intermediate_size": 64,
    # Every token takes every expert, so that rounding cannot change the routing.
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.0,
    "linear_num_heads": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "v_head_dim": 48,
    "index_topk": 16,
    "index_kpool": 4,
    "index_n_heads": 4,
    "index_head_dim": 32,
    "hc_sinkhorn_iters": 2,
}


def randomize(model):
    """Give every layer unit gain. With the default weights, attention hardly affects the result."""
    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.data.normal_(std=weight.shape[-1] ** -0.5)
        elif "norm" in name:
            weight.data.uniform_(0.5, 1.5)
        elif name.endswith(".bias"):
            weight.data.normal_(std=0.3)
        weight.data.copy_(weight.data.bfloat16())  # The float32 run gets the very same weights.
    return model.eval()


def tiny_llama(**overrides):
    config = {
        "vocab_size": VOCABULARY,
        "pad_token_id": 0,
        "eos_token_id": None,
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
    }
    return randomize(LlamaForCausalLM(LlamaConfig(**config | overrides)))


def tiny_glm(**overrides):
    return randomize(AutoModel.from_config(Glm5NextTextConfig(**GLM | overrides)))


def random_ids(batch, tokens, device="cpu"):
    return torch.randint(1, VOCABULARY, (batch, tokens)).to(device)


def left_padding(ids, pads):
    """Return the 2-D attention mask that hides the first ``pads[b]`` tokens of each row."""
    return (torch.arange(ids.shape[1]) >= torch.tensor(pads)[:, None]).long().to(ids.device)


def narrowed(model, dtype=torch.bfloat16):
    """Return a copy with 16-bit weights. As after ``from_pretrained``, buffers stay in float32."""
    model = copy.deepcopy(model)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    return model


def patched(model, dtype=torch.bfloat16):
    model = narrowed(model, dtype)
    onepass.patch(model)
    return model


def run_steps(model, ids, steps, *, mask=None, cache=None):
    """Feed ``ids`` through a cache, ``steps[i]`` tokens at a time, and join the outputs."""
    outputs, end = [], 0
    for tokens in ids.split(steps, dim=1):
        end += tokens.shape[1]
        seen = None if mask is None else mask[:, :end]
        output = model(tokens, attention_mask=seen, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        outputs.append(output[0])
    return torch.cat(outputs, dim=1)


class OpCalls(TorchDispatchMode):
    """Counts the onepass ops that reach PyTorch's dispatcher."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        if func.namespace == "onepass":
            self.counts[func.overloadpacket.__name__] += 1
        return func(*args, **kwargs or {})


def row_errors(actual, exact):
    return ((actual.float() - exact).norm(dim=-1) / exact.norm(dim=-1)).flatten()


def assert_as_accurate(actual, stock, exact, slack=0.0):
    """Require 1.5 times stock's error at most. The worst token, a noisier figure, gets 3 times."""
    errors, allowed = row_errors(actual, exact), row_errors(stock, exact) + slack
    assert allowed.mean() < 0.1, "stock is too far from float32 to be a yardstick"
    assert errors.mean() <= 1.5 * allowed.mean()
    assert errors.max() <= 3 * allowed.max()


def check_patched(model, run, dtype=torch.bfloat16, slack=0.0):
    """Judge ``run`` on a patched copy of a float32 model, and return the count of each op."""
    exact = run(model)
    stock = run(narrowed(model, dtype))
    fused = patched(model, dtype)
    with OpCalls() as calls:
        actual = run(fused)
    assert_as_accurate(actual, stock, exact, slack)
    return calls.counts
