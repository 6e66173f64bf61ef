"""The attention backends' tables, which the engine renews before each replay of a decode graph.

Python launches each of those kernels, and with ours the host can be what a step of one
request waits for. The engine can capture them in a graph of their own, but leaves that off, since
it is wrong for a backend that computes a table on the host. GLM's two backends do not.
"""

from typing import Any

from onepass.engines.sglang.glm.sparse import attention_layers
from onepass.engines.stage import Hook, UnservedError, require_stock


def hooks(runner: Any) -> list[Hook]:
    """Turn the engine's option on while this runner, and no other, captures its graphs."""
    from sglang.srt.environ import envs

    option = envs.SGLANG_ENABLE_METADATA_GLUE_GRAPH
    # The engine's check of the slots reads them on the host.
    for variable in (option, envs.SGLANG_VALIDATE_MAMBA_REPLAY_STATE_INDICES):
        if variable.is_set():
            raise UnservedError(f"{variable.name} is set")
    attention_layers(runner, "init_forward_metadata_out_graph")
    require_stock(runner.attn_backend, "HybridLinearAttnBackend", "init_forward_metadata_out_graph")
    require_stock(runner.attn_backend.linear_attn_backend, "KDAAttnBackend", "_replay_metadata")
    if not runner.spec_algorithm.is_none():
        raise UnservedError("untried with drafts")
    capture = runner.init_cuda_graphs

    def capture_with_tables(*args: Any, **kwargs: Any) -> Any:
        with option.override(value=True):
            return capture(*args, **kwargs)

    return [Hook(runner, "init_cuda_graphs", capture_with_tables)]
