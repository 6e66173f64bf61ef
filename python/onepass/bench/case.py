"""What a benchmark case is: inputs, the bytes they move, our call and the peers' calls."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor

import onepass

COVERED_BYTES = 200_000_000  # Four times an H100's L2.
MIN_SETS = 2
MAX_SETS = 48

InputsT = TypeVar("InputsT")

Call = Callable[[], Sequence[Tensor]]
"""The timed work on one input set. It returns its outputs and the state that it updates."""

Implementation = Callable[[InputsT], Call]
"""Does the untimed set-up, such as allocating outputs, and returns the timed work."""


class WallTime(NamedTuple):
    """The figures of a case that is timed eagerly."""

    us: float
    peak_bytes: int


class Sampler:
    """Seeded random tensors, drawn on the device so that large cases are set up quickly."""

    def __init__(self, device: str, seed: int = 0) -> None:
        self.device = torch.device(device)
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """Draw from N(0, 1)."""
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self._generator)

    def uniform(self, *shape: int) -> Tensor:
        """Draw float32 values from U(0, 1)."""
        return torch.rand(shape, device=self.device, generator=self._generator)

    def bytes(self, *shape: int) -> Tensor:
        """Draw uint8 values, each as likely as any other."""
        values = torch.empty(shape, dtype=torch.uint8, device=self.device)
        return values.random_(generator=self._generator)

    def subsets(self, rows: int, size: int, population: int) -> Tensor:
        """Draw ``size`` distinct integers below ``population`` for each row, in no order."""
        keys = self.normal(rows, population, dtype=torch.float32)
        return keys.topk(size, sorted=False).indices

    def integers(self, values: Sequence[int]) -> Tensor:
        """Put fixed lengths or slots on the device."""
        return torch.tensor(values, dtype=torch.int32, device=self.device)


@dataclass(frozen=True)
class Case(ABC, Generic[InputsT]):
    """One operation at one shape. Each operation is a subclass whose fields give the shape."""

    variant: str

    family: ClassVar[str]
    """The first half of the id."""

    work: ClassVar[str]
    """What is timed and what the variants' names mean, in Markdown."""

    absent_peers: ClassVar[Mapping[str, str]] = {}
    """Peers worth knowing of that the benchmark cannot run, and why."""

    tolerance: ClassVar[float] = 0.02
    """How far a row of a peer's results may be from ours, relative to its norm."""

    fp8_products: ClassVar[bool] = False
    """Whether the matrix products have FP8 operands, not 16-bit ones."""

    @property
    def id(self) -> str:
        """The case's name on the command line and in the record."""
        return f"{self.family}/{self.variant}"

    @property
    def cell(self) -> tuple[str, str] | None:
        """The case's row and column, if its family is shown as a grid of times."""
        return None

    @property
    @abstractmethod
    def bytes_moved(self) -> int:
        """The fewest bytes that one call reads and writes."""

    @property
    def flops(self) -> int | None:
        """The fewest operations in one call's matrix products, if they can set its floor."""
        return None

    @abstractmethod
    def inputs(self, sampler: Sampler) -> InputsT:
        """Draw one input set."""

    @abstractmethod
    def ours(self, inputs: InputsT) -> Call:
        """Set up onepass's call."""

    @abstractmethod
    def peers(self) -> Mapping[str, Implementation[InputsT]]:
        """Return other implementations by name. Each imports its package only when set up."""

    def decode(self, results: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the values that results stand for, where equal values have several encodings."""
        return results

    def compared(self, inputs: InputsT, results: Sequence[Tensor]) -> Sequence[Tensor]:  # noqa: ARG002
        """Return what ours and a peer must agree on. For a selection, that takes the inputs."""
        return self.decode(results)

    def compiled_as(self) -> Self:
        """Return the case that many processes run at once to compile this one's peers."""
        return self

    def wall_time(self, peer: str | None = None) -> WallTime | None:  # noqa: ARG002
        """Time ours or a peer's, if the host's share is part of the work. Most cases are graphs."""
        return None

    @property
    def set_count(self) -> int:
        """How many input sets it takes for a call to find its own evicted from L2."""
        return min(max(math.ceil(COVERED_BYTES / self.bytes_moved), MIN_SETS), MAX_SETS)

    def calls(self, peer: str | None = None, *, sets: int | None = None) -> list[Call]:
        """Return one call per input set on the GPU: ours, or a peer's on equal inputs.

        This turns dependent launch off for the process, or each call would overlap the last.
        """
        onepass.set_dependent_launch(False)
        set_up = self.ours if peer is None else self.peers()[peer]
        sampler = Sampler("cuda")
        return [set_up(self.inputs(sampler)) for _ in range(sets or self.set_count)]


class Series(NamedTuple):
    """One operation along one axis. The name is that axis, after the sizes that stay fixed.

    Close neighbours lie on the two sides of a threshold in a plan, for 132 multiprocessors. The
    last size is ten times the benchmark's largest, or the most that the operation takes.
    """

    name: str
    case_at: Callable[[int], Case[Any]]
    sizes: tuple[int, ...]

    @property
    def id(self) -> str:
        """The series' name on the command line."""
        return f"{self.case_at(self.sizes[0]).family}/{self.name}"
