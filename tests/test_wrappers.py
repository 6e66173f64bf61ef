"""What Python adds to the C library: argument order, early checks, and errors' types and names."""

import ast
import inspect
import sys

import pytest
import torch

import onepass
from onepass import _native
from onepass._operators import ops, public_functions

HUGE = 2**40
MATRIX = torch.zeros(2, 8)

# An argument, and the field that it may be passed as although their names differ.
SYNONYMS = {
    ("None", "scales"),
    ("codes", "out"),
    ("dtype", "activation_dtype"),
    ("out", "indices"),
    ("values", "x"),
    ("x", "out"),
    # The first turn of linear's loop over its weights.
    ("values", "weight_0"),
    ("scales", "scales_0"),
    ("biases[index]", "bias_0"),
    ("results[index]", "out_0"),
}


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


def type_of_error(call):
    with pytest.raises((ValueError, RuntimeError)) as error:
        call()
    return error.type


def refused():
    onepass.top_k(MATRIX, 8, out=MATRIX.long())


def unsupported():
    onepass.top_k(torch.zeros(1, 2**22 + 1), 1)


def mistyped():
    """PyTorch refuses this call before it reaches the binding."""
    onepass.top_k(MATRIX, 1, starts="0")


def test_an_error_has_the_type_of_its_status_and_no_later_one_inherits_it():
    calls = (refused, mistyped, unsupported, mistyped, refused)
    kinds = [ValueError, RuntimeError, onepass.UnsupportedError, RuntimeError, ValueError]
    assert [type_of_error(call) for call in calls] == kinds


def fail(message):
    raise RuntimeError(message)


@pytest.mark.parametrize("message", ["gqa: q: expected 1, got 2", "gqa: out of memory"])
def test_the_text_of_an_error_does_not_decide_its_type(message):
    assert type_of_error(lambda: _native.call_kernel(fail, [message])) is RuntimeError


@pytest.mark.parametrize(
    ("failure", "kind"),
    [
        ((3, 0, 0), RuntimeError),
        ((5, 0, 0), ValueError),
        ((3, 1, 64), torch.OutOfMemoryError),
    ],
    ids=["cuda-error", "earlier-bad-value", "no-workspace"],
)
def test_a_failure_that_needs_a_gpu_has_its_own_type(monkeypatch, failure, kind):
    monkeypatch.setattr(_native, "_take_failure", lambda: failure)
    monkeypatch.setattr(torch, "empty", lambda *_, **__: None)  # The second request finds room.
    with pytest.raises(kind, match=r"^why$") as error:
        _native.call_kernel(fail, ["why"])
    assert error.type is kind


def tree_of(function):
    return ast.parse(inspect.getsource(function)).body[0]


def resolved(node, function):
    """Return the expression that ``function`` assigns or adds to a name, or any other node."""
    if not isinstance(node, ast.Name):
        return node
    (value,) = (
        statement.value
        for statement in ast.walk(tree_of(function))
        if (isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == node.id)
        or (isinstance(statement, ast.AugAssign) and ast.unparse(statement.target) == node.id)
    )
    return value


def names_of(arguments, function):
    """Yield the name of each variable or attribute, looking into what is unpacked with a star."""
    for argument in arguments:
        if not isinstance(argument, ast.Starred):
            yield ast.unparse(argument).rpartition(".")[2]
        elif isinstance(group := resolved(argument.value, function), ast.Call):
            helper = function.__globals__[group.func.id]
            yield from names_of(tree_of(helper).body[-1].value.elts, helper)
        else:
            yield from names_of(group.elts, function)


def calls_of_run_op(function):
    calls = (node for node in ast.walk(tree_of(function)) if isinstance(node, ast.Call))
    return [call for call in calls if ast.unparse(call.func) == "run_op"]


@pytest.mark.parametrize("name", sorted(function.__name__ for function in public_functions))
def test_arguments_are_passed_in_the_order_of_the_table(name):
    """They go by position, and two neighbours of one type could be swapped without an error."""
    function = getattr(onepass, name)
    (call,) = calls_of_run_op(function)
    passed = list(names_of(call.args[1:], function))
    choice = resolved(call.args[0], function)
    for op in (choice.body, choice.orelse) if isinstance(choice, ast.IfExp) else (choice,):
        fields = getattr(ops, op.attr).kernel._schema.arguments
        assert all(field.has_default_value() for field in fields[len(passed) :])
        pairs = zip(passed, [field.name for field in fields[: len(passed)]], strict=True)
        assert [pair for pair in pairs if pair[0] != pair[1] and pair not in SYNONYMS] == []


def test_every_function_that_runs_an_operator_is_marked_as_an_operation():
    modules = [module for name, module in sys.modules.items() if name.startswith("onepass.")]
    functions = {value for m in modules for value in vars(m).values() if inspect.isfunction(value)}
    assert {f for f in functions if "run_op" in f.__code__.co_names} == public_functions
