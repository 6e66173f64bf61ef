"""torch.compile and torch.export: all operations in one graph, and the forms that engines use."""

import pytest
import torch

import onepass
from onepass._graph_inputs import are_disjoint
from onepass.compat import flash_attn
from support import cuda_only
from support.compare import assert_same_bits
from support.norm import project_call
from support.samples import FULLY_WRITTEN, SMALL, sample
from support.tensors import BF16, ints, pitched

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("fresh_compiler")]


def run_all(given, allocating):
    return [call.run() for call in given] + [call.run_allocating() for call in allocating]


def projection_by_torch(device):
    """Return a call of mtp_project with too many tokens to fuse."""
    with torch.device(device):
        return project_call(BF16, (2, 36, 64, 32), write_back=True)


def test_compiled_calls_give_the_bits_of_eager_ones(device):
    calls = [[sample(name, device) for name in names] for names in (SMALL, FULLY_WRITTEN)]
    calls[1].append(projection_by_torch(device))
    eager = run_all(*([call.clone() for call in group] for group in calls))
    compiled = torch.compile(run_all, fullgraph=True)(*calls)
    for call, expected in zip(compiled, eager, strict=True):
        call.assert_same_bits(expected)


def test_a_projection_by_torch_may_have_a_strided_output(device):
    """Tracing is what could fail, so this skips Inductor's slow code generation."""
    call = projection_by_torch(device)
    call = call.replace(out=pitched(call["out"], 8))
    expected = call.clone().run()
    torch.compile(call.run, fullgraph=True, backend="aot_eager")().assert_same_bits(expected)


def randn(*shape):
    return torch.randn(shape, dtype=BF16)


def attend(q, k_cache, v_cache, lengths):
    return onepass.gqa(q, q[:, :, :2], q[:, :, 2:], k_cache, v_cache, lengths)


def attend_in_layer(q, kv, lengths):
    return attend(q, kv[0], kv[1], lengths)


def attend_detached(q, kv, lengths):
    return attend(q, *kv.detach(), lengths)


def attend_as_flash_attn(q, k_cache, v_cache, lengths):
    keys = q[:, :, :2], q[:, :, 2:]
    return flash_attn.flash_attn_with_kvcache(q, k_cache, v_cache, *keys, cache_seqlens=lengths)


def attend_twice_with_snapshots(q, kv, lengths):
    first = kv.clone()
    attend(q, kv[0], kv[1], lengths)
    second = kv.clone()
    return attend(q, kv[1], kv[0], lengths), first, second


def check_every_layer(step, arguments_in, pool, **options):
    """Require eager's results and writes from one compiled function, on each layer in turn."""
    compiled, expected_pool = torch.compile(step, **{"fullgraph": True} | options), pool.clone()
    for layer in (1, 2, 0):
        results = compiled(*arguments_in(pool[layer]))
        expected = step(*arguments_in(expected_pool[layer]))
        torch.testing.assert_close(results, expected, rtol=0, atol=0)
        assert_same_bits(pool, expected_pool, "pool")


@pytest.mark.usefixtures("default_device")
@pytest.mark.parametrize(
    "options",
    [{}, {"backend": "aot_eager"}, {"backend": "aot_eager", "dynamic": True}],
    ids=["inductor", "aot_eager", "dynamic"],
)
@pytest.mark.parametrize(
    ("step", "caches_in"),
    [
        (attend_in_layer, lambda kv: [kv]),
        (attend, lambda kv: [kv[:, 0], kv[:, 1]]),
        (attend_twice_with_snapshots, lambda kv: [kv]),
    ],
    ids=["layer", "interleaved", "snapshots"],
)
def test_caches_may_be_views_of_a_pool(step, caches_in, options):
    q, lengths, pool = randn(2, 1, 4, 64), torch.tensor([10, 3]), randn(3, 2, 2, 2, 16, 64)
    check_every_layer(step, lambda kv: (q, *caches_in(kv), lengths), pool, **options)


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize(
    ("step", "caches_in"),
    [
        (attend_detached, lambda kv: [kv]),
        (attend_as_flash_attn, lambda kv: kv.transpose(2, 3).unbind()),
    ],
    ids=["detached", "flash_attn"],
)
def test_views_may_be_of_any_kind(step, caches_in, is_inference):
    with torch.inference_mode(is_inference):
        q, lengths, pool = randn(2, 1, 4, 64), torch.tensor([10, 3]), randn(3, 2, 2, 2, 16, 64)
        check_every_layer(step, lambda kv: (q, *caches_in(kv), lengths), pool, backend="aot_eager")


@pytest.mark.usefixtures("default_device")
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("is_split_inside", [True, False], ids=["inside", "outside"])
def test_a_packed_indexer_cache_is_written_in_place(is_split_inside, dynamic):
    keys, lengths, table = randn(2, 3, 128), torch.tensor([5, 9]), torch.tensor([[1], [3]])

    def append(*tensors):
        cache, scales = onepass.split_select_cache(*tensors) if is_split_inside else tensors
        onepass.select_append(keys, cache, lengths, cache_scales=scales, page_table=table)

    pool = torch.randint(100, (3, 4, 16, 132), dtype=torch.uint8)
    arguments_in = (lambda packed: [packed]) if is_split_inside else onepass.split_select_cache
    check_every_layer(append, arguments_in, pool, dynamic=dynamic)


def test_a_written_input_that_overlaps_another_is_refused_or_run_eagerly():
    def step(x, layer):
        return onepass.rms_norm(x, x[0].clone(), 1e-6, residual=layer[2:]), layer * 2

    arguments = (step, lambda layer: (layer[:2], layer), randn(3, 4, 8))
    with pytest.raises(RuntimeError, match="onepass cannot compile a write to an input that overl"):
        check_every_layer(*arguments, backend="aot_eager")
    torch.compiler.reset()
    check_every_layer(*arguments, backend="aot_eager", fullgraph=False)


def test_views_that_are_called_disjoint_share_no_byte():
    buffer, disjoint = torch.zeros(48, dtype=torch.int16), 0

    def random_view():
        whole = buffer.view(torch.uint8) if torch.rand(()) < 0.5 else buffer
        shape, strides = torch.randint(1, 4, (2,)).tolist(), torch.randint(9, (2,)).tolist()
        return whole.as_strided(shape, strides, int(torch.randint(16, ())))

    for _ in range(1000):
        first, second = random_view(), random_view()
        if are_disjoint(first, second):
            disjoint += 1
            buffer.zero_()
            first.fill_(127 if first.itemsize == 1 else -1)
            assert not second.any()
    assert disjoint > 300


def test_no_length_needs_a_graph_of_its_own():
    def step(q, offsets, longest):
        out = flash_attn.flash_attn_varlen_func(q, q, q, offsets, offsets, longest, longest)
        return onepass.swiglu_quant(out.flatten(1), scale_layout="tma_aligned")[1]

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in range(9, 19):
        arguments = randn(length + 2, 4, 64), ints([0, 2, length + 2]), length
        with torch.compiler.set_stance("default" if length == 9 else "fail_on_recompile"):
            assert_same_bits(compiled(*arguments), step(*arguments))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_forward_pass_works_and_its_backward_pass_raises(backend):
    def step(x, weight):
        return x + onepass.rms_norm(x, weight, 1e-6)

    x, weight = randn(2, 8).requires_grad_(), randn(8)
    y = torch.compile(step, fullgraph=True, backend=backend)(x, weight)
    assert torch.equal(y, step(x, weight))
    with pytest.raises(RuntimeError, match="rms_norm: onepass has no backward pass"):
        y.sum().backward()


def test_a_compiled_refusal_is_a_value_error():
    norm = torch.compile(onepass.rms_norm, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="rms_norm: weight: expected"):
        norm(randn(2, 8), randn(16), 1e-6)


@pytest.mark.parametrize("is_functional", [False, True])
def test_an_exported_program_serves_every_layer(is_functional):
    class Step(torch.nn.Module):
        def forward(self, q, kv, lengths):
            return attend_in_layer(q, kv, lengths)

    q, lengths, pool = randn(2, 1, 4, 64), torch.tensor([10, 3]), randn(3, 2, 2, 2, 16, 64)
    expected_pool = pool.clone()
    program = torch.export.export(Step(), (q, pool[1], lengths))
    step = (program.run_decompositions() if is_functional else program).module()
    for layer in (1, 2, 0):
        assert torch.equal(step(q, pool[layer], lengths), Step()(q, expected_pool[layer], lengths))
        assert torch.equal(pool, expected_pool)


@cuda_only
@pytest.mark.usefixtures("default_device")
def test_the_compilers_own_cuda_graphs_replay_writes_to_views():
    q, lengths, pool = randn(2, 1, 4, 64), torch.tensor([10, 3]), randn(3, 2, 2, 2, 16, 64)
    kv, expected_pool = pool[1], pool.clone()
    torch._dynamo.mark_static_address(kv)
    step = torch.compile(attend_in_layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):  # The third call is the first to replay.
        lengths += 1
        assert torch.equal(step(q, kv, lengths), attend_in_layer(q, expected_pool[1], lengths))
        assert torch.equal(pool, expected_pool)
