"""Where the GPU's time goes in a step of the engine."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import torch

_T = TypeVar("_T")

# A kernel belongs to the first stage whose pattern its name holds. "Linear attention" is the
# delta rule, and the kernels of `onepass.linear` are projections.
_PATTERNS = {
    "Routers": r"route_(few|many)_tokens|route_(warp|radix)|router_|hash_topk|tiny_(simt|gemm)",
    "Hyper-connections": r"hyper_|mhc|hc_",
    "Linear attention": r"delta|kda|gdn|conv1d|l2norm|chunk_|recompute_w|norm_gated|mamba|gating",
    "Attention": (
        r"sparse_(att|mla|unions)|sparseappend|flash(?!infer::norm)|\bmain_kernel|_fwd_\w*kernel"
        r"|set_mla_kv"
    ),
    "Indexer": (
        r"select_[ka]|mqa_logits|kpool|topk_|hadamard|act_quant|_index_k(?!ernel)|layer_norm"
    ),
    "Experts": r"moe|route|expert|count_and_sort",
    "Projections": r"gemm|gemv|nvjet|cutlass|cublas|splitk|matmul|linear_(few_tokens|split_k)",
    "Other": r"",
}
STAGES = tuple(_PATTERNS)

LISTED_KERNELS = 16
# CUTLASS launches every kernel through these templates, so their argument names it.
_WRAPPERS = {"device_kernel", "enable_sm90_or_later", "Kernel", "Kernel2"}


class Launch(NamedTuple):
    """A kernel or a copy, with its times in microseconds."""

    start: float
    end: float
    name: str


# A batch's size, and the microseconds of each of its kernels. It is sent as a plain tuple.
Step = tuple[int, dict[str, float]]
# A step, and how often it launched each kernel. A copy or a memset counts as a kernel.
Profile = tuple[Step, dict[str, int]]


def profile(run: Callable[[], _T]) -> tuple[_T, dict[str, float], dict[str, int]]:
    """Run a step on an idle GPU, and return its result, and each kernel's time and launches."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        result = run()
        torch.cuda.synchronize()
    launches = [
        Launch(event.time_range.start, event.time_range.end, event.name)
        for event in profiler.events()
        if event.device_type.name == "CUDA"
    ]
    return result, charge(launches), dict(Counter(launch.name for launch in launches))


def charge(launches: Iterable[Launch]) -> dict[str, float]:
    """Charge each moment to the oldest running kernel, since a newer one may only be waiting."""
    times: dict[str, float] = {}
    now = 0.0
    for start, end, name in sorted(launches):
        times[name] = times.get(name, 0.0) + max(end - max(start, now), 0.0)
        now = max(now, end)
    return times


def stage_of(kernel: str, own: Mapping[str, str]) -> str:
    """Return the stage of a kernel's name. An engine's ``own`` patterns come first."""
    patterns = (*own.items(), *_PATTERNS.items())
    return next(stage for stage, pattern in patterns if re.search(pattern, kernel.lower()))


def launches_by_stage(profiles: Iterable[Profile], own: Mapping[str, str]) -> dict[str, int]:
    """Add up the steps' launches by stage."""
    launches: Counter[str] = Counter()
    for _, counts in profiles:
        for name, count in counts.items():
            launches[stage_of(name, own)] += count
    return {stage: launches[stage] for stage in STAGES if launches[stage]}


def by_stage(steps: Iterable[Step], own: Mapping[str, str]) -> dict[str, float]:
    """Add up the steps' times by stage."""
    times = dict.fromkeys(STAGES, 0.0)
    for _, kernels in steps:
        for name, us in kernels.items():
            times[stage_of(name, own)] += us
    return {stage: round(us, 1) for stage, us in times.items() if us}


def by_kernel(steps: Iterable[Step]) -> dict[str, float]:
    """Return the steps' longest kernels, longest first. A template's instances count as one."""
    times: defaultdict[str, float] = defaultdict(float)
    for _, kernels in steps:
        for name, us in kernels.items():
            times[_short_name(name)] += us
    longest = sorted(times, key=lambda name: -times[name])[:LISTED_KERNELS]
    return {name: round(times[name], 1) for name in longest}


def _short_name(kernel: str) -> str:
    names = re.findall(r"(\w+)[<(]", kernel)
    return next((name for name in names if name not in _WRAPPERS), kernel)
