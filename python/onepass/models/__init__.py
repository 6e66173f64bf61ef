"""Runs transformers models on onepass. Only :func:`patch` imports transformers, when called.

``patching`` walks a model and ``adapter`` says what a family must provide. Each family has one
module, named as in transformers, over the shared parts in ``layers``, ``gqa`` and ``cache``.
"""

from onepass.models.patching import patch
from onepass.models.report import PatchReport

__all__ = ["PatchReport", "patch"]
