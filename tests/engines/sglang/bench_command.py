"""Runs ``onepass bench --engine sglang`` at small sizes, in a fork of the launcher's process."""

import json
from copy import deepcopy

from engines import pretend_bench
from engines.pretend_bench import with_config
from onepass.bench.engines.sglang import cases, sweep
from onepass.bench.engines.sglang.engine import _OPTIONS, SGLang
from onepass.bench.engines.sglang.probe import SchedulerProbe

CHUNK = 512


def _shrink_prefills(config):
    """Give the server's prefills a short chunk, narrow layers and a single run."""
    wide = deepcopy(config)
    for key in ("linear_num_heads", "num_attention_heads", "num_key_value_heads"):
        wide["text_config"][key] *= 2
    _OPTIONS.update(chunked_prefill_size=CHUNK, cuda_graph_bs_prefill=[CHUNK])
    SGLang.groups = [
        group._replace(
            cases=tuple(case._replace(runs=1) for case in group.cases),
            rank=with_config(group.rank, own),
        )
        for group, own in zip(cases._prefill_groups(CHUNK), (config, wide), strict=True)
    ]


def _register_at_once(probe, register=SchedulerProbe.register):
    """A forked scheduler has its plugins already, so it would not apply the probe's hooks."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    register(probe)
    HookRegistry.apply_hooks()


def bench(config, arguments, options):
    SchedulerProbe.register = _register_at_once
    sweep._LEAD_STEPS, sweep.TIMED_STEPS, sweep._TOKENS = 1, 4, 7  # A step is slow here.
    sweep.MODEL = with_config(sweep.MODEL, config)
    _shrink_prefills(config)
    options = json.dumps(options | {"sampling_backend": "pytorch"})
    return pretend_bench.bench("--engine", "sglang", *arguments, "--engine-options", options)
