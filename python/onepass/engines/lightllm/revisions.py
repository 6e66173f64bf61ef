"""Tells LightLLM's revisions apart by their sources.

Users run it from a checkout or an image, where its version is that of the last tag and git may be
absent. A commit that changes nothing under these paths counts as the revision before it.
"""

import hashlib
from importlib.util import find_spec
from pathlib import Path

# What the launcher and the stages rest on: processes, options, batches, pools, layers and kernels.
_SOURCES = (
    "common/**/*.py",
    "distributed/**/*.py",
    "models/llama/**/*.py",
    "models/qwen[23]*/**/*.py",
    "server/api_cli.py",
    "server/api_server.py",
    "server/api_start.py",
    "server/core/objs/start_args_type.py",
    "server/router/manager.py",
    "server/router/model_infer/**/*.py",
    "utils/tensor_utils.py",
)

REVISIONS = {"887f8fd4fd19": "v1.2.0", "3445bc46a18e": "87881ae7"}


def find_revision() -> str | None:
    """Name the LightLLM that an import would load, without importing it."""
    spec = find_spec("lightllm")
    if spec is None or spec.origin is None:
        return None
    digest = hash_sources(Path(spec.origin).parent)
    return REVISIONS.get(digest, f"sources with the hash {digest}")


def hash_sources(package: Path) -> str:
    """Return a digest of the names and contents of the files that matter."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _SOURCES for path in package.glob(pattern)):
        digest.update(f"{path.relative_to(package)}\0".encode() + path.read_bytes())
    return digest.hexdigest()[:12]
