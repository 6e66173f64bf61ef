"""Builds the library from a copy of its sources that has every fault."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from faults.table import FAULTS

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = "libonepass.so"
_SOURCES = ("CMakeLists.txt", "cmake/**/*", "include/**/*", "integrations/**/*", "src/**/*")
_HOPPER = "-DONEPASS_CUDA_ARCHS=90"


def faulty_sources():
    """Return the contents of the files that the build reads, by their paths from the root."""
    paths = (path for pattern in _SOURCES for path in ROOT.glob(pattern) if path.is_file())
    sources = {path.relative_to(ROOT): path.read_bytes() for path in paths}
    for name, fault in FAULTS.items():
        path, old = Path("src/ops", fault.file), fault.old.encode()
        if (count := sources[path].count(old)) != 1:
            raise ValueError(
                f"{name}: expected its old text once in {path}, found it {count} times"
            )
        sources[path] = sources[path].replace(old, fault.new.encode())
    return sources


def copy_sources(copy):
    """Bring a copy up to date. Files that are right keep their times, so a rebuild is short."""
    sources = {copy / path: contents for path, contents in faulty_sources().items()}
    for stale in {path for path in copy.rglob("*") if path.is_file()} - sources.keys():
        stale.unlink()
    for path, contents in sources.items():
        if not path.exists() or path.read_bytes() != contents:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contents)


def build(folder, jobs):
    copy, objects = folder / "sources", folder / "objects"
    copy_sources(copy)
    # The virtual environment has cmake and ninja, whether or not it is active.
    tools = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for arguments in (
        ["-S", copy, "-B", objects, "-G", "Ninja", "-DONEPASS_CUDA=ON", _HOPPER],
        ["--build", objects, "--target", "onepass", "--parallel", str(jobs)],
    ):
        subprocess.run(["cmake", *arguments], env=tools, check=True)
    shutil.copy(objects / LIBRARY, folder / LIBRARY)
