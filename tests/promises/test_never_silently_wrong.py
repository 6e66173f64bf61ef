"""Promise 8: autograd, the compiler and the allocator never make a mistake look like a result.

What bad lengths, slots and indices do is in test_in_bounds.py and ops/errors.
"""

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.autograd import forward_ad

from support.compare import assert_same_bits
from support.samples import SMALL, WITH_OUTPUTS, sample
from support.used_memory import UsedMemory, storage_bytes

each_sample = pytest.mark.parametrize("name", SMALL)
_LAYERS = 3
_ALIGNMENT = 256


def written(call):
    return {name: call[name] for name in call.tensors if name in call.outputs + call.updates}


def first_float_input(call):
    inputs = (name for name in call.tensors if name not in call.outputs)
    return next(name for name in inputs if call[name].is_floating_point())


def with_gradient(call):
    """Return the call with one input computed from a leaf that requires grad."""
    name = first_float_input(call)
    return call.replace(**{name: call[name].detach().requires_grad_().clone()})


@each_sample
def test_a_forward_pass_works_and_its_backward_pass_raises(device, name):
    expected = sample(name, device)
    call = with_gradient(expected.clone()).run()
    call.map(torch.detach).assert_same_bits(expected.run())
    for result in written(call).values():
        if result.is_floating_point():
            with pytest.raises(RuntimeError, match="onepass has no backward pass"):
                result.backward(torch.empty_like(result))


@each_sample
def test_a_tangent_is_refused(name):
    call = sample(name, "cpu")
    before, argument = call.clone(), first_float_input(call)
    primal = call[argument].clone()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no derivatives"):
        call.replace(**{argument: forward_ad.make_dual(primal, primal.clone())}).run()
    call.assert_same_bits(before)


@each_sample
def test_exactly_the_written_tensors_get_a_new_version(device, name):
    call = sample(name, device).clone()
    versions = {argument: tensor._version for argument, tensor in call.tensors.items()}
    call.run()
    changed = {arg for arg, tensor in call.tensors.items() if tensor._version > versions[arg]}
    assert changed == written(call).keys()


@each_sample
def test_a_lazily_negated_input_counts_with_its_sign(name):
    expected = sample(name, "cpu")
    call = expected.clone()
    inputs = (arg for arg in call.tensors.keys() - written(call) if call[arg].dtype.itemsize > 1)
    negated = {arg: torch._neg_view(-call[arg]) for arg in inputs}
    call.replace(**negated).run()
    for argument, tensor in written(expected.run()).items():
        assert_same_bits(call[argument], tensor, argument, any_nan=True)


@pytest.mark.parametrize("name", WITH_OUTPUTS)
def test_a_result_holds_nothing_of_what_its_memory_held(device, name):
    """That includes the gaps between its elements, which torch.save writes too."""
    call = sample(name, device)
    results = []
    for byte in (0x11, 0x22):
        copy = call.clone()
        with UsedMemory(byte):
            results.append(copy.run_allocating())
    for output in call.outputs:
        assert_same_bits(*(storage_bytes(result[output]) for result in results), output)


@each_sample
def test_meta_tensors_give_the_layouts_of_real_ones(name):
    call = sample(name, "cpu")
    meta = call.map(lambda tensor: tensor.to("meta")).run()
    if name in WITH_OUTPUTS:
        meta, call = meta.run_allocating(), call.run_allocating()
    for output in call.outputs:
        assert meta[output].is_meta
        assert (meta[output].shape, meta[output].stride(), meta[output].dtype) == (
            (call[output].shape, call[output].stride(), call[output].dtype)
        )


@each_sample
def test_one_meta_tensor_among_real_ones_is_refused(name):
    call = sample(name, "cpu")
    argument = first_float_input(call)
    with pytest.raises(ValueError, match="expected a meta tensor"):
        call.replace(**{argument: call[argument].to("meta")}).run()


class Pooled:
    """A call whose written tensors, whatever their types, lie in a layer of one pool of bytes."""

    def __init__(self, call):
        self.call = call
        self.places, size = {}, 0
        for name, tensor in written(call).items():
            nbytes = tensor.untyped_storage().nbytes()
            self.places[name] = (size, size + nbytes, tensor.dtype, tensor.shape, tensor.stride())
            size += nbytes + -nbytes % _ALIGNMENT
        self.pool = tensor.new_zeros((_LAYERS, size), dtype=torch.uint8)
        for layer in self.pool:
            for name, view in self.views(layer).items():
                view.copy_(call[name])

    def views(self, layer):
        return {
            name: layer[start:end].view(dtype).as_strided(shape, strides)
            for name, (start, end, dtype, shape, strides) in self.places.items()
        }


def run_on_views(pooled, views):
    for each, its_views in zip(pooled, views, strict=True):
        each.call.replace(**its_views).run()


def run_on_layers(pooled, layers):
    run_on_views(pooled, [each.views(layer) for each, layer in zip(pooled, layers, strict=True)])


@pytest.mark.heavy
@pytest.mark.usefixtures("fresh_compiler")
@pytest.mark.parametrize("are_made_inside", [True, False], ids=["inside", "outside"])
def test_compiled_calls_write_to_views_where_eager_ones_do(device, are_made_inside):
    """One compiled graph serves every layer, and copies none."""
    calls = [sample(name, device) for name in SMALL]
    compiled, eager = ([Pooled(call) for call in calls] for _ in range(2))
    step = torch.compile(run_on_layers if are_made_inside else run_on_views, fullgraph=True)

    def run_compiled(layer):
        layers = [each.pool[layer] for each in compiled]
        step(compiled, layers if are_made_inside else [*map(Pooled.views, compiled, layers)])

    def check(layer):
        run_on_layers(eager, [each.pool[layer] for each in eager])
        for name, actual, expected in zip(SMALL, compiled, eager, strict=True):
            assert_same_bits(actual.pool, expected.pool, name)

    _, (code,) = run_and_get_code(run_compiled, 1)
    assert "writable.default(" not in code
    assert "empty_strided_" not in code.partition("def call(")[2]
    check(1)
    for layer in (2, 0):
        with torch.compiler.set_stance("fail_on_recompile"):
            run_compiled(layer)
        check(layer)


@pytest.mark.heavy
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_call_serves_any_number_of_tokens():
    """The compiler raises if it must fix the size of an axis that is marked as dynamic."""
    calls = [sample(name, "cpu") for name in WITH_OUTPUTS]
    expected = [call.clone().run_allocating() for call in calls]
    for call in calls:
        torch._dynamo.mark_dynamic(call[first_float_input(call)], 0)
    step = torch.compile(
        lambda: [call.run_allocating() for call in calls], fullgraph=True, backend="aot_eager"
    )
    for actual, eager in zip(step(), expected, strict=True):
        actual.assert_same_bits(eager)
