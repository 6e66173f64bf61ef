"""Runs transformers models on onepass. Importing this package does not import transformers.

``patching`` applies what ``planning`` chooses and ``self_check`` confirms, and ``adapter`` says
what a family must provide. ``families`` has a module for each, named as in transformers, and builds
them from the classes in ``fused``. ``backbone`` starts each step.
"""

from onepass.models.graphs.decoder import GraphDecoder
from onepass.models.patching import keep_mxfp4, patch, register_experts, unpatch
from onepass.models.report import PatchReport

__all__ = ["GraphDecoder", "PatchReport", "keep_mxfp4", "patch", "register_experts", "unpatch"]
