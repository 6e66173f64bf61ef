"""The rules of docs/architecture.md on what a source may include."""

import re
from pathlib import Path

import pytest

SRC = Path(__file__).parents[1] / "src"
SOURCES = sorted(path.relative_to(SRC) for path in SRC.rglob("*.*"))

LAYERS = [
    ["core"],
    ["math"],
    ["runtime", "device"],
    ["ops/common"],
    ["ops/matmul", "ops/attention/common"],
    ["ops/attention/few_rows", "ops/attention/mid_rows", "ops/attention/many_rows"],
    ["ops/attention/gather"],
]
"""From the bottom up. Every other folder is an operation's or a family's, and lies on top."""

SIDEWAYS = {("device", "runtime")}
SUFFIXES = ["", "_sm90", "_sm90a"]
"""The levels of instructions. ``_sm80`` and ``_sm8x`` have those of the first."""

INSTRUCTIONS = {
    "_sm90": r"mbarrier\.|cp\.async\.bulk|stmatrix|elect\.sync|%cluster|barrier\.cluster|mapa\.",
    "_sm90a": r"wgmma\.|setmaxnreg",
}


def text_of(source):
    return (SRC / source).read_text(encoding="utf-8")


def includes(source):
    names = re.findall(r'#include "(.+)"', text_of(source))
    return [Path(name) for name in names if (SRC / name).exists()]


def folder_of(source):
    depth = 1 if source.parts[0] != "ops" else 3 if source.parts[1] == "attention" else 2
    return "/".join(source.parts[:depth])


def layer_of(folder):
    return next((at for at, layer in enumerate(LAYERS) if folder in layer), len(LAYERS))


def may_include(source, header):
    own, other = folder_of(source), folder_of(header)
    return own == other or layer_of(other) < layer_of(own) or (own, other) in SIDEWAYS


def level_of(source):
    return max(at for at, suffix in enumerate(SUFFIXES) if source.stem.endswith(suffix))


def level_needed(source):
    """Return the least architecture for a file's own instructions and for what it includes."""
    if Path("device/arch.cuh") in includes(source):  # Its instructions have fallbacks.
        return max(map(level_of, includes(source)))
    assembly = "".join(re.findall(r'"(?:[^"\\\n]|\\.)*"', text_of(source)))
    own = [SUFFIXES.index(name) for name, used in INSTRUCTIONS.items() if re.search(used, assembly)]
    return max([0, *own, *map(level_of, includes(source))])


def test_includes_point_down():
    pairs = [(source, header) for source in SOURCES for header in includes(source)]
    assert len(pairs) > len(SOURCES)
    assert [pair for pair in pairs if not may_include(*pair)] == []


@pytest.mark.parametrize(
    ("source", "header"),
    [
        ("core/a.h", "ops/common/b.h"),
        ("ops/norm/a.h", "ops/ffn/b.h"),
        ("ops/attention/gqa/a.h", "ops/attention/sparse/b.h"),
        ("ops/attention/common/a.h", "ops/attention/few_rows/b.h"),
    ],
)
def test_the_rule_forbids_other_directions(source, header):
    assert not may_include(Path(source), Path(header))


def test_a_suffix_is_at_least_what_the_file_needs():
    assert [source for source in SOURCES if level_of(source) < level_needed(source)] == []


@pytest.mark.parametrize(
    ("suffix", "allowed"), [("_sm80", ("_sm80", "_sm8x")), ("_sm8x", ("_sm8x",))]
)
def test_a_stand_ins_header_is_included_only_where_it_is_built(suffix, allowed):
    users = [x for x in SOURCES if any(header.stem.endswith(suffix) for header in includes(x))]
    assert users
    assert [source for source in users if not source.stem.endswith(allowed)] == []


def test_host_code_includes_no_device_header():
    host = [source for source in SOURCES if source.suffix in {".h", ".cpp"}]
    assert [source for source in host if any(x.suffix == ".cuh" for x in includes(source))] == []


def test_only_the_wrappers_ask_which_architecture_is_compiled():
    pattern = r"__CUDA_ARCH__ *[<>=/]|kHas(Sm90|Fp8|XorSign)\b|kCompiledFor"
    asking = [source for source in SOURCES if re.search(pattern, text_of(source))]
    assert {folder_of(source) for source in asking} <= {"device", "math"}
