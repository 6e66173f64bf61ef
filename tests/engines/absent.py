"""Stands in for packages that an engine imports, and that the tests do without."""

import importlib.machinery
import sys
from types import ModuleType


class _Anything(type):
    """A class, so that it can be a base or an annotation, whose every use gives another."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return anything(name)

    def __call__(cls, *_, **__):
        return cls

    def __getitem__(cls, _):
        return cls

    def __iter__(cls):
        return iter(())


def anything(name):
    return _Anything(name, (), {})


class _Module(ModuleType):
    __getattr__, __call__ = _Anything.__getattr__, _Anything.__call__


class _Importer:
    def __init__(self, packages):
        self._packages = packages

    def find_spec(self, name, *_):
        if any(f"{name}.".startswith(f"{package}.") for package in self._packages):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return _Module(spec.name)

    def exec_module(self, _module):
        pass


def install(packages, members):
    """Make these packages importable. ``members`` has those of theirs that must do something."""
    sys.meta_path.insert(0, _Importer(packages))
    for path, value in members.items():
        module, _, name = path.rpartition(".")
        setattr(importlib.import_module(module), name, value)
