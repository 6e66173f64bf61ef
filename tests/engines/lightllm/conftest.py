import os
from pathlib import Path

import pytest

from engines.lightllm.runs import Launcher


@pytest.fixture(scope="session")
def lightllm_paths():
    """LightLLM's checkout, and the folder of its dependencies."""
    if not (sources := os.environ.get("ONEPASS_LIGHTLLM_SOURCES")):
        pytest.skip("needs a checkout of LightLLM: make test LIGHTLLM=folder")
    packages = os.environ["ONEPASS_LIGHTLLM_PACKAGES"]
    return [Path(each).resolve(strict=True) for each in (sources, packages)]


@pytest.fixture(scope="session")
def launcher(lightllm_paths, tmp_path_factory):
    launcher = Launcher(lightllm_paths, tmp_path_factory)
    yield launcher
    launcher.close()
