"""Runs transformers models on onepass. Importing this package does not import transformers.

``patching`` applies what ``planning`` chooses and ``self_check`` confirms, and ``adapter`` says
what a family must provide. Each family has one module, named as in transformers. The other modules
are the parts that families share.
"""

from onepass.models.decoder import GraphDecoder
from onepass.models.patching import keep_mxfp4, patch, register_experts, unpatch
from onepass.models.report import PatchReport

__all__ = ["GraphDecoder", "PatchReport", "keep_mxfp4", "patch", "register_experts", "unpatch"]
