"""The benchmark's cases and the sweep's series, by id.

To add an operation, subclass ``Case`` in a module here, give that module its ``CASES`` and
``SERIES``, and list it below.
"""

from typing import Any

from onepass.bench.case import Case, Series
from onepass.bench.cases import (
    delta,
    delta_layer,
    ffn,
    fp8_ffn,
    gqa,
    grouped_ffn,
    hyper,
    linear,
    masked,
    masked_sweep,
    model,
    moe,
    norm,
    route,
    select_append,
    select_keys,
    select_prompts,
    sparse,
    top_k,
)

_OPERATIONS = (
    *(delta, delta_layer, norm, linear, ffn, fp8_ffn, route, moe, grouped_ffn),
    *(gqa, masked, masked_sweep, sparse, top_k, select_keys, select_prompts, select_append, hyper),
)

CASES: dict[str, Case[Any]] = {
    case.id: case for module in (*_OPERATIONS, model) for case in module.CASES
}
SERIES: dict[str, Series] = {each.id: each for module in _OPERATIONS for each in module.SERIES}
