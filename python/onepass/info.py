"""Show the backend, the GPU and the versions in use."""

import argparse
import ctypes
import platform
from importlib import metadata

import torch

from onepass._native import SIMULATED, __version__, _library_folder, cuda_problem, source_hash
from onepass.engines.lightllm.planning import PLUGIN as LIGHTLLM
from onepass.engines.onnxruntime import onnxruntime_library
from onepass.engines.plugin import Plugin
from onepass.engines.sglang.planning import PLUGIN as SGLANG
from onepass.engines.vllm.planning import PLUGIN as VLLM

_PLUGINS = (SGLANG, VLLM, LIGHTLLM)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add nothing: the command has no options."""


def run(_args: argparse.Namespace) -> int:
    """Print what a bug report needs."""
    facts = {"onepass": __version__, "sources": source_hash(), "backend": describe_backend()}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        memory = f"{gpu.total_memory / 2**30:.0f} GiB"
        usable = cuda_problem(index) or (f"usable as sm_{SIMULATED}" if SIMULATED else "usable")
        facts[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {memory}: {usable}"
    facts["cuda-runtime"] = _runtime_version()
    facts["cuda-driver"] = _driver_version()
    facts["python"] = platform.python_version()
    facts["torch"] = torch.__version__
    facts["transformers"] = _installed_version("transformers")
    facts["onnxruntime"] = _installed_version("onnxruntime")
    facts["custom-ops"] = _custom_ops()
    for plugin in _PLUGINS:
        facts[plugin.package] = plugin.release() or "not installed"
        facts[f"{plugin.package}-plugin"] = _intentions(plugin)
    for name, value in facts.items():
        print(f"{name:16}{value}")
    return 0


def describe_backend() -> str:
    """Name the best backend here and, if that is the CPU, say why CUDA is unavailable."""
    if problem := cuda_problem():
        return f"CPU (CUDA is unavailable: {problem})"
    return f"CUDA ({torch.cuda.get_device_name(0)})"


def _runtime_version() -> str:
    """Return the version of the runtime inside the library, which need not be PyTorch's."""
    record = _library_folder() / "cuda_runtime.txt"
    return record.read_text().strip() if record.exists() else "unknown"


def _driver_version() -> str:
    """Return the newest CUDA that the driver supports, as nvidia-smi shows it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return "not installed"
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) != 0:
        return "unknown"
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def _custom_ops() -> str:
    try:
        return onnxruntime_library()
    except FileNotFoundError:
        return "not built: it needs ONNX Runtime's headers"


def _intentions(plugin: Plugin) -> str:
    try:
        stages = plugin.choose_stages()
    except ValueError as error:
        return f"takes nothing: {error}"
    if not stages:
        return f"turned off by {plugin.switch}"
    if problem := plugin.release_problem():
        return f"takes nothing: {plugin.title}: {problem}"
    if problem := cuda_problem():
        return f"takes nothing: {problem}"
    stages = [stage for stage in stages if not plugin.gpu_problem(stage, 0)]
    if not stages:
        return f"takes nothing on this GPU, unless {plugin.switch} asks for it"
    offers = [
        f"{', '.join(chosen)} of {family.title}"
        for family in plugin.families
        if (chosen := [stage for stage in family.stages if stage in stages])
    ]
    return f"takes {'; '.join(offers)}, where the engine's options allow"


def _installed_version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
