"""How far two backends' results may lie apart. Poison and infinities must have the same bits."""

import torch

from onepass.fp8 import GROUP_SIZE
from support.backends import on_cpu
from support.compare import FLOAT32_ERROR, assert_same_bits, bits

# Two errors of FLOAT32_ERROR tip at most this share of the roundings to float16.
TIPPED_SHARE = 1 / 16
_SMALLEST_E4M3 = 2.0**-9


def compare_bits(call, run):
    """The comparison for operations that have one right answer."""
    actual, expected = run(call), on_cpu(call)
    for name in call.outputs + call.updates:
        if call.get(name) is not None:
            assert_same_bits(actual[name], expected[name], name)


def differs(actual, expected):
    return bits(actual) != bits(expected)


def _finite(tensor):
    return tensor.float().nan_to_num(0, 0, 0)


def _assert_bounded(errors, bounds, name):
    excess = (errors / bounds).nan_to_num(torch.inf, torch.inf).where(errors != 0, 0)
    if excess.numel() and excess.max() > 1:
        worst = tuple(int(index) for index in torch.unravel_index(excess.argmax(), excess.shape))
        raise AssertionError(
            f"{name}: {int((excess > 1).sum())} of {excess.numel()} are too far from the CPU's; "
            f"at {worst}, by {errors[worst]:.3g}, which is {excess[worst]:.3g} times the bound"
        )


def _errors(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    return (actual.float() - expected.float()).abs_().masked_fill_(~differs(actual, expected), 0)


def _steps(expected):
    """Return at least the distance from each element to the next of its type."""
    info = torch.finfo(expected.dtype)
    return _finite(expected).abs_().clamp_(min=info.tiny).mul_(info.eps)


def _typical(expected):
    return _finite(expected).square_().mean(-1, keepdim=True).sqrt_()


def _assert_few(tipped, share, spare, name):
    count, most = int(tipped.sum()), int(share * tipped.numel()) + spare
    assert count <= most, f"{name}: {count} of {tipped.numel()} round another way than the CPU's"


def assert_within(actual, expected, slack, name, steps=1):
    """Require each element to be within ``slack`` and some steps of its type."""
    _assert_bounded(_errors(actual, expected), steps * _steps(expected) + slack, name)


def assert_rounded_alike(
    actual, expected, name, *, roundings=1, noise=FLOAT32_ERROR, share=TIPPED_SHARE
):
    """Require results that differ only where float32's error tips a rounding, in a small ``share``.

    An element that cancels may also be off by ``noise`` times its row's root mean square. An
    earlier rounding that tips moves its own element and, through a norm, the rest of its row.
    """
    if differs(actual, expected).any():
        assert_within(actual, expected, noise * _typical(expected), name, 3 * roundings - 2)
        tipped = (_errors(actual, expected) != 0)[expected.isfinite()]
        _assert_few(tipped, share, 3 if roundings == 1 else 32, name)


def assert_rows_within(actual, expected, error, name, *, least_size=0.0):
    """Require each row's L2 error to be within ``error`` of its length, or of ``least_size``.

    Returns each row's relative error.
    """
    errors = _errors(actual, expected).norm(dim=-1)
    sizes = _finite(expected).norm(dim=-1).clamp(min=least_size)
    _assert_bounded(errors, error * sizes, f"rows of {name}")
    return (errors / sizes).nan_to_num(0)


def _unpacked(scales, groups):
    """Return float32 scales, and the spare bytes of packed ones."""
    if scales.dtype != torch.int32:
        return scales, scales[..., :0]
    exponents = torch.stack([scales >> shift & 0xFF for shift in range(0, 32, 8)], -1).flatten(-2)
    return (exponents[..., :groups] << 23).view(torch.float32), exponents[..., groups:]


def assert_codes_alike(actual, expected, dtype, *, ue8m0, noise=0.0, share=TIPPED_SHARE):
    """The same for pairs of FP8 codes and scales, of values that were rounded to ``dtype``."""
    (codes, scales), (cpu_codes, cpu_scales) = actual, expected
    if not (differs(codes, cpu_codes).any() or differs(scales, cpu_scales).any()):
        return
    groups = codes.shape[-1] // GROUP_SIZE
    (scales, spare), (cpu_scales, cpu_spare) = (_unpacked(s, groups) for s in (scales, cpu_scales))
    assert_same_bits(spare, cpu_spare, "spare exponents")

    drift = 4 * torch.finfo(dtype).eps + noise
    errors, sizes = _errors(scales, cpu_scales), _finite(cpu_scales)
    _assert_bounded(errors, sizes * (1 if ue8m0 else drift), "scales")
    _assert_few(errors > FLOAT32_ERROR * sizes, share, 2, "scales")

    codes, cpu_codes = (each.unflatten(-1, (groups, GROUP_SIZE)) for each in (codes, cpu_codes))
    is_rescaled = (errors > FLOAT32_ERROR * sizes)[..., None]
    is_tipped = differs(codes, cpu_codes)
    _assert_few(is_tipped & ~is_rescaled, share, 3, "codes")
    ratios = (scales / cpu_scales).where(errors != 0, 1)[..., None]
    errors = (codes.float() * ratios - cpu_codes.float()).abs().where(is_tipped | is_rescaled, 0)
    slack = 2 * _SMALLEST_E4M3 + noise * _typical(cpu_codes)
    _assert_bounded(errors, (1 + 16 * drift) * _steps(cpu_codes) + slack, "codes")


def assert_outputs_alike(actual, expected, dtype, roundings=1):
    """Judge the ``out`` of a norm or SwiGLU, with its ``scales`` if it is quantised."""
    if "scales" in actual.outputs:
        assert_codes_alike(actual.out, expected.out, dtype, ue8m0=actual["ue8m0"])
    else:
        assert_rounded_alike(actual["out"], expected["out"], "out", roundings=roundings)


def assert_attention_alike(actual, expected, dtype, score_error=0.0):
    """Judge ``out`` and any statistics, where the GPU's scores may be off by ``score_error``.

    Rounding the weights to ``dtype`` moves a row by up to an epsilon, as does rounding the result.
    That is relative to a row that does not cancel, and the fewer its channels, the more one can.
    """
    out, cpu_out = actual["out"], expected["out"]
    channels = out.shape[-1]
    error = (2 * torch.finfo(dtype).eps + score_error) * (1 + 20 / channels)
    # Beside a high sink, float32's error on values of about 1 is all that counts. Zeros are exact.
    least_size = FLOAT32_ERROR * channels**0.5 / error * (cpu_out != 0).any(-1)
    assert_rows_within(out, cpu_out, error, "out", least_size=least_size)
    for name in ("log_sum_exp", "max_scores"):
        if actual.get(name) is not None:
            slack = score_error + 4 * FLOAT32_ERROR * (1 + _finite(expected[name]).abs())
            assert_within(actual[name], expected[name], slack, name)


def rounded_score_error(dtype, scale, channels):
    """Return nine standard deviations of what one more rounding of q or k does to a score."""
    return 2 * torch.finfo(dtype).eps * abs(scale) * channels**0.5
