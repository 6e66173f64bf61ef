"""One module for each operation of the C API, named after it, which defines its ``SPEC``.

The shared tests take their cases from these, so a new operation joins them by adding a module.
Where operations have helpers in common, the spec of the simplest one defines them.
"""

import importlib
from pathlib import Path

SPECS = {
    path.stem: importlib.import_module(f"specs.{path.stem}").SPEC
    for path in sorted(Path(__file__).parent.glob("[!_]*.py"))
}
"""Each operation's :class:`~support.spec.Spec`, by the operation's name."""


def all_named(field):
    """Return the union of a dictionary that every spec has."""
    return {name: each for spec in SPECS.values() for name, each in getattr(spec, field).items()}


def all_listed(field):
    """Return the concatenation of a sequence that every spec has."""
    return [each for spec in SPECS.values() for each in getattr(spec, field)]
