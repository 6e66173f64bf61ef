"""What Python adds to the C library's errors: their type, its own names, and early checks."""

import pytest
import torch

import onepass
from onepass._native import call_kernel

HUGE = 2**40
MATRIX = torch.zeros(2, 8)


def select_keys(k=1, **options):
    q, cache = torch.zeros(1, 1, 1, 128).half(), torch.zeros(1, 8, 128).half()
    lengths = torch.tensor([8])
    return onepass.select_keys(q, q[..., 0], cache, lengths, k, listing="tokens", **options)


def fp8_gate_up(*, x_type=torch.bfloat16, weight_type=torch.float8_e4m3fn, **options):
    gate_up = torch.zeros(256, 128, dtype=weight_type), torch.ones(2, 1)
    return onepass.fp8_gate_up(torch.zeros(1, 128, dtype=x_type), gate_up, **options)


@pytest.mark.parametrize(
    ("call", "subject"),
    [
        (lambda: onepass.top_k(MATRIX, HUGE), "top_k: k"),
        (lambda: onepass.mask_to_indices(MATRIX, HUGE), "mask_to_indices: capacity"),
        (lambda: select_keys(HUGE), "select_keys: k"),
        (lambda: select_keys(pool_size=HUGE), "select_keys: pool_size"),
    ],
)
def test_a_huge_size_is_refused_before_it_is_allocated(call, subject):
    with pytest.raises(ValueError, match=rf"^{subject}: expected \d to \d+, got {HUGE}$"):
        call()


@pytest.mark.parametrize(
    ("call", "ending"),
    [
        (lambda: onepass.top_k(MATRIX, 8, out=MATRIX.long()), "(in Python, indices is out)"),
        (lambda: onepass.top_k(MATRIX, 8, out=MATRIX.double()), "(in Python, indices is out)"),
        (lambda: fp8_gate_up(dtype=torch.float16), "(in Python, activation_dtype is dtype)"),
        (lambda: fp8_gate_up(weight_type=torch.int8), "(in Python, gate_up_weight is gate_up[0])"),
        (lambda: fp8_gate_up(x_type=torch.int8), "got int8"),
    ],
)
def test_an_error_gives_the_python_name_where_that_differs(call, ending):
    with pytest.raises(ValueError, match="expected") as error:
        call()
    assert str(error.value).endswith(ending)


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("gqa: seq_lens[1]: expected 0 to 256, got 300", ValueError),
        ("gqa: could not launch a kernel: out of memory", torch.OutOfMemoryError),
        ("onepass: could not allocate a workspace of 64 bytes on cpu", torch.OutOfMemoryError),
        ("gqa: could not launch a kernel: unspecified launch failure", RuntimeError),
    ],
)
def test_an_error_has_its_own_type_whatever_torch_makes_of_it(message, kind):
    def op():
        raise RuntimeError(message)

    with pytest.raises(kind) as error:
        call_kernel(op, ())
    assert (error.type, str(error.value)) == (kind, message)
