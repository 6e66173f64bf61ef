"""Show the backend, the GPU and the versions in use."""

import argparse
import platform
from importlib import metadata

import torch

from onepass._native import __version__, cuda_problem, source_hash


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing: the command has no options."""


def run(_args: argparse.Namespace) -> int:
    """Print what a bug report needs."""
    facts = {"onepass": __version__, "sources": source_hash(), "backend": describe_backend()}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        usable = cuda_problem(index) or "usable"
        facts[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}: {usable}"
    facts["python"] = platform.python_version()
    facts["torch"] = torch.__version__
    facts["transformers"] = _installed_version("transformers")
    for name, value in facts.items():
        print(f"{name:14}{value}")
    return 0


def describe_backend() -> str:
    """Name the best backend here and, if that is the CPU, say why CUDA is unavailable."""
    if problem := cuda_problem():
        return f"CPU (CUDA is unavailable: {problem})"
    return f"CUDA ({torch.cuda.get_device_name(0)})"


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
