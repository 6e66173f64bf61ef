"""What :func:`onepass.patch` did to a model."""

import re
from collections import Counter
from collections.abc import Container
from dataclasses import dataclass, field

from torch import nn

from onepass.models.children import stock_type

_LAYER_NUMBER = re.compile(r"\b\d+\b")


@dataclass(frozen=True, kw_only=True)
class PatchReport:
    """The outcome for each module, by its name in ``model.named_modules()``.

    Only plain ``nn.Linear`` layers and embeddings go unnamed, as do the modules that merely
    hold others, and the parts of one that was left alone.

    Attributes:
        replaced: The op that now does each of these modules' work.
        skipped: Why each of these modules was left alone.
    """

    replaced: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        lines = (
            ["Replaced:", *_summarize(self.replaced)] if self.replaced else ["Replaced nothing."]
        )
        if self.skipped:
            lines += ["Left alone:", *_summarize(self.skipped)]
        return "\n".join(lines)


def name_the_rest(model: nn.Module, families: Container[str], report: PatchReport) -> None:
    """Add the modules that do real work and have no entry, nor lie in one that was left alone.

    Args:
        model: What was planned.
        families: The Python modules of the families with an adapter. A class of theirs that only
            joins its children needs no entry.
        report: The entries so far.
    """
    covered = set[nn.Module]()
    for name, module in model.named_modules():
        kind = stock_type(module)
        if op := getattr(type(module), "native_op", None):  # It is ours, and needs no patch.
            report.replaced[name] = op
        if name not in report.replaced and name not in report.skipped and module not in covered:
            is_plain = kind is nn.Linear or issubclass(kind, nn.Embedding)
            has_weights = _holds_weights(module) and not is_plain
            projects = any(isinstance(child, nn.Linear) for child in module.children())
            is_glue = kind.__module__ in families or hasattr(kind, "from_pretrained")
            if has_weights or (projects and not is_glue and kind.forward is not nn.Module.forward):  # type: ignore[attr-defined]
                report.skipped[name] = f"no op is known to compute {kind.__name__}"
        if name in report.skipped:
            covered.update(module.modules())


def _holds_weights(module: nn.Module) -> bool:
    """A buffer counts if a checkpoint stores it, as it does AWQ's codes."""
    stored = module._buffers.keys() - module._non_persistent_buffers_set
    tensors = (*module._parameters.values(), *map(module._buffers.get, stored))
    return any(tensor is not None for tensor in tensors)


def _summarize(outcomes: dict[str, str]) -> list[str]:
    """Give one line to the modules that differ only in their layer."""
    counts = Counter(
        (_LAYER_NUMBER.sub("*", name) or "(model)", outcome) for name, outcome in outcomes.items()
    )
    width = max(len(pattern) for pattern, _ in counts)
    return [
        f"{count:5} x {pattern:{width}}  {outcome}" for (pattern, outcome), count in counts.items()
    ]
