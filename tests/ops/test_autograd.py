"""Where autograd meets a write in place. tests/promises has what holds for every operation."""

import pytest
import torch

import onepass
from support.norm import project_call
from support.tensors import BF16


def randn(*shape):
    return torch.randn(shape, dtype=BF16)


def norm(x, **options):
    return onepass.rms_norm(x, torch.ones(8, requires_grad=True), 1e-6, **options)


def test_a_gradient_that_needs_the_old_residual_raises():
    weight, residual = randn(2, 8).requires_grad_(), randn(2, 8)
    loss = (weight * residual).sum()
    with torch.no_grad():
        norm(randn(2, 8), residual=residual)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("kind", ["a leaf", "a view of a leaf", "an inference tensor"])
def test_what_torch_would_not_write_is_left_alone(kind):
    with torch.inference_mode(kind == "an inference tensor"):
        residual = torch.zeros(2, 8, dtype=BF16, requires_grad="leaf" in kind)
    residual = residual[:] if "view" in kind else residual
    with pytest.raises(RuntimeError, match="rms_norm: cannot write to"):
        norm(randn(2, 8), residual=residual)
    assert not residual.any()
    with torch.no_grad():
        norm(randn(2, 8), residual=residual)
    assert residual.any()


def test_the_parts_of_a_tensor_may_be_written_again_and_again():
    x, residual = randn(2, 2, 8)
    expected = residual + x + x
    for _ in range(2):
        norm(x, residual=residual)
    assert torch.equal(residual, expected)
    with pytest.raises(RuntimeError, match="no backward pass"):
        residual.sum().backward()


def test_a_projection_by_torch_has_no_backward_pass_either():
    call = project_call(BF16, (72, 64, 32))
    expected = call.clone().run()["out"]
    out = call.replace(weight=call["weight"].clone().requires_grad_()).run_allocating()["out"]
    assert torch.equal(out, expected)
    with pytest.raises(RuntimeError, match="no backward pass"):
        out.sum().backward()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.grad(lambda x: (x + f(x)).sum())(x),
        lambda f, x: torch.func.jvp(f, (x,), (x,)),
        lambda f, x: torch.func.vmap(f)(x),
    ],
    ids=["grad", "jvp", "vmap"],
)
def test_function_transforms_raise(transform):
    with pytest.raises(RuntimeError):
        transform(lambda x: onepass.rms_norm(x, torch.ones(8), 1e-6), randn(2, 8))
