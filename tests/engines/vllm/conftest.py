import os
from pathlib import Path

import pytest

from engines.vllm.runs import Launcher


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    if not (packages := os.environ.get("ONEPASS_VLLM_PACKAGES")):
        pytest.skip("needs vLLM: make test VLLM=.venv/vllm")
    launcher = Launcher(Path(packages).resolve(strict=True), tmp_path_factory)
    yield launcher
    launcher.close()
