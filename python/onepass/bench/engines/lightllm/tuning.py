"""Tuned tiles for the engine's experts, which it would otherwise run on a slow fallback.

The engine looks its tiles up by the exact shape, GPU and release of Triton, and has none for the
benchmark's model. Its own search compiles thousands of kernels. So the tiles come from a table that
it has tuned for other widths, with the same number of experts and of routes, in the same format.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

# The part of a table's name that must match. Triton's release and the widths may differ.
_TABLES = (
    "triton_*/NVIDIA_H[12]00*/grouped_matmul:v1/"
    "*,expert_num={expert_num},mul_routed_weight={mul_routed_weight},"
    "*,topk_num={topk_num},use_fp8_w8a8={use_fp8_w8a8}}}_*.json"
)


def borrow_expert_tiles() -> None:
    """On Hopper, fill in each table that the engine lacks, unless it has been told to tune."""
    from lightllm.common.basemodel.triton_kernel.fused_moe.grouped_fused_moe import grouped_matmul
    from lightllm.common.triton_utils import autotuner
    from lightllm.utils.envs_utils import get_triton_autotune_level

    if get_triton_autotune_level() != autotuner.AutotuneLevel.USE_AUTOTUNE_HIS_CONFIG:
        return
    folder = Path(autotuner.__file__).with_name("autotune_kernel_configs")
    load, tables = grouped_matmul._try_load_cache, grouped_matmul.cached_configs

    def load_or_borrow(shape: Mapping[str, object]) -> Any:
        is_new = load(shape)
        if shape not in tables and _is_hopper() and (path := _newest_table(folder, shape)):
            autotuner.logger.info("The experts run on the tiles of %s", path)
            tables[shape] = json.loads(path.read_text())
        return is_new

    grouped_matmul._try_load_cache = load_or_borrow


def _is_hopper() -> bool:
    """Another GPU may lack the shared memory for its tiles."""
    return torch.cuda.get_device_capability() == (9, 0)


def _newest_table(folder: Path, shape: Mapping[str, object]) -> Path | None:
    fields = {name: json.dumps(value) for name, value in shape.items()}
    return max(folder.glob(_TABLES.format(**fields)), default=None)
