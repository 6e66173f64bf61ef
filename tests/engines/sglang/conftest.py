import os
from pathlib import Path

import pytest

from engines.sglang.runs import Launcher


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    if not (packages := os.environ.get("ONEPASS_SGLANG_PACKAGES")):
        pytest.skip("needs SGLang: make test SGLANG=.venv/sglang")
    launcher = Launcher(Path(packages).resolve(strict=True), tmp_path_factory)
    yield launcher
    launcher.close()
