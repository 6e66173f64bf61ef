"""The KDA and Gated DeltaNet functions of flash-linear-attention (FLA) 0.6, forward only.

q and k are float16 or bfloat16 ``[B, T, H, K]`` with ``K`` up to 128, and v is ``[B, T, Hv, V]``.
Each function returns the output and, if ``output_final_state``, a new float32 state
``[N, Hv, K, V]``. Only :func:`fused_recurrent_kda_fwd` modifies an input.
"""

# ruff: noqa: N803 (A_log is FLA's name.)

from typing import Any

from torch import Tensor

from onepass.compat._delta_rule import Result, run_in_pool, run_on_copy

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_gdn",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_gdn",
    "fused_recurrent_kda",
    "fused_recurrent_kda_fwd",
]


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> Result:
    """Stand in for ``fla.ops.kda.chunk_kda``.

    ``A_log``, ``dt_bias``, ``chunk_size``, ``use_graph`` and ``max_num_seqs`` are further keywords.
    """
    del disable_recompute, cu_seqlens_cpu  # These change only how FLA reaches its result.
    if safe_gate and use_gate_in_kernel and lower_bound is None:
        raise ValueError("chunk_kda: lower_bound: expected a number with safe_gate, got None")
    return run_on_copy(
        "chunk_kda",
        (q, k, v, g, beta),
        recurrent=False,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        lower_bound=lower_bound,
        return_intermediate_states=return_intermediate_states,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        cp_context=cp_context,
        **kwargs,
    )


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """Stand in for ``fla.ops.kda.fused_recurrent_kda``."""
    return run_on_copy(
        "fused_recurrent_kda",
        (q, k, v, g, beta),
        recurrent=True,
        A_log=A_log,
        dt_bias=dt_bias,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        lower_bound=lower_bound,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        **kwargs,
    )


def fused_recurrent_kda_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    scale: float | None = None,
    output_final_state: bool = False,
    inplace_final_state: bool = True,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Stand in for the serving form of ``fla.ops.kda.fused_recurrent.fused_recurrent_kda_fwd``.

    ``initial_state`` is a pool of 128 by 128 heads, which is updated in place and returned.
    ``ssm_state_indices`` and ``num_accepted_tokens`` are :func:`onepass.delta_step`'s ``slots`` and
    ``accepted``. The options of :func:`fused_recurrent_kda` are further keywords.
    """
    op = "fused_recurrent_kda_fwd"
    del output_final_state  # FLA returns the pool either way.
    if initial_state is None or ssm_state_indices is None or not inplace_final_state:
        raise NotImplementedError(
            f"{op}: onepass needs initial_state, ssm_state_indices and inplace_final_state; "
            "without a pool, call fused_recurrent_kda"
        )
    out = run_in_pool(
        op,
        (q, k, v, g, beta),
        initial_state.mT if state_v_first else initial_state,
        ssm_state_indices,
        accepted=num_accepted_tokens,
        cu_seqlens=cu_seqlens,
        A_log=A_log,
        dt_bias=dt_bias,
        scale=scale,
        **kwargs,
    )
    return out, initial_state


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: object = None,
    **kwargs: Any,
) -> Result:
    """Stand in for ``fla.ops.gated_delta_rule.chunk_gated_delta_rule``.

    ``use_gate_in_kernel``, ``A_log``, ``dt_bias``, ``chunk_size``, ``chunk_indices``,
    ``return_intermediate_states``, ``disable_recompute``, ``use_graph`` and ``max_num_seqs`` are
    further keywords.
    """
    del cu_seqlens_cpu
    return run_on_copy(
        "chunk_gated_delta_rule",
        (q, k, v, g, beta),
        recurrent=False,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        cp_context=cp_context,
        **kwargs,
    )


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> Result:
    """Stand in for ``fla.ops.gated_delta_rule.fused_recurrent_gated_delta_rule``."""
    op = "fused_recurrent_gated_delta_rule"
    if g is None:
        if use_gate_in_kernel:
            raise ValueError(f"{op}: g: expected a tensor with use_gate_in_kernel, got None")
        g = v.new_zeros(v.shape[:-1])
    return run_on_copy(
        op,
        (q, k, v, g, v.new_ones(v.shape[:-1]) if beta is None else beta),
        recurrent=True,
        gk=gk,
        gv=gv,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        A_log=A_log,
        dt_bias=dt_bias,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        state_v_first=state_v_first,
        cu_seqlens=cu_seqlens,
        **kwargs,
    )


chunk_gdn = chunk_gated_delta_rule
fused_recurrent_gdn = fused_recurrent_gated_delta_rule
