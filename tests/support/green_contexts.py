"""Green contexts of GPU 0, which each have a part of its multiprocessors."""

import contextlib

import torch
from cuda.bindings import driver

# CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING, whose enum's name depends on the release.
SCATTERED = 1


def checked(result):
    """Return what a function of the driver gives besides its status, which must be success."""
    status, *values = result
    assert status == driver.CUresult.CUDA_SUCCESS, status
    return values[0] if len(values) == 1 else values


def green_contexts(multiprocessors, count=1, flags=0):
    """Return disjoint contexts of that size. They last as long as the process."""
    torch.cuda.synchronize()  # Starts the driver and the primary context.
    device = checked(driver.cuDeviceGet(0))
    kind = driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM
    whole = checked(driver.cuDeviceGetDevResource(device, kind))
    parts, made, _ = checked(
        driver.cuDevSmResourceSplitByCount(count, whole, flags, multiprocessors)
    )
    assert made == count
    descriptors = [checked(driver.cuDevResourceGenerateDesc([part], 1)) for part in parts[:count]]
    with_default_stream = int(driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    return [
        checked(driver.cuGreenCtxCreate(descriptor, device, with_default_stream))
        for descriptor in descriptors
    ]


def green_stream(multiprocessors, flags=0):
    """Return a stream of a new green context, for use while the primary context is current."""
    (green,) = green_contexts(multiprocessors, flags=flags)
    non_blocking = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
    stream = checked(driver.cuGreenCtxStreamCreate(green, non_blocking, 0))
    return torch.cuda.ExternalStream(int(stream))


@contextlib.contextmanager
def current(green):
    """Make a green context current, so that the default stream is its own."""
    context = checked(driver.cuCtxFromGreenCtx(green))
    checked(driver.cuCtxPushCurrent(context))
    try:
        yield
        assert int(checked(driver.cuCtxGetCurrent())) == int(context)
    finally:
        checked(driver.cuCtxPopCurrent())
