"""Calls and references for delta_mixer and delta_step.

A call holds the fields of its layer, checkpoints and drafts among its own arguments.
"""

import dataclasses
import itertools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F

import onepass
from onepass.delta import HEAD_SIZE
from support.call import Call
from support.compare import FLOAT32_ERROR, assert_equal, assert_rounded, assert_same_bits
from support.delta import HISTORY
from support.delta_rule import delta_rule
from support.norm import EPS, exact_norm
from support.tensors import coarse, guarded, ints, poisoned

CHUNK = 64
FORMS = ("bounded", "softplus", "activated")
INPUTS = ("q", "k", "v", "gate", "beta", "z")
NO_CONV = {"conv_weight": None, "conv_bias": None, "conv_states": None}
NO_NORM = {"norm_weight": None, "z": None}

# What the CUDA mixer's operands may cost in bfloat16, in relative L2 error.
HEAD_ERROR = 1e-2
ROW_ERROR = 4e-2

_LAYER_FIELDS = tuple(field.name for field in dataclasses.fields(onepass.DeltaLayer))
_CHECKPOINT_FIELDS = tuple(field.name for field in dataclasses.fields(onepass.MaskedCheckpoints))


def _with_layer(args):
    layer = {name: arg for name, arg in args.items() if name in _LAYER_FIELDS}
    others = {name: arg for name, arg in args.items() if name not in _LAYER_FIELDS}
    return {"layer": onepass.DeltaLayer(**layer), **others}


def _with_checkpoints(args):
    fields = {name: args.pop(f"checkpoint_{name}", None) for name in _CHECKPOINT_FIELDS}
    given = {name for name, table in fields.items() if table is not None}
    if given <= set(onepass.Checkpoints._fields) and "tokens" in given:
        args["checkpoints"] = onepass.Checkpoints(*map(fields.get, onepass.Checkpoints._fields))
    elif given:
        args["checkpoints"] = onepass.MaskedCheckpoints(**fields)
    return args


def _mixer(**args):
    return onepass.delta_mixer(**_with_layer(_with_checkpoints(args)))


def _step(draft_states=None, draft_rows=None, draft_conv_states=None, **args):
    if draft_states is not None:
        args["drafts"] = onepass.Drafts(draft_states, draft_rows, draft_conv_states)
    return onepass.delta_step(**_with_layer(_with_checkpoints(args)))


class _Sequence(NamedTuple):
    """What the contract has a sequence do, unless it is empty or padding."""

    rows: slice
    warm: bool
    slot: int
    conv_slot: int
    window: slice  # The columns that hold its history.
    states: list[tuple[int, int]]  # The slot, and after how many tokens.
    histories: list[tuple[int, slice]]  # The slot, and which of the history and the inputs.


def _listed(call, name, default):
    return default if call.get(name) is None else call[name].tolist()


def _mixer_sequences(call, rows):
    slots = call["slots"].tolist()
    conv_slots = _listed(call, "conv_slots", slots)
    counts = _listed(call, "checkpoint_tokens", [[]] * len(slots))
    saves = _listed(call, "checkpoint_slots", counts)
    conv_saves = _listed(call, "checkpoint_conv_slots", saves)
    for n, flag in enumerate(call["has_history"].tolist()):
        length = rows[n].stop - rows[n].start
        entries = zip(counts[n], saves[n], conv_saves[n], strict=True)
        stores = [entry for entry in entries if entry[0] in range(CHUNK, length + 1, CHUNK)]
        stores.append((length, slots[n], conv_slots[n]))
        states = [(slot, count) for count, slot, _ in stores]
        histories = [(slot, slice(count, count + HISTORY)) for count, _, slot in stores]
        window = slice(HISTORY)
        yield _Sequence(rows[n], flag > 0, slots[n], conv_slots[n], window, states, histories)


def _step_sequences(call, rows):
    slots = (call["slots"] if call["slots"].dim() == 2 else call["slots"][:, None]).tolist()
    conv_slots = _listed(call, "conv_slots", [targets[0] for targets in slots])
    saves = _listed(call, "checkpoint_slots", [[]] * len(slots))
    conv_saves = _listed(call, "checkpoint_conv_slots", saves)
    for n, accepted in enumerate(_listed(call, "accepted", [1] * len(slots))):
        length, last = rows[n].stop - rows[n].start, min(max(accepted, 1), len(slots[n])) - 1
        if length <= len(slots[n]):
            states = [(slot, j + 1) for j, slot in enumerate(slots[n][:length])]
            histories = [(conv_slots[n], slice(1, HISTORY + length))]
            states += [(slot, 1) for slot in saves[n]]
            histories += [(slot, slice(1, HISTORY + 1)) for slot in conv_saves[n]]
            window = slice(last, last + HISTORY)
            yield _Sequence(rows[n], True, slots[n][last], conv_slots[n], window, states, histories)


def _drafted_sequences(call, rows):
    slots, width = call["slots"].tolist(), call["draft_states"].shape[1]
    conv_slots = _listed(call, "conv_slots", slots)
    for n, row in enumerate(call["draft_rows"].tolist()):
        length = rows[n].stop - rows[n].start
        if length <= width:
            states = [(row * width + j, j + 1) for j in range(length)]
            histories = [(slot, slice(count, count + HISTORY)) for slot, count in states]
            window = slice(HISTORY)
            yield _Sequence(rows[n], True, slots[n], conv_slots[n], window, states, histories)


def _has_drafts(call):
    return call.get("draft_states") is not None


def written_pool(call, name):
    """Return what takes a call's "states" or "conv_states". Drafts have a slot for each token."""
    if not _has_drafts(call) or call[name] is None:
        return call[name]
    return call[f"draft_{name}"].flatten(0, 1)


def _in_pool(slot, pool):
    return pool is not None and 0 <= slot < len(pool)


def _sequences(call):
    tokens = len(call["q"])
    if _has_drafts(call):
        width, list_sequences = call["draft_states"].shape[1], _drafted_sequences
    else:
        width = math.prod(call["slots"].shape[1:])
        list_sequences = _mixer_sequences if call.op is _mixer else _step_sequences
    even = range(0, tokens + 1, width)
    offsets = (min(max(offset, 0), tokens) for offset in _listed(call, "cu_seqlens", even))
    rows = list(itertools.starmap(slice, itertools.pairwise(offsets)))
    return [
        sequence
        for sequence in list_sequences(call, rows)
        if sequence.rows.start < sequence.rows.stop
        and _in_pool(sequence.slot, call["states"])
        and (call["conv_weight"] is None or _in_pool(sequence.conv_slot, call["conv_states"]))
    ]


def _idle_rows(call):
    idle = torch.ones(len(call["q"]), dtype=torch.bool)
    for sequence in _sequences(call):
        idle[sequence.rows] = False
    return idle


def _layer_call(
    op,
    dtype,
    lengths,
    *,
    pool,
    columns,
    heads=(1, 2),
    form="bounded",
    scalar_gate=False,
    state_type=torch.float32,
    history_type=None,
    spare_rows=0,
    **options,
):
    """Return a call with every stage on. Whatever it must not read is NaN."""
    qk_heads, v_heads = heads
    tokens, channels = sum(lengths) + spare_rows, (2 * qk_heads + v_heads) * HEAD_SIZE
    gate_shape = (v_heads,) if scalar_gate else (v_heads, HEAD_SIZE)
    gain = 1 if options.get("normalize_qk", True) else 0.08  # Keys longer than 1 can diverge.
    args = {
        "q": gain * torch.randn(tokens, qk_heads, HEAD_SIZE, dtype=dtype),
        "k": gain * torch.randn(tokens, qk_heads, HEAD_SIZE, dtype=dtype),
        "v": torch.randn(tokens, v_heads, HEAD_SIZE, dtype=dtype),
        "gate": torch.randn(tokens, *gate_shape, dtype=dtype),
        "beta": torch.randn(tokens, v_heads, dtype=dtype),
        "z": 2 * torch.randn(tokens, v_heads, HEAD_SIZE, dtype=dtype),
        "conv_weight": 0.5 * torch.randn(channels, HISTORY + 1, dtype=dtype),
        "conv_bias": 0.2 * gain * torch.randn(channels, dtype=dtype),
        "a_log": torch.rand(v_heads),
        "dt_bias": 1.5 * torch.randn(gate_shape).flatten() - 3,
        "lower_bound": -5.0 if form == "bounded" else None,
        "norm_weight": torch.randn(HEAD_SIZE, dtype=dtype),
        "states": poisoned(pool, v_heads, HEAD_SIZE, HEAD_SIZE, dtype=state_type),
        "conv_states": poisoned(pool, channels, columns, dtype=history_type or dtype),
        "cu_seqlens": ints([0, *itertools.accumulate(lengths)]),
        "out": poisoned(tokens, v_heads, HEAD_SIZE, dtype=dtype),
    }
    if form == "activated":
        args |= {"gate": -F.softplus(args["gate"] - 3), "a_log": None, "dt_bias": None}
    if not options.get("activate_beta", True):
        args["beta"].sigmoid_()
    call = Call(op, args | options, updates=("states", "conv_states"))
    for sequence in _sequences(call):
        if sequence.warm:
            call["states"][sequence.slot].normal_(std=0.1)
            if call["conv_states"] is not None:
                call["conv_states"][sequence.conv_slot, :, sequence.window].normal_(std=gain)
    idle = _idle_rows(call)
    for name in call.tensors.keys() & INPUTS:
        call[name][idle] = math.nan
    return call


def mixer_call(dtype, lengths, *, pool=None, **options):
    """Return a prefill with shuffled slots, in which every second sequence starts cold."""
    pool = pool or len(lengths) + 2
    sequences = {
        "slots": torch.randperm(pool)[: len(lengths)].int(),
        "has_history": torch.arange(len(lengths)) % 2 == 0,
    }
    return _layer_call(_mixer, dtype, lengths, pool=pool, columns=HISTORY, **sequences | options)


def step_call(dtype, lengths, *, width=None, pool=None, **options):
    """Return a step with ``width`` shuffled slots a request, and random accepted counts."""
    width = width or max(lengths)
    pool = pool or len(lengths) * width + 2
    requests = {
        "slots": torch.randperm(pool)[: len(lengths) * width].int().view(-1, width),
        "accepted": torch.randint(1, width + 1, (len(lengths),)),
    }
    return _layer_call(_step, dtype, lengths, pool=pool, columns=width + 2, **requests | options)


def drafts_call(dtype, lengths, *, width=None, pool=None, rows=None, **options):
    """Return a step that only reads its pools, and has shuffled rows of ``width`` drafts."""
    width, count = width or max(lengths), len(lengths)
    pool, rows = pool or count + 2, rows or count + 1
    requests = {
        "slots": torch.randperm(pool)[:count].int(),
        "draft_rows": torch.randperm(rows)[:count].int(),
        "draft_states": torch.empty(rows, width),  # Its true shape depends on the pool's.
    }
    call = _layer_call(_step, dtype, lengths, pool=pool, columns=HISTORY, **requests | options)
    drafts = {
        f"draft_{name}": poisoned(rows, width, *call[name].shape[1:], dtype=call[name].dtype)
        for name in call.updates
        if call[name] is not None
    }
    return dataclasses.replace(call.replace(**drafts), updates=tuple(drafts))


def one_sequence(build, dtype, tokens, **options):
    """Return a call that continues slot 0, with float32 log decays and betas as they are given."""
    given_gates = {"form": "activated", "activate_beta": False, **NO_CONV}
    call = build(dtype, [tokens], slots=ints([0]), **given_gates | options)
    return call.replace(gate=call["gate"].float(), beta=call["beta"].float())


def with_low_rank(call, names=("gate", "z"), *, is_shared=True):
    """Return a step in which these gates are low-rank. Their sums are exact in any order."""
    tokens, heads, _ = call["v"].shape
    dtype, changes = call["v"].dtype, {}
    for name in names:
        first = coarse(tokens, *(() if is_shared else (heads,)), HEAD_SIZE)
        weight = coarse(heads * HEAD_SIZE, HEAD_SIZE) / 8
        if name == "gate" and call["a_log"] is None:  # It is the decay's logarithm itself.
            first, weight = first.abs(), -weight.abs() / 128
        first[_idle_rows(call)] = math.nan
        changes |= {name: guarded(first.to(dtype)), f"{name}_weight": guarded(weight.to(dtype))}
    return call.replace(**changes)


def full_gate(call, name):
    """Return what a call's "gate" or "z" stands for."""
    first, weight = call[name], call.get(f"{name}_weight")
    if weight is None:
        return first
    by_head = first.double()[None] if first.dim() == 2 else first.double().transpose(0, 1)
    products = by_head @ weight.double().unflatten(0, (-1, HEAD_SIZE)).mT
    return products.transpose(0, 1).contiguous().to(first.dtype)


def without_norm(call):
    return call.replace(**NO_NORM, **dict.fromkeys(call.args.keys() & {"z_weight"}))


def as_step(call, slots):
    """Return a step on the tokens, weights and pools of a prefill."""
    args = {name: arg for name, arg in call.args.items() if name != "has_history"}
    return dataclasses.replace(call, op=_step, args=args | {"slots": slots, "cu_seqlens": None})


def on_rows(call, rows, **changes):
    """Return a call on views of some of its tokens."""
    names = call.tensors.keys() & {*INPUTS, "out"}
    return call.replace(**{name: call[name][rows] for name in names} | changes)


def from_projection(call, projection):
    """Return a call whose inputs are slices of ``projection``, in its last rows."""
    slices, start = {}, 0
    for name in INPUTS:
        shape = call[name].shape
        width = shape[1:].numel()
        slices[name] = projection[:, start : start + width].unflatten(1, shape[1:])
        slices[name][-shape[0] :] = call[name]
        start += width
    return call.replace(**slices)


def _convolve(call, x):
    """Return q, k and v for rows that begin with their history.

    They come from kda_prepare, as the contract has it. One element that a float64 convolution
    rounds the other way would hide all of float32's error.
    """
    convolves = call["conv_weight"] is not None
    weight = call["conv_weight"] if convolves else torch.eye(4)[-1].repeat(x.shape[1], 1)
    sequence = (x[None, :HISTORY].mT.clone(), ints([0, len(x) - HISTORY]), ints([0]), ints([1]))
    options = {"bias": call["conv_bias"], "activate": convolves, "normalize_qk": False}
    qkv = onepass.kda_prepare(
        x[HISTORY:], weight, *sequence, qk_heads=call["q"].shape[1], **options
    )
    return [part.double() for part in qkv]


def _decay_and_beta(call):
    gate, beta = (torch.atleast_3d(x.double()) for x in (full_gate(call, "gate"), call["beta"]))
    if call["a_log"] is not None:
        rate = call["a_log"].double().exp()[:, None]
        if call["dt_bias"] is not None:
            gate = gate + call["dt_bias"].view(gate.shape[1:])
        bound = call["lower_bound"]
        gate = bound * (rate * gate).sigmoid() if bound else -rate * F.softplus(gate)
    return gate.exp(), beta.sigmoid() if call.get("activate_beta", True) else beta


class Exact(NamedTuple):
    o: torch.Tensor  # Before the norm.
    states: dict[int, torch.Tensor]  # Those that are stored, by slot.
    conv_states: torch.Tensor | None


def exact_layer(call):
    """Return a call's results in float64."""
    normalize = call.get("normalize_qk", True)
    group = call["v"].shape[1] // call["q"].shape[1]
    inputs = torch.cat([call[name] for name in "qkv"], 1).flatten(1)
    decay, beta = _decay_and_beta(call)
    o, states = torch.zeros(call["v"].shape, dtype=torch.float64), {}
    state_pool, pool = written_pool(call, "states"), written_pool(call, "conv_states")
    pool = None if pool is None else pool.clone()
    for rows, warm, slot, conv_slot, window, stores, histories in _sequences(call):
        x = F.pad(inputs[rows], (0, 0, HISTORY, 0))
        if warm and pool is not None:
            x[:HISTORY] = call["conv_states"][conv_slot, :, window].T
        for target, kept in histories:
            if _in_pool(target, pool):
                pool[target, :, : len(x[kept])] = x[kept].T

        q, k, v = _convolve(call, x)
        if normalize:
            q, k = (y / (y.square().sum(-1, keepdim=True) + 1e-6).sqrt() for y in (q, k))
        q, k = (y.repeat_interleave(group, 1) for y in (call.get("scale", HEAD_SIZE**-0.5) * q, k))
        state = call["states"][slot].double()
        after = {0: state if warm else torch.zeros_like(state)}
        for start, end in itertools.pairwise(sorted({0, *(count for _, count in stores)})):
            pieces = (y[start:end] for y in (q, k, v, decay[rows], beta[rows]))
            o[rows][start:end], after[end] = delta_rule(*pieces, after[start])
        states |= {to: after[count] for to, count in stores if _in_pool(to, state_pool)}
    return Exact(o, states, pool)


def relative_error(actual, exact, dim=None):
    return torch.linalg.vector_norm(actual - exact, dim=dim) / exact.norm(dim=dim)


def _assert_heads_close(actual, exact, name, *, tensor_cores):
    """Compare ``[..., rows, 128]``. A row that cancels is judged by its head's typical size."""
    size = exact.norm(dim=-1, keepdim=True)
    size = size.maximum(size.square().mean(-2, keepdim=True).sqrt())
    if tensor_cores:
        assert relative_error(actual, exact, (-2, -1)).max().item() <= HEAD_ERROR, name
        assert ((actual - exact).norm(dim=-1, keepdim=True) / size).max().item() <= ROW_ERROR, name
    else:
        slack = FLOAT32_ERROR * (exact.abs() + size / HEAD_SIZE**0.5)
        if name == "states" and actual.dtype != torch.float32:  # Either neighbour may be chosen.
            info = torch.finfo(actual.dtype)
            slack += exact.abs().log2().floor().exp2().clamp(min=info.tiny) * info.eps / 2
        assert_rounded(actual, exact, slack, name)


def assert_normed(out, o, call, rows):
    """Require ``out`` to be the norm of ``o``, which has lost bits if it is a float16 denormal."""
    z = full_gate(call, "z")
    gate = None if z is None else z[rows], call.get("gate_activation", "silu")
    lost = (o.abs() <= 2**-14) * (2**-25 if o.dtype == torch.float16 else 0)
    normed, moved = (
        exact_norm(x, call["norm_weight"], call.get("norm_eps", EPS), *gate)
        for x in (o.double(), o.double() + lost)
    )
    slack = FLOAT32_ERROR * normed.nan_to_num().abs() + 2 * (moved - normed).nan_to_num().abs()
    assert_rounded(out, normed, slack, "the output norm")


def check_layer(call):
    """Judge the recurrence and the norm each by itself, and every slot of both pools."""
    is_mixer, idle = call.op is _mixer, _idle_rows(call)
    exact = exact_layer(call)
    o = without_norm(call.clone()).run()["out"]
    before = call.run_guarded()

    assert_equal(call["out"][idle], 0, "rows in no sequence")
    states = written_pool(call, "states")
    kept = [slot for slot in range(len(states)) if slot not in exact.states]
    assert_same_bits(states[kept], written_pool(before, "states")[kept], "other states")
    if exact.conv_states is not None:
        assert_same_bits(written_pool(call, "conv_states"), exact.conv_states, "conv_states")
    if idle.all():
        return

    o, tensor_cores = o[~idle], is_mixer and o.is_cuda
    by_head = (x.transpose(0, 1) for x in (o, exact.o[~idle]))
    _assert_heads_close(*by_head, "o", tensor_cores=tensor_cores)
    if exact.states:
        stored = states[list(exact.states)], torch.stack(list(exact.states.values()))
        _assert_heads_close(*stored, "states", tensor_cores=tensor_cores)
    if call["norm_weight"] is None:
        assert_same_bits(call["out"][~idle], o, "out")
    else:
        assert_normed(call["out"][~idle], o, call, ~idle)
