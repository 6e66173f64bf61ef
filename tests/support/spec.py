"""The form in which a module of ``tests/specs`` describes its operation to the shared tests."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from support.call import Call
from support.draw import Case, Draw

Builder = Callable[[], Call]
"""Makes a call with random values, on torch's default device."""


class Domain(NamedTuple):
    """The valid values of an index tensor."""

    least: int
    most: int
    may_be_int64: bool = True
    has_nan: bool = False  # The value below `least` is a list's NaN, and no error.


def slots_of(count):
    """Return the domain of an index into ``count`` slots, where -1 stands for none."""
    return Domain(-1, count - 1)


class Padding(NamedTuple):
    """The arguments that make padding, as an index of -1 or a count of 0, and its results."""

    arguments: Sequence[str]
    results: Mapping[str, float]  # No other tensor may change.


class Incomplete(NamedTuple):
    """A sample that lacks some arguments which others need, and the parts of its refusal."""

    sample: str
    absent: tuple[str, ...]
    blamed: str
    expected: str
    got: str = ""


@dataclass(frozen=True, kw_only=True)
class Spec:
    """All that the shared tests know of one operation.

    The name of a call is the operation's, alone or followed by a hyphen and a description.
    """

    # Valid calls

    samples: Mapping[str, Builder]
    """Typical calls, which together launch each of the operation's kernels.

    Building one twice gives the same shapes, but other values, lengths, slots and masks. What the
    operation must not read is NaN. A name that ends in "-long" is for a path that only the GPU has.
    """

    check: Callable[[Call], None]
    """Runs any sample, and judges it by the float64 reference."""

    empty: Mapping[str, Builder]
    """Calls that have nothing to compute."""

    generator: Callable[[Draw], Case]
    """Draws a random call, with the ways to judge it."""

    share: int
    """The number of random calls in each round. More options and plans deserve more."""

    # What compute-sanitizer runs besides the small samples. Shapes that choose a kernel are the
    # least that do so on 132 multiprocessors.

    other_kernels: Mapping[str, Builder] = field(default_factory=dict)
    """Small calls of the kernels that no small sample launches."""

    other_instances: Mapping[str, Builder] = field(default_factory=dict)
    """Small calls of the kernels' other template instances."""

    sanitized_long: Sequence[str] = ()
    """The long samples that split their keys over clusters and blocks, yet have little work."""

    # What a call writes

    has_outputs: bool = True
    """False if the operation only updates its inputs in place."""

    partly_written: Sequence[str] = ()
    """The samples that leave some of an output as it was."""

    own_inputs: Sequence[str] | None = None
    """The inputs whose first axis is that of the outputs. Required if there are outputs."""

    padding: Padding | None = None
    """How to turn every request of a sample into padding."""

    never_idle: Sequence[str] = ()
    """The samples to which ``padding`` does not apply."""

    # Bad lengths, offsets, slots and indices

    domain: Callable[[Call, str], Domain | None] | None = None
    """Gives the domain of each index tensor that a call reads, or None if any value is valid."""

    unchecked_on_gpu: Sequence[str] = ()
    """The index tensors that ``ONEPASS_CHECK=1`` cannot check before the kernels run."""

    bad_elements: Sequence[tuple[Builder, str]] = ()
    """Calls with a bad element, each with the whole message that names it."""

    # Refusals

    bad_options: Sequence[tuple[str, str, object]] = ()
    """A sample, one of its options, and a value that is out of range."""

    incomplete: Sequence[Incomplete] = ()
    """Optional arguments that need each other."""

    unallocatable: Sequence[tuple[Callable, tuple]] = ()
    """Attempts that leave an output's shape unclear, each with the parts of its refusal."""

    # Layouts

    product_weights: Sequence[str] = ()
    """The weights of matrix products, and their scales. All other weights must be contiguous."""

    any_last_stride: Sequence[str] = ()
    """The floating-point tensors whose last axis need not have a stride of 1."""

    free_axes: Sequence[tuple[str, int]] = ()
    """An argument, and an axis of it whose size no other argument fixes."""

    aligned: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By sample, the arguments whose rows must start at multiples of 16 bytes."""

    misalignment: int = 4
    """A number of elements that is not a multiple of 16 bytes in any of those arguments."""

    overlaps: Sequence[tuple[str, str, str]] = ()
    """A sample, an argument that it writes, and another which that must not overlap."""
