"""The yardstick for a patched model: stock's own distance from float32."""

import contextlib
import copy
from collections import Counter
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import onepass
from models.families import VOCABULARY
from onepass.models.packing import Packing

# Added to stock's error. On CUDA, delta_mixer multiplies in bfloat16; stock does so in float32.
MIXER_SLACK = {"cpu": 0.0, "cuda": 0.005}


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


def run_steps(model, ids, steps, *, mask=None, cache=None, start=0):
    """Feed ``ids`` through a cache, ``steps[i]`` tokens at a time, and join the outputs."""
    outputs, end = [], start
    for tokens in ids.split(steps, dim=1):
        end += tokens.shape[1]
        seen = None if mask is None else mask[:, :end]
        output = model(tokens, attention_mask=seen, past_key_values=cache, use_cache=True)
        cache = output.past_key_values
        outputs.append(output[0])
    return torch.cat(outputs, dim=1)


class OpCalls(TorchDispatchMode):
    """Counts the ops that reach PyTorch's dispatcher, and keeps what ``select_keys`` chose.

    ``linear`` counts among the products and not the ops, since the device decides who makes those.
    """

    def __init__(self):
        super().__init__()
        self.counts = Counter()
        self.products = 0
        self.linears = 0
        self.selections = []

    def __torch_dispatch__(self, func, _types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        is_linear = func.namespace == "onepass" and name == "linear"
        self.linears += is_linear
        self.products += is_linear or name in ("mm", "addmm")
        if func.namespace == "onepass" and not is_linear:
            self.counts[name] += 1
        if name == "select_keys":
            first_rows, _, rows = args[7:10]
            requests = torch.bucketize(rows.long(), first_rows, right=True) - 1
            self.selections.append(torch.where(rows < 0, -1, rows - first_rows[requests]))
        return result

    def __enter__(self):
        def unpack(packing, x, batch, original=Packing.unpack):
            """Lists that the op made for packed tokens go back to their places in the batch."""
            if self.selections and self.selections[-1].dim() == 2:
                self.selections[-1] = original(packing, self.selections[-1], batch)
            return original(packing, x, batch)

        self._spy = mock.patch.object(Packing, "unpack", unpack)
        self._spy.start()
        return super().__enter__()

    def __exit__(self, *error):
        self._spy.stop()
        return super().__exit__(*error)


@contextlib.contextmanager
def same_keys(model, selections):
    """Impose the patched model's choices on a stock model's indexer, after comparing them.

    Rounding flips close choices, and the error from one flip would hide that of an op.
    """
    remaining, agreement = list(selections), []

    def impose(module, args, own):
        imposed = remaining.pop(0).to(own.dtype)
        # In 5.17 these fill a short list with hidden keys, and their attention takes no -1.
        is_filled = type(module).__name__ in ("DeepseekV32Indexer", "GlmMoeDsaIndexer") and args
        if is_filled:
            own = own.where(args[3].expand(len(own), -1, -1).gather(2, own.long()), -1)
        for one, other in ((own, imposed), (imposed, own)):
            agreement.append((one[..., None] == other[..., None, :]).any(-1)[one >= 0])
        return imposed.where(imposed >= 0, imposed[..., :1].relu()) if is_filled else imposed

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if selections and type(module).__name__.endswith("Indexer"):
                hooks.enter_context(module.register_forward_hook(impose))
        yield
    assert not remaining
    if selections:
        assert torch.cat(agreement).float().mean() > 0.9, "the indexer chose other keys"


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
    fused = patched(model, dtype)
    with OpCalls() as calls:
        actual = run(fused)
    references = []
    for variant in (narrowed(model, dtype), model):
        with same_keys(variant, calls.selections):
            references.append(run(variant))
    assert_as_accurate(actual, *references, slack)
    return calls.counts


def assert_as_if_alone(model, ids, pads, actual, selections=()):
    """Judge each row's last outputs by one stock pass over that row alone, without its padding.

    ``selections`` are those of the patched model's indexers, over all of ``ids``.
    """
    count = actual.shape[1]
    indexers = (
        sum(type(x).__name__.endswith("Indexer") for x in model.modules()) if selections else 0
    )
    joined = [torch.cat(selections[first::indexers], dim=1) for first in range(indexers)]
    references = []
    for variant in (narrowed(model), model):
        rows = []
        for row, pad in enumerate(pads):
            lists = [each[row, None, pad:] for each in joined]
            with same_keys(variant, lists):
                rows.append(variant(ids[row, None, pad:], use_cache=False)[0][:, -count:])
        references.append(torch.cat(rows))
    assert_as_accurate(actual, *references)
