"""The record of a benchmark run: the JSON from which the published figures are generated."""

import datetime
import importlib.metadata
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import torch

from onepass import _native
from onepass.bench.case import Case
from onepass.bench.timing import time_smallest_kernel

_PACKAGES = (
    "triton",
    "fla-core",
    "flash-kda",
    "nvidia-cudnn-frontend",
    "flash-attn-3",
    "flash-mla",
    "deep-gemm",
    "flashinfer-python",
    "nvidia-cutlass-dsl",  # FlashInfer's sampled top-k needs it.
    "vllm",
    "sglang",
    "tilelang",  # SGLang's hyper-connections need it,
    "sgl-deep-gemm",  # and its own build of DeepGEMM.
    "sglang-kernel",
    "transformers",
)
_WORK = ("bytes", "flops")

# Of the tensor cores, on dense 16-bit operands with float32 sums, by compute capability. Every
# other chip has the rate of a workstation's card, and a GeForce half of that.
_FLOPS_PER_SM_CYCLE = {80: 2048, 90: 4096, 100: 8192, 103: 8192}
_WORKSTATION_FLOPS_PER_SM_CYCLE = 1024
_FIRST_WITH_FP8 = 89

PORTABLE = 86
"""The simulated GPU whose times a record holds. It has the tightest limits."""

PORTABLE_PREFIX = "portable/"


def portable_id(case: Case[Any]) -> str:
    """Return the name under which a record holds a case's time on that simulated GPU."""
    return PORTABLE_PREFIX + case.id


class Outcomes(TypedDict):
    """How the CUDA tests fared."""

    passed: int
    failed: int


class Ceilings(TypedDict):
    """The limits of the GPU that give each case its floor."""

    launch_us: float
    bytes_per_us: float
    flops_per_us: NotRequired[float]
    fp8_flops_per_us: NotRequired[float]


class Figures(TypedDict):
    """One case's microseconds per call, why any peer has none, and when a kept one was timed."""

    us: float
    bytes: int
    flops: NotRequired[int]
    fp8_products: NotRequired[bool]
    peak_bytes: NotRequired[int]
    peers: dict[str, float]
    not_measured: dict[str, str]
    kept_from: NotRequired[dict[str, str]]


class Record(TypedDict):
    """A whole run."""

    gpu: str
    source_hash: str
    date: str
    versions: dict[str, str]
    ceilings: Ceilings
    tests: Outcomes
    simulated_tests: NotRequired[dict[str, Outcomes]]
    cases: dict[str, Figures]


def new_record() -> Record:
    """Describe the current GPU and software, with no test run and no case timed yet."""
    gpu = torch.cuda.get_device_properties()
    return Record(
        gpu=gpu.name,
        source_hash=_native.source_hash(),
        date=datetime.datetime.now(datetime.UTC).date().isoformat(),
        versions=installed_versions(),
        ceilings=_ceilings(gpu),
        tests=Outcomes(passed=0, failed=0),
        cases={},
    )


def _ceilings(gpu: Any) -> Ceilings:
    capability = 10 * gpu.major + gpu.minor
    per_cycle = _FLOPS_PER_SM_CYCLE.get(capability, _WORKSTATION_FLOPS_PER_SM_CYCLE)
    if "GeForce" in gpu.name:
        per_cycle //= 2
    flops_per_us = per_cycle * gpu.multi_processor_count * gpu.clock_rate / 1000
    transfers_per_us = 2 * gpu.memory_clock_rate / 1000  # The clock is in kHz; both edges count.
    return Ceilings(
        launch_us=round(time_smallest_kernel(), 3),
        bytes_per_us=transfers_per_us * gpu.memory_bus_width / 8,
        flops_per_us=flops_per_us,
        fp8_flops_per_us=flops_per_us * (2 if capability >= _FIRST_WITH_FP8 else 1),
    )


def installed_versions() -> dict[str, str]:
    """Return the versions of onepass, of torch and of each peer that is installed."""
    versions = {
        "onepass": _native.__version__,
        "torch": str(torch.__version__),
        "cuDNN": str(torch.backends.cudnn.version()),
    }
    for package in _PACKAGES:
        if found := next(iter(importlib.metadata.distributions(name=package)), None):
            versions[package] = found.version
    return versions


def keep_peers(record: Record, earlier: Record, case: Case[Any]) -> None:
    """Give a case the earlier times of the peers that it lacks, unless its work has changed."""
    figures, past = record["cases"].get(case.id), earlier["cases"].get(case.id)
    if not (figures and past) or any(figures.get(key) != past.get(key) for key in _WORK):
        return
    for peer in case.peers():
        if peer in past["peers"] and peer not in figures["peers"]:
            figures["peers"][peer] = past["peers"][peer]
            figures["not_measured"].pop(peer, None)
            date = past.get("kept_from", {}).get(peer, earlier["date"])
            figures.setdefault("kept_from", {})[peer] = date


def save(record: Mapping[str, object], path: Path) -> None:
    """Write the record in one step, so that a run that is killed leaves a whole file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.tmp")
    draft.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    draft.replace(path)


def load(path: Path) -> Record:
    """Read a record."""
    return cast("Record", json.loads(path.read_text(encoding="utf-8")))


class ResumeError(Exception):
    """A record is of another run than the one that would add to it."""


def load_to_resume(path: Path, expected: Mapping[str, object]) -> Any:
    """Read a record of any kind, which must have these entries."""
    record: Mapping[str, object] = load(path)
    require_entries(path, record, expected)
    return record


def require_entries(
    path: Path, found: Mapping[str, object], expected: Mapping[str, object]
) -> None:
    """Refuse to resume a record, unless this part of it has these entries."""
    for key, value in expected.items():
        if found.get(key) != value:
            raise ResumeError(f"cannot resume {path}: its {key} is {found.get(key)}, not {value}")
