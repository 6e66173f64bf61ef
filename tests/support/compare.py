"""Comparisons that judge the worst element or row, never an average."""

import torch

FLOAT32_ERROR = 2.0**-16
"""The relative error allowed for a float32 computation: 1/32 of float16's rounding error."""

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor):
    """View a tensor as integers of the same size."""
    return tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])


def _assert_all(good, actual, expected, name):
    if not good.all():
        bad = (~good).nonzero()
        first = tuple(bad[0].tolist())
        raise AssertionError(
            f"{name}: {len(bad)} of {good.numel()} elements are wrong; at {first}, "
            f"expected {expected[first].item()}, got {actual[first].item()}"
        )


def assert_same_bits(actual, expected, name="result", *, any_nan=False):
    """Require identical bits, in the sign of zero too and, unless ``any_nan``, in NaNs."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), name
    good = bits(actual) == bits(expected)
    if any_nan:
        good |= actual.float().isnan() & expected.float().isnan()
    _assert_all(good, actual, expected, name)


def assert_equal(actual, expected, name="result"):
    """Require equal values, with NaN equal to NaN. ``expected`` broadcasts, and may be a list."""
    actual = actual.double()
    expected = torch.as_tensor(expected, dtype=torch.float64, device=actual.device)
    expected = expected.expand_as(actual)
    good = (actual == expected) | (actual.isnan() & expected.isnan())
    _assert_all(good, actual, expected, name)


def assert_rounded(actual, exact, slack=None, name="result"):
    """Require each element to be the rounding of some value within ``slack`` of ``exact``.

    The default slack is float32's error, so that one rounding too many or too few shows.
    """
    assert actual.shape == exact.shape, name
    if slack is None:
        slack = FLOAT32_ERROR * exact.nan_to_num().abs()
    low, high = ((exact + shift).to(actual.dtype).float() for shift in (-slack, slack))
    actual = actual.float()
    good = ((low <= actual) & (actual <= high)) | (actual.isnan() & exact.isnan())
    _assert_all(good, actual, exact, name)


def assert_rows_close(actual, expected, steps):
    """Require each row's error to be within ``steps`` epsilons of ``actual``'s type, in L2 norm.

    This is for comparing with code that rounds in other places than ours.
    """
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1)
    assert error.max().item() <= steps * torch.finfo(actual.dtype).eps
