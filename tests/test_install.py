"""The wheel's contents, assembled from the existing build without compiling anything."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

import onepass

ROOT = Path(__file__).parents[1]
BUILD = Path(os.environ.get("ONEPASS_BUILD_DIR", ROOT / "build"))

# Each library's exports, and what it may link besides the system's libraries.
LIBRARIES = {
    "libonepass.so": (r"(onepass_\w+\n)+", set()),
    "libonepass_torch.so": ("", {"libonepass", "libtorch_cpu"}),
    "libonepass_onnxruntime.so": ("RegisterCustomOps\n", {"libonepass"}),
}
SYSTEM = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+|g?omp)|ld-linux.*")

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not (BUILD / "cmake_install.cmake").exists(), reason=f"no build in {BUILD}"),
]


def output_of(*command, **options):
    return subprocess.check_output(command, text=True, **options)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Take the build backend's two steps apart: copy the package, and install the libraries."""
    folder = tmp_path_factory.mktemp("install")
    code = f"import scikit_build_core.build as b; b.build_wheel({str(folder)!r})"
    output_of(sys.executable, "-c", code, cwd=ROOT, env=os.environ | {"SKBUILD_WHEEL_CMAKE": "0"})
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    output_of(cmake, "--install", BUILD, "--component", "python", "--prefix", folder / "site")
    return folder / "site"


@pytest.fixture(params=LIBRARIES)
def library(request, site):
    path = site / "onepass" / "lib" / request.param
    if "onnxruntime" in path.name and not (BUILD / "integrations" / "onnxruntime").exists():
        pytest.skip("built without ONNX Runtime's headers")
    return path


def test_it_holds_the_package_and_nothing_else(site):
    def names(folder, pattern):
        return {str(path.relative_to(folder)) for path in folder.rglob(pattern) if path.is_file()}

    files, sources = names(site / "onepass", "*"), names(ROOT / "python" / "onepass", "*.py")
    built = {f"lib/{name}" for name in (*LIBRARIES, "cuda_runtime.txt")}
    assert files - built == sources | {"py.typed"}
    assert set(site.iterdir()) == {
        site / "onepass",
        site / f"onepass-{onepass.__version__}.dist-info",
    }


def test_it_needs_only_torch_and_provides_the_command_and_the_plugin(site):
    (distribution,) = metadata.distributions(path=[str(site)])
    assert [need for need in distribution.requires if "extra" not in need] == ["torch>=2.10"]
    assert {(each.group, each.name, each.value) for each in distribution.entry_points} == {
        ("console_scripts", "onepass", "onepass.cli:main"),
        ("sglang.srt.plugins", "onepass", "onepass.engines.sglang:register"),
        ("vllm.general_plugins", "onepass", "onepass.engines.vllm:register"),
    }


def test_a_library_exports_only_its_entry_points(library):
    symbols = output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", library)
    assert re.fullmatch(LIBRARIES[library.name][0], symbols)


def test_a_library_links_no_cuda_and_names_no_folder(library):
    dynamic = output_of("readelf", "--dynamic", library)
    needed = re.findall(r"\(NEEDED\).*\[(.+)\.so.*\]", dynamic)
    assert {name for name in needed if not SYSTEM.fullmatch(name)} == LIBRARIES[library.name][1]
    assert set(re.findall(r"PATH\).*\[(.*)\]", dynamic)) <= {"$ORIGIN"}


def test_it_runs_outside_the_checkout(site, tmp_path):
    code = """
import onepass.cli, torch
assert onepass.top_k(torch.tensor([[1.0, 3.0, 2.0]]), 1).item() == 1
onepass.cli.main(["info"])
print(open("/proc/self/maps").read())
"""
    # -S skips the hook by which an editable install redirects the import to the checkout.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), *sys.path])}
    output = output_of(sys.executable, "-S", "-B", "-c", code, cwd=tmp_path, env=environment)
    assert re.search(r"^cuda-runtime +(none|\d+\.\d+)$", output, re.MULTILINE)
    loaded = {Path(path).parent for path in re.findall(r"/\S+/libonepass\w*\.so", output)}
    assert loaded == {site / "onepass" / "lib"}
