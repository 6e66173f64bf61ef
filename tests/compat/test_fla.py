"""FLA's functions, against the recurrence in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from models.harness import OpCalls
from onepass.compat import fla
from support.compare import assert_equal, assert_same_bits

SIZE = 128
TOLERANCE = 0.02  # For the worst head. On CUDA the mixer has bfloat16 operands in either type.
KDA = (fla.chunk_kda, fla.fused_recurrent_kda)
GDN = (fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule)
RECURRENT = (fla.fused_recurrent_kda, fla.fused_recurrent_gated_delta_rule)

each_function = pytest.mark.parametrize("function", KDA + GDN)
each_order = pytest.mark.parametrize("v_first", [False, True], ids=["kv", "vk"])


def _inputs(function, batch, tokens, dtype=torch.bfloat16, *, lengths=None, sizes=(SIZE, SIZE)):
    """Return activated inputs, with two V heads for each of two Q/K heads."""
    keys, values = sizes
    q, k = F.normalize(torch.randn(2, batch, tokens, 2, keys), dim=-1).to(dtype)
    args = {
        "q": q,
        "k": k,
        "v": torch.randn(batch, tokens, 4, values).to(dtype),
        "g": -0.2 * torch.rand(batch, tokens, 4, *[keys] * (function in KDA)),
        "beta": torch.rand(batch, tokens, 4).to(dtype),
        "initial_state": 0.1 * torch.randn(len(lengths) if lengths else batch, 4, keys, values),
    }
    if lengths:
        args["cu_seqlens"] = torch.tensor([0, *itertools.accumulate(lengths)])
    return args


def _recurrence(q, k, v, g, beta, initial_state, cu_seqlens=None, scale=None):
    scale = scale or q.shape[-1] ** -0.5
    batch, tokens, heads, _ = v.shape
    q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    g = g if g.dim() == 4 else g[..., None]
    q, k, v, g, beta = (x.double().flatten(0, 1) for x in (q, k, v, g, beta))
    offsets = [b * tokens for b in range(batch + 1)] if cu_seqlens is None else cu_seqlens.tolist()
    out, states = torch.zeros_like(v), initial_state.double()
    for state, span in zip(states, itertools.pairwise(offsets), strict=True):
        for t in range(*span):
            state.mul_(g[t, :, :, None].exp())
            change = beta[t, :, None] * (v[t] - torch.einsum("hk,hkv->hv", k[t], state))
            state.add_(k[t, :, :, None] * change[:, None])
            out[t] = scale * torch.einsum("hk,hkv->hv", q[t], state)
    return out.unflatten(0, (batch, tokens)), states


def _on(device, args):
    return {name: tensor.to(device, copy=True) for name, tensor in args.items()}


def _ordered(states, v_first):
    """Turn states from keys before values into the given order, or back."""
    return states.mT.contiguous() if v_first else states


def _assert_close(results, expected):
    for actual, exact, axes in zip(results, expected, [(1, 3), (2, 3)], strict=True):
        assert actual.shape == exact.shape
        error = torch.linalg.vector_norm(actual.cpu() - exact, dim=axes)
        assert (error <= TOLERANCE * torch.linalg.vector_norm(exact, dim=axes)).all()


@each_function
@pytest.mark.parametrize(
    ("batch", "tokens", "lengths", "recurrent_op"),
    [
        (3, 1, None, "delta_step"),
        (2, 8, None, "delta_step"),
        (1, 7, [3, 0, 1, 3], "delta_step"),
        (2, 9, None, "delta_mixer"),
        (1, 75, [5, 0, 70], "delta_mixer"),
    ],
)
def test_batches(function, batch, tokens, lengths, recurrent_op, device, dtype):
    args = _inputs(function, batch, tokens, dtype, lengths=lengths)
    copies = _on(device, args)
    with OpCalls() as calls:
        out, state = function(**copies, output_final_state=True)
    assert calls.counts == {recurrent_op if function in RECURRENT else "delta_mixer": 1}
    assert (out.dtype, state.dtype) == (dtype, torch.float32)
    _assert_close((out, state), _recurrence(**args))
    for name, tensor in copies.items():
        assert_same_bits(tensor.cpu(), args[name], name)


@each_function
@each_order
@pytest.mark.parametrize("sizes", [(64, 64), (60, 100), (128, 32), (128, 256), (96, 300)], ids=str)
@pytest.mark.parametrize(("batch", "tokens", "lengths"), [(3, 1, None), (1, 75, [5, 0, 70])])
def test_other_head_sizes(function, batch, tokens, lengths, sizes, v_first, device):
    args = _inputs(function, batch, tokens, lengths=lengths, sizes=sizes)
    given = _on(device, args | {"initial_state": _ordered(args["initial_state"], v_first)})
    out, state = function(**given, output_final_state=True, state_v_first=v_first)
    assert out.is_contiguous()
    assert state.is_contiguous()
    _assert_close((out, _ordered(state, v_first)), _recurrence(**args))


@pytest.mark.parametrize("function", [fla.chunk_kda, fla.chunk_gdn])
@pytest.mark.parametrize(
    ("batch", "lengths", "sizes", "options", "chunks"),
    [
        (2, None, (SIZE, SIZE), {}, 3),
        (1, [65, 0, 64, 1], (40, 130), {"state_v_first": True}, 4),
        (1, [65, 0, 64, 1], (SIZE, SIZE), {"use_graph": True}, 6),
    ],
)
def test_intermediate_states(function, batch, lengths, sizes, options, chunks, device):
    args = _inputs(function, batch, 130, lengths=lengths, sizes=sizes)
    v_first, initial = "state_v_first" in options, args["initial_state"]
    given = _on(device, args | {"initial_state": _ordered(initial, v_first)})
    out, final, states = function(
        **given, **options, output_final_state=True, return_intermediate_states=True
    )
    _assert_close((out, _ordered(final, v_first)), _recurrence(**args))
    assert (states.shape[:2], states.dtype) == ((batch, chunks), out.dtype)

    actual = iter(_ordered(states, v_first).flatten(0, 1))
    offsets = args["cu_seqlens"].tolist() if lengths else [0, 130, 260]
    for n, (start, end) in enumerate(itertools.pairwise(offsets)):
        for stop in range(start, end, 64):
            before = {"initial_state": initial[n, None], "cu_seqlens": torch.tensor([start, stop])}
            _, exact = _recurrence(**args | before)
            assert (next(actual).cpu() - exact).norm() <= TOLERANCE * exact.norm()


@each_order
@pytest.mark.parametrize(
    ("batch", "tokens", "lengths", "slots", "accepted"),
    [
        (2, 1, None, [4, 1], None),
        (1, 2, [1, 1], [4, 1], None),
        (2, 2, None, [[4, 0, 5], [1, 3, 6]], [3, 1]),
        (1, 3, [2, 1], [[4, 0], [1, 3]], [1, 2]),
    ],
)
def test_a_step_in_a_pool(batch, tokens, lengths, slots, accepted, v_first, device):
    args = _inputs(fla.chunk_kda, batch, tokens, lengths=lengths)
    before, table = 0.1 * torch.randn(8, 4, SIZE, SIZE), torch.tensor(slots).view(2, -1)
    pool = {"initial_state": _ordered(before, v_first), "ssm_state_indices": torch.tensor(slots)}
    pool |= {"num_accepted_tokens": torch.tensor(accepted)} if accepted else {}
    given = _on(device, args | pool)
    out, after = fla.fused_recurrent_kda_fwd(**given, state_v_first=v_first)
    assert after is given["initial_state"]

    after = _ordered(after, v_first).cpu()
    first = table[range(2), torch.tensor(accepted or [1, 1]) - 1]
    last = table[range(2), torch.tensor(lengths or [tokens] * 2) - 1]
    _assert_close((out, after[last]), _recurrence(**args | {"initial_state": before[first]}))
    assert_same_bits(after[[2, 7]], before[[2, 7]])


def test_a_step_in_a_pool_needs_one_that_fits():
    args = _inputs(fla.chunk_kda, 2, 1, sizes=(64, 64))
    with pytest.raises(NotImplementedError, match="without a pool"):
        fla.fused_recurrent_kda_fwd(**args)
    with pytest.raises(NotImplementedError, match=r"expected head sizes of 128.* got 64 and 64"):
        fla.fused_recurrent_kda_fwd(**args, ssm_state_indices=torch.arange(2))


@each_function
def test_by_default_the_state_starts_at_zero_and_is_not_returned(function):
    args = _inputs(function, 2, 3)
    expected, _ = function(**args | {"initial_state": torch.zeros(2, 4, SIZE, SIZE)})
    out, state = function(**args | {"initial_state": None})
    assert state is None
    assert_same_bits(out, expected)


@each_function
@pytest.mark.parametrize(("batch", "tokens"), [(0, 1), (0, 3), (2, 0)])
def test_no_tokens(function, batch, tokens):
    args = _inputs(function, batch, tokens)
    out, state = function(**args, output_final_state=True)
    assert out.shape == args["v"].shape
    assert_same_bits(state, args["initial_state"])


@pytest.mark.parametrize(
    ("function", "lower_bound"), [(f, None) for f in KDA + GDN] + [(f, -5.0) for f in KDA]
)
@pytest.mark.parametrize("allow_neg_eigval", [False, True])
@pytest.mark.parametrize("sizes", [(SIZE, SIZE), (60, 200)], ids=str)
def test_activations_in_the_kernel(function, lower_bound, allow_neg_eigval, sizes):
    args = _inputs(function, 2, 5, sizes=sizes)
    q, k, g, beta = (torch.randn_like(args[name]) for name in ("q", "k", "g", "beta"))
    a_log, dt_bias = torch.randn(4), torch.randn(g.shape[2:]) - 2
    rate, u = a_log.exp().view(-1, *[1] * (g.dim() - 3)), g + dt_bias
    activated = {
        "q": F.normalize(q.double(), dim=-1),
        "k": F.normalize(k.double(), dim=-1),
        "g": lower_bound * (rate * u).sigmoid() if lower_bound else -rate * F.softplus(u),
        "beta": (2 if allow_neg_eigval else 1) * beta.double().sigmoid(),
    }
    results = function(
        **args | {"q": q, "k": k, "g": g, "beta": beta},
        **{"lower_bound": lower_bound} if lower_bound else {},
        A_log=a_log,
        dt_bias=dt_bias.flatten(),
        scale=0.5,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        use_gate_in_kernel=True,
        use_beta_sigmoid_in_kernel=True,
        allow_neg_eigval=allow_neg_eigval,
    )
    _assert_close(results, _recurrence(**args | activated, scale=0.5))


@pytest.mark.parametrize("function", KDA)
def test_an_absent_a_log_is_zero(function):
    args = _inputs(function, 2, 3)
    results = function(**args, use_gate_in_kernel=True, A_log=None, output_final_state=True)
    _assert_close(results, _recurrence(**args | {"g": -F.softplus(args["g"])}))


@pytest.mark.parametrize("function", KDA)
def test_gate_parameters_count_only_with_use_gate_in_kernel(function):
    args = _inputs(function, 1, 3)
    out, _ = function(**args, A_log=torch.ones(4), dt_bias=torch.ones(4 * SIZE), lower_bound=-5.0)
    assert_same_bits(out, function(**args)[0])


@each_function
def test_gates_and_their_weights_may_have_the_other_16_bit_type(function):
    args = _inputs(function, 2, 3, torch.float16)
    gates = {"g": args["g"], "beta": args["beta"], "A_log": torch.randn(4)}
    gates["dt_bias"] = torch.randn(args["g"].shape[2:])
    narrow = {name: tensor.bfloat16() for name, tensor in gates.items()}
    wide = {name: tensor.float() for name, tensor in narrow.items()}
    out, _ = function(**args | narrow, use_gate_in_kernel=True)
    assert_same_bits(out, function(**args | wide, use_gate_in_kernel=True)[0])


@each_function
def test_hints_change_nothing(function):
    args = _inputs(function, 1, 3, lengths=[1, 2])
    hints = {"safe_gate": True, "disable_recompute": True, "chunk_size": 32}
    hints["chunk_indices"] = torch.tensor([[0, 0], [1, 0]])
    out, _ = function(**args, **hints, cu_seqlens_cpu=args["cu_seqlens"])
    assert_same_bits(out, function(**args)[0])


@pytest.mark.parametrize("function", [fla.chunk_kda, fla.chunk_gdn])
def test_a_batch_that_is_padded_for_a_graph(function, device):
    args = _inputs(function, 1, 9, lengths=[4, 3, 0, 0])
    options = {"use_graph": True, "max_num_seqs": 4, "output_final_state": True}
    _assert_close(function(**_on(device, args), **options), _recurrence(**args))


def test_an_absent_gate_keeps_all_and_an_absent_beta_is_one():
    function = fla.fused_recurrent_gated_delta_rule
    args = _inputs(function, 2, 3)
    results = function(**args | {"g": None, "beta": None}, output_final_state=True)
    neutral = {"g": torch.zeros(2, 3, 4), "beta": torch.ones(2, 3, 4)}
    _assert_close(results, _recurrence(**args | neutral))


@each_function
@pytest.mark.parametrize("option", ["state_v_first", "transpose_state_layout"])
def test_values_before_keys(function, option):
    args = _inputs(function, 2, 3)
    flipped = {"initial_state": args["initial_state"].mT.contiguous(), option: True}
    out, state = function(**args | flipped, output_final_state=True)
    assert state.is_contiguous()
    _assert_close((out, state.mT), _recurrence(**args))


@each_function
def test_inputs_in_any_layout(function):
    args = _inputs(function, 1, 3)
    transposed = {name: tensor.mT.contiguous().mT for name, tensor in args.items()}
    assert_equal(function(**transposed)[0], function(**args)[0])


@each_function
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"ssm_state_indices": torch.arange(2)}, NotImplementedError, "ssm_state_indices"),
        ({"head_first": True}, NotImplementedError, "head_first"),
        ({"cp_context": object()}, NotImplementedError, "cp_context"),
        ({"return_intermediate_states": True, "chunk_size": 32}, NotImplementedError, "of 64"),
        ({"gk": torch.zeros(2, 3, 4, SIZE)}, NotImplementedError, "gk"),
        ({"gv": torch.zeros(2, 3, 4, SIZE)}, NotImplementedError, "gv"),
        ({"use_gate_in_kernel": True, "A_log": torch.ones(3)}, ValueError, "A_log: expected"),
        ({"g": torch.zeros(2, 3, 4, 64)}, ValueError, "g: expected"),
        (dict.fromkeys("qk", torch.ones(2, 3, 3, SIZE)), ValueError, "v: .* multiple of 3 heads"),
        ({"allow_neg_eigval": True}, ValueError, "use_beta_sigmoid_in_kernel"),
        ({"cu_seqlens": torch.tensor([0, 3, 6])}, ValueError, r"q: expected shape \[1, 3,"),
        ({"beta": torch.ones(3, 2, 4)}, ValueError, r"beta: expected shape \[2, 3, 4\]"),
        ({"beta": torch.ones(2, 3, 4, SIZE)}, ValueError, "beta: expected"),
        ({"initial_state": torch.zeros(1, 4, SIZE, SIZE)}, ValueError, "initial_state: expected"),
        ({"q": torch.zeros(2, 3, 2, 64).bfloat16()}, ValueError, "q: expected"),
        ({"q": torch.zeros(2, 3, 2, SIZE)}, ValueError, "q: expected"),
    ],
)
def test_refusals(function, changes, error, message):
    with pytest.raises(error, match=message):
        function(**_inputs(function, 2, 3) | changes)


def test_refuses_a_gate_that_lacks_a_part():
    options = {"use_gate_in_kernel": True, "A_log": torch.zeros(4)}
    with pytest.raises(ValueError, match="lower_bound: expected"):
        fla.chunk_kda(**_inputs(fla.chunk_kda, 1, 1), **options, safe_gate=True)
    function = fla.fused_recurrent_gated_delta_rule
    with pytest.raises(ValueError, match="g: expected"):
        function(**_inputs(function, 1, 1) | {"g": None}, **options)
    with pytest.raises(ValueError, match="A_log: expected"):
        function(**_inputs(function, 1, 1), use_gate_in_kernel=True)


@each_function
def test_wide_keys_are_refused_for_their_size(function):
    with pytest.raises(NotImplementedError, match="k: expected a head size of 1 to 128, got 256"):
        function(**_inputs(function, 1, 2, sizes=(256, 256)))
