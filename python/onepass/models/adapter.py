"""The contract between :func:`onepass.patch` and a model family."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from onepass.models.children import Kind, child_at, has_hooks, is_of_kind, is_plain, with_children
from onepass.models.fused.projections import align, export_apart, merge, project, separate
from onepass.models.padding import Padding
from onepass.models.step import STEP_KEY
from onepass.models.wrappers import is_by_head


class FusedModule(nn.Module):
    """The base of a class that takes the place of a stock class, which is its last base.

    Patching changes only an instance's ``__class__``. Its parameters, hooks and state dict stay as
    they are, it still copies and pickles, and other instances are unaffected.

    Attributes:
        op: What the report names.
        parts: The children and parameters that ``forward`` knows of, those of absorbed children
            included. Any other means that transformers now computes something else.
        absorbed: Children whose work the op does, and what each must be. They are never called.
        sharded: Those of them that a ``tp_plan`` may divide by head.
        merged: Linear children with one input, whose products :meth:`project` makes in one call.
    """

    op: ClassVar[str]
    parts: ClassVar[str]
    absorbed: ClassVar[Mapping[str, Kind]] = {}
    sharded: ClassVar[tuple[str, ...]] = ()
    merged: ClassVar[tuple[str, ...]] = ()

    if TYPE_CHECKING:  # The other attributes are the stock class's.

        def __getattr__(self, name: str) -> Any: ...

    @classmethod
    def op_of(cls, _module: Any, /) -> str:
        """Return what the report names for this module, which may depend on its weights."""
        return cls.op

    @classmethod
    def obstacle(cls, module: Any) -> str | None:
        """Return why the ops cannot take this module's sizes, or None if they can."""
        raise NotImplementedError

    @classmethod
    def difference(cls, module: Any) -> str | None:
        """Return why the op would not compute what this module now does, or None if it would.

        This is asked when patching and again for each call, which then runs the stock code.
        """
        return cls.changed_child(module)

    @classmethod
    def changed_child(cls, module: nn.Module) -> str | None:
        """Return why an absorbed child's weights cannot stand in for a call of it."""
        family = stock_class(cls).__module__
        for name, kind in cls.absorbed.items():
            if (child := child_at(module, name)) is None:
                continue
            if not is_plain(child, kind, family) and not (
                name in cls.sharded and is_of_kind(child, kind, family) and is_by_head(child)
            ):
                expected = kind if isinstance(kind, str) else kind[0].__name__
                return f"its {name} ({type(child).__name__}) is not a plain {expected}"
            if has_hooks(child):
                return f"its {name} has a hook"
        return None

    @classmethod
    def results(cls, output: Any) -> Sequence[Tensor]:
        """Return the parts of a call's output that the model goes on with."""
        return output[:1] if isinstance(output, tuple) else (output,)

    @classmethod
    def compared(cls, output: Any) -> Sequence[Tensor]:
        """Return those in a form that the self-check can compare, with a row for each token."""
        return cls.results(output)

    @classmethod
    def sample_results(cls, tokens: int, /) -> tuple[Tensor, Tensor]:
        """Return the op's result and stock's, for a class that no miniature of a model has."""
        raise NotImplementedError

    def require_inference(self) -> None:
        """Raise in training, whose dropout and checkpointing the ops know nothing of."""
        if self.training:
            raise RuntimeError(
                f"{self.op}: a patched model cannot train; call model.eval() or onepass.unpatch"
            )

    def arrange_weights(self) -> None:
        """Lay the weights out for the op, with the same values. ``patch`` calls it."""
        merge(self.projections())
        for owner in with_children(self, self.absorbed):
            align(owner)

    def restore_weights(self) -> None:
        """Undo :meth:`arrange_weights`."""
        separate(self.projections())

    def projections(self) -> list[nn.Module]:
        """Return those of the ``merged`` children that this instance has."""
        return with_children(self, self.merged)[1:]

    def project(self, x: Tensor) -> Sequence[Tensor]:
        """Return each of :meth:`projections` of ``x``."""
        self.require_inference()
        return project(self.projections(), x)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        state = super().state_dict(*args, **kwargs)
        export_apart(state, [kwargs.get("prefix", "") + name for name in self.merged])
        return state


class FusedAttention(FusedModule):
    """Attention that can take its step's :class:`Padding` in place of transformers' mask.

    The backbone builds one mask for many layers, so it decides for all of them: they run fused if
    it hands them a step, and otherwise run the stock code.

    Attributes:
        needs_padding: It has no other way: it cannot read a mask.
    """

    needs_padding: ClassVar[bool] = False

    @classmethod
    def difference(cls, module: Any) -> str | None:
        # The others describe packed sequences and unusual padding by something other than a mask.
        if (implementation := module.config._attn_implementation) not in ("sdpa", "eager"):
            return f"its attn_implementation is {implementation!r}, not 'sdpa' or 'eager'"
        return cls.changed_child(module) if module.is_causal else "its is_causal is False"

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if STEP_KEY not in kwargs:
            return super().forward(*args, **kwargs)
        if change := self.changed_child(self):
            raise RuntimeError(f"{self.op}: the module changed during a forward pass: {change}")
        self.refuse_attention_weights(kwargs)
        return self.run(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Do with the ops what the stock ``forward`` does."""
        raise NotImplementedError

    def serves(self, cache: Any) -> bool:
        """Return whether it can do without the mask when it has this cache."""
        raise NotImplementedError

    def admit(
        self, inputs: Tensor, cache: Any, padding: Padding | None, kwargs: dict[str, Any]
    ) -> None:
        """Check the backbone's arguments and fill in defaults, before a step changes the cache.

        Only the first attention layer is asked.
        """

    def give_way(self, cache: Any, reason: str) -> None:  # noqa: ARG002
        """Say that the next pass will run the stock code, or raise if that cannot use the cache."""
        if not torch.compiler.is_compiling():
            warnings.warn(f"{self.op}: running transformers' attention: {reason}", stacklevel=1)

    def refuse_attention_weights(self, kwargs: Mapping[str, Any]) -> None:
        """Raise if the caller asked for the attention weights, which a fused op never stores."""
        if kwargs.get("output_attentions", self.config.output_attentions):
            raise ValueError(f"{self.op}: a patched model cannot return output_attentions")


@dataclass(frozen=True)
class Adapter:
    """How to patch one family.

    Attributes:
        backbone: The class whose ``forward`` runs the layers and hands them its keyword arguments.
        fused: The classes that take the place of stock ones.
        unfused: Classes that do real work and have no op, with what the report says of them.
        mask_type: The type of the backbone's only mask. With None it takes a dictionary, which has
            a mask for each of ``config.layer_types``.
        mask_maker: A class that has the backbone as its ``language_model``, and makes its masks.
    """

    backbone: Any
    fused: Sequence[type[FusedModule]]
    unfused: Mapping[type[nn.Module], str] = field(default_factory=dict)
    mask_type: str | None = None
    mask_maker: type[nn.Module] | None = None


def stock_class(fused: type[FusedModule]) -> type[nn.Module]:
    """Return the class whose place ``fused`` takes."""
    base: type[nn.Module] = fused.__bases__[-1]
    # FSDP and `parametrize` give a module a subclass of the class that it has.
    return stock_class(base) if issubclass(base, FusedModule) else base
