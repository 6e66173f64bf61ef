import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def _no_cudnn():
    """Spare the stock models cuDNN, which makes a plan for each new cache length."""
    backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(backends), torch.backends.cudnn.flags(enabled=False):
        yield
