"""Bad values, which the CPU refuses at once and a GPU reports afterwards."""

import contextlib

import pytest
import torch

import onepass


@contextlib.contextmanager
def reported(device, pattern):
    """Require that the block's last call meets a bad value whose message matches ``pattern``.

    On the CPU that call raises, which ends the block. On a GPU it runs, and leaves its results.
    """
    if torch.device(device).type == "cpu":
        with pytest.raises(ValueError, match=pattern):
            yield
        return
    yield
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match=f"an earlier call .*{pattern}"):
        onepass.check_bad_values()
