"""Whole transformers models, patched and stock, at full width and with random weights."""

import copy
import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor

import onepass
from onepass.bench.case import Call, Case, Implementation, Sampler, WallTime
from onepass.bench.timing import WALL_RUNS, time_on_the_wall
from onepass.models.step import cache_keyword

STOCK = "transformers"
WITH_FLA = "transformers with FLA"

_LAYERS = 4
_VOCABULARY = 1024
_DECODE_STEPS = 16
_CONFIGS: dict[str, dict[str, Any]] = {
    # The defaults are GLM-5.3 Flash's: three KDA layers and then a sparse one.
    "glm5_next_text": {"mlp_layer_types": ["dense"] * _LAYERS, "index_kpool": 4},
    "llama": {"intermediate_size": 14336, "num_key_value_heads": 8, "head_dim": 128},
    "qwen3": {
        "num_hidden_layers": 36,
        "vocab_size": 151936,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
    },
}
_SAMPLING = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}  # Qwen3's own.
_NEW_TOKENS = (2, 26)  # The first call of the longer kind is long enough to capture its graph.


def import_models(*, with_fla: bool) -> None:
    """Load transformers' models, which take FLA's kernels then, if at all, for the process."""
    if not with_fla:
        sys.modules["fla"] = None  # type: ignore[assignment]
    for model_type in ("glm5_next", "llama", "qwen3"):
        importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")


def _count_weights(module: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


class Inputs(NamedTuple):
    """A stock model and its prompt."""

    model: Any
    ids: Tensor


@dataclass(frozen=True)
class Prefill(Case[Inputs]):
    """One prompt through a model without its head, into a new cache."""

    model_type: str
    tokens: int
    overrides: tuple[tuple[str, int], ...] = ()
    stock_fits: bool = True

    family: ClassVar[str] = "model"
    work: ClassVar[str] = (
        "A prompt of `t` tokens through four layers at full width, with random weights and "
        "`onepass.patch`. `glm` is GLM-5.3 Flash: three KDA layers, a sparse one, and dense "
        "feed-forward layers, which only 3 of the real model's 45 layers have. `glm-moe` has the "
        "other kind in all four, with 288 experts in bfloat16; the layers share one set of them. "
        "`llama` has the widths of Llama "
        f"8B. Unlike the other cases, this is eager wall time, the best of {WALL_RUNS} runs. The "
        "rates and the floor count only the weights and their products. Peak memory includes the "
        "weights. `transformers` is the stock model in a process from which FLA is hidden."
    )
    tolerance: ClassVar[float] = 0.25  # Rounding flips close choices of keys.
    calls_per_run: ClassVar[int] = 1
    auto_class: ClassVar[str] = "AutoModel"

    @property
    def bytes_moved(self) -> int:
        """The layers' weights."""
        return 2 * sum(map(_count_weights, self._build("meta").layers))

    @property
    def flops(self) -> int | None:
        """Two for each weight and token."""
        return self.bytes_moved * self.tokens

    def _build(self, device: torch.device | str) -> Any:
        return self._from_config(device)

    def _from_config(self, device: torch.device | str, **changes: Any) -> Any:
        import transformers

        settings = {"vocab_size": _VOCABULARY, "pad_token_id": 0, "num_hidden_layers": _LAYERS}
        settings |= _CONFIGS[self.model_type] | dict(self.overrides) | changes
        config = transformers.AutoConfig.for_model(self.model_type, **settings)
        with torch.device(device):
            auto_class = getattr(transformers, self.auto_class)
            return auto_class.from_config(config, dtype=torch.bfloat16).eval()

    def inputs(self, sampler: Sampler) -> Inputs:
        """Draw the weights on the device, as transformers initialises them."""
        torch.manual_seed(0)
        ids = (sampler.uniform(1, self.tokens) * (_VOCABULARY - 1)).long() + 1
        return Inputs(self._build(sampler.device), ids)

    def ours(self, inputs: Inputs) -> Call:
        """Patch the model."""
        onepass.patch(inputs.model)
        return self._run(inputs, is_stock=False)

    def peers(self) -> Mapping[str, Implementation[Inputs]]:
        """Return the stock model. Whether it uses FLA is settled by :func:`import_models`."""
        if not self.stock_fits:
            return {}
        if self.model_type != "glm5_next_text":
            return {STOCK: self._stock}
        return {WITH_FLA: self._with_fla, STOCK: self._without_fla}

    def _stock(self, inputs: Inputs) -> Call:
        return self._run(inputs, is_stock=True)

    def _with_fla(self, inputs: Inputs) -> Call:
        importlib.import_module("fla.ops.kda")
        return self._stock(inputs)

    def _without_fla(self, inputs: Inputs) -> Call:
        if importlib.util.find_spec("fla") is not None:
            raise ImportError("transformers uses FLA, since that is installed and not hidden")
        return self._stock(inputs)

    def _run(self, inputs: Inputs, *, is_stock: bool) -> Call:  # noqa: ARG002
        return torch.no_grad()(lambda: [inputs.model(inputs.ids, use_cache=True)[0]])

    def compiled_as(self) -> Self:
        """Keep the heads, for which FLA compiles, and shrink the rest."""
        return replace(self, tokens=256, overrides=(("hidden_size", 256),))

    def wall_time(self, peer: str | None = None) -> WallTime:
        """Time it eagerly, as a user would run it."""
        onepass.set_dependent_launch(False)
        set_up = self.ours if peer is None else self.peers()[peer]
        us, peak_bytes = time_on_the_wall(lambda: set_up(self.inputs(Sampler("cuda"))))
        return WallTime(us / self.calls_per_run, peak_bytes)


@dataclass(frozen=True)
class MoePrefill(Prefill):
    """GLM-5.3 Flash with a mixture of experts in every layer."""

    @property
    def flops(self) -> int:
        """Two for each token and each weight that it is routed through."""
        model = self._build("meta")
        idle_share: float = 1 - model.config.num_experts_per_tok / model.config.num_local_experts
        idle = idle_share * sum(_count_weights(layer.mlp.experts) for layer in model.layers)
        return (self.bytes_moved - 2 * round(idle)) * self.tokens

    def _build(self, device: torch.device | str) -> Any:
        model = self._from_config(device, mlp_layer_types=["sparse"] + ["dense"] * (_LAYERS - 1))
        moe = model.layers[0].mlp
        weights = list(moe.experts.parameters())
        # Rounding flips close choices of experts. Among equal ones, the results can still agree.
        for weight in weights:
            weight.data[1:] = weight.data[0]
        # Four sets would take 58 GB, and one is too large for any of it to stay in L2.
        for layer in model.layers[1:]:
            layer.mlp = copy.deepcopy(moe, {id(kept): kept for kept in (model.config, *weights)})
        model.config.mlp_layer_types = ["sparse"] * _LAYERS
        return model

    def peers(self) -> Mapping[str, Implementation[Inputs]]:
        """Return the stock model with FLA. Without it, the activations alone take 50 GiB."""
        return {WITH_FLA: self._with_fla}


@dataclass(frozen=True)
class Decode(Prefill):
    """One token after a prompt, in a static cache."""

    family: ClassVar[str] = "model-decode"
    work: ClassVar[str] = (
        "The same models' wall time for one token after `l` others, with `onepass.GraphDecoder` on "
        "both sides. Stock GLM-5.3 Flash waits for the device in its indexer, so it cannot be "
        "captured, and runs the same steps eagerly. Peak memory is that of the steps."
    )
    calls_per_run: ClassVar[int] = _DECODE_STEPS

    @property
    def flops(self) -> None:
        """None: one token's products take far less time than reading their weights."""

    def _run(self, inputs: Inputs, *, is_stock: bool) -> Call:
        capture = self.model_type == "llama" or not is_stock
        length = self.tokens + (1 + WALL_RUNS) * _DECODE_STEPS
        decoder = onepass.GraphDecoder(inputs.model, length, capture=capture)
        decoder.prefill(inputs.ids)
        tokens = inputs.ids[:, :_DECODE_STEPS].unbind(1)
        return lambda: [decoder.step(token) for token in tokens]


@dataclass(frozen=True)
class EagerDecode(Decode):
    """One token after a prompt, by a plain call of the model with its default cache."""

    family: ClassVar[str] = "model-eager"
    work: ClassVar[str] = (
        "The work of `model-decode` as a plain call of the model, "
        "with a cache that grows, and no CUDA graph on either side. The host sets the pace. Each "
        f"run copies the prompt's cache and takes {_DECODE_STEPS} steps, so the lengths repeat: "
        "stock attention is much slower the first time that it sees one."
    )

    def _run(self, inputs: Inputs, *, is_stock: bool) -> Call:  # noqa: ARG002
        model, keyword = inputs.model, cache_keyword(inputs.model)
        with torch.no_grad():
            past = model(inputs.ids, use_cache=True).past_key_values
        tokens = inputs.ids[:, :_DECODE_STEPS].split(1, dim=1)

        @torch.no_grad()
        def call() -> list[Tensor]:
            cache = {keyword: copy.deepcopy(past)}
            return [model(token, use_cache=True, **cache)[0] for token in tokens]

        return call


@dataclass(frozen=True)
class Generate(Decode):
    """One token of plain ``generate``, with sampling."""

    family: ClassVar[str] = "generate"
    work: ClassVar[str] = (
        "Wall time for one token of plain `generate`, with Qwen3's settings for sampling. The "
        "model has all of Qwen3-8B's layers and vocabulary, with random weights, and the prompt "
        f"has 512 tokens. A call that makes {_NEW_TOKENS[0]} tokens is subtracted from one that "
        f"makes {_NEW_TOKENS[1]}, which cancels the prompt. The floor counts the layers' weights "
        "and the head's."
    )
    auto_class: ClassVar[str] = "AutoModelForCausalLM"

    @property
    def bytes_moved(self) -> int:
        """The weights of the layers and the head."""
        model = self._build("meta")
        return 2 * sum(map(_count_weights, (model.model.layers, model.lm_head)))

    def _run(self, inputs: Inputs, *, is_stock: bool) -> Call:  # noqa: ARG002
        """Give the logits along one text, since sampling would send two models apart."""

        def repeat_the_prompt(ids: Tensor, scores: Tensor) -> Tensor:
            return scores.scatter(1, ids[:, -self.tokens, None], torch.inf)

        outputs = {"return_dict_in_generate": True, "output_logits": True}
        text = {"logits_processor": [repeat_the_prompt], "max_new_tokens": _NEW_TOKENS[1]}
        return lambda: inputs.model.generate(inputs.ids, **text, **outputs).logits

    def wall_time(self, peer: str | None = None) -> WallTime:
        """Time both calls on one model."""
        onepass.set_dependent_launch(False)

        @functools.cache
        def generate() -> Callable[..., object]:
            model, ids = self.inputs(Sampler("cuda"))
            if peer is None:
                onepass.patch(model)
            mask = torch.ones_like(ids)
            return functools.partial(model.generate, ids, attention_mask=mask, **_SAMPLING)

        def time(tokens: int) -> tuple[float, int]:
            return time_on_the_wall(lambda: functools.partial(generate(), max_new_tokens=tokens))

        few, many = _NEW_TOKENS
        long_us, peak_bytes = time(many)
        return WallTime((long_us - time(few)[0]) / (many - few), peak_bytes)


CASES: Sequence[Case[Any]] = (
    Prefill("glm-t8192", "glm5_next_text", 8192),
    MoePrefill("glm-moe-t8192", "glm5_next_text", 8192),
    Prefill("llama-t8192", "llama", 8192),
    Prefill("glm-t131072", "glm5_next_text", 131072, stock_fits=False),
    Decode("glm-l8192", "glm5_next_text", 8192),
    Decode("llama-l8192", "llama", 8192),
    EagerDecode("glm-l8192", "glm5_next_text", 8192),
    EagerDecode("llama-l8192", "llama", 8192),
    Generate("qwen3-8b", "qwen3", 512),
)
